# make test-conformance  run the conformance suite on every provider that needs no device
# make test-crowd        256 ranks of an ordinary user, all-to-all on shm, tcp and lnx
# make soak              kill, restart and cut for SOAK_SECONDS on each reliable provider
# make pages             rewrite the generated parts of docs/features.md and docs/settings.md

CONFORMANCE_FLAGS ?= --jobs 4 --brief
SOAK_SECONDS ?= 600
SOAK_FLAGS ?=

TEST_PACKAGES += iproute2 nftables
TEST_TARGETS += test-conformance test-pages test-unload

PAGES := features settings
page = { sed '/^<!-- make pages/q' docs/$(1).md && $(BUILT)/conformance --page $(1); }

.PHONY: test-conformance test-crowd test-pages test-unload soak pages

test-conformance: cargo-build
	$(BUILT)/conformance --ordinary-user $(CONFORMANCE_FLAGS)

test-crowd:
	@mk/need iproute2
	$(CARGO) run --profile quick -p weft-tests -- --ordinary-user --jobs 1 --patience 60 --verbose \
		--crowd 256 -p shm -p tcp -p lnx every_rank_reaches_all

soak:
	@mk/need iproute2 nftables
	$(CARGO) run --profile quick -p weft-tests -- --jobs 1 --soak $(SOAK_SECONDS) $(SOAK_FLAGS)

test-pages: cargo-build
	$(foreach name,$(PAGES),$(call page,$(name)) | diff -u docs/$(name).md - &&) true

pages:
	$(CARGO) build --profile $(PROFILE) -p weft-tests
	$(foreach name,$(PAGES),$(call page,$(name)) >$(BUILT)/page && cp $(BUILT)/page docs/$(name).md &&) true

$(STAGE)/unload: tests/unload.c $(STAGE)/include/rdma/fabric.h
	$(CC) -g -Wall -Wextra -Werror -I$(STAGE)/include -o $@ $< -ldl

test-unload: $(STAGE)/unload $(STAGE)/lib/libfabric.so.1
	$^

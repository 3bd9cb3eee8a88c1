# make test-efa            the emulated EFA's own test, and efa on it
# make test-efa-all        the whole suite on it, on device memory and on older adapters
# make test-efa-libfabric  libfabric's own efa provider on it, which is what shows it to be right
#
# LIBFABRIC_WITH_EFA is the directory of that libfabric.so.1.

EFA := build/efa
# Debian's libefa cannot write. By default micromamba installs a later one from conda-forge, and
# beside it the libfabric that checks the emulator.
RDMA_CORE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fabric-clients/rdma-core
LIBFABRIC_WITH_EFA ?= $(RDMA_CORE)/lib
EFA_PACKAGES := gcc iproute2 libc6-dev liburing-dev

TEST_PACKAGES += $(EFA_PACKAGES)
TEST_TARGETS += $(if $(wildcard $(RDMA_CORE))$(shell command -v micromamba),test-efa-clients test-efa,skip-efa)

.PHONY: efa-emulator skip-efa test-efa test-efa-emulator test-efa-all test-efa-libfabric

$(RDMA_CORE)/include/infiniband/efadv.h:
	micromamba create --yes --quiet --prefix $(RDMA_CORE) --override-channels --channel conda-forge \
		rdma-core=65.0 libfabric1=2.6.0

$(EFA)/rdma-core: | $(RDMA_CORE)/include/infiniband/efadv.h
	@mk/need $(EFA_PACKAGES)
	@mkdir -p $(@D)
	ln -sfn $(RDMA_CORE) $@

# Each is renamed into place, since another run may be using the last.
EFA_CC = $(CC) -std=gnu11 -O2 -g -Wall -Wextra -Wno-missing-field-initializers -Werror -fno-strict-aliasing \
	-D_GNU_SOURCE= -isystem $(EFA)/rdma-core/include -o $@.new $(filter %.c,$^) $(1) && mv $@.new $@

$(EFA)/shim.so: tests/efa/shim.c tests/efa/call.h | $(EFA)/rdma-core
	$(call EFA_CC,-fPIC -shared)

$(EFA)/device: $(wildcard tests/efa/device/*) tests/efa/call.h | $(EFA)/rdma-core
	$(call EFA_CC,-Itests/efa -luring)

# tests/efa/run makes this by itself.
efa-emulator: $(EFA)/shim.so $(EFA)/device

$(EFA)/behaviours: tests/efa/behaviours.c tests/efa/device/rings.h | $(EFA)/rdma-core
	$(call EFA_CC,-L$(EFA)/rdma-core/lib -lefa -libverbs -Xlinker -rpath-link=$(EFA)/rdma-core/lib)

# Linked to the older of the two libraries, so that it runs on both.
$(EFA)/exchange: tests/efa/exchange.c $(STAGE)/include/rdma/fabric.h | $(EFA)/rdma-core
	$(call EFA_CC,-I$(STAGE)/include $(EFA)/rdma-core/lib/libfabric.so.1 -Xlinker --allow-shlib-undefined)

test-efa-emulator: $(EFA)/behaviours
	EFA_DEVICES=2 tests/efa/run $<
	EFA_DEVICES=2 EFA_SEED=0 EFA_WITHOUT=read,interrupts tests/efa/run $<

EFA_CHECKS ?= brief ranks

test-efa: test-efa-emulator $(STAGE)/lib/libfabric.so.1 $(EFA)/exchange $(if $(filter hmem,$(EFA_CHECKS)),stand-ins) \
		$(addprefix $(STAGE)/rdma/,$(filter device work,$(EFA_CHECKS)))
	tests/efa/checks $(STAGE) $(BUILT)/conformance $(EFA_CHECKS)

skip-efa:
	@echo "skipped: efa, since there is neither $(RDMA_CORE) nor micromamba"

test-efa-all:
	$(MAKE) test-efa PROFILE=quick EFA_CHECKS="suite older scarce hmem ranks device work"

test-efa-libfabric: $(EFA)/exchange
	@mk/need libfabric-bin
	for lacks in "" unsolicited write read,interrupts; do \
		echo "== without: $${lacks:-nothing}"; \
		EFA_DEVICES=2 EFA_WITHOUT=$$lacks tests/efa/run tests/efa/libfabric $(LIBFABRIC_WITH_EFA) $< || exit; \
	done

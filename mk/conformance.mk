# The conformance suite; docs/testing.md describes it.

SOAK_SECONDS ?= 600

TEST_TARGETS += test-conformance
TEST_PACKAGES += iproute2 nftables

.PHONY: test-conformance soak docs/features.md

test-conformance: cargo-build
	$(BUILT)/conformance --jobs 4
	$(BUILT)/conformance --features | diff -u docs/features.md -

soak:
	cargo run --quiet --profile quick -p weft-tests -- --jobs 1 --soak $(SOAK_SECONDS) $(SOAK_FLAGS)

docs/features.md:
	page=$$(cargo run --quiet -p weft-tests -- --features) && echo "$$page" > $@

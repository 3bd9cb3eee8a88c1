# The conformance suite; docs/testing.md describes it.

CONFORMANCE = cargo run --quiet -p weft-tests --
SOAK_SECONDS ?= 600

TEST_TARGETS += test-conformance
TEST_PACKAGES += iproute2 nftables

.PHONY: test-conformance soak docs/features.md

test-conformance:
	$(CONFORMANCE) --jobs 4
	$(CONFORMANCE) --features | diff -u docs/features.md -

soak:
	cargo run --quiet --profile quick -p weft-tests -- --jobs 1 --soak $(SOAK_SECONDS) $(SOAK_FLAGS)

docs/features.md:
	page=$$($(CONFORMANCE) --features) && echo "$$page" > $@

# make fuzz       fuzz each decoder, or those in FUZZ_TARGETS, for FUZZ_SECONDS

FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?=

.PHONY: fuzz
fuzz:
	@mk/need g++
	fuzz/run $(FUZZ_SECONDS) $(FUZZ_TARGETS)

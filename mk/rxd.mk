TEST_PACKAGES += iproute2 nftables
TEST_TARGETS += test-lossy

.PHONY: test-lossy
test-lossy: $(STAGE)/bin/fi_pingpong
	@mk/need iproute2 nftables
	providers/rxd/tests/lossy $< $(if $(filter dev,$(PROFILE)),16,512)

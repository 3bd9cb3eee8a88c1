TEST_PACKAGES += iproute2 libfabric-bin nftables
TEST_TARGETS += test-lossy test-udp

.PHONY: test-lossy test-udp
test-lossy: $(STAGE)/bin/fi_pingpong
	@mk/need iproute2 nftables
	providers/rxd/tests/lossy $< $(if $(filter dev,$(PROFILE)),4,512)

test-udp: $(STAGE)/bin/fi_pingpong
	@mk/need iproute2 libfabric-bin
	providers/udp/tests/against-libfabric $<

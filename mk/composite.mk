# lnx and ofi_mrail between network namespaces.

TEST_PACKAGES += iproute2 libopenmpi-dev openmpi-bin
TEST_TARGETS += test-lnx test-mrail

.PHONY: test-lnx test-mrail bench-mrail

test-lnx: $(STAGE)/lib/libfabric.so.1
	@mk/need iproute2 libopenmpi-dev openmpi-bin
	providers/lnx/tests/two-hosts $<

test-mrail: $(STAGE)/bin/fi_perftest
	@mk/need iproute2
	providers/mrail/tests/two-links $< check

bench-mrail: $(STAGE)/bin/fi_perftest
	@mk/need iproute2
	providers/mrail/tests/two-links $< measure

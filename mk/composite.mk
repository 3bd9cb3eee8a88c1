# lnx and ofi_mrail between network namespaces, and ofi_mrail on two Soft-RoCE devices.

TEST_PACKAGES += iproute2 libopenmpi-dev openmpi-bin
TEST_TARGETS += test-lnx test-mrail

.PHONY: test-lnx test-mrail test-mrail-rdma bench-mrail

test-lnx: $(STAGE)/lib/libfabric.so.1
	@mk/need iproute2 libopenmpi-dev openmpi-bin
	providers/lnx/tests/two-hosts $<

test-mrail: $(STAGE)/bin/fi_perftest
	@mk/need iproute2
	providers/mrail/tests/two-links $< check

$(STAGE)/rdma/two-devices: providers/mrail/tests/two-devices.c $(STAGE)/lib/libfabric.so.1
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -I$(STAGE)/include -o $@ $^

test-mrail-rdma: $(STAGE)/rdma/two-devices rdma-packages
	providers/mrail/tests/two-devices $(STAGE)

bench-mrail: $(STAGE)/bin/fi_perftest
	@mk/need iproute2
	providers/mrail/tests/two-links $< measure

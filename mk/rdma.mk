# make test-rdma  test verbs and efa on the host's RDMA device, or on Soft-RoCE in a virtual machine

RDMA_PACKAGES := busybox-static ibverbs-providers iproute2 kmod libclang-common-14-dev libclang1-14 \
	libfabric-bin libibverbs-dev libopenmpi-dev librdmacm-dev pkg-config qemu-system-x86
# tests/rdma/run lists them.
RDMA_CHECKS ?=

TEST_PACKAGES += $(RDMA_PACKAGES)
TEST_TARGETS += test-rdma

# rdma-sys cannot generate its bindings with a later libclang.
WITH_RDMA_SYS = LIBCLANG_PATH=/usr/lib/llvm-14/lib $(CARGO)
DEVICE_TESTS = -p weft-rdma-tests --features device --test device

.PHONY: test-rdma lint-rdma rdma-packages

rdma-packages:
	@mk/need $(RDMA_PACKAGES)

$(STAGE)/rdma/libefa.so.1: tests/stand-ins/efa.c | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fPIC -shared -Wl,-soname,$(@F) -o $@ $< -libverbs

$(STAGE)/rdma/mpi: tests/rdma/mpi.c | rdma-packages
	@mkdir -p $(@D)
	mpicc.openmpi -O2 -g -Wall -Werror -o $@ $<

test-rdma: $(STAGE)/lib/libfabric.so.1 $(STAGE)/rdma/libefa.so.1 $(STAGE)/rdma/mpi
	tests=$$($(WITH_RDMA_SYS) test --no-run $(DEVICE_TESTS) --message-format json-render-diagnostics | \
		sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') && [ -n "$$tests" ] && \
		tests/rdma/run $(STAGE) $(BUILT)/conformance "$$tests" $(RDMA_CHECKS)

lint: lint-rdma
lint-rdma: rdma-packages
	$(WITH_RDMA_SYS) clippy $(DEVICE_TESTS) -- --deny warnings

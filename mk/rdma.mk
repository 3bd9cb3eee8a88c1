# make test-rdma  test verbs and efa on the host's RDMA device, or on Soft-RoCE in a virtual machine
# make test-rdma-all  the same at full length, which under emulation takes many minutes

RDMA_PACKAGES := busybox-static ibverbs-providers iproute2 kmod libfabric-bin libibverbs-dev \
	libopenmpi-dev qemu-system-x86
RDMA_CHECKS ?= brief interop mpi

TEST_PACKAGES += $(RDMA_PACKAGES)
TEST_TARGETS += test-rdma

# rdma-sys cannot generate its bindings with a later libclang.
WITH_RDMA_SYS = LIBCLANG_PATH=/usr/lib/llvm-14/lib $(CARGO)
DEVICE_TESTS = -p weft-rdma-tests --features device --test device

.PHONY: test-rdma test-rdma-all rdma-packages $(STAGE)/rdma/device

rdma-packages:
	@mk/need $(RDMA_PACKAGES)

$(STAGE)/rdma/libefa.so.1: tests/stand-ins/efa.c | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fPIC -shared -Wl,-soname,$(@F) -o $@ $< -libverbs

$(STAGE)/rdma/mpi: tests/rdma/mpi.c | rdma-packages
	@mkdir -p $(@D)
	mpicc.openmpi -O2 -g -Wall -Werror -o $@ $<

$(STAGE)/rdma/device: rdma-packages
	@mk/need libclang-common-14-dev libclang1-14 librdmacm-dev pkg-config
	$(WITH_RDMA_SYS) clippy $(DEVICE_TESTS) -- --deny warnings
	install -D "$$($(WITH_RDMA_SYS) test --no-run $(DEVICE_TESTS) --message-format json-render-diagnostics | \
		sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')" $@

test-rdma: $(STAGE)/lib/libfabric.so.1 $(STAGE)/rdma/libefa.so.1 $(STAGE)/rdma/mpi \
		$(if $(filter device,$(RDMA_CHECKS)),$(STAGE)/rdma/device)
	tests/rdma/run $(STAGE) $(BUILT)/conformance $(STAGE)/rdma/device $(RDMA_CHECKS)

test-rdma-all:
	RDMA_VM_SECONDS=2400 $(MAKE) test-rdma RDMA_CHECKS="device plain reliable pingpong interop mpi"

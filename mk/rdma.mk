# make test-rdma  test verbs on the host's RDMA device, or on Soft-RoCE in a virtual machine
# make test-rdma-all  the same at full length, which under emulation takes many minutes
# make test-rdma-hosts  cut and reset the links of verbs;ofi_rxm, between Soft-RoCE devices in a virtual machine
# make test-iwarp SIW=PATH  test verbs on iWARP in a virtual machine; docs/providers/verbs.md says what PATH is

RDMA_PACKAGES := busybox-static ibverbs-providers iproute2 kmod libclang-common-14-dev libclang1-14 \
	libfabric-bin libibverbs-dev libopenmpi-dev librdmacm-dev pkg-config qemu-system-x86
RDMA_CHECKS ?= device brief interop mpi cache

TEST_PACKAGES += $(RDMA_PACKAGES)
TEST_TARGETS += test-rdma

# rdma-sys cannot generate its bindings with a later libclang.
WITH_RDMA_SYS = LIBCLANG_PATH=/usr/lib/llvm-14/lib $(CARGO)
# The whole workspace, so that everything but rdma-sys is shared with the other builds.
DEVICE_TESTS = --workspace --features weft-rdma-tests/device --test device

.PHONY: lint-rdma test-rdma test-rdma-all test-rdma-hosts test-iwarp rdma-packages $(STAGE)/rdma/device

rdma-packages:
	@mk/need $(RDMA_PACKAGES)

$(STAGE)/rdma/lib%.so.1: tests/stand-ins/%.c | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fPIC -shared -Wl,-soname,$(@F) -o $@ $< -libverbs

$(STAGE)/rdma/peer-memory.so: tests/stand-ins/peer-memory.c $(STAND_INS)/libcuda.so.1 | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fPIC -shared -o $@ $^ -Wl,-rpath,$(abspath $(STAND_INS)),--no-as-needed -libverbs

$(STAGE)/rdma/late-flush.so: tests/stand-ins/late-flush.c | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fPIC -shared -o $@ $< -Wl,--no-as-needed -libverbs

$(STAGE)/rdma/uncopied.so: tests/rdma/uncopied.c | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Werror -fno-builtin -fPIC -shared -o $@ $< -Wl,--no-as-needed -libverbs

$(STAGE)/rdma/mpi: tests/rdma/mpi.c | rdma-packages
	@mkdir -p $(@D)
	mpicc.openmpi -O2 -g -Wall -Werror -o $@ $<

# It exports its own memcpy and ibv_cmd_reg_mr, which count and then call the real ones.
$(STAGE)/rdma/work: tests/rdma/work.c $(STAGE)/lib/libfabric.so.1 | rdma-packages
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -Wextra -Werror -fno-builtin -rdynamic -I$(STAGE)/include -o $@ $^ -Wl,--no-as-needed -libverbs

$(STAGE)/rdma/device: rdma-packages
	install -D "$$($(WITH_RDMA_SYS) test --no-run $(DEVICE_TESTS) --message-format json-render-diagnostics | \
		sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')" $@

lint: lint-rdma
lint-rdma: rdma-packages
	$(WITH_RDMA_SYS) clippy $(DEVICE_TESTS) -- --deny warnings

test-rdma: $(STAGE)/lib/libfabric.so.1 $(addprefix $(STAGE)/rdma/,libmlx5.so.1 peer-memory.so late-flush.so uncopied.so mpi work) \
		$(if $(filter device crowd,$(RDMA_CHECKS)),$(STAGE)/rdma/device)
	tests/rdma/run $(STAGE) $(BUILT)/conformance $(RDMA_CHECKS)

test-rdma-hosts: $(STAGE)/lib/libfabric.so.1 | rdma-packages
	tests/rdma/hosts $(BUILT)/conformance --device-hosts --patience 40 --complete -p 'verbs;ofi_rxm'

test-iwarp: $(STAGE)/lib/libfabric.so.1 $(STAGE)/rdma/device
	@test -f "$(SIW)" || { echo "test-iwarp: SIW must be the path of a built siw.ko" >&2; exit 2; }
	RDMA_VM_SECONDS=2400 RDMA_VM_SIW="$(SIW)" tests/rdma/vm tests/rdma/run $(STAGE) $(BUILT)/conformance iwarp

test-rdma-all:
	RDMA_VM_SECONDS=2400 $(MAKE) test-rdma test-rdma-hosts PROFILE=quick CARGO_TARGETS="-p weft-lib -p weft-abi -p weft-tests -p weft-examples" \
		RDMA_CHECKS="device crowd plain reliable costs hmem work pingpong interop mpi cache"

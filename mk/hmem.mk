# make test-hmem   the conformance suite on device memory, against stand-ins for the vendors' libraries
# make test-gpu    the same on a real GPU. With GPU_SUITE=FILE, from a suite that is built already.

STAND_INS := build/stand-ins
CUDA_HEADERS := build/cuda-headers/nvidia/cuda_runtime/include
GPU_SUITE ?= $(CARGO_TARGET_DIR)/quick/conformance

TEST_TARGETS += test-hmem
TEST_PACKAGES += libhsa-runtime-dev libze-dev python3-pip

.PHONY: stand-ins test-hmem test-gpu $(CARGO_TARGET_DIR)/quick/conformance

$(CUDA_HEADERS)/cuda.h:
	python3 -m pip install --quiet --no-deps --target build/cuda-headers nvidia-cuda-runtime-cu12==12.9.79

STAND_IN_CC = @mkdir -p $(@D); $(CC) -std=gnu11 -O1 -g -Wall -Wextra -Werror -fPIC -shared -pthread \
	-isystem $(CUDA_HEADERS) -Wl,-soname,$(@F) -o $@ $(filter-out %.h,$^)
DEVICE := tests/stand-ins/device.c tests/stand-ins/device.h

$(STAND_INS)/libcuda.so.1: tests/stand-ins/cuda.c $(DEVICE) $(CUDA_HEADERS)/cuda.h
	$(STAND_IN_CC)
$(STAND_INS)/libgdrapi.so.2: tests/stand-ins/gdrcopy.c $(STAND_INS)/libcuda.so.1
	$(STAND_IN_CC)
$(STAND_INS)/libhsa-runtime64.so.1: tests/stand-ins/rocr.c $(DEVICE)
	$(STAND_IN_CC)
$(STAND_INS)/libze_loader.so.1: tests/stand-ins/ze.c $(DEVICE)
	$(STAND_IN_CC)

stand-ins: $(addprefix $(STAND_INS)/,libcuda.so.1 libgdrapi.so.2 libhsa-runtime64.so.1 libze_loader.so.1)

test-hmem: stand-ins cargo-build
	LD_LIBRARY_PATH=$(abspath $(STAND_INS)) tests/device-memory stand-ins $(BUILT)/conformance

$(CARGO_TARGET_DIR)/quick/conformance:
	$(CARGO) build --profile quick -p weft-tests

# Without a device file there is no GPU, and no need to build anything.
test-gpu: $(if $(wildcard /dev/nvidiactl /dev/kfd /dev/dri/renderD*),$(GPU_SUITE))
	@tests/device-memory hardware $(GPU_SUITE)

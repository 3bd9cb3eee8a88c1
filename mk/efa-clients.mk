# make test-efa-clients   the calls of aws-ofi-nccl, NIXL and pplx-garden, on the emulated EFA and the stand-in GPU

WATCHED_CUDA := build/stand-ins/watched/libcuda.so.1

.PHONY: test-efa-clients

# Each call of this copy is reported to the test.
$(WATCHED_CUDA): $(addprefix tests/stand-ins/,cuda.c device.c device.h) | stand-ins
	$(STAND_IN_CC) -finstrument-functions

$(STAGE)/efa-clients: $(wildcard tests/efa-clients/*) $(STAGE)/lib/libfabric.so.1 $(WATCHED_CUDA)
	$(CC) -std=gnu2x -O1 -g -Wall -Wextra -Werror -I$(STAGE)/include -isystem $(CUDA_HEADERS) -o $@ \
		$(filter-out %.h,$^) -rdynamic -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/lib:$(abspath $(dir $(WATCHED_CUDA)))'

test-efa-clients: $(STAGE)/efa-clients
	EFA_DEVICES=2 tests/efa/run $<

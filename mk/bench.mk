# make bench      measure growth and hard cases beside libfabric, and plot them in build/bench.svg
#
# LIBFABRIC is the libfabric.so.1 to compare with; by default, Debian's, which is too old for MPICH.
# BENCH_FLAGS is such as: --rounds 9 --only shm

SYSTEM_LIBFABRIC = /usr/lib/$(shell $(CC) -print-multiarch)/libfabric.so.1
LIBFABRIC ?= $(SYSTEM_LIBFABRIC)

.PHONY: bench

$(STAGE)/workload: bench/workload.c bench/job.h $(STAGE)/include/rdma/fabric.h
	$(CC) $(CFLAGS) -Wall -Wextra -Wno-deprecated-declarations -pthread -I$(STAGE)/include $< -o $@ -ldl

VCIS = $(STAGE)/mpich/bench/vcis

bench: $(STAGE)/lib/libfabric.so.1 $(STAGE)/workload
	$(if $(HAS_MPICH),@$(MAKE) --no-print-directory --silent PROFILE=$(PROFILE) $(VCIS))
	@mk/need $(if $(filter $(SYSTEM_LIBFABRIC),$(LIBFABRIC)),libfabric1)
	$(CARGO) run --quiet --profile $(PROFILE) -p weft-bench -- --workload $(STAGE)/workload \
		--weft $< --libfabric "$(LIBFABRIC)" --svg build/bench.svg \
		$(if $(HAS_MPICH),--mpiexec $(MPIEXEC) --vcis $(VCIS)) $(BENCH_FLAGS)

# make test-mpich   MPICH with two threads on two VCIs, with and without scalable endpoints, and
#                   fi_top on a job that hangs

# An MPICH with ch4:ofi, which Debian's lacks. By default micromamba installs it from conda-forge.
MPICH ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fabric-clients/mpich
HAS_MPICH := $(wildcard $(MPICH))$(shell command -v micromamba)
# This launcher listens on no network.
MPIEXEC = $(MPICH)/bin/mpiexec.gforker

TEST_PACKAGES += iproute2
TEST_TARGETS += test-mpich

.PHONY: test-mpich

$(MPICH)/include/mpi.h:
	micromamba create --yes --quiet --prefix $(MPICH) --override-channels --channel conda-forge mpich=5.0.2

$(STAGE)/mpich/%: %.c | $(MPICH)/include/mpi.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -Wall -Wextra -pthread -I$(MPICH)/include -o $@ $< -L$(MPICH)/lib -lmpi -ldl \
		-Wl,-rpath,$(MPICH)/lib,--allow-shlib-undefined

ifeq ($(HAS_MPICH),)
test-mpich:
	@echo "skipped: MPICH, since there is neither $(MPICH) nor micromamba"
else
test-mpich: $(STAGE)/lib/libfabric.so.1 $(STAGE)/mpich/tests/mpi/threads $(STAGE)/mpich/tests/mpi/stuck \
		$(STAGE)/bin/fi_top
	@mk/need iproute2
	tests/mpi/run $< $(MPIEXEC) $(word 2,$^)
	tests/mpi/why $< $(MPICH)/bin/mpiexec.hydra $(word 3,$^) $(word 4,$^)
endif

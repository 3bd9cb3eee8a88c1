# make efa-emulator   build what tests/efa/run needs, as that does by itself

EFA := build/efa
# Debian's libefa cannot write. By default micromamba installs a later one from conda-forge, and
# beside it the libfabric that checks the emulator.
RDMA_CORE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/fabric-clients/rdma-core
EFA_PACKAGES := gcc iproute2 libc6-dev liburing-dev

TEST_PACKAGES += $(EFA_PACKAGES)

.PHONY: efa-emulator

$(RDMA_CORE)/include/infiniband/efadv.h:
	micromamba create --yes --quiet --prefix $(RDMA_CORE) --override-channels --channel conda-forge \
		rdma-core=65.0 libfabric1=2.6.0

$(EFA)/rdma-core: | $(RDMA_CORE)/include/infiniband/efadv.h
	@mk/need $(EFA_PACKAGES)
	@mkdir -p $(@D)
	ln -sfn $(RDMA_CORE) $@

# Each is renamed into place, since another run may be using the last.
EFA_CC = $(CC) -std=gnu11 -O2 -g -Wall -Wextra -Wno-missing-field-initializers -Werror -fno-strict-aliasing \
	-D_GNU_SOURCE= -isystem $(EFA)/rdma-core/include -o $@.new $(filter %.c,$^) $(1) && mv $@.new $@

$(EFA)/shim.so: tests/efa/shim.c tests/efa/call.h | $(EFA)/rdma-core
	$(call EFA_CC,-fPIC -shared)

$(EFA)/device: $(wildcard tests/efa/device/*) tests/efa/call.h | $(EFA)/rdma-core
	$(call EFA_CC,-Itests/efa -luring)

efa-emulator: $(EFA)/shim.so $(EFA)/device

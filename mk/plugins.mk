# make DSO="udp tcp hook-perf"   builds those as plug-ins, into lib/libfabric, and not built in
# make WITHOUT="verbs efa"       leaves those out

PARTS := $(shell sed -n '/^default = \[/,/\]/s/.*"\(.*\)".*/\1/p' Cargo.toml)
# Any letter case, commas, and the names that fi_info prints.
part_names = $(patsubst ofi-%,%,$(shell echo '$(subst ',,$1)' | tr 'A-Z_,\r' 'a-z\-  '))
PLUGINS := $(sort $(call part_names,$(DSO)))
LEFT_OUT := $(sort $(call part_names,$(WITHOUT)))

ifneq ($(filter-out $(PARTS),$(PLUGINS) $(LEFT_OUT)),)
$(error there is no $(filter-out $(PARTS),$(PLUGINS) $(LEFT_OUT)); DSO and WITHOUT take: $(PARTS))
endif
ifneq ($(filter $(PLUGINS),$(LEFT_OUT)),)
$(error both DSO and WITHOUT name $(filter $(PLUGINS),$(LEFT_OUT)))
endif
ifneq ($(PLUGINS)$(LEFT_OUT),)
CARGO_FEATURES := --no-default-features \
	$(patsubst %,--features weft/%,$(filter-out $(PLUGINS) $(LEFT_OUT),$(PARTS)))
endif

# $(call build_plugins,NAMES,DIRECTORY): the directory ends up with those plug-ins and no others.
define build_plugins
	$(CARGO) build --profile $(PROFILE) $(CARGO_TARGETS) $(CARGO_FEATURES) \
		$(if $(filter --workspace,$(CARGO_TARGETS)),,-p weft-plugins) \
		$(foreach name,$1,--features weft-plugins/$(name) --example $(subst -,_,$(name))_fi)
	@rm -rf $2
	@for name in $(subst -,_,$1); do \
		install -D $(BUILT)/examples/lib$${name}_fi.so $2/lib$$name-fi.so || exit; \
	done
endef

.PHONY: plugins install-plugins test-plugins

all: plugins
plugins: cargo-build
	$(if $(PLUGINS),$(call build_plugins,$(PLUGINS),$(STAGE)/lib/libfabric),@rm -rf $(STAGE)/lib/libfabric)

# One that an earlier installation left would be used in place of the one built in.
install: install-plugins
install-plugins: plugins
	@for name in $(subst -,_,$(PARTS)); do \
		file="$(DESTDIR)$(PREFIX)/lib/libfabric/lib$$name-fi.so"; \
		if grep -qs weft_export "$$file"; then rm "$$file"; fi; \
	done
	$(if $(PLUGINS),install -Dm755 -t "$(DESTDIR)$(PREFIX)/lib/libfabric" $(STAGE)/lib/libfabric/*-fi.so)

TEST_TARGETS += test-plugins
TEST_PACKAGES += iproute2 libfabric-bin libibverbs1 libnuma1 openmpi-bin hpcc

test-plugins: all
	$(call build_plugins,tcp udp rxd lnx hook-perf,build/test-plugins)
	tests/plugins/run $(STAGE) build/test-plugins $(BUILT)/conformance

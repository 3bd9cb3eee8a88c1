# make            build the library, the headers and the tools into build/PROFILE
# make demo       list the providers, and run a ping-pong over shm and over tcp
# make test       run every test that needs no special device
# make lint       check the formatting, and run clippy
# make install    install under DESTDIR and PREFIX
#
# PROFILE is release, quick (nearly as fast, and much faster to build) or dev, which tests use.

PREFIX ?= /usr/local
PROFILE ?= $(if $(filter-out test% lint,$(or $(MAKECMDGOALS),all)),release,dev)
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
CFLAGS ?= -O2 -g
# What runs the program that writes the headers, in a build for another processor.
EMULATOR ?=

# Such as: --no-default-features --features weft/shm,weft/tcp
CARGO_FEATURES ?=
CARGO_TARGETS := -p weft-lib -p weft-abi -p weft-tools
# Cargo chooses features by the packages it is given, so all tests share one choice and one build.
ifneq ($(filter test%,$(MAKECMDGOALS)),)
CARGO_TARGETS := --workspace --lib --bins --tests
endif

# Files in mk/ add to these: Debian packages, and targets.
BUILD_PACKAGES := gcc libc6-dev
TEST_PACKAGES :=
TEST_TARGETS := test-rust

# Where Cargo leaves its output, and the same laid out as an installation.
BUILT = $(CARGO_TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
STAGE = build/$(PROFILE)
TOOLS := $(basename $(notdir $(wildcard fi_info/src/bin/*.rs fi_perf/src/bin/*.rs fi_top/src/bin/*.rs)))

.PHONY: all cargo-build install demo test test-packages test-rust lint clean
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.NOTPARALLEL:

include $(wildcard mk/*.mk)

all: $(STAGE)/lib/libfabric.so.1 $(TOOLS:%=$(STAGE)/bin/%)

cargo-build:
	@mk/need $(BUILD_PACKAGES)
	$(CARGO) build --profile $(PROFILE) $(CARGO_TARGETS) $(CARGO_FEATURES)

$(BUILT)/libweft_lib.a $(BUILT)/weft-headers $(BUILT)/weft-tools: cargo-build ;

# The tools are one program, which goes by the name that it is called by.
$(STAGE)/bin/%: $(BUILT)/weft-tools
	@install -D $< $@

$(STAGE)/include/rdma/fabric.h: $(BUILT)/weft-headers
	$(EMULATOR) $< $(STAGE)/include

# Threads of ours outlive dlclose, so the library is never unloaded.
$(STAGE)/lib/libfabric.so.1: capi/lib/symbols.c capi/lib/libfabric.ld $(BUILT)/libweft_lib.a \
		$(STAGE)/include/rdma/fabric.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -Wall -Wextra -fPIC -shared -I$(STAGE)/include -o $@ $(filter-out %.h,$^) \
		-Wl,-soname,$(@F),--gc-sections,--as-needed,-z,nodelete,-z,defs,-z,relro,-z,now \
		$(if $(filter release,$(PROFILE)),-Xlinker --strip-debug) $(LDFLAGS) -lpthread -ldl -lm
	@ln -sf $(@F) $(@D)/libfabric.so

install: all
	install -Dm755 -t "$(DESTDIR)$(PREFIX)/lib" $(STAGE)/lib/libfabric.so.1
	ln -sf libfabric.so.1 "$(DESTDIR)$(PREFIX)/lib/libfabric.so"
	install -Dm755 -t "$(DESTDIR)$(PREFIX)/bin" $(STAGE)/bin/fi_info
	cd "$(DESTDIR)$(PREFIX)/bin" && for tool in $(filter-out fi_info,$(TOOLS)); do ln -f fi_info $$tool || exit; done
	install -Dm644 -t "$(DESTDIR)$(PREFIX)/include/rdma" $(STAGE)/include/rdma/*.h
	install -Dm644 -t "$(DESTDIR)$(PREFIX)/include/rdma/providers" $(STAGE)/include/rdma/providers/*.h
	{ printf 'prefix=%s\n' "$$(realpath -ms "$(PREFIX)" | sed 's/ /\\ /g')"; cat capi/lib/libfabric.pc.in; } | \
		install -Dm644 /dev/stdin "$(DESTDIR)$(PREFIX)/lib/pkgconfig/libfabric.pc"

demo: all
	@$(STAGE)/bin/fi_info --list
	@for provider in shm tcp; do \
		printf '\nPing-pong between two processes over %s\n' $$provider; \
		pingpong="timeout 60 env FI_TCP_IFACE=lo $(STAGE)/bin/fi_pingpong -p $$provider -e rdm -I 200"; \
		$$pingpong -s 127.0.0.1 >/dev/null & \
		$$pingpong 127.0.0.1 && wait $$! || exit; \
	done

test: test-packages $(TEST_TARGETS)

test-packages:
	@mk/need $(BUILD_PACKAGES) $(TEST_PACKAGES)

test-rust:
	$(CARGO) test --workspace

lint:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- --deny warnings

clean:
	$(CARGO) clean
	rm -rf build

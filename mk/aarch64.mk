# make test-aarch64  cross-build for aarch64, and test in an emulated machine

# Any of: rust c conformance
AARCH64_CHECKS ?= rust c conformance
AARCH64_CONFORMANCE_FLAGS ?= -p shm -p tcp --jobs 2 --patience 60

AARCH64 := aarch64-unknown-linux-gnu
AARCH64_PACKAGES := busybox-static gcc-aarch64-linux-gnu jq kmod libc6-dev-arm64-cross \
	qemu-system-arm qemu-user
AARCH64_BUILT = $(CARGO_TARGET_DIR)/$(AARCH64)/emulated
AARCH64_STAGE := build/aarch64
AARCH64_VM = tests/aarch64/vm $(CURDIR) $(abspath $(CARGO_TARGET_DIR)) --

# The standard library is built from its source, as for ThreadSanitizer.
AARCH64_CARGO = RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std CARGO_BUILD_TARGET=$(AARCH64) \
	__CARGO_TESTS_ONLY_SRC_ROOT=$(abspath $(RUST_SRC))/lib/rustlib/src/rust/library \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc $(CARGO)
AARCH64_TARGETS := --workspace --lib --bins --tests

.PHONY: test-aarch64 test-aarch64-build test-aarch64-rust test-aarch64-c test-aarch64-conformance

test-aarch64: $(AARCH64_CHECKS:%=test-aarch64-%)

test-aarch64-build: rust-src
	@mk/need $(AARCH64_PACKAGES)
	$(MAKE) all $(AARCH64_STAGE)/c-tests $(AARCH64_STAGE)/c-capped \
		PROFILE=emulated BUILT=$(AARCH64_BUILT) STAGE=$(AARCH64_STAGE) CC=aarch64-linux-gnu-gcc \
		CARGO='$(AARCH64_CARGO)' CARGO_TARGETS='$(AARCH64_TARGETS)' \
		EMULATOR='qemu-aarch64 -L /usr/aarch64-linux-gnu'

# One machine runs them all, each in its package's directory as Cargo would.
test-aarch64-rust: test-aarch64-build
	$(AARCH64_CARGO) build --profile emulated $(AARCH64_TARGETS) --message-format json >$(AARCH64_STAGE)/cargo.json
	jq -r 'select(.profile.test) | .manifest_path, .executable' $(AARCH64_STAGE)/cargo.json >$(AARCH64_STAGE)/rust-tests
	$(AARCH64_VM) tests/aarch64/rust-tests $(AARCH64_STAGE)/rust-tests

test-aarch64-c: test-aarch64-build
	$(AARCH64_VM) sh -ec 'for program in $(addprefix $(AARCH64_STAGE)/,c-tests c-capped); do $$program shm; $$program tcp; done'

test-aarch64-conformance: test-aarch64-build
	$(AARCH64_VM) $(AARCH64_BUILT)/conformance $(AARCH64_CONFORMANCE_FLAGS)

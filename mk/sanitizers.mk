# make test-sanitizers   tests under AddressSanitizer, and the threaded ones under ThreadSanitizer

# ThreadSanitizer needs the source of the toolchain's standard library. With rustup's rust-src, set
# RUST_SRC=$(rustc --print sysroot). By default micromamba installs it from conda-forge.
RUST_SRC ?= build/rust-src-$(word 2,$(shell rustc --version))

# The safe API's tests use only these providers, and the others would double the build.
SANITIZED_API := -p weft --no-default-features --features weft/shm,weft/tcp
ASAN_PACKAGES := $(SANITIZED_API) -p weft-engine
TSAN_PACKAGES := $(SANITIZED_API)

# Naming the target keeps the flags away from build scripts and macros. Some tests panic on purpose,
# and a backtrace takes many seconds under a sanitizer.
SANITIZED_TEST = RUSTC_BOOTSTRAP=1 RUST_BACKTRACE=0 $(CARGO) test --tests --no-fail-fast \
	--target $(shell rustc --print host-tuple) --target-dir $(CARGO_TARGET_DIR)/$(@:test-%=%)

.PHONY: test-sanitizers test-asan test-tsan rust-src

test-sanitizers: test-asan test-tsan

# llvm has the symbolizer, without which reports name no functions.
test-asan:
	@mk/need llvm
	RUSTFLAGS="-Zsanitizer=address -Cforce-frame-pointers" ASAN_OPTIONS=detect_leaks=1 \
		LSAN_OPTIONS="suppressions='$(CURDIR)/tests/api/leaks.supp'" \
		$(SANITIZED_TEST) $(ASAN_PACKAGES)

# The variable is Cargo's only way to take that source from outside the toolchain.
test-tsan: rust-src
	@mk/need llvm
	RUSTFLAGS="-Zsanitizer=thread --cfg thread_sanitizer" \
		__CARGO_TESTS_ONLY_SRC_ROOT=$(abspath $(RUST_SRC))/lib/rustlib/src/rust/library \
		$(SANITIZED_TEST) -Zbuild-std $(TSAN_PACKAGES)

rust-src:
	test -d $(RUST_SRC)/lib/rustlib/src || micromamba create --yes --quiet --prefix $(abspath $(RUST_SRC)) \
		--override-channels --channel conda-forge --no-deps rust-src=$(word 2,$(shell rustc --version))

# Checks of the Rust API's reference, and of the examples that are not Rust programs.

TEST_PACKAGES += g++ iproute2 util-linux
TEST_TARGETS += test-docs test-c-example test-example-provider

.PHONY: test-docs test-c-example test-example-provider

test-docs:
	RUSTDOCFLAGS="--deny warnings" $(CARGO) doc --no-deps -p weft

test-c-example: $(STAGE)/lib/libfabric.so.1
	for compiler in "$(CC)" "$(CXX) -x c++"; do \
		$$compiler -Wall -Wextra -Werror -I$(STAGE)/include examples/c/pingpong.c -L$(STAGE)/lib -lfabric \
			-o $(STAGE)/pingpong && \
		LD_LIBRARY_PATH=$(STAGE)/lib timeout 60 $(STAGE)/pingpong shm | grep 'counted to 2000' || exit; \
	done

test-example-provider: cargo-build
	FI_PROVIDER_PATH=+$(abspath $(BUILT))/libunix_fi.so $(BUILT)/conformance --jobs 4 --brief \
		--provider unix --complete --skip networks:: --skip strangers:: --skip a_broken_link \
		--skip a_first_post_over_a_cut_link --skip reach::

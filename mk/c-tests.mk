# The C tests: programs see only the generated headers and the linked library.

TEST_PACKAGES += g++ valgrind
TEST_TARGETS += test-headers test-c test-c-capped

.PHONY: test-headers test-c test-c-capped

$(STAGE)/c-tests: $(wildcard capi/tests/*.[ch]) $(STAGE)/lib/libfabric.so.1
$(STAGE)/c-capped: capi/tests/capped/cases.c $(wildcard capi/tests/harness.[ch]) $(STAGE)/lib/libfabric.so.1
$(STAGE)/c-tests $(STAGE)/c-capped:
	$(CC) -std=gnu2x -g -Wall -Wextra -Werror -Wno-missing-field-initializers -pthread \
		-I$(STAGE)/include -o $@ $(filter-out %.h,$^) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/lib'

# Each header stands alone, in C and in C++.
test-headers: $(STAGE)/include/rdma/fabric.h
	for language in c c++; do \
		$(CC) -x $$language -fsyntax-only -Wall -Wextra -Werror -I$(STAGE)/include \
			$(STAGE)/include/rdma/*.h $(STAGE)/include/rdma/providers/*.h || exit; \
	done
	@# As Mercury's build reads them.
	test "$$(grep -Ec '^#define FI_(MAJOR|MINOR)_VERSION [0-9]+$$' $<)" = 2

test-c: $(STAGE)/c-tests
	for provider in shm tcp; do \
		valgrind -q --error-exitcode=1 --fair-sched=yes --leak-check=full \
			--show-leak-kinds=definite --errors-for-leak-kinds=definite $< $$provider || exit; \
	done

test-c-capped: $(STAGE)/c-capped
	$< shm && $< tcp

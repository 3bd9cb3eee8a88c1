/*
 * Preloaded into a program whose pool is its one mapping of POOL_BYTES. It ends that program as soon as
 * the processor copies to or from the pool, or the device registers it again. A lease is registered by
 * itself on Soft-RoCE, whose windows have no bounds of their own.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* As in examples/src/bin/kv_cache.rs. */
enum { POOL_BYTES = 48 << 20 };

static _Atomic(char *) pool;

static bool is_in_pool(const void *address)
{
	return pool && (uintptr_t)address - (uintptr_t)pool < POOL_BYTES;
}

static void fail(const char *fault)
{
	warnx("%s", fault);
	_exit(3);
}

void *mmap64(void *address, size_t len, int protection, int flags, int fd, off64_t offset)
{
	void *mapped = (void *)syscall(SYS_mmap, address, len, protection, flags, fd, offset);
	if (len == POOL_BYTES) {
		pool = mapped;
		warnx("watching the pool");
	}
	return mapped;
}

void *memmove(void *to, const void *from, size_t len)
{
	extern void *__memmove_chk(void *, const void *, size_t, size_t);
	if (len > 0 && (is_in_pool(to) || is_in_pool(from)))
		fail("a page was copied");
	return __memmove_chk(to, from, len, len);
}

void *memcpy(void *to, const void *from, size_t len)
{
	return memmove(to, from, len);
}

/* What every driver's registration ends in. */
int ibv_cmd_reg_mr(void *domain, void *address, size_t len, uint64_t iova, int access, void *region, void *command,
		   size_t command_len, void *answer, size_t answer_len)
{
	static atomic_int count;
	__typeof__(ibv_cmd_reg_mr) *real = dlsym(RTLD_NEXT, "ibv_cmd_reg_mr");
	if (is_in_pool(address) && !(access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) && count++ > 0)
		fail("the pool was registered again");
	return real(domain, address, len, iova, access, region, command, command_len, answer, answer_len);
}

#define _GNU_SOURCE
#include "gpu.h"

#include <cuda.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job.h"

static atomic_bool is_forbidden;
static atomic_long calls;

/* The stand-in is compiled with -finstrument-functions, so each of its functions reports here. */
void __cyg_profile_func_enter(void *function, void *caller)
{
	Dl_info symbol;

	(void) caller;
	calls++;
	if (is_forbidden && dladdr(function, &symbol) && symbol.dli_sname &&
	    !strncmp(symbol.dli_sname, "cu", 2))
		fail("%s was called under FI_OPT_CUDA_API_PERMITTED = false", symbol.dli_sname);
}

void forbid_cuda(void)
{
	/* A stand-in that does not report would pass everything. */
	HOLDS(calls > 0);
	is_forbidden = true;
}

void permit_cuda(void)
{
	is_forbidden = false;
}

void open_gpu(int device)
{
	CUcontext context;

	OK(cuInit(0));
	OK(cuDevicePrimaryCtxRetain(&context, device));
	OK(cuCtxPushCurrent(context));
}

static char pattern(unsigned seed, size_t offset)
{
	return (char) ((offset + 1 + ((size_t) seed << 32)) * 0x9e3779b97f4a7c15 >> 56);
}

struct buffer allocate(enum place place, size_t len, unsigned seed)
{
	struct buffer buffer = { NULL, len, place };
	char *bytes = malloc(len);

	if (place == GPU)
		OK(cuMemAlloc((CUdeviceptr *) &buffer.base, len));
	else
		OK(posix_memalign((void **) &buffer.base, (size_t) getpagesize(), len));
	for (size_t i = 0; i < len; i++)
		bytes[i] = pattern(seed, i);
	store(buffer, 0, bytes, len);
	free(bytes);
	return buffer;
}

void release(struct buffer buffer)
{
	if (buffer.place == GPU)
		OK(cuMemFree((CUdeviceptr) buffer.base));
	else
		free(buffer.base);
}

int export_dmabuf(struct buffer buffer)
{
	int fd;

	OK(cuMemGetHandleForAddressRange(&fd, (CUdeviceptr) buffer.base, buffer.len,
					 CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
	return fd;
}

static void copy(enum place place, void *to, const void *from, size_t len)
{
	if (place == HOST)
		memcpy(to, from, len);
	else if (len > 0)
		OK(cuMemcpy((CUdeviceptr) to, (CUdeviceptr) from, len));
}

void store(struct buffer buffer, size_t at, const void *bytes, size_t len)
{
	HOLDS(at + len <= buffer.len);
	copy(buffer.place, buffer.base + at, bytes, len);
}

void load(struct buffer buffer, size_t at, void *bytes, size_t len)
{
	HOLDS(at + len <= buffer.len);
	copy(buffer.place, bytes, buffer.base + at, len);
}

void check_pattern(struct buffer buffer, size_t at, size_t len, unsigned seed, size_t from)
{
	char *bytes = malloc(len + 1);

	load(buffer, at, bytes, len);
	for (size_t i = 0; i < len; i++)
		if (bytes[i] != pattern(seed, from + i))
			fail("byte %zu of the %zu at offset %zu is wrong", i, len, at);
	free(bytes);
}

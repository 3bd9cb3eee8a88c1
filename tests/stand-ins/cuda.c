/* A stand-in for libcuda.so.1. NVIDIA's header gives each function its versioned name. */
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

enum { SYNCHRONOUS = 1, STACK_LIMIT = 8 };

struct CUctx_st { int retained; unsigned int flags; };
struct CUstream_st { CUcontext context; struct copy copy; };

static bool initialised;
static struct CUctx_st primary[DEVICE_COUNT];
static _Thread_local CUcontext stack[STACK_LIMIT];
static _Thread_local int depth;

#define ENTER LOCKED; REQUIRE(initialised)
#define ENTER_IN_CONTEXT ENTER; if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT

static int current_device(void)
{
	return (int)(stack[depth - 1] - primary);
}

CUresult cuInit(unsigned int flags)
{
	LOCKED;
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");

	REQUIRE(flags == 0);
	initialised = !visible || *visible;
	return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS
	switch (error) {
		NAME(CUDA_ERROR_NO_DEVICE);
		NAME(CUDA_ERROR_INVALID_VALUE);
		NAME(CUDA_ERROR_INVALID_CONTEXT);
		NAME(CUDA_ERROR_INVALID_DEVICE);
		NAME(CUDA_ERROR_INVALID_HANDLE);
	default:
		*name = NULL;
		return CUDA_ERROR_INVALID_VALUE;
	}
}

CUresult cuDeviceGetCount(int *count)
{
	ENTER;
	*count = DEVICE_COUNT;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER;
	*device = ordinal;
	return ordinal >= 0 && ordinal < DEVICE_COUNT ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	ENTER;
	REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED && device < DEVICE_COUNT);
	*value = 1;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER;
	REQUIRE(device >= 0 && device < DEVICE_COUNT);
	*context = &primary[device];
	primary[device].retained++;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
	ENTER;
	REQUIRE(context->retained > 0 && depth < STACK_LIMIT);
	stack[depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
	ENTER_IN_CONTEXT;
	*context = stack[--depth];
	return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned int *flags)
{
	ENTER_IN_CONTEXT;
	*flags = stack[depth - 1]->flags;
	return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned int flags)
{
	ENTER_IN_CONTEXT;
	REQUIRE(flags == CU_CTX_SYNC_MEMOPS);
	stack[depth - 1]->flags = flags;
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *names, void **values,
				CUdeviceptr address)
{
	ENTER;
	static const struct allocation unknown = { .device = CU_DEVICE_INVALID };
	const struct allocation *it = find(address) ?: &unknown;
	CUmemorytype type = it->kind == KIND_PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;

#define ANSWER(name, type, value) case CU_POINTER_ATTRIBUTE_##name: *(type *)values[i] = value; break
	for (unsigned int i = 0; i < count; i++) {
		switch (names[i]) {
			ANSWER(MEMORY_TYPE, unsigned int, it == &unknown ? 0 : type);
			ANSWER(IS_MANAGED, unsigned int, it->kind == KIND_MANAGED);
			ANSWER(SYNC_MEMOPS, unsigned int, it->flags & SYNCHRONOUS);
			ANSWER(DEVICE_ORDINAL, int, it->device);
			ANSWER(BUFFER_ID, unsigned long long, it->id);
			ANSWER(RANGE_START_ADDR, CUdeviceptr, it->base);
			ANSWER(RANGE_SIZE, size_t, it->len);
		default:
			return CUDA_ERROR_INVALID_VALUE;
		}
	}
	return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address)
{
	ENTER_IN_CONTEXT;
	if (name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || !find(address))
		return CUDA_ERROR_INVALID_VALUE;
	find(address)->flags = *(const unsigned int *)value ? SYNCHRONOUS : 0;
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t len)
{
	ENTER_IN_CONTEXT;
	*address = allocate(KIND_DEVICE, current_device(), len)->base;
	return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned int flags)
{
	ENTER_IN_CONTEXT;
	REQUIRE(flags == CU_MEM_ATTACH_GLOBAL);
	*address = allocate(KIND_MANAGED, current_device(), len)->base;
	return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **base, size_t len, unsigned int flags)
{
	ENTER_IN_CONTEXT;
	REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE);
	*base = allocate(KIND_PINNED, current_device(), len)->bytes;
	return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr base)
{
	ENTER_IN_CONTEXT;
	struct allocation *it = find(base);

	REQUIRE(it && it->base == base && (it->kind == KIND_DEVICE || it->kind == KIND_MANAGED));
	release(it);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags)
{
	ENTER_IN_CONTEXT;
	REQUIRE(flags == CU_STREAM_NON_BLOCKING && (*stream = calloc(1, sizeof(**stream))));
	(*stream)->context = stack[depth - 1];
	return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream)
{
	ENTER_IN_CONTEXT;
	/* With pageable memory the call would not be asynchronous. */
	REQUIRE(stream->context == stack[depth - 1] && find(to) && find(from));
	start_copy(&stream->copy, to, from, len);
	return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
	ENTER_IN_CONTEXT;
	return poll_copy(&stream->copy) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len)
{
	ENTER_IN_CONTEXT;
	struct copy copy = { 0 };

	for (start_copy(&copy, to, from, len); !poll_copy(&copy);)
		;
	return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
	ENTER_IN_CONTEXT;
	return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base)
{
	ENTER_IN_CONTEXT;
	struct allocation *it = find(base);

	if (!it || it->kind != KIND_DEVICE)
		return CUDA_ERROR_INVALID_VALUE;
	REQUIRE(it->base == base && it->flags & SYNCHRONOUS);
	struct export made = export(it);
	/* Both ends of the handle count, so that it must travel whole. */
	memcpy(handle->reserved, &made, sizeof(made));
	memcpy(handle->reserved + sizeof(*handle) - sizeof(made), &made, sizeof(made));
	return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)
{
	ENTER_IN_CONTEXT;
	struct export given;

	REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
	memcpy(&given, handle.reserved, sizeof(given));
	if (memcmp(&given, handle.reserved + sizeof(handle) - sizeof(given), sizeof(given)))
		return CUDA_ERROR_INVALID_HANDLE;
	if (given.pid == getpid())
		return CUDA_ERROR_INVALID_CONTEXT;
	struct allocation *it = import(&given, current_device());
	if (!it)
		return CUDA_ERROR_INVALID_HANDLE;
	*address = it->base;
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base)
{
	ENTER_IN_CONTEXT;
	struct allocation *it = find(base);

	REQUIRE(it && it->base == base && it->kind == KIND_IMPORTED && it->device == current_device());
	release(it);
	return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t len,
				       CUmemRangeHandleType type, unsigned long long flags)
{
	ENTER_IN_CONTEXT;
	struct allocation *it = find(address);
	size_t page = (size_t)sysconf(_SC_PAGESIZE);

	REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0);
	if (!it || it->kind != KIND_DEVICE || address % page || len % page)
		return CUDA_ERROR_INVALID_VALUE;
	/* A file cannot start in the middle of another, so the descriptor's position says where this one does. */
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", export(it).fd);
	*(int *)handle = open(path, O_RDWR | O_CLOEXEC);
	REQUIRE(lseek(*(int *)handle, address - it->base, SEEK_SET) >= 0);
	return CUDA_SUCCESS;
}

/* For the stand-in of GDRCopy: the contents of a page that may be pinned, and its allocation. */
char *stand_in_page(uintptr_t page, uint64_t *id, int pins, int copies)
{
	LOCKED;
	struct allocation *it = find(page);

	counts.pins += pins;
	counts.window_copies += copies;
	if (!it || it->kind != KIND_DEVICE)
		return NULL;
	REQUIRE(it->flags & SYNCHRONOUS || pins < 0);
	*id = it->id;
	return it->bytes + (page - it->base);
}

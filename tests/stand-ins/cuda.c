/* A stand-in for libcuda.so.1. NVIDIA's header gives each function its versioned name. */
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

enum { SYNCHRONOUS = 1, VIRTUAL = 2, STACK_LIMIT = 8 };

struct CUctx_st { int retained; unsigned int flags; };
struct CUstream_st { CUcontext context; struct copy copy; };

/* An allocation as its exporter knows it. Both ends of a handle count, so that it must travel whole. */
struct handle { struct export export; uint64_t base, device, unused, inode_again; };
_Static_assert(sizeof(struct handle) == sizeof(CUipcMemHandle), "a handle is full");

/* The handles that are open. */
static struct opened { struct opened *next; uintptr_t base; struct handle handle; } *opened;
/* The last range from cuMemAddressReserve. */
static struct { uintptr_t base; size_t len; } reservation;
static enum { NO_CAPTURE, CAPTURING, CAPTURE_SPOILT } capture;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static bool initialised;
static struct CUctx_st primary[DEVICE_COUNT];
static _Thread_local CUcontext stack[STACK_LIMIT];
static _Thread_local int depth;

#define ENTER LOCKED; REQUIRE(initialised)
#define ENTER_IN_CONTEXT ENTER; if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT

/* Allocating, freeing and querying count as unsafe while any thread captures in the global mode. */
#define ENTER_UNSAFE_CALL ENTER_IN_CONTEXT; if (spoils_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

static bool spoils_capture(void)
{
	if (capture == NO_CAPTURE || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	capture = CAPTURE_SPOILT;
	return true;
}

static struct opened **opened_at(uintptr_t base)
{
	struct opened **link = &opened;

	while ((*link)->base != base)
		link = &(*link)->next;
	return link;
}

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
	counts.contexts += !primary[device].retained++;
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
	/* A peer's memory stays on its own device, whichever context has mapped it. */
	int device = it->kind == KIND_IMPORTED ? (int)(*opened_at(it->base))->handle.device : it->device;
	bool is_virtual = it->flags & VIRTUAL;

#define ANSWER(name, type, value) case CU_POINTER_ATTRIBUTE_##name: *(type *)values[i] = value; break
	for (unsigned int i = 0; i < count; i++) {
		switch (names[i]) {
			ANSWER(MEMORY_TYPE, unsigned int, it == &unknown ? 0 : type);
			ANSWER(IS_MANAGED, unsigned int, it->kind == KIND_MANAGED);
			ANSWER(SYNC_MEMOPS, unsigned int, it->flags & SYNCHRONOUS);
			ANSWER(DEVICE_ORDINAL, int, device);
			ANSWER(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned int, it->kind == KIND_DEVICE && !is_virtual);
			ANSWER(BUFFER_ID, unsigned long long, it->id);
			ANSWER(RANGE_START_ADDR, CUdeviceptr, is_virtual ? reservation.base : it->base);
			ANSWER(RANGE_SIZE, size_t, is_virtual ? reservation.len : it->len);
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
	if (find(address)->flags & VIRTUAL)
		return CUDA_ERROR_NOT_SUPPORTED;
	find(address)->flags = *(const unsigned int *)value ? SYNCHRONOUS : 0;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *len, CUdeviceptr address)
{
	ENTER_IN_CONTEXT;
	struct allocation *it = find(address);

	if (!it)
		return CUDA_ERROR_NOT_FOUND;
	*base = it->base;
	*len = it->len;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t len, size_t alignment, CUdeviceptr hint,
			     unsigned long long flags)
{
	ENTER;
	REQUIRE(!alignment && !hint && !flags);
	*base = reservation.base = reserve(reservation.len = len);
	return CUDA_SUCCESS;
}

/* The memory itself is made when it is mapped, so its handle is only its device. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *kind,
		     unsigned long long flags)
{
	ENTER;
	REQUIRE(len > 0 && !flags && kind->type == CU_MEM_ALLOCATION_TYPE_PINNED);
	REQUIRE(kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
	*handle = (unsigned)kind->location.id;
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr base, size_t len, size_t offset, CUmemGenericAllocationHandle handle,
		  unsigned long long flags)
{
	ENTER;
	REQUIRE(!offset && !flags && base >= reservation.base);
	REQUIRE(base + len <= reservation.base + reservation.len);
	allocate_at(base, (int)handle, len)->flags = VIRTUAL;
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t len, const CUmemAccessDesc *rights, size_t count)
{
	ENTER;
	REQUIRE(find(base) && find(base)->len == len && count == 1);
	REQUIRE(rights->location.id == find(base)->device && rights->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode previous = capture_mode;

	capture_mode = *mode;
	*mode = previous;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
	ENTER_IN_CONTEXT;
	REQUIRE(stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture == NO_CAPTURE);
	capture = CAPTURING;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	ENTER_IN_CONTEXT;
	bool spoilt = capture == CAPTURE_SPOILT;

	REQUIRE(stream && graph && capture != NO_CAPTURE);
	capture = NO_CAPTURE;
	return spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t len)
{
	ENTER_UNSAFE_CALL;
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
	ENTER_UNSAFE_CALL;
	REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE);
	*base = allocate(KIND_PINNED, current_device(), len)->bytes;
	return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr base)
{
	ENTER_UNSAFE_CALL;
	struct allocation *it = find(base);

	REQUIRE(it && it->base == base && (it->kind == KIND_DEVICE || it->kind == KIND_MANAGED));
	release(it);
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags)
{
	ENTER_IN_CONTEXT;
	/* Any other would wait for the default stream, whose kernel may wait for a message. */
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
	ENTER_UNSAFE_CALL;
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

	if (!it || it->kind != KIND_DEVICE || it->flags & VIRTUAL)
		return CUDA_ERROR_INVALID_VALUE;
	REQUIRE(it->base == base && it->flags & SYNCHRONOUS);
	struct handle made = { .export = export(it), .base = base, .device = (uint64_t)it->device };
	made.inode_again = made.export.inode;
	memcpy(handle, &made, sizeof(made));
	return CUDA_SUCCESS;
}

/* Whether the exporter has freed one allocation, and made the other at its addresses. */
static bool replaces(const struct handle *new, const struct handle *old)
{
	return new->export.pid == old->export.pid && new->export.id != old->export.id &&
	       new->base < old->base + old->export.len && old->base < new->base + new->export.len;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)
{
	ENTER_UNSAFE_CALL;
	struct handle given;

	REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
	memcpy(&given, &handle, sizeof(given));
	if (given.inode_again != given.export.inode)
		return CUDA_ERROR_INVALID_HANDLE;
	if (given.export.pid == getpid())
		return CUDA_ERROR_INVALID_CONTEXT;
	for (struct opened *other = opened; other; other = other->next)
		if (replaces(&given, &other->handle))
			return CUDA_ERROR_ALREADY_MAPPED;
	struct allocation *it = import(&given.export, current_device());
	if (!it)
		return CUDA_ERROR_INVALID_HANDLE;
	struct opened *entry = malloc(sizeof(*entry));
	REQUIRE(entry);
	*entry = (struct opened){ opened, it->base, given };
	opened = entry;
	*address = it->base;
	return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base)
{
	ENTER_UNSAFE_CALL;
	struct allocation *it = find(base);

	REQUIRE(it && it->base == base && it->kind == KIND_IMPORTED && it->device == current_device());
	struct opened **link = opened_at(base), *entry = *link;
	*link = entry->next;
	free(entry);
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
	REQUIRE(it->flags & (SYNCHRONOUS | VIRTUAL) || pins < 0);
	*id = it->id;
	return it->bytes + (page - it->base);
}

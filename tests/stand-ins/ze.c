/*
 * A stand-in for libze_loader.so.1, with one driver. As in Intel's, every context knows every
 * allocation, and an exported descriptor stays the driver's.
 */
#include <fcntl.h>
#include <level_zero/ze_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

struct _ze_driver_handle_t { int unused; };
struct _ze_device_handle_t { int unused; };
struct _ze_context_handle_t { int unused; };
struct _ze_command_list_handle_t { ze_context_handle_t context; int device; uint32_t group; };
struct _ze_event_pool_handle_t { ze_context_handle_t context; uint32_t count; };
struct _ze_event_handle_t { ze_context_handle_t context; bool signalled; uint32_t group; struct copy copy; };

/* As on Intel's devices, the first group of queues runs kernels too, and copies take turns with them. */
enum { COMPUTE_GROUP, COPY_GROUP, GROUP_COUNT };

static bool initialised;
static struct _ze_driver_handle_t driver;
static struct _ze_device_handle_t devices[DEVICE_COUNT];

#define ENTER LOCKED; REQUIRE(initialised)
#define NEW(handle) REQUIRE((*handle = calloc(1, sizeof(**handle))))

static int number_of(ze_device_handle_t device)
{
	REQUIRE(device >= devices && device < devices + DEVICE_COUNT);
	return (int)(device - devices);
}

static bool reaches(int device, const void *address)
{
	struct allocation *it = find((uintptr_t)address);

	return it && (it->kind == KIND_PINNED || it->device == device);
}

ze_result_t zeInit(ze_init_flags_t flags)
{
	LOCKED;
	REQUIRE(flags == ZE_INIT_FLAG_GPU_ONLY);
	initialised = true;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers)
{
	ENTER;
	if (drivers && *count > 0)
		drivers[0] = &driver;
	*count = 1;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGet(ze_driver_handle_t owner, uint32_t *count, ze_device_handle_t *handles)
{
	ENTER;
	REQUIRE(owner == &driver);
	for (uint32_t i = 0; handles && i < *count && i < DEVICE_COUNT; i++)
		handles[i] = &devices[i];
	*count = DEVICE_COUNT;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count, ze_device_handle_t *parts)
{
	ENTER;
	(void)number_of(device), (void)parts;
	*count = 0;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
						   ze_command_queue_group_properties_t *groups)
{
	ENTER;
	(void)number_of(device);
	for (uint32_t i = 0; groups && i < *count && i < GROUP_COUNT; i++) {
		REQUIRE(groups[i].stype == ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
		groups[i].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY |
				  (i == COMPUTE_GROUP ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0);
		groups[i].numQueues = 1;
	}
	*count = GROUP_COUNT;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextCreate(ze_driver_handle_t owner, const ze_context_desc_t *desc,
			    ze_context_handle_t *context)
{
	ENTER;
	REQUIRE(owner == &driver && desc->stype == ZE_STRUCTURE_TYPE_CONTEXT_DESC && desc->flags == 0);
	NEW(context);
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
			     size_t len, size_t alignment, ze_device_handle_t device, void **base)
{
	ENTER;
	const ze_external_memory_export_desc_t *export = desc->pNext;
	struct allocation *made;

	REQUIRE(context && desc->stype == ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC && alignment == 0);
	REQUIRE(desc->flags == 0 && desc->ordinal == 0);
	REQUIRE(!export || export->stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC);
	made = allocate(KIND_DEVICE, number_of(device), len);
	made->flags = export ? export->flags : 0;
	*base = (void *)made->base;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc,
			   size_t len, size_t alignment, void **base)
{
	ENTER;
	REQUIRE(context && desc->stype == ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC && alignment == 0);
	*base = allocate(KIND_PINNED, -1, len)->bytes;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemFree(ze_context_handle_t context, void *base)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(context && it && it->base == (uintptr_t)base && it->kind != KIND_IMPORTED);
	release(it);
	return ZE_RESULT_SUCCESS;
}

/*
 * As in Intel's, a handle starts with a descriptor. In a plain one that is of the process that opens
 * the handle. An opaque one names the exporter, from which the driver itself takes the descriptor.
 */
struct handle { int fd, unused; size_t len; uint32_t exporter; };

ze_result_t zeMemGetIpcHandle(ze_context_handle_t context, const void *base, ze_ipc_mem_handle_t *handle)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(context && it && it->base == (uintptr_t)base && it->kind == KIND_DEVICE);
	struct handle made = { export(it).fd, 0, it->len, conditions.opaque_handles ? (uint32_t)getpid() : 0 };
	memcpy(handle->data, &made, offsetof(struct handle, exporter) + sizeof(made.exporter));
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemOpenIpcHandle(ze_context_handle_t context, ze_device_handle_t device,
			       ze_ipc_mem_handle_t handle, ze_ipc_memory_flags_t flags, void **base)
{
	ENTER;
	struct handle named;

	REQUIRE(context && flags == 0);
	memcpy(&named, handle.data, sizeof(named));
	if (conditions.opaque_handles) {
		char path[64];

		snprintf(path, sizeof(path), "/proc/%u/fd/%d", named.exporter, named.fd);
		named.fd = open(path, O_RDWR | O_CLOEXEC);
	}
	struct allocation *made = import_descriptor(named.fd, number_of(device), named.len);
	if (conditions.opaque_handles)
		close(named.fd);
	if (!made)
		return ZE_RESULT_ERROR_INVALID_ARGUMENT;
	*base = (void *)made->base;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemCloseIpcHandle(ze_context_handle_t context, const void *base)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(context && it && it->base == (uintptr_t)base && it->kind == KIND_IMPORTED);
	release(it);
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
				    ze_memory_allocation_properties_t *properties,
				    ze_device_handle_t *device)
{
	ENTER;
	struct allocation *it = find((uintptr_t)address);
	ze_external_memory_export_fd_t *wanted = properties->pNext;

	if (!address)
		return ZE_RESULT_ERROR_INVALID_NULL_POINTER;
	REQUIRE(context && properties->stype == ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
	properties->type = ZE_MEMORY_TYPE_UNKNOWN;
	if (!it)
		return ZE_RESULT_SUCCESS;
	properties->type = it->kind == KIND_PINNED ? ZE_MEMORY_TYPE_HOST : ZE_MEMORY_TYPE_DEVICE;
	properties->id = it->id;
	properties->pageSize = DEVICE_PAGE;
	if (device)
		*device = it->device < 0 ? NULL : &devices[it->device];
	if (wanted) {
		REQUIRE(wanted->stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD);
		REQUIRE(wanted->flags == ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF);
		if (!(it->flags & wanted->flags))
			return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
		wanted->fd = export(it).fd;
	}
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **base,
				 size_t *len)
{
	ENTER;
	struct allocation *it = find((uintptr_t)address);

	REQUIRE(context && it);
	*base = (void *)it->base;
	*len = it->len;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
					 const ze_command_queue_desc_t *desc,
					 ze_command_list_handle_t *list)
{
	ENTER;
	REQUIRE(desc->stype == ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC && desc->flags == 0);
	REQUIRE(desc->mode == ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS && desc->ordinal < GROUP_COUNT);
	NEW(list);
	**list = (struct _ze_command_list_handle_t){ context, number_of(device), desc->ordinal };
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *desc,
			      uint32_t count, ze_device_handle_t *users, ze_event_pool_handle_t *pool)
{
	ENTER;
	REQUIRE(desc->stype == ZE_STRUCTURE_TYPE_EVENT_POOL_DESC && desc->count > 0);
	REQUIRE(desc->flags == ZE_EVENT_POOL_FLAG_HOST_VISIBLE && count == 1 && number_of(*users) >= 0);
	NEW(pool);
	**pool = (struct _ze_event_pool_handle_t){ context, desc->count };
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t *desc,
			  ze_event_handle_t *event)
{
	ENTER;
	REQUIRE(desc->stype == ZE_STRUCTURE_TYPE_EVENT_DESC && desc->index < pool->count);
	/* Otherwise the device's caches need not be flushed when the event is signalled. */
	REQUIRE(desc->signal == ZE_EVENT_SCOPE_FLAG_HOST);
	NEW(event);
	(*event)->context = pool->context;
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to, const void *from,
					  size_t len, ze_event_handle_t event, uint32_t count,
					  ze_event_handle_t *dependencies)
{
	ENTER;
	REQUIRE(event->context == list->context && !event->signalled && count == 0 && !dependencies);
	REQUIRE(reaches(list->device, to) && reaches(list->device, from));
	event->group = list->group;
	start_copy(&event->copy, (uintptr_t)to, (uintptr_t)from, len);
	return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event)
{
	ENTER;
	if (event->group == COMPUTE_GROUP && conditions.kernel_waits)
		return ZE_RESULT_NOT_READY;
	event->signalled |= event->copy.polls > 0 && poll_copy(&event->copy);
	return event->signalled ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

ze_result_t zeEventHostReset(ze_event_handle_t event)
{
	ENTER;
	REQUIRE(event->copy.polls == 0);
	event->signalled = false;
	return ZE_RESULT_SUCCESS;
}

/* A stand-in for libhsa-runtime64.so.1. Each agent has a pool that cannot be used and one that can. */
#include <fcntl.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"

/* Agents are numbered from the host; a pool is its agent's number, doubled, plus one if usable. */
enum { HOST = 100, FIRST_GPU, END_OF_AGENTS = FIRST_GPU + DEVICE_COUNT };

/* A flag beside those for the GPUs. */
enum { VIRTUAL = 1 << DEVICE_COUNT };

struct signal { hsa_signal_value_t value; struct copy copy; };

_Static_assert(sizeof(struct export) == sizeof(hsa_amd_ipc_memory_t), "an export fills a handle");

static bool initialised;

#define ENTER LOCKED; REQUIRE(initialised)

static int device_of(hsa_agent_t agent)
{
	REQUIRE(agent.handle >= HOST && agent.handle < END_OF_AGENTS);
	return (int)agent.handle - FIRST_GPU;
}

/* An allocation's flags have a bit for each GPU that was allowed access. */
static bool reaches(int device, const struct allocation *it)
{
	return it && (it->device == device || it->flags & 1u << device);
}

hsa_status_t hsa_init(void)
{
	LOCKED;
	initialised = true;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text)
{
	*text = "HSA_STATUS_ERROR_INVALID_ARGUMENT";
	return status == HSA_STATUS_ERROR_INVALID_ARGUMENT ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data)
{
	ENTER;
	for (uint64_t handle = HOST; handle < END_OF_AGENTS; handle++)
		REQUIRE(visit((hsa_agent_t){ handle }, data) == HSA_STATUS_SUCCESS);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void *value)
{
	ENTER;
	REQUIRE(attribute == HSA_AGENT_INFO_DEVICE);
	*(hsa_device_type_t *)value = device_of(agent) < 0 ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent,
		hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *), void *data)
{
	ENTER;
	for (uint64_t usable = 0; usable < 2; usable++)
		REQUIRE(visit((hsa_amd_memory_pool_t){ agent.handle * 2 + usable }, data) == 0);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
					  hsa_amd_memory_pool_info_t attribute, void *value)
{
	ENTER;
	switch (attribute) {
	case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
		*(hsa_amd_segment_t *)value = pool.handle % 2 ? HSA_AMD_SEGMENT_GLOBAL : HSA_AMD_SEGMENT_GROUP;
		return HSA_STATUS_SUCCESS;
	case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED:
		*(bool *)value = pool.handle % 2;
		return HSA_STATUS_SUCCESS;
	case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS:
		*(uint32_t *)value = pool.handle / 2 == HOST ? HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED
							     : HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
		return HSA_STATUS_SUCCESS;
	default:
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	}
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t len, uint32_t flags,
					  void **base)
{
	ENTER;
	int device = device_of((hsa_agent_t){ pool.handle / 2 });

	REQUIRE(pool.handle % 2 && flags == 0);
	*base = (void *)allocate(device < 0 ? KIND_PINNED : KIND_DEVICE, device, len)->base;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_free(void *base)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(it && it->base == (uintptr_t)base && it->kind != KIND_IMPORTED);
	release(it);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents,
					 const uint32_t *flags, const void *base)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(it && count > 0 && !flags);
	it->flags = 0;
	for (uint32_t i = 0; i < count; i++)
		it->flags |= 1u << device_of(agents[i]);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void *address, hsa_amd_pointer_info_t *info,
				  void *(*allocator)(size_t), uint32_t *count, hsa_agent_t **agents)
{
	ENTER;
	struct allocation *it = find((uintptr_t)address);
	hsa_amd_pointer_info_t whole = { .size = info->size, .type = HSA_EXT_POINTER_TYPE_UNKNOWN };

	if (!address)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	REQUIRE(!allocator && !count && !agents && info->size <= sizeof(whole));
	if (it && it->flags & VIRTUAL) {
		/* Older runtimes call it unknown. Newer ones give the mapping's size, from the very address. */
		whole.type = (hsa_amd_pointer_type_t)conditions.virtual_pointer_type;
		whole.agentBaseAddress = (void *)address;
		whole.sizeInBytes = it->len;
		whole.agentOwner.handle = whole.type == 6 ? (uint64_t)(FIRST_GPU + it->device) : 0;
	} else if (it) {
		whole.type = it->kind == KIND_IMPORTED ? HSA_EXT_POINTER_TYPE_IPC : HSA_EXT_POINTER_TYPE_HSA;
		whole.agentBaseAddress = (void *)it->base;
		whole.sizeInBytes = it->len;
		whole.agentOwner.handle = (uint64_t)(FIRST_GPU + it->device);
	}
	memcpy(info, &whole, whole.size);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_register_deallocation_callback(void *address,
		hsa_amd_deallocation_callback_t notify, void *data)
{
	ENTER;
	struct allocation *it = find((uintptr_t)address);

	/* Only hsa_amd_memory_pool_free notifies. */
	REQUIRE(it && it->kind != KIND_IMPORTED && !(it->flags & VIRTUAL) && notify);
	it->on_free = notify;
	it->on_free_data = data;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count,
			       const hsa_agent_t *consumers, hsa_signal_t *signal)
{
	ENTER;
	struct signal *made = calloc(1, sizeof(*made));

	REQUIRE(made && count == 0 && !consumers);
	made->value = value;
	signal->handle = (uintptr_t)made;
	return HSA_STATUS_SUCCESS;
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value)
{
	ENTER;
	((struct signal *)signal.handle)->value = value;
}

hsa_signal_value_t hsa_signal_load_scacquire(hsa_signal_t signal)
{
	ENTER;
	struct signal *it = (struct signal *)signal.handle;

	if (it->copy.polls > 0 && poll_copy(&it->copy))
		it->value--;
	return it->value;
}

hsa_status_t hsa_amd_memory_async_copy(void *to, hsa_agent_t to_agent, const void *from,
				       hsa_agent_t from_agent, size_t len, uint32_t count,
				       const hsa_signal_t *dependencies, hsa_signal_t signal)
{
	ENTER;
	struct allocation *target = find((uintptr_t)to), *source = find((uintptr_t)from);
	int gpu = device_of(device_of(to_agent) < 0 ? from_agent : to_agent);

	REQUIRE(count == 0 && !dependencies && gpu >= 0 && reaches(gpu, target) && reaches(gpu, source));
	REQUIRE(target->device == device_of(to_agent) && source->device == device_of(from_agent));
	start_copy(&((struct signal *)signal.handle)->copy, (uintptr_t)to, (uintptr_t)from, len);
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_create(void *base, size_t len, hsa_amd_ipc_memory_t *handle)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	if (!it || it->kind != KIND_DEVICE || it->flags & VIRTUAL || it->base != (uintptr_t)base ||
	    it->len != len)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	struct export made = export(it);
	memcpy(handle, &made, sizeof(made));
	return HSA_STATUS_SUCCESS;
}

static bool exporter_is_silent(void)
{
	LOCKED;
	return conditions.exporter_is_silent;
}

/* With dma-bufs, the runtime asks a thread of the exporter's for the descriptor. */
hsa_status_t hsa_amd_ipc_memory_attach(const hsa_amd_ipc_memory_t *handle, size_t len,
				       uint32_t count, const hsa_agent_t *agents, void **address)
{
	while (exporter_is_silent())
		usleep(1000);
	ENTER;
	struct export given;

	REQUIRE(count == 1);
	memcpy(&given, handle, sizeof(given));
	struct allocation *it = given.len == len ? import(&given, device_of(agents[0])) : NULL;
	if (!it)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	*address = (void *)it->base;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_ipc_memory_detach(void *base)
{
	ENTER;
	struct allocation *it = find((uintptr_t)base);

	REQUIRE(it && it->base == (uintptr_t)base && it->kind == KIND_IMPORTED);
	release(it);
	return HSA_STATUS_SUCCESS;
}

/* What hipMemCreate and hipMemMap make, in the middle of a reservation three times as long. */
void *stand_in_map_virtual(int device, size_t len)
{
	ENTER;
	struct allocation *made = allocate_at(reserve(3 * len) + len, device, len);

	made->flags = VIRTUAL;
	return (void *)made->base;
}

/* The next two are newer than Debian 12's header, which therefore does not check them. */
hsa_status_t hsa_amd_vmem_get_access(void *address, hsa_access_permission_t *rights, hsa_agent_t agent)
{
	ENTER;
	/* As in ROCm 6, the address after a mapping's last counts too. */
	struct allocation *it = find((uintptr_t)address) ?: find((uintptr_t)address - 1);

	*rights = 0;
	if (!it || !(it->flags & VIRTUAL))
		return HSA_STATUS_ERROR_INVALID_ALLOCATION;
	REQUIRE(device_of(agent) >= 0);
	*rights = it->device == device_of(agent) ? HSA_ACCESS_PERMISSION_RW : 0;
	return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t len, int *fd, uint64_t *offset)
{
	ENTER;
	struct allocation *it = find((uintptr_t)address);

	REQUIRE(it && it->kind == KIND_DEVICE && len > 0);
	*offset = (uintptr_t)address - it->base;
	REQUIRE(len <= it->len - *offset);
	*fd = fcntl(export(it).fd, F_DUPFD_CLOEXEC, 0);
	return HSA_STATUS_SUCCESS;
}

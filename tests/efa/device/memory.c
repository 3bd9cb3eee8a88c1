/*
 * Regions, and the bytes in them.
 *
 * A region's pages are a fixed buffer in one of the device's io_urings, where its owner pinned them.
 * So they stay the region's through mprotect, munmap and fork, as they do under a real driver. Bytes
 * go from one region to another through a pipe, the wire.
 *
 * io_uring pins no read-only or file-backed page, and at most 1 GiB at once. Such a region, one of
 * a user other than root, and the stand-in GPU's are reached by address, through /proc/PID/mem.
 * A dma-buf is any file.
 */
#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include "device.h"

enum { RING_SLOTS = 1024, SLOTS = 1 << 23, INDEX_BITS = 20, GENERATIONS = 16 };

/* A key has 24 bits. That an index is reused at once, under the next of few generations, is a guess. */
struct keys {
	struct region *regions[MAX_REGIONS];
	uint8_t generations[MAX_REGIONS];
	uint32_t lowest_free;
};

static struct io_uring *rings[SLOTS / RING_SLOTS];
static uint32_t freed[SLOTS], freed_count, never_used;

static int wire[2];
static char staging[WIRE_LEN];

static struct io_uring *ring_of(uint32_t slot)
{
	struct io_uring **ring = &rings[slot / RING_SLOTS];

	if (!*ring) {
		*ring = allocate(sizeof **ring);
		MUST(!(errno = -io_uring_queue_init(1, *ring, 0)));
		MUST(!(errno = -io_uring_register_buffers_sparse(*ring, RING_SLOTS)));
	}
	return *ring;
}

void memory_open(void)
{
	MUST(!pipe2(wire, O_NONBLOCK) && fcntl(wire[0], F_SETPIPE_SZ, 2 * WIRE_LEN) >= 0);
	/* A kernel without io_uring is reported before the command starts. */
	ring_of(0);
	for (unsigned i = 0; i < adapter_count; i++)
		adapters[i].keys = allocate(sizeof(struct keys));
}

struct region *region_create(struct domain *domain, const struct ib_uverbs_reg_mr *wanted, int dmabuf)
{
	struct adapter *adapter = domain->object.context->adapter;
	struct keys *keys = adapter->keys;

	while (keys->regions[keys->lowest_free])
		keys->lowest_free++;

	/* Adapters differ in their keys, so that one used on the wrong adapter fails. */
	uint32_t index = keys->lowest_free, generation = (++keys->generations[index] + adapter->number) % GENERATIONS;
	struct region *made = NEW(struct region, .domain = domain, .key = generation << INDEX_BITS | index,
				  .access = wanted->access_flags, .address = wanted->hca_va, .len = wanted->length,
				  .start = wanted->start, .dmabuf = dmabuf,
				  .pin_slot = freed_count ? freed[--freed_count] : never_used++);

	object_add(&made->object, domain->object.context, REGION, 0);
	keys->regions[index] = made;
	domain->object.users++;
	count(adapter, REGISTRATIONS, 1);
	count(adapter, REGISTERED_BYTES, made->len);
	return made;
}

struct pin region_pin(const struct region *region)
{
	return (struct pin){ ring_of(region->pin_slot)->ring_fd, region->pin_slot % RING_SLOTS };
}

void region_release(struct region *region)
{
	struct adapter *adapter = region->object.context->adapter;
	uint32_t index = region->key % MAX_REGIONS, slot = region->pin_slot;

	MUST(io_uring_register_buffers_update_tag(ring_of(slot), slot % RING_SLOTS, &(struct iovec){ 0 }, NULL, 1) == 1);
	freed[freed_count++] = slot;
	if (region->dmabuf >= 0)
		close(region->dmabuf);
	adapter->keys->regions[index] = NULL;
	if (index < adapter->keys->lowest_free)
		adapter->keys->lowest_free = index;
	region->domain->object.users--;
	count(adapter, REGISTERED_BYTES, -region->len);
}

/* Even an empty segment needs a key, or libfabric would keep no buffer for the purpose. */
struct region *region_for(struct domain *domain, struct segment segment, uint32_t access)
{
	struct region *it = domain->object.context->adapter->keys->regions[segment.key % MAX_REGIONS];

	if (!it || it->key != segment.key || it->domain != domain || (it->access & access) != access)
		return NULL;

	uint64_t offset = segment.address - it->address;

	return offset <= it->len && segment.len <= it->len - offset ? it : NULL;
}

/* Gives false if the region is not pinned. */
static bool move_pinned(struct region *region, int opcode, int end, uint64_t start, size_t len)
{
	if (region->dmabuf >= 0)
		return false;

	struct io_uring *ring = ring_of(region->pin_slot);
	struct io_uring_sqe *submission = io_uring_get_sqe(ring);
	struct io_uring_cqe *outcome;

	io_uring_prep_rw(opcode, submission, end, (void *)start, len, -1);
	submission->buf_index = region->pin_slot % RING_SLOTS;
	MUST(io_uring_submit(ring) == 1);
	while (io_uring_wait_cqe(ring, &outcome))
		;

	int moved = outcome->res;

	io_uring_cqe_seen(ring, outcome);
	errno = -moved;
	MUST(moved == (int)len || moved == -EFAULT);
	return moved != -EFAULT;
}

static int file_of(const struct region *region)
{
	return region->dmabuf >= 0 ? region->dmabuf : region->object.context->memory;
}

void wire_put_bytes(const void *bytes, size_t len)
{
	MUST(write(wire[1], bytes, len) == (ssize_t)len);
}

/* Pages that an unpinned region has lost read as zeros and swallow writes: a real adapter would not fail either. */
void wire_put(struct region *from, uint64_t address, size_t len)
{
	uint64_t start = from->start + (address - from->address);

	if (!len || move_pinned(from, IORING_OP_WRITE_FIXED, wire[1], start, len))
		return;
	if (pread(file_of(from), staging, len, start) != (ssize_t)len)
		memset(staging, 0, len);
	wire_put_bytes(staging, len);
}

void wire_take(struct region *into, uint64_t address, size_t len)
{
	uint64_t start = into->start + (address - into->address);

	if (!len || move_pinned(into, IORING_OP_READ_FIXED, wire[0], start, len))
		return;
	MUST(read(wire[0], staging, len) == (ssize_t)len);
	(void)!pwrite(file_of(into), staging, len, start);
}

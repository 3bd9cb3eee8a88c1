#define _GNU_SOURCE
#include "device.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct counts counts;
struct conditions conditions;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void *allocations;
static uint64_t last_id;

void broken(const char *function, const char *rule)
{
	fprintf(stderr, "stand-in: %s requires %s\n", function, rule);
	abort();
}

int lock(void)
{
	return pthread_mutex_lock(&mutex);
}

void unlock(int *held)
{
	(void)held;
	pthread_mutex_unlock(&mutex);
}

long stand_in_count(const char *name)
{
	LOCKED;
#define COUNT(field) if (!strcmp(name, #field)) return counts.field
	COUNT(imports);
	COUNT(open_imports);
	COUNT(device_copies);
	COUNT(staged_copies);
	COUNT(pins);
	COUNT(window_copies);
	COUNT(exports);
	COUNT(import_attempts);
	COUNT(contexts);
	broken(__func__, "a known name");
}

long stand_in_set(const char *name, long value)
{
	LOCKED;
#define SET(field) if (!strcmp(name, #field)) return conditions.field = value
	SET(kernel_waits);
	SET(no_peer_access);
	SET(exporter_is_silent);
	SET(opaque_handles);
	SET(virtual_pointer_type);
	broken(__func__, "a known name");
}

static size_t whole_pages(size_t len)
{
	return (len + DEVICE_PAGE - 1) / DEVICE_PAGE * DEVICE_PAGE;
}

/* Overlapping ranges are equal. */
static int compare(const void *left, const void *right)
{
	const struct allocation *a = left, *b = right;

	return a->base + a->len <= b->base ? -1 : b->base + b->len <= a->base;
}

struct allocation *find(uintptr_t address)
{
	struct allocation probe = { .base = address, .len = 1 };
	struct allocation **found = tfind(&probe, &allocations, compare);

	return found ? *found : NULL;
}

static void *map(void *at, size_t len, int access, int flags, int fd)
{
	void *base = mmap(at, len, access, flags | MAP_NORESERVE, fd, 0);

	REQUIRE(base != MAP_FAILED);
	return base;
}

/* Like a real driver, it gives out the last freed address again when that fits. */
static struct { uintptr_t base; size_t len; } spare;

uintptr_t reserve(size_t len)
{
	uintptr_t base = spare.base;

	if (base && spare.len == len) {
		spare.base = 0;
		return base;
	}
	uintptr_t wide = (uintptr_t)map(NULL, len + DEVICE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1);
	base = whole_pages(wide);
	munmap((void *)wide, base - wide);
	munmap((void *)(base + len), wide + DEVICE_PAGE - base);
	return base;
}

static struct allocation *make(enum kind kind, uintptr_t base, int device, size_t len)
{
	struct allocation *made = malloc(sizeof(*made));
	char *bytes = map(NULL, whole_pages(len), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1);
	bool visible = kind == KIND_PINNED || kind == KIND_MANAGED;

	REQUIRE(made && len > 0);
	*made = (struct allocation){
		.base = visible ? (uintptr_t)bytes : base ?: reserve(whole_pages(len)),
		.len = len, .bytes = bytes, .kind = kind, .device = device, .id = ++last_id, .fd = -1,
	};
	REQUIRE(tsearch(made, &allocations, compare));
	return made;
}

struct allocation *allocate(enum kind kind, int device, size_t len)
{
	return make(kind, 0, device, len);
}

/* Backs a part of what was reserved. */
struct allocation *allocate_at(uintptr_t base, int device, size_t len)
{
	return make(KIND_DEVICE, base, device, len);
}

void release(struct allocation *allocation)
{
	REQUIRE(allocation->copies == 0);
	tdelete(allocation, &allocations, compare);
	if (allocation->on_free)
		allocation->on_free((void *)allocation->base, allocation->on_free_data);
	munmap(allocation->bytes, whole_pages(allocation->len));
	if (allocation->base != (uintptr_t)allocation->bytes) {
		if (spare.base)
			munmap((void *)spare.base, spare.len);
		spare.base = allocation->base;
		spare.len = whole_pages(allocation->len);
	}
	if (allocation->fd >= 0)
		close(allocation->fd);
	counts.open_imports -= allocation->kind == KIND_IMPORTED;
	free(allocation);
}

static uint64_t inode_of(int fd)
{
	struct stat status;

	return fstat(fd, &status) ? 0 : status.st_ino;
}

/* The contents move into a file only now, so that plain allocations use up no descriptors. */
struct export export(struct allocation *allocation)
{
	size_t len = whole_pages(allocation->len);

	counts.exports++;
	if (allocation->fd < 0) {
		allocation->fd = memfd_create("stand-in device memory", MFD_CLOEXEC);
		REQUIRE(write(allocation->fd, allocation->bytes, len) == (ssize_t)len);
		map(allocation->bytes, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation->fd);
	}
	return (struct export){ getpid(), allocation->fd, allocation->id, allocation->len,
				inode_of(allocation->fd) };
}

struct allocation *import_descriptor(int fd, int device, size_t len)
{
	struct stat status;

	counts.import_attempts++;
	if (conditions.no_peer_access || len == 0 || fstat(fd, &status) || (size_t)status.st_size < len)
		return NULL;
	struct allocation *made = allocate(KIND_IMPORTED, device, len);
	map(made->bytes, whole_pages(len), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd);
	counts.imports++;
	counts.open_imports++;
	return made;
}

struct allocation *import(const struct export *export, int device)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", export->pid, export->fd);
	int fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return NULL;
	bool same = inode_of(fd) == export->inode;
	struct allocation *made = same ? import_descriptor(fd, device, export->len) : NULL;
	close(fd);
	return made;
}

/* Adds to the copies in flight on a range, and gives its contents. */
static char *hold(uintptr_t address, size_t len, int copies)
{
	struct allocation *allocation = find(address);

	if (!allocation)
		return (char *)address;
	REQUIRE(len <= allocation->len - (address - allocation->base));
	allocation->copies += copies;
	return allocation->bytes + (address - allocation->base);
}

static bool on_device(uintptr_t address)
{
	return find(address) && find(address)->kind != KIND_PINNED;
}

void start_copy(struct copy *copy, uintptr_t to, uintptr_t from, size_t len)
{
	REQUIRE(copy->polls == 0);
	hold(to, len, 1);
	hold(from, len, 1);
	*copy = (struct copy){ to, from, len, 2 };
	++*(on_device(to) && on_device(from) ? &counts.device_copies : &counts.staged_copies);
}

bool poll_copy(struct copy *copy)
{
	if (copy->polls > 0 && --copy->polls == 0)
		memcpy(hold(copy->to, copy->len, -1), hold(copy->from, copy->len, -1), copy->len);
	return copy->polls == 0;
}

/*
 * The imaginary device behind each vendor's stand-in library.
 *
 * Its memory faults when the host touches it, and its copies happen only after they have been
 * polled for, so a missing wait shows as wrong data. Breaking a vendor's rule aborts the process.
 * Callers hold the lock: write LOCKED first in each entry point.
 */
#ifndef STAND_IN_DEVICE_H
#define STAND_IN_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum { DEVICE_COUNT = 2, DEVICE_PAGE = 64 << 10 };

enum kind { KIND_DEVICE, KIND_IMPORTED, KIND_MANAGED, KIND_PINNED };

struct allocation {
	uintptr_t base;
	size_t len;
	char *bytes; /* where the contents really are */
	enum kind kind;
	int device;
	uint64_t id;
	int fd; /* -1 until exported */
	int copies; /* in flight */
	unsigned flags; /* the vendor's own */
	void (*on_free)(void *base, void *data);
	void *on_free_data;
};

/* What another process needs to map an allocation. */
struct export {
	int32_t pid, fd;
	uint64_t id, len, inode;
};

struct copy {
	uintptr_t to, from;
	size_t len;
	int polls; /* until it happens; zero when there is none */
};

/* Tests read these through stand_in_count. */
extern struct counts {
	long imports, open_imports, device_copies, staged_copies, pins, window_copies;
	long exports, import_attempts, contexts;
} counts;

/* Tests set these through stand_in_set. */
extern struct conditions {
	long kernel_waits; /* a kernel of the application's runs until this is cleared */
	long no_peer_access; /* no other process's memory can be mapped */
	long exporter_is_silent; /* an import that needs its answer waits until this is cleared */
	long opaque_handles; /* Level Zero's name the exporter */
	long virtual_pointer_type; /* what ROCr calls mapped virtual memory */
} conditions;

#define REQUIRE(condition) ((condition) ? (void)0 : broken(__func__, #condition))
#define LOCKED __attribute__((cleanup(unlock), unused)) int held = lock()

_Noreturn void broken(const char *function, const char *rule);
int lock(void);
void unlock(int *held);

struct allocation *allocate(enum kind kind, int device, size_t len);
struct allocation *allocate_at(uintptr_t base, int device, size_t len);
uintptr_t reserve(size_t len);
struct allocation *find(uintptr_t address);
void release(struct allocation *allocation);

struct export export(struct allocation *allocation);
struct allocation *import(const struct export *export, int device);
struct allocation *import_descriptor(int fd, int device, size_t len);

void start_copy(struct copy *copy, uintptr_t to, uintptr_t from, size_t len);
bool poll_copy(struct copy *copy);

#pragma GCC visibility pop

#endif

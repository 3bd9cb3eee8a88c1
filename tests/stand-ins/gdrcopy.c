/* A stand-in for libgdrapi.so.2. No package has its header, so nothing checks these signatures. */
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

char *stand_in_page(uintptr_t page, uint64_t *id, int pins, int copies);

typedef struct gdr *gdr_t;
typedef struct { unsigned long h; } gdr_mh_t;

struct pin {
	uintptr_t page;
	uint64_t id;
	char *mapping;
};

static struct gdr { int unused; } session;

gdr_t gdr_open(void)
{
	return &session;
}

int gdr_pin_buffer(gdr_t g, unsigned long address, size_t len, uint64_t token, uint32_t space,
		   gdr_mh_t *handle)
{
	struct pin *pin = calloc(1, sizeof(*pin));

	assert(pin && g == &session && address % DEVICE_PAGE == 0 && len == DEVICE_PAGE);
	assert(token == 0 && space == 0);
	pin->page = address;
	if (!stand_in_page(address, &pin->id, 0, 0)) {
		free(pin);
		return 1;
	}
	stand_in_page(address, &pin->id, 1, 0);
	handle->h = (unsigned long)pin;
	return 0;
}

int gdr_unpin_buffer(gdr_t g, gdr_mh_t handle)
{
	struct pin *pin = (struct pin *)handle.h;

	assert(g == &session && !pin->mapping);
	stand_in_page(0, &pin->id, -1, 0);
	free(pin);
	return 0;
}

int gdr_map(gdr_t g, gdr_mh_t handle, void **mapping, size_t len)
{
	struct pin *pin = (struct pin *)handle.h;

	assert(g == &session && !pin->mapping && len == DEVICE_PAGE);
	*mapping = pin->mapping = stand_in_page(pin->page, &pin->id, 0, 0);
	return 0;
}

int gdr_unmap(gdr_t g, gdr_mh_t handle, void *mapping, size_t len)
{
	struct pin *pin = (struct pin *)handle.h;

	assert(g == &session && mapping == pin->mapping && len == DEVICE_PAGE);
	pin->mapping = NULL;
	return 0;
}

/* The range must lie in the mapping, and the pinned allocation must not have been freed. */
static void check(gdr_mh_t handle, const char *at, size_t len)
{
	struct pin *pin = (struct pin *)handle.h;
	uint64_t id = 0;

	stand_in_page(pin->page, &id, 0, 1);
	assert(id == pin->id && pin->mapping <= at && at + len <= pin->mapping + DEVICE_PAGE);
}

int gdr_copy_to_mapping(gdr_mh_t handle, void *to, const void *from, size_t len)
{
	check(handle, to, len);
	memcpy(to, from, len);
	return 0;
}

int gdr_copy_from_mapping(gdr_mh_t handle, void *to, const void *from, size_t len)
{
	check(handle, from, len);
	memcpy(to, from, len);
	return 0;
}

/* Address handles. libfabric relies on a domain's handles for one address having one number. */
#include "device.h"

struct path *path_to(struct domain *domain, const uint8_t gid[16])
{
	struct path *it;

	LIST_FOREACH(it, &domain->paths, link)
		if (!memcmp(it->gid, gid, sizeof it->gid))
			break;
	return it;
}

static struct path *path_create(struct domain *domain, const uint8_t gid[16])
{
	static uint64_t serial;
	struct path **paths = domain->object.context->adapter->paths;
	uint16_t number = 0;

	while (paths[number])
		if (++number == MAX_PATHS)
			return NULL;
	paths[number] = NEW(struct path, .domain = domain, .peer = adapter_at(gid), .number = number, .serial = ++serial);
	memcpy(paths[number]->gid, gid, sizeof paths[number]->gid);
	LIST_INSERT_HEAD(&domain->paths, paths[number], link);
	return paths[number];
}

struct handle *handle_create(struct domain *domain, const uint8_t gid[16])
{
	struct path *path = path_to(domain, gid) ?: path_create(domain, gid);

	if (!path)
		return NULL;

	struct handle *made = NEW(struct handle, .path = path);

	object_add(&made->object, domain->object.context, HANDLE, 0);
	path->handles++;
	domain->object.users++;
	return made;
}

void handle_release(struct handle *handle)
{
	struct path *path = handle->path;

	path->domain->object.users--;
	if (--path->handles)
		return;
	handle->object.context->adapter->paths[path->number] = NULL;
	LIST_REMOVE(path, link);
	free(path);
}

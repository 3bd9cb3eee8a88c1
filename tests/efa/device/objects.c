/* Contexts and handles, as the kernel keeps them: all that a context owns ends with its file's last user. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device.h"

#define CONTEXT_FILES "/dev/infiniband/.contexts"

enum { HANDLES = 1 << 24 };

static LIST_HEAD(, context) contexts;
static int directory;

static struct object *by_handle[HANDLES];
static uint32_t freed[HANDLES], freed_count, never_used;

void contexts_watch(int watcher)
{
	MUST(!mkdir(CONTEXT_FILES, 0700) && (directory = open(CONTEXT_FILES, O_PATH)) >= 0);
	MUST(inotify_add_watch(watcher, CONTEXT_FILES, IN_CLOSE_WRITE) >= 0);
}

/* The caller's descriptor is opened apart, so that inotify tells when its last copy and mapping are gone. */
int context_open(struct adapter *adapter, pid_t caller)
{
	static unsigned serial;
	struct context *made = NEW(struct context, .adapter = adapter, .serial = ++serial);
	struct stat status;
	char name[32];

	snprintf(name, sizeof name, "/proc/%d/mem", caller);
	made->memory = open(name, O_RDWR);
	snprintf(name, sizeof name, "%u", serial);
	made->file = openat(directory, name, O_RDWR | O_CREAT | O_EXCL, 0600);
	MUST(made->file >= 0 && !ftruncate(made->file, stretch_of(HANDLES)) && !fstat(made->file, &status));
	made->inode = status.st_ino;
	LIST_INSERT_HEAD(&contexts, made, link);
	return openat(directory, name, O_RDWR);
}

struct context *context_find(uint64_t inode)
{
	struct context *it;

	LIST_FOREACH(it, &contexts, link)
		if (it->inode == inode)
			break;
	return it;
}

void context_closed(const char *name)
{
	struct context *it;

	LIST_FOREACH(it, &contexts, link)
		if (it->serial == strtoul(name, NULL, 10))
			break;
	if (!it)
		return;
	for (enum kind kind = 0; kind < KINDS; kind++)
		while (!LIST_EMPTY(&it->objects[kind]))
			MUST(!object_destroy(LIST_FIRST(&it->objects[kind])));
	LIST_REMOVE(it, link);
	unlinkat(directory, name, 0);
	close(it->file);
	close(it->memory);
	free(it);
}

void object_add(struct object *object, struct context *context, enum kind kind, size_t stretch_len)
{
	uint32_t handle = freed_count ? freed[--freed_count] : never_used++;

	MUST(handle < HANDLES);
	*object = (struct object){ .context = context, .kind = kind, .handle = handle, .stretch_len = stretch_len };
	if (stretch_len) {
		object->stretch =
			mmap(NULL, stretch_len, PROT_READ | PROT_WRITE, MAP_SHARED, context->file, stretch_of(handle));
		MUST(object->stretch != MAP_FAILED);
	}
	by_handle[handle] = object;
	LIST_INSERT_HEAD(&context->objects[kind], object, link);
	count(context->adapter, OBJECTS + kind, 1);
}

void *object_find(struct context *context, enum kind kind, uint32_t handle)
{
	struct object *it = handle < HANDLES ? by_handle[handle] : NULL;

	return it && it->context == context && it->kind == kind ? it : NULL;
}

int object_destroy(struct object *object)
{
	if (!object)
		return EINVAL;
	if (object->users)
		return EBUSY;

	switch (object->kind) {
	case PAIR:
		pair_release((struct pair *)object);
		break;
	case HANDLE:
		handle_release((struct handle *)object);
		break;
	case REGION:
		region_release((struct region *)object);
		break;
	case CQ:
		cq_release((struct cq *)object);
		break;
	default:
		break;
	}
	if (object->stretch) {
		munmap(object->stretch, object->stretch_len);
		MUST(!fallocate(object->context->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
				stretch_of(object->handle), stretch_of(1)));
	}
	count(object->context->adapter, OBJECTS + object->kind, -1);
	by_handle[object->handle] = NULL;
	freed[freed_count++] = object->handle;
	LIST_REMOVE(object, link);
	free(object);
	return 0;
}

/*
 * Preloaded in place of the kernel's uverbs: it carries libibverbs' ioctls to the device's process.
 *
 * A node under /dev/infiniband is really /dev/null. The first ioctl swaps it for a file that the
 * device shares, so that libefa's own mmap calls reach the rings and doorbells, and the device sees
 * the last close as the kernel would. Commands are taken in their old numbered form, which
 * libibverbs falls back to when a newer method is refused.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/io_uring.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "call.h"

/* Gives an errno. `given` goes to the device, and `taken` comes from it; -1 is no descriptor. */
static int ask(const struct call *call, int given, struct answer *answer, int *taken)
{
	int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), failed;

	*taken = -1;
	if (line < 0)
		return errno;
	while ((failed = connect(line, &device_address, sizeof device_address)) && errno == EINTR)
		;
	failed = failed || !send_with(line, call, sizeof *call, given) ||
		 !receive_with(line, answer, sizeof *answer, taken);
	close(line);
	return failed ? EIO : answer->error;
}

static int open_context(int node)
{
	char link[32], path[64] = "";
	struct call call = { .command = CALL_OPEN };
	struct answer answer;
	int file;

	snprintf(link, sizeof link, "/proc/self/fd/%d", node);
	if (readlink(link, path, sizeof path - 1) < 0 || sscanf(path, "/dev/infiniband/uverbs%lu", &call.context) != 1)
		return ENOTTY;

	int error = ask(&call, -1, &answer, &file);

	if (error)
		return error;
	error = dup3(file, node, O_CLOEXEC) < 0 ? EMFILE : 0;
	close(file);
	return error;
}

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *request, uint16_t id)
{
	for (int i = 0; i < request->num_attrs; i++)
		if (request->attrs[i].attr_id == id)
			return &request->attrs[i];
	return NULL;
}

/* Up to eight bytes of input lie in the attribute itself. */
static void copy_in(struct ib_uverbs_ioctl_hdr *request, uint16_t id, void *into, size_t room)
{
	struct ib_uverbs_attr *it = attribute(request, id);

	if (it)
		memcpy(into, it->len <= sizeof it->data ? &it->data : (void *)it->data, it->len < room ? it->len : room);
}

static void copy_out(struct ib_uverbs_ioctl_hdr *request, uint16_t id, const void *from, size_t len)
{
	struct ib_uverbs_attr *it = attribute(request, id);

	if (!it)
		return;
	memset((void *)it->data, 0, it->len);
	memcpy((void *)it->data, from, it->len < len ? it->len : len);
	it->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

/* Where the stand-in for CUDA keeps the contents of that address, if it is the GPU's. */
static char *gpu_contents(uintptr_t address)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
	char *(*page)(uintptr_t, uint64_t *, int, int) = cuda ? dlsym(cuda, "stand_in_page") : NULL;
	char *contents = page ? page(address, &(uint64_t){ 0 }, 0, 0) : NULL;

	if (cuda)
		dlclose(cuda);
	return contents;
}

/* Only a process itself can pin its pages, and an io_uring's fixed buffer is such a pin. */
static void pin(int device, struct pin place, struct iovec range)
{
	struct io_uring_rsrc_update2 update = { .offset = place.slot, .data = (uintptr_t)&range, .nr = 1 };
	int ring = syscall(SYS_pidfd_getfd, device, place.ring, 0);

	/* What is refused, here or to a user other than root, the device reaches by address instead. */
	syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update);
	close(ring);
}

static int register_memory(struct call *call, struct answer *answer)
{
	struct ib_uverbs_reg_mr *wanted = (void *)call->core;
	char *contents = gpu_contents(wanted->start);
	int advice = wanted->access_flags & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ, device;

	if (contents)
		wanted->start = (uintptr_t)contents;

	size_t lead = wanted->start % getpagesize();

	if (wanted->length && madvise((void *)(wanted->start - lead), wanted->length + lead, advice))
		return EFAULT;

	int error = ask(call, -1, answer, &device);

	if (error)
		return error;
	/* The stand-in moves an allocation's contents when it first exports them, which a pin would miss. */
	if (!contents)
		pin(device, answer->pin, (struct iovec){ (void *)wanted->start, wanted->length });
	close(device);
	return 0;
}

static int (*libefa_arm)(struct ibv_cq *, int);

/* A register sees every store, but here the next poll may overwrite this one before the device looks. */
static int arm(struct ibv_cq *cq, int solicited_only)
{
	int error = libefa_arm(cq, solicited_only), file = cq->context->cmd_fd;
	off_t doorbell = stretch_of(cq->handle);
	uint32_t value;

	if (error)
		return error;
	if (pread(file, &value, sizeof value, doorbell) < 0)
		return errno;
	value |= CQ_ARM;
	return pwrite(file, &value, sizeof value, doorbell + offsetof(struct cq_doorbell, armed)) < 0 ? errno : 0;
}

static int create_cq(struct call *call, struct answer *answer)
{
	struct ib_uverbs_ex_create_cq *wanted = (void *)call->core;
	struct ibv_context_ops *ops = &((struct ibv_cq *)wanted->user_handle)->context->ops;

	if (ops->req_notify_cq != arm) {
		libefa_arm = ops->req_notify_cq;
		ops->req_notify_cq = arm;
	}
	return ask(call, wanted->comp_channel, answer, &(int){ 0 });
}

static int numbered_command(struct call *call, struct ib_uverbs_ioctl_hdr *request)
{
	struct answer answer = { 0 };
	int error, fd;

	/* This is how libibverbs asks whether the method exists. */
	if (!attribute(request, UVERBS_ATTR_CORE_IN))
		return ENOSPC;
	copy_in(request, UVERBS_ATTR_WRITE_CMD, &call->command, sizeof call->command);
	copy_in(request, UVERBS_ATTR_CORE_IN, call->core, sizeof call->core);
	copy_in(request, UVERBS_ATTR_UHW_IN, call->driver, sizeof call->driver);

	switch (call->command) {
	case IB_USER_VERBS_CMD_REG_MR:
		error = register_memory(call, &answer);
		break;
	case IB_USER_VERBS_CMD_CREATE_CQ:
		/* After the address of its response it is laid out like the extended command. */
		memmove(call->core, call->core + 1, sizeof call->core - sizeof *call->core);
		/* fall through */
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ:
		error = create_cq(call, &answer);
		break;
	case IB_USER_VERBS_CMD_GET_CONTEXT:
	case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		/* Both responses begin with the descriptor. */
		error = ask(call, -1, &answer, &fd) ?: fd < 0 ? EMFILE : 0;
		memcpy(answer.core, &fd, sizeof fd);
		break;
	default:
		error = ask(call, -1, &answer, &fd);
	}
	if (!error) {
		copy_out(request, UVERBS_ATTR_CORE_OUT, answer.core, sizeof answer.core);
		copy_out(request, UVERBS_ATTR_UHW_OUT, answer.driver, sizeof answer.driver);
	}
	return error;
}

static int register_dmabuf(struct call *call, struct ib_uverbs_ioctl_hdr *request)
{
	struct answer answer;
	struct ib_uverbs_reg_mr *wanted = (void *)call->core;
	struct ib_uverbs_reg_mr_resp *made = (void *)answer.core;
	int dmabuf = -1;

	call->command = CALL_REG_DMABUF;
	wanted->pd_handle = attribute(request, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)->data;
	copy_in(request, UVERBS_ATTR_REG_DMABUF_MR_OFFSET, &wanted->start, sizeof wanted->start);
	copy_in(request, UVERBS_ATTR_REG_DMABUF_MR_LENGTH, &wanted->length, sizeof wanted->length);
	copy_in(request, UVERBS_ATTR_REG_DMABUF_MR_IOVA, &wanted->hca_va, sizeof wanted->hca_va);
	copy_in(request, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, &wanted->access_flags, sizeof wanted->access_flags);
	copy_in(request, UVERBS_ATTR_REG_DMABUF_MR_FD, &dmabuf, sizeof dmabuf);

	int error = ask(call, fcntl(dmabuf, F_GETFD) < 0 ? -1 : dmabuf, &answer, &(int){ 0 });

	if (error)
		return error;
	attribute(request, UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = made->mr_handle;
	copy_out(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &made->lkey, sizeof made->lkey);
	copy_out(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &made->rkey, sizeof made->rkey);
	return 0;
}

static int verbs_ioctl(int fd, struct ib_uverbs_ioctl_hdr *request)
{
	struct stat file;

	if (fstat(fd, &file))
		return errno;
	if (S_ISCHR(file.st_mode))
		return open_context(fd) ?: verbs_ioctl(fd, request);

	struct call call = { .context = file.st_ino };

	if (request->object_id == UVERBS_OBJECT_DEVICE && request->method_id == UVERBS_METHOD_INVOKE_WRITE)
		return numbered_command(&call, request);
	if (request->object_id == UVERBS_OBJECT_MR && request->method_id == UVERBS_METHOD_REG_DMABUF_MR)
		return register_dmabuf(&call, request);
	return EPROTONOSUPPORT;
}

int ioctl(int fd, unsigned long number, ...)
{
	va_list rest;

	va_start(rest, number);

	void *argument = va_arg(rest, void *);

	va_end(rest);
	if (number != RDMA_VERBS_IOCTL)
		return syscall(SYS_ioctl, fd, number, argument);

	int before = errno, error = verbs_ioctl(fd, argument);

	errno = error ?: before;
	return error ? -1 : 0;
}

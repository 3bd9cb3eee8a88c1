/*
 * Makes Soft-RoCE stop a pair on a shared receive queue as an adapter may: some time after it is
 * asked to, and with IBV_EVENT_QP_LAST_WQE_REACHED. It serves one such pair at a time.
 *
 * The ibv_cmd calls are private to rdma-core, so no installed header has them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <time.h>
#include <unistd.h>

#define DELAY_SECONDS 0.1

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_qp *stopping, *announced;
static double due;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int ibv_cmd_query_device_any(struct ibv_context *context, const void *input, struct ibv_device_attr_ex *attr,
			     size_t attr_len, void *response, size_t *response_len)
{
	typeof(ibv_cmd_query_device_any) *real = dlsym(RTLD_NEXT, __func__);
	int code = real(context, input, attr, attr_len, response, response_len);

	attr->orig_attr.vendor_id = 1;
	return code;
}

int ibv_cmd_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attr, int mask, void *command, size_t command_len)
{
	typeof(ibv_cmd_modify_qp) *real = dlsym(RTLD_NEXT, __func__);

	if (!pair->srq || !(mask & IBV_QP_STATE) || attr->qp_state != IBV_QPS_ERR)
		return real(pair, attr, mask, command, command_len);
	pthread_mutex_lock(&lock);
	stopping = pair;
	due = now() + DELAY_SECONDS;
	pthread_mutex_unlock(&lock);
	return 0;
}

/* ibv_get_async_event reads its events with this. */
ssize_t read(int descriptor, void *bytes, size_t len)
{
	typeof(read) *real = dlsym(RTLD_NEXT, __func__);
	typeof(ibv_cmd_modify_qp) *modify = dlsym(RTLD_NEXT, "ibv_cmd_modify_qp");
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct ibv_qp *pair = NULL;
	uint64_t command[32];

	pthread_mutex_lock(&lock);
	if (stopping && descriptor == stopping->context->async_fd && now() >= due) {
		announced = pair = stopping;
		stopping = NULL;
	}
	pthread_mutex_unlock(&lock);
	if (!pair)
		return real(descriptor, bytes, len);
	modify(pair, &attr, IBV_QP_STATE, command, sizeof(struct ib_uverbs_cmd_hdr) + sizeof(struct ib_uverbs_modify_qp));
	/* Soft-RoCE flushes in a task of its own. */
	usleep(20000);
	*(struct ib_uverbs_async_event_desc *)bytes = (struct ib_uverbs_async_event_desc){
		.element = (uintptr_t)pair, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED
	};
	return sizeof(struct ib_uverbs_async_event_desc);
}

int ibv_cmd_destroy_qp(struct ibv_qp *pair)
{
	typeof(ibv_cmd_destroy_qp) *real = dlsym(RTLD_NEXT, __func__);

	pthread_mutex_lock(&lock);
	if (pair == stopping)
		stopping = NULL;
	/* The call waits until as many events are acknowledged as the kernel has counted. */
	if (pair == announced) {
		pair->events_completed--;
		announced = NULL;
	}
	pthread_mutex_unlock(&lock);
	return real(pair);
}

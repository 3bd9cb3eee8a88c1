/*
 * A stand-in for libefa, which makes any device that has datagram queue pairs pass for an EFA.
 *
 * An SRD pair is a UD pair whose calls are intercepted. Like SRD it has no routing header, posts
 * through the ibv_wr_* calls, and delivers and completes a batch out of order. Unlike SRD it drops
 * what finds no receive, and it does a read with process_vm_readv, so the remote key goes unchecked.
 *
 * With EFA_STAND_IN_RNR=N, one send in N fails as if its receiver were not ready.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SEND_SGES = 2, RECV_SGES = 3, INLINE = 32, LONGEST_READ = 96 << 10, BATCH = 64, HEADER = 40 };

/* No pair has this number, so what is sent to it only completes. */
enum { NOBODY = 0xFFFFF0 };

/* Marks the id of a request that stands for a made-up completion. */
#define MADE_UP (1ULL << 61)

struct outcome {
	uint64_t wr_id;
	enum ibv_wc_status status;
	enum ibv_wc_opcode opcode;
};

static __thread struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sges[SEND_SGES];
	char data[INLINE];
	uint64_t source;
} batch[BATCH];
static __thread int count;

static int (*driver_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);
static struct ibv_context_ops driver;

static char header[HEADER];
static uint32_t header_keys[1 << 16];

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t len)
{
	int error = driver_query_port(context, port, attr, len);

	attr->max_msg_sz = 128 << attr->active_mtu;
	return error;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t len)
{
	struct verbs_context *extended = verbs_get_ctx(context);
	struct efadv_device_attr all = {
		.max_sq_wr = 512,
		.max_rq_wr = 32768,
		.max_sq_sge = SEND_SGES,
		.max_rq_sge = RECV_SGES,
		.inline_buf_size = INLINE,
		.device_caps = EFADV_DEVICE_ATTR_CAPS_RDMA_READ,
		.max_rdma_size = LONGEST_READ,
	};

	if (len < offsetof(struct efadv_device_attr, max_rdma_size) + sizeof all.max_rdma_size)
		return EINVAL;
	memcpy(attr, &all, len < sizeof all ? len : sizeof all);
	if (extended->query_port != query_port) {
		driver_query_port = extended->query_port;
		extended->query_port = query_port;
	}
	return 0;
}

/* A process owns a pair by locking the byte of that number in a file, which ends with the process. */
static pid_t ownership(int command, uint32_t pair)
{
	static int file = -1;
	struct flock lock = { .l_type = F_WRLCK, .l_start = pair, .l_len = 1 };

	if (file < 0)
		file = open("/dev/full", O_RDWR | O_CLOEXEC);
	return fcntl(file, command, &lock) || lock.l_type == F_UNLCK ? 0 : lock.l_pid;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct ibv_sge sges[1 + RECV_SGES] = { { (uintptr_t)header, HEADER, header_keys[qp->qp_num] } };
	struct ibv_recv_wr longer = { .wr_id = wr->wr_id, .sg_list = sges, .num_sge = 1 + wr->num_sge };

	assert(!wr->next && wr->num_sge <= RECV_SGES);
	memcpy(sges + 1, wr->sg_list, wr->num_sge * sizeof *sges);
	return driver.post_recv(qp, &longer, bad);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
	int found = driver.poll_cq(cq, room, entries);

	for (struct ibv_wc *entry = entries; entry < entries + found; entry++) {
		if (entry->wr_id & MADE_UP) {
			struct outcome *outcome = (void *)(uintptr_t)(entry->wr_id & ~MADE_UP);

			*entry = (struct ibv_wc){ outcome->wr_id, outcome->status, outcome->opcode };
			free(outcome);
		} else if (entry->status == IBV_WC_SUCCESS && entry->opcode & IBV_WC_RECV) {
			entry->byte_len -= HEADER;
		}
	}
	return found;
}

static void wr_start(struct ibv_qp_ex *qp)
{
	count = 0;
}

static struct request *begin(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode)
{
	struct request *request = &batch[count++];

	/* The device takes only signalled requests. */
	assert(count <= BATCH && qp->wr_flags == IBV_SEND_SIGNALED && !(qp->wr_id & MADE_UP));
	request->wr = (struct ibv_send_wr){
		.wr_id = qp->wr_id, .opcode = opcode, .send_flags = qp->wr_flags, .sg_list = request->sges
	};
	return request;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin(qp, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 data)
{
	begin(qp, IBV_WR_SEND_WITH_IMM)->wr.imm_data = data;
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin(qp, IBV_WR_RDMA_READ)->source = address;
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t len, const struct ibv_sge *list)
{
	struct request *request = &batch[count - 1];

	assert(request->wr.opcode == IBV_WR_RDMA_READ ? len == 1 && list->length <= LONGEST_READ : len <= SEND_SGES);
	memcpy(request->sges, list, len * sizeof *list);
	request->wr.num_sge = len;
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t len, const struct ibv_data_buf *list)
{
	struct request *request = &batch[count - 1];
	size_t total = 0;

	for (const struct ibv_data_buf *part = list; part < list + len; total += part++->length) {
		assert(total + part->length <= INLINE);
		memcpy(request->data + total, part->addr, part->length);
	}
	request->sges[0] = (struct ibv_sge){ (uintptr_t)request->data, total };
	request->wr.num_sge = 1;
	request->wr.send_flags |= IBV_SEND_INLINE;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *path, uint32_t pair, uint32_t key)
{
	batch[count - 1].wr.wr.ud = (typeof(batch->wr.wr.ud)){ path, pair, key };
}

static void make_up(struct ibv_send_wr *wr, enum ibv_wc_status status, enum ibv_wc_opcode opcode)
{
	struct outcome *outcome = malloc(sizeof *outcome);

	*outcome = (struct outcome){ wr->wr_id, status, opcode };
	wr->wr_id = (uintptr_t)outcome | MADE_UP;
	wr->opcode = IBV_WR_SEND;
	wr->send_flags = IBV_SEND_SIGNALED;
	wr->num_sge = 0;
	wr->wr.ud.remote_qpn = NOBODY;
}

static enum ibv_wc_status read_remote(const struct request *request)
{
	pid_t owner = ownership(F_OFD_GETLK, request->wr.wr.ud.remote_qpn);
	struct iovec local = { (void *)(uintptr_t)request->sges->addr, request->sges->length };
	struct iovec remote = { (void *)(uintptr_t)request->source, local.iov_len };

	if (!owner)
		return IBV_WC_REM_INV_RD_REQ_ERR;
	return process_vm_readv(owner, &local, 1, &remote, 1, 0) == (ssize_t)local.iov_len ? IBV_WC_SUCCESS
											   : IBV_WC_REM_ACCESS_ERR;
}

static bool bounces(void)
{
	static __thread unsigned seed = 1;
	const char *rate = getenv("EFA_STAND_IN_RNR");

	return rate && rand_r(&seed) % atoi(rate) == 0;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct ibv_send_wr *first = NULL, *bad;

	/* Each request goes before the one that was posted before it. */
	for (struct request *request = batch; request < batch + count; request++) {
		assert(request->wr.wr.ud.ah);
		if (request->wr.opcode == IBV_WR_RDMA_READ)
			make_up(&request->wr, read_remote(request), IBV_WC_RDMA_READ);
		else if (bounces())
			make_up(&request->wr, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_SEND);
		request->wr.next = first;
		first = &request->wr;
	}
	return driver.post_send(&qp->qp_base, first, &bad);
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				  struct efadv_qp_init_attr *efa, uint32_t len)
{
	struct ibv_qp_init_attr_ex plain = *attr;
	const uint64_t offered = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;

	if (len < sizeof *efa || efa->comp_mask || efa->driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD ||
	    attr->qp_type != IBV_QPT_DRIVER || attr->send_ops_flags & ~offered || attr->srq ||
	    attr->comp_mask != (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ||
	    attr->cap.max_send_wr > 512 || attr->cap.max_send_sge > SEND_SGES ||
	    attr->cap.max_recv_sge > RECV_SGES || attr->cap.max_inline_data > INLINE) {
		errno = EINVAL;
		return NULL;
	}
	plain.qp_type = IBV_QPT_UD;
	plain.send_ops_flags = IBV_QP_EX_WITH_SEND;
	plain.cap.max_recv_sge++;

	/* The region is never deregistered; closing the device ends it. */
	struct ibv_mr *region = ibv_reg_mr(attr->pd, header, HEADER, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp *qp = region ? ibv_create_qp_ex(context, &plain) : NULL;

	if (!qp)
		return NULL;
	assert(qp->qp_num < 1 << 16);
	header_keys[qp->qp_num] = region->lkey;
	ownership(F_SETLK, qp->qp_num);
	if (context->ops.poll_cq != poll_cq) {
		driver = context->ops;
		context->ops.poll_cq = poll_cq;
		context->ops.post_recv = post_recv;
	}

	struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp);

	extended->wr_start = wr_start;
	extended->wr_send = wr_send;
	extended->wr_send_imm = wr_send_imm;
	extended->wr_rdma_read = attr->send_ops_flags & IBV_QP_EX_WITH_RDMA_READ ? wr_rdma_read : NULL;
	extended->wr_set_sge_list = wr_set_sge_list;
	extended->wr_set_inline_data_list = wr_set_inline_data_list;
	extended->wr_set_ud_addr = wr_set_ud_addr;
	extended->wr_complete = wr_complete;
	return qp;
}

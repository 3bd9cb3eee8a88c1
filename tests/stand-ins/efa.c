/*
 * A stand-in for libefa, which makes any device that has datagram queue pairs pass for an EFA.
 *
 * An SRD pair is a UD pair whose calls are intercepted. Like SRD it has no routing header, posts
 * through the ibv_wr_* calls, and delivers and completes a batch out of order. Unlike SRD it drops
 * what finds no receive. It does a read or a write with process_vm_readv or process_vm_writev, after
 * checking both keys, their domains, rights and bounds. So it must be preloaded, to see registrations.
 *
 * With EFA_STAND_IN_RNR=N, one send in N fails as if its receiver were not ready. With
 * EFA_STAND_IN_WRITES=0 it is an adapter that cannot write. Tests can also call efa_stand_in_*.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SEND_SGES = 2, RECV_SGES = 3, INLINE = 32, LONGEST_RMA = 3 << 19, BATCH = 64, HEADER = 40 };
enum { PAIRS = 1 << 16, BUCKETS = 1 << 12, SEND_DEPTH = 512, ADDRESS_BITS = 47 };

/* EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE, which older headers lack. */
enum { CAPS_RDMA_WRITE = 1 << 3 };

/* No pair has this number, so what is sent to it only completes. */
enum { NOBODY = 0xFFFFF0 };

/* Marks the id of a request that stands for a made-up completion. */
#define MADE_UP (1ULL << 62)

struct outcome {
	uint64_t wr_id;
	enum ibv_wc_status status;
	enum ibv_wc_opcode opcode;
};

static __thread struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sges[SEND_SGES];
	char data[INLINE];
	uint64_t remote_address;
	uint32_t remote_key;
} batch[BATCH];
static __thread int count;

static int (*driver_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);
static struct ibv_context_ops driver;

static char header[HEADER];

struct region {
	struct region *next;
	struct ibv_pd *domain;
	uint32_t key;
	int access;
	uint64_t start, len;
	char *contents;
};

static struct region *regions[BUCKETS];

/* Other processes read these, and follow their pointers. */
static struct pair {
	struct ibv_pd *domain;
	struct region **regions;
	uint32_t header_key;
} pairs[PAIRS];

/* The requests to a pair that does not answer. */
static atomic_uint silent = NOBODY;
static struct unanswered {
	struct ibv_qp *from;
	struct ibv_send_wr wr;
} unanswered[SEND_DEPTH];
static int unanswered_count;
static pthread_mutex_t unanswered_lock = PTHREAD_MUTEX_INITIALIZER;

static atomic_ulong bytes_moved;

static bool can_write(void)
{
	const char *setting = getenv("EFA_STAND_IN_WRITES");

	return !setting || atoi(setting);
}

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
		.max_sq_wr = SEND_DEPTH,
		.max_rq_wr = 32768,
		.max_sq_sge = SEND_SGES,
		.max_rq_sge = RECV_SGES,
		.inline_buf_size = INLINE,
		.device_caps = EFADV_DEVICE_ATTR_CAPS_RDMA_READ | (can_write() ? CAPS_RDMA_WRITE : 0),
		.max_rdma_size = LONGEST_RMA,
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

/*
 * A process owns a pair by locking a byte in a file, which ends with the process. The byte's offset
 * is the pair's number and the address of its record.
 */
static struct flock ownership(int command, short type, uint32_t pair)
{
	static atomic_int file = -1;
	struct flock lock = { .l_type = type, .l_start = (off_t)pair << ADDRESS_BITS, .l_len = 1LL << ADDRESS_BITS };

	if (command == F_SETLK) {
		lock.l_start |= (uintptr_t)&pairs[pair];
		lock.l_len = 1;
	}
	if (file < 0)
		file = open("/dev/full", O_RDWR | O_CLOEXEC);
	if (fcntl(file, command, &lock))
		lock.l_type = F_UNLCK;
	return lock;
}

static struct region **bucket_of(struct region **table, uint32_t key)
{
	return table + (key >> 8) % BUCKETS;
}

/* Keeps a bucket's regions as they are, in any process, until `release`. */
static int hold(struct region **bucket, short type)
{
	struct flock lock = { .l_type = type, .l_start = (uintptr_t)bucket, .l_len = 1 };
	int file = open("/dev/zero", O_RDWR | O_CLOEXEC);

	while (fcntl(file, F_OFD_SETLKW, &lock) && errno == EINTR)
		;
	return file;
}

/* Closing is not enough, since a child may have been forked meanwhile. */
static void release(int file)
{
	fcntl(file, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
	close(file);
}

/* These three calls are private to rdma-core, so no installed header has them. Each driver makes them. */
int ibv_cmd_reg_mr(struct ibv_pd *domain, char *address, size_t len, uint64_t start, int access, struct ibv_mr *mr,
		   void *command, size_t command_len, void *response, size_t response_len)
{
	typeof(ibv_cmd_reg_mr) *real = dlsym(RTLD_NEXT, __func__);
	char *(*device_page)(uintptr_t, uint64_t *, int, int) = dlsym(RTLD_DEFAULT, "stand_in_page");
	uint64_t id;

	if (access & IBV_ACCESS_REMOTE_WRITE && !can_write())
		return errno = EOPNOTSUPP;

	int error = real(domain, address, len, start, access, mr, command, command_len, response, response_len);

	if (error)
		return error;

	char *contents = device_page ? device_page((uintptr_t)address, &id, 0, 0) : NULL;
	struct region *region = malloc(sizeof *region), **bucket = bucket_of(regions, mr->lkey);
	int lock = hold(bucket, F_WRLCK);

	*region = (struct region){ *bucket, domain, mr->lkey, access, start, len, contents ? contents : address };
	*bucket = region;
	release(lock);
	return 0;
}

int ibv_cmd_dereg_mr(struct ibv_mr *mr)
{
	typeof(ibv_cmd_dereg_mr) *real = dlsym(RTLD_NEXT, __func__);
	struct region **place = bucket_of(regions, mr->lkey);
	int lock = hold(place, F_WRLCK);

	while (*place && (*place)->key != mr->lkey)
		place = &(*place)->next;

	struct region *region = *place;

	if (region)
		*place = region->next;
	release(lock);
	free(region);
	return real(mr);
}

int ibv_cmd_destroy_qp(struct ibv_qp *qp)
{
	typeof(ibv_cmd_destroy_qp) *real = dlsym(RTLD_NEXT, __func__);

	if (qp->qp_num < PAIRS)
		ownership(F_SETLK, F_UNLCK, qp->qp_num);
	return real(qp);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (; wr; wr = wr->next) {
		struct ibv_sge sges[1 + RECV_SGES] = { { (uintptr_t)header, HEADER, pairs[qp->qp_num].header_key } };
		struct ibv_recv_wr longer = { .wr_id = wr->wr_id, .sg_list = sges, .num_sge = 1 + wr->num_sge };

		/* The real libefa loses a receive that has no segment. */
		assert(wr->num_sge >= 1 && wr->num_sge <= RECV_SGES);
		memcpy(sges + 1, wr->sg_list, wr->num_sge * sizeof *sges);

		int error = driver.post_recv(qp, &longer, bad);

		if (error) {
			*bad = wr;
			return error;
		}
	}
	return 0;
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

static void begin_rma(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t key, uint64_t address)
{
	struct request *request = begin(qp, opcode);

	request->remote_key = key;
	request->remote_address = address;
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_rma(qp, IBV_WR_RDMA_READ, key, address);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_rma(qp, IBV_WR_RDMA_WRITE, key, address);
}

static bool is_rma(const struct request *request)
{
	return request->wr.opcode == IBV_WR_RDMA_READ || request->wr.opcode == IBV_WR_RDMA_WRITE;
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t len, const struct ibv_sge *list)
{
	struct request *request = &batch[count - 1];

	assert(is_rma(request) ? len == 1 && list->length <= LONGEST_RMA : len <= SEND_SGES);
	memcpy(request->sges, list, len * sizeof *list);
	request->wr.num_sge = len;
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t len, const struct ibv_data_buf *list)
{
	struct request *request = &batch[count - 1];
	size_t total = 0;

	assert(!is_rma(request));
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

static bool peek(pid_t process, const void *address, void *into, size_t len)
{
	return process_vm_readv(process, &(struct iovec){ into, len }, 1, &(struct iovec){ (void *)address, len }, 1, 0) ==
	       (ssize_t)len;
}

/* Where a process has the bytes that a key names, if a pair may reach them so. Their bucket is held. */
static char *find(pid_t process, const struct pair *pair, struct ibv_sge range, int access)
{
	struct region region;

	if (!peek(process, bucket_of(pair->regions, range.lkey), &region.next, sizeof region.next))
		return NULL;
	do {
		if (!region.next || !peek(process, region.next, &region, sizeof region))
			return NULL;
	} while (region.key != range.lkey);

	uint64_t offset = range.addr - region.start;
	bool is_within = offset <= region.len && range.length <= region.len - offset;

	return is_within && region.domain == pair->domain && (region.access & access) == access
		       ? region.contents + offset : NULL;
}

static enum ibv_wc_status transfer(struct ibv_qp *qp, const struct request *request)
{
	struct flock owner = ownership(F_OFD_GETLK, F_WRLCK, request->wr.wr.ud.remote_qpn);
	const void *record = (void *)(owner.l_start & ((1LL << ADDRESS_BITS) - 1));
	struct pair peer;

	if (owner.l_type == F_UNLCK || !peek(owner.l_pid, record, &peer, sizeof peer))
		return IBV_WC_REM_INV_RD_REQ_ERR;

	bool writes = request->wr.opcode == IBV_WR_RDMA_WRITE;
	struct ibv_sge ours = *request->sges, theirs = { request->remote_address, ours.length, request->remote_key };
	int locks[] = { hold(bucket_of(regions, ours.lkey), F_RDLCK), hold(bucket_of(peer.regions, theirs.lkey), F_RDLCK) };
	struct iovec local = { find(getpid(), &pairs[qp->qp_num], ours, writes ? 0 : IBV_ACCESS_LOCAL_WRITE), ours.length };
	struct iovec remote = {
		find(owner.l_pid, &peer, theirs, writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ), ours.length
	};
	bool is_moved = local.iov_base && remote.iov_base &&
			(writes ? process_vm_writev : process_vm_readv)(owner.l_pid, &local, 1, &remote, 1, 0) == ours.length;

	release(locks[0]);
	release(locks[1]);
	bytes_moved += is_moved ? ours.length : 0;
	return is_moved ? IBV_WC_SUCCESS : local.iov_base ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR;
}

/* The bytes that this process has read and written. */
unsigned long efa_stand_in_bytes_moved(void)
{
	return bytes_moved;
}

/* From now on, requests to that pair neither arrive nor complete. */
void efa_stand_in_silence(uint32_t pair)
{
	silent = pair;
}

/* Gives those requests up, as the device does in the end, and lets the pair answer again. */
int efa_stand_in_give_up(void)
{
	struct ibv_send_wr *bad;

	pthread_mutex_lock(&unanswered_lock);

	int given_up = unanswered_count;

	silent = NOBODY;
	for (struct unanswered *it = unanswered; it < unanswered + given_up; it++) {
		make_up(&it->wr, IBV_WC_RESP_TIMEOUT_ERR, IBV_WC_SEND);
		assert(!driver.post_send(it->from, &it->wr, &bad));
	}
	unanswered_count = 0;
	pthread_mutex_unlock(&unanswered_lock);
	return given_up;
}

static bool goes_unanswered(struct ibv_qp *from, const struct ibv_send_wr *wr)
{
	if (wr->wr.ud.remote_qpn != silent)
		return false;
	pthread_mutex_lock(&unanswered_lock);

	bool is_silent = wr->wr.ud.remote_qpn == silent;

	assert(unanswered_count < SEND_DEPTH);
	if (is_silent)
		unanswered[unanswered_count++] = (struct unanswered){ from, *wr };
	pthread_mutex_unlock(&unanswered_lock);
	return is_silent;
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
		if (goes_unanswered(&qp->qp_base, &request->wr))
			continue;
		if (is_rma(request))
			make_up(&request->wr, transfer(&qp->qp_base, request),
				request->wr.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE);
		else if (bounces())
			make_up(&request->wr, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_SEND);
		request->wr.next = first;
		first = &request->wr;
	}
	return first ? driver.post_send(&qp->qp_base, first, &bad) : 0;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				  struct efadv_qp_init_attr *efa, uint32_t len)
{
	struct ibv_qp_init_attr_ex plain = *attr;
	const uint64_t offered = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
				 (can_write() ? IBV_QP_EX_WITH_RDMA_WRITE : 0);

	if (len < sizeof *efa || efa->comp_mask || efa->driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD ||
	    attr->qp_type != IBV_QPT_DRIVER || attr->send_ops_flags & ~offered || attr->srq ||
	    attr->comp_mask != (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ||
	    attr->cap.max_send_wr > SEND_DEPTH || attr->cap.max_send_sge > SEND_SGES ||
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
	assert(qp->qp_num < PAIRS);
	pairs[qp->qp_num] = (struct pair){ attr->pd, regions, region->lkey };
	ownership(F_SETLK, F_WRLCK, qp->qp_num);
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
	extended->wr_rdma_write = attr->send_ops_flags & IBV_QP_EX_WITH_RDMA_WRITE ? wr_rdma_write : NULL;
	extended->wr_set_sge_list = wr_set_sge_list;
	extended->wr_set_inline_data_list = wr_set_inline_data_list;
	extended->wr_set_ud_addr = wr_set_ud_addr;
	extended->wr_complete = wr_complete;
	return qp;
}

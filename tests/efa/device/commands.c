/* The uverbs commands that libefa uses, with the checks and answers of the kernel and efa.ko. */
#include <rdma/efa-abi.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device.h"

/* What kernels after 6.1 added to efa-abi.h. */
enum { CAN_WRITE = 1 << 5, CAN_TAKE_UNSOLICITED = 1 << 6, PAIR_TAKES_UNSOLICITED = 1 << 0 };

struct pair_wishes {
	uint32_t comp_mask, receive_ring_len, send_ring_len, type;
	uint16_t flags;
};

enum { AMAZON = 0x1D0F, WIDTH_4X = 2, SPEED_HDR = 64, LINK_UP = 5 };
enum { FEWEST_SENDS = 32, LONGEST_BATCH = 16, INTERRUPTS = 32 };

/* A command's arguments and results. Each handler gives an errno. */
struct command {
	struct context *context;
	const void *in, *driver_in;
	void *out, *driver_out;
	struct pin *pin;
	int given, taken;
};

#define ANSWER(place, type, ...) (*(type *)(place) = (type){ __VA_ARGS__ })

static bool is_full(const struct command *it, enum kind kind, uint64_t limit)
{
	return it->context->adapter->counts[OBJECTS + kind] >= limit;
}

static int get_context(struct command *it)
{
	/* efa.ko reports no asynchronous event, so nothing is ever written to this channel. */
	it->taken = channel_create();
	ANSWER(it->out, struct ib_uverbs_get_context_resp, .num_comp_vectors = settings.interrupts ? INTERRUPTS : 1);
	ANSWER(it->driver_out, struct efa_ibv_alloc_ucontext_resp,
	       .cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
	       .sub_cqs_per_cq = 1, .inline_buf_size = MAX_INLINE, .max_llq_size = MAX_SENDS * sizeof(struct send_entry),
	       .max_tx_batch = LONGEST_BATCH, .min_sq_wr = FEWEST_SENDS);
	return 0;
}

/* The plain command's response is the start of the extended one's. */
static int query_device(struct command *it)
{
	ANSWER(it->out, struct ib_uverbs_ex_query_device_resp,
	       .base = { .max_mr_size = 96ULL << 30, .page_size_cap = 0xFFFFF000, .vendor_id = AMAZON,
			 .vendor_part_id = it->context->adapter->part, .hw_ver = it->context->adapter->part,
			 .max_qp = MAX_PAIRS, .max_qp_wr = MAX_SENDS, .max_sge = MAX_SEND_SEGMENTS, .max_sge_rd = 1,
			 .max_cq = MAX_CQS, .max_cqe = MAX_COMPLETIONS, .max_mr = MAX_REGIONS, .max_pd = MAX_DOMAINS,
			 .max_ah = MAX_PATHS, .max_pkeys = 1, .phys_port_cnt = 1 },
	       .response_length = offsetof(struct ib_uverbs_ex_query_device_resp, odp_caps));
	ANSWER(it->driver_out, struct efa_ibv_ex_query_device_resp, .max_sq_wr = MAX_SENDS, .max_rq_wr = MAX_RECEIVES,
	       .max_sq_sge = MAX_SEND_SEGMENTS, .max_rq_sge = MAX_RECEIVE_SEGMENTS,
	       .max_rdma_size = settings.reads ? settings.longest_rdma : 0,
	       .device_caps = EFA_QUERY_DEVICE_CAPS_RNR_RETRY | EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID |
			      settings.reads * EFA_QUERY_DEVICE_CAPS_RDMA_READ | settings.writes * CAN_WRITE |
			      settings.unsolicited * CAN_TAKE_UNSOLICITED |
			      settings.interrupts * EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS);
	return 0;
}

static int query_port(struct command *it)
{
	const struct ib_uverbs_query_port *in = it->in;

	ANSWER(it->out, struct ib_uverbs_query_port_resp, .max_msg_sz = MTU, .gid_tbl_len = 1, .pkey_tbl_len = 1,
	       .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .lmc = 1, .max_vl_num = 1,
	       .active_width = WIDTH_4X, .active_speed = SPEED_HDR, .phys_state = LINK_UP);
	return in->port_num == 1 ? 0 : EINVAL;
}

static int create_domain(struct command *it)
{
	if (is_full(it, DOMAIN, MAX_DOMAINS))
		return ENOMEM;

	struct domain *made = allocate(sizeof *made);

	object_add(&made->object, it->context, DOMAIN, 0);
	ANSWER(it->out, struct ib_uverbs_alloc_pd_resp, made->object.handle);
	return 0;
}

static int check_region(const struct command *it, const struct ib_uverbs_reg_mr *in)
{
	uint32_t access = in->access_flags & ~IB_UVERBS_ACCESS_OPTIONAL_RANGE;
	uint32_t offered = IBV_ACCESS_LOCAL_WRITE | settings.reads * IBV_ACCESS_REMOTE_READ |
			   settings.writes * IBV_ACCESS_REMOTE_WRITE;

	if ((in->start - in->hca_va) % getpagesize() || !object_find(it->context, DOMAIN, in->pd_handle))
		return EINVAL;
	if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) && !(access & IBV_ACCESS_LOCAL_WRITE))
		return EINVAL;
	if (access & ~offered)
		return EOPNOTSUPP;
	return is_full(it, REGION, MAX_REGIONS) ? ENOMEM : 0;
}

static struct region *add_region(struct command *it, const struct ib_uverbs_reg_mr *in, int dmabuf)
{
	struct region *made = region_create(object_find(it->context, DOMAIN, in->pd_handle), in, dmabuf);

	ANSWER(it->out, struct ib_uverbs_reg_mr_resp, made->object.handle, made->key, made->key);
	return made;
}

static int register_memory(struct command *it)
{
	const struct ib_uverbs_reg_mr *in = it->in;
	int error = check_region(it, in) ?: in->length ? 0 : EINVAL;

	if (error)
		return error;
	*it->pin = region_pin(add_region(it, in, -1));
	it->taken = pidfd_open(getpid(), 0);
	return 0;
}

/* A stand-in's dma-buf is the rest of a file, from the descriptor's position. */
static int register_dmabuf(struct command *it)
{
	struct ib_uverbs_reg_mr in = *(const struct ib_uverbs_reg_mr *)it->in;
	int error = settings.dmabufs ? check_region(it, &in) : EOPNOTSUPP, kept;
	struct stat file;

	if (error)
		return error;
	if (fstat(it->given, &file))
		return EBADF;
	if (!S_ISREG(file.st_mode))
		return EINVAL;
	in.start += lseek(it->given, 0, SEEK_CUR);
	if (!in.length || in.start > (uint64_t)file.st_size || in.length > file.st_size - in.start)
		return EINVAL;
	if ((kept = dup(it->given)) < 0)
		return ENOMEM;
	add_region(it, &in, kept);
	return 0;
}

static int create_channel(struct command *it)
{
	it->taken = channel_create();
	return 0;
}

static int create_cq(struct command *it)
{
	const struct ib_uverbs_ex_create_cq *in = it->in;
	const struct efa_ibv_create_cq *wishes = it->driver_in;

	if (!in->cqe || in->cqe > MAX_COMPLETIONS || in->cqe & (in->cqe - 1) || in->comp_vector >= INTERRUPTS ||
	    wishes->cq_entry_size != sizeof(struct completion))
		return EINVAL;
	if (is_full(it, CQ, MAX_CQS))
		return ENOMEM;

	bool shows_source = wishes->flags & EFA_CREATE_CQ_WITH_SGID;
	struct cq *made = cq_create(it->context, in->cqe, it->given, in->user_handle, shows_source);
	uint64_t stretch = stretch_of(made->object.handle);

	ANSWER(it->out, struct ib_uverbs_ex_create_cq_resp, { made->object.handle, made->depth },
	       .response_length = sizeof(struct ib_uverbs_ex_create_cq_resp));
	ANSWER(it->driver_out, struct efa_ibv_create_cq_resp, .comp_mask = EFA_CREATE_CQ_RESP_DB_OFF,
	       .db_mmap_key = stretch, .q_mmap_key = stretch + getpagesize(),
	       .q_mmap_size = made->depth * sizeof *made->ring, .cq_idx = made->object.handle);
	return 0;
}

static int destroy_cq(struct command *it)
{
	struct cq *cq = object_find(it->context, CQ, ((const struct ib_uverbs_destroy_cq *)it->in)->cq_handle);

	if (cq && !cq->object.users)
		ANSWER(it->out, struct ib_uverbs_destroy_cq_resp, .comp_events_reported = cq_withdraw_events(cq));
	return object_destroy((struct object *)cq);
}

static uint64_t key_of(const struct pair *pair, const void *place)
{
	return stretch_of(pair->object.handle) + ((const char *)place - pair->object.stretch);
}

static int create_pair(struct command *it)
{
	const struct ib_uverbs_create_qp *in = it->in;
	const struct pair_wishes *wishes = it->driver_in;
	struct pair wanted = {
		.domain = object_find(it->context, DOMAIN, in->pd_handle),
		.send_cq = object_find(it->context, CQ, in->send_cq_handle),
		.receive_cq = object_find(it->context, CQ, in->recv_cq_handle),
		.cap = { in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge, in->max_inline_data },
		.receive_len = wishes->receive_ring_len / sizeof(struct receive_entry),
		.is_reliable = in->qp_type == IBV_QPT_DRIVER,
		.takes_unsolicited = wishes->flags & PAIR_TAKES_UNSOLICITED,
	};

	if ((!wanted.is_reliable && in->qp_type != IBV_QPT_UD) || in->is_srq)
		return EOPNOTSUPP;
	/* libefa has checked the limits. Entries of 128 bytes belong to a later generation. */
	if (!wanted.domain || !wanted.send_cq || !wanted.receive_cq || wishes->flags & ~PAIR_TAKES_UNSOLICITED ||
	    wishes->send_ring_len != in->max_send_wr * sizeof(struct send_entry) || wanted.receive_len > 2 * MAX_RECEIVES)
		return EINVAL;
	if (is_full(it, PAIR, MAX_PAIRS))
		return ENOMEM;

	struct pair *made = pair_create(&wanted);

	ANSWER(it->out, struct ib_uverbs_create_qp_resp, made->object.handle, made->number, in->max_send_wr,
	       in->max_recv_wr, in->max_send_sge, in->max_recv_sge, in->max_inline_data);
	ANSWER(it->driver_out, struct efa_ibv_create_qp_resp, .sq_db_mmap_key = key_of(made, made->send_doorbell),
	       .rq_db_mmap_key = key_of(made, made->receive_doorbell), .llq_desc_mmap_key = key_of(made, made->sends),
	       .rq_mmap_key = key_of(made, made->receives), .rq_mmap_size = wishes->receive_ring_len);
	return 0;
}

static int modify_pair(struct command *it)
{
	const struct ib_uverbs_modify_qp *in = it->in;
	struct pair *pair = object_find(it->context, PAIR, in->qp_handle);

	return pair ? pair_modify(pair, in) : EINVAL;
}

static int query_pair(struct command *it)
{
	const uint32_t known = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_CAP |
			       IBV_QP_RNR_RETRY;
	const struct ib_uverbs_query_qp *in = it->in;
	struct pair *pair = object_find(it->context, PAIR, in->qp_handle);

	if (!pair)
		return EINVAL;
	ANSWER(it->out, struct ib_uverbs_query_qp_resp, .max_send_wr = pair->cap.max_send_wr,
	       .max_recv_wr = pair->cap.max_recv_wr, .max_send_sge = pair->cap.max_send_sge,
	       .max_recv_sge = pair->cap.max_recv_sge, .max_inline_data = pair->cap.max_inline_data,
	       .qkey = pair->queue_key, .qp_state = pair->state, .port_num = 1, .rnr_retry = pair->rnr_retry);
	return in->attr_mask & ~known ? EOPNOTSUPP : 0;
}

/* The adapter refuses some addresses. That it takes any link-local one is a guess. */
static int create_handle(struct command *it)
{
	const struct ib_uverbs_create_ah *in = it->in;
	struct domain *domain = object_find(it->context, DOMAIN, in->pd_handle);

	if (!domain || in->attr.port_num != 1 || !in->attr.is_global || memcmp(in->attr.grh.dgid, "\xfe\x80", 2))
		return EINVAL;

	struct handle *made = handle_create(domain, in->attr.grh.dgid);

	if (!made)
		return ENOMEM;
	ANSWER(it->out, struct ib_uverbs_create_ah_resp, made->object.handle);
	ANSWER(it->driver_out, struct efa_ibv_create_ah_resp, .efa_address_handle = made->path->number);
	return 0;
}

static int dispatch(struct command *it, uint64_t number)
{
#define DESTROY(kind, type, field) object_destroy(object_find(it->context, kind, ((const struct type *)it->in)->field))
	switch (number) {
	case IB_USER_VERBS_CMD_GET_CONTEXT:
		return get_context(it);
	case IB_USER_VERBS_CMD_QUERY_DEVICE:
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		return query_device(it);
	case IB_USER_VERBS_CMD_QUERY_PORT:
		return query_port(it);
	case IB_USER_VERBS_CMD_ALLOC_PD:
		return create_domain(it);
	case IB_USER_VERBS_CMD_DEALLOC_PD:
		return DESTROY(DOMAIN, ib_uverbs_dealloc_pd, pd_handle);
	case IB_USER_VERBS_CMD_REG_MR:
		return register_memory(it);
	case CALL_REG_DMABUF:
		return register_dmabuf(it);
	case IB_USER_VERBS_CMD_DEREG_MR:
		return DESTROY(REGION, ib_uverbs_dereg_mr, mr_handle);
	case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL:
		return create_channel(it);
	case IB_USER_VERBS_CMD_CREATE_CQ:
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_CREATE_CQ:
		return create_cq(it);
	case IB_USER_VERBS_CMD_DESTROY_CQ:
		return destroy_cq(it);
	case IB_USER_VERBS_CMD_CREATE_QP:
		return create_pair(it);
	case IB_USER_VERBS_CMD_MODIFY_QP:
		return modify_pair(it);
	case IB_USER_VERBS_CMD_QUERY_QP:
		return query_pair(it);
	case IB_USER_VERBS_CMD_DESTROY_QP:
		return DESTROY(PAIR, ib_uverbs_destroy_qp, qp_handle);
	case IB_USER_VERBS_CMD_CREATE_AH:
		return create_handle(it);
	case IB_USER_VERBS_CMD_DESTROY_AH:
		return DESTROY(HANDLE, ib_uverbs_destroy_ah, ah_handle);
	default:
		return EOPNOTSUPP;
	}
}

int command_run(const struct call *call, pid_t caller, int given, struct answer *answer)
{
	if (call->command == CALL_OPEN && call->context < adapter_count)
		return context_open(&adapters[call->context], caller);

	struct command it = { context_find(call->context), call->core, call->driver, answer->core, answer->driver,
			      &answer->pin, given, -1 };

	answer->error = it.context ? dispatch(&it, call->command) : EIO;
	return it.taken;
}

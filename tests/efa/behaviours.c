/* The emulator as libibverbs and libefa see it. It needs EFA_DEVICES=2. */
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/rings.h"

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: not %s (%m)\n", __LINE__, #condition), _exit(1)))

enum { MTU = 8928, PAGE = 4096, LEN = 1 << 20, DEPTH = 256, QUEUE_KEY = 0x1234, SKIPPED = 77 };
enum { ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

/* An adapter, a pair on it, and a region. */
struct end {
	struct options {
		bool datagrams, unsolicited, channel;
		uint8_t retries;
	} options;
	struct ibv_context *context;
	struct ibv_pd *domain;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq;
	struct ibv_qp *pair;
	struct ibv_mr *region;
	char *bytes;
	union ibv_gid gid;
	/* Its peer. */
	struct ibv_ah *path;
	uint32_t peer, queue_key;
};

static struct end a, b;

static bool lacks(const char *feature)
{
	return strstr(getenv("EFA_WITHOUT"), feature);
}

static void needs(const char *feature)
{
	if (lacks(feature))
		_exit(SKIPPED);
}

static int rights(void)
{
	return ALL_RIGHTS & ~(lacks("read") * IBV_ACCESS_REMOTE_READ | lacks("write") * IBV_ACCESS_REMOTE_WRITE);
}

static char *pages(void *at, size_t len, int fill)
{
	char *made = mmap(at, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	CHECK(made != MAP_FAILED);
	return memset(made, fill, len);
}

static bool holds(const char *bytes, size_t len, char fill)
{
	return bytes[0] == fill && !memcmp(bytes, bytes + 1, len - 1);
}

static struct ibv_qp *create_pair(struct end *end, uint64_t operations)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(end->cq);
	struct ibv_qp_init_attr_ex wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = { DEPTH, DEPTH, 2, 3, 32 }, .pd = end->domain,
		.qp_type = end->options.datagrams ? IBV_QPT_UD : IBV_QPT_DRIVER, .send_ops_flags = operations,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};
	struct efadv_qp_init_attr efa = { .flags = end->options.unsolicited * EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV };

	return end->options.datagrams ? ibv_create_qp_ex(end->context, &wanted)
				      : efadv_create_qp_ex(end->context, &wanted, &efa, sizeof efa);
}

static int move(struct end *end, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = {
		.qp_state = state, .qkey = QUEUE_KEY, .port_num = 1, .rnr_retry = end->options.retries
	};

	return ibv_modify_qp(end->pair, &attr, IBV_QP_STATE | mask);
}

static void start_pair(struct end *end)
{
	uint64_t rdma = !lacks("read") * IBV_QP_EX_WITH_RDMA_READ |
			!lacks("write") * (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);

	end->pair = create_pair(end, IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | !end->options.datagrams * rdma);
	CHECK(end->pair);
	CHECK(!move(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) && !move(end, IBV_QPS_RTR, 0));
	CHECK(!move(end, IBV_QPS_RTS, IBV_QP_SQ_PSN | !end->options.datagrams * IBV_QP_RNR_RETRY));
}

static void open_end(struct end *end, int adapter, struct options options)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	struct efadv_cq_init_attr efa = {
		.wc_flags = EFADV_WC_EX_WITH_SGID | options.unsolicited * EFADV_WC_EX_WITH_IS_UNSOLICITED
	};

	CHECK(devices && count == 2);
	*end = (struct end){ options, ibv_open_device(devices[adapter]), .bytes = pages(NULL, LEN, 'a' + adapter) };
	CHECK(end->context && (end->domain = ibv_alloc_pd(end->context)) && !ibv_query_gid(end->context, 1, 0, &end->gid));
	CHECK(!options.channel || (end->channel = ibv_create_comp_channel(end->context)));

	struct ibv_cq_init_attr_ex cq = { 4 * DEPTH, .channel = end->channel, .wc_flags = IBV_WC_STANDARD_FLAGS };

	CHECK(end->cq = efadv_create_cq(end->context, &cq, &efa, sizeof efa));
	CHECK(end->region = ibv_reg_mr(end->domain, end->bytes, LEN, rights()));
	start_pair(end);
}

static struct ibv_ah *path_to(struct end *from, union ibv_gid gid)
{
	return ibv_create_ah(from->domain, &(struct ibv_ah_attr){ .grh.dgid = gid, .is_global = 1, .port_num = 1 });
}

static void aim(struct end *from, const struct end *to)
{
	CHECK(from->path = path_to(from, to->gid));
	from->peer = to->pair->qp_num;
	from->queue_key = QUEUE_KEY;
}

#define OPEN(...) open_both((struct options){ __VA_ARGS__ })

static void open_both(struct options options)
{
	open_end(&a, 0, options);
	open_end(&b, 1, options);
	aim(&a, &b);
	aim(&b, &a);
}

static struct ibv_sge part(const struct end *end, size_t offset, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)end->bytes + offset, len, end->region->lkey };
}

static struct ibv_sge whole(const struct ibv_mr *region)
{
	return (struct ibv_sge){ (uintptr_t)region->addr, region->length, region->lkey };
}

static struct ibv_qp_ex *begin(struct end *from, uint64_t id)
{
	struct ibv_qp_ex *pair = ibv_qp_to_qp_ex(from->pair);

	ibv_wr_start(pair);
	pair->wr_id = id;
	pair->wr_flags = IBV_SEND_SIGNALED;
	return pair;
}

static void finish(struct end *from)
{
	ibv_wr_set_ud_addr(ibv_qp_to_qp_ex(from->pair), from->path, from->peer, from->queue_key);
	CHECK(!ibv_wr_complete(ibv_qp_to_qp_ex(from->pair)));
}

/* The immediate data is the id. */
static void post(struct end *from, enum ibv_wr_opcode opcode, uint32_t id, struct ibv_sge local, struct ibv_sge remote)
{
	struct ibv_qp_ex *pair = begin(from, id);

	if (opcode == IBV_WR_SEND_WITH_IMM)
		ibv_wr_send_imm(pair, id);
	else if (opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(pair, remote.lkey, remote.addr);
	else if (opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(pair, remote.lkey, remote.addr);
	else
		ibv_wr_rdma_write_imm(pair, remote.lkey, remote.addr, id);
	ibv_wr_set_sge_list(pair, 1, &local);
	finish(from);
}

static void send_bytes(struct end *from, uint32_t id, uint32_t len)
{
	post(from, IBV_WR_SEND_WITH_IMM, id, part(from, 0, len), (struct ibv_sge){ 0 });
}

static void receive(struct end *at, uint64_t id, struct ibv_sge room)
{
	CHECK(!ibv_post_recv(at->pair, &(struct ibv_recv_wr){ id, NULL, &room, 1 }, &(struct ibv_recv_wr *){ 0 }));
}

static int poll_once(struct end *end, struct ibv_wc *entry)
{
	return ibv_poll_cq(ibv_cq_ex_to_cq(end->cq), 1, entry);
}

static struct ibv_wc next(struct end *end)
{
	struct ibv_wc entry;
	int found;

	while (!(found = poll_once(end, &entry)))
		usleep(50);
	CHECK(found == 1);
	return entry;
}

static bool stays_quiet(struct end *end)
{
	usleep(30000);
	return !poll_once(end, &(struct ibv_wc){ 0 });
}

static enum status outcome(enum ibv_wr_opcode opcode, struct ibv_sge local, struct ibv_sge remote)
{
	post(&a, opcode, 1, local, remote);
	return next(&a).vendor_err;
}

static enum status outcome_of_send(uint32_t len)
{
	send_bytes(&a, 1, len);
	return next(&a).vendor_err;
}

static enum ibv_qp_state state_of(struct end *end)
{
	struct ibv_qp_attr attr;

	CHECK(!ibv_query_qp(end->pair, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }));
	return attr.qp_state;
}

static FILE *sysfs(const struct end *end, const char *name, const char *mode)
{
	char path[512];

	snprintf(path, sizeof path, "%s/%s", end->context->device->ibdev_path, name);
	return fopen(path, mode);
}

static long counter(const struct end *end, const char *name)
{
	FILE *file = sysfs(end, name, "r");
	long value;

	CHECK(file && fscanf(file, "%ld", &value) == 1 && !fclose(file));
	return value;
}

static void control(const struct end *end, const char *name, int value)
{
	FILE *file = sysfs(end, name, "w");

	CHECK(file && fprintf(file, "%d\n", value) > 0 && !fclose(file));
}

static void the_limits_are_an_adapters(void)
{
	struct efadv_device_attr efa;
	struct ibv_port_attr port;
	int pairs = 1;

	OPEN();
	CHECK(!efadv_query_device(a.context, &efa, sizeof efa) && !ibv_query_port(a.context, 1, &port));
	CHECK(port.max_msg_sz == MTU && efa.inline_buf_size == 32 && efa.max_sq_sge == 2 && efa.max_rq_sge == 3);
	CHECK(!(efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ) == lacks("read"));
	CHECK(!(efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE) == lacks("write"));
	CHECK(!(efa.device_caps & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV) == lacks("unsolicited"));
	CHECK(!ibv_reg_mr(a.domain, a.bytes, LEN, ALL_RIGHTS) == lacks("write"));
	CHECK(!ibv_reg_mr(a.domain, a.bytes, LEN, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC));
	CHECK(errno == EOPNOTSUPP);
	CHECK(!ibv_create_cq(a.context, 8, NULL, ibv_create_comp_channel(a.context), 0) == lacks("interrupts"));
	CHECK(ibv_dealloc_pd(a.domain) == EBUSY && ibv_destroy_cq(ibv_cq_ex_to_cq(a.cq)) == EBUSY);
	CHECK(move(&a, IBV_QPS_RTR, 0) == EINVAL && move(&a, IBV_QPS_RTS, IBV_QP_TIMEOUT) == EOPNOTSUPP);
	while (create_pair(&a, IBV_QP_EX_WITH_SEND))
		pairs++;
	CHECK(pairs == 256 && errno == ENOMEM && create_pair(&b, IBV_QP_EX_WITH_SEND));
}

static void a_message_is_gathered_and_scattered(void)
{
	OPEN();

	struct ibv_sge from[] = { part(&a, 0, 100), part(&a, PAGE, MTU - 100) };
	struct ibv_sge into[] = { part(&b, 0, 60), part(&b, 100, 40), part(&b, PAGE, 2 * MTU) };
	long sends = counter(&a, "ports/1/hw_counters/send_wrs"), bytes = counter(&b, "ports/1/hw_counters/recv_bytes");

	memset(a.bytes, 'x', 100);
	CHECK(!ibv_post_recv(b.pair, &(struct ibv_recv_wr){ 5, NULL, into, 3 }, &(struct ibv_recv_wr *){ 0 }));
	ibv_wr_send_imm(begin(&a, 6), 99);
	ibv_wr_set_sge_list(ibv_qp_to_qp_ex(a.pair), 2, from);
	finish(&a);

	struct ibv_wc got = next(&b);

	CHECK(!got.status && got.wr_id == 5 && got.byte_len == MTU && got.imm_data == 99 && got.src_qp == a.pair->qp_num);
	CHECK(holds(b.bytes, 60, 'x') && holds(b.bytes + 60, 40, 'b') && holds(b.bytes + 100, 40, 'x'));
	CHECK(holds(b.bytes + PAGE, MTU - 100, 'a') && b.bytes[PAGE + MTU - 100] == 'b' && next(&a).wr_id == 6);
	CHECK(counter(&a, "ports/1/hw_counters/send_wrs") == sends + 1);
	CHECK(counter(&b, "ports/1/hw_counters/recv_bytes") == bytes + MTU);

	receive(&b, 7, part(&b, 0, 32));
	ibv_wr_send(begin(&a, 8));
	ibv_wr_set_inline_data(ibv_qp_to_qp_ex(a.pair), "thirty-one letters and a zero..", 32);
	finish(&a);
	got = next(&b);
	CHECK(got.byte_len == 32 && !got.wc_flags && !strcmp(b.bytes, "thirty-one letters and a zero.."));
}

/* Enough of them to go round each ring several times. */
static void messages_arrive_once_and_out_of_order(void)
{
	int late_arrivals = 0, late_completions = 0;

	OPEN();
	for (int round = 0; round < 12; round++) {
		bool seen[DEPTH] = { 0 };

		for (int i = 0; i < DEPTH; i++)
			receive(&b, i, part(&b, 0, 8));
		for (int i = 0; i < DEPTH; i++)
			send_bytes(&a, i, 8);
		for (uint32_t i = 0; i < DEPTH; i++) {
			struct ibv_wc got = next(&b), sent = next(&a);

			CHECK(!got.status && !sent.status && got.wr_id == i && !seen[got.imm_data]);
			seen[got.imm_data] = true;
			late_arrivals += got.imm_data < i;
			late_completions += sent.wr_id < i;
		}
	}
	CHECK(atol(getenv("EFA_SEED")) ? late_arrivals && late_completions : !late_arrivals && !late_completions);
}

static void a_stranger_is_named_by_its_address(void)
{
	struct efadv_ah_attr path;
	union ibv_gid source;

	OPEN();
	CHECK(!efadv_query_ah(b.path, &path, sizeof path));
	receive(&b, 0, part(&b, 0, 8));
	CHECK(outcome_of_send(8) == DONE && next(&b).slid == path.ahn && !ibv_destroy_ah(b.path));
	receive(&b, 0, part(&b, 0, 8));
	CHECK(outcome_of_send(8) == DONE && !ibv_start_poll(b.cq, &(struct ibv_poll_cq_attr){ 0 }));
	CHECK(ibv_wc_read_slid(b.cq) == NO_PATH && !efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(b.cq), &source));
	CHECK(!memcmp(&source, &a.gid, sizeof source));
}

static void a_receiver_that_is_not_ready_is_tried_so_often(void)
{
	OPEN(.retries = 3);

	long before = counter(&b, "emulator/rnrs");

	CHECK(outcome_of_send(8) == NOT_READY && counter(&b, "emulator/rnrs") == before + 4 && state_of(&a) == IBV_QPS_RTS);
}

static void seven_retries_are_for_ever(void)
{
	OPEN(.retries = 7);

	long before = counter(&b, "emulator/rnrs");

	send_bytes(&a, 1, 8);
	while (counter(&b, "emulator/rnrs") < before + 12)
		CHECK(stays_quiet(&a));
	receive(&b, 0, part(&b, 0, 8));
	CHECK(!next(&a).status && next(&b).byte_len == 8);
}

static void a_datagram_has_a_header_and_may_be_lost(void)
{
	OPEN(.datagrams = true);
	CHECK(outcome_of_send(8) == DONE);
	receive(&b, 0, part(&b, 0, 100));
	CHECK(stays_quiet(&b) && outcome_of_send(60) == DONE && next(&b).byte_len == 100 && holds(b.bytes + 40, 60, 'a'));
}

static void the_targets_objections_leave_the_pair_working(void)
{
	needs("write");
	OPEN();

	struct ibv_mr *readable = ibv_reg_mr(b.domain, b.bytes, PAGE, IBV_ACCESS_REMOTE_READ);
	struct ibv_mr *foreign = ibv_reg_mr(ibv_alloc_pd(b.context), b.bytes, PAGE, ALL_RIGHTS);
	struct ibv_sge page = part(&a, 0, PAGE), closed = whole(readable);

	CHECK(outcome(IBV_WR_RDMA_WRITE, page, part(&b, LEN - PAGE + 1, PAGE)) == BAD_REMOTE_KEY);
	CHECK(outcome(IBV_WR_RDMA_READ, page, part(&b, -1, PAGE)) == BAD_REMOTE_KEY);
	CHECK(outcome(IBV_WR_RDMA_WRITE, page, whole(readable)) == BAD_REMOTE_KEY);
	CHECK(outcome(IBV_WR_RDMA_WRITE, page, whole(foreign)) == BAD_REMOTE_KEY);
	CHECK(!ibv_dereg_mr(readable) && ibv_reg_mr(b.domain, b.bytes, PAGE, ALL_RIGHTS));
	CHECK(outcome(IBV_WR_RDMA_READ, page, closed) == BAD_REMOTE_KEY);
	CHECK(!ibv_destroy_ah(b.path) && outcome(IBV_WR_RDMA_READ, page, part(&b, 0, PAGE)) == NO_PATH_BACK);
	CHECK(holds(a.bytes, LEN, 'a') && holds(b.bytes, LEN, 'b'));
	receive(&b, 0, part(&b, 0, 7));
	CHECK(outcome_of_send(8) == RECEIVE_TOO_SHORT && next(&b).status == IBV_WC_LOC_LEN_ERR);
	a.queue_key++;
	CHECK(outcome_of_send(8) == NO_SUCH_PAIR);
	a.queue_key--;
	receive(&b, 0, part(&b, 0, 8));
	CHECK(outcome_of_send(8) == DONE && !ibv_destroy_qp(b.pair) && outcome_of_send(8) == NO_SUCH_PAIR);
	CHECK(state_of(&a) == IBV_QPS_RTS);
}

static void its_own_adapters_objections_stop_a_pairs_sends(void)
{
	OPEN();
	CHECK(outcome_of_send(MTU + 1) == TOO_LONG && outcome_of_send(8) == FLUSHED && state_of(&a) == IBV_QPS_SQE);
	receive(&a, 0, part(&a, 0, 8));
	send_bytes(&b, 0, 8);
	CHECK(!next(&a).status && !move(&a, IBV_QPS_RTS, 0) && outcome_of_send(8) == NOT_READY);
	CHECK(outcome(IBV_WR_SEND_WITH_IMM, part(&a, LEN - 4, 8), part(&b, 0, 0)) == BAD_LOCAL_KEY);
	CHECK(state_of(&a) == IBV_QPS_SQE);
}

static void a_write_with_data_takes_a_receive(void)
{
	needs("write");
	OPEN();
	CHECK(outcome(IBV_WR_RDMA_WRITE_WITH_IMM, whole(a.region), whole(b.region)) == NOT_READY);
	receive(&b, 5, part(&b, 0, 0));
	post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 77, whole(a.region), whole(b.region));

	struct ibv_wc got = next(&b);

	CHECK(got.opcode == IBV_WC_RECV_RDMA_WITH_IMM && got.wr_id == 5 && got.imm_data == 77 && got.byte_len == LEN);
	CHECK(holds(b.bytes, LEN, 'a') && next(&a).opcode == IBV_WC_RDMA_WRITE);
}

static void an_unsolicited_one_takes_none_if_both_sides_agree(void)
{
	needs("unsolicited");
	OPEN(.unsolicited = true);
	CHECK(outcome(IBV_WR_RDMA_WRITE_WITH_IMM, part(&a, 0, 8), part(&b, 0, 8)) == DONE);
	CHECK(!ibv_start_poll(b.cq, &(struct ibv_poll_cq_attr){ 0 }) && ibv_wc_read_imm_data(b.cq) == 1);
	CHECK(efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(b.cq)));
	ibv_end_poll(b.cq);
	b.options.unsolicited = false;
	start_pair(&b);
	aim(&a, &b);
	receive(&b, 0, part(&b, 0, 0));
	CHECK(outcome(IBV_WR_RDMA_WRITE_WITH_IMM, part(&a, 0, 8), part(&b, 0, 8)) == FEATURES_DIFFER);
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(&a, 0, 8), part(&b, 0, 8)) == DONE);
}

static void a_region_keeps_its_pages(void)
{
	needs("write");
	OPEN();
	CHECK(!mprotect(b.bytes, LEN, PROT_NONE) && outcome(IBV_WR_RDMA_WRITE, part(&a, 0, 8), part(&b, 0, 8)) == DONE);
	pages(b.bytes, LEN, 'n');
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(&a, 0, 8), part(&b, 8, 8)) == DONE && holds(b.bytes, LEN, 'n'));
	memset(a.bytes, 0, LEN);
	CHECK(outcome(IBV_WR_RDMA_READ, whole(a.region), whole(b.region)) == DONE);
	CHECK(holds(a.bytes, 16, 'a') && holds(a.bytes + 16, LEN - 16, 'b'));
}

static void registration_needs_pages_with_those_rights(void)
{
	char *constant = pages(NULL, 2 * PAGE, 'c');
	struct ibv_mr *region;

	needs("read");
	OPEN();
	CHECK(!mprotect(constant, PAGE, PROT_READ) && !munmap(constant + PAGE, PAGE));
	CHECK(!ibv_reg_mr(b.domain, constant, PAGE, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	CHECK(!mprotect(b.bytes, PAGE, PROT_NONE) && !ibv_reg_mr(b.domain, b.bytes, PAGE, 0) && errno == EFAULT);
	CHECK(region = ibv_reg_mr(b.domain, constant, PAGE, IBV_ACCESS_REMOTE_READ));
	CHECK(outcome(IBV_WR_RDMA_READ, part(&a, 0, PAGE), whole(region)) == DONE && holds(a.bytes, PAGE, 'c'));
}

static void an_ordinary_user_is_served(void)
{
	CHECK(!setuid(65534));
	a_message_is_gathered_and_scattered();
}

static void a_dmabuf_is_reached_at_its_offset(void)
{
	int file = memfd_create("dma-buf", 0);
	char seen[2];

	needs("write");
	OPEN();
	CHECK(!ibv_reg_dmabuf_mr(b.domain, 0, PAGE, 0, -1, 0) && errno == (lacks("dmabuf") ? EOPNOTSUPP : EBADF));
	needs("dmabuf");
	CHECK(!ftruncate(file, 4 * PAGE) && lseek(file, PAGE, SEEK_SET) == PAGE);
	CHECK(!ibv_reg_dmabuf_mr(b.domain, PAGE, 3 * PAGE, 0, file, ALL_RIGHTS) && errno == EINVAL);

	struct ibv_mr *region = ibv_reg_dmabuf_mr(b.domain, PAGE + 8, 100, 0x70008, file, ALL_RIGHTS);

	CHECK(region && outcome(IBV_WR_RDMA_WRITE, part(&a, 0, 1), (struct ibv_sge){ 0x70009, 1, region->rkey }) == DONE);
	CHECK(pread(file, seen, 2, 2 * PAGE + 8) == 2 && seen[0] == 0 && seen[1] == 'a');
}

static void a_stopped_process_is_reached_and_a_dead_one_is_not(void)
{
	struct card { uint32_t pair; struct ibv_sge region; union ibv_gid gid; } *card =
		mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	needs("write");
	open_end(&a, 0, (struct options){ 0 });

	pid_t target = fork();

	if (!target) {
		open_end(&b, 1, a.options);
		aim(&b, &a);
		*card = (struct card){ b.pair->qp_num, whole(b.region), b.gid };
		raise(SIGSTOP);
	}
	CHECK(waitpid(target, NULL, WUNTRACED) == target && (a.path = path_to(&a, card->gid)));
	a.peer = card->pair;
	a.queue_key = QUEUE_KEY;
	CHECK(outcome(IBV_WR_RDMA_WRITE, part(&a, 0, 8), card->region) == DONE);
	CHECK(outcome(IBV_WR_RDMA_READ, whole(a.region), card->region) == DONE);
	CHECK(holds(a.bytes, 8, 'a') && holds(a.bytes + 8, LEN - 8, 'b'));
	CHECK(!kill(target, SIGKILL) && waitpid(target, NULL, 0) == target && outcome_of_send(8) == NO_SUCH_PAIR);
}

static void a_silent_host_holds_only_its_own_requests(void)
{
	OPEN();
	control(&b, "emulator/silent", 1);
	receive(&b, 0, part(&b, 0, 8));
	send_bytes(&a, 1, 8);
	aim(&a, &a);
	receive(&a, 2, part(&a, 8, 8));
	send_bytes(&a, 3, 8);
	CHECK(next(&a).wr_id == 2 && next(&a).wr_id == 3 && counter(&a, "emulator/outstanding") == 1);
	control(&b, "emulator/silent", 0);
	CHECK(!next(&a).status && next(&b).imm_data == 1);
}

static void a_silent_host_is_given_up(void)
{
	OPEN();
	control(&a, "emulator/timeout_ms", 30);
	control(&b, "emulator/silent", 1);
	CHECK(outcome_of_send(8) == NEVER_ANSWERED);
	control(&b, "emulator/silent", 0);
	CHECK(outcome_of_send(8) == NOT_READY);
	control(&b, "emulator/silent_pair", b.pair->qp_num);
	CHECK(outcome_of_send(8) == FELL_SILENT && state_of(&a) == IBV_QPS_RTS);
	control(&b, "emulator/silent_pair", -1);
	control(&a, "emulator/timeout_ms", atoi(getenv("EFA_TIMEOUT_MS")));
}

static void what_is_outstanding_is_flushed(void)
{
	OPEN(.retries = 7);
	send_bytes(&a, 1, 8);
	CHECK(stays_quiet(&a) && !ibv_destroy_ah(a.path) && next(&a).vendor_err == FLUSHED);
	aim(&a, &b);
	send_bytes(&a, 1, 8);
	receive(&a, 2, part(&a, 0, 8));
	CHECK(!move(&a, IBV_QPS_ERR, 0));
	CHECK(next(&a).status == IBV_WC_WR_FLUSH_ERR && next(&a).status == IBV_WC_WR_FLUSH_ERR);

	start_pair(&a);
	send_bytes(&a, 1, 8);
	receive(&a, 2, part(&a, 0, 8));
	CHECK(!ibv_destroy_qp(a.pair));
	CHECK(poll_once(&a, &(struct ibv_wc){ 0 }) == -EINVAL && poll_once(&a, &(struct ibv_wc){ 0 }) == -EINVAL);
	CHECK(stays_quiet(&a));
}

static bool has_event(struct end *end, int milliseconds)
{
	return poll(&(struct pollfd){ end->channel->fd, POLLIN }, 1, milliseconds);
}

static void each_arming_gives_one_event(void)
{
	needs("interrupts");
	OPEN(.channel = true);

	struct ibv_cq *cq = ibv_cq_ex_to_cq(a.cq), *woken;

	for (int round = 0; round < 6; round++) {
		CHECK(outcome_of_send(8) == NOT_READY && !has_event(&a, 10));
		CHECK(!ibv_req_notify_cq(cq, 0) && !has_event(&a, round % 2 * 10));
		CHECK(outcome_of_send(8) == NOT_READY && has_event(&a, -1));
		CHECK(!ibv_get_cq_event(a.channel, &woken, &(void *){ 0 }) && woken == cq);
		ibv_ack_cq_events(cq, 1);
	}
	/* An event that nobody read does not keep its queue from being destroyed. */
	CHECK(!ibv_req_notify_cq(cq, 0) && outcome_of_send(8) == NOT_READY && has_event(&a, -1));
	CHECK(!ibv_destroy_qp(a.pair) && !ibv_destroy_cq(cq) && !has_event(&a, 0));
}

static void the_earlier_cases_left_nothing(void)
{
	OPEN();

	struct ibv_mr *gone = ibv_reg_mr(a.domain, a.bytes, PAGE, 0);

	CHECK(counter(&a, "emulator/regions") == 2 && !ibv_dereg_mr(gone));
	CHECK(counter(&a, "emulator/registered_bytes") == LEN);
	CHECK(counter(&a, "emulator/pairs") == 1 && counter(&a, "emulator/domains") == 1);
}

#define CASE(name) { #name, name }

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(the_limits_are_an_adapters),
	CASE(a_message_is_gathered_and_scattered),
	CASE(messages_arrive_once_and_out_of_order),
	CASE(a_stranger_is_named_by_its_address),
	CASE(a_receiver_that_is_not_ready_is_tried_so_often),
	CASE(seven_retries_are_for_ever),
	CASE(a_datagram_has_a_header_and_may_be_lost),
	CASE(the_targets_objections_leave_the_pair_working),
	CASE(its_own_adapters_objections_stop_a_pairs_sends),
	CASE(a_write_with_data_takes_a_receive),
	CASE(an_unsolicited_one_takes_none_if_both_sides_agree),
	CASE(a_region_keeps_its_pages),
	CASE(registration_needs_pages_with_those_rights),
	CASE(an_ordinary_user_is_served),
	CASE(a_dmabuf_is_reached_at_its_offset),
	CASE(a_stopped_process_is_reached_and_a_dead_one_is_not),
	CASE(a_silent_host_holds_only_its_own_requests),
	CASE(a_silent_host_is_given_up),
	CASE(what_is_outstanding_is_flushed),
	CASE(each_arming_gives_one_event),
	CASE(the_earlier_cases_left_nothing),
};

int main(void)
{
	int passed = 0, skipped = 0, failed = 0, status;

	for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
		fflush(stdout);
		if (!fork()) {
			alarm(30);
			cases[i].run();
			_exit(0);
		}
		wait(&status);
		if (!status) {
			passed++;
		} else if (WEXITSTATUS(status) == SKIPPED) {
			skipped++;
		} else {
			printf("FAILED %s\n", cases[i].name);
			failed++;
		}
	}
	printf("emulator: %d passed, %d skipped for what this generation lacks, %d failed\n", passed, skipped, failed);
	return failed != 0;
}

/*
 * work PROVIDER: print what one send, write, write with data and read cost each side in steady state,
 * for the table in docs/performance.md. It fails if they need any registration.
 *
 * The program's own definitions come before the libraries', and count. Work requests are those of the
 * send queue, memory windows' included. On datagrams, where acknowledgements follow timers, only those
 * that move the payload count. A copy is a memcpy or memmove of the payload, which is known by its
 * bytes; a side whose buffer the device never reaches has at least one.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

enum { KIB = 1 << 10, MIB = 1 << 20, POOL = 4 * MIB, MARK = 0xA7, ROUNDS = 5, SLICES = 40, PATIENCE = 240 };
enum side { INITIATOR, TARGET, SIDES };
enum operation { SEND, WRITE, WRITE_DATA, READ, OPERATIONS };

static const char *const names[] = { "send", "write", "write with data", "read" };
static const size_t sizes[] = { 8, 4 * KIB, 64 * KIB, MIB };

/* Both processes map all of this at the same addresses, so either knows the other's buffers. */
static struct pool {
	/* Peers reach the first, and the second is never registered by the program. */
	_Alignas(4096) char registered[POOL], bare[MIB];
} pools[SIDES];

static struct cost {
	atomic_size_t requests, registrations, copied;
	/* Whether a work request of either side has named this side's pool. */
	atomic_bool is_reached;
} *costs;

static enum side side;

/* Counting */

static struct ibv_context *device;
static struct ibv_context_ops driver;
static struct ibv_qp_ex *efa_pair, efa_driver;
/* Whether the request that is being made on that pair moves payload. */
static bool efa_moves_payload;

static bool has_payload(const struct ibv_sge *list, size_t count)
{
	static const unsigned char word[] = { MARK, MARK, MARK, MARK, MARK, MARK, MARK, MARK };

	for (size_t at = 0; at < count; at++)
		if (memmem((void *)list[at].addr, list[at].length, word, sizeof word))
			return true;
	return false;
}

static void reach(uintptr_t address)
{
	size_t owner = (address - (uintptr_t)pools) / sizeof *pools;

	if (owner < SIDES)
		costs[owner].is_reached = true;
}

static void reach_all(const struct ibv_sge *list, size_t count)
{
	for (size_t at = 0; at < count; at++)
		reach(list[at].addr);
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
		bool is_remote = wr->opcode == IBV_WR_RDMA_READ || wr->opcode == IBV_WR_RDMA_WRITE ||
				 wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;

		costs[side].requests += pair->qp_type != IBV_QPT_UD || has_payload(wr->sg_list, wr->num_sge);
		if (is_remote)
			reach(wr->wr.rdma.remote_addr);
		/* The driver copies what is inline. */
		if (!(wr->send_flags & IBV_SEND_INLINE))
			reach_all(wr->sg_list, wr->num_sge);
	}
	return driver.post_send(pair, first, bad);
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = first; wr; wr = wr->next)
		reach_all(wr->sg_list, wr->num_sge);
	return driver.post_recv(pair, first, bad);
}

static int bind_mw(struct ibv_qp *pair, struct ibv_mw *window, struct ibv_mw_bind *bind)
{
	costs[side].requests++;
	return driver.bind_mw(pair, window, bind);
}

static void wr_rdma_read(struct ibv_qp_ex *pair, uint32_t key, uint64_t address)
{
	reach(address);
	efa_moves_payload = true;
	efa_driver.wr_rdma_read(pair, key, address);
}

static void wr_rdma_write(struct ibv_qp_ex *pair, uint32_t key, uint64_t address)
{
	reach(address);
	efa_moves_payload = true;
	efa_driver.wr_rdma_write(pair, key, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *pair, uint32_t key, uint64_t address, __be32 data)
{
	reach(address);
	efa_moves_payload = true;
	efa_driver.wr_rdma_write_imm(pair, key, address, data);
}

static void wr_set_sge_list(struct ibv_qp_ex *pair, size_t count, const struct ibv_sge *list)
{
	reach_all(list, count);
	efa_moves_payload = efa_moves_payload || has_payload(list, count);
	efa_driver.wr_set_sge_list(pair, count, list);
}

/* Each request to an EFA has its peer set last. */
static void wr_set_ud_addr(struct ibv_qp_ex *pair, struct ibv_ah *path, uint32_t number, uint32_t key)
{
	costs[side].requests += efa_moves_payload;
	efa_moves_payload = false;
	efa_driver.wr_set_ud_addr(pair, path, number, key);
}

/* Private to rdma-core. libefa calls it, and then fills the pair's table. */
int ibv_cmd_create_qp_ex(struct ibv_context *context, struct ibv_qp_ex *pair, struct ibv_qp_init_attr_ex *attr,
			 void *command, size_t command_len, void *response, size_t response_len)
{
	typeof(ibv_cmd_create_qp_ex) *real = dlsym(RTLD_NEXT, __func__);

	if (attr->qp_type == IBV_QPT_DRIVER)
		efa_pair = pair;
	return real(context, pair, attr, command, command_len, response, response_len);
}

/* Private to rdma-core, so no installed header has it. Each driver registers through it. */
int ibv_cmd_reg_mr(struct ibv_pd *domain, char *address, size_t len, uint64_t start, int access, struct ibv_mr *mr,
		   void *command, size_t command_len, void *response, size_t response_len)
{
	typeof(ibv_cmd_reg_mr) *real = dlsym(RTLD_NEXT, __func__);

	device = domain->context;
	costs[side].registrations++;
	return real(domain, address, len, start, access, mr, command, command_len, response, response_len);
}

/* Posts go through tables, which are complete once the endpoint is enabled. */
static void count_posts(void)
{
	if (efa_pair) {
		efa_driver = *efa_pair;
		efa_pair->wr_rdma_read = wr_rdma_read;
		efa_pair->wr_rdma_write = wr_rdma_write;
		efa_pair->wr_rdma_write_imm = wr_rdma_write_imm;
		efa_pair->wr_set_sge_list = wr_set_sge_list;
		efa_pair->wr_set_ud_addr = wr_set_ud_addr;
	} else {
		driver = device->ops;
		device->ops.post_send = post_send;
		device->ops.post_recv = post_recv;
		device->ops.bind_mw = bind_mw;
	}
}

/* The C library's own memmove, under a name that the compiler does not turn back into ours. */
void *checked_move(void *to, const void *from, size_t len, size_t room) __asm__("__memmove_chk");

void *memmove(void *to, const void *from, size_t len)
{
	const unsigned char *bytes = from;

	/* A piece of payload may follow a head. Shorter moves are also those of structures. */
	if (len >= 256 && bytes[len / 2] == MARK && bytes[len - 2] == MARK && bytes[len - 1] == MARK)
		costs[side].copied += len;
	return checked_move(to, from, len, len);
}

void *memcpy(void *to, const void *from, size_t len) __attribute__((alias("memmove"), nonnull, nothrow, leaf));

/* An ordinary client */

#define CHECK(call) do { int error = (call); if (error < 0) errx(1, "%s: %s", #call, fi_strerror(-error)); } while (0)
#define POST(call) do { ssize_t result; while ((result = (call)) == -FI_EAGAIN) progress(); CHECK(result); pending++; } while (0)

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static fi_addr_t peer;
static uint64_t peer_key;
static int channel, pending;

static void progress(void)
{
	struct fi_cq_data_entry entry;
	struct fi_cq_err_entry failure = { 0 };
	ssize_t count = fi_cq_read(cq, &entry, 1);

	if (count == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) == 1)
		errx(1, "an operation failed: %s", fi_strerror(failure.err));
	if (count == 1)
		pending--;
	else
		usleep(100);
}

/* Exchanges bytes with the other side, and keeps polling meanwhile. */
static void swap(void *bytes, size_t len)
{
	ssize_t count;

	send(channel, bytes, len, MSG_NOSIGNAL);
	while ((count = recv(channel, bytes, len, MSG_DONTWAIT)) < 0)
		progress();
	if (count != (ssize_t)len)
		errx(1, "the other side has ended");
}

static void barrier(void)
{
	swap(&(char){ 0 }, 1);
}

static void open_endpoint(struct fi_info *offer, struct fid *third)
{
	CHECK(fi_endpoint(domain, offer, &ep, NULL));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_ep_bind(ep, third, 0));
	CHECK(fi_enable(ep));
}

static void meet(void)
{
	struct fid_av *av;
	char name[FI_NAME_MAX];

	CHECK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	open_endpoint(info, &av->fid);
	CHECK(fi_getname(&ep->fid, name, &(size_t){ sizeof name }));
	swap(name, sizeof name);
	CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL));
}

static void connect_endpoints(void)
{
	struct fid_eq *eq;
	struct fid_pep *listener;
	struct fi_eq_cm_entry entry;
	char name[FI_NAME_MAX];
	uint32_t event;

	CHECK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	if (side == TARGET) {
		CHECK(fi_passive_ep(fabric, info, &listener, NULL));
		CHECK(fi_pep_bind(listener, &eq->fid, 0));
		CHECK(fi_listen(listener));
		CHECK(fi_getname(&listener->fid, name, &(size_t){ sizeof name }));
		swap(name, sizeof name);
		CHECK(fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0));
		open_endpoint(entry.info, &eq->fid);
		CHECK(fi_accept(ep, NULL, 0));
	} else {
		swap(name, sizeof name);
		open_endpoint(info, &eq->fid);
		CHECK(fi_connect(ep, name, NULL, 0));
	}
	CHECK(fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0));
}

static void open_all(char *provider)
{
	const uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
	struct fi_info *hints = fi_allocinfo();
	bool connects = !strcmp(provider, "verbs");

	hints->caps = FI_MSG | FI_RMA;
	hints->mode = FI_RX_CQ_DATA;
	hints->ep_attr->type = connects ? FI_EP_MSG : FI_EP_RDM;
	hints->domain_attr->cq_data_size = 4;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->fabric_attr->prov_name = provider;
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_DATA }, &cq, NULL));
	CHECK(fi_mr_reg(domain, pools[side].registered, POOL, access, 0, 1, 0, &mr, NULL));
	connects ? connect_endpoints() : meet();
	if (!device)
		errx(1, "registrations are not being counted");
	count_posts();
	peer_key = fi_mr_key(mr);
	swap(&peer_key, sizeof peer_key);
}

/* Measuring */

struct transfer {
	enum operation operation;
	size_t len;
	/* Whether it uses the region and its descriptor, and at which offset. */
	bool is_registered;
	size_t offset;
};

/* One operation, from an idle link to an idle link. Only what it does itself is left in the costs. */
static void run(struct transfer it)
{
	bool is_remote = side == TARGET && it.operation != SEND, is_source = (side == TARGET) == (it.operation == READ);
	char *local = it.is_registered || is_remote ? pools[side].registered + it.offset : pools[side].bare;
	void *descriptor = it.is_registered ? fi_mr_desc(mr) : NULL;
	uintptr_t base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)pools[TARGET].registered : 0;

	memset(local, is_source ? MARK : 0, it.len);
	costs[side].requests = costs[side].copied = costs[side].is_reached = 0;
	if (side == TARGET && it.operation == SEND)
		POST(fi_recv(ep, local, it.len, descriptor, FI_ADDR_UNSPEC, NULL));
	else if (side == TARGET && it.operation == WRITE_DATA && (info->mode | info->rx_attr->mode) & FI_RX_CQ_DATA)
		POST(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
	else if (side == TARGET && it.operation == WRITE_DATA)
		pending++;
	barrier();
	if (side == INITIATOR && it.operation == SEND)
		POST(fi_send(ep, local, it.len, descriptor, peer, NULL));
	else if (side == INITIATOR && it.operation == WRITE)
		POST(fi_write(ep, local, it.len, descriptor, peer, base + it.offset, peer_key, NULL));
	else if (side == INITIATOR && it.operation == WRITE_DATA)
		POST(fi_writedata(ep, local, it.len, descriptor, 1, peer, base + it.offset, peer_key, NULL));
	else if (side == INITIATOR)
		POST(fi_read(ep, local, it.len, descriptor, peer, base + it.offset, peer_key, NULL));
	while (pending)
		progress();
	barrier();
	if ((unsigned char)local[0] != MARK || memcmp(local, local + 1, it.len - 1))
		errx(1, "a %s of %zu bytes did not arrive", names[it.operation], it.len);
}

static size_t least(size_t a, size_t b)
{
	return a < b ? a : b;
}

/* Prints the least of several rounds, which leaves out credits and whatever a timer sends. */
static void measure(struct transfer it)
{
	size_t requests[SIDES] = { SIZE_MAX, SIZE_MAX }, copies = SIZE_MAX;

	run(it);
	costs[side].registrations = 0;
	for (int round = 1; round <= ROUNDS; round++) {
		size_t both = 0;

		it.offset = it.is_registered * round * 12344;
		run(it);
		for (enum side each = 0; each < SIDES; each++) {
			size_t counted = (costs[each].copied + it.len / 2) / it.len;

			requests[each] = least(requests[each], costs[each].requests);
			both += counted ?: !costs[each].is_reached;
		}
		copies = least(copies, both);
		barrier();
	}
	if (costs[side].registrations)
		errx(1, "a %s of %zu bytes registers memory again", names[it.operation], it.len);
	printf(" %zu + %zu, %zu |", requests[INITIATOR], requests[TARGET], copies);
}

/* Slices that differ in place and length, most of them too long to be sent eagerly. */
static void slice(void)
{
	costs[side].registrations = 0;
	for (size_t at = 0; at < SLICES; at++)
		run((struct transfer){ at % OPERATIONS, 100 * KIB + at * 4099, true, at * 90001 });
	if (costs[side].registrations)
		errx(1, "%d slices of a registered pool took %zu registrations", SLICES, costs[side].registrations);
}

int main(int argc, char **argv)
{
	int ends[2], status;

	if (argc != 2)
		errx(2, "usage: work PROVIDER");
	costs = mmap(NULL, SIDES * sizeof *costs, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (costs == MAP_FAILED || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) || (status = fork()) < 0)
		err(1, "cannot start the target");
	side = status ? INITIATOR : TARGET;
	channel = ends[side];
	close(ends[!side]);
	if (side == TARGET && (prctl(PR_SET_PDEATHSIG, SIGKILL) || !freopen("/dev/null", "w", stdout)))
		err(1, "cannot start the target");
	alarm(PATIENCE);
	open_all(argv[1]);

	for (int is_registered = 1; is_registered >= !!(info->domain_attr->mr_mode & FI_MR_LOCAL); is_registered--) {
		for (enum operation operation = 0; operation < OPERATIONS; operation++) {
			printf("| %s | %s | %s |", argv[1], is_registered ? "yes" : "no", names[operation]);
			for (size_t at = 0; at < sizeof sizes / sizeof *sizes; at++)
				measure((struct transfer){ operation, sizes[at], is_registered, 0 });
			puts("");
		}
	}
	slice();
	barrier();
	CHECK(fi_close(&ep->fid));
	return side == INITIATOR && (wait(&status) < 0 || status);
}

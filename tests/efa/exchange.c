/*
 * exchange FABRIC RANKS: an all-to-all on the efa provider of whichever libfabric it loads.
 *
 * Each rank sends to, writes to, writes with data to and reads from each other, and checks every
 * byte. Ranks take the adapters in turn.
 */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "rank %d, line %d: not %s\n", rank, __LINE__, #condition), _exit(1)))
#define POST(call) \
	do { \
		ssize_t refusal; \
		while ((refusal = (call)) == -FI_EAGAIN) \
			progress(); \
		CHECK(!refusal); \
		pending++; \
	} while (0)

enum { MOST_RANKS = 64, MESSAGE = 4000, BLOCK = 300000 };

static struct memory {
	char own[BLOCK];
	struct {
		char message[BLOCK], written[BLOCK], announced[MESSAGE], read[BLOCK];
	} from[];
} *memory;

static struct {
	atomic_int arrivals;
	struct card {
		char name[64];
		uint64_t key, address;
	} cards[MOST_RANKS];
} *shared;

static int rank, ranks, pending, announcements;
static struct fid_cq *cq;

static void fill(char *bytes, int owner)
{
	for (int i = 0; i < BLOCK; i++)
		bytes[i] = i % 251 + owner;
}

static int is_from(const char *bytes, size_t len, int owner)
{
	static char expected[BLOCK];

	fill(expected, owner);
	return !memcmp(bytes, expected, len);
}

static void progress(void)
{
	struct fi_cq_data_entry entry;
	struct fi_cq_err_entry failure = { 0 };
	ssize_t found = fi_cq_read(cq, &entry, 1);

	if (found == -FI_EAGAIN) {
		usleep(20 * ranks);
		return;
	}
	if (found == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) == 1)
		fprintf(stderr, "%s\n", fi_cq_strerror(cq, failure.prov_errno, failure.err_data, NULL, 0));
	CHECK(found == 1);
	if (entry.flags & FI_REMOTE_WRITE) {
		CHECK(entry.data < (uint64_t)ranks && is_from(memory->from[entry.data].announced, MESSAGE, entry.data));
		announcements++;
	} else {
		pending--;
	}
}

static void barrier(void)
{
	for (int all = (shared->arrivals++ / ranks + 1) * ranks; shared->arrivals < all;)
		progress();
}

static struct fi_info *choose(const char *fabric)
{
	struct fi_info *hints = fi_allocinfo(), *offers;
	char domain[32];

	snprintf(domain, sizeof domain, "rdmap%ds0-rdm", 79 + rank % atoi(getenv("EFA_DEVICES")));
	hints->caps = FI_MSG | FI_RMA;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->name = domain;
	hints->domain_attr->cq_data_size = 4;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = "efa";
	hints->fabric_attr->name = (char *)fabric;
	CHECK(!fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &offers));
	return offers;
}

static void take_part(const char *fabric_name)
{
	static struct fi_context2 contexts[5 * MOST_RANKS], *context = contexts;
	size_t len = sizeof *memory + ranks * sizeof *memory->from;
	struct fi_info *info = choose(fabric_name);
	size_t message_len = strcmp(fabric_name, "efa-direct") ? BLOCK : MESSAGE;
	struct card *mine = &shared->cards[rank];
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_ep *ep;
	struct fid_mr *mr;

	CHECK(memory = calloc(1, len));
	CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
	CHECK(!fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_DATA }, &cq, NULL));
	CHECK(!fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	CHECK(!fi_endpoint(domain, info, &ep, NULL));
	CHECK(!fi_ep_bind(ep, &av->fid, 0) && !fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(ep));
	CHECK(!fi_mr_reg(domain, memory, len, FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
			 0, 1, 0, &mr, NULL));
	fill(memory->own, rank);
	*mine = (struct card){ .key = fi_mr_key(mr), .address = (uintptr_t)memory };
	CHECK(!fi_getname(&ep->fid, mine->name, &(size_t){ sizeof mine->name }));
	barrier();

	void *descriptor = fi_mr_desc(mr);

	for (int peer = 0; peer < ranks; peer++) {
		CHECK(fi_av_insert(av, shared->cards[peer].name, 1, &(fi_addr_t){ 0 }, 0, NULL) == 1);
		if (peer != rank)
			POST(fi_recv(ep, memory->from[peer].message, message_len, descriptor, FI_ADDR_UNSPEC, context++));
	}
	barrier();
	for (int peer = (rank + 1) % ranks; peer != rank; peer = (peer + 1) % ranks) {
		struct memory *theirs = (void *)shared->cards[peer].address;
		typeof(&theirs->from[0]) place = &theirs->from[rank];
		uint64_t key = shared->cards[peer].key;

		POST(fi_send(ep, memory->own, message_len, descriptor, peer, context++));
		POST(fi_write(ep, memory->own, BLOCK, descriptor, peer, (uintptr_t)place->written, key, context++));
		POST(fi_writedata(ep, memory->own, MESSAGE, descriptor, rank, peer, (uintptr_t)place->announced, key,
				  context++));
		POST(fi_read(ep, memory->from[peer].read, BLOCK, descriptor, peer, (uintptr_t)theirs->own, key, context++));
	}
	while (pending || announcements < ranks - 1)
		progress();
	barrier();

	/* Messages take the receives in any order, and their first byte is their sender. */
	uint64_t senders = 1ULL << rank;

	for (int peer = (rank + 1) % ranks; peer != rank; peer = (peer + 1) % ranks) {
		const char *message = memory->from[peer].message;

		/* A write that is emulated may complete before it lands. */
		while (!is_from(memory->from[peer].written, BLOCK, peer))
			progress();
		CHECK(is_from(memory->from[peer].read, BLOCK, peer) && is_from(message, message_len, *message));
		senders |= 1ULL << *message;
	}
	CHECK(__builtin_popcountll(senders) == ranks);
	barrier();
	CHECK(!fi_close(&ep->fid) && !fi_close(&mr->fid) && !fi_close(&av->fid) && !fi_close(&cq->fid));
	CHECK(!fi_close(&domain->fid) && !fi_close(&fabric->fid));
}

int main(int argc, char **argv)
{
	pid_t children[MOST_RANKS];
	int status = 0;

	CHECK(argc == 3 && (ranks = atoi(argv[2])) >= 2 && ranks <= MOST_RANKS);
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (rank = 0; rank < ranks; rank++) {
		CHECK((children[rank] = fork()) >= 0);
		if (!children[rank]) {
			alarm(120);
			take_part(argv[1]);
			return 0;
		}
	}
	while (!status && wait(&status) > 0)
		;
	for (int i = 0; status && i < ranks; i++)
		if (!waitpid(children[i], NULL, WNOHANG))
			kill(children[i], SIGKILL);
	printf("%s: an all-to-all of %d ranks on %s\n", status ? "FAILED" : "ok", ranks, argv[1]);
	return status != 0;
}

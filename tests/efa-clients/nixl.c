/* The calls of NIXL 1.4's libfabric backend, with a rail for each device. Rank 0 initiates. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rail.h"

enum { CQ_SIZE = 12288, NOTICE_LEN = 8 * KIB, RECEIVES = 1024, NOTICE = 2, TRANSFER = 4 };
enum { BATCH = 16, BLOCK = 16 * KIB, STRIPE = MIB, SHARE = BATCH * BLOCK + STRIPE };
enum { INITIATORS = 1, TARGETS = 2, UNTOUCHED = 3 };

struct lane {
	struct rail *rail;
	struct endpoint endpoint;
	struct buffer notices;
	struct region notice_region, cache, sink;
	struct window theirs;
};

/* Each offer of efa becomes a rail, so a second offer for one device would be opened twice. */
static void discover(char *names[RAILS])
{
	struct fi_info *hints = new_hints(FI_MSG | FI_RMA, FI_CONTEXT, FI_THREAD_UNSPEC);
	size_t count = 0;

	hints->domain_attr->mr_mode = ~3;
	struct fi_info *offers = get_offers(FI_VERSION(1, 18), hints);
	for (struct fi_info *each = offers; each; each = each->next) {
		if (strcmp(each->fabric_attr->prov_name, "efa"))
			continue;
		HOLDS(count < RAILS);
		names[count++] = strdup(each->domain_attr->name);
	}
	EQUAL(count, RAILS);
	fi_freeinfo(offers);
}

/* A GPU's rails are found by PCI address, in the answer to a query that names only the provider. */
static void check_addresses(char *names[RAILS])
{
	struct fi_info *hints = fi_allocinfo();

	hints->fabric_attr->prov_name = strdup("efa");
	struct fi_info *offers = get_offers(FI_VERSION(1, 18), hints);
	for (struct fi_info *each = offers; each; each = each->next) {
		size_t i = 0;

		while (strcmp(names[i], each->domain_attr->name))
			if (++i == RAILS)
				fail("%s is offered, and is no rail", each->domain_attr->name);
		EQUAL(each->nic->bus_attr->bus_type, FI_BUS_PCI);
		HOLDS(each->nic->link_attr->speed > 0);
	}
	fi_freeinfo(offers);
}

/* Asks by the domain's name alone, and takes the first answer. */
static void open_lane(struct lane *lane, char *name)
{
	struct fi_info *hints = new_hints(FI_MSG | FI_RMA | FI_HMEM, FI_CONTEXT, FI_THREAD_COMPLETION);
	size_t for_ever = 7;

	hints->domain_attr->name = name;
	hints->domain_attr->mr_key_size = 2;
	struct fi_info *offers = get_offers(FI_VERSION(1, 18), hints);
	HOLDS(next_offer(offers, "efa") == offers);
	lane->rail = open_rail(offers, FI_CQ_FORMAT_DATA, CQ_SIZE);
	fi_freeinfo(offers);
	lane->endpoint = open_endpoint(lane->rail, lane->rail->info);
	OK(set_flag(&lane->endpoint, FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV, false));
	OK(fi_setopt(&lane->endpoint.ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_RNR_RETRY, &for_ever, sizeof for_ever));
	join(&lane->endpoint);

	/* The last slot is for sending. FI_EAGAIN here would be fatal. */
	lane->notices = allocate(HOST, (RECEIVES + 1) * NOTICE_LEN, UNTOUCHED);
	lane->notice_region = register_buffer(lane->rail, lane->notices, FI_SEND | FI_RECV);
	for (size_t i = 0; i < RECEIVES; i++) {
		struct iovec slot = { lane->notices.base + i * NOTICE_LEN, NOTICE_LEN };
		struct fi_msg receive = { &slot, &lane->notice_region.desc, 1, FI_ADDR_UNSPEC, new_context(), 0 };

		OK(fi_recvmsg(lane->endpoint.ep, &receive, 0));
	}
}

static void close_lane(struct lane *lane)
{
	close_region(lane->cache);
	close_region(lane->sink);
	close_endpoint(&lane->endpoint);
	close_region(lane->notice_region);
	close_rail(lane->rail);
	release(lane->notices);
}

static void write_part(struct lane *lane, struct buffer cache, size_t at, size_t len, uint64_t flags)
{
	struct iovec from = { cache.base + at, len };
	struct fi_rma_iov to = { lane->theirs.address + at, len, lane->theirs.key };
	struct fi_msg_rma write = { &from, &lane->cache.desc, 1, lane->endpoint.peer, &to, 1, new_context(), TRANSFER };

	POST(fi_writemsg(lane->endpoint.ep, &write, flags | FI_REMOTE_CQ_DATA));
}

/* Reads the target's cache, and then overwrites it: a batch of blocks and a stripe on each rail. */
static void initiate(struct lane lanes[RAILS], struct buffer cache, struct buffer sink)
{
	for (size_t i = 0; i < RAILS; i++)
		POST(fi_read(lanes[i].endpoint.ep, sink.base + i * SHARE, SHARE, lanes[i].sink.desc, lanes[i].endpoint.peer,
			     lanes[i].theirs.address + i * SHARE, lanes[i].theirs.key, new_context()));
	for (size_t i = 0; i < RAILS; i++)
		await(lanes[i].rail, FI_READ);
	check_pattern(sink, 0, sink.len, TARGETS, 0);

	for (size_t i = 0; i < RAILS; i++) {
		for (size_t block = 0; block < BATCH; block++)
			write_part(&lanes[i], cache, i * SHARE + block * BLOCK, BLOCK, block + 1 < BATCH ? FI_MORE : 0);
		write_part(&lanes[i], cache, i * SHARE + BATCH * BLOCK, STRIPE, 0);
	}
	POST(fi_senddata(lanes->endpoint.ep, lanes->notices.base + RECEIVES * NOTICE_LEN, NOTICE_LEN,
			 lanes->notice_region.desc, NOTICE, lanes->endpoint.peer, new_context()));
	await(lanes->rail, FI_SEND);
	for (size_t i = 0; i < RAILS; i++)
		await_many(lanes[i].rail, FI_WRITE, BATCH + 1);
}

/* The notice says how many writes to count, and then the data must be in place. */
static void be_written_to(struct lane lanes[RAILS], struct buffer cache)
{
	struct fi_cq_tagged_entry notice = await(lanes->rail, FI_RECV);

	HOLDS(notice.data == NOTICE && notice.len == NOTICE_LEN);
	check_pattern(lanes->notices, 0, NOTICE_LEN, UNTOUCHED, RECEIVES * NOTICE_LEN);
	for (size_t i = 0; i < RAILS * (BATCH + 1); i++)
		EQUAL(await(lanes[i % RAILS].rail, FI_REMOTE_WRITE).data, TRANSFER);
	check_pattern(cache, 0, cache.len, INITIATORS, 0);
}

/* The bytes that the rail's adapter has read and written for its users. */
static size_t bytes_moved(struct lane *lane)
{
	static const char *const counters[] = { "rdma_read_bytes", "rdma_write_bytes" };
	size_t total = 0;

	for (size_t i = 0; i < COUNT(counters); i++) {
		char path[128];
		size_t value;

		snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/1/hw_counters/%s",
			 lane->rail->info->nic->device_attr->name, counters[i]);
		FILE *file = fopen(path, "r");
		HOLDS(file && fscanf(file, "%zu", &value) == 1);
		fclose(file);
		total += value;
	}
	return total;
}

/* NIXL does not forbid shared memory, so the setting must, for the ranks to act as two hosts. */
static void transfer(enum place place, bool is_within_a_host)
{
	struct buffer cache = allocate(place, RAILS * SHARE, rank == 0 ? INITIATORS : TARGETS);
	struct buffer sink = allocate(place, RAILS * SHARE, UNTOUCHED);
	struct lane lanes[RAILS];
	char *names[RAILS];
	size_t moved_before[RAILS];

	OK(setenv("FI_EFA_ENABLE_SHM_TRANSFER", is_within_a_host ? "1" : "0", 1));
	discover(names);
	check_addresses(names);
	for (size_t i = 0; i < RAILS; i++) {
		open_lane(&lanes[i], names[i]);
		/* It asks for no local rights, and uses the regions locally all the same. */
		lanes[i].cache = register_buffer(lanes[i].rail, cache, FI_REMOTE_READ | FI_REMOTE_WRITE);
		lanes[i].sink = register_buffer(lanes[i].rail, sink, FI_REMOTE_READ | FI_REMOTE_WRITE);
		moved_before[i] = bytes_moved(&lanes[i]);
		lanes[i].theirs = swap_windows(cache, lanes[i].cache);
	}
	if (rank == 0)
		initiate(lanes, cache, sink);
	else
		be_written_to(lanes, cache);
	meet();
	for (size_t i = 0; i < RAILS; i++) {
		EQUAL(bytes_moved(&lanes[i]) - moved_before[i], is_within_a_host ? 0 : 2 * SHARE);
		close_lane(&lanes[i]);
	}
	release(cache);
	release(sink);
}

CASE(nixl_reads_and_writes_gpu_memory)
{
	transfer(GPU, false);
}

CASE(nixl_reads_and_writes_host_memory)
{
	transfer(HOST, false);
}

CASE(nixl_takes_shared_memory_within_a_host)
{
	transfer(GPU, true);
}

/* What the clients rely on: the data path calls no CUDA, and a write needs nothing of its target. */

#include <string.h>

#include "rail.h"

/* Each operation has a slot of the GPU's memory to itself, on both ranks. */
enum { SLOTS = 16, SLOT = 256 * KIB, FIRSTS = 1, SECONDS = 2 };

/* Within a work request, within a packet, across packets, and a long message. */
static const size_t sizes[] = { 1, 4 * KIB + 1, 20 * KIB, SLOT };

struct link {
	struct rail *rail;
	struct endpoint endpoint;
	struct buffer gpu, host;
	struct region gpu_region, host_region;
	struct window theirs;
};

/* From here on, CUDA is forbidden. */
static struct link open_link(const char *fabric, uint64_t caps)
{
	struct fi_info *hints = new_hints(caps | FI_MSG | FI_RMA | FI_HMEM, FI_CONTEXT | FI_CONTEXT2, FI_THREAD_SAFE);
	struct link link = {
		.gpu = allocate(GPU, SLOTS * SLOT, rank == 0 ? FIRSTS : SECONDS), .host = allocate(HOST, KIB, 0),
	};

	hints->fabric_attr->name = strdup(fabric);
	hints->domain_attr->cq_data_size = 4;
	struct fi_info *offers = get_offers(FI_VERSION(2, 0), hints);
	link.rail = open_rail(next_offer(offers, fabric), FI_CQ_FORMAT_DATA, 0);
	fi_freeinfo(offers);
	link.endpoint = open_endpoint(link.rail, link.rail->info);
	OK(set_flag(&link.endpoint, FI_OPT_CUDA_API_PERMITTED, false));
	join(&link.endpoint);
	link.gpu_region = register_buffer(link.rail, link.gpu, EVERY_ACCESS);
	link.host_region = register_buffer(link.rail, link.host, EVERY_ACCESS);
	link.theirs = swap_windows(link.gpu, link.gpu_region);
	forbid_cuda();
	return link;
}

static void finish(void)
{
	meet();
	permit_cuda();
}

static void close_link(struct link *link)
{
	close_endpoint(&link->endpoint);
	close_region(link->gpu_region);
	close_region(link->host_region);
	close_rail(link->rail);
}

static char *slot(struct link *link, size_t index)
{
	return link->gpu.base + index * SLOT;
}

/* The slot begins with `len` bytes of the other rank's, and is otherwise as it was. */
static void check_arrival(struct link *link, size_t index, size_t len)
{
	size_t at = index * SLOT;

	check_pattern(link->gpu, at, len, rank == 0 ? SECONDS : FIRSTS, at);
	check_pattern(link->gpu, at + len, SLOT - len, rank == 0 ? FIRSTS : SECONDS, at + len);
}

/* A message between hosts, which also shows that what was sent before it has been taken in. */
static void greet(struct link *link)
{
	struct endpoint *endpoint = &link->endpoint;

	if (rank == 0)
		POST(fi_send(endpoint->ep, link->host.base, 1, link->host_region.desc, endpoint->peer, new_context()));
	else
		POST(fi_recv(endpoint->ep, link->host.base, 1, link->host_region.desc, FI_ADDR_UNSPEC, new_context()));
}

static void send_on_efa(bool is_expected)
{
	struct link link = open_link("efa", FI_TAGGED);
	struct endpoint *endpoint = &link.endpoint;

	if (rank == 0) {
		if (is_expected)
			meet();
		for (size_t i = 0; i < COUNT(sizes); i++)
			POST(fi_tsend(endpoint->ep, slot(&link, i), sizes[i], link.gpu_region.desc, endpoint->peer, i, new_context()));
		greet(&link);
		await_many(link.rail, FI_SEND, COUNT(sizes) + 1);
	} else {
		greet(&link);
		if (!is_expected)
			await(link.rail, FI_RECV);
		for (size_t i = 0; i < COUNT(sizes); i++)
			POST(fi_trecv(endpoint->ep, slot(&link, i), SLOT, link.gpu_region.desc, FI_ADDR_UNSPEC, i, 0, new_context()));
		if (is_expected)
			meet();
		await_many(link.rail, FI_RECV, COUNT(sizes) + is_expected);
	}
	finish();
	for (size_t i = 0; rank == 1 && i < COUNT(sizes); i++)
		check_arrival(&link, i, sizes[i]);
	close_link(&link);
}

CASE(efa_takes_expected_messages_without_cuda)
{
	send_on_efa(true);
}

CASE(efa_takes_unexpected_messages_without_cuda)
{
	send_on_efa(false);
}

/* There is no order, so one message goes at a time. Every other one is sent before its receive. */
CASE(efa_direct_takes_messages_without_cuda)
{
	struct link link = open_link("efa-direct", 0);
	struct endpoint *endpoint = &link.endpoint;
	size_t lens[] = { 1, 1, 8 * KIB, 8 * KIB };

	for (size_t i = 0; i < COUNT(lens); i++) {
		bool goes_first = (size_t) rank == i % 2;

		if (!goes_first)
			meet();
		if (rank == 0)
			POST(fi_send(endpoint->ep, slot(&link, i), lens[i], link.gpu_region.desc, endpoint->peer, new_context()));
		else
			POST(fi_recv(endpoint->ep, slot(&link, i), 8 * KIB, link.gpu_region.desc, FI_ADDR_UNSPEC, new_context()));
		if (goes_first)
			meet();
		await(link.rail, rank == 0 ? FI_SEND : FI_RECV);
	}
	finish();
	for (size_t i = 0; rank == 1 && i < COUNT(lens); i++)
		check_arrival(&link, i, lens[i]);
	close_link(&link);
}

static void write_with_data(struct link *link, size_t index, size_t len)
{
	POST(fi_writedata(link->endpoint.ep, slot(link, index), len, link->gpu_region.desc, index, link->endpoint.peer,
			  link->theirs.address + index * SLOT, link->theirs.key, new_context()));
}

static void read_and_write(const char *fabric)
{
	enum { WITH_DATA = 0, PLAIN = COUNT(sizes), READ = 2 * COUNT(sizes) };
	struct link link = open_link(fabric, 0);
	struct endpoint *endpoint = &link.endpoint;

	for (size_t i = 0; rank == 0 && i < COUNT(sizes); i++) {
		write_with_data(&link, WITH_DATA + i, sizes[i]);
		POST(fi_write(endpoint->ep, slot(&link, PLAIN + i), sizes[i], link.gpu_region.desc, endpoint->peer,
			      link.theirs.address + (PLAIN + i) * SLOT, link.theirs.key, new_context()));
		POST(fi_read(endpoint->ep, slot(&link, READ + i), sizes[i], link.gpu_region.desc, endpoint->peer,
			     link.theirs.address + (READ + i) * SLOT, link.theirs.key, new_context()));
	}
	if (rank == 0) {
		await_many(link.rail, FI_WRITE, 2 * COUNT(sizes));
		await_many(link.rail, FI_READ, COUNT(sizes));
	}
	for (size_t i = 0; rank == 1 && i < COUNT(sizes); i++) {
		struct fi_cq_tagged_entry entry = await(link.rail, FI_REMOTE_WRITE);

		HOLDS(entry.data < COUNT(sizes) && entry.len == sizes[entry.data]);
	}
	finish();
	for (size_t i = 0; i < COUNT(sizes); i++) {
		check_arrival(&link, WITH_DATA + i, rank == 1 ? sizes[i] : 0);
		check_arrival(&link, PLAIN + i, rank == 1 ? sizes[i] : 0);
		check_arrival(&link, READ + i, rank == 0 ? sizes[i] : 0);
	}
	close_link(&link);
}

CASE(efa_reads_and_writes_without_cuda)
{
	read_and_write("efa");
}

CASE(efa_direct_reads_and_writes_without_cuda)
{
	read_and_write("efa-direct");
}

/* Operands, target and results are all in the GPU. efa-direct has no atomics. */
CASE(efa_does_atomics_without_cuda)
{
	struct cells { uint64_t target, addend, expected, replacement, fetched, swapped; };
	struct cells cells = { .target = 100, .addend = 5, .expected = 110, .replacement = 7 };
	struct link link = open_link("efa", FI_ATOMIC);
	struct endpoint *endpoint = &link.endpoint;
	struct cells *at = (void *) link.gpu.base;
	void *desc = link.gpu_region.desc;

	permit_cuda();
	store(link.gpu, 0, &cells, sizeof cells);
	forbid_cuda();
	meet();
	if (rank == 0) {
		struct fi_ioc addend = { &at->addend, 1 };
		struct fi_rma_ioc target = { link.theirs.address, 1, link.theirs.key };
		struct fi_msg_atomic sum = { &addend, &desc, 1, endpoint->peer, &target, 1, FI_UINT64, FI_SUM, new_context(), 0 };

		POST(fi_atomicmsg(endpoint->ep, &sum, FI_DELIVERY_COMPLETE));
		await(link.rail, FI_WRITE);
		POST(fi_fetch_atomic(endpoint->ep, &at->addend, 1, desc, &at->fetched, desc, endpoint->peer,
				     target.addr, target.key, FI_UINT64, FI_SUM, new_context()));
		await(link.rail, FI_READ);
		POST(fi_compare_atomic(endpoint->ep, &at->replacement, 1, desc, &at->expected, desc, &at->swapped, desc,
				       endpoint->peer, target.addr, target.key, FI_UINT64, FI_CSWAP, new_context()));
		await(link.rail, FI_READ);
	}
	finish();
	load(link.gpu, 0, &cells, sizeof cells);
	HOLDS(rank == 0 ? cells.fetched == 105 && cells.swapped == 110 : cells.target == 7);
	close_link(&link);
}

/* Reading the bytes back shows that they were in place while the target was still stopped. */
static void write_to_a_stopped_target(const char *fabric)
{
	struct link link = open_link(fabric, 0);

	greet(&link);
	await(link.rail, rank == 0 ? FI_SEND : FI_RECV);
	meet();
	if (rank == 0) {
		stop_other();
		for (size_t i = 0; i < COUNT(sizes); i++)
			write_with_data(&link, i, sizes[i]);
		await_many(link.rail, FI_WRITE, COUNT(sizes));
		POST(fi_read(link.endpoint.ep, slot(&link, COUNT(sizes)), COUNT(sizes) * SLOT, link.gpu_region.desc,
			     link.endpoint.peer, link.theirs.address, link.theirs.key, new_context()));
		await(link.rail, FI_READ);
		continue_other();
	} else {
		await_many(link.rail, FI_REMOTE_WRITE, COUNT(sizes));
	}
	finish();
	for (size_t i = 0; i < COUNT(sizes); i++)
		if (rank == 0)
			check_pattern(link.gpu, (COUNT(sizes) + i) * SLOT, sizes[i], FIRSTS, i * SLOT);
		else
			check_arrival(&link, i, sizes[i]);
	close_link(&link);
}

CASE(efa_writes_with_data_to_a_stopped_target)
{
	write_to_a_stopped_target("efa");
}

CASE(efa_direct_writes_with_data_to_a_stopped_target)
{
	write_to_a_stopped_target("efa-direct");
}

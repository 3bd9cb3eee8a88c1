/* The calls of aws-ofi-nccl 1.21, in its protocols RDMA and SENDRECV. Rank 0 sends. */

#include <rdma/fi_ext_efa.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rail.h"

enum { CQ_SIZE = 12288, EAGER_LIMIT = 8 * KIB, HEADER = 8, EAGER_SLOT = EAGER_LIMIT + HEADER };
enum { EAGER_SLOTS = 128, CHUNK = 512 * KIB, FLUSH_LEN = 64, SENT = 1, UNTOUCHED = 2 };

static struct fi_info *plugin_hints(uint64_t caps, enum fi_threading threading)
{
	struct fi_info *hints = new_hints(caps | FI_MSG | FI_HMEM, FI_CONTEXT | FI_CONTEXT2, threading);

	hints->domain_attr->mr_mode |= FI_MR_ENDPOINT;
	hints->domain_attr->mr_key_size = 2;
	return hints;
}

/* The plugin keeps the offers that resemble the first, and dereferences their NICs unchecked. */
static void check_devices(struct fi_info *offers, const char *fabric)
{
	int count = 0;

	HOLDS(next_offer(offers, fabric) == offers);
	for (struct fi_info *each = offers; each; each = next_offer(each->next, fabric), count++) {
		EQUAL(each->caps, offers->caps);
		EQUAL(each->mode, offers->mode);
		EQUAL(each->nic->bus_attr->bus_type, FI_BUS_PCI);
		HOLDS(each->nic->link_attr->speed > 0 && each->nic->device_attr->name);
		OK(strncmp(each->nic->device_attr->device_id, "0xefa", 5));
	}
	EQUAL(count, RAILS);
}

/* If the order is refused, the plugin only keeps NCCL to its simple protocol. */
static void ask_for_order(struct endpoint *endpoint, int option)
{
	int status = set_flag(endpoint, option, true);

	HOLDS(status == 0 || status == -FI_EOPNOTSUPP);
}

/* The plugin widens each range to whole pages, past the end of its allocation if need be. */
static struct region register_pages(struct rail *rail, struct buffer buffer, uint64_t access)
{
	size_t page = (size_t) getpagesize();

	buffer.len = (buffer.len + page - 1) / page * page;
	return register_buffer(rail, buffer, access);
}

static struct endpoint open_rdma_endpoint(struct rail *rail, uint32_t traffic_class)
{
	struct fi_info *info = fi_dupinfo(rail->info);
	bool is_emulated = true;
	size_t len = sizeof is_emulated, limit = EAGER_LIMIT, inject_size;

	info->tx_attr->tclass = traffic_class;
	struct endpoint made = open_endpoint(rail, info);
	fi_freeinfo(info);
	keep_to_the_device(&made);
	OK(fi_getopt(&made.ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_EMULATED_WRITE, &is_emulated, &len));
	HOLDS(len == sizeof is_emulated && !is_emulated);
	ask_for_order(&made, FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES);
	OK(fi_setopt(&made.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MAX_MSG_SIZE, &limit, sizeof limit));
	join(&made);
	len = sizeof inject_size;
	OK(fi_getopt(&made.ep->fid, FI_OPT_ENDPOINT, FI_OPT_INJECT_RMA_SIZE, &inject_size, &len));
	return made;
}

/* One rail of a connection in the RDMA protocol. All rails register the same two buffers. */
struct lane {
	struct rail *rail;
	struct endpoint data, control;
	struct region gpu, host;
	struct window their_host;
};

struct connection {
	struct lane lanes[RAILS];
	struct buffer gpu, host;
};

static struct connection open_connection(size_t gpu_len, bool by_dmabuf)
{
	struct fi_info *hints = plugin_hints(FI_RMA, FI_THREAD_COMPLETION);
	struct connection made = {
		.gpu = allocate(GPU, gpu_len, rank == 0 ? SENT : UNTOUCHED),
		.host = allocate(HOST, EAGER_SLOTS * EAGER_SLOT, UNTOUCHED),
	};

	hints->domain_attr->cq_data_size = 4;
	struct fi_info *offers = get_offers(by_dmabuf ? FI_VERSION(1, 20) : FI_VERSION(1, 18), hints);
	struct fi_info *offer = offers;
	check_devices(offers, "efa-direct");
	for (struct lane *lane = made.lanes; lane < made.lanes + RAILS; lane++) {
		lane->rail = open_rail(offer, FI_CQ_FORMAT_DATA, CQ_SIZE);
		lane->control = open_rdma_endpoint(lane->rail, FI_TC_LOW_LATENCY);
		lane->data = open_rdma_endpoint(lane->rail, FI_TC_UNSPEC);
		lane->gpu = by_dmabuf ? register_dmabuf(lane->rail, made.gpu, 0)
				      : register_pages(lane->rail, made.gpu, EVERY_ACCESS);
		lane->host = register_buffer(lane->rail, made.host, EVERY_ACCESS);
		lane->their_host = swap_windows(made.host, lane->host);
		offer = next_offer(offer->next, "efa-direct");
	}
	fi_freeinfo(offers);
	return made;
}

static void close_connection(struct connection *connection)
{
	meet();
	for (struct lane *lane = connection->lanes; lane < connection->lanes + RAILS; lane++) {
		close_endpoint(&lane->control);
		close_endpoint(&lane->data);
		close_region(lane->gpu);
		close_region(lane->host);
		close_rail(lane->rail);
	}
	release(connection->gpu);
	release(connection->host);
}

/* What a receiver writes into the sender's memory, which the sender polls. */
struct invitation {
	uint64_t address, keys[RAILS], is_valid;
};

static void send_stripes(struct connection *connection, size_t stripe)
{
	volatile struct invitation *mailbox = (void *) connection->host.base;

	while (mailbox->is_valid != 1)
		progress();
	for (size_t i = 0; i < RAILS; i++) {
		struct lane *lane = &connection->lanes[i];
		char *from = connection->gpu.base + i * stripe;

		POST(fi_writedata(lane->data.ep, from, stripe, lane->gpu.desc, 0x80000000 + i, lane->data.peer,
				  mailbox->address + i * stripe, mailbox->keys[i], new_context()));
		/* An empty message is an empty write. */
		POST(fi_writedata(lane->data.ep, from, 0, lane->gpu.desc, 0x80000000 + i, lane->data.peer,
				  mailbox->address, mailbox->keys[i], new_context()));
	}
	for (size_t i = 0; i < RAILS; i++)
		await_many(connection->lanes[i].rail, FI_WRITE, 2);
}

static void receive_stripes(struct connection *connection, size_t stripe)
{
	struct invitation *invitation = (void *) connection->host.base;
	struct lane *first = &connection->lanes[0];

	*invitation = (struct invitation){ .address = (uintptr_t) connection->gpu.base, .is_valid = 1 };
	for (size_t i = 0; i < RAILS; i++)
		invitation->keys[i] = connection->lanes[i].gpu.key;
	POST(fi_write(first->control.ep, invitation, sizeof *invitation, first->host.desc, first->control.peer,
		      first->their_host.address, first->their_host.key, new_context()));
	await(first->rail, FI_WRITE);
	for (size_t i = 0; i < RAILS; i++) {
		struct lane *lane = &connection->lanes[i];
		struct fi_cq_tagged_entry one = await(lane->rail, FI_REMOTE_WRITE);
		struct fi_cq_tagged_entry another = await(lane->rail, FI_REMOTE_WRITE);

		/* The size that NCCL is told is the sum of these lengths. */
		EQUAL(one.len + another.len, stripe);
		HOLDS(one.data == 0x80000000 + i && another.data == one.data);
		/* The flush: a read of its own GPU, through the device. */
		POST(fi_read(lane->data.ep, connection->host.base + KIB + i * FLUSH_LEN, FLUSH_LEN, lane->host.desc,
			     lane->data.self, (uintptr_t) connection->gpu.base + i * stripe, lane->gpu.key, new_context()));
		await(lane->rail, FI_READ);
		check_pattern(connection->host, KIB + i * FLUSH_LEN, FLUSH_LEN, SENT, i * stripe);
	}
}

static void write_stripes(size_t stripe, bool by_dmabuf)
{
	struct connection connection = open_connection(RAILS * stripe, by_dmabuf);

	forbid_cuda();
	(rank == 0 ? send_stripes : receive_stripes)(&connection, stripe);
	meet();
	permit_cuda();
	check_pattern(connection.gpu, 0, RAILS * stripe, SENT, 0);
	close_connection(&connection);
}

CASE(nccl_rdma_stripes_a_chunk_over_the_rails)
{
	write_stripes(CHUNK, true);
}

CASE(nccl_rdma_registers_whole_pages_of_an_odd_allocation)
{
	write_stripes(2500, false);
}

/* It sets the variable once it has probed a device, when libibverbs can no longer prepare for fork. */
CASE(nccl_asks_for_fork_safety_after_its_first_domain)
{
	struct connection probe = open_connection(CHUNK, true);

	close_connection(&probe);
	OK(setenv("FI_EFA_FORK_SAFE", "1", 1));
	write_stripes(CHUNK, true);
}

/* A header from the host and a payload from the GPU, received on the host, and read into the GPU. */
CASE(nccl_rdma_sends_eagerly)
{
	static const size_t sizes[] = { 0, 1, 100, EAGER_LIMIT - HEADER };
	struct connection connection = open_connection(COUNT(sizes) * EAGER_LIMIT, true);
	struct lane *lane = &connection.lanes[1];
	struct fi_efa_feature_ops *features;

	OK(fi_open_ops(&lane->rail->fabric->fid, FI_EFA_FEATURE_OPS, 0, (void **) &features, NULL));
	HOLDS(features->query("mixed_hmem_iov"));
	forbid_cuda();
	void *slot_contexts[EAGER_SLOTS];
	for (size_t i = 0; rank == 1 && i < EAGER_SLOTS; i++) {
		struct iovec slot = { connection.host.base + i * EAGER_SLOT, EAGER_SLOT };
		struct fi_msg receive = { &slot, &lane->host.desc, 1, FI_ADDR_UNSPEC, slot_contexts[i] = new_context(), 0 };

		OK(fi_recvmsg(lane->data.ep, &receive, i + 1 < EAGER_SLOTS ? FI_MORE : 0));
	}
	for (size_t i = 0; rank == 0 && i < COUNT(sizes); i++) {
		struct iovec parts[] = { { connection.host.base, HEADER }, { connection.gpu.base + i * EAGER_LIMIT, sizes[i] } };
		void *descs[] = { lane->host.desc, lane->gpu.desc };
		struct fi_msg message = { parts, descs, COUNT(parts), lane->data.peer, new_context(), i };

		POST(fi_sendmsg(lane->data.ep, &message, FI_REMOTE_CQ_DATA));
	}
	for (size_t i = 0; rank == 1 && i < COUNT(sizes); i++) {
		struct fi_cq_tagged_entry entry = await(lane->rail, FI_RECV);
		size_t slot = 0;

		while (slot_contexts[slot] != entry.op_context)
			HOLDS(++slot < EAGER_SLOTS);
		HOLDS(entry.flags & FI_REMOTE_CQ_DATA && entry.data < COUNT(sizes));
		EQUAL(entry.len, HEADER + sizes[entry.data]);
		check_pattern(connection.host, slot * EAGER_SLOT, HEADER, UNTOUCHED, 0);
		POST(fi_read(lane->data.ep, connection.gpu.base + entry.data * EAGER_LIMIT, sizes[entry.data], lane->gpu.desc,
			     lane->data.self, (uintptr_t) connection.host.base + slot * EAGER_SLOT + HEADER, lane->host.key,
			     new_context()));
	}
	await_many(lane->rail, rank == 0 ? FI_SEND : FI_READ, COUNT(sizes));
	meet();
	permit_cuda();
	for (size_t i = 0; rank == 1 && i < COUNT(sizes); i++) {
		size_t start = i * EAGER_LIMIT, end = start + sizes[i];

		check_pattern(connection.gpu, start, sizes[i], SENT, start);
		check_pattern(connection.gpu, end, EAGER_LIMIT - sizes[i], UNTOUCHED, end);
	}
	close_connection(&connection);
}

/* One tag for all of a connection's messages, so only their order tells them apart. */
CASE(nccl_sendrecv_matches_in_order)
{
	static const size_t sizes[] = { CHUNK, 0, 4, CHUNK - 1, 8 * KIB, 64 * KIB };
	enum { TAG = 7, FLUSH = 4 };
	struct fi_info *hints = plugin_hints(FI_TAGGED | FI_RMA | FI_READ, FI_THREAD_SAFE);

	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	struct fi_info *offers = get_offers(FI_VERSION(1, 20), hints);
	check_devices(offers, "efa");
	struct rail *rail = open_rail(offers, FI_CQ_FORMAT_TAGGED, CQ_SIZE);
	fi_freeinfo(offers);
	struct endpoint endpoint = open_endpoint(rail, rail->info);
	keep_to_the_device(&endpoint);
	ask_for_order(&endpoint, FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES);
	join(&endpoint);
	struct buffer gpu = allocate(GPU, COUNT(sizes) * CHUNK, rank == 0 ? SENT : UNTOUCHED);
	struct buffer host = allocate(HOST, KIB, UNTOUCHED);
	struct region chunks = register_pages(rail, gpu, FI_SEND | FI_RECV | FI_REMOTE_READ);
	struct region flush = register_buffer(rail, host, FI_SEND | FI_RECV | FI_READ);
	void *contexts[COUNT(sizes)];

	forbid_cuda();
	for (size_t i = 0; i < COUNT(sizes); i++) {
		char *chunk = gpu.base + i * CHUNK;

		contexts[i] = new_context();
		if (rank == 0)
			POST(fi_tsend(endpoint.ep, chunk, sizes[i], chunks.desc, endpoint.peer, TAG, contexts[i]));
		else
			POST(fi_trecv(endpoint.ep, chunk, CHUNK, chunks.desc, FI_ADDR_UNSPEC, TAG, 0, contexts[i]));
	}
	for (size_t done = 0; done < COUNT(sizes); done++) {
		struct fi_cq_tagged_entry entry = await(rail, rank == 0 ? FI_SEND : FI_RECV);
		size_t i = 0;

		while (contexts[i] != entry.op_context)
			HOLDS(++i < COUNT(sizes));
		HOLDS(rank == 0 || entry.len == sizes[i]);
	}
	POST(fi_read(endpoint.ep, host.base, FLUSH, flush.desc, endpoint.self, (uintptr_t) gpu.base, chunks.key, new_context()));
	await(rail, FI_READ);
	meet();
	permit_cuda();

	check_pattern(host, 0, FLUSH, SENT, 0);
	for (size_t i = 0; rank == 1 && i < COUNT(sizes); i++) {
		check_pattern(gpu, i * CHUNK, sizes[i], SENT, i * CHUNK);
		check_pattern(gpu, i * CHUNK + sizes[i], CHUNK - sizes[i], UNTOUCHED, i * CHUNK + sizes[i]);
	}
	close_region(chunks);
	close_region(flush);
	close_endpoint(&endpoint);
	close_rail(rail);
}

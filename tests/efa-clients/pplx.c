/* The calls of pplx-garden's transfer engine, with a domain for each device. Rank 0 writes. */

#include <string.h>

#include "rail.h"

enum { PAGES = 48, PAGE = 8 * KIB, CACHE_LEN = RAILS * PAGES * PAGE, REQUEST_LEN = 4 * KIB };
enum { PAGE_ARRIVED = 0x7001, BARRIER = 0x7002, SENT = 1, UNTOUCHED = 2 };

struct lane {
	struct rail *rail;
	struct endpoint endpoint;
	struct region cache, request;
	struct window theirs;
};

/* Where a page of the sender's goes in the receiver's cache. */
static size_t destination(size_t page)
{
	return page * 7 % (RAILS * PAGES) * PAGE;
}

/* The contexts of messages are numbers, which point to nothing. */
static void pass_request(struct lane *lane, struct buffer request)
{
	struct iovec whole = { request.base, request.len };
	struct fi_msg message = { &whole, &lane->request.desc, 1, rank ? lane->endpoint.peer : FI_ADDR_UNSPEC, (void *) 1, 0 };

	POST(rank ? fi_sendmsg(lane->endpoint.ep, &message, 0) : fi_recvmsg(lane->endpoint.ep, &message, 0));
	EQUAL(await(lane->rail, rank ? FI_SEND : FI_RECV).op_context, 1);
	check_pattern(request, 0, request.len, SENT, 0);
}

/* All the writes of a transfer share one context. The barrier is a write with no segment. */
static void write_pages(struct lane *lane, struct buffer cache, size_t first)
{
	struct iovec from;
	struct fi_rma_iov to;
	struct fi_msg_rma write = { &from, &lane->cache.desc, 1, lane->endpoint.peer, &to, 1, lane, PAGE_ARRIVED };

	for (size_t page = first; page < first + PAGES; page++) {
		from = (struct iovec){ cache.base + page * PAGE, PAGE };
		to = (struct fi_rma_iov){ lane->theirs.address + destination(page), PAGE, lane->theirs.key };
		POST(fi_writemsg(lane->endpoint.ep, &write, FI_REMOTE_CQ_DATA));
	}
	to = (struct fi_rma_iov){ lane->theirs.address, 0, lane->theirs.key };
	write = (struct fi_msg_rma){ NULL, NULL, 0, lane->endpoint.peer, &to, 1, lane, BARRIER };
	POST(fi_writemsg(lane->endpoint.ep, &write, FI_REMOTE_CQ_DATA));
	for (size_t i = 0; i <= PAGES; i++)
		HOLDS(await(lane->rail, FI_WRITE).op_context == lane);
}

static void count_pages(struct lane *lane)
{
	size_t pages = 0, barriers = 0;

	for (size_t i = 0; i <= PAGES; i++) {
		uint64_t data = await(lane->rail, FI_REMOTE_WRITE).data;

		pages += data == PAGE_ARRIVED;
		barriers += data == BARRIER;
	}
	HOLDS(pages == PAGES && barriers == 1);
}

static void move_cache(bool by_dmabuf)
{
	struct fi_info *hints = new_hints(FI_MSG | FI_RMA | FI_HMEM, 0, FI_THREAD_DOMAIN);
	struct buffer cache = allocate(GPU, CACHE_LEN, rank == 0 ? SENT : UNTOUCHED);
	struct buffer request = allocate(HOST, REQUEST_LEN, rank == 0 ? UNTOUCHED : SENT);
	struct lane lanes[RAILS];

	hints->fabric_attr->prov_name = strdup("efa");
	struct fi_info *offers = get_offers(FI_VERSION(1, 22), hints), *offer = offers;
	/* It takes each offer for a device. */
	for (struct lane *lane = lanes; lane < lanes + RAILS; lane++, offer = offer->next) {
		HOLDS(offer && next_offer(offer, "efa") == offer && offer->nic->link_attr->speed > 0);
		lane->rail = open_rail(offer, FI_CQ_FORMAT_DATA, 0);
		lane->endpoint = open_endpoint(lane->rail, lane->rail->info);
		keep_to_the_device(&lane->endpoint);
		join(&lane->endpoint);
		lane->cache = by_dmabuf ? register_dmabuf(lane->rail, cache, 0) : register_buffer(lane->rail, cache, EVERY_ACCESS);
		lane->request = register_buffer(lane->rail, request, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
		lane->theirs = swap_windows(cache, lane->cache);
	}
	HOLDS(!offer);
	fi_freeinfo(offers);

	forbid_cuda();
	pass_request(lanes, request);
	for (size_t i = 0; i < RAILS; i++)
		if (rank == 0)
			write_pages(&lanes[i], cache, i * PAGES);
		else
			count_pages(&lanes[i]);
	meet();
	permit_cuda();

	for (size_t page = 0; rank == 1 && page < RAILS * PAGES; page++)
		check_pattern(cache, destination(page), PAGE, SENT, page * PAGE);
	for (struct lane *lane = lanes; lane < lanes + RAILS; lane++) {
		close_region(lane->cache);
		close_region(lane->request);
		close_endpoint(&lane->endpoint);
		close_rail(lane->rail);
	}
	release(cache);
	release(request);
}

CASE(pplx_writes_pages_by_dmabuf)
{
	move_cache(true);
}

CASE(pplx_writes_pages_by_address)
{
	move_cache(false);
}

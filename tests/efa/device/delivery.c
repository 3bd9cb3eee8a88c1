/* What a request does when it reaches its target, and each way in which it fails there. */
#include "device.h"

enum { NEIGHBOURS = 4 };

static struct adapter *adapter_of(const struct pair *pair)
{
	return pair->object.context->adapter;
}

static struct path *path_of(const struct request *request)
{
	return request->entry.path < MAX_PATHS ? adapter_of(request->from)->paths[request->entry.path] : NULL;
}

static bool has_local_keys(const struct request *request)
{
	const struct send_entry *entry = &request->entry;
	struct domain *domain = request->from->domain;

	if (entry->operation != SEND)
		return region_for(domain, entry->local, entry->operation == READ ? IBV_ACCESS_LOCAL_WRITE : 0);
	for (unsigned i = 0; !entry->is_inline && i < entry->count; i++)
		if (!region_for(domain, entry->segments[i], 0))
			return false;
	return true;
}

/* What the sender's own adapter objects to. It also measures the request. */
enum status request_check(struct request *request)
{
	const struct send_entry *entry = &request->entry;
	const struct path *path = path_of(request);
	bool is_offered = entry->operation == READ ? settings.reads : entry->operation == WRITE && settings.writes;
	uint64_t len = 0;

	if (entry->operation != SEND) {
		if (!is_offered || !request->from->is_reliable || entry->is_inline || entry->count != 1)
			return BAD_OPERATION;
		len = entry->local.len;
	} else if (entry->count > (entry->is_inline ? MAX_INLINE : MAX_SEND_SEGMENTS)) {
		return BAD_OPERATION;
	} else {
		for (unsigned i = 0; i < entry->count; i++)
			len += entry->is_inline ? 1 : entry->segments[i].len;
	}
	if (len > (entry->operation == SEND ? MTU : settings.longest_rdma))
		return TOO_LONG;
	if (!path || path->domain != request->from->domain)
		return BAD_PATH;
	request->len = len;
	request->path_serial = path->serial;
	return has_local_keys(request) ? DONE : BAD_LOCAL_KEY;
}

static void count_packets(const struct pair *from, const struct pair *to, uint32_t len)
{
	uint32_t packets = len ? (len + MTU - 1) / MTU : 1;

	count(adapter_of(from), TX_BYTES, len);
	count(adapter_of(from), TX_PKTS, packets);
	count(adapter_of(to), RX_BYTES, len);
	count(adapter_of(to), RX_PKTS, packets);
}

static void complete_receive(struct pair *to, const struct request *request, struct completion entry, uint32_t len)
{
	const uint8_t *source = adapter_of(request->from)->gid;
	const struct path *back = path_to(to->domain, source);

	entry.side = RECEIVE_SIDE;
	entry.operation = request->entry.operation;
	entry.has_immediate = request->entry.has_immediate;
	entry.immediate = request->entry.immediate;
	entry.pair = to->number;
	entry.source_pair = request->from->number;
	entry.source_path = back ? back->number : NO_PATH;
	entry.len = len;
	if (entry.operation == WRITE)
		entry.len_high = len >> 16;
	else if (!back && to->receive_cq->shows_source)
		memcpy(entry.source_gid, source, sizeof entry.source_gid);
	cq_write(to->receive_cq, entry);
}

/* A datagram's routing header is an IPv6 header. That the adapter fills in only the addresses is a guess. */
static void put_message(const struct request *request, const struct pair *to)
{
	const struct send_entry *entry = &request->entry;
	struct ibv_grh header = { 0 };

	if (!to->is_reliable) {
		memcpy(&header.sgid, adapter_of(request->from)->gid, sizeof header.sgid);
		memcpy(&header.dgid, adapter_of(to)->gid, sizeof header.dgid);
		wire_put_bytes(&header, sizeof header);
	}
	if (entry->is_inline)
		wire_put_bytes(entry->bytes, entry->count);
	for (const struct segment *it = entry->segments; !entry->is_inline && it < entry->segments + entry->count; it++)
		wire_put(region_for(request->from->domain, *it, 0), it->address, it->len);
}

/* What a short receive or one with a bad key does to its own pair is a guess, as is RECEIVER_FAILED. */
static int deliver_message(const struct request *request, struct pair *to)
{
	if (!pair_has_receive(to))
		return NOT_READY;

	struct receive receive = pair_take_receive(to);
	struct region *regions[MAX_RECEIVE_SEGMENTS];
	uint32_t len = request->len + (to->is_reliable ? 0 : ROUTING_HEADER), room = 0;

	for (unsigned i = 0; i < receive.count; room += receive.segments[i++].len) {
		regions[i] = region_for(to->domain, receive.segments[i], IBV_ACCESS_LOCAL_WRITE);
		if (!regions[i]) {
			complete_receive(to, request, (struct completion){ .id = receive.id, .status = BAD_LOCAL_KEY }, 0);
			return RECEIVER_FAILED;
		}
	}
	if (len > room) {
		complete_receive(to, request, (struct completion){ .id = receive.id, .status = TOO_LONG }, 0);
		return RECEIVE_TOO_SHORT;
	}
	put_message(request, to);
	for (uint32_t i = 0, left = len, part; left; i++, left -= part) {
		part = left < receive.segments[i].len ? left : receive.segments[i].len;
		wire_take(regions[i], receive.segments[i].address, part);
	}
	count_packets(request->from, to, request->len);
	count(adapter_of(to), RECV_WRS, 1);
	count(adapter_of(to), RECV_BYTES, request->len);
	complete_receive(to, request, (struct completion){ .id = receive.id }, len);
	return DONE;
}

/* One piece of a read or a write. Neighbours change places, so the last byte need not be the last to land. */
static int move_piece(struct request *request, struct pair *to)
{
	const struct send_entry *entry = &request->entry;
	bool writes = entry->operation == WRITE, notifies = writes && entry->has_immediate;
	struct region *local = region_for(request->from->domain, entry->local, 0);
	struct region *remote =
		region_for(to->domain, entry->remote, writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ);

	if (!path_to(to->domain, adapter_of(request->from)->gid))
		return NO_PATH_BACK;
	if (notifies && request->from->takes_unsolicited != to->takes_unsolicited)
		return FEATURES_DIFFER;
	if (!remote || entry->remote.len != request->len)
		return BAD_REMOTE_KEY;
	if (notifies && !to->takes_unsolicited && !pair_has_receive(to))
		return NOT_READY;

	uint32_t pieces = request->len ? (request->len + WIRE_LEN - 1) / WIRE_LEN : 1;
	uint32_t group = request->pieces_moved / NEIGHBOURS * NEIGHBOURS;
	uint32_t members = pieces - group < NEIGHBOURS ? pieces - group : NEIGHBOURS;
	uint32_t offset = (group + (request->pieces_moved + request->rotation) % members) * WIRE_LEN;
	uint32_t len = request->len - offset < WIRE_LEN ? request->len - offset : WIRE_LEN;

	wire_put(writes ? local : remote, (writes ? entry->local : entry->remote).address + offset, len);
	wire_take(writes ? remote : local, (writes ? entry->remote : entry->local).address + offset, len);
	count_packets(writes ? request->from : to, writes ? to : request->from, len);
	count(adapter_of(to), writes ? WRITE_RECV_BYTES : READ_RESPONSE_BYTES, len);
	if (++request->pieces_moved < pieces)
		return UNFINISHED;
	if (notifies && to->takes_unsolicited)
		complete_receive(to, request, (struct completion){ .is_unsolicited = true }, request->len);
	else if (notifies)
		complete_receive(to, request, (struct completion){ .id = pair_take_receive(to).id }, request->len);
	return DONE;
}

/* That a wrong queue key looks like a missing pair is a guess. */
static bool accepts(const struct pair *to, const struct request *request)
{
	return to && to->state >= IBV_QPS_RTR && to->state != IBV_QPS_ERR &&
	       to->is_reliable == request->from->is_reliable && to->queue_key == request->entry.queue_key;
}

static bool is_silent(const struct adapter *adapter, int pair)
{
	return !adapter || adapter->is_silent || adapter->silent_pair == pair;
}

/* Gives a status, UNFINISHED or UNANSWERED. */
int request_attempt(struct request *request)
{
	struct path *path = path_of(request);
	struct pair *from = request->from;
	uint16_t number = request->entry.pair;

	if (!path || path->serial != request->path_serial)
		return FLUSHED;
	if (!has_local_keys(request))
		return BAD_LOCAL_KEY;
	if (is_silent(adapter_of(from), from->number) || is_silent(path->peer, number)) {
		request->status = path->has_answered ? FELL_SILENT : NEVER_ANSWERED;
		return from->is_reliable ? UNANSWERED : DONE;
	}
	path->has_answered |= from->is_reliable;

	struct pair *to = number < MAX_PAIRS ? path->peer->pairs[number] : NULL;
	int outcome = !accepts(to, request)		   ? NO_SUCH_PAIR
		      : request->entry.operation == SEND ? deliver_message(request, to)
							   : move_piece(request, to);

	if (outcome == RECEIVER_FAILED)
		pair_enter(to, IBV_QPS_ERR);
	if (outcome == NOT_READY && from->is_reliable)
		count(path->peer, RNRS, 1);
	if (outcome == NOT_READY || outcome == NO_SUCH_PAIR)
		count(path->peer, RX_DROPS, 1);
	return from->is_reliable ? outcome : DONE;
}

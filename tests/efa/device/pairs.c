/* Queue pairs. A doorbell holds the count of entries ever posted to its ring, in 16 bits. */
#include <stdatomic.h>
#include <unistd.h>

#include "device.h"

static LIST_HEAD(, pair) pairs;

/* Its stretch has the send doorbell, the receive doorbell, the send ring and the receive ring. */
struct pair *pair_create(const struct pair *wanted)
{
	struct context *context = wanted->domain->object.context;
	struct pair *made = memcpy(allocate(sizeof *made), wanted, sizeof *made);
	size_t page = getpagesize(), sends_len = (made->cap.max_send_wr * sizeof *made->sends + page - 1) / page * page;

	object_add(&made->object, context, PAIR, 2 * page + sends_len + made->receive_len * sizeof *made->receives);
	made->send_doorbell = (void *)made->object.stretch;
	made->receive_doorbell = (void *)(made->object.stretch + page);
	made->sends = (void *)(made->object.stretch + 2 * page);
	made->receives = (void *)(made->object.stretch + 2 * page + sends_len);
	/* Numbers are reused at once, which is why addresses carry a queue key. */
	while (context->adapter->pairs[made->number])
		made->number++;
	context->adapter->pairs[made->number] = made;
	made->domain->object.users++;
	made->send_cq->object.users++;
	made->receive_cq->object.users++;
	LIST_INSERT_HEAD(&pairs, made, link);
	return made;
}

bool pair_has_receive(const struct pair *pair)
{
	return pair->receives_taken != (uint16_t)*pair->receive_doorbell;
}

struct receive pair_take_receive(struct pair *pair)
{
	struct receive taken = { .id = pair->receives[pair->receives_taken % pair->receive_len].id };
	struct receive_entry entry;

	do {
		entry = pair->receives[pair->receives_taken++ % pair->receive_len];
		taken.segments[taken.count++] = (struct segment){ entry.len, entry.key, entry.address };
	} while (!entry.is_last && taken.count < MAX_RECEIVE_SEGMENTS);
	return taken;
}

void pair_complete_send(struct pair *pair, const struct send_entry *entry, enum status status)
{
	cq_write(pair->send_cq, (struct completion){ .id = entry->id, .status = status, .side = SEND_SIDE,
						     .operation = entry->operation, .pair = pair->number });
}

static const struct send_entry *take_send(struct pair *pair)
{
	if (pair->sends_taken == (uint16_t)*pair->send_doorbell)
		return NULL;
	return &pair->sends[pair->sends_taken++ % pair->cap.max_send_wr];
}

/* Flushes what the pair's state does not let it carry out. */
static void flush(struct pair *pair)
{
	if (pair->state == IBV_QPS_SQE || pair->state == IBV_QPS_ERR)
		for (const struct send_entry *entry; (entry = take_send(pair));)
			pair_complete_send(pair, entry, FLUSHED);
	while (pair->state == IBV_QPS_ERR && pair_has_receive(pair))
		cq_write(pair->receive_cq, (struct completion){ .id = pair_take_receive(pair).id, .status = FLUSHED,
								.side = RECEIVE_SIDE, .pair = pair->number });
}

void pair_enter(struct pair *pair, enum ibv_qp_state state)
{
	pair->state = state;
	if (state == IBV_QPS_RESET || state == IBV_QPS_SQE || state == IBV_QPS_ERR)
		network_cancel(pair, state != IBV_QPS_RESET);
	if (state == IBV_QPS_RESET)
		*pair->send_doorbell = *pair->receive_doorbell = pair->sends_taken = pair->receives_taken = 0;
	flush(pair);
}

/* Whether the driver lets a pair make that change with those attributes. */
static bool may_change(const struct pair *pair, enum ibv_qp_state to, uint32_t given)
{
	const uint32_t keys = IBV_QP_PKEY_INDEX | IBV_QP_QKEY, running = IBV_QP_CUR_STATE | IBV_QP_QKEY;
	enum ibv_qp_state from = pair->state;

	if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
		return !given && (from != IBV_QPS_RESET || to == from);
	if (to == IBV_QPS_INIT)
		return from == IBV_QPS_RESET ? given == (keys | IBV_QP_PORT)
					     : from == to && !(given & ~(keys | IBV_QP_PORT));
	if (to == IBV_QPS_RTR)
		return from == IBV_QPS_INIT && !(given & ~keys);
	if (to == IBV_QPS_SQD)
		return from == IBV_QPS_RTS ? !(given & ~IBV_QP_EN_SQD_ASYNC_NOTIFY) : from == to && !(given & ~keys);
	if (to == IBV_QPS_RTS && from == IBV_QPS_RTR)
		return (given & ~(running | (pair->is_reliable ? IBV_QP_RNR_RETRY : 0))) == IBV_QP_SQ_PSN;
	return to == IBV_QPS_RTS && from >= IBV_QPS_RTS && from <= IBV_QPS_SQE && !(given & ~running);
}

int pair_modify(struct pair *pair, const struct ib_uverbs_modify_qp *wanted)
{
	const uint32_t known = IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			       IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY;
	uint32_t given = wanted->attr_mask & ~IBV_QP_STATE;
	enum ibv_qp_state to = wanted->attr_mask & IBV_QP_STATE ? wanted->qp_state : pair->state;

	if (given & ~known || (given & IBV_QP_PKEY_INDEX && wanted->pkey_index))
		return EOPNOTSUPP;
	if (!may_change(pair, to, given) || (given & IBV_QP_PORT && wanted->port_num != 1))
		return EINVAL;
	/* The kernel refuses an ordinary user a key with the top bit. Here root is refused too. */
	if (given & IBV_QP_QKEY && wanted->qkey >> 31)
		return EPERM;
	if (given & IBV_QP_QKEY)
		pair->queue_key = wanted->qkey;
	if (given & IBV_QP_RNR_RETRY)
		pair->rnr_retry = wanted->rnr_retry;
	pair_enter(pair, to);
	return 0;
}

/* The flushed entries stay in the completion queues, where libefa answers each with EINVAL. */
void pair_release(struct pair *pair)
{
	pair_enter(pair, IBV_QPS_ERR);
	pair->object.context->adapter->pairs[pair->number] = NULL;
	pair->domain->object.users--;
	pair->send_cq->object.users--;
	pair->receive_cq->object.users--;
	LIST_REMOVE(pair, link);
}

bool pairs_exist(void)
{
	return !LIST_EMPTY(&pairs);
}

/* Gives whether there were any. */
bool pairs_take_sends(uint64_t now)
{
	const struct send_entry *entry;
	struct pair *it;
	bool found = false;

	LIST_FOREACH(it, &pairs, link) {
		for (; it->state == IBV_QPS_RTS && (entry = take_send(it)); found = true)
			network_submit(it, entry, now);
		flush(it);
	}
	return found;
}

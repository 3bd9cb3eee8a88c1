/*
 * The requests in flight, in a heap by the time of their next step.
 *
 * A request is late on its way out and again on its way back, each by chance, so messages overtake
 * one another, and a reply can be seen before the completion of what it answers. All the times here
 * are guesses.
 */
#include "device.h"

#define FIRST_RNR_PAUSE (100 * MICROSECOND)
#define SILENCE_PAUSE (10 * MILLISECOND)
/* Longer than a piece takes to copy, so that ranks on this processor run during a long transfer. */
#define PIECE_PAUSE (500 * MICROSECOND)
enum { RNR_DOUBLINGS = 6, STEPS_PER_TURN = 64 };

static struct request **heap;
static size_t heap_len, heap_room;

static void schedule(struct request *request, uint64_t due)
{
	static uint64_t last_order;
	size_t at = heap_len++;

	if (heap_len > heap_room)
		MUST(heap = reallocarray(heap, heap_room = 2 * heap_len, sizeof *heap));
	request->due = (unsigned __int128)due << 64 | ++last_order;
	for (; at && heap[(at - 1) / 2]->due > request->due; at = (at - 1) / 2)
		heap[at] = heap[(at - 1) / 2];
	heap[at] = request;
}

static struct request *take_first(void)
{
	struct request *first = heap[0], *last = heap[--heap_len];
	size_t at = 0;

	for (size_t child; (child = 2 * at + 1) < heap_len; at = child) {
		child += child + 1 < heap_len && heap[child + 1]->due < heap[child]->due;
		if (last->due < heap[child]->due)
			break;
		heap[at] = heap[child];
	}
	heap[at] = last;
	return first;
}

uint64_t network_next(void)
{
	return heap_len ? heap[0]->due >> 64 : NEVER;
}

/* Most are only shuffled among those of their turn, one in 8 waits up to 100 us, and one in 256 up to 2 ms. */
static uint64_t lateness(void)
{
	long draw = random();

	if (!settings.seed)
		return 0;
	return random() % (draw % 256 == 0 ? 2 * MILLISECOND : draw % 8 == 0 ? 100 * MICROSECOND : 100);
}

/* SRD's specification has a pair fail as a UD pair does, and survive whatever its peers answer. */
static bool stops_sending(enum status status)
{
	return status == BAD_OPERATION || status == BAD_PATH || status == BAD_LOCAL_KEY || status == TOO_LONG;
}

static void retire(struct request *request, enum status status, bool reports)
{
	static const enum counter requests[] = { SEND_WRS, READ_WRS, WRITE_WRS };
	static const enum counter bytes[] = { SEND_BYTES, READ_BYTES, WRITE_BYTES };
	struct pair *from = request->from;
	struct adapter *adapter = from->object.context->adapter;
	enum operation operation = request->entry.operation;

	if (status == DONE) {
		count(adapter, requests[operation], 1);
		count(adapter, bytes[operation], request->len);
	} else if (operation != SEND) {
		count(adapter, operation == READ ? READ_ERRORS : WRITE_ERRORS, 1);
	}
	if (status == FELL_SILENT || status == NEVER_ANSWERED)
		count(adapter, UNRESPONSIVE, 1);
	count(adapter, OUTSTANDING, -1);
	request->from = NULL;
	if (reports)
		pair_complete_send(from, &request->entry, status);
	if (stops_sending(status))
		pair_enter(from, IBV_QPS_SQE);
}

void network_submit(struct pair *from, const struct send_entry *entry, uint64_t now)
{
	struct request *request = NEW(struct request, .from = from, .entry = *entry);
	enum status status = request_check(request);

	count(from->object.context->adapter, OUTSTANDING, 1);
	if (status != DONE) {
		retire(request, status, true);
		free(request);
		return;
	}
	request->rotation = settings.seed ? random() : 0;
	schedule(request, now + lateness());
}

/* Gives whether it got anywhere. */
static bool step(struct request *request, uint64_t now)
{
	if (request->is_answered) {
		retire(request, request->status, true);
		return true;
	}

	uint32_t retries = request->from->rnr_retry;
	int outcome = request_attempt(request);

	if (outcome == UNANSWERED) {
		request->unanswered_since = request->unanswered_since ?: now;
		if (now - request->unanswered_since < request->from->object.context->adapter->timeout_ms * MILLISECOND) {
			schedule(request, now + SILENCE_PAUSE);
			return false;
		}
		outcome = request->status;
	}
	request->unanswered_since = 0;
	if (outcome == NOT_READY && (retries == RETRY_FOR_EVER || request->bounces < retries)) {
		uint32_t doublings = request->bounces < RNR_DOUBLINGS ? request->bounces : RNR_DOUBLINGS;

		request->bounces++;
		schedule(request, now + (FIRST_RNR_PAUSE << doublings) + lateness());
		return false;
	}
	if (outcome != UNFINISHED) {
		request->is_answered = true;
		request->status = outcome;
	}
	schedule(request, now + (outcome == UNFINISHED ? PIECE_PAUSE : 0) + lateness());
	return true;
}

/* Gives whether any request got anywhere. */
bool network_run(uint64_t now)
{
	bool progressed = false;

	for (int steps = 0; steps < STEPS_PER_TURN && network_next() <= now; steps++) {
		struct request *request = take_first();
		bool ends = !request->from || request->is_answered;

		if (request->from)
			progressed |= step(request, now);
		if (ends)
			free(request);
	}
	return progressed;
}

/* A request that has arrived is flushed too, if its answer is still on the way. */
void network_cancel(struct pair *from, bool reports)
{
	for (size_t i = 0; i < heap_len; i++)
		if (heap[i]->from == from)
			retire(heap[i], FLUSHED, reports);
}

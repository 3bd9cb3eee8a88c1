/*
 * Completion queues, and the channels that carry their events.
 *
 * The doorbell has the count of entries read in its low 16 bits, the count of events read in bits 29
 * and 30, and CQ_ARM.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "device.h"

enum { EVENTS_SHIFT = 29, EVENTS_MASK = 3 };

static LIST_HEAD(, cq) with_channels;

/* An end that both reads and writes never sees the pipe hang up, and has flags of its own. */
static int reopen(int pipe, int flags)
{
	char path[32];

	snprintf(path, sizeof path, "/proc/self/fd/%d", pipe);
	return open(path, O_RDWR | flags);
}

int channel_create(void)
{
	int ends[2];

	MUST(!pipe(ends));

	int channel = reopen(ends[0], 0);

	close(ends[0]);
	close(ends[1]);
	return channel;
}

struct cq *cq_create(struct context *context, uint32_t depth, int channel, uint64_t cookie, bool shows_source)
{
	struct cq *made = NEW(struct cq, .depth = depth, .cookie = cookie, .channel = -1, .shows_source = shows_source);

	object_add(&made->object, context, CQ, getpagesize() + depth * sizeof *made->ring);
	made->doorbell = (void *)made->object.stretch;
	made->ring = (void *)(made->object.stretch + getpagesize());
	if (channel >= 0) {
		MUST((made->channel = reopen(channel, O_NONBLOCK)) >= 0);
		LIST_INSERT_HEAD(&with_channels, made, link);
	}
	return made;
}

/* That the adapter writes over unread entries is a guess. libefa skips a destroyed pair's without telling it. */
static void watch_for_overrun(struct cq *cq, bool is_flush)
{
	struct adapter *adapter = cq->object.context->adapter;
	uint16_t unread = cq->written - cq->doorbell->rung;

	if (cq->unreported > unread)
		cq->unreported = unread;
	if (unread - cq->unreported >= cq->depth && !is_flush) {
		if (!adapter->counts[OVERRUNS])
			warnx("a completion queue of %u entries has overrun", cq->depth);
		count(adapter, OVERRUNS, 1);
	}
	cq->unreported += is_flush;
}

void cq_write(struct cq *cq, struct completion entry)
{
	char *place = (char *)&cq->ring[cq->written % cq->depth];
	uint32_t head;

	watch_for_overrun(cq, entry.status == FLUSHED);
	entry.lap = !(cq->written++ & cq->depth);
	memcpy(&head, &entry, sizeof head);
	memcpy(place + sizeof head, (char *)&entry + sizeof head, sizeof entry - sizeof head);
	atomic_store((_Atomic uint32_t *)place, head);
}

/* An arming counts only once the last event has been read. */
static void notice_arming(struct cq *cq, uint32_t doorbell)
{
	if (cq->is_armed || !(doorbell & CQ_ARM) || (doorbell >> EVENTS_SHIFT ^ cq->events) & EVENTS_MASK)
		return;
	cq->is_armed = true;
	cq->armed_at = doorbell;
}

/* That an entry which was unread at the arming also makes an event is a guess, from the doorbell's count. */
void cqs_notify(void)
{
	struct cq *it;

	LIST_FOREACH(it, &with_channels, link) {
		if (it->doorbell->armed & CQ_ARM)
			notice_arming(it, atomic_exchange(&it->doorbell->armed, 0));
		notice_arming(it, it->doorbell->rung);
		if (!it->is_armed || it->armed_at == (uint16_t)it->written)
			continue;
		it->is_armed = false;
		it->events++;
		MUST(write(it->channel, &(struct ib_uverbs_comp_event_desc){ it->cookie }, sizeof it->cookie) > 0);
	}
}

/* Takes its unread events off the channel, and gives how many were read: libibverbs awaits their acknowledgement. */
uint32_t cq_withdraw_events(struct cq *cq)
{
	uint64_t cookies[MAX_CQS];
	ssize_t len = cq->channel < 0 ? 0 : read(cq->channel, cookies, sizeof cookies);
	uint32_t were_read = cq->events;

	for (ssize_t i = 0; i < len / (ssize_t)sizeof *cookies; i++) {
		if (cookies[i] == cq->cookie)
			were_read--;
		else
			MUST(write(cq->channel, &cookies[i], sizeof *cookies) > 0);
	}
	return were_read;
}

void cq_release(struct cq *cq)
{
	if (cq->channel < 0)
		return;
	LIST_REMOVE(cq, link);
	close(cq->channel);
}

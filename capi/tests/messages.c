/* Every form of send and receive, and every form of completion. */

#include <pthread.h>

#include "harness.h"

CASE(each_send_call_carries_its_arguments)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_ep *ep = pair.a.ep;
	fi_addr_t to = pair.a.peer;
	char text[] = "weft", room[8];
	struct iovec out[] = { { text, 1 }, { text + 1, 3 } },
		     in[] = { { room, 3 }, { room + 3, 5 } };
	struct fi_msg plain = { out, NULL, 2, to, text, 9 },
		      plain_in = { in, NULL, 2, FI_ADDR_UNSPEC, room, 0 };
	struct fi_msg_tagged tagged = { out, NULL, 2, to, 7, 0, text, 9 };
	struct fi_msg_tagged tagged_in = { in, NULL, 2, FI_ADDR_UNSPEC, 6, 1, room, 0 };

	for (int form = 0; form < 12; form++) {
		int is_tagged = form >= 6, has_data = form % 6 >= 3, injects = form % 3 == 2;

		memset(room, 0, sizeof room);
		switch (form % 3 + 3 * is_tagged) {
		case 0:
			OK(fi_recv(pair.b.ep, room, 8, NULL, FI_ADDR_UNSPEC, room));
			break;
		case 1:
			OK(fi_recvv(pair.b.ep, in, NULL, 2, FI_ADDR_UNSPEC, room));
			break;
		case 2:
			OK(fi_recvmsg(pair.b.ep, &plain_in, 0));
			break;
		case 3:
			OK(fi_trecv(pair.b.ep, room, 8, NULL, FI_ADDR_UNSPEC, 6, 1, room));
			break;
		case 4:
			OK(fi_trecvv(pair.b.ep, in, NULL, 2, FI_ADDR_UNSPEC, 6, 1, room));
			break;
		case 5:
			OK(fi_trecvmsg(pair.b.ep, &tagged_in, 0));
			break;
		}
		switch (form) {
		case 0:
			POST(&pair, fi_send(ep, text, 4, NULL, to, text));
			break;
		case 1:
			POST(&pair, fi_sendv(ep, out, NULL, 2, to, text));
			break;
		case 2:
			POST(&pair, fi_inject(ep, text, 4, to));
			break;
		case 3:
			POST(&pair, fi_senddata(ep, text, 4, NULL, 9, to, text));
			break;
		case 4:
			POST(&pair, fi_sendmsg(ep, &plain, FI_REMOTE_CQ_DATA));
			break;
		case 5:
			POST(&pair, fi_injectdata(ep, text, 4, 9, to));
			break;
		case 6:
			POST(&pair, fi_tsend(ep, text, 4, NULL, to, 7, text));
			break;
		case 7:
			POST(&pair, fi_tsendv(ep, out, NULL, 2, to, 7, text));
			break;
		case 8:
			POST(&pair, fi_tinject(ep, text, 4, to, 7));
			break;
		case 9:
			POST(&pair, fi_tsenddata(ep, text, 4, NULL, 9, to, 7, text));
			break;
		case 10:
			POST(&pair, fi_tsendmsg(ep, &tagged, FI_REMOTE_CQ_DATA));
			break;
		case 11:
			POST(&pair, fi_tinjectdata(ep, text, 4, 9, to, 7));
			break;
		}

		struct fi_cq_tagged_entry got = completion(&pair, &pair.b);
		OK(strcmp(room, "weft"));
		EQUAL(got.op_context, room);
		EQUAL(got.len, 4);
		EQUAL(got.flags, FI_RECV | (is_tagged ? FI_TAGGED : FI_MSG) |
						 (has_data ? FI_REMOTE_CQ_DATA : 0));
		HOLDS(!is_tagged || got.tag == 7);
		HOLDS(!has_data || got.data == 9);
		if (!injects)
			EQUAL(completion(&pair, &pair.a).op_context, text);
		EQUAL(fi_cq_read(pair.a.cq, &got, 1), -FI_EAGAIN);
	}
	close_pair(&pair);
}

CASE(each_format_writes_entries_of_its_size_and_a_small_queue_loses_none)
{
	enum { MESSAGES = 150 };
	size_t sizes[] = {
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};

	for (size_t format = FI_CQ_FORMAT_CONTEXT; format < COUNT(sizes); format++) {
		struct wishes wishes = { .caps = FI_MSG | FI_SOURCE,
			.cq = { .size = 4, .format = format } };
		struct pair pair = open_pair(wishes);
		char *entries = malloc(MESSAGES * sizes[format]);
		fi_addr_t sources[MESSAGES];

		for (size_t i = 0; i < MESSAGES; i++) {
			OK(fi_recv(pair.b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, (void *) (i + 1)));
			POST(&pair, fi_inject(pair.a.ep, NULL, 0, pair.a.peer));
		}
		for (ssize_t done = 0, count; done < MESSAGES; done += count) {
			void *next = entries + done * sizes[format];
			UNTIL(&pair, (count = fi_cq_readfrom(pair.b.cq, next, MESSAGES - done,
						      sources + done)) > 0);
		}
		for (size_t i = 0; i < MESSAGES; i++) {
			EQUAL(*(size_t *) (entries + i * sizes[format]), i + 1);
			EQUAL(sources[i], pair.b.peer);
		}
		free(entries);
		close_pair(&pair);
	}
}

CASE(an_error_entry_has_the_size_of_its_api_version)
{
	struct {
		uint32_t version;
		size_t size;
	} layouts[] = {
		{ FI_VERSION(1, 4), offsetof(struct fi_cq_err_entry, err_data_size) },
		{ FI_VERSION(1, 19), offsetof(struct fi_cq_err_entry, src_addr) },
		{ CURRENT, sizeof(struct fi_cq_err_entry) },
	};

	for (size_t i = 0; i < COUNT(layouts); i++) {
		struct pair pair = open_pair((struct wishes){ .version = layouts[i].version });
		struct fi_cq_err_entry entry = { 0 };
		unsigned char *beyond = (unsigned char *) &entry + layouts[i].size;
		size_t spare = sizeof entry - layouts[i].size;
		char room[2];

		OK(fi_trecv(pair.b.ep, room, 2, NULL, FI_ADDR_UNSPEC, 5, 0, room));
		POST(&pair, fi_tinjectdata(pair.a.ep, "weft!", 5, 9, pair.a.peer, 5));
		UNTIL(&pair, fi_cq_read(pair.b.cq, &entry, 1) == -FI_EAVAIL);
		memset(beyond, 0xAA, spare);
		/* Today's inline function writes src_addr itself. */
		EQUAL(pair.b.cq->ops->readerr(pair.b.cq, &entry, 0), 1);
		while (spare--)
			EQUAL(beyond[spare], 0xAA);

		EQUAL(entry.err, FI_ETRUNC);
		EQUAL(entry.op_context, room);
		HOLDS(entry.len == 2 && entry.olen == 3 && entry.tag == 5 && entry.data == 9);
		HOLDS(strstr(fi_cq_strerror(pair.b.cq, entry.prov_errno, entry.err_data, NULL, 0),
				"FI_ETRUNC"));
		close_pair(&pair);
	}
}

CASE(selective_completion_hides_successes_and_never_failures)
{
	struct wishes wishes = { .caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV,
		.bind_flags = FI_SELECTIVE_COMPLETION };
	struct pair pair = open_pair(wishes);
	char room[65536], own[32];
	struct iovec iov = { room, sizeof room };
	struct fi_msg_tagged peek = { .addr = FI_ADDR_UNSPEC, .tag = 3, .context = &peek };
	struct fi_msg multi = { &iov, NULL, 1, FI_ADDR_UNSPEC, &multi, 0 };
	struct fi_cq_err_entry entry = { .err_data = own, .err_data_size = sizeof own };
	struct fid_ep *loud;
	uint64_t flags = FI_TRANSMIT;

	OK(fi_trecvmsg(pair.b.ep, &peek, FI_PEEK));
	UNTIL(&pair, fi_cq_readerr(pair.b.cq, &entry, 0) == 1);
	HOLDS(entry.err == FI_ENOMSG && entry.op_context == &peek);
	HOLDS(entry.err_data == own && entry.err_data_size == 0);

	OK(fi_recvmsg(pair.b.ep, &multi, FI_MULTI_RECV));
	OK(fi_cancel(&pair.b.ep->fid, &multi));
	entry = failure(&pair, &pair.b);
	HOLDS(entry.err == FI_ECANCELED && entry.op_context == &multi &&
			(entry.flags & FI_MULTI_RECV));
	OK(fi_cancel(&pair.b.ep->fid, &multi));

	OK(fi_ep_alias(pair.a.ep, &loud, FI_TRANSMIT | FI_COMPLETION));
	OK(fi_control(&loud->fid, FI_GETOPSFLAG, &flags));
	EQUAL(flags, FI_COMPLETION);
	POST(&pair, fi_tsend(pair.a.ep, "quiet", 5, NULL, pair.a.peer, 1, &pair));
	POST(&pair, fi_tsend(loud, "loud", 4, NULL, pair.a.peer, 2, &loud));
	EQUAL(completion(&pair, &pair.a).op_context, &loud);
	UNTIL(&pair, fi_cntr_read(pair.a.transmitted) == 2);
	EQUAL(fi_cq_read(pair.a.cq, &entry, 1), -FI_EAGAIN);
	CLOSE(loud);
	close_pair(&pair);
}

enum { THREADS = 8, ROUNDS = 25 };

static struct {
	struct pair pair;
	uint64_t received[THREADS * ROUNDS];
	int next_thread, completions;
} shared;

static void reap(void)
{
	struct fi_cq_tagged_entry entry;

	if (fi_cq_read(shared.pair.b.cq, &entry, 1) == 1) {
		EQUAL(*(uint64_t *) entry.op_context, entry.tag);
		__atomic_fetch_add(&shared.completions, 1, __ATOMIC_RELAXED);
	}
	drive(&shared.pair);
}

static void *hammer(void *unused)
{
	struct pair *pair = &shared.pair;
	uint64_t first = __atomic_fetch_add(&shared.next_thread, 1, __ATOMIC_RELAXED) * ROUNDS;

	for (uint64_t tag = first; tag < first + ROUNDS; tag++) {
		char name[FI_NAME_MAX];
		size_t len = sizeof name;
		uint64_t *room = &shared.received[tag];
		fi_addr_t peer;

		OK(fi_av_lookup(pair->a.av, pair->a.peer, name, &len));
		EQUAL(fi_av_insert(pair->a.av, name, 1, &peer, 0, NULL), 1);
		POST(pair, fi_trecv(pair->b.ep, room, 8, NULL, FI_ADDR_UNSPEC, tag, 0, room));
		POST(pair, fi_tinject(pair->a.ep, &tag, 8, peer, tag));
		OK(fi_av_remove(pair->a.av, &peer, 1, 0));
		reap();
	}
	return unused;
}

CASE(eight_threads_on_one_endpoint_lose_nothing)
{
	pthread_t threads[THREADS];

	shared.pair = open_pair((struct wishes){ .threading = FI_THREAD_SAFE });
	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, hammer, NULL));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	while (shared.completions < THREADS * ROUNDS)
		reap();
	for (uint64_t tag = 0; tag < THREADS * ROUNDS; tag++)
		EQUAL(shared.received[tag], tag);
	close_pair(&shared.pair);
}

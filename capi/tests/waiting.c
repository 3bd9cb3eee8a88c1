/* Sleeping on queues, counters, descriptors and sets. */

#define _GNU_SOURCE
#include "harness.h"

#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

CASE(a_descriptor_wakes_a_receiver_that_makes_no_call)
{
	struct wishes wishes = { .progress = FI_PROGRESS_AUTO, .cq.wait_obj = FI_WAIT_FD };
	struct pair pair = open_pair(wishes);
	struct fid *queue = &pair.b.cq->fid;
	struct pollfd sleeper = { .events = POLLIN };
	struct fi_cq_tagged_entry entry;
	enum fi_wait_obj kind;
	char room[4];

	OK(fi_control(queue, FI_GETWAITOBJ, &kind));
	EQUAL(kind, FI_WAIT_FD);
	OK(fi_control(queue, FI_GETWAIT, &sleeper.fd));
	OK(fi_recv(pair.b.ep, room, 4, NULL, FI_ADDR_UNSPEC, room));
	while (fi_trywait(pair.fabric, &queue, 1) == -FI_EAGAIN)
		EQUAL(fi_cq_read(pair.b.cq, &entry, 1), -FI_EAGAIN);
	POST(&pair, fi_inject(pair.a.ep, "weft", 4, pair.a.peer));
	EQUAL(poll(&sleeper, 1, -1), 1);
	while (fi_cq_read(pair.b.cq, &entry, 1) != 1)
		if (fi_trywait(pair.fabric, &queue, 1) == FI_SUCCESS)
			EQUAL(poll(&sleeper, 1, -1), 1);
	OK(memcmp(room, "weft", 4));
	close_pair(&pair);
}

CASE(an_event_queue_is_readable_while_it_has_entries_without_trywait)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_eq_attr attr = { .flags = FI_WRITE, .wait_obj = FI_WAIT_FD };
	struct pollfd sleeper = { .events = POLLIN };
	struct fi_eq_entry entry = { 0 };
	struct fid_eq *eq;

	OK(fi_eq_open(pair.fabric, &attr, &eq, NULL));
	OK(fi_control(&eq->fid, FI_GETWAIT, &sleeper.fd));
	for (int count = 0; count < 2; count++)
		EQUAL(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
	for (int count = 0; count < 2; count++) {
		EQUAL(poll(&sleeper, 1, 0), 1);
		EQUAL(fi_eq_read(eq, &(uint32_t){ 0 }, &entry, sizeof entry, 0), sizeof entry);
	}
	EQUAL(poll(&sleeper, 1, 0), 0);
	CLOSE(eq);
	close_pair(&pair);
}

CASE(a_blocking_read_ends_below_its_threshold_or_at_its_timeout_or_a_signal)
{
	struct fi_cq_attr attr = { .wait_obj = FI_WAIT_UNSPEC, .wait_cond = FI_CQ_COND_THRESHOLD };
	struct pair pair = open_pair((struct wishes){ .progress = FI_PROGRESS_AUTO, .cq = attr });
	struct fi_cq_tagged_entry entries[4];

	EQUAL(fi_cq_sread(pair.b.cq, entries, 1, NULL, 5), -FI_EAGAIN);
	OK(fi_cq_signal(pair.b.cq));
	EQUAL(fi_cq_sread(pair.b.cq, entries, 1, NULL, -1), -FI_EAGAIN);
	EQUAL(fi_cntr_wait(pair.a.transmitted, 1, 5), -FI_ETIMEDOUT);

	for (int i = 0; i < 3; i++) {
		OK(fi_recv(pair.b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
		POST(&pair, fi_inject(pair.a.ep, NULL, 0, pair.a.peer));
	}
	/* The threshold is never reached. */
	for (ssize_t taken = 0, count; taken < 3; taken += count)
		HOLDS((count = fi_cq_sread(pair.b.cq, entries, 4, (void *) 4, -1)) > 0);
	OK(fi_cntr_wait(pair.a.transmitted, 3, -1));
	close_pair(&pair);
}

static void *sleep_on(void *queue)
{
	struct fi_cq_tagged_entry entry;

	EQUAL(fi_cq_sread(queue, &entry, 1, NULL, -1), -FI_EAGAIN);
	return NULL;
}

/* How many of this process's threads sleep under that name. */
static int sleeping(const char *wanted)
{
	char name[32], state;
	glob_t threads;
	int count = 0;

	OK(glob("/proc/self/task/*/stat", 0, NULL, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		FILE *stat = fopen(threads.gl_pathv[i], "r");
		if (!stat)
			continue;
		if (fscanf(stat, "%*d (%31[^)]) %c", name, &state) == 2)
			count += state == 'S' && !strcmp(name, wanted);
		fclose(stat);
	}
	globfree(&threads);
	return count;
}

CASE(one_signal_wakes_every_sleeper_of_a_queue)
{
	struct pair pair = open_pair((struct wishes){ .cq.wait_obj = FI_WAIT_UNSPEC });
	pthread_t threads[3];

	for (size_t i = 0; i < COUNT(threads); i++) {
		OK(pthread_create(&threads[i], NULL, sleep_on, pair.a.cq));
		OK(pthread_setname_np(threads[i], "sleeper"));
	}
	/* A thread also sleeps on its way there, for a lock or under valgrind for its turn. */
	for (int seen = 0; seen < 30; usleep(10000))
		seen += sleeping("sleeper") == COUNT(threads);
	OK(fi_cq_signal(pair.a.cq));
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_join(threads[i], NULL));
	close_pair(&pair);
}

CASE(wait_and_poll_sets_tell_of_their_members)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_wait *waits;
	struct fid_poll *polls;
	struct fid_cntr *counter;
	struct fid_eq *eq;
	struct pollfd sleeper;
	struct fi_wait_pollfd list = { .fd = &sleeper };
	struct fi_eq_entry entry = { .data = 5 };
	void *news[2];

	OK(fi_wait_open(pair.fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_POLLFD }, &waits));
	OK(fi_cntr_open(pair.a.domain,
			&(struct fi_cntr_attr){ .wait_obj = FI_WAIT_SET, .wait_set = waits },
			&counter, &counter));
	OK(fi_eq_open(pair.fabric,
			&(struct fi_eq_attr){ .flags = FI_WRITE,
					.wait_obj = FI_WAIT_SET,
					.wait_set = waits },
			&eq, NULL));
	EQUAL(fi_control(&waits->fid, FI_GETWAIT, &list), -FI_ETOOSMALL);
	OK(fi_control(&waits->fid, FI_GETWAIT, &list));
	EQUAL(fi_wait(waits, 5), -FI_ETIMEDOUT);
	OK(fi_cntr_add(counter, 1));
	EQUAL(poll(&sleeper, 1, -1), 1);
	OK(fi_wait(waits, -1));
	EQUAL(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
	OK(fi_wait(waits, -1));
	EQUAL(fi_close(&waits->fid), -FI_EBUSY);

	OK(fi_poll_open(pair.a.domain, &(struct fi_poll_attr){ 0 }, &polls));
	OK(fi_poll_add(polls, &counter->fid, 0));
	OK(fi_poll_add(polls, &pair.a.cq->fid, 0));
	EQUAL(fi_poll(polls, news, 2), 1);
	EQUAL(news[0], &counter);
	EQUAL(fi_poll(polls, news, 2), 0);
	pair.a.cq->fid.context = &pair;
	POST(&pair, fi_send(pair.a.ep, NULL, 0, NULL, pair.a.peer, NULL));
	UNTIL(&pair, fi_poll(polls, news, 2) == 1);
	EQUAL(news[0], &pair);
	OK(fi_poll_del(polls, &counter->fid, 0));

	CLOSE(counter);
	CLOSE(polls);
	CLOSE(eq);
	CLOSE(waits);
	close_pair(&pair);
}

CASE(reading_one_count_does_not_hide_a_change_of_the_other)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_cntr *counter;

	OK(fi_cntr_open(pair.a.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_FD }, &counter, NULL));
	struct fid *waited = &counter->fid;
	OK(fi_cntr_add(counter, 1));
	EQUAL(fi_cntr_readerr(counter), 0);
	EQUAL(fi_trywait(pair.fabric, &waited, 1), -FI_EAGAIN);
	OK(fi_cntr_adderr(counter, 1));
	EQUAL(fi_cntr_read(counter), 1);
	EQUAL(fi_trywait(pair.fabric, &waited, 1), -FI_EAGAIN);
	CLOSE(counter);
	close_pair(&pair);
}

CASE(a_poll_set_leaves_a_signal_for_the_sleeper)
{
	struct pair pair = open_pair((struct wishes){ .cq.wait_obj = FI_WAIT_UNSPEC });
	struct fi_cq_tagged_entry entry;
	struct fid_poll *polls;
	void *news;

	OK(fi_poll_open(pair.a.domain, &(struct fi_poll_attr){ 0 }, &polls));
	OK(fi_poll_add(polls, &pair.a.cq->fid, 0));
	OK(fi_cq_signal(pair.a.cq));
	EQUAL(fi_poll(polls, &news, 1), 0);
	EQUAL(fi_cq_sread(pair.a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
	CLOSE(polls);
	close_pair(&pair);
}

static atomic_bool woken;

static void take_signal(int number)
{
	(void) number;
}

static void *keep_signalling(void *sleeper)
{
	for (; !woken; usleep(5000))
		pthread_kill(*(pthread_t *) sleeper, SIGUSR1);
	return NULL;
}

CASE(a_signal_handler_ends_the_sleep_of_a_queue_but_not_of_a_counter)
{
	struct pair pair = open_pair((struct wishes){ .cq.wait_obj = FI_WAIT_UNSPEC });
	pthread_t sleeper = pthread_self(), signaller;
	struct fi_cq_tagged_entry entry;
	struct fid_eq *eq;
	uint32_t kind;

	OK(fi_eq_open(pair.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = take_signal }, NULL));
	OK(pthread_create(&signaller, NULL, keep_signalling, &sleeper));
	EQUAL(fi_cq_sread(pair.a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
	EQUAL(fi_eq_sread(eq, &kind, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
	EQUAL(fi_cntr_wait(pair.a.transmitted, 1, 50), -FI_ETIMEDOUT);
	woken = true;
	OK(pthread_join(signaller, NULL));
	CLOSE(eq);
	close_pair(&pair);
}

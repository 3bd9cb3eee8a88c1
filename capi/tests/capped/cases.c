/* Calls under a memory cap. They have a program of their own, since valgrind needs the memory too.
 * ROOM_MIB sets what the cap leaves. */

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../harness.h"

enum { MOST = 1 << 20 };

static void *opened[MOST];

static void cap(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	struct rlimit limit;
	size_t pages;

	EQUAL(fscanf(file, "%zu", &pages), 1);
	fclose(file);
	OK(getrlimit(RLIMIT_AS, &limit));
	limit.rlim_cur = pages * getpagesize() + (atol(getenv("ROOM_MIB") ?: "2") << 20);
	OK(setrlimit(RLIMIT_AS, &limit));
}

/* A case in a process of its own. */
#define CAPPED(only, name) \
	static void name##_body(void); \
	CASE_ON(only, name) \
	{ \
		int status; \
		if (!fork()) { \
			alarm(60); \
			name##_body(); \
			_exit(0); \
		} \
		wait(&status); \
		EQUAL(status, 0); \
	} \
	static void name##_body(void)

/* Makes `opened[i]` until that is refused, frees them all, and makes one more. */
#define UNTIL_REFUSED(make, release) \
	do { \
		int i = 0, status; \
		cap(); \
		while (!(status = (make))) \
			HOLDS(++i < MOST); \
		EQUAL(status, -FI_ENOMEM); \
		HOLDS(i > 0); \
		while (i--) \
			release(opened[i]); \
		i = 0; \
		OK(make); \
	} while (0)

#define OUT ((void *) &opened[i])

static void close_one(void *object)
{
	OK(fi_close(object));
}

CAPPED("shm", copies_of_an_info)
{
	struct fi_info *info = offer_for(CURRENT, hints_for(FI_EP_RDM, FI_MSG));

	UNTIL_REFUSED((opened[i] = fi_dupinfo(info)) ? 0 : -FI_ENOMEM, fi_freeinfo);
}

CAPPED("shm", answers_of_discovery)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);

	UNTIL_REFUSED(fi_getinfo(CURRENT, NULL, NULL, 0, hints, OUT), fi_freeinfo);
}

CAPPED(NULL, domains)
{
	struct pair pair = open_pair((struct wishes){ 0 });

	UNTIL_REFUSED(fi_domain(pair.fabric, pair.info, OUT, NULL), close_one);
}

CAPPED("shm", address_vectors)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_av_attr attr = { .count = SIZE_MAX };

	UNTIL_REFUSED(fi_av_open(pair.a.domain, &attr, OUT, NULL), close_one);
}

CAPPED("tcp", sets_of_addresses)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_av_set_attr attr = { .count = SIZE_MAX, .flags = FI_UNIVERSE };

	EQUAL(fi_av_insertsym(pair.a.av, "127.1.0.1", 100, "5000", 5, NULL, 0, NULL), 500);
	UNTIL_REFUSED(fi_av_set(pair.a.av, &attr, OUT, NULL), close_one);
}

CAPPED("shm", a_range_of_addresses_stops_where_memory_ends)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	const char *first = "a-long-name-that-fills-the-vector-sooner-00000000";

	cap();
	int count = fi_av_insertsym(pair.a.av, first, 90000000, NULL, 1, NULL, 0, NULL);
	HOLDS(count > 1000 && count < 90000000);
	EQUAL(fi_av_insertsvc(pair.a.av, "a-long-name-that-fills-the-vector-sooner-99999999", NULL,
			      NULL, 0, NULL), -FI_ENOMEM);
}

CAPPED("shm", lengths_that_no_memory_holds)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_info hints = { .src_addr = opened, .src_addrlen = SIZE_MAX / 4 }, *info;

	cap();
	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, &hints, &info), -FI_ENOMEM);
	HOLDS(!info && !fi_dupinfo(&hints));
	EQUAL(fi_eq_write(pair.a.eq, FI_NOTIFY, opened, SIZE_MAX / 4, 0), -FI_ENOMEM);
	EQUAL(fi_eq_write(pair.a.eq, FI_NOTIFY, opened, 64, 0), 64);
}

/* What the C tests share: a list of cases, checks, and two endpoints joined in one process. */

#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_collective.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_trigger.h>
#include <rdma/fi_xpu.h>

#define CURRENT FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { SECONDS_PER_CASE = 60 };

/* The provider under test, and this program's file. */
extern const char *provider, *program_path;

/* What the program does when a case has started it with PROVIDER --role NAME, if any case does. */
_Noreturn void play_role(const char *name) __attribute__((weak));

/* Starts the program afresh in that role, and waits for it to succeed. */
void run_role(const char *name);
_Noreturn void poll_under_signals(void);

void add_case(const char *name, const char *only, void (*run)(void));

/* A case that runs on one provider, or with NULL on each. */
#define CASE_ON(only, name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) \
	{ \
		add_case(#name, only, name); \
	} \
	static void name(void)
#define CASE(name) CASE_ON(NULL, name)

void check_equal(long long got, long long wanted, const char *text, const char *file, int line);

#define EQUAL(got, wanted) \
	check_equal((long long) (got), (long long) (wanted), #got, __FILE__, __LINE__)
#define OK(...) EQUAL((__VA_ARGS__), 0)
#define HOLDS(condition) EQUAL(!!(condition), 1)
#define CLOSE(object) OK(fi_close(&(object)->fid))

/* Drives both sides until the condition holds. The alarm that main sets ends a case that hangs. */
#define UNTIL(pair, condition) \
	while (!(condition)) \
	drive(pair)
#define POST(pair, ...) \
	do { \
		ssize_t status; \
		UNTIL(pair, (status = (__VA_ARGS__)) != -FI_EAGAIN); \
		check_equal(status, 0, #__VA_ARGS__, __FILE__, __LINE__); \
	} while (0)

struct side {
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_eq *eq;
	struct fid_cntr *transmitted;
	struct fid_ep *ep;
	fi_addr_t self, peer;
};

struct pair {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct side a, b;
};

/* Zero chooses the newest API, messages of both kinds, and a tagged queue that is only polled. */
struct wishes {
	uint32_t version;
	uint64_t caps, bind_flags;
	enum fi_threading threading;
	enum fi_progress progress;
	struct fi_cq_attr cq;
};

/* Hints for the provider under test, on loopback. */
struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps);
struct fi_info *offer_for(uint32_t version, struct fi_info *hints);

struct pair open_pair(struct wishes wishes);
void close_pair(struct pair *pair);
void drive(struct pair *pair);

/* The side's next entry, which must be a success. */
struct fi_cq_tagged_entry completion(struct pair *pair, struct side *side);
/* The side's next entry, which must be a failure. */
struct fi_cq_err_entry failure(struct pair *pair, struct side *side);

/* c-tests PROVIDER [CASE]: runs the cases, and stops at the first check that fails. */

#include <sched.h>
#include <unistd.h>

#include "harness.h"

const char *provider, *program_path;

static struct {
	const char *name, *only;
	void (*run)(void);
} cases[100];
static size_t case_count;

void add_case(const char *name, const char *only, void (*run)(void))
{
	HOLDS(case_count < COUNT(cases));
	cases[case_count].name = name;
	cases[case_count].only = only;
	cases[case_count++].run = run;
}

void check_equal(long long got, long long wanted, const char *text, const char *file, int line)
{
	if (got == wanted)
		return;
	printf("FAILED\n%s:%d: %s gave %lld, not %lld\n", file, line, text, got, wanted);
	_exit(1);
}

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps;
	hints->ep_attr->type = type;
	hints->fabric_attr->prov_name = strdup(provider);
	return hints;
}

struct fi_info *offer_for(uint32_t version, struct fi_info *hints)
{
	struct fi_info *info;
	OK(fi_getinfo(version, NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	return info;
}

static void open_side(struct pair *pair, struct side *side, struct wishes *wishes)
{
	struct fi_av_attr av = { .type = FI_AV_TABLE };
	struct fi_cntr_attr counter = { .wait_obj = FI_WAIT_UNSPEC };

	OK(fi_domain(pair->fabric, pair->info, &side->domain, NULL));
	OK(fi_eq_open(pair->fabric, &(struct fi_eq_attr){ 0 }, &side->eq, NULL));
	OK(fi_domain_bind(side->domain, &side->eq->fid, 0));
	OK(fi_av_open(side->domain, &av, &side->av, NULL));
	OK(fi_cq_open(side->domain, &wishes->cq, &side->cq, NULL));
	OK(fi_cntr_open(side->domain, &counter, &side->transmitted, NULL));
	OK(fi_endpoint(side->domain, pair->info, &side->ep, NULL));
	OK(fi_ep_bind(side->ep, &side->av->fid, 0));
	OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV | wishes->bind_flags));
	OK(fi_ep_bind(side->ep, &side->transmitted->fid, FI_SEND | FI_READ | FI_WRITE));
	OK(fi_enable(side->ep));
}

static fi_addr_t introduce(struct side *side, struct side *to)
{
	char name[FI_NAME_MAX];
	size_t len = sizeof name;
	fi_addr_t number;

	OK(fi_getname(&side->ep->fid, name, &len));
	EQUAL(fi_av_insert(to->av, name, 1, &number, 0, NULL), 1);
	return number;
}

struct pair open_pair(struct wishes wishes)
{
	struct pair pair;
	struct fi_info *hints = hints_for(FI_EP_RDM, wishes.caps ?: FI_MSG | FI_TAGGED);

	hints->domain_attr->threading = wishes.threading;
	hints->domain_attr->progress = wishes.progress;
	wishes.cq.format = wishes.cq.format ?: FI_CQ_FORMAT_TAGGED;
	pair.info = offer_for(wishes.version ?: CURRENT, hints);
	OK(fi_fabric(pair.info->fabric_attr, &pair.fabric, NULL));
	open_side(&pair, &pair.a, &wishes);
	open_side(&pair, &pair.b, &wishes);
	pair.a.self = introduce(&pair.a, &pair.a);
	pair.b.peer = introduce(&pair.a, &pair.b);
	pair.a.peer = introduce(&pair.b, &pair.a);
	pair.b.self = introduce(&pair.b, &pair.b);
	return pair;
}

static void close_side(struct side *side)
{
	CLOSE(side->ep);
	CLOSE(side->transmitted);
	CLOSE(side->cq);
	CLOSE(side->av);
	CLOSE(side->domain);
	CLOSE(side->eq);
}

void close_pair(struct pair *pair)
{
	close_side(&pair->a);
	close_side(&pair->b);
	CLOSE(pair->fabric);
	fi_freeinfo(pair->info);
}

void drive(struct pair *pair)
{
	fi_cq_read(pair->a.cq, NULL, 0);
	fi_cq_read(pair->b.cq, NULL, 0);
	/* valgrind runs one thread at a time, and the library has one of its own. */
	sched_yield();
}

struct fi_cq_tagged_entry completion(struct pair *pair, struct side *side)
{
	struct fi_cq_tagged_entry entry = { 0 };
	ssize_t count;

	UNTIL(pair, (count = fi_cq_read(side->cq, &entry, 1)) != -FI_EAGAIN);
	EQUAL(count, 1);
	return entry;
}

struct fi_cq_err_entry failure(struct pair *pair, struct side *side)
{
	struct fi_cq_err_entry entry = { 0 };
	ssize_t count;

	UNTIL(pair, (count = fi_cq_read(side->cq, &entry, 1)) != -FI_EAGAIN);
	EQUAL(count, -FI_EAVAIL);
	EQUAL(fi_cq_readerr(side->cq, &entry, 0), 1);
	return entry;
}

int main(int argc, char **argv)
{
	int ran = 0;

	if (argc < 2) {
		fprintf(stderr, "usage: %s PROVIDER [CASE]\n", argv[0]);
		return 2;
	}
	program_path = argv[0];
	provider = argv[1];
	setenv("FI_TCP_IFACE", "lo", 1);
	setbuf(stdout, NULL);
	if (play_role && argc == 4 && !strcmp(argv[2], "--role"))
		play_role(argv[3]);
	/* The system may have a libfabric of its own, which lacks this setting. */
	struct fi_param *settings;
	int count, ours = 0;
	OK(fi_getparams(&settings, &count));
	while (count--)
		ours |= !strcmp(settings[count].name, "FI_PEER_TIMEOUT");
	fi_freeparams(settings);
	HOLDS(ours);

	for (size_t i = 0; i < case_count; i++) {
		if ((cases[i].only && strcmp(cases[i].only, provider)) ||
				(argc > 2 && strcmp(cases[i].name, argv[2])))
			continue;
		printf("%s: %s ... ", provider, cases[i].name);
		alarm(SECONDS_PER_CASE);
		cases[i].run();
		puts("ok");
		ran++;
	}
	HOLDS(ran > 0);
	return 0;
}

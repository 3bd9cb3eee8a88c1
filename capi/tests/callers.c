/* Calls from where programs make them without a thought: signal handlers, and user-level threads. */

#include "harness.h"

#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>

static struct pair pair;
static volatile sig_atomic_t refused, is_last;

/* As GASNet does on SIGTERM. */
static void poll_and_leave(int number)
{
	struct fi_cq_tagged_entry entry;

	(void) number;
	if (!is_last) {
		/* No message is under way, and a signal fails only if a call was interrupted. */
		EQUAL(fi_cq_read(pair.a.cq, &entry, 1), -FI_EAGAIN);
		int status = fi_cq_signal(pair.a.cq);
		HOLDS(status == 0 || status == -FI_EAGAIN);
		refused += status != 0;
	} else if (fi_cq_signal(pair.a.cq) == -FI_EAGAIN) {
		close_pair(&pair);
		exit(0);
	}
}

static void exchange(void)
{
	char room[8];

	OK(fi_recv(pair.b.ep, room, sizeof room, NULL, FI_ADDR_UNSPEC, NULL));
	POST(&pair, fi_inject(pair.a.ep, "weft", 5, pair.a.peer));
	EQUAL(completion(&pair, &pair.b).len, 5);
	OK(strcmp(room, "weft"));
}

_Noreturn void poll_under_signals(void)
{
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } }, never = { 0 };

	pair = open_pair((struct wishes){ 0 });
	exchange();
	OK(sigaction(SIGPROF, &(struct sigaction){ .sa_handler = poll_and_leave }, NULL));
	OK(setitimer(ITIMER_PROF, &often, NULL));
	while (refused < 20)
		fi_cq_read(pair.a.cq, NULL, 0);
	OK(setitimer(ITIMER_PROF, &never, NULL));
	exchange();
	is_last = 1;
	OK(setitimer(ITIMER_PROF, &often, NULL));
	for (;;)
		fi_cq_read(pair.a.cq, NULL, 0);
}

CASE(a_signal_handler_can_poll_close_and_exit)
{
	run_role("interrupted");
}

static void open_and_close(void)
{
	pair = open_pair((struct wishes){ 0 });
	close_pair(&pair);
}

/* The data path of an optimised build fits too, which this one need not be. */
CASE(setting_up_fits_a_small_stack)
{
	enum { SMALL = 16 << 10, UNTOUCHED = 0x5a };
	static char stack[64 * SMALL];
	ucontext_t outer, inner;

	memset(stack, UNTOUCHED, sizeof stack);
	OK(getcontext(&inner));
	inner.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof stack };
	inner.uc_link = &outer;
	makecontext(&inner, open_and_close, 0);
	OK(swapcontext(&outer, &inner));
	for (size_t place = 0; place < sizeof stack - SMALL; place++)
		EQUAL(stack[place], UNTOUCHED);
}

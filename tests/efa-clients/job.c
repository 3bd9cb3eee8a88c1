/* efa-clients [CASE...]: runs the cases, or all of them, beside the emulated EFA. */

#include "job.h"

#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gpu.h"

enum { SECONDS_PER_CASE = 60 };

int rank;

static struct job_case {
	const char *name;
	void (*run)(void);
} cases[32];
static size_t case_count;
static int channel;
static pid_t other;

void add_case(const char *name, void (*run)(void))
{
	HOLDS(case_count < COUNT(cases));
	cases[case_count++] = (struct job_case){ name, run };
}

void fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	printf("rank %d: ", rank);
	vprintf(format, arguments);
	printf("\n");
	_exit(1);
}

void check_equal(long long got, long long wanted, const char *text, const char *file, int line)
{
	if (got != wanted)
		fail("%s:%d: %s gave %lld, not %lld", file, line, text, got, wanted);
}

void swap(const void *mine, void *theirs, size_t len, void (*idle)(void))
{
	EQUAL(send(channel, mine, len, MSG_NOSIGNAL), len);
	while (idle && poll(&(struct pollfd){ channel, POLLIN, 0 }, 1, 0) == 0)
		idle();
	EQUAL(recv(channel, theirs, len, 0), len);
}

void stop_other(void)
{
	int status;

	OK(kill(other, SIGSTOP));
	EQUAL(waitpid(other, &status, WUNTRACED), other);
	HOLDS(WIFSTOPPED(status));
}

void continue_other(void)
{
	OK(kill(other, SIGCONT));
}

static bool succeeds(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	if (WIFSIGNALED(status))
		printf("a rank ended by: %s\n", strsignal(WTERMSIG(status)));
	return status == 0;
}

/* Rank 0 is the parent of rank 1, so that it can see it stop. */
static _Noreturn void run_ranks(const struct job_case *job)
{
	int ends[2];

	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	HOLDS((other = fork()) >= 0);
	rank = other == 0;
	channel = ends[rank];
	close(ends[!rank]);
	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	alarm(SECONDS_PER_CASE);
	open_gpu(rank);
	job->run();
	exit(rank == 0 && !succeeds(other));
}

static bool is_chosen(const char *name, char **chosen)
{
	for (char **each = chosen; *each; each++)
		if (!strcmp(*each, name))
			return true;
	return !*chosen;
}

int main(int, char **arguments)
{
	int passed = 0, failed = 0;

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (struct job_case *job = cases; job < cases + case_count; job++) {
		if (!is_chosen(job->name, arguments + 1))
			continue;
		pid_t first = fork();
		HOLDS(first >= 0);
		if (first == 0)
			run_ranks(job);
		bool ok = succeeds(first);
		printf("%s ... %s\n", job->name, ok ? "ok" : "FAILED");
		++*(ok ? &passed : &failed);
	}
	printf("efa-clients: %d passed, %d failed\n", passed, failed);
	return failed || !passed;
}

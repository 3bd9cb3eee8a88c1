/* Programs that use the library while they exit. Each is this program, started afresh, so that its
 * exit handler is older than the library's first use. */

#include "harness.h"

#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

/* Injects of the longest kind, and more of them than the byte window holds. */
enum { LENGTH = 4096, MESSAGES = 300 };

/* The two pipes on which the program and its peer exchange their addresses. */
enum { FROM_PEER = 100, TO_PEER };

/* Before the name of a role, it names the peer of that role. */
#define FACING "facing-"

static const char *role;
static struct pair program;
static fi_addr_t peer;

static fi_addr_t meet(struct side *side, int from, int to)
{
	char name[FI_NAME_MAX] = { 0 };
	size_t len = sizeof name;
	fi_addr_t number;

	OK(fi_getname(&side->ep->fid, name, &len));
	EQUAL(write(to, name, sizeof name), sizeof name);
	EQUAL(read(from, name, sizeof name), sizeof name);
	EQUAL(fi_av_insert(side->av, name, 1, &number, 0, NULL), 1);
	return number;
}

static void finalize(void)
{
	char payload[LENGTH];

	OK(fi_recv(program.a.ep, payload, LENGTH, NULL, FI_ADDR_UNSPEC, NULL));
	EQUAL(completion(&program, &program.a).len, 4);
	OK(memcmp(payload, "weft", 4));
	for (int number = 0; number < MESSAGES; number++) {
		memset(payload, number, LENGTH);
		POST(&program, fi_inject(program.a.ep, payload, LENGTH, peer));
	}
	close_pair(&program);
}

__attribute__((destructor)) static void finalize_in_a_destructor(void)
{
	if (role && !strcmp(role, "destructor"))
		finalize();
}

static void exit_at_once(int number)
{
	(void) number;
	exit(0);
}

static _Noreturn void become(const char *name)
{
	/* A child inherits no alarm, and this one survives exec. */
	alarm(SECONDS_PER_CASE);
	execl(program_path, program_path, provider, "--role", name, NULL);
	_exit(1);
}

/* Starts the program in a role, and gives its number in the side's address vector. */
static fi_addr_t start(const char *name, struct side *side, pid_t *child)
{
	int down[2], up[2];

	OK(pipe(down));
	OK(pipe(up));
	if (!(*child = fork())) {
		dup2(down[0], FROM_PEER);
		dup2(up[1], TO_PEER);
		become(name);
	}
	close(down[0]);
	close(up[1]);
	fi_addr_t number = meet(side, up[0], down[1]);
	close(down[1]);
	close(up[0]);
	return number;
}

static void await_success(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
}

/* This side is out of the library until the program has ended. */
static void nothing_is_lost(const char *name)
{
	struct pair pair = open_pair((struct wishes){ .progress = FI_PROGRESS_MANUAL });
	char payload[LENGTH], expected[LENGTH];
	pid_t child;
	fi_addr_t number = start(name, &pair.a, &child);

	POST(&pair, fi_send(pair.a.ep, "weft", 4, NULL, number, NULL));
	completion(&pair, &pair.a);
	await_success(child);
	for (int message = 0; message < MESSAGES; message++) {
		OK(fi_recv(pair.a.ep, payload, LENGTH, NULL, FI_ADDR_UNSPEC, NULL));
		EQUAL(completion(&pair, &pair.a).len, LENGTH);
		OK(memcmp(payload, memset(expected, message, LENGTH), LENGTH));
	}
	close_pair(&pair);
}

static void it_ends(const char *name)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	pid_t child;

	start(name, &pair.a, &child);
	await_success(child);
	close_pair(&pair);
}

void play_role(const char *name)
{
	if (!strcmp(name, "interrupted"))
		poll_under_signals();
	if (!strncmp(name, FACING, strlen(FACING))) {
		name += strlen(FACING);
		(strcmp(name, "signal") ? nothing_is_lost : it_ends)(name);
		exit(0);
	}
	role = name;
	if (!strcmp(role, "handler"))
		OK(atexit(finalize));
	program = open_pair((struct wishes){ .threading = FI_THREAD_SAFE });
	peer = meet(&program.a, FROM_PEER, TO_PEER);
	if (strcmp(role, "signal"))
		exit(0);

	/* The signal most likely finds it inside the library. */
	OK(sigaction(SIGVTALRM, &(struct sigaction){ .sa_handler = exit_at_once }, NULL));
	fi_cq_read(program.a.cq, NULL, 0);
	OK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){ .it_value.tv_usec = 5000 }, NULL));
	for (;;)
		fi_cq_read(program.a.cq, NULL, 0);
}

/* The peer is started afresh too, since valgrind would take seconds over its messages. */
void run_role(const char *name)
{
	pid_t child = fork();

	if (!child)
		become(name);
	await_success(child);
}

CASE(an_exit_handler_can_receive_send_and_close)
{
	run_role(FACING "handler");
}

CASE(a_destructor_can_receive_send_and_close)
{
	run_role(FACING "destructor");
}

CASE_ON("shm", exit_from_a_signal_handler_ends_the_process)
{
	run_role(FACING "signal");
}

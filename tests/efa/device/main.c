/* device ADAPTER...: serve the adapters that have those directories in sysfs. tests/efa/run starts it. */
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "device.h"

/* A store to a doorbell wakes nobody, so the device looks, and less often the longer nothing happens. */
#define SHORTEST_NAP (30 * MICROSECOND)
#define LONGEST_NAP (4 * MILLISECOND)
enum { IDLE_PER_NAP = 8 };

struct settings settings;

static int poller, listener, watcher;

static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* tests/efa/run has checked each, and filled in the defaults. */
static const char *setting(const char *name)
{
	MUST(getenv(name));
	return getenv(name);
}

static void read_settings(void)
{
	const char *lacks = setting("EFA_WITHOUT");

	settings = (struct settings){
		.reads = !strstr(lacks, "read"),
		.writes = !strstr(lacks, "write"),
		.unsolicited = !strstr(lacks, "unsolicited"),
		.interrupts = !strstr(lacks, "interrupts"),
		.dmabufs = !strstr(lacks, "dmabuf"),
		.seed = atol(setting("EFA_SEED")),
		.longest_rdma = atol(setting("EFA_LONGEST_RDMA")),
	};
	srandom(settings.seed);
}

static void wait_on(int fd)
{
	MUST(!epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } }));
}

static void notice_closed_files(void)
{
	_Alignas(struct inotify_event) char events[4096];
	struct inotify_event *event;

	for (ssize_t len; (len = read(watcher, events, sizeof events)) > 0;) {
		for (char *at = events; at < events + len; at += sizeof *event + event->len) {
			event = (void *)at;
			MUST(!(event->mask & IN_Q_OVERFLOW));
			/* Only contexts are watched through their directory, and so have a name. */
			if (event->len)
				context_closed(event->name);
			else
				adapters_read_controls();
		}
	}
}

static void serve(int line)
{
	struct call call;
	struct answer answer = { 0 };
	struct ucred caller;
	int given, taken = -1;

	if (receive_with(line, &call, sizeof call, &given)) {
		/* What the caller closed before it called is gone by now. */
		notice_closed_files();
		MUST(!getsockopt(line, SOL_SOCKET, SO_PEERCRED, &caller, &(socklen_t){ sizeof caller }));
		taken = command_run(&call, caller.pid, given, &answer);
		send_with(line, &answer, sizeof answer, taken);
	}
	if (given >= 0)
		close(given);
	if (taken >= 0)
		close(taken);
	close(line);
}

/* Gives whether anything happened. */
static bool sleep_and_serve(uint64_t nap)
{
	struct epoll_event events[64];
	struct timespec limit = { nap / (1000 * MILLISECOND), nap % (1000 * MILLISECOND) };
	int ready = epoll_pwait2(poller, events, 64, nap == NEVER ? NULL : &limit, NULL), line;

	for (int i = 0; i < ready; i++) {
		if (events[i].data.fd == watcher)
			notice_closed_files();
		else if (events[i].data.fd != listener)
			serve(events[i].data.fd);
		else if ((line = accept(listener, NULL, NULL)) >= 0)
			wait_on(line);
	}
	return ready > 0;
}

static uint64_t nap_after(uint64_t busy_at)
{
	uint64_t time = now(), next = network_next(), nap = (time - busy_at) / IDLE_PER_NAP;

	if (!pairs_exist())
		return NEVER;
	nap = nap < SHORTEST_NAP ? SHORTEST_NAP : nap > LONGEST_NAP ? LONGEST_NAP : nap;
	return next <= time ? 0 : next - time < nap ? next - time : nap;
}

int main(int argc, char **argv)
{
	struct rlimit files;

	read_settings();
	umask(0);
	MUST(!getrlimit(RLIMIT_NOFILE, &files));
	MUST(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ files.rlim_max, files.rlim_max }));
	MUST((poller = epoll_create1(0)) >= 0 && (watcher = inotify_init1(IN_NONBLOCK)) >= 0);
	MUST((listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0)) >= 0);
	MUST(!bind(listener, &device_address, sizeof device_address) && !listen(listener, SOMAXCONN));
	wait_on(listener);
	wait_on(watcher);
	contexts_watch(watcher);
	adapters_open(argv + 1, argc - 1, watcher);
	memory_open();

	/* The command starts when the parent returns. */
	pid_t child = fork();

	MUST(child >= 0);
	if (child)
		return 0;
	/* An adapter does not queue for a processor behind the ranks that poll it. */
	setpriority(PRIO_PROCESS, 0, -15);
	prctl(PR_SET_TIMERSLACK, MICROSECOND);

	/* A request runs a turn after it is taken, so a peer that ended before it was posted is known to be gone. */
	for (uint64_t busy_at = now();;) {
		bool is_busy = sleep_and_serve(nap_after(busy_at));

		is_busy |= network_run(now());
		is_busy |= pairs_take_sends(now());
		cqs_notify();
		if (is_busy)
			busy_at = now();
	}
}

/* threads LIBRARY: two ranks of two threads. Each pair of threads has a communicator, and so in
 * MPICH a VCI, on which it checks messages, a reduction and one-sided accesses. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 2, WINDOW = 8, ADDITIONS = 10 };

static int rank;
static struct lane {
	int number;
	MPI_Comm comm;
	MPI_Win window;
	long words[2];
	pthread_t thread;
} lanes[THREADS];

static int word(int sender, const struct lane *lane, int index)
{
	return (index * THREADS + lane->number) * 2 + sender;
}

static void exchange(struct lane *lane, int count)
{
	int *out = malloc(WINDOW * count * sizeof *out), *in = calloc(WINDOW * count, sizeof *in);
	MPI_Request requests[2 * WINDOW];
	MPI_Status statuses[2 * WINDOW];

	for (int i = 0; i < WINDOW * count; i++)
		out[i] = word(rank, lane, i);
	for (int i = 0; i < WINDOW; i++) {
		MPI_Isend(out + i * count, count, MPI_INT, !rank, 0, lane->comm, &requests[2 * i]);
		MPI_Irecv(in + i * count, count, MPI_INT, !rank, 0, lane->comm, &requests[2 * i + 1]);
	}
	/* There may be more threads than cores. */
	for (int done = 0; !done; sched_yield())
		MPI_Testall(2 * WINDOW, requests, &done, statuses);
	for (int i = 0; i < WINDOW * count; i++)
		assert(in[i] == word(!rank, lane, i));
	free(in);
	free(out);
}

static void *work(void *argument)
{
	struct lane *lane = argument;
	long mine = word(rank, lane, 1), sum, one = 1;

	for (int count = 1; count <= 1 << 18; count *= 8)
		exchange(lane, count);
	MPI_Allreduce(&mine, &sum, 1, MPI_LONG, MPI_SUM, lane->comm);
	assert(sum == word(0, lane, 1) + word(1, lane, 1));

	MPI_Win_fence(0, lane->window);
	MPI_Put(&mine, 1, MPI_LONG, !rank, 0, 1, MPI_LONG, lane->window);
	for (int i = 0; i < ADDITIONS; i++)
		MPI_Accumulate(&one, 1, MPI_LONG, !rank, 1, 1, MPI_LONG, MPI_SUM, lane->window);
	MPI_Win_fence(0, lane->window);
	assert(lane->words[0] == word(!rank, lane, 1) && lane->words[1] == ADDITIONS);
	return NULL;
}

int main(int argc, char **argv)
{
	int level;
	Dl_info loaded;

	MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	assert(level == MPI_THREAD_MULTIPLE);
	assert(dladdr(dlsym(RTLD_DEFAULT, "fi_getinfo"), &loaded) && !strcmp(loaded.dli_fname, argv[1]));

	/* MPICH deals communicators out to its VCIs in turn. A window makes one of its own. */
	for (int i = 0; i < THREADS; i++) {
		lanes[i].number = i;
		MPI_Comm_dup(MPI_COMM_WORLD, &lanes[i].comm);
	}
	for (struct lane *lane = lanes; lane < lanes + THREADS; lane++)
		MPI_Win_create(lane->words, sizeof lane->words, sizeof(long), MPI_INFO_NULL, lane->comm,
			       &lane->window);
	for (int i = 0; i < THREADS; i++)
		assert(pthread_create(&lanes[i].thread, NULL, work, &lanes[i]) == 0);
	for (int i = 0; i < THREADS; i++)
		assert(pthread_join(lanes[i].thread, NULL) == 0);
	for (int i = 0; i < THREADS; i++) {
		MPI_Win_free(&lanes[i].window);
		MPI_Comm_free(&lanes[i].comm);
	}
	MPI_Finalize();
	printf("ok rank %d\n", rank);
}

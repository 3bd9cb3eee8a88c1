/* vcis: two MPI ranks of two threads. Each pair of threads streams 8 bytes on a communicator of its
 * own, and it prints the nanoseconds for each message of a pair.
 *
 * A pair takes turns on one core, so the two threads of a rank run at once on a machine with two. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

/* The window is long enough to hide the change of turns. */
enum { THREADS = 2, WINDOW = 256, DATA = 1, ACK };
static const double WARM_SECONDS = 0.05, TIMED_SECONDS = 0.2;

static int rank;
static struct lane {
    int number;
    MPI_Comm comm;
    pthread_t thread;
    double each;
} lanes[THREADS];

static void pin(int core)
{
    cpu_set_t allowed, only;
    assert(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) >= THREADS);
    CPU_ZERO(&only);
    for (int cpu = 0; CPU_COUNT(&only) == 0; cpu++)
        if (CPU_ISSET(cpu, &allowed) && core-- == 0) CPU_SET(cpu, &only);
    assert(sched_setaffinity(0, sizeof only, &only) == 0);
}

/* MPICH's own wait would spin while the other end needs the core. */
static void await(MPI_Request *request)
{
    for (int done, tries = 1; MPI_Test(request, &done, MPI_STATUS_IGNORE), !done; tries++)
        if (tries % 2 == 0) sched_yield();
}

/* Acknowledged windows until the receiver has seen the time pass. Returns the seconds for a message. */
static double stream(MPI_Comm comm, double seconds)
{
    MPI_Request requests[WINDOW], ack;
    long words[WINDOW], messages = 0;
    double start = MPI_Wtime();
    for (int more = 1; more; messages += WINDOW) {
        for (int i = 0; i < WINDOW; i++) {
            words[i] = rank == 0 ? messages + i : -1;
            if (rank == 0) MPI_Isend(&words[i], 1, MPI_LONG, 1, DATA, comm, &requests[i]);
            else MPI_Irecv(&words[i], 1, MPI_LONG, 0, DATA, comm, &requests[i]);
        }
        for (int i = 0; i < WINDOW; i++) {
            await(&requests[i]);
            assert(words[i] == messages + i);
        }
        more = MPI_Wtime() - start < seconds;
        if (rank == 0) MPI_Irecv(&more, 1, MPI_INT, 1, ACK, comm, &ack);
        else MPI_Isend(&more, 1, MPI_INT, 0, ACK, comm, &ack);
        await(&ack);
    }
    return (MPI_Wtime() - start) / (double)messages;
}

static void *work(void *argument)
{
    struct lane *lane = argument;
    pin(lane->number);
    stream(lane->comm, WARM_SECONDS);
    lane->each = stream(lane->comm, TIMED_SECONDS);
    return NULL;
}

int main(int argc, char **argv)
{
    int level;
    double rate = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    assert(level == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* MPICH deals communicators out to its VCIs in turn. */
    for (int i = 0; i < THREADS; i++) {
        lanes[i].number = i;
        MPI_Comm_dup(MPI_COMM_WORLD, &lanes[i].comm);
    }
    for (int i = 0; i < THREADS; i++) assert(pthread_create(&lanes[i].thread, NULL, work, &lanes[i]) == 0);
    for (int i = 0; i < THREADS; i++) {
        assert(pthread_join(lanes[i].thread, NULL) == 0);
        rate += 1 / lanes[i].each;
    }
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&lanes[i].comm);
    MPI_Finalize();
    if (rank == 0) printf("%f\n", 1e9 * THREADS / rate);
    return 0;
}

/* A small parallel job on whichever libfabric it is told to load: ranks, endpoints, operations. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition))

enum { CORES = 2, MOST_NAMES = 300, NAME_SIZE = 256, WINDOW = 64, CONTEXT_BITS = 1, SECONDS_ALLOWED = 12 };

/* What the ranks share outside the fabric. */
static struct {
    atomic_long arrivals, batch, bursts;
    atomic_bool crowd_wanted, finished;
    char names[MOST_NAMES][NAME_SIZE];
} *board;

/* A rank is a process, or a thread of the only one. */
static _Thread_local int rank;
static _Thread_local long pending;
static _Thread_local struct fid_cq *cq;
static int ranks;
static bool yields, is_one_sided;
static cpu_set_t allowed;

/* Where two threads share an endpoint, a tag names its receiver, and an operation's context is the
 * count on which either thread ticks it off. */
static bool shares_endpoint;
static struct { _Alignas(128) atomic_long count; } ticks[CORES];

static struct fi_info *offer;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_ep *endpoints[MOST_NAMES];
static int endpoint_count;

/* SIGTERM, since libfabric removes its files in /dev/shm on that signal. */
static void give_up(const char *reason)
{
    dprintf(STDERR_FILENO, "%s\n", reason);
    if (rank != 0 && gettid() == getpid()) kill(getppid(), SIGTERM);
    raise(SIGTERM);
    _exit(1);
}

static void time_out(int signal)
{
    (void)signal;
    give_up("timed out");
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *memory(size_t size, int sharing)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    REQUIRE(pages != MAP_FAILED);
    return pages;
}

/* Deals the ranks out to the first two cores that the job may use. */
static void take_core(void)
{
    cpu_set_t only;
    CPU_ZERO(&only);
    for (int cpu = 0, skip = rank % CORES; CPU_COUNT(&only) == 0; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0) CPU_SET(cpu, &only);
    REQUIRE(sched_setaffinity(0, sizeof only, &only) == 0);
}

static void start_processes(int count)
{
    struct rlimit files;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &files) == 0);
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) >= CORES);
    board = memory(sizeof *board, MAP_SHARED);
    for (int child = 1; child < count && rank == 0; child++) {
        pid_t id = fork();
        REQUIRE(id >= 0);
        if (id == 0) rank = child;
    }
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    signal(SIGALRM, time_out);
    alarm(SECONDS_ALLOWED);
    take_core();
}

/* Loads the library by its path, so there is no doubt which one is measured. */
static void find_provider(const char *path, const char *provider, enum fi_threading threading, int contexts)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    if (!library) give_up(dlerror());
    __typeof__(fi_dupinfo) *duplicate = dlsym(library, "fi_dupinfo");
    __typeof__(fi_getinfo) *discover = dlsym(library, "fi_getinfo");
    __typeof__(fi_fabric) *open_fabric = dlsym(library, "fi_fabric");
    REQUIRE(duplicate && discover && open_fabric);

    struct fi_info *hints = duplicate(NULL);
    const char *node = strcmp(provider, "shm") ? "127.0.0.1" : NULL;
    hints->caps = FI_TAGGED | (is_one_sided ? FI_RMA : 0) | (contexts ? FI_NAMED_RX_CTX : 0);
    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = contexts;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = threading;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup(provider);
    REQUIRE(discover(FI_VERSION(1, 17), node, NULL, node ? FI_SOURCE : 0, hints, &offer) == 0);
    REQUIRE(open_fabric(offer->fabric_attr, &fabric, NULL) == 0);
}

static void open_queue(void)
{
    struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_TAGGED, .size = 4096 };
    REQUIRE(fi_cq_open(domain, &attr, &cq, NULL) == 0);
}

static void open_domain(void)
{
    struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
    av_attr.rx_ctx_bits = offer->ep_attr->rx_ctx_cnt > 1 ? CONTEXT_BITS : 0;
    REQUIRE(fi_domain(fabric, offer, &domain, NULL) == 0);
    open_queue();
    REQUIRE(fi_av_open(domain, &av_attr, &av, NULL) == 0);
}

/* Opens an endpoint and puts its name on the board at `place`. */
static struct fid_ep *open_endpoint(int place)
{
    struct fid_ep *ep;
    size_t length = NAME_SIZE;
    REQUIRE(fi_endpoint(domain, offer, &ep, NULL) == 0);
    REQUIRE(fi_ep_bind(ep, &av->fid, 0) == 0);
    REQUIRE(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) == 0);
    REQUIRE(fi_enable(ep) == 0);
    REQUIRE(fi_getname(&ep->fid, board->names[place], &length) == 0);
    return endpoints[endpoint_count++] = ep;
}

/* The same for a scalable endpoint. */
static struct fid_ep *open_scalable_endpoint(int place)
{
    struct fid_ep *sep;
    size_t length = NAME_SIZE;
    REQUIRE(fi_scalable_ep(domain, offer, &sep, NULL) == 0);
    REQUIRE(fi_scalable_ep_bind(sep, &av->fid, 0) == 0);
    REQUIRE(fi_enable(sep) == 0);
    REQUIRE(fi_getname(&sep->fid, board->names[place], &length) == 0);
    return endpoints[endpoint_count++] = sep;
}

/* `side` is FI_TRANSMIT or FI_RECV. */
static struct fid_ep *open_context(struct fid_ep *sep, int index, uint64_t side)
{
    struct fid_ep *ep;
    if (side == FI_RECV) REQUIRE(fi_rx_context(sep, index, NULL, &ep, NULL) == 0);
    else REQUIRE(fi_tx_context(sep, index, NULL, &ep, NULL) == 0);
    REQUIRE(fi_ep_bind(ep, &cq->fid, side) == 0);
    REQUIRE(fi_enable(ep) == 0);
    return endpoints[endpoint_count++] = ep;
}

static fi_addr_t insert(int place)
{
    fi_addr_t peer;
    REQUIRE(fi_av_insert(av, board->names[place], 1, &peer, 0, NULL) == 1);
    return peer;
}

static void progress(void)
{
    struct fi_cq_tagged_entry entries[WINDOW];
    ssize_t count = fi_cq_read(cq, entries, WINDOW);
    REQUIRE(count > 0 || count == -FI_EAGAIN);
    if (shares_endpoint) {
        for (ssize_t entry = 0; entry < count; entry++) ++*(atomic_long *)entries[entry].op_context;
        count = ticks[rank].count ? atomic_exchange(&ticks[rank].count, 0) : 0;
    }
    if (count > 0) pending -= count;
    else if (yields) sched_yield();
}

static void drain(void)
{
    while (pending > 0) progress();
}

static bool accepted(ssize_t status)
{
    REQUIRE(status == 0 || status == -FI_EAGAIN);
    if (status) progress();
    return status == 0;
}

static void receive(struct fid_ep *ep, void *buffer, size_t size, uint64_t tag)
{
    void *context = NULL;
    if (shares_endpoint) tag = 2 * tag + rank, context = &ticks[rank].count;
    while (!accepted(fi_trecv(ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, context))) {}
    pending++;
}

static void transmit(struct fid_ep *ep, fi_addr_t peer, void *buffer, size_t size, uint64_t tag)
{
    void *context = NULL;
    if (shares_endpoint) tag = 2 * tag + !rank, context = &ticks[rank].count;
    if (size <= offer->tx_attr->inject_size) {
        while (!accepted(fi_tinject(ep, buffer, size, peer, tag))) {}
    } else {
        while (!accepted(fi_tsend(ep, buffer, size, NULL, peer, tag, context))) {}
        pending++;
    }
}

/* Waits for the other ranks, and serves them meanwhile. */
static void barrier(void)
{
    static _Thread_local long expected;
    expected += ranks;
    board->arrivals++;
    while (board->arrivals < expected) progress();
}

/* Nanoseconds for each repetition, from the first batch that is long enough to time. */
static double time_each(void (*repeat)(long))
{
    double seconds = 0;
    repeat(1);
    for (long batch = 1;; batch = board->batch) {
        barrier();
        double start = now();
        repeat(batch);
        seconds = now() - start;
        if (rank == 0) board->batch = seconds < 0.06 || batch == 1 ? 2 * batch : 0;
        barrier();
        if (board->batch == 0) return seconds * 1e9 / (double)batch;
    }
}

/* Private and shared memory that this process has resident, in KiB. Code is left out. */
static double resident(void)
{
    char line[256];
    double total = 0, part;
    FILE *status = fopen("/proc/self/status", "r");
    REQUIRE(status);
    while (fgets(line, sizeof line, status))
        if (sscanf(line, "RssAnon: %lf", &part) == 1 || sscanf(line, "RssShmem: %lf", &part) == 1)
            total += part;
    fclose(status);
    return total;
}

static void finish(void)
{
    int status;
    while (endpoint_count > 0) REQUIRE(fi_close(&endpoints[--endpoint_count]->fid) == 0);
    while (wait(&status) > 0) REQUIRE(status == 0);
}

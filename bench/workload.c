/* workload LIBRARY PROVIDER EXPERIMENT [NAME=NUMBER...]: one experiment on one libfabric.so.1.
 * It prints its figures on one line; bench/src/experiments.rs says what they are. */
#include "job.h"
#include <netinet/in.h>
#include <rdma/fi_rma.h>

enum { DATA = 1, ACK, GREETING, UNMATCHED };
enum { PAGE = 64 << 10, STRIDE = 3 * PAGE };

/* Receives are posted on `inbox`, which is `ep` unless the two are contexts. */
static _Thread_local struct fid_ep *ep, *inbox;
static _Thread_local fi_addr_t next;
static _Thread_local char *outgoing, *incoming, stamp, scrap[8];
static size_t size, span;
static bool both_ways;
static char **settings;

static long setting(const char *name, long otherwise)
{
    size_t length = strlen(name);
    for (char **word = settings; *word; word++)
        if (!strncmp(*word, name, length) && (*word)[length] == '=') return atol(*word + length + 1);
    return otherwise;
}

static void ping_pong(long count)
{
    while (count--) {
        outgoing[0] = ++stamp;
        receive(inbox, incoming, size, DATA);
        if (rank == 0) transmit(ep, next, outgoing, size, DATA);
        drain();
        REQUIRE(incoming[0] == stamp);
        if (rank == 1) transmit(ep, next, outgoing, size, DATA);
        drain();
    }
}

/* Acknowledged windows, through buffers that move on by one message within `span` bytes. */
static void stream(long windows)
{
    static _Thread_local size_t offset;
    bool sends = rank == 0 || both_ways, receives = rank == 1 || both_ways;
    while (windows--) {
        size_t last = 0;
        stamp++;
        if (sends) receive(inbox, scrap, 1, ACK);
        for (int message = 0; message < WINDOW; message++) {
            last = offset;
            offset = offset + size < span ? offset + size : 0;
            if (receives) receive(inbox, incoming + last, size, DATA);
            if (sends) outgoing[last] = stamp, transmit(ep, next, outgoing + last, size, DATA);
        }
        if (receives) {
            /* The peer's acknowledgement may be what has come, so this can be one message early. */
            while (pending > sends) progress();
            transmit(ep, next, scrap + 1, 1, ACK);
        }
        drain();
        REQUIRE(!receives || incoming[last] == stamp);
    }
}

/* A window of writes to scattered pages, each a region of its own, and then a notification. */
static void batch(long count)
{
    while (count--) {
        stamp++;
        if (rank == 1) receive(ep, scrap, 0, DATA);
        for (int page = 0; page < WINDOW && rank == 0; page++) {
            struct iovec local = { outgoing + page * STRIDE, PAGE };
            struct fi_rma_iov remote = { .len = PAGE, .key = page };
            struct fi_msg_rma write = { &local, NULL, 1, next, &remote, 1, NULL, 0 };
            outgoing[page * STRIDE] = stamp;
            while (!accepted(fi_writemsg(ep, &write, FI_DELIVERY_COMPLETE | (page + 1 < WINDOW ? FI_MORE : 0)))) {}
            pending++;
        }
        drain();
        if (rank == 0) transmit(ep, next, scrap, 0, DATA);
    }
}

static double time_batches(void)
{
    struct fid_mr *regions[WINDOW];
    for (int page = 0; page < WINDOW; page++)
        REQUIRE(fi_mr_reg(domain, incoming + page * STRIDE, PAGE, FI_REMOTE_WRITE, 0, page, 0, &regions[page], NULL) == 0);
    barrier();
    double each = time_each(batch);
    for (int page = 0; page < WINDOW; page++) {
        REQUIRE(fi_close(&regions[page]->fid) == 0);
        REQUIRE(rank == 0 || incoming[page * STRIDE] == stamp);
    }
    return each;
}

static void ring(long steps)
{
    while (steps--) {
        outgoing[0] = ++stamp;
        receive(ep, incoming, size, DATA);
        transmit(ep, next, outgoing, size, DATA);
        drain();
        REQUIRE(incoming[0] == stamp);
    }
}

/* A few sends, after which their sender stays out of the library until all have arrived. */
static void burst(long count)
{
    long messages = setting("messages", 4);
    while (count--) {
        long arrived = board->bursts;
        for (long message = 0; message < messages; message++) {
            if (rank == 0) transmit(ep, next, outgoing, size, DATA);
            else receive(ep, incoming, size, DATA);
        }
        if (rank == 1) drain(), board->bursts++;
        while (rank == 0 && board->bursts == arrived) {}
        progress();
    }
}

/* The third process: endpoints that exchange messages with both ranks, and then fall silent. */
static void be_crowd(int members, long messages)
{
    while (!board->crowd_wanted) usleep(5000);
    fi_addr_t pair[2] = { insert(0), insert(1) };
    for (int member = 0; member < members; member++) open_endpoint(2 + member);
    board->crowd_wanted = false;
    for (int member = 0; member < members; member++) {
        for (long message = 0; message < messages; message++) {
            for (int host = 0; host < 2; host++) {
                receive(endpoints[member], scrap, sizeof scrap, GREETING);
                transmit(endpoints[member], pair[host], outgoing, sizeof scrap, GREETING);
            }
        }
        drain();
    }
    while (!board->finished) usleep(20000);
}

static void meet_crowd(int members, long messages)
{
    yields = true;
    if (rank == 0) board->crowd_wanted = true;
    barrier();
    while (board->crowd_wanted) usleep(1000);
    for (int member = 0; member < members; member++) {
        fi_addr_t peer = insert(2 + member);
        for (long message = 0; message < messages; message++) {
            receive(ep, scrap, sizeof scrap, GREETING);
            drain();
            transmit(ep, peer, outgoing, sizeof scrap, GREETING);
        }
    }
    barrier();
    yields = false;
}

static void clutter(long posted, long unexpected)
{
    for (long entry = 0; entry < posted; entry++) receive(ep, scrap, 1, UNMATCHED + entry);
    pending -= posted;
    for (long entry = 0; entry < unexpected; entry++) transmit(ep, next, scrap, 1, UNMATCHED + entry);
}

/* Nanoseconds for each address from `first` up to `end`. None of them is ever contacted. */
static double insert_addresses(uint32_t first, uint32_t end)
{
    double start = now();
    for (uint32_t host = first; host < end; host++) {
        struct sockaddr_in address = { AF_INET, htons(1), { htonl(0x7f100000 + host) }, { 0 } };
        fi_addr_t peer;
        REQUIRE(fi_av_insert(av, &address, 1, &peer, 0, NULL) == 1);
    }
    return (now() - start) * 1e9 / (end - first);
}

/* What a thread that is a rank starts with, and what it measures. */
struct seat {
    int rank;
    struct fid_cq *cq;
    struct fid_ep *ep, *inbox;
    fi_addr_t next;
    bool streams;
    double each;
};

static void *be_thread(void *argument)
{
    struct seat *seat = argument;
    rank = seat->rank, cq = seat->cq, ep = seat->ep, inbox = seat->inbox, next = seat->next;
    take_core();
    outgoing = memory(span, MAP_PRIVATE);
    incoming = memory(span, MAP_PRIVATE);
    seat->each = seat->streams ? time_each(stream) / WINDOW : time_each(ping_pong) / 2;
    return NULL;
}

/* Latency or a stream between two threads of one domain, in place of two processes. */
static double between_threads(const char *library, const char *provider, bool streams)
{
    struct seat seats[2];
    pthread_t other;
    int contexts = setting("contexts", 0);
    shares_endpoint = setting("endpoints", 2) == 1;
    start_processes(1);
    find_provider(library, provider, shares_endpoint ? FI_THREAD_SAFE : FI_THREAD_COMPLETION, contexts);
    open_domain();
    struct fid_ep *sep = contexts ? open_scalable_endpoint(0) : NULL;
    for (int place = 0; place < 2; place++) {
        if (place == 1 && !shares_endpoint) open_queue();
        if (sep) ep = open_context(sep, place, FI_TRANSMIT), inbox = open_context(sep, place, FI_RECV);
        else if (place == 0 || !shares_endpoint) ep = inbox = open_endpoint(place);
        seats[place] = (struct seat){ .rank = place, .cq = cq, .ep = ep, .inbox = inbox, .streams = streams };
    }
    fi_addr_t first = insert(0);
    seats[0].next = sep ? fi_rx_addr(first, 1, CONTEXT_BITS) : shares_endpoint ? first : insert(1);
    seats[1].next = first;
    REQUIRE(pthread_create(&other, NULL, be_thread, &seats[1]) == 0);
    be_thread(&seats[0]);
    REQUIRE(pthread_join(other, NULL) == 0);
    finish();
    return seats[0].each;
}

int main(int argc, char **argv)
{
    REQUIRE(argc >= 4);
    const char *experiment = argv[3];
    settings = argv + 4;
    size = setting("size", 8);
    is_one_sided = !strcmp(experiment, "batch");
    span = setting("span", is_one_sided ? WINDOW * STRIDE : size);
    both_ways = setting("both", 0);
    ranks = setting("ranks", 2);
    yields = ranks > CORES;
    int crowd = setting("crowd", 0);
    long messages = setting("messages", 1);
    REQUIRE(ranks + crowd <= MOST_NAMES);

    if (setting("threads", 0)) {
        printf("%f\n", between_threads(argv[1], argv[2], !strcmp(experiment, "stream")));
        return 0;
    }
    start_processes(ranks + (crowd > 0));
    outgoing = memory(span, MAP_PRIVATE);
    incoming = memory(span, MAP_PRIVATE);
    find_provider(argv[1], argv[2], setting("safe", 0) ? FI_THREAD_SAFE : FI_THREAD_DOMAIN, 0);
    double bare = resident();
    open_domain();
    if (rank == ranks) {
        yields = true;
        be_crowd(crowd, messages);
        finish();
        return 0;
    }
    ep = inbox = open_endpoint(rank);
    barrier();
    next = insert((rank + 1) % ranks);
    if (ranks > 2) insert((rank + ranks - 1) % ranks);
    barrier();

    char figures[128];
    if (!strcmp(experiment, "latency")) {
        sprintf(figures, "%f", time_each(ping_pong) / 2);
    } else if (!strcmp(experiment, "stream")) {
        sprintf(figures, "%f", time_each(stream) / WINDOW / (1 + both_ways));
    } else if (is_one_sided) {
        sprintf(figures, "%f", time_batches());
    } else if (!strcmp(experiment, "ring")) {
        sprintf(figures, "%f", time_each(ring));
    } else if (!strcmp(experiment, "burst")) {
        ping_pong(100);
        sprintf(figures, "%f", time_each(burst));
    } else if (!strcmp(experiment, "growth")) {
        double alone = time_each(ping_pong) / 2;
        if (crowd) meet_crowd(crowd, messages);
        clutter(setting("posted", 0), setting("unexpected", 0));
        double loaded = time_each(ping_pong) / 2;
        sprintf(figures, "%f %f", loaded, loaded / alone);
    } else if (!strcmp(experiment, "memory")) {
        ping_pong(10000);
        double alone = resident();
        meet_crowd(crowd, messages);
        sprintf(figures, "%f %f", alone - bare, (resident() - alone) / crowd);
    } else {
        REQUIRE(!strcmp(experiment, "addresses"));
        double before = resident(), tenth = insert_addresses(0, 100000);
        double each = (tenth + 9 * insert_addresses(100000, 1000000)) / 10;
        sprintf(figures, "%f %f %f", (resident() - before) * 1024 / 1e6, each, each / tenth);
    }
    barrier();
    board->finished = true;
    finish();
    if (rank == 0) puts(figures);
    return 0;
}

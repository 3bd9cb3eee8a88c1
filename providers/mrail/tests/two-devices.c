/* Two endpoints of ofi_mrail move 1 MiB in each way that there is, and then a long write during
 * which a rail loses its address. The buffers are PROT_NONE meanwhile, so a copy would crash.
 * two-devices sets up the rails: rxe0, and rxe1 on the interface rail1. */
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

enum { MIB = 1 << 20, LONGEST = 32 * MIB, PACKET = 4096 };
enum way { WRITE, READ, SEND };

static struct side {
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_mr *mr;
    unsigned *words;
    fi_addr_t peer;
} sides[2];

static void require(int holds, const char *otherwise)
{
    if (holds) return;
    fprintf(stderr, "two-devices: %s\n", otherwise);
    exit(1);
}

#define CHECK(call) require((call) >= 0, #call " failed")

static void open_side(struct side *side, struct fi_info *info)
{
    uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &side->cq, NULL));
    CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &side->av, NULL));
    CHECK(fi_endpoint(domain, info, &side->ep, NULL));
    CHECK(fi_ep_bind(side->ep, &side->av->fid, 0));
    CHECK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_enable(side->ep));
    side->words = mmap(NULL, LONGEST, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(fi_mr_reg(domain, side->words, LONGEST, access, 0, 0, 0, &side->mr, NULL));
}

/* Polls both sides once, and counts their completions. */
static int poll_both(void)
{
    int count = 0;
    for (int i = 0; i < 2; i++) {
        struct fi_cq_err_entry failure = { 0 };
        ssize_t read = fi_cq_read(sides[i].cq, &(struct fi_cq_entry){ 0 }, 1);
        if (read == -FI_EAVAIL) fi_cq_readerr(sides[i].cq, &failure, 0);
        require(read == 1 || read == -FI_EAGAIN, fi_strerror(failure.err));
        count += read == 1;
    }
    usleep(100);
    return count;
}

static long packets_sent(int device)
{
    char path[96];
    long count;
    sprintf(path, "/sys/class/infiniband/rxe%d/ports/1/hw_counters/sent_pkts", device);
    FILE *file = fopen(path, "r");
    require(file && fscanf(file, "%ld", &count) == 1, "a device has no counter");
    fclose(file);
    return count;
}

/* Setting an interface's address to zero removes it. */
static void cut_rail(void)
{
    struct ifreq request = { .ifr_name = "rail1", .ifr_addr.sa_family = AF_INET };
    CHECK(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFADDR, &request));
}

static void protect(int rights)
{
    for (int i = 0; i < 2; i++) CHECK(mprotect(sides[i].words, LONGEST, rights));
}

/* Each device must send at least these shares of the payload, in per cent. With none, it may be copied. */
static void move(const char *name, enum way way, size_t len, int cuts, const int least[2])
{
    static unsigned round;
    struct side *ours = &sides[0], *theirs = &sides[1];
    void *descriptor = fi_mr_desc(ours->mr);
    uint64_t address = (uintptr_t)theirs->words, key = fi_mr_key(theirs->mr);
    long before[2] = { packets_sent(0), packets_sent(1) };

    round++;
    for (size_t i = 0; i < len / sizeof round; i++) sides[way == READ].words[i] = 8 * i + round;
    if (least) protect(PROT_NONE);
    if (way == WRITE) CHECK(fi_write(ours->ep, ours->words, len, descriptor, ours->peer, address, key, NULL));
    if (way == READ) CHECK(fi_read(ours->ep, ours->words, len, descriptor, ours->peer, address, key, NULL));
    if (way == SEND) {
        CHECK(fi_recv(theirs->ep, theirs->words, len, fi_mr_desc(theirs->mr), FI_ADDR_UNSPEC, NULL));
        CHECK(fi_send(ours->ep, ours->words, len, descriptor, ours->peer, NULL));
    }
    if (cuts) cut_rail();
    for (int left = way == SEND ? 2 : 1; left > 0;) left -= poll_both();
    protect(PROT_READ | PROT_WRITE);
    require(!memcmp(ours->words, theirs->words, len), "the bytes differ");

    long shares[2];
    for (int i = 0; i < 2; i++) shares[i] = (packets_sent(i) - before[i]) * PACKET * 100 / len;
    printf("%s: rxe0 sent %ld%% of it, and rxe1 %ld%%\n", name, shares[0], shares[1]);
    require(!least || (shares[0] >= least[0] && shares[1] >= least[1]), "a device sent less than its share");
}

int main(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("ofi_mrail");
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    require(info->domain_attr->mr_mode & FI_MR_PROV_KEY, "the offer lacks the rails' registration mode");
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts(info->domain_attr->name);

    for (int i = 0; i < 2; i++) open_side(&sides[i], info);
    for (int i = 0; i < 2; i++) {
        char name[64];
        CHECK(fi_getname(&sides[!i].ep->fid, name, &(size_t){ sizeof name }));
        require(fi_av_insert(sides[i].av, name, 1, &sides[i].peer, 0, NULL) == 1, "fi_av_insert failed");
    }
    move("the first write", WRITE, MIB, 0, (int[]){ 50, 50 });
    move("a read", READ, MIB, 0, (int[]){ 50, 50 });
    move("a message", SEND, MIB, 0, (int[]){ 50, 50 });
    move("a write that loses a rail", WRITE, LONGEST, 1, (int[]){ 60, 0 });
    move("a write after that", WRITE, MIB, 0, (int[]){ 100, 0 });
    /* A message is streamed if it is offered on a rail whose loss no stream has met yet. */
    move("a message that finds the rail lost", SEND, MIB, 0, NULL);
    move("a message after that", SEND, MIB, 0, (int[]){ 100, 0 });
}

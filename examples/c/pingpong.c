/* A ping-pong between a parent and its child, with nothing but libfabric's API.
 *
 *     cc pingpong.c $(pkg-config --cflags --libs libfabric) -o pingpong && ./pingpong shm
 *
 * It also compiles as C++.
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) check((call), #call)

enum { ROUND_TRIPS = 1000 };

static struct fid_cq *cq;

static void check(ssize_t status, const char *call)
{
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-status));
        exit(1);
    }
}

/* Sleeps until one operation has completed. */
static void complete(void)
{
    struct fi_cq_entry entry;
    struct fi_cq_err_entry failure;
    ssize_t status = fi_cq_sread(cq, &entry, 1, NULL, 10000);
    if (status == -FI_EAVAIL) {
        memset(&failure, 0, sizeof failure);
        CHECK(fi_cq_readerr(cq, &failure, 0));
        status = -failure.err;
    }
    check(status, "waiting for a completion");
}

int main(int argc, char **argv)
{
    /* Addresses travel by any means; here, over a socket pair. */
    int channel[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel));
    pid_t child = fork();
    CHECK(child);
    int side = child == 0;
    close(channel[!side]);

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(argc > 1 ? argv[1] : "shm");
    CHECK(fi_getinfo(FI_VERSION(2, 0), NULL, NULL, 0, hints, &info));

    struct fi_cq_attr cq_attr;
    struct fi_av_attr av_attr;
    memset(&cq_attr, 0, sizeof cq_attr);
    memset(&av_attr, 0, sizeof av_attr);
    cq_attr.format = FI_CQ_FORMAT_CONTEXT;
    cq_attr.wait_obj = FI_WAIT_UNSPEC;

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_ep *ep;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
    CHECK(fi_av_open(domain, &av_attr, &av, NULL));
    CHECK(fi_endpoint(domain, info, &ep, NULL));
    CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_ep_bind(ep, &av->fid, 0));
    CHECK(fi_enable(ep));

    char name[256];
    size_t length = sizeof name;
    fi_addr_t peer;
    CHECK(fi_getname(&ep->fid, name, &length));
    CHECK(write(channel[side], name, length));
    CHECK(read(channel[side], name, sizeof name) > 0 ? 0 : -FI_ECONNRESET);
    CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL) == 1 ? 0 : -FI_EINVAL);

    /* The sides take turns to add one to a count and pass it on. */
    long count = 0;
    for (int turn = 0; turn < 2 * ROUND_TRIPS; turn++) {
        if (turn % 2 == side) {
            ssize_t status;
            count++;
            /* Reading no entries drives the endpoint, which makes room. */
            while ((status = fi_send(ep, &count, sizeof count, NULL, peer, NULL)) == -FI_EAGAIN)
                fi_cq_read(cq, NULL, 0);
            check(status, "fi_send");
        } else {
            CHECK(fi_recv(ep, &count, sizeof count, NULL, FI_ADDR_UNSPEC, NULL));
        }
        complete();
    }

    int status = 0;
    if (child != 0) {
        CHECK(waitpid(child, &status, 0));
        printf("counted to %ld over %s\n", count, info->fabric_attr->prov_name);
    }
    CHECK(fi_close(&ep->fid));
    CHECK(fi_close(&av->fid));
    CHECK(fi_close(&cq->fid));
    CHECK(fi_close(&domain->fid));
    CHECK(fi_close(&fabric->fid));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    return status != 0;
}

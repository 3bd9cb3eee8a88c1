/* One device as each client opens it: a domain, one completion queue, endpoints and regions. */

#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "gpu.h"
#include "job.h"

#define DEVICE_MR_MODE (FI_MR_LOCAL | FI_MR_HMEM | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define EVERY_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

enum { RAILS = 2, KIB = 1 << 10, MIB = 1 << 20, BACKLOG = 512 };

struct rail {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cq *cq;
	/* Completions that have been read and not yet taken. */
	struct fi_cq_tagged_entry backlog[BACKLOG];
	size_t backlog_len;
};

struct endpoint {
	struct fid_ep *ep;
	struct fid_av *av;
	fi_addr_t self, peer;
};

struct region {
	struct fid_mr *mr;
	void *desc;
	uint64_t key;
};

/* Where the other rank may read and write. */
struct window {
	uint64_t address, key;
};

/* For a reliable endpoint with local and remote peers, under DEVICE_MR_MODE. */
struct fi_info *new_hints(uint64_t caps, uint64_t mode, enum fi_threading threading);
/* Frees the hints. */
struct fi_info *get_offers(uint32_t version, struct fi_info *hints);
/* The next offer from `list` on that is of the provider efa and of that fabric. */
struct fi_info *next_offer(struct fi_info *list, const char *fabric);

struct rail *open_rail(struct fi_info *offer, enum fi_cq_format format, size_t cq_size);
void close_rail(struct rail *rail);

/* Bound to the rail's queue and to an address vector of its own, and not yet enabled. */
struct endpoint open_endpoint(struct rail *rail, struct fi_info *info);
int set_flag(struct endpoint *endpoint, int option, bool value);
/* Sets the two options that keep traffic on the device and away from CUDA. */
void keep_to_the_device(struct endpoint *endpoint);
/* Enables the endpoint, and inserts its own name and that of the other rank's counterpart. */
void join(struct endpoint *endpoint);
void close_endpoint(struct endpoint *endpoint);

struct region register_buffer(struct rail *rail, struct buffer buffer, uint64_t access);
/* The buffer from `offset` on, through a dma-buf of all of it. */
struct region register_dmabuf(struct rail *rail, struct buffer buffer, size_t offset);
void close_region(struct region region);
struct window swap_windows(struct buffer buffer, struct region region);

/* Reads the queues of all open rails. An error entry fails the case. */
void progress(void);
/* Makes progress until the other rank has come here too. */
void meet(void);
/* A context that no operation has used lately. */
void *new_context(void);

#define POST(...) \
	do { \
		ssize_t status; \
		while ((status = (__VA_ARGS__)) == -FI_EAGAIN) \
			progress(); \
		check_equal(status, 0, #__VA_ARGS__, __FILE__, __LINE__); \
	} while (0)

/* Waits for a completion of this kind, such as FI_SEND or FI_REMOTE_WRITE, and of no other. */
struct fi_cq_tagged_entry await(struct rail *rail, uint64_t kind);
void await_many(struct rail *rail, uint64_t kind, size_t count);

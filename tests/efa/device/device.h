/* The device's process: one thread that plays the kernel, the adapters and the network between them. */
#ifndef EFA_DEVICE_H
#define EFA_DEVICE_H

#include <err.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "call.h"
#include "rings.h"

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s: %s", __func__, #condition))
#define NEW(type, ...) memcpy(allocate(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type))

static inline void *allocate(size_t len)
{
	void *made = calloc(1, len);

	MUST(made);
	return made;
}

/* Times are nanoseconds. */
#define MICROSECOND 1000ULL
#define MILLISECOND 1000000ULL
#define NEVER UINT64_MAX

enum {
	MTU = 8928,
	ROUTING_HEADER = 40,
	MAX_INLINE = 32,
	MAX_SEND_SEGMENTS = 2,
	MAX_RECEIVE_SEGMENTS = 3,
	MAX_SENDS = 4096,
	MAX_RECEIVES = 32768,
	MAX_COMPLETIONS = 1 << 20,
	MAX_PAIRS = 256,
	MAX_CQS = 512,
	MAX_DOMAINS = 256,
	MAX_PATHS = 16384,
	MAX_REGIONS = 1 << 18,
	RETRY_FOR_EVER = 7,
};

extern struct settings {
	bool reads, writes, unsolicited, interrupts, dmabufs;
	uint32_t seed, longest_rdma;
} settings;

/* adapter.c: what an adapter shows and takes in sysfs. */

enum counter {
	TX_BYTES, TX_PKTS, RX_BYTES, RX_PKTS, RX_DROPS, SEND_BYTES, SEND_WRS, RECV_BYTES, RECV_WRS,
	READ_WRS, READ_BYTES, READ_ERRORS, READ_RESPONSE_BYTES, WRITE_WRS, WRITE_BYTES, WRITE_ERRORS, WRITE_RECV_BYTES,
	UNRESPONSIVE, RNRS, OVERRUNS, OUTSTANDING, REGISTRATIONS, REGISTERED_BYTES,
	/* How many objects of each kind exist, in the order of `enum kind`. */
	OBJECTS, COUNTERS = OBJECTS + 5
};

struct adapter {
	const char *home;
	uint8_t gid[16];
	uint32_t number, part;
	bool is_silent;
	int silent_pair;
	unsigned timeout_ms; /* of its own requests */
	uint64_t counts[COUNTERS];
	char *shown[COUNTERS];
	struct pair *pairs[MAX_PAIRS];
	struct path *paths[MAX_PATHS];
	struct keys *keys;
};

extern struct adapter *adapters;
extern unsigned adapter_count;

void adapters_open(char **homes, unsigned count, int watcher);
void adapters_read_controls(void);
struct adapter *adapter_at(const uint8_t gid[16]);
void count(struct adapter *adapter, enum counter counter, int64_t more);

/* objects.c: contexts, and the handles of what they own. */

/* An object uses only later kinds. */
enum kind { PAIR, HANDLE, REGION, CQ, DOMAIN, KINDS };

struct context {
	LIST_ENTRY(context) link;
	struct adapter *adapter;
	uint64_t inode;
	unsigned serial;
	int file, memory;
	LIST_HEAD(, object) objects[KINDS];
};

/* Each kind's structure begins with this. */
struct object {
	LIST_ENTRY(object) link;
	struct context *context;
	enum kind kind;
	uint32_t handle, users;
	char *stretch;
	size_t stretch_len;
};

void contexts_watch(int watcher);
int context_open(struct adapter *adapter, pid_t caller);
struct context *context_find(uint64_t inode);
void context_closed(const char *name);
void object_add(struct object *object, struct context *context, enum kind kind, size_t stretch_len);
void *object_find(struct context *context, enum kind kind, uint32_t handle);
int object_destroy(struct object *object);

/* paths.c: address handles. A domain's handles for one peer share a path and its number. */

struct domain {
	struct object object;
	LIST_HEAD(, path) paths;
};

struct path {
	LIST_ENTRY(path) link;
	struct domain *domain;
	struct adapter *peer; /* none if no adapter has that address */
	uint8_t gid[16];
	uint16_t number;
	uint64_t serial;
	unsigned handles;
	bool has_answered;
};

struct handle {
	struct object object;
	struct path *path;
};

struct handle *handle_create(struct domain *domain, const uint8_t gid[16]);
void handle_release(struct handle *handle);
struct path *path_to(struct domain *domain, const uint8_t gid[16]);

/* memory.c: regions, and the wire through which their bytes move. */

enum { WIRE_LEN = 256 << 10 };

struct region {
	struct object object;
	struct domain *domain;
	uint32_t key, access, pin_slot;
	uint64_t address, len;
	uint64_t start; /* in its process, or in its dma-buf */
	int dmabuf;
};

void memory_open(void);
struct region *region_create(struct domain *domain, const struct ib_uverbs_reg_mr *wanted, int dmabuf);
struct pin region_pin(const struct region *region);
void region_release(struct region *region);
struct region *region_for(struct domain *domain, struct segment segment, uint32_t access);
void wire_put_bytes(const void *bytes, size_t len);
void wire_put(struct region *from, uint64_t address, size_t len);
void wire_take(struct region *into, uint64_t address, size_t len);

/* completions.c: completion queues and their channels. */

struct cq {
	struct object object;
	LIST_ENTRY(cq) link; /* among those with a channel */
	struct cq_doorbell *doorbell;
	struct completion *ring;
	uint32_t depth, written, unreported, events;
	uint64_t cookie;
	int channel;
	bool shows_source, is_armed;
	uint16_t armed_at;
};

int channel_create(void);
struct cq *cq_create(struct context *context, uint32_t depth, int channel, uint64_t cookie, bool shows_source);
void cq_write(struct cq *cq, struct completion entry);
void cqs_notify(void);
uint32_t cq_withdraw_events(struct cq *cq);
void cq_release(struct cq *cq);

/* pairs.c: queue pairs, their states and their rings. */

struct pair {
	struct object object;
	LIST_ENTRY(pair) link;
	struct domain *domain;
	struct cq *send_cq, *receive_cq;
	struct ibv_qp_cap cap;
	enum ibv_qp_state state;
	uint32_t queue_key, rnr_retry, receive_len;
	uint16_t number, sends_taken, receives_taken;
	bool is_reliable, takes_unsolicited;
	_Atomic uint32_t *send_doorbell, *receive_doorbell;
	struct send_entry *sends;
	struct receive_entry *receives;
};

struct receive {
	uint16_t id;
	unsigned count;
	struct segment segments[MAX_RECEIVE_SEGMENTS];
};

struct pair *pair_create(const struct pair *wanted);
int pair_modify(struct pair *pair, const struct ib_uverbs_modify_qp *wanted);
void pair_enter(struct pair *pair, enum ibv_qp_state state);
bool pair_has_receive(const struct pair *pair);
struct receive pair_take_receive(struct pair *pair);
void pair_complete_send(struct pair *pair, const struct send_entry *entry, enum status status);
void pair_release(struct pair *pair);
bool pairs_exist(void);
bool pairs_take_sends(uint64_t now);

/* delivery.c: what one request does at its target. */

struct request {
	struct pair *from; /* none once it is flushed */
	struct send_entry entry;
	unsigned __int128 due; /* a time, and below it the order among equals */
	uint64_t path_serial, unanswered_since;
	uint32_t len, pieces_moved, rotation, bounces;
	bool is_answered;
	enum status status;
};

/* Outcomes of an attempt that are no status yet. */
enum { UNFINISHED = 0x100, UNANSWERED };

enum status request_check(struct request *request);
int request_attempt(struct request *request);

/* network.c: when requests arrive, are tried again and complete. */

void network_submit(struct pair *from, const struct send_entry *entry, uint64_t now);
bool network_run(uint64_t now);
uint64_t network_next(void);
void network_cancel(struct pair *from, bool reports);

/* commands.c: the uverbs commands. Gives a descriptor for the caller, or -1. */

int command_run(const struct call *call, pid_t caller, int given, struct answer *answer);

#endif

#include "rail.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The room that aws-ofi-nccl and NIXL have for a name. */
enum { NAME_LEN = 56 };

static struct rail *open_rails[RAILS];

struct fi_info *new_hints(uint64_t caps, uint64_t mode, enum fi_threading threading)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = caps | FI_LOCAL_COMM | FI_REMOTE_COMM;
	hints->mode = mode;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = DEVICE_MR_MODE;
	hints->domain_attr->threading = threading;
	return hints;
}

struct fi_info *get_offers(uint32_t version, struct fi_info *hints)
{
	struct fi_info *offers;

	OK(fi_getinfo(version, NULL, NULL, 0, hints, &offers));
	fi_freeinfo(hints);
	return offers;
}

struct fi_info *next_offer(struct fi_info *list, const char *fabric)
{
	while (list && (strcmp(list->fabric_attr->prov_name, "efa") || strcmp(list->fabric_attr->name, fabric)))
		list = list->next;
	return list;
}

static struct rail **slot_of(struct rail *rail)
{
	for (size_t i = 0; i < RAILS; i++)
		if (open_rails[i] == rail)
			return &open_rails[i];
	fail("more than %d rails", RAILS);
}

struct rail *open_rail(struct fi_info *offer, enum fi_cq_format format, size_t cq_size)
{
	struct rail *rail = calloc(1, sizeof *rail);

	HOLDS(offer);
	/* The clients use virtual addresses and leave the keys to the provider, unasked. */
	HOLDS(offer->domain_attr->mr_mode & FI_MR_VIRT_ADDR);
	HOLDS(offer->domain_attr->mr_mode & FI_MR_PROV_KEY);
	rail->info = fi_dupinfo(offer);
	OK(fi_fabric(rail->info->fabric_attr, &rail->fabric, NULL));
	OK(fi_domain(rail->fabric, rail->info, &rail->domain, NULL));
	OK(fi_cq_open(rail->domain, &(struct fi_cq_attr){ .format = format, .size = cq_size }, &rail->cq, NULL));
	return *slot_of(NULL) = rail;
}

void close_rail(struct rail *rail)
{
	EQUAL(rail->backlog_len, 0);
	OK(fi_close(&rail->cq->fid));
	OK(fi_close(&rail->domain->fid));
	OK(fi_close(&rail->fabric->fid));
	fi_freeinfo(rail->info);
	*slot_of(rail) = NULL;
	free(rail);
}

struct endpoint open_endpoint(struct rail *rail, struct fi_info *info)
{
	struct endpoint made = { 0 };

	OK(fi_av_open(rail->domain, &(struct fi_av_attr){ 0 }, &made.av, NULL));
	OK(fi_endpoint(rail->domain, info, &made.ep, NULL));
	OK(fi_ep_bind(made.ep, &rail->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_ep_bind(made.ep, &made.av->fid, 0));
	return made;
}

int set_flag(struct endpoint *endpoint, int option, bool value)
{
	return fi_setopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
}

void keep_to_the_device(struct endpoint *endpoint)
{
	OK(set_flag(endpoint, FI_OPT_SHARED_MEMORY_PERMITTED, false));
	OK(set_flag(endpoint, FI_OPT_CUDA_API_PERMITTED, false));
}

void join(struct endpoint *endpoint)
{
	char mine[NAME_LEN] = { 0 }, theirs[NAME_LEN];
	size_t len = sizeof mine;

	OK(fi_enable(endpoint->ep));
	OK(fi_getname(&endpoint->ep->fid, mine, &len));
	swap(mine, theirs, sizeof mine, NULL);
	EQUAL(fi_av_insert(endpoint->av, theirs, 1, &endpoint->peer, 0, NULL), 1);
	EQUAL(fi_av_insert(endpoint->av, mine, 1, &endpoint->self, 0, NULL), 1);
}

void close_endpoint(struct endpoint *endpoint)
{
	OK(fi_close(&endpoint->ep->fid));
	OK(fi_close(&endpoint->av->fid));
}

static struct region register_with(struct rail *rail, enum place place, struct fi_mr_attr attr, uint64_t flags)
{
	struct fid_mr *mr;

	attr.iov_count = 1;
	if (place == GPU) {
		attr.iface = FI_HMEM_CUDA;
		attr.device.cuda = rank;
	}
	OK(fi_mr_regattr(rail->domain, &attr, flags, &mr));
	HOLDS(fi_mr_key(mr) != FI_KEY_NOTAVAIL);
	return (struct region){ mr, fi_mr_desc(mr), fi_mr_key(mr) };
}

struct region register_buffer(struct rail *rail, struct buffer buffer, uint64_t access)
{
	struct iovec range = { buffer.base, buffer.len };

	return register_with(rail, buffer.place, (struct fi_mr_attr){ .mr_iov = &range, .access = access }, 0);
}

struct region register_dmabuf(struct rail *rail, struct buffer buffer, size_t offset)
{
	struct fi_mr_dmabuf range = {
		.fd = export_dmabuf(buffer), .offset = offset, .len = buffer.len - offset, .base_addr = buffer.base,
	};
	struct fi_mr_attr attr = { .dmabuf = &range, .access = EVERY_ACCESS };
	struct region region = register_with(rail, GPU, attr, FI_MR_DMABUF);

	/* As NCCL does, once the registration has returned. */
	OK(close(range.fd));
	return region;
}

void close_region(struct region region)
{
	OK(fi_close(&region.mr->fid));
}

struct window swap_windows(struct buffer buffer, struct region region)
{
	struct window mine = { (uintptr_t) buffer.base, region.key }, theirs;

	swap(&mine, &theirs, sizeof mine, NULL);
	return theirs;
}

static bool read_one(struct rail *rail)
{
	struct fi_cq_tagged_entry entry = { 0 };
	struct fi_cq_err_entry error = { 0 };
	ssize_t status = fi_cq_read(rail->cq, &entry, 1);

	if (status == -FI_EAGAIN)
		return false;
	if (status == -FI_EAVAIL && fi_cq_readerr(rail->cq, &error, 0) == 1)
		fail("an operation with flags %#lx failed: %s: %s", error.flags, fi_strerror(error.err),
		     fi_cq_strerror(rail->cq, error.prov_errno, error.err_data, NULL, 0));
	EQUAL(status, 1);
	HOLDS(rail->backlog_len < BACKLOG);
	rail->backlog[rail->backlog_len++] = entry;
	return true;
}

void progress(void)
{
	for (size_t i = 0; i < RAILS; i++)
		while (open_rails[i] && read_one(open_rails[i]))
			;
	/* The other rank and the emulator may need this core. */
	sched_yield();
}

void meet(void)
{
	char token = 0;

	swap(&token, &token, 1, progress);
}

void *new_context(void)
{
	static struct fi_context2 contexts[4096];
	static size_t next;

	return &contexts[next++ % COUNT(contexts)];
}

struct fi_cq_tagged_entry await(struct rail *rail, uint64_t kind)
{
	for (;; progress()) {
		for (size_t i = 0; i < rail->backlog_len; i++) {
			struct fi_cq_tagged_entry entry = rail->backlog[i];

			if (!(entry.flags & kind))
				continue;
			/* The clients branch on these bits, each in an order of its own. */
			EQUAL(entry.flags & EVERY_ACCESS, kind);
			memmove(&rail->backlog[i], &rail->backlog[i + 1], (--rail->backlog_len - i) * sizeof entry);
			return entry;
		}
	}
}

void await_many(struct rail *rail, uint64_t kind, size_t count)
{
	while (count--)
		await(rail, kind);
}

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>

@declarations@
static inline int
fi_join_collective(struct fid_ep *ep, fi_addr_t coll_addr, const struct fid_av_set *set,
		uint64_t flags, struct fid_mc **mc, void *context)
{
	struct fi_collective_addr members = { set, coll_addr };
	return fi_join(ep, &members, FI_COLLECTIVE | flags, mc, context);
}

static inline ssize_t
fi_barrier2(struct fid_ep *ep, fi_addr_t coll_addr, uint64_t flags, void *context)
{
	if (flags == 0)
		return fi_barrier(ep, coll_addr, context);
	if (!FI_CHECK_OP(ep->collective, struct fi_ops_collective, barrier2))
		return -FI_ENOSYS;
	return ep->collective->barrier2(ep, coll_addr, flags, context);
}

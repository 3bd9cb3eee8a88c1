#include <rdma/fi_domain.h>

@declarations@
static inline int
fi_endpoint2(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
		uint64_t flags, void *context)
{
	if (flags == 0)
		return fi_endpoint(domain, info, ep, context);
	if (!FI_CHECK_OP(domain->ops, struct fi_ops_domain, endpoint2))
		return -FI_ENOSYS;
	return domain->ops->endpoint2(domain, info, ep, flags, context);
}

static inline int fi_ep_bind(struct fid_ep *ep, struct fid *bfid, uint64_t flags)
{
	return ep->fid.ops->bind(&ep->fid, bfid, flags);
}

static inline int fi_scalable_ep_bind(struct fid_ep *sep, struct fid *bfid, uint64_t flags)
{
	return fi_ep_bind(sep, bfid, flags);
}

static inline int fi_pep_bind(struct fid_pep *pep, struct fid *bfid, uint64_t flags)
{
	return pep->fid.ops->bind(&pep->fid, bfid, flags);
}

static inline int fi_enable(struct fid_ep *ep)
{
	return fi_control(&ep->fid, FI_ENABLE, NULL);
}

static inline int fi_ep_alias(struct fid_ep *ep, struct fid_ep **alias_ep, uint64_t flags)
{
	struct fid *opened = NULL;
	int status = fi_alias(&ep->fid, &opened, flags);

	if (status == FI_SUCCESS)
		*alias_ep = (struct fid_ep *) opened;
	return status;
}

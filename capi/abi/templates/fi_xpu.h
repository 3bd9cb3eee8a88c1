#include <rdma/fi_endpoint.h>

@declarations@
static inline int
fi_xpu_ctx(struct fid_domain *domain, struct fi_xpu_attr *attr, struct fid_xpu_ctx **ctx,
		void *context)
{
	if (!FI_CHECK_OP(domain->ops, struct fi_ops_domain, xpu_ctx))
		return -FI_ENOSYS;
	return domain->ops->xpu_ctx(domain, attr, ctx, context);
}

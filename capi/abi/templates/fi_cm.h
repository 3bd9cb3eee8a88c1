#include <rdma/fi_endpoint.h>

@declarations@
static inline fi_addr_t fi_mc_addr(struct fid_mc *mc)
{
	return mc->fi_addr;
}

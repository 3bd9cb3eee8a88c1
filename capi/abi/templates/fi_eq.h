#include <poll.h>
#include <pthread.h>
#include <rdma/fabric.h>

@declarations@
static inline ssize_t
fi_cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *buf, uint64_t flags)
{
	/* Under an older API version the provider does not write this field. */
	if (buf != NULL)
		buf->src_addr = FI_ADDR_NOTAVAIL;
	return cq->ops->readerr(cq, buf, flags);
}

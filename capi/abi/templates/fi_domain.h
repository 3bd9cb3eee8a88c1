#include <string.h>
#include <rdma/fi_eq.h>

#define FI_SET_OPS_HMEM_OVERRIDE "hmem_override_ops"

@declarations@
static inline int
fi_domain2(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
		uint64_t flags, void *context)
{
	if (flags == 0)
		return fi_domain(fabric, info, domain, context);
	if (!FI_CHECK_OP(fabric->ops, struct fi_ops_fabric, domain2))
		return -FI_ENOSYS;
	return fabric->ops->domain2(fabric, info, domain, flags, context);
}

static inline int fi_domain_bind(struct fid_domain *domain, struct fid *bfid, uint64_t flags)
{
	return domain->fid.ops->bind(&domain->fid, bfid, flags);
}

static inline int fi_av_bind(struct fid_av *av, struct fid *bfid, uint64_t flags)
{
	return av->fid.ops->bind(&av->fid, bfid, flags);
}

static inline int fi_mr_bind(struct fid_mr *mr, struct fid *bfid, uint64_t flags)
{
	return mr->fid.ops->bind(&mr->fid, bfid, flags);
}

static inline int
fi_mr_reg(struct fid_domain *domain, const void *buf, size_t len, uint64_t rights,
		uint64_t offset, uint64_t requested_key, uint64_t flags,
		struct fid_mr **mr, void *context)
{
	return domain->mr->reg(&domain->fid, buf, len, rights, offset, requested_key, flags,
		mr, context);
}

static inline int
fi_mr_regv(struct fid_domain *domain, const struct iovec *iov, size_t count,
		uint64_t rights, uint64_t offset, uint64_t requested_key, uint64_t flags,
		struct fid_mr **mr, void *context)
{
	return domain->mr->regv(&domain->fid, iov, count, rights, offset, requested_key,
		flags, mr, context);
}

static inline int
fi_mr_regattr(struct fid_domain *domain, const struct fi_mr_attr *attr, uint64_t flags,
		struct fid_mr **mr)
{
	return domain->mr->regattr(&domain->fid, attr, flags, mr);
}

static inline void *fi_mr_desc(struct fid_mr *mr)
{
	return mr->mem_desc;
}

static inline uint64_t fi_mr_key(struct fid_mr *mr)
{
	return mr->key;
}

static inline int fi_mr_enable(struct fid_mr *mr)
{
	return fi_control(&mr->fid, FI_ENABLE, NULL);
}

static inline int
fi_mr_refresh(struct fid_mr *mr, const struct iovec *iov, size_t count, uint64_t flags)
{
	struct fi_mr_modify request;

	memset(&request, 0, sizeof request);
	request.attr.mr_iov = iov;
	request.attr.iov_count = count;
	request.flags = flags;
	return fi_control(&mr->fid, FI_REFRESH, &request);
}

static inline int
fi_mr_raw_attr(struct fid_mr *mr, uint64_t *base_addr, uint8_t *raw_key, size_t *key_size,
		uint64_t flags)
{
	struct fi_mr_raw_attr request = { flags, base_addr, raw_key, key_size };
	return fi_control(&mr->fid, FI_GET_RAW_MR, &request);
}

static inline int
fi_mr_map_raw(struct fid_domain *domain, uint64_t base_addr, uint8_t *raw_key,
		size_t key_size, uint64_t *key, uint64_t flags)
{
	struct fi_mr_map_raw request = { flags, base_addr, raw_key, key_size, key };
	return fi_control(&domain->fid, FI_MAP_RAW_MR, &request);
}

static inline int fi_mr_unmap_key(struct fid_domain *domain, uint64_t key)
{
	return fi_control(&domain->fid, FI_UNMAP_KEY, &key);
}

static inline int
fi_mr_get_xpu_desc(struct fid_mr *mr, void *buf, size_t *len, uint64_t flags,
		struct fid_xpu_ctx *ctx)
{
	struct fi_mr_xpu_desc request = { buf, len, flags, ctx };
	return fi_control(&mr->fid, FI_GET_MR_XPU_DESC, &request);
}

static inline int fi_hmem_ze_device(int driver_index, int device_index)
{
	return device_index | (driver_index << 16);
}

/* The receive context goes in the top rx_ctx_bits bits. */
static inline fi_addr_t fi_rx_addr(fi_addr_t fi_addr, int rx_index, int rx_ctx_bits)
{
	return rx_ctx_bits ? fi_addr | ((fi_addr_t) rx_index << (64 - rx_ctx_bits)) : fi_addr;
}

static inline fi_addr_t fi_group_addr(fi_addr_t fi_addr, uint32_t group_id)
{
	return fi_addr | ((fi_addr_t) group_id << 32);
}

/*
 * A stand-in for libmlx5, to be preloaded, which makes any device pass for one of its own. It reads
 * a request for a queue pair by the real header, and counts those that turn scatter-to-CQE off.
 */
#include <infiniband/mlx5dv.h>
#include <stdatomic.h>

static atomic_int unscattered;

int mlx5_stand_in_unscattered_pairs(void)
{
	return unscattered;
}

bool mlx5dv_is_supported(struct ibv_device *device)
{
	return true;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				struct mlx5dv_qp_init_attr *own)
{
	if (attr->comp_mask != IBV_QP_INIT_ATTR_PD || own->comp_mask & ~MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) {
		errno = EINVAL;
		return NULL;
	}
	unscattered += own->comp_mask && own->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
	return ibv_create_qp_ex(context, attr);
}

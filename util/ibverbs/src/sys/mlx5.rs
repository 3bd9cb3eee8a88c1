//! `infiniband/mlx5dv.h`. The library reads only the members that the mask names.

constants!(u64: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1);
constants!(u32: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3);

structures! {
    mlx5dv_qp_init_attr { comp_mask: u64, create_flags: u32, _rest: [u64; 3] }
}

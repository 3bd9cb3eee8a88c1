//! libmlx5: queue pairs whose buffers the processor never touches.
//!
//! By default the device puts a short message into its completion, and polling copies it to the
//! buffer. In a GPU's memory that is a segmentation fault.

use weft_api::Result;

use crate::library;
use crate::sys::*;
use crate::{PairAttr, QueuePair};

/// Opens a pair that does not do that, or gives `None` if the device has another driver.
pub(crate) fn queue_pair(attr: &PairAttr, qp_type: u32) -> Option<Result<QueuePair>> {
    let (mlx5, context) = (library::mlx5().ok()?, attr.domain.context.raw.as_ptr());
    // SAFETY: the context is open, and keeps its device.
    if !unsafe { mlx5.mlx5dv_is_supported((*context).device) } {
        return None;
    }
    let mut init = attr.to_extended(qp_type);
    let mut own = mlx5dv_qp_init_attr {
        comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
        create_flags: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
        ..Default::default()
    };
    // SAFETY: everything that `init` points to is open.
    let create = || (unsafe { mlx5.mlx5dv_create_qp(context, &mut init, &mut own) }, init.cap);
    Some(QueuePair::adopt(attr.clone(), create))
}

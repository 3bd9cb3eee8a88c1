//! The operations of `rdma/fi_ext_efa.h`.

use std::ffi::CStr;

use weft_api::FabricAttr;

use crate::object::pointer;
use crate::prelude::*;

static FEATURES: fi_efa_feature_ops = fi_efa_feature_ops { query: Some(has_feature) };

/// The table of that name, on a fabric of the efa provider.
pub fn operations(fabric: &FabricAttr, name: &str) -> Option<*mut c_void> {
    let is_efa =
        fabric.prov_name.as_deref().is_some_and(|it| it.trim().eq_ignore_ascii_case("efa"));
    (is_efa && name == "efa feature ops").then(|| pointer(&FEATURES).cast())
}

/// Both fabrics take host and device memory in one list.
unsafe extern "C" fn has_feature(feature: *const c_char) -> bool {
    // SAFETY: the caller passes a string or null.
    !feature.is_null() && unsafe { CStr::from_ptr(feature) } == c"mixed_hmem_iov"
}

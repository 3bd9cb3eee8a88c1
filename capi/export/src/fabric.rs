//! `fid_fabric`.

use std::sync::OnceLock;

use weft_abi::info::Layout;
use weft_api::{FabricAttr, Info, Version};

use crate::directory::{self, Registration};
use crate::object::pointer;
use crate::prelude::*;
use crate::{domain, efa, event_queue, kind, listener, wait};

pub(crate) struct Fabric {
    pub inner: Arc<dyn api::Fabric>,
    pub attr: FabricAttr,
    _listed: Registration,
}

impl Kind for Fabric {
    kind!(Fabric, fid_fabric, "fabric");

    fn open_operations(this: &Object<Self>, name: &str, _: Context) -> Option<*mut c_void> {
        efa::operations(&this.attr, name)
    }
}

/// A fabric as a C object, which the application closes. `attr.api_version` chooses the sizes of
/// the structures that its calls read and write.
pub fn fabric(inner: Arc<dyn api::Fabric>, attr: &FabricAttr, context: Context) -> *mut fid_fabric {
    let fid = fid_fabric {
        fid: Object::<Fabric>::header(FI_CLASS_FABRIC, context),
        ops: pointer(&OPERATIONS),
        api_version: attr.api_version,
    };
    let object = Object::open_named(context, |listed| {
        listed.describe(attr, None);
        Ok((fid, Fabric { inner, attr: attr.clone(), _listed: listed }))
    });
    object.map_or(std::ptr::null_mut(), Object::as_ptr)
}

static CORE_LAYOUT: OnceLock<Layout> = OnceLock::new();

/// Tells a plug-in how large the structures are that its core's `fi_dupinfo` makes.
pub fn set_core_layout(layout: Layout) {
    CORE_LAYOUT.get_or_init(|| layout);
}

/// The description of an object to open, under the API version of its fabric.
pub(crate) unsafe fn description(info: *const fi_info, version: Version) -> Result<Info> {
    let layout = Layout::BEFORE_XPU.min(*CORE_LAYOUT.get().unwrap_or(&Layout::CURRENT));
    // SAFETY: an `fi_info` that opens an object comes from the core, at its newest size.
    let (ours, handle) = unsafe {
        let handle = required(info, "info")?.handle;
        info::charge_for_copy(info, layout)?;
        (info::read(info, layout), handle)
    };
    let mut ours = ours.unwrap_or_default();
    ours.fabric.api_version = version;
    ours.handle = directory::handle(handle);
    Ok(ours)
}

static OPERATIONS: fi_ops_fabric = table!(fi_ops_fabric {
    domain: |fabric, info, out, context| domain::open(Object::at(fabric), info, out, context),
    domain2: |fabric, info, out, flags, context| {
        no_peer(flags)?;
        no_flags(flags)?;
        domain::open(Object::at(fabric), info, out, context)
    },
    passive_ep: |fabric, info, out, context| listener::open(Object::at(fabric), info, out, context),
    eq_open: |fabric, attr, out, context| event_queue::open(Object::at(fabric), attr, out, context),
    wait_open: |fabric, attr, out| wait::open(Object::at(fabric), attr, out),
    trywait: |_fabric, fids, count| {
        let fids = array(fids, usize::try_from(count).unwrap_or(usize::MAX), "fids")?;
        fids.iter().try_for_each(|&fid| wait::try_wait(fid))
    },
});

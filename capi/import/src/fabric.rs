//! Fabrics, and the descriptions that their objects are opened from.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use weft_abi::info::{self, Layout};
use weft_abi::{fi_info, fid, fid_fabric};
use weft_api::{
    Domain, EventQueue, Fabric, Handle, Info, Mode, PassiveEndpoint, QueueAttr, Result, Token,
    downcast,
};

use crate::domain::ForeignDomain;
use crate::events::ForeignEvents;
use crate::listener::{Listener, Request};
use crate::object::Object;
use crate::plugin::Needs;

/// How many are open. While any is, one of our threads may be inside its provider.
pub static OPEN_FABRICS: AtomicUsize = AtomicUsize::new(0);

pub struct ForeignFabric {
    pub object: Object<fid_fabric>,
    /// The size of the structures that the provider allocates.
    pub layout: Layout,
    needs: Arc<Needs>,
}

impl ForeignFabric {
    pub fn new(object: Object<fid_fabric>, layout: Layout, needs: Arc<Needs>) -> Self {
        OPEN_FABRICS.fetch_add(1, Ordering::Relaxed);
        Self { object, layout, needs }
    }

    /// The modes that the provider needs, and that the caller was not told of.
    pub fn hidden_modes(&self, info: &Info) -> Mode {
        self.needs.of(info.endpoint.kind) - info.mode
    }

    /// Opens an object from a description, with those modes put back.
    ///
    /// # Safety
    /// As for [`Object::open`].
    pub unsafe fn open_from<T>(
        &self,
        info: &Info,
        modes: Mode,
        open: impl FnOnce(*mut fi_info, *mut *mut T) -> Result<usize>,
    ) -> Result<Object<T>> {
        let handle: *mut fid = match info.handle.clone() {
            Some(Handle::Listener(it)) => downcast::<Listener>(it)?.object.fid(),
            Some(Handle::Request(it)) => downcast::<Request>(it)?.handle(),
            _ => null_mut(),
        };
        let mut info = info.clone();
        for mode in [&mut info.mode, &mut info.tx.mode, &mut info.rx.mode] {
            *mode |= modes;
        }
        let raw = info::allocate(&info);
        // SAFETY: the entry is ours, and a provider copies what it keeps of it.
        unsafe {
            (*raw).handle = handle;
            let object = Object::open(|out| open(raw, out));
            info::free(raw, Layout::CURRENT);
            object
        }
    }

    /// `fi_trywait` for one queue or counter.
    pub fn try_wait<T>(&self, object: &Object<T>) -> Result<()> {
        let fabric = self.object.raw();
        // SAFETY: both objects are open.
        unsafe { call!((*fabric).ops, trywait(fabric, &mut object.fid(), 1)) }.map(drop)
    }
}

impl Drop for ForeignFabric {
    fn drop(&mut self) {
        OPEN_FABRICS.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Fabric for ForeignFabric {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(ForeignDomain::open(self, info)?))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Arc::new(ForeignEvents::open(self, attr)?))
    }

    fn passive_endpoint(
        self: Arc<Self>,
        info: &Info,
        token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        Ok(Listener::open(self, info, token)?)
    }
}

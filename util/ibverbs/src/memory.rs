//! Protection domains, and the regions, windows and address handles in them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use weft_api::{DmaBuf, Errno, Result};

use crate::library::{checked, created, destroyed, driver, thread_safe};
use crate::sys::*;
use crate::{Context, QueuePair};

/// The scope within which queue pairs may use regions.
pub struct ProtectionDomain {
    pub(crate) context: Arc<Context>,
    pub(crate) raw: NonNull<ibv_pd>,
}

/// Registered memory, which peers address by its virtual addresses.
pub struct Region {
    domain: Arc<ProtectionDomain>,
    raw: NonNull<ibv_mr>,
}

/// A type 1 memory window: a second key to a part of a region, which any pair of the domain moves.
pub struct MemoryWindow {
    _domain: Arc<ProtectionDomain>,
    raw: NonNull<ibv_mw>,
}

/// A path to one port, for datagrams.
pub struct AddressHandle {
    domain: Arc<ProtectionDomain>,
    raw: NonNull<ibv_ah>,
}

thread_safe!(ProtectionDomain, Region, MemoryWindow, AddressHandle);

impl ProtectionDomain {
    /// Opens one.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { context.verbs.ibv_alloc_pd(context.raw.as_ptr()) };
        Ok(Arc::new(Self {
            context: context.clone(),
            raw: created(raw, "opening a protection domain")?,
        }))
    }

    /// The device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Registers memory with `IBV_ACCESS_*` rights: through a dma-buf if one is given, and
    /// otherwise by its address, which for device memory needs a peer-memory driver.
    ///
    /// # Safety
    /// Under remote rights, the memory must tolerate that access until the region is dropped.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: Range<usize>,
        dmabuf: Option<DmaBuf>,
        rights: u32,
    ) -> Result<Region> {
        let (verbs, pd, iova) = (self.context.verbs, self.raw.as_ptr(), range.start as u64);
        let too_old = || Errno::EOPNOTSUPP.because("registering a dma-buf needs rdma-core 34");
        // SAFETY: the caller's promise; the kernel checks the range and the descriptor.
        let raw = unsafe {
            match dmabuf {
                None => verbs.ibv_reg_mr_iova2(pd, range.start, range.len(), iova, rights),
                Some(DmaBuf { fd, offset }) => verbs
                    .ibv_reg_dmabuf_mr(pd, offset, range.len(), iova, fd, rights)
                    .ok_or_else(too_old)?,
            }
        };
        let action = if dmabuf.is_some() { "registering a dma-buf" } else { "registering memory" };
        Ok(Region { domain: self.clone(), raw: created(raw, action)? })
    }

    /// Whether the library, the kernel and the device can all register a dma-buf.
    pub fn takes_dmabufs(self: &Arc<Self>) -> bool {
        // Only a driver that knows dma-bufs gets as far as looking at the descriptor.
        // SAFETY: nothing can be registered through a descriptor that is not open.
        let trial = unsafe { self.register(0..4096, Some(DmaBuf { fd: -1, offset: 0 }), 0) };
        trial.is_err_and(|error| error.errno() == Errno::EBADF)
    }

    /// Opens a window that is bound to nothing.
    pub fn window(self: &Arc<Self>) -> Result<MemoryWindow> {
        // SAFETY: the domain is open.
        let raw = unsafe { driver!(self.raw, alloc_mw)(self.raw.as_ptr(), IBV_MW_TYPE_1) };
        Ok(MemoryWindow { _domain: self.clone(), raw: created(raw, "opening a memory window")? })
    }

    /// Finds a path. On RoCE this waits for the peer's Ethernet address.
    pub fn address_handle(self: &Arc<Self>, mut attr: ibv_ah_attr) -> Result<AddressHandle> {
        // SAFETY: the domain is open.
        let raw = unsafe { self.context.verbs.ibv_create_ah(self.raw.as_ptr(), &mut attr) };
        Ok(AddressHandle { domain: self.clone(), raw: created(raw, "finding a path to the peer")? })
    }
}

impl Region {
    /// The key that local work requests give.
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.raw.as_ref() }.lkey
    }

    /// The key that peers give.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.raw.as_ref() }.rkey
    }
}

impl MemoryWindow {
    /// The key that peers give. Each bind changes it.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the window is open.
        unsafe { self.raw.as_ref() }.rkey
    }

    /// Posts a signalled request that gives peers `rights` to `part`, in place of what they had.
    /// An empty part unbinds it; rxe's and irdma's drivers need the region even then.
    ///
    /// # Safety
    /// The pair and the region are of this window's domain, and the region outlives the binding.
    pub unsafe fn bind(
        &mut self,
        pair: &QueuePair,
        region: &Region,
        (part, rights): (Range<usize>, u32),
    ) -> Result<()> {
        let bind_info = ibv_mw_bind_info {
            mr: region.raw.as_ptr(),
            addr: part.start as u64,
            length: part.len() as u64,
            mw_access_flags: rights,
        };
        let mut bind = ibv_mw_bind { wr_id: 0, send_flags: IBV_SEND_SIGNALED, bind_info };
        // SAFETY: the caller's promise; the driver copies the request.
        let code =
            unsafe { driver!(self.raw, bind_mw)(pair.raw.as_ptr(), self.raw.as_ptr(), &mut bind) };
        checked(code, "binding a memory window")
    }
}

impl AddressHandle {
    /// What a work request gives. The handle must outlive that request.
    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: its children own it, so they are gone.
        destroyed(
            unsafe { self.context.verbs.ibv_dealloc_pd(self.raw.as_ptr()) },
            "closing a protection domain",
        );
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let code = unsafe { self.domain.context.verbs.ibv_dereg_mr(self.raw.as_ptr()) };
        if let Err(error) = checked(code, "deregistering memory") {
            tracing::warn!("a closed region may still be reachable: {error}");
        }
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let code = unsafe { driver!(self.raw, dealloc_mw)(self.raw.as_ptr()) };
        if let Err(error) = checked(code, "closing a memory window") {
            tracing::warn!("a message that was sent may still be readable: {error}");
        }
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        destroyed(
            unsafe { self.domain.context.verbs.ibv_destroy_ah(self.raw.as_ptr()) },
            "closing an address handle",
        );
    }
}

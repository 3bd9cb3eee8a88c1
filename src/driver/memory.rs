//! The registrations of one endpoint. All of them close with it, whoever still holds the memory.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError};

use slab::Slab;
use weft_api::{
    Access, Bind, Descriptor, Endpoint, Info, MemoryRegion, MrMode, Registration, Resource, Result,
    Segment, headroom,
};

use crate::registrar::Registrar;
use crate::{Buffer, Key};

/// Registrations whose buffers are gone. A buffer may be dropped on any thread, so it cannot call
/// into the domain itself.
type Retired = Arc<Mutex<Vec<usize>>>;

/// The memory of an exposed region.
pub(crate) type Words = Arc<Vec<AtomicU64>>;

/// A buffer's handle on its registration. Dropping it retires the registration.
pub(crate) struct BufferRegistration {
    retired: Retired,
    index: usize,
    descriptor: Descriptor,
}

impl Drop for BufferRegistration {
    fn drop(&mut self) {
        self.retired.lock().unwrap_or_else(PoisonError::into_inner).push(self.index);
    }
}

pub(crate) struct Memory {
    regions: Slab<Arc<dyn MemoryRegion>>,
    /// The memory of the regions that peers can reach, by index. It is dropped after them.
    exposed: HashMap<usize, Words>,
    retired: Retired,
    registrar: Arc<Registrar>,
    /// The endpoint to bind regions to, where the provider asks for that.
    owner: Option<Arc<dyn Endpoint>>,
    registers_buffers: bool,
}

impl Memory {
    pub(super) fn new(
        info: &Info,
        registrar: Arc<Registrar>,
        endpoint: &Arc<dyn Endpoint>,
    ) -> Self {
        let mode = info.domain.mr_mode;
        Self {
            regions: Slab::new(),
            exposed: HashMap::new(),
            retired: Retired::default(),
            registrar,
            owner: mode.contains(MrMode::ENDPOINT).then(|| Arc::clone(endpoint)),
            registers_buffers: mode.intersects(MrMode::LOCAL | MrMode::COLLECTIVE),
        }
    }

    /// Whether the provider needs a descriptor for each local buffer.
    pub(super) fn registers_buffers(&self) -> bool {
        self.registers_buffers
    }

    /// The descriptor of a buffer: its pool's, or where the provider needs one its own.
    #[inline]
    pub(super) fn descriptor(
        &mut self,
        buffer: &mut Buffer,
        more: Access,
    ) -> Result<Option<Descriptor>> {
        match buffer.pool().map_or(Ok(None), |pool| pool.descriptor_in(&self.registrar))? {
            None if self.registers_buffers => self.own_descriptor(buffer, more).map(Some),
            descriptor => Ok(descriptor),
        }
    }

    /// Registers a buffer, if this endpoint has not seen it.
    fn own_descriptor(&mut self, buffer: &mut Buffer, more: Access) -> Result<Descriptor> {
        match buffer.registration() {
            Some(registration) if Arc::ptr_eq(&registration.retired, &self.retired) => {
                Ok(registration.descriptor)
            }
            _ if buffer.capacity() == 0 => Ok(Descriptor::default()),
            _ => {
                let mut access = Access::SEND | Access::WRITE;
                // Shared bytes may be mapped read-only.
                access.set(Access::RECV | Access::READ | more, !buffer.is_shared());
                // SAFETY: peers cannot reach this region, and only operations that own the buffer
                // name it.
                let index = unsafe { self.register(buffer.room(), access) }
                    .map_err(|error| error.during("registering a buffer"))?;
                let descriptor = self.regions[index].descriptor();
                let retired = Arc::clone(&self.retired);
                buffer.set_registration(BufferRegistration { retired, index, descriptor });
                Ok(descriptor)
            }
        }
    }

    /// Opens the first `len` bytes to peers. Returns the region's index and key.
    pub(crate) fn expose(
        &mut self,
        words: &Words,
        len: usize,
        access: Access,
    ) -> Result<(usize, Key)> {
        assert!(len <= size_of_val(words.as_slice()));
        headroom::charge_doubling::<(usize, Words)>(self.exposed.len(), self.exposed.capacity())?;
        self.exposed.try_reserve(1).map_err(headroom::refused)?;
        let base = words.as_ptr().cast_mut().cast::<u8>();
        // SAFETY: `exposed` keeps the words alive until the region is dropped, and Rust code
        // reaches them only atomically.
        let index = unsafe { self.register(Segment { base, len }, access) }?;
        self.exposed.insert(index, Arc::clone(words));
        Ok((index, self.registrar.key(&*self.regions[index], Segment { base, len })))
    }

    /// Ends peers' access to an exposed region.
    pub(crate) fn close_region(&mut self, index: usize) {
        self.regions.remove(index);
        self.exposed.remove(&index);
    }

    /// The memory of the exposed regions, which the caller keeps until `self` is dropped.
    pub(super) fn take_exposed(&mut self) -> HashMap<usize, Words> {
        std::mem::take(&mut self.exposed)
    }

    pub(super) fn leak_buffer_registrations(&mut self) {
        let local = self.regions.iter().filter(|(index, _)| !self.exposed.contains_key(index));
        local.for_each(|(_, region)| std::mem::forget(Arc::clone(region)));
    }

    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn register(&mut self, segment: Segment, access: Access) -> Result<usize> {
        let retired = || self.retired.lock().unwrap_or_else(PoisonError::into_inner);
        for index in std::iter::from_fn(|| retired().pop()) {
            self.regions.remove(index);
        }
        let (len, capacity) = (self.regions.len(), self.regions.capacity());
        // Dropping a buffer cannot fail, so the room to retire it is made now.
        headroom::reserve(&mut retired(), len + 1)?;
        headroom::charge_doubling::<Arc<dyn MemoryRegion>>(len, capacity)?;
        // SAFETY: the caller's promise.
        let region = unsafe { self.registrar.register(Registration::new(&[segment], access)) }?;
        if let Some(owner) = &self.owner {
            region.bind(Resource::Endpoint(Arc::clone(owner)), Bind::empty())?;
            region.enable()?;
        }
        Ok(self.regions.insert(region))
    }
}

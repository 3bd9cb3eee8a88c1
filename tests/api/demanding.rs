//! A stand-in for an RDMA provider: shm, with every demand that such a provider may make.
//!
//! It insists on a live registration for each local buffer, chooses keys, takes virtual addresses,
//! writes all over each context, and often has no room.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use weft_api::*;

pub const NAME: &str = "demanding";

pub fn provider() -> Arc<dyn Provider> {
    Arc::new(Demanding)
}

struct Demanding;

impl Provider for Demanding {
    fn name(&self) -> &str {
        NAME
    }

    fn role(&self) -> Role {
        Role::Composite
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut hints = query.hints.cloned().unwrap_or_default();
        hints.fabric.prov_name = Some("shm".into());
        let mut offers = below.offers(&Query { hints: Some(&hints), ..*query })?;
        for offer in &mut offers {
            offer.mode = Mode::CONTEXT2;
            offer.domain.mr_mode = MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::PROV_KEY;
        }
        Ok(offers)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        let mut attr = attr.clone();
        attr.prov_name = Some("shm".into());
        Ok(Arc::new(Strict { inner: below.fabric(&attr)?, ledger: Arc::default() }))
    }
}

#[derive(Default)]
struct Ledger {
    /// A descriptor is a place in this list, plus one.
    regions: Mutex<Vec<Weak<Region>>>,
    posts: AtomicUsize,
}

struct Strict<T: ?Sized> {
    inner: Arc<T>,
    ledger: Arc<Ledger>,
}

struct Region {
    inner: Arc<dyn MemoryRegion>,
    range: Range<usize>,
    descriptor: Descriptor,
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.inner.key()
    }

    fn descriptor(&self) -> Descriptor {
        self.descriptor
    }
}

impl Fabric for Strict<dyn Fabric> {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        let mut info = info.clone();
        info.domain.mr_mode = MrMode::empty();
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.clone().domain(&info) }?;
        Ok(Arc::new(Strict { inner, ledger: Arc::default() }))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        self.inner.clone().event_queue(attr)
    }
}

impl Domain for Strict<dyn Domain> {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        let inner = self.inner.clone().endpoint(info, token)?;
        Ok(Arc::new(Strict { inner, ledger: self.ledger.clone() }))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        self.inner.clone().completion_queue(attr)
    }

    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        self.inner.clone().address_vector(attr)
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let (start, len) = (request.segments[0].base.addr(), request.segments[0].len);
        let mut regions = self.ledger.regions.lock().unwrap();
        let descriptor = Descriptor(regions.len() + 1);
        let request = request.with_key(descriptor.0 as u64).with_offset(start as u64);
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.clone().register(&request) }?;
        let region = Arc::new(Region { inner, range: start..start + len, descriptor });
        regions.push(Arc::downgrade(&region));
        Ok(region)
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        self.inner.atomic_limit(class, datatype, op)
    }
}

impl Strict<dyn Endpoint> {
    fn checked<'a>(&self, buffers: Buffers<'a>) -> Buffers<'a> {
        for (index, segment) in buffers.segments.iter().enumerate().filter(|(_, it)| it.len > 0) {
            let region =
                self.ledger.regions.lock().unwrap()[buffers.descriptors[index].0 - 1].upgrade();
            let range = &region.expect("the registration is live").range;
            assert!(
                range.start <= segment.base.addr()
                    && segment.base.addr() + segment.len <= range.end
            );
        }
        Buffers::new(buffers.segments)
    }

    fn admit(&self, context: Context) -> Result<()> {
        if self.ledger.posts.fetch_add(1, Ordering::Relaxed) % 3 == 2 {
            return Err(Errno::EAGAIN.into());
        }
        // SAFETY: under `Mode::CONTEXT2` these bytes are the provider's.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(context.0).write_bytes(0xEE, 64) };
        Ok(())
    }

    fn message<'a>(&self, message: &Message<'a>) -> Result<Message<'a>> {
        self.admit(message.context)?;
        Ok(Message { buffers: self.checked(message.buffers), ..*message })
    }

    fn rma<'a>(&self, rma: &Rma<'a>) -> Result<Rma<'a>> {
        self.admit(rma.context)?;
        Ok(Rma { buffers: self.checked(rma.buffers), ..*rma })
    }
}

impl Endpoint for Strict<dyn Endpoint> {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        self.inner.bind(resource, flags)
    }

    fn enable(&self) -> Result<()> {
        self.inner.enable()
    }

    fn address(&self) -> Result<Address> {
        self.inner.address()
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.inner.cancel(context)
    }

    fn incoming(&self) -> Vec<(Context, Address, u64)> {
        self.inner.incoming()
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        self.inner.set_option(option, value)
    }

    fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        self.inner.inject(payload, peer, tag, data, flags)
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.send(&self.message(message)?) }
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.recv(&self.message(message)?) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.read(&self.rma(rma)?) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.write(&self.rma(rma)?) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        let (compare, result) = (self.checked(atomic.compare), self.checked(atomic.result));
        // SAFETY: the caller's promise.
        unsafe {
            self.inner.atomic(&Atomic { rma: self.rma(&atomic.rma)?, compare, result, ..*atomic })
        }
    }
}

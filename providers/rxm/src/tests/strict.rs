//! tcp, made to demand what RDMA hardware does. It panics where the hardware would fail.

use std::cell::Cell;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use weft_api::*;

/// Bytes asked for by RMA reads.
pub static READ_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread's peers seem stopped: a send that needs their answer never ends.
    pub static PEERS_ARE_STOPPED: Cell<bool> = const { Cell::new(false) };
}

/// The receives that a connection's two ends have posted and no send has claimed, by the
/// address of the caller.
static RECEIVES: LazyLock<Mutex<HashMap<Address, Arc<[AtomicIsize; 2]>>>> =
    LazyLock::new(Mutex::default);

pub struct Strict(pub Arc<dyn Provider>);

impl Provider for Strict {
    fn name(&self) -> &str {
        "strict"
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut offers = self.0.offers(query, below)?;
        offers.retain(|offer| offer.endpoint.kind == EndpointType::MSG);
        for offer in &mut offers {
            offer.mode = Mode::RX_CQ_DATA | Mode::CONTEXT2;
            offer.domain.mr_mode =
                MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
            (offer.tx.size, offer.rx.size, offer.endpoint.max_msg_size) = (5, 7, 2 << 20);
        }
        Ok(offers)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(StrictFabric(self.0.fabric(attr, below)?)))
    }
}

struct StrictFabric(Arc<dyn Fabric>);

impl Fabric for StrictFabric {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { self.0.clone().domain(info) }?;
        Ok(Arc::new(StrictDomain {
            inner,
            regions: Mutex::default(),
            operations: Mutex::default(),
        }))
    }

    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        self.0.clone().event_queue(attr)
    }

    fn passive_endpoint(
        self: Arc<Self>,
        info: &Info,
        token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        self.0.clone().passive_endpoint(info, token)
    }
}

struct StrictDomain {
    inner: Arc<dyn Domain>,
    regions: Mutex<Vec<Weak<StrictRegion>>>,
    /// For each operation under way, the room left in its queue.
    operations: Mutex<HashMap<Context, Weak<AtomicIsize>>>,
}

impl StrictDomain {
    fn begin(
        &self,
        context: Context,
        room: &Arc<AtomicIsize>,
        buffers: &Buffers<'_>,
        access: Access,
    ) {
        assert!(room.fetch_sub(1, SeqCst) > 0, "a queue overflowed");
        let earlier = self.operations.lock().unwrap().insert(context, Arc::downgrade(room));
        assert!(earlier.is_none_or(|room| room.strong_count() == 0), "a context is in use");
        // SAFETY: `Mode::CONTEXT2` makes these bytes ours.
        unsafe { std::ptr::with_exposed_provenance_mut::<[u8; 64]>(context.0).write([0xee; 64]) };

        assert_eq!(buffers.segments.len(), buffers.descriptors.len());
        for (segment, descriptor) in buffers.segments.iter().zip(buffers.descriptors) {
            let region =
                self.regions.lock().unwrap()[descriptor.0 - 1].upgrade().expect("a closed region");
            let offset = segment.base.addr() - region.memory.base.addr();
            assert!(offset + segment.len <= region.memory.len && region.access.contains(access));
        }
    }

    fn end(&self, context: Context) {
        let room = self.operations.lock().unwrap().remove(&context).unwrap();
        room.upgrade().map(|room| room.fetch_add(1, SeqCst));
    }
}

impl Domain for StrictDomain {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        assert!(info.tx.size <= 5 && info.rx.size <= 7);
        let inner = self.inner.clone().endpoint(info, token)?;
        let is_callee = info.handle.is_some();
        let caller = if is_callee { info.dest_addr.clone().unwrap() } else { inner.address()? };
        let mut known = RECEIVES.lock().unwrap();
        if !is_callee {
            known.insert(caller.clone(), Arc::default());
        }
        let [tx, rx] =
            [info.tx.size, info.rx.size].map(|size| Arc::new(AtomicIsize::new(size as isize)));
        Ok(Arc::new(StrictEndpoint {
            inner,
            domain: self,
            tx,
            rx,
            receives: known[&caller].clone(),
            is_callee,
        }))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(StrictQueue {
            inner: self.inner.clone().completion_queue(attr)?,
            domain: self,
        }))
    }

    fn address_vector(self: Arc<Self>, _attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        Err(Errno::ENOSYS.into())
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.clone().register(request) }?;
        let mut regions = self.regions.lock().unwrap();
        let (memory, access, number) = (request.segments[0], request.access, regions.len() + 1);
        let region = Arc::new(StrictRegion { inner, memory, access, number });
        regions.push(Arc::downgrade(&region));
        Ok(region)
    }
}

struct StrictRegion {
    inner: Arc<dyn MemoryRegion>,
    memory: Segment,
    access: Access,
    number: usize,
}

impl MemoryRegion for StrictRegion {
    fn key(&self) -> u64 {
        self.inner.key()
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor(self.number)
    }
}

struct StrictQueue {
    inner: Arc<dyn CompletionQueue>,
    domain: Arc<StrictDomain>,
}

impl Waitable for StrictQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.inner.try_wait()
    }
}

impl CompletionQueue for StrictQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let entries = self.inner.read(entries, sources)?;
        entries.iter().for_each(|entry| self.domain.end(entry.context));
        // Completions have no order unless an offer promises one.
        entries.reverse();
        Ok(entries)
    }

    fn read_failure(&self) -> Option<Failure> {
        self.inner.read_failure().inspect(|failure| self.domain.end(failure.completion.context))
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        self.inner.wait(threshold, timeout)
    }

    fn signal(&self) -> Result<()> {
        self.inner.signal()
    }
}

struct StrictEndpoint {
    inner: Arc<dyn Endpoint>,
    domain: Arc<StrictDomain>,
    tx: Arc<AtomicIsize>,
    rx: Arc<AtomicIsize>,
    receives: Arc<[AtomicIsize; 2]>,
    is_callee: bool,
}

impl Endpoint for StrictEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        match resource {
            Resource::CompletionQueue(queue) => self.inner.bind(
                Resource::CompletionQueue(downcast::<StrictQueue>(queue)?.inner.clone()),
                flags,
            ),
            other => self.inner.bind(other, flags),
        }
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

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        if message.flags.contains(Flags::TRANSMIT_COMPLETE) && PEERS_ARE_STOPPED.get() {
            return Ok(());
        }
        let unclaimed = self.receives[usize::from(!self.is_callee)].fetch_sub(1, SeqCst);
        assert!(unclaimed > 0, "the receiver is not ready");
        self.domain.begin(message.context, &self.tx, &message.buffers, Access::SEND);
        let message = Message { buffers: Buffers::new(message.buffers.segments), ..*message };
        // SAFETY: the caller's promise.
        unsafe { self.inner.send(&message) }.inspect_err(|_| {
            self.receives[usize::from(!self.is_callee)].fetch_add(1, SeqCst);
            self.domain.end(message.context);
        })
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        self.domain.begin(message.context, &self.rx, &message.buffers, Access::RECV);
        self.receives[usize::from(self.is_callee)].fetch_add(1, SeqCst);
        let message = Message { buffers: Buffers::new(message.buffers.segments), ..*message };
        // SAFETY: the caller's promise.
        unsafe { self.inner.recv(&message) }.inspect_err(|_| self.domain.end(message.context))
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        assert!(rma.buffers.total() <= 2 << 20);
        self.domain.begin(rma.context, &self.tx, &rma.buffers, Access::READ);
        READ_BYTES.fetch_add(rma.buffers.total(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { self.inner.read(&Rma { buffers: Buffers::new(rma.buffers.segments), ..*rma }) }
            .inspect_err(|_| self.domain.end(rma.context))
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        assert!(data.len() <= 55);
        self.inner.connect(address, data)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        self.inner.accept(data)
    }
}

//! tcp, made to demand what RDMA hardware does. It panics where the hardware would fail.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};
use std::time::Duration;

use weft_api::*;

use super::device::{Memory, check_descriptors};
use super::pair::Pair;

thread_local! {
    /// Whether this thread's peers seem stopped: a send that needs their answer never ends.
    pub static PEERS_ARE_STOPPED: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread's sends are taken, and never leave or end.
    pub static SENDS_ARE_STUCK: Cell<bool> = const { Cell::new(false) };
    /// Whether this thread's calls fail.
    pub static CALLS_FAIL: Cell<bool> = const { Cell::new(false) };
}

/// The receives that a connection's two ends have posted and no send has claimed, by the
/// address of the caller.
static RECEIVES: LazyLock<Mutex<HashMap<Address, Arc<[AtomicIsize; 2]>>>> =
    LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It has tiny queues, and its completions have no order.
    Meagre,
    /// It has windows and shared receive contexts, and a send waits for a receive.
    InfiniBand,
    /// It has neither, and a refusal cancels a whole batch.
    Iwarp,
    /// The same, from siw's vendor.
    Siw,
}

impl Kind {
    pub fn longest(self) -> usize {
        if self == Self::InfiniBand { 2 << 20 } else { 300_000 }
    }

    /// The entries in a transmit queue and in a receive queue.
    fn depths(self) -> (usize, usize) {
        if self == Self::Meagre { (5, 7) } else { (384, 384) }
    }
}

pub struct Strict(pub Arc<dyn Provider>, pub Kind);

impl Provider for Strict {
    fn name(&self) -> &str {
        ["strict", "ib", "iwarp", "siw"][self.1 as usize]
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut offers = self.0.offers(query, below)?;
        offers.retain(|offer| offer.endpoint.kind == EndpointType::MSG);
        for offer in &mut offers {
            offer.mode = Mode::RX_CQ_DATA | Mode::CONTEXT2;
            offer.domain.mr_mode =
                MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
            (offer.domain.mr_key_size, offer.endpoint.max_msg_size) = (4, self.1.longest());
            (offer.tx.size, offer.rx.size) = self.1.depths();
            offer.tx.inject_size = 64;
            offer.endpoint.protocol = match self.1 {
                Kind::Meagre => Protocol::UNSPEC,
                Kind::InfiniBand => Protocol::RDMA_CM_IB_RC,
                Kind::Iwarp | Kind::Siw => Protocol::IWARP,
            };
            offer.nic.get_or_insert_default().vendor_id =
                (self.1 == Kind::Siw).then(|| "0x626d74".into());
        }
        Ok(offers)
    }

    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(Arc::new(StrictFabric(self.0.fabric(attr, below)?, self.1)))
    }
}

struct StrictFabric(Arc<dyn Fabric>, Kind);

impl Fabric for StrictFabric {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { self.0.clone().domain(info) }?;
        let (memory, operations) = (Memory::new(), Mutex::default());
        Ok(Arc::new(StrictDomain { inner, kind: self.1, memory, operations }))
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
    kind: Kind,
    memory: Memory,
    /// For each operation under way, the room left in its queue.
    operations: Mutex<HashMap<Context, Weak<AtomicIsize>>>,
}

impl StrictDomain {
    fn begin(&self, context: Context, room: &Arc<AtomicIsize>) {
        assert!(room.fetch_sub(1, SeqCst) > 0, "a queue overflowed");
        let earlier = self.operations.lock().unwrap().insert(context, Arc::downgrade(room));
        assert!(earlier.is_none_or(|room| room.strong_count() == 0), "a context is in use");
        // SAFETY: `Mode::CONTEXT2` makes these bytes ours.
        unsafe { std::ptr::with_exposed_provenance_mut::<[u8; 64]>(context.0).write([0xee; 64]) };
    }

    fn end(&self, context: Context) {
        let room = self.operations.lock().unwrap().remove(&context).unwrap();
        room.upgrade().map(|room| room.fetch_add(1, SeqCst));
    }

    fn wrap(self: Arc<Self>, inner: Arc<dyn Endpoint>, sizes: [usize; 2]) -> StrictEndpoint {
        let [tx, rx] = sizes.map(|size| Arc::new(AtomicIsize::new(size as isize)));
        let pair = Arc::new(Mutex::new(Pair::new(self.kind, self.memory.counts.clone())));
        let (queue, receives) = Default::default();
        StrictEndpoint { inner, domain: self, tx, rx, receives, is_callee: false, pair, queue }
    }
}

impl Domain for StrictDomain {
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>> {
        assert!(info.tx.size <= self.kind.depths().0 && info.rx.size <= self.kind.depths().1);
        let inner = self.inner.clone().endpoint(info, token)?;
        let is_callee = info.handle.is_some();
        let caller = if is_callee { info.dest_addr.clone().unwrap() } else { inner.address()? };
        let mut known = RECEIVES.lock().unwrap();
        if !is_callee {
            known.insert(caller.clone(), Arc::default());
        }
        let endpoint = self.wrap(inner, [info.tx.size, info.rx.size]);
        Ok(Arc::new(StrictEndpoint { receives: known[&caller].clone(), is_callee, ..endpoint }))
    }

    fn shared_rx(self: Arc<Self>, attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        assert!(self.kind == Kind::InfiniBand, "a send could find the context empty");
        let inner = self.inner.clone().shared_rx(attr)?;
        Ok(Arc::new(self.wrap(inner, [0, attr.size])))
    }

    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>> {
        let (inner, (pairs, ended)) =
            (self.inner.clone().completion_queue(attr)?, Default::default());
        Ok(Arc::new(StrictQueue { inner, domain: self, pairs, ended }))
    }

    fn address_vector(self: Arc<Self>, _attr: &AvAttr) -> Result<Arc<dyn AddressVector>> {
        Err(Errno::ENOSYS.into())
    }

    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        Ok(self.memory.register(request))
    }

    fn has_windows(&self) -> bool {
        self.kind == Kind::InfiniBand
    }
}

struct StrictQueue {
    inner: Arc<dyn CompletionQueue>,
    domain: Arc<StrictDomain>,
    /// Those with reads or writes, which are carried out when the queue is next read.
    pairs: Mutex<Vec<Weak<Mutex<Pair>>>>,
    ended: Mutex<VecDeque<(Context, Result<()>)>>,
}

impl Waitable for StrictQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        let is_idle =
            self.pairs.lock().unwrap().is_empty() && self.ended.lock().unwrap().is_empty();
        if is_idle { self.inner.try_wait() } else { Err(Errno::EAGAIN.into()) }
    }
}

impl CompletionQueue for StrictQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let mut ended = self.ended.lock().unwrap();
        for pair in self.pairs.lock().unwrap().drain(..).filter_map(|pair| pair.upgrade()) {
            ended.extend(pair.lock().unwrap().carry_out());
        }
        let entries = match ended.pop_front_if(|(_, outcome)| outcome.is_ok()) {
            Some((context, _)) => {
                std::slice::from_mut(entries[0].write(Completion { context, ..Default::default() }))
            }
            None if !ended.is_empty() => return Err(Errno::EAVAIL.into()),
            None => self.inner.read(entries, sources)?,
        };
        entries.iter().for_each(|entry| self.domain.end(entry.context));
        // Completions have no order unless an offer promises one.
        if self.domain.kind == Kind::Meagre {
            entries.reverse();
        }
        Ok(entries)
    }

    fn read_failure(&self) -> Option<Failure> {
        let own = self.ended.lock().unwrap().pop_front_if(|(_, outcome)| outcome.is_err());
        let own = own.map(|(context, outcome)| {
            Failure::new(Completion { context, ..Default::default() }, outcome.unwrap_err())
        });
        let failure = own.or_else(|| self.inner.read_failure());
        failure.inspect(|failure| self.domain.end(failure.completion.context))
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
    pair: Arc<Mutex<Pair>>,
    queue: OnceLock<Arc<StrictQueue>>,
}

impl StrictEndpoint {
    fn transfer(&self, rma: &Rma<'_>, writes: bool) -> Result<()> {
        self.domain.begin(rma.context, &self.tx);
        self.pair.lock().unwrap().post(rma, writes);
        let queue = self.queue.get().unwrap();
        queue.pairs.lock().unwrap().push(Arc::downgrade(&self.pair));
        queue.signal()
    }
}

impl Endpoint for StrictEndpoint {
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let resource = match resource {
            Resource::CompletionQueue(queue) => {
                let queue = self.queue.get_or_init(|| downcast(queue).unwrap());
                Resource::CompletionQueue(queue.inner.clone())
            }
            Resource::Endpoint(shared) => {
                Resource::Endpoint(downcast::<Self>(shared)?.inner.clone())
            }
            other => other,
        };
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

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        let needs_answer = message.flags.contains(Flags::TRANSMIT_COMPLETE);
        if SENDS_ARE_STUCK.get() || (needs_answer && PEERS_ARE_STOPPED.get()) {
            return Ok(());
        }
        let unclaimed = self.receives[usize::from(!self.is_callee)].fetch_sub(1, SeqCst);
        assert!(unclaimed > 0 || self.domain.kind == Kind::InfiniBand, "the receiver is not ready");
        check_descriptors(&message.buffers, Access::SEND);
        self.domain.begin(message.context, &self.tx);
        let message = Message { buffers: Buffers::new(message.buffers.segments), ..*message };
        // SAFETY: the caller's promise.
        unsafe { self.inner.send(&message) }.inspect_err(|_| {
            self.receives[usize::from(!self.is_callee)].fetch_add(1, SeqCst);
            self.domain.end(message.context);
        })
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        check_descriptors(&message.buffers, Access::RECV);
        self.domain.begin(message.context, &self.rx);
        self.receives[usize::from(self.is_callee)].fetch_add(1, SeqCst);
        let message = Message { buffers: Buffers::new(message.buffers.segments), ..*message };
        // SAFETY: the caller's promise.
        unsafe { self.inner.recv(&message) }.inspect_err(|_| self.domain.end(message.context))
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        self.transfer(rma, false)
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        self.transfer(rma, true)
    }

    fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        assert!(data.len() <= 55);
        self.domain.memory.counts.connections.fetch_add(1, SeqCst);
        if CALLS_FAIL.get() { Err(Errno::ENOMEM.into()) } else { self.inner.connect(address, data) }
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        assert!(data.len() <= 55);
        self.inner.accept(data)
    }
}

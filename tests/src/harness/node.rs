//! An endpoint with its queues, and the calls that cases make on it.

use std::cell::RefCell;
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use weft_api::{
    Access, AddressVector, AvFlags, Bind, Completion, CompletionQueue, Counter, CounterEvents,
    Domain, Endpoint, EndpointType, Errno, Event, EventFailure, EventQueue, Fabric, Failure, Flags,
    Info, MemoryKind, MemoryRegion, MrFlags, MrMode, PeerId, QueueAttr, Registration, Resource,
    Result, Segment, Token, WaitObject,
};

use super::buffer::{Buffer, LOCAL, REMOTE, Remote, Span, Window};
use super::job::Job;
use super::ledger::{Ledger, Op, Outcome};
use super::memory::{Host, Memory};
use super::pattern::{KIB, MIB};
use super::post::Post;
use super::seat::Seat;
use super::wish::Wish;

/// The endpoint comes first, so that it closes before what it uses.
pub struct Node<'a> {
    pub endpoint: Arc<dyn Endpoint>,
    pub counters: Vec<Arc<dyn Counter>>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Option<Arc<dyn EventQueue>>,
    vector: Option<Arc<dyn AddressVector>>,
    pub domain: Arc<dyn Domain>,
    pub info: Info,
    /// Each rank's number, once they have met.
    pub peers: Vec<PeerId>,
    pub job: &'a Job<'a>,
    pub memory: &'static dyn Memory,
    /// Whether to stay, when dropped, until every rank is done.
    pub lingers: bool,
    /// Whether it stays out of the library while it waits for other ranks.
    pub is_absent: bool,
    ledger: RefCell<Ledger>,
}

pub const ENDPOINT: Token = Token(11);
pub const LISTENER: Token = Token(12);

pub fn next_event(queue: &Arc<dyn EventQueue>) -> Option<Result<Event, EventFailure>> {
    match queue.read(false) {
        Ok(event) => event.map(Ok),
        Err(error) => {
            assert_eq!(error.errno(), Errno::EAVAIL);
            Some(Err(queue.read_failure(false).expect("a failure after EAVAIL")))
        }
    }
}

impl<'a> Node<'a> {
    pub fn new(
        job: &'a Job<'a>,
        wish: &Wish,
        info: Info,
        fabric: Option<Arc<dyn Fabric>>,
    ) -> Result<Self> {
        let fabric = fabric.map_or_else(|| weft::raw::registry().fabric(&info.fabric), Ok)?;
        // SAFETY: cases that use several threads ask for `Threading::SAFE`.
        let domain = unsafe { fabric.clone().domain(&info) }?;
        let queue = domain.clone().completion_queue(&wish.queue)?;
        let endpoint = domain.clone().endpoint(&info, ENDPOINT)?;
        endpoint.bind(Resource::CompletionQueue(queue.clone()), wish.bind)?;
        let connects = info.endpoint.kind == EndpointType::MSG;
        let (mut vector, mut events, mut counters) = (None, None, Vec::new());
        if !connects {
            let vector = vector.insert(domain.clone().address_vector(&wish.vector)?);
            endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty())?;
        }
        let joins = weft_api::Caps::COLLECTIVE | weft_api::Caps::MULTICAST;
        if connects || info.caps.intersects(joins) {
            let attr = QueueAttr::new(0, WaitObject::FD);
            let events = events.insert(fabric.clone().event_queue(&attr)?);
            endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty())?;
        }
        for &counted in &wish.counters {
            let counter = match domain.clone().counter(CounterEvents::COMP, wish.queue.wait) {
                Err(error) if error.errno() == Errno::ENOSYS => job.lacks(error),
                counter => counter?,
            };
            endpoint.bind(Resource::Counter(counter.clone()), counted)?;
            counters.push(counter);
        }
        endpoint.enable()?;
        Ok(Self {
            endpoint,
            counters,
            queue,
            events,
            vector,
            domain,
            info,
            peers: Vec::new(),
            job,
            memory: job.memory(),
            lingers: false,
            is_absent: false,
            ledger: RefCell::default(),
        })
    }

    /// The calling thread's node on a seat. Its buffers are in host memory, since a GPU's context
    /// is one thread's.
    pub fn at(job: &'a Job<'a>, seat: &Seat) -> Self {
        let Seat { endpoint, queue, vector, domain, info, peers } = seat.clone();
        Self {
            endpoint,
            counters: Vec::new(),
            queue,
            events: None,
            vector: Some(vector),
            domain,
            info,
            peers,
            job,
            memory: &Host,
            lingers: false,
            is_absent: false,
            ledger: RefCell::default(),
        }
    }

    /// Learns the number of each rank, and stays from now on until all of them are done.
    #[track_caller]
    pub fn meet(&mut self) {
        self.peers = match self.vector {
            Some(_) => self.introduce(&self.endpoint),
            None => vec![PeerId::ANY; self.job.size],
        };
        self.lingers = true;
    }

    pub fn vector(&self) -> &Arc<dyn AddressVector> {
        self.vector.as_ref().unwrap()
    }

    pub fn address(&self) -> Vec<u8> {
        self.endpoint.address().unwrap().to_vec()
    }

    #[track_caller]
    pub fn insert(&self, address: &[u8]) -> PeerId {
        self.vector().insert(address, AvFlags::empty()).unwrap()
    }

    /// Inserts the address of one such endpoint of each rank, and waits until all have.
    #[track_caller]
    pub fn introduce(&self, endpoint: &Arc<dyn Endpoint>) -> Vec<PeerId> {
        let addresses = self.swap(&endpoint.address().unwrap());
        let peers = addresses.iter().map(|address| self.insert(address)).collect();
        self.barrier();
        peers
    }

    /// Opens and enables another endpoint on the same queue and address vector.
    #[track_caller]
    pub fn sibling(&self, info: &Info, more: &[(Resource, Bind)]) -> Arc<dyn Endpoint> {
        let queue = (Resource::CompletionQueue(self.queue.clone()), Bind::SEND | Bind::RECV);
        self.endpoint_with(info, &[more, &[queue]].concat())
    }

    /// Opens and enables another endpoint, which is bound to those and to the address vector.
    #[track_caller]
    pub fn endpoint_with(&self, info: &Info, bound: &[(Resource, Bind)]) -> Arc<dyn Endpoint> {
        let endpoint = self.domain.clone().endpoint(info, ENDPOINT).unwrap();
        let vector = (Resource::AddressVector(self.vector().clone()), Bind::empty());
        for (resource, flags) in bound.iter().cloned().chain([vector]) {
            endpoint.bind(resource, flags).unwrap();
        }
        endpoint.enable().unwrap();
        endpoint
    }

    /// Another queue, which a thread can sleep on.
    pub fn new_queue(&self) -> Arc<dyn CompletionQueue> {
        self.domain.clone().completion_queue(&QueueAttr::new(0, WaitObject::FD)).unwrap()
    }

    /// A seat for an endpoint or context that is bound to that queue.
    pub fn seat_for(&self, endpoint: Arc<dyn Endpoint>, queue: Arc<dyn CompletionQueue>) -> Seat {
        let (vector, domain) = (self.vector().clone(), self.domain.clone());
        Seat { endpoint, queue, vector, domain, info: self.info.clone(), peers: Vec::new() }
    }

    /// Opens an endpoint that shares only the address vector, as every rank does at this point.
    #[track_caller]
    pub fn seat(&self, more: &[(Resource, Bind)]) -> Seat {
        let queue = self.new_queue();
        let own = (Resource::CompletionQueue(queue.clone()), Bind::SEND | Bind::RECV);
        let endpoint = self.endpoint_with(&self.info, &[more, &[own]].concat());
        Seat { peers: self.introduce(&endpoint), ..self.seat_for(endpoint, queue) }
    }

    /// Whether transfers this long are to be tried.
    pub fn carries(&self, len: usize) -> bool {
        len <= self.info.endpoint.max_msg_size.min(self.job.options.largest)
    }

    /// Lengths on each side of every threshold of the engine and the transports.
    pub fn sizes(&self) -> Vec<usize> {
        let edges = [
            1,
            64,
            256,
            KIB,
            4 * KIB,
            8 * KIB,
            16 * KIB,
            32 * KIB,
            64 * KIB,
            128 * KIB,
            512 * KIB,
            MIB,
        ];
        let around = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
        around.chain([1472, 300_001, 4 * MIB + 3]).filter(|&len| self.carries(len)).collect()
    }

    /// One length for each protocol.
    pub fn few_sizes(&self) -> Vec<usize> {
        let sizes = [8, 1000, 40 * KIB + 1, 200 * KIB + 3, 2 * MIB + 5];
        sizes.into_iter().filter(|&len| self.carries(len)).collect()
    }

    /// A context for an operation that is about to be posted.
    pub fn expect(&self, repeats: bool) -> Op {
        self.ledger.borrow_mut().expect(repeats)
    }

    /// Closes an operation's record: any further completion of it fails the case.
    pub fn forget(&self, op: Op) {
        self.ledger.borrow_mut().forget(op);
    }

    /// Expects one more completion under the context of an operation that has just ended.
    pub fn reopen(&self, op: Op) -> Op {
        self.ledger.borrow_mut().reopen(op)
    }

    /// Reads up to that many entries, and says whether there were any.
    fn read<const MOST: usize>(&self) -> bool {
        let (mut entries, mut sources) = ([MaybeUninit::uninit(); MOST], [PeerId::ANY; MOST]);
        let ledger = &mut *self.ledger.borrow_mut();
        match self.queue.read(&mut entries, &mut sources) {
            Ok([]) => return false,
            Ok(read) => read.iter().zip(sources).for_each(|(&e, from)| ledger.enter(Ok((e, from)))),
            Err(error) => {
                assert_eq!(error.errno(), Errno::EAVAIL, "{error}");
                let failure = self.queue.read_failure().expect("a failure after EAVAIL");
                ledger.enter(Err(Box::new(failure)));
            }
        }
        true
    }

    pub fn read_one(&self) -> bool {
        self.read::<1>()
    }

    /// Reads the queue until it is empty.
    pub fn progress(&self) {
        while self.read::<16>() {}
    }

    #[track_caller]
    pub fn until<T>(&self, what: impl Display, mut attempt: impl FnMut() -> Option<T>) -> T {
        self.job.until(what, || {
            attempt().or_else(|| {
                self.progress();
                None
            })
        })
    }

    /// Keeps polling for a while, to give what must not happen the time to.
    pub fn linger(&self, time: Duration) {
        let end = Instant::now() + time;
        self.until("end of the wait", || (Instant::now() > end).then_some(()));
    }

    /// An operation's next outcome, if it has been read from the queue.
    pub fn take(&self, op: Op) -> Option<Outcome> {
        self.ledger.borrow_mut().take(op)
    }

    pub fn pending(&self, op: Op) -> bool {
        self.ledger.borrow().pending(op)
    }

    #[track_caller]
    pub fn outcome(&self, op: Op) -> Outcome {
        self.until("completion", || self.take(op))
    }

    /// Waits for an operation, which must succeed.
    #[track_caller]
    pub fn done(&self, op: Op) -> Completion {
        self.outcome(op).unwrap().0
    }

    #[track_caller]
    pub fn all_done(&self, ops: impl IntoIterator<Item = Op>) {
        for op in ops.into_iter().collect::<Vec<_>>() {
            self.done(op);
        }
    }

    /// Waits for an operation, which must fail.
    #[track_caller]
    pub fn failed(&self, op: Op) -> Failure {
        *self.outcome(op).expect_err("the operation should have failed")
    }

    /// The next entry that has no context.
    pub fn take_unsolicited(&self) -> Option<Outcome> {
        self.ledger.borrow_mut().take_unsolicited()
    }

    #[track_caller]
    pub fn event(&self) -> Result<Event, EventFailure> {
        self.until("event", || next_event(self.events.as_ref().unwrap()))
    }

    #[track_caller]
    pub fn hear(&self, from: usize) -> Vec<u8> {
        match self.is_absent {
            true => self.job.hear(from),
            false => self.until("word from another rank", || self.job.try_hear(from)),
        }
    }

    /// What every rank gives.
    #[track_caller]
    pub fn swap(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        (0..self.job.size).for_each(|rank| self.job.tell(rank, bytes));
        let mut all = Vec::new();
        for rank in 0..self.job.size {
            all.push(self.hear(rank));
        }
        all
    }

    #[track_caller]
    pub fn barrier(&self) {
        self.job.others().for_each(|rank| self.job.tell(rank, &[]));
        for rank in self.job.others() {
            self.hear(rank);
        }
    }

    pub fn buffer(&self, len: usize) -> Buffer {
        let registers = self.info.domain.mr_mode.contains(MrMode::LOCAL)
            || self.memory.kind() != MemoryKind::SYSTEM;
        Buffer::new(self.memory, len, |whole| {
            registers.then(|| self.register(&self.request(&[whole], LOCAL)))
        })
    }

    /// A buffer with the payload of that seed.
    pub fn payload(&self, seed: usize, len: usize) -> Buffer {
        let buffer = self.buffer(len);
        buffer.fill(0..len, seed);
        buffer
    }

    pub fn holding(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.buffer(bytes.len());
        buffer.write(0, bytes);
        buffer
    }

    /// A request for a region with a key of its own.
    pub fn request<'b>(&self, segments: &'b [Segment], access: Access) -> Registration<'b> {
        static KEYS: AtomicU64 = AtomicU64::new(1000);
        let (requested_key, kind) = (KEYS.fetch_add(1, Ordering::Relaxed), self.memory.kind());
        let flags = MrFlags::empty();
        Registration::new(segments, access)
            .with_key(requested_key)
            .with_flags(flags)
            .on_device(kind, 0)
    }

    #[track_caller]
    pub fn register(&self, request: &Registration<'_>) -> Arc<dyn MemoryRegion> {
        // SAFETY: cases drop a region before its buffer.
        let region = unsafe { self.domain.clone().register(request) }.unwrap();
        if self.info.domain.mr_mode.contains(MrMode::ENDPOINT) {
            region.bind(Resource::Endpoint(self.endpoint.clone()), Bind::empty()).unwrap();
            region.enable().unwrap();
        }
        region
    }

    /// What a peer needs to reach a region that starts with this span.
    pub fn remote(&self, first: Span, region: &Arc<dyn MemoryRegion>) -> Remote {
        let by_address = self.info.domain.mr_mode.intersects(MrMode::VIRT_ADDR | MrMode::BASIC);
        Remote { address: if by_address { first.0.base as u64 } else { 0 }, key: region.key() }
    }

    /// Every rank's region, in exchange for ours.
    #[track_caller]
    pub fn share(&self, first: Span, region: &Arc<dyn MemoryRegion>) -> Vec<Remote> {
        let all = self.swap(&self.remote(first, region).to_bytes());
        all.iter().map(|bytes| Remote::from_bytes(bytes)).collect()
    }

    #[track_caller]
    pub fn window(&self, buffer: Buffer) -> Window {
        let region = self.register(&self.request(&[buffer.all().0], REMOTE));
        Window { of: self.share(buffer.all(), &region), region: Some(region), buffer }
    }

    pub fn with(&'a self, peer: PeerId) -> Post<'a> {
        Post::new(self, peer)
    }

    pub fn to(&'a self, rank: usize) -> Post<'a> {
        self.with(self.peers[rank])
    }

    pub fn any(&'a self) -> Post<'a> {
        self.with(PeerId::ANY)
    }

    /// Sends a checked message to a rank, and waits until it has left.
    #[track_caller]
    pub fn give(&'a self, rank: usize, seed: usize, len: usize) {
        self.to(rank).tag(seed as u64).give(seed, len);
    }

    /// Receives what [`give`](Self::give) sent.
    #[track_caller]
    pub fn get(&'a self, seed: usize, len: usize) {
        self.any().tag(seed as u64).get(seed, len);
    }

    /// A message each way between two ranks, which also opens their link.
    #[track_caller]
    pub fn greet(&'a self, rank: usize) {
        let (ours, theirs) = (self.payload(self.job.rank, 64), self.buffer(64));
        let tagged = self.info.caps & weft_api::Caps::TAGGED;
        let flags = Flags::from_bits_retain(tagged.bits()) | Flags::COMPLETION;
        let post = |from: usize| self.to(rank).tag_bits(!(from as u64)).flags(flags);
        self.all_done([post(rank).recv(&theirs), post(self.job.rank).send(&ours)]);
        theirs.holds(rank);
    }

    /// Ends a case that has broken a link, after which either side may be told of a loss.
    pub fn end_with_losses(&mut self) {
        self.lingers = false;
        self.barrier();
        while let Some(entry) = self.take_unsolicited() {
            assert_eq!(entry.unwrap_err().error.errno(), weft_api::Errno::ECONNRESET);
        }
    }
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        self.is_absent = false;
        if self.lingers {
            self.barrier();
            self.progress();
            assert_eq!(self.take_unsolicited(), None, "an entry that nobody expected");
            self.job.barrier();
        }
    }
}

//! An endpoint with its queues, and a ledger that sees each operation complete exactly once.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{
    AddressVector, AvFlags, Bind, Completion, CompletionQueue, Context, Counter, CounterEvents,
    Domain, Endpoint, EndpointType, Errno, Event, EventFailure, EventQueue, Fabric, Failure, Flags,
    Info, PassiveEndpoint, PeerId, QueueAttr, Resource, Result, Token, WaitObject,
};

use super::job::Job;
use super::memory::Memory;
use super::pattern::{KIB, MIB};
use super::wish::Wish;

/// An operation that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op(pub Context);

/// A completion with its source, or a failure.
pub type Outcome = std::result::Result<(Completion, PeerId), Box<Failure>>;

struct Record {
    /// What `FI_CONTEXT2` lets a provider use. Its address is the context.
    scratch: Box<[u64; 8]>,
    outcomes: VecDeque<Outcome>,
    /// Whether it is a multi-receive buffer, which completes until it is released.
    repeats: bool,
    ended: bool,
}

#[derive(Default)]
struct Ledger {
    records: HashMap<Context, Record>,
    /// Kept for a while, so that a second completion is not taken for a newer operation's.
    retired: VecDeque<Record>,
    /// Entries without a context.
    unsolicited: VecDeque<Outcome>,
}

impl Ledger {
    fn enter(&mut self, outcome: Outcome) {
        let entry = outcome.as_ref().map_or_else(|failure| failure.completion, |done| done.0);
        if entry.context == Context(0) {
            return self.unsolicited.push_back(outcome);
        }
        let record = self.records.get_mut(&entry.context).filter(|record| !record.ended);
        let record = record.unwrap_or_else(|| panic!("no such operation is open: {outcome:?}"));
        record.ended = !record.repeats || entry.flags.contains(Flags::MULTI_RECV);
        record.outcomes.push_back(outcome);
    }
}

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
    ledger: RefCell<Ledger>,
}

pub const ENDPOINT: Token = Token(11);
pub const LISTENER: Token = Token(12);

/// A passive endpoint with its queue.
pub struct Listener {
    pub endpoint: Arc<dyn PassiveEndpoint>,
    pub events: Arc<dyn EventQueue>,
    pub fabric: Arc<dyn Fabric>,
}

impl<'a> Job<'a> {
    /// An endpoint that knows, or is connected to, those of the other ranks.
    #[track_caller]
    pub fn open(&'a self, wish: impl Into<Wish>) -> Node<'a> {
        let wish = wish.into();
        let mut node = match self.target.kind {
            EndpointType::MSG => self.connected(&wish),
            _ => self.alone(wish),
        };
        node.peers = match node.vector {
            Some(_) => node.introduce(&node.endpoint),
            None => vec![PeerId::ANY; self.size],
        };
        node.lingers = true;
        node
    }

    /// An endpoint that knows nobody.
    #[track_caller]
    pub fn alone(&'a self, wish: impl Into<Wish>) -> Node<'a> {
        let wish = wish.into();
        self.build(&wish, self.offer(&wish), None).unwrap()
    }

    #[track_caller]
    pub fn listen(&self, wish: &Wish) -> Listener {
        let info = self.offer(wish);
        let fabric = weft::raw::registry().fabric(&info.fabric).unwrap();
        let attr = QueueAttr::new(0, WaitObject::FD);
        let events = fabric.clone().event_queue(&attr).unwrap();
        let endpoint = fabric.clone().passive_endpoint(&info, LISTENER).unwrap();
        endpoint.bind(events.clone()).and_then(|()| endpoint.listen()).unwrap();
        Listener { endpoint, events, fabric }
    }

    #[track_caller]
    pub fn event(&self, queue: &Arc<dyn EventQueue>) -> Result<Event, EventFailure> {
        self.until("event", || next_event(queue))
    }

    #[track_caller]
    fn connected(&'a self, wish: &Wish) -> Node<'a> {
        let node = if self.rank == 0 {
            let listener = self.listen(wish);
            self.tell(1, &listener.endpoint.address().unwrap());
            let event = self.event(&listener.events);
            let Ok(Event::Request { info, .. }) = event else { panic!("{event:?}") };
            let node = self.build(wish, *info, Some(listener.fabric.clone())).unwrap();
            node.endpoint.accept(&[]).unwrap();
            node
        } else {
            let node = self.alone(wish.clone());
            node.endpoint.connect(&self.hear(0), &[]).unwrap();
            node
        };
        assert!(matches!(node.event(), Ok(Event::Connected { source: ENDPOINT, .. })));
        node
    }

    pub fn build(
        &'a self,
        wish: &Wish,
        info: Info,
        fabric: Option<Arc<dyn Fabric>>,
    ) -> Result<Node<'a>> {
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
                Err(error) if error.errno() == Errno::ENOSYS => self.lacks(error),
                counter => counter?,
            };
            endpoint.bind(Resource::Counter(counter.clone()), counted)?;
            counters.push(counter);
        }
        endpoint.enable()?;
        Ok(Node {
            endpoint,
            counters,
            queue,
            events,
            vector,
            domain,
            info,
            peers: Vec::new(),
            job: self,
            memory: self.memory(),
            lingers: false,
            ledger: RefCell::default(),
        })
    }
}

fn next_event(queue: &Arc<dyn EventQueue>) -> Option<Result<Event, EventFailure>> {
    match queue.read(false) {
        Ok(event) => event.map(Ok),
        Err(error) => {
            assert_eq!(error.errno(), Errno::EAVAIL);
            Some(Err(queue.read_failure(false).expect("a failure after EAVAIL")))
        }
    }
}

impl Node<'_> {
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
        let endpoint = self.domain.clone().endpoint(info, ENDPOINT).unwrap();
        let queue = (Resource::CompletionQueue(self.queue.clone()), Bind::SEND | Bind::RECV);
        let vector = (Resource::AddressVector(self.vector().clone()), Bind::empty());
        for (resource, flags) in more.iter().cloned().chain([queue, vector]) {
            endpoint.bind(resource, flags).unwrap();
        }
        endpoint.enable().unwrap();
        endpoint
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
        let scratch = Box::new([0; 8]);
        let context = Context(scratch.as_ptr() as usize);
        let record = Record { scratch, outcomes: VecDeque::new(), repeats, ended: false };
        self.ledger.borrow_mut().records.insert(context, record);
        Op(context)
    }

    /// Closes an operation's record: any further completion of it fails the case.
    pub fn forget(&self, op: Op) {
        let ledger = &mut *self.ledger.borrow_mut();
        ledger.retired.extend(ledger.records.remove(&op.0));
        if ledger.retired.len() > 4096 {
            ledger.retired.pop_front();
        }
    }

    /// Expects one more completion under the context of an operation that has just ended.
    pub fn reopen(&self, op: Op) -> Op {
        let ledger = &mut *self.ledger.borrow_mut();
        let at = ledger.retired.iter().rposition(|old| old.scratch.as_ptr() as usize == op.0.0);
        let record = ledger.retired.remove(at.unwrap()).unwrap();
        ledger.records.insert(op.0, Record { ended: false, ..record });
        op
    }

    /// Reads the queue until it is empty.
    pub fn progress(&self) {
        let (mut entries, mut sources) = ([MaybeUninit::uninit(); 16], [PeerId::ANY; 16]);
        let ledger = &mut *self.ledger.borrow_mut();
        loop {
            match self.queue.read(&mut entries, &mut sources) {
                Ok([]) => return,
                Ok(read) => {
                    read.iter().zip(sources).for_each(|(&e, from)| ledger.enter(Ok((e, from))))
                }
                Err(error) => {
                    assert_eq!(error.errno(), Errno::EAVAIL, "{error}");
                    let failure = self.queue.read_failure().expect("a failure after EAVAIL");
                    ledger.enter(Err(Box::new(failure)));
                }
            }
        }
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
        let mut ledger = self.ledger.borrow_mut();
        let record = ledger.records.get_mut(&op.0).expect("the operation is closed");
        let outcome = record.outcomes.pop_front()?;
        if record.ended && record.outcomes.is_empty() {
            drop(ledger);
            self.forget(op);
        }
        Some(outcome)
    }

    pub fn pending(&self, op: Op) -> bool {
        self.ledger.borrow().records[&op.0].outcomes.is_empty()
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
        self.ledger.borrow_mut().unsolicited.pop_front()
    }

    #[track_caller]
    pub fn event(&self) -> Result<Event, EventFailure> {
        self.until("event", || next_event(self.events.as_ref().unwrap()))
    }

    #[track_caller]
    pub fn hear(&self, from: usize) -> Vec<u8> {
        self.until("word from another rank", || self.job.try_hear(from))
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
}

impl Drop for Node<'_> {
    fn drop(&mut self) {
        if self.lingers {
            self.barrier();
            self.progress();
            assert_eq!(self.take_unsolicited(), None, "an entry that nobody expected");
            self.job.barrier();
        }
    }
}

//! A worker's queue pairs, and the record of what each has outstanding.
//!
//! The device's completion queues are not the application's. Each work queue reserves room for all
//! its entries on one of them, so only unsolicited writes could overrun one, and polling moves entries on to the
//! application's queues, which grow until they hold new operations back.

mod batch;
mod bell;
mod device;
mod limits;
mod linger;
mod pair;
mod pool;
mod receipts;
mod receive;
mod report;
mod request;
mod scratch;
mod send;
mod shared;

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_api::{Errno, Error, Message, Result, headroom};
use weft_domain::{Id, IdMap, Resources};
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, QueuePair, SharedReceiveQueue, cm};

use batch::Batch;
pub use device::OpenDevice;
pub use limits::Limits;
pub(crate) use linger::Linger;
use pair::Pair;
pub(crate) use pair::{Arrivals, PairConfig};
use pool::{Pool, Reservation};
use receipts::Receipts;
use receive::Posted;
pub(crate) use report::{Reporter, error_of};
pub use request::Request;
use shared::Shared;

use crate::events::Mailbox;

/// The most segments in one work request.
pub const SEGMENT_LIMIT: usize = 16;

/// The most completions that one poll takes from one queue.
const POLL_BATCH: usize = 32;
/// The unsolicited writes that may arrive at a pair between two polls. Nothing holds more back.
const UNSOLICITED_ROOM: usize = 16 << 10;
/// How long a broken pair is given to flush its requests, before they are failed without it.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(20);
const LAST_RECEIVE_STEP: Duration = Duration::from_micros(50);

// A work request's id: these flags, its queue's label from bit 32, and its own number below.
const RECEIVE: u64 = 1 << 63;
const SHARED: u64 = 1 << 62;

#[inline]
fn queue_id(flags: u64, key: Id) -> u64 {
    flags | key.to_bits() << 32
}

#[inline]
fn key_in(id: u64) -> Id {
    Id::from_bits((id & !(RECEIVE | SHARED)) >> 32)
}

#[inline]
fn number_in(id: u64) -> u32 {
    id as u32
}

/// The kind of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// Reliable and connected. Any error ends it.
    Connected,
    /// Unreliable datagrams.
    Datagram,
    /// EFA's reliable datagrams, which complete in any order.
    Scalable,
}

/// A queue pair's name in its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairId(Id);

/// A shared receive queue's name in its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedId(Id);

/// What the owner of a connected pair has to act on.
#[derive(Debug)]
pub enum Notice {
    /// The peer has sent something, so it holds the connection to be established.
    FirstData,
    /// The pair has failed.
    Broken(Error),
}

/// What a poll of the device's queues found.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Polled {
    Nothing,
    Failure,
    Entries,
}

/// All the work queues of a worker.
pub struct Queues {
    pairs: IdMap<Pair>,
    shared: IdMap<Shared>,
    /// The pairs that take from a shared queue, or take unsolicited writes, by the number in their
    /// completions.
    by_number: HashMap<u32, Id>,
    held_sends: Batch<ibv_send_wr>,
    held_receives: Batch<ibv_recv_wr>,
    pool: Pool,
    device: Arc<OpenDevice>,
    mailbox: Mailbox,
    notices: Vec<(Id, Notice)>,
    exit_wait: Linger,
}

impl Queues {
    /// No queues yet, and nothing on the device.
    pub fn new(device: Arc<OpenDevice>) -> Self {
        Self {
            pairs: IdMap::default(),
            shared: IdMap::default(),
            by_number: HashMap::new(),
            held_sends: Batch::default(),
            held_receives: Batch::default(),
            pool: Pool::default(),
            device,
            mailbox: Mailbox::default(),
            notices: Vec::new(),
            exit_wait: Linger::default(),
        }
    }

    /// Takes over the queues of another worker, whose resources are now among these.
    pub fn absorb(&mut self, mut other: Self, resources: &mut Resources) {
        other.flush(resources);
        if other.pool.len() > 0 {
            self.allocate_batches();
        }
        self.pairs.absorb(other.pairs);
        self.shared.absorb(other.shared);
        self.by_number.extend(other.by_number);
        self.pool.absorb(other.pool);
        self.mailbox.absorb(other.mailbox, &self.device.router, resources);
        self.notices.extend(other.notices);
    }

    fn allocate_batches(&mut self) {
        self.held_sends.allocate();
        self.held_receives.allocate();
    }

    /// A name for an endpoint, which its pair, its notices and its connection's events will carry.
    pub(crate) fn new_label(&mut self, resources: &Resources) -> Id {
        self.mailbox.new_label(&self.device.router, resources)
    }

    pub(crate) fn drop_label(&mut self, label: Id) {
        self.mailbox.drop_label(&self.device.router, label);
    }

    /// Has the events of a request's identifier come to the endpoint with that label.
    pub fn adopt(&self, id: &mut cm::Id, label: Id) -> Result<()> {
        self.device.router.adopt(id, label)
    }

    /// Makes ready for a work queue with that many entries.
    fn reserve(&mut self, resources: &mut Resources, entries: usize) -> Result<Reservation> {
        self.allocate_batches();
        let reservation = self.pool.reserve(&self.device, resources, entries)?;
        self.mailbox.watch(resources).inspect_err(|_| self.release(resources, &reservation))?;
        Ok(reservation)
    }

    fn release(&mut self, resources: &mut Resources, reservation: &Reservation) {
        self.pool.release(resources, reservation);
        if self.pool.len() == 0 {
            self.mailbox.unwatch(resources);
        }
    }

    pub(crate) fn open(
        &mut self,
        resources: &mut Resources,
        key: Id,
        config: PairConfig,
        create: impl FnOnce(PairAttr) -> Result<QueuePair>,
    ) -> Result<PairId> {
        let Limits { sends, receives, send_segments, receive_segments, inline, .. } = config.limits;
        headroom::charge(headroom::LARGE_OBJECT)?;
        let own = |count: usize| if config.shared.is_some() { 0 } else { count as u32 };
        let cap = ibv_qp_cap {
            max_send_wr: Limits::places_for(sends, self.device.is_iwarp) as u32,
            max_recv_wr: own(receives),
            max_send_sge: send_segments as u32,
            max_recv_sge: own(receive_segments + usize::from(config.service == Service::Datagram)),
            max_inline_data: inline as u32,
        };
        let own = (cap.max_send_wr + cap.max_recv_wr) as usize;
        let spare = if config.arrivals.is_unsolicited { UNSOLICITED_ROOM } else { 0 };
        let entries = (own + spare).min(self.device.largest_queue).max(own);
        let reservation = self.reserve(resources, entries)?;
        let shared = config.shared.map(|id| &self.shared[id.0]);
        let attr = PairAttr {
            domain: self.device.domain.clone(),
            sent: self.pool.queue(&reservation),
            received: self.pool.queue(shared.map_or(&reservation, |shared| shared.reservation())),
            shared: shared.map(|shared| shared.device().clone()),
            cap,
            device_memory: config.device_memory,
            label: key.to_bits() as usize,
        };
        let device = create(attr).inspect_err(|_| self.release(resources, &reservation))?;
        if config.shared.is_some() || config.arrivals.is_unsolicited {
            self.by_number.insert(device.number(), key);
        }
        Ok(PairId(self.pairs.insert(key, Pair::new(device, key, config, reservation))))
    }

    /// The device's pair, unless it has been ended.
    pub fn device(&self, id: PairId) -> Result<&QueuePair> {
        self.pairs[id.0].device()
    }

    /// On iWARP, the byte that peers read to learn that their data has arrived.
    pub fn landmark(&self) -> Option<rdma_t> {
        self.device.is_iwarp.then(|| self.device.scratch.landmark())
    }

    /// Lets a connected pair send, to a peer that serves that many reads at once.
    pub fn set_ready(&mut self, id: PairId, reads: u8, peers_landmark: Option<rdma_t>) {
        self.pairs[id.0]
            .set_ready(self.device.is_iwarp.then(|| Receipts::new(reads, peers_landmark)));
    }

    /// Posts a transmit operation.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`]. An address handle must outlive the pair.
    #[inline]
    pub unsafe fn post(
        &mut self,
        resources: &mut Resources,
        id: PairId,
        request: &Request<'_>,
    ) -> Result<()> {
        if self.held_sends.queue().is_some_and(|queue| key_in(queue) != id.0) {
            self.flush(resources);
        }
        if self.pairs[id.0].send_room() == 0 {
            self.progress(resources);
        }
        self.pairs[id.0].config().transmit.admit(resources)?;
        if self.pairs[id.0].add_send(&mut self.held_sends, &self.device.scratch, request)? {
            resources.output_held();
        } else {
            self.flush(resources);
        }
        Ok(())
    }

    /// Hands the device what is held back. Receives go first, since a send may tell of them.
    #[inline]
    fn flush(&mut self, resources: &mut Resources) {
        self.flush_receives(resources);
        if let Some(queue) = self.held_sends.queue() {
            let pair = &mut self.pairs[key_in(queue)];
            // SAFETY: whoever posted each request promised it.
            unsafe { pair.post_sends(resources, &mut self.held_sends, &self.device.scratch) };
        }
    }

    #[inline]
    fn flush_receives(&mut self, resources: &mut Resources) {
        let Some(queue) = self.held_receives.queue() else { return };
        let (key, batch) = (key_in(queue), &mut self.held_receives);
        if queue & SHARED == 0 {
            // SAFETY: whoever posted each receive promised it.
            return unsafe { self.pairs[key].post_receives(resources, batch) };
        }
        let shared = &mut self.shared[key];
        let taker = shared.last_taker().and_then(|key| self.pairs.get(key));
        let reporter = taker.map(|pair| pair.config().receive).unwrap_or_default();
        // SAFETY: as above.
        if let Err(error) = unsafe { shared.post(resources, batch, &reporter) } {
            tracing::warn!("a shared receive queue refuses receives: {error}");
        }
    }

    /// Posts a receive to a pair, or to the shared queue that it takes from.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`].
    #[inline]
    pub(crate) unsafe fn receive(
        &mut self,
        resources: &mut Resources,
        id: PairId,
        message: &Message<'_>,
    ) -> Result<()> {
        let config = self.pairs[id.0].config();
        config.receive.admit(resources)?;
        if let Some(shared) = config.shared {
            // SAFETY: the caller's promise.
            return unsafe { self.receive_shared(resources, shared, message) };
        }
        self.add_receive(resources, queue_id(RECEIVE, id.0), |this| {
            this.pairs[id.0].add_receive(&mut this.held_receives, &this.device.scratch, message)
        })
    }

    /// Posts a receive to a shared queue.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`].
    #[inline]
    pub unsafe fn receive_shared(
        &mut self,
        resources: &mut Resources,
        id: SharedId,
        message: &Message<'_>,
    ) -> Result<()> {
        if let Some(pair) = self.shared[id.0].last_taker().and_then(|key| self.pairs.get(key)) {
            pair.config().receive.admit(resources)?;
        }
        let queue = queue_id(RECEIVE | SHARED, id.0);
        self.add_receive(resources, queue, |this| {
            let lead = this.device.scratch.for_empty_receive(message);
            this.shared[id.0].add(message, lead, (&mut this.held_receives, queue))
        })
    }

    /// Has `add` put a receive for that work queue into the batch, and posts it unless it may wait.
    #[inline]
    fn add_receive(
        &mut self,
        resources: &mut Resources,
        queue: u64,
        add: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        if self.held_receives.queue() != Some(queue) {
            self.flush_receives(resources);
        }
        let may_wait = add(self);
        match may_wait {
            Ok(true) => resources.output_held(),
            _ => self.flush_receives(resources),
        }
        may_wait.map(drop)
    }

    /// Stops a pair, and fails all that it has outstanding. Later operations get `cause`.
    pub fn end(&mut self, resources: &mut Resources, id: PairId, cause: Error) {
        self.flush(resources);
        let Ok(device) = self.pairs[id.0].device() else { return };
        let number = device.number();
        // Only the device knows which of the requests that asked for no completion have finished.
        // On iWARP that says little, and siw does not flush what is posted to a broken pair.
        let spared = |pair: &Pair, is_iwarp| if is_iwarp { pair.sends().unsignalled() } else { 0 };
        let is_iwarp = self.device.is_iwarp;
        let is_pending = |pair: &Pair| pair.sends().len() > spared(pair, is_iwarp);
        if device.enter(IBV_QPS_ERR).is_ok() {
            if !is_iwarp {
                self.pairs[id.0].confirm_flush(&mut self.held_sends, &self.device.scratch);
                self.flush(resources);
            }
            let deadline = Instant::now() + FLUSH_TIMEOUT;
            while is_pending(&self.pairs[id.0]) && Instant::now() < deadline {
                self.poll(resources);
            }
            self.await_last_receive(id);
        }
        // Some drivers discard a pair's completions along with it.
        self.drain(resources, id);
        let cancelled =
            Errno::ECANCELED.because(cause.reason().unwrap_or("the connection has ended"));
        self.pairs[id.0].destroy(cause);
        self.drain(resources, id);
        self.by_number.remove(&number);
        let pair = &mut self.pairs[id.0];
        pair.fail_all(spared(pair, is_iwarp), resources, &cancelled);
    }

    /// Waits until a stopped pair has flushed the shared receive that it was filling, if any. One that
    /// is destroyed sooner takes that receive along (InfiniBand specification, 10.3.1).
    fn await_last_receive(&mut self, id: PairId) {
        let deadline = Instant::now() + self.device.last_receive_timeout();
        while self.pairs[id.0].may_hold_shared_receive() {
            let is_late = Instant::now() >= deadline;
            self.fetch_events();
            self.take_events();
            if is_late {
                return self.device.note_last_receive(!self.pairs[id.0].may_hold_shared_receive());
            } else if self.pairs[id.0].may_hold_shared_receive() {
                std::thread::sleep(LAST_RECEIVE_STEP);
            }
        }
    }

    /// Polls until no entry of a pair is left to be taken for one of the next pair in its place.
    fn drain(&mut self, resources: &mut Resources, id: PairId) {
        // Each poll that fails takes an entry, unless the queue is broken.
        let mut failures_left = self.pairs[id.0].reservation().entries();
        loop {
            match self.poll(resources) {
                Polled::Entries => {}
                Polled::Failure if failures_left > 0 => failures_left -= 1,
                _ => return,
            }
        }
    }

    /// Closes a pair. What it has outstanding is never reported.
    pub(crate) fn close(&mut self, resources: &mut Resources, id: PairId) {
        self.flush(resources);
        self.pairs[id.0].stop_reporting();
        self.end(resources, id, Errno::ESHUTDOWN.because("the endpoint was closed"));
        let pair = self.pairs.remove(id.0).expect("it is closed once");
        for (_, shared) in self.shared.iter_mut() {
            shared.forget(id.0);
        }
        self.notices.retain(|&(owner, _)| owner != id.0);
        self.release(resources, pair.reservation());
    }

    /// Opens a shared receive queue.
    pub fn open_shared(&mut self, resources: &mut Resources, limits: Limits) -> Result<SharedId> {
        let device =
            SharedReceiveQueue::new(&self.device.domain, limits.receives, limits.receive_segments)?;
        let reservation = self.reserve(resources, limits.receives)?;
        let label = self.new_label(resources);
        Ok(SharedId(self.shared.insert(label, Shared::new(device, limits, reservation))))
    }

    /// Closes a shared receive queue that no pair takes from.
    pub fn close_shared(&mut self, resources: &mut Resources, id: SharedId) {
        self.flush_receives(resources);
        let shared = self.shared.remove(id.0).expect("it is closed once");
        self.release(resources, shared.reservation());
        self.drop_label(id.0);
    }

    /// How many more sends, and how many more receives, a pair takes.
    pub(crate) fn room(&self, id: PairId) -> (usize, usize) {
        let pair = &self.pairs[id.0];
        let shared = pair.config().shared;
        (pair.send_room(), shared.map_or(pair.receive_room(), |id| self.shared_room(id)))
    }

    /// How many more receives a shared queue takes.
    pub fn shared_room(&self, id: SharedId) -> usize {
        self.shared[id.0].room()
    }

    /// Posts what is held back and reports what has finished.
    #[inline]
    pub fn progress(&mut self, resources: &mut Resources) {
        self.flush(resources);
        self.poll(resources);
    }

    #[inline]
    fn poll(&mut self, resources: &mut Resources) -> Polled {
        let mut room = [MaybeUninit::uninit(); POLL_BATCH];
        let mut found = Polled::Nothing;
        for index in 0..self.pool.len() {
            let Some(entries) = self.pool.poll(index, &mut room) else {
                found = found.max(Polled::Failure);
                continue;
            };
            for entry in entries {
                found = Polled::Entries;
                let (key, number) = (key_in(entry.wr_id), number_in(entry.wr_id));
                let notify = |owner, notice| self.notices.push((owner, notice));
                if entry.wr_id & SHARED != 0 {
                    let taker = self.by_number.get(&entry.qp_num).copied();
                    if let Some(shared) = self.shared.get_mut(key)
                        && let Some(posted) = shared.take(number, taker)
                        && let Some(taker) = taker
                    {
                        self.pairs[taker].complete_receive(resources, posted, entry, notify);
                    }
                } else if entry.wr_id == 0 && entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
                    if let Some(&taker) = self.by_number.get(&entry.qp_num) {
                        self.pairs[taker].complete_receive(
                            resources,
                            Posted::none(),
                            entry,
                            notify,
                        );
                    }
                } else if let Some(pair) = self.pairs.get_mut(key) {
                    if entry.wr_id & RECEIVE == 0 {
                        pair.complete_send(resources, number, entry, notify);
                    } else if let Some(posted) = pair.take_receive(number) {
                        pair.complete_receive(resources, posted, entry, notify);
                    }
                }
            }
        }
        found
    }

    /// Prepares to sleep. Returns false if there was work.
    pub fn arm(&mut self, resources: &mut Resources) -> bool {
        self.flush(resources);
        self.pool.arm() && self.poll(resources) != Polled::Entries
    }

    /// Posts what is held back and takes the device's asynchronous events.
    pub fn upkeep(&mut self, resources: &mut Resources) {
        self.flush(resources);
        self.take_events();
    }

    /// Reads the domain's events, for a caller that waits and may itself be the service thread.
    pub fn fetch_events(&self) {
        self.device.router.route();
    }

    fn take_events(&mut self) {
        while let Some((label, event)) = self.mailbox.next_of_device() {
            let Some(pair) = self.pairs.get_mut(label) else { continue };
            match event.kind {
                // What stopped the pair has a completion or an event of its own.
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    pair.note_last_receive();
                    self.device.note_last_receive(true);
                }
                IBV_EVENT_COMM_EST => self.notices.push((label, Notice::FirstData)),
                _ => {
                    let reason = format!("the device reports: {}", event.text);
                    self.notices.push((label, Notice::Broken(Errno::ECONNABORTED.because(reason))));
                }
            }
        }
    }

    /// Takes the connection manager's oldest event, with the label of an endpoint that may have closed.
    pub fn next_connection_event(&self) -> Option<(Id, cm::Event)> {
        self.mailbox.next_of_connections()
    }

    /// The process is exiting. Takes a step towards knowing that all injected messages have left.
    /// Returns how long to pause before another, or `None` when the wait is over.
    pub fn part(&mut self, resources: &mut Resources, now: Instant) -> Option<Duration> {
        self.upkeep(resources);
        let pairs: Vec<_> = self.pairs.iter().map(|(key, _)| PairId(key)).collect();
        let unsettled = pairs.into_iter().filter(|&id| !self.settle(resources, id)).count();
        (unsettled > 0).then(|| self.exit_wait.pause(now, weft_api::settings::peer_timeout()))?
    }

    /// Works towards knowing that the peer has what the application takes as sent, and says whether
    /// it has.
    pub(crate) fn settle(&mut self, resources: &mut Resources, id: PairId) -> bool {
        self.flush(resources);
        self.pairs[id.0].confirm_for_close(&mut self.held_sends, &self.device.scratch);
        self.progress(resources);
        !self.pairs[id.0].sends().hold_close()
    }

    /// Takes the oldest notice, with the label of its endpoint.
    #[inline]
    pub fn next_notice(&mut self) -> Option<(Id, Notice)> {
        (!self.notices.is_empty()).then(|| self.notices.remove(0))
    }

    /// A pair, as the endpoint at that address.
    pub fn describe(&self, id: PairId, address: String) -> weft_inspect::record::Endpoint {
        let (transmits, posted) = self.pairs.get(id.0).map_or((0, 0), Pair::levels);
        weft_inspect::record::Endpoint { address, transmits, posted, ..Default::default() }
    }
}

//! A domain's queue pairs, and the record of what each has outstanding.
//!
//! The device's completion queues are not the application's. Each work queue reserves room for all
//! its entries on one of them, so none can overrun, and polling moves entries on to the
//! application's queues, which grow until they hold new operations back.

mod batch;
mod limits;
mod linger;
mod pair;
mod pool;
mod receive;
mod report;
mod request;
mod scratch;
mod send;

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Errno, Error, Message, Result, headroom};
use weft_domain::Resources;
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, ProtectionDomain, QueuePair, SharedReceiveQueue};

use batch::Batch;
pub use limits::Limits;
pub(crate) use linger::Linger;
use pair::Pair;
pub(crate) use pair::PairConfig;
use pool::{Pool, Reservation};
use receive::Receives;
pub(crate) use report::{Reporter, error_of};
pub use request::Request;
use scratch::Scratch;

use crate::Port;

/// The most segments in one work request.
pub const SEGMENT_LIMIT: usize = 16;

/// The most completions that one poll takes from one queue.
const POLL_BATCH: usize = 32;
/// How long a broken pair is given to flush its requests, before they are failed without it.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(20);

// A work request's id: these flags, its queue's number from bit 32, and its own number below.
const RECEIVE: u64 = 1 << 63;
const SHARED: u64 = 1 << 62;

fn request_id(flags: u64, queue: usize, number: u32) -> u64 {
    flags | (queue as u64) << 32 | u64::from(number)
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

/// A queue pair's place in its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairId(usize);

/// A shared receive queue's place in its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedId(usize);

/// What the owner of a connected pair has to act on.
#[derive(Debug)]
pub enum Notice {
    /// The peer has sent something, so it holds the connection to be established.
    FirstData,
    /// The pair has failed.
    Broken(Error),
}

struct Shared {
    device: Arc<SharedReceiveQueue>,
    limits: Limits,
    reservation: Reservation,
    receives: Receives,
    /// The pair that last took a receive, whose queue stands for those of all that share.
    last_taker: Option<usize>,
}

/// All the work queues of a domain.
pub struct Queues {
    pairs: Slab<Pair>,
    shared: Slab<Shared>,
    /// The pairs that take from a shared queue, by the number in their completions.
    sharers: HashMap<u32, usize>,
    batch: Batch,
    pool: Pool,
    scratch: Scratch,
    domain: Arc<ProtectionDomain>,
    notices: Vec<(usize, Notice)>,
    exit_wait: Linger,
}

impl Queues {
    /// No queues yet.
    pub fn new(domain: &Arc<ProtectionDomain>, port: &Port) -> Result<Self> {
        Ok(Self {
            pairs: Slab::new(),
            shared: Slab::new(),
            sharers: HashMap::new(),
            batch: Batch::new(),
            pool: Pool::new(domain.context(), port.limits.max_cqe as usize)?,
            scratch: Scratch::new(domain)?,
            domain: domain.clone(),
            notices: Vec::new(),
            exit_wait: Linger::default(),
        })
    }

    /// Has the domain's sleepers and its service thread watch the device.
    pub(crate) fn watch(&self, resources: &mut Resources) -> Result<()> {
        use std::os::fd::AsFd;
        resources.watch(self.pool.descriptor())?;
        resources.watch_for_upkeep(self.domain.context().as_fd())
    }

    pub(crate) fn open(
        &mut self,
        config: PairConfig,
        create: impl FnOnce(PairAttr) -> Result<QueuePair>,
    ) -> Result<PairId> {
        let Limits { sends, receives, send_segments, receive_segments, inline, .. } = config.limits;
        headroom::charge(headroom::LARGE_OBJECT)?;
        headroom::charge_doubling::<Pair>(self.pairs.len(), self.pairs.capacity())?;
        let shared = config.shared.map(|id| &self.shared[id.0]);
        let own = |count: usize| if shared.is_some() { 0 } else { count as u32 };
        let cap = ibv_qp_cap {
            max_send_wr: sends as u32 + 1,
            max_recv_wr: own(receives),
            max_send_sge: send_segments as u32,
            max_recv_sge: own(receive_segments + usize::from(config.service == Service::Datagram)),
            max_inline_data: inline as u32,
        };
        let reservation = self.pool.reserve((cap.max_send_wr + cap.max_recv_wr) as usize)?;
        let attr = PairAttr {
            domain: self.domain.clone(),
            sent: self.pool.queue(&reservation),
            received: self.pool.queue(shared.map_or(&reservation, |shared| &shared.reservation)),
            shared: shared.map(|shared| shared.device.clone()),
            cap,
            label: self.pairs.vacant_key(),
        };
        let device = create(attr).inspect_err(|_| self.pool.release(&reservation))?;
        let key = self.pairs.vacant_key();
        if config.shared.is_some() {
            self.sharers.insert(device.number(), key);
        }
        Ok(PairId(self.pairs.insert(Pair::new(device, key, config, reservation))))
    }

    /// The device's pair, unless it has been ended.
    pub fn device(&self, id: PairId) -> Result<&QueuePair> {
        self.pairs[id.0].device()
    }

    /// Lets a connected pair send.
    pub fn set_ready(&mut self, id: PairId) {
        self.pairs[id.0].set_ready();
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
        if self.batch.pair() != id.0 {
            self.flush(resources);
        }
        if self.pairs[id.0].send_room() == 0 {
            self.progress(resources);
        }
        self.pairs[id.0].config().transmit.admit(resources)?;
        if self.pairs[id.0].add_send(&mut self.batch, &self.scratch, request)? {
            resources.output_held();
        } else {
            self.flush(resources);
        }
        Ok(())
    }

    /// Hands the device what is held back.
    #[inline]
    fn flush(&mut self, resources: &mut Resources) {
        if !self.batch.is_empty() {
            // SAFETY: whoever posted each request promised it.
            unsafe { self.pairs[self.batch.pair()].post_batch(resources, &mut self.batch) };
        }
    }

    /// Has a connection report on requests that asked for no completion.
    fn request_receipt(&mut self, resources: &mut Resources, id: PairId) {
        self.flush(resources);
        self.pairs[id.0].add_receipt(&mut self.batch);
        self.flush(resources);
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
        let pair = &mut self.pairs[id.0];
        pair.config().receive.admit(resources)?;
        // SAFETY: the caller's promise; the scratch memory outlives every pair.
        unsafe {
            match pair.config().shared {
                Some(shared) => self.receive_shared(resources, shared, message),
                None => pair.post_receive(&self.scratch, message),
            }
        }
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
        let Shared { device, limits, receives, last_taker, .. } = &mut self.shared[id.0];
        if let Some(pair) = last_taker.and_then(|key| self.pairs.get(key)) {
            pair.config().receive.admit(resources)?;
        }
        receives.add(message, limits, None, |number, segments| {
            // SAFETY: the caller's promise.
            unsafe { device.receive(request_id(RECEIVE | SHARED, id.0, number), segments) }
        })
    }

    /// Stops a pair, and fails all that it has outstanding. Later operations get `cause`.
    pub fn end(&mut self, resources: &mut Resources, id: PairId, cause: Error) {
        self.flush(resources);
        let Ok(device) = self.pairs[id.0].device() else { return };
        // Only the device knows which of the requests that asked for no completion have finished.
        if device.enter(IBV_QPS_ERR).is_ok() && !self.pairs[id.0].sends().is_empty() {
            self.request_receipt(resources, id);
            let deadline = Instant::now() + FLUSH_TIMEOUT;
            while !self.pairs[id.0].sends().is_empty() && Instant::now() < deadline {
                self.poll(resources);
            }
        }
        // Some drivers discard a pair's completions along with it.
        while self.poll(resources) {}
        let cancelled =
            Errno::ECANCELED.because(cause.reason().unwrap_or("the connection has ended"));
        self.pairs[id.0].destroy(cause);
        while self.poll(resources) {}
        self.pairs[id.0].fail_all(resources, &cancelled);
    }

    /// Closes a pair. What it has outstanding is never reported.
    pub(crate) fn close(&mut self, resources: &mut Resources, id: PairId) {
        self.flush(resources);
        self.pairs[id.0].stop_reporting();
        self.end(resources, id, Errno::ESHUTDOWN.because("the endpoint was closed"));
        let pair = self.pairs.remove(id.0);
        for (_, shared) in &mut self.shared {
            shared.last_taker.take_if(|key| *key == id.0);
        }
        self.sharers.retain(|_, &mut key| key != id.0);
        self.notices.retain(|&(owner, _)| owner != pair.config().owner);
        self.pool.release(pair.reservation());
    }

    /// Opens a shared receive queue.
    pub fn open_shared(&mut self, limits: Limits) -> Result<SharedId> {
        let device =
            SharedReceiveQueue::new(&self.domain, limits.receives, limits.receive_segments)?;
        let reservation = self.pool.reserve(limits.receives)?;
        Ok(SharedId(self.shared.insert(Shared {
            device,
            limits,
            reservation,
            receives: Receives::default(),
            last_taker: None,
        })))
    }

    /// Closes a shared receive queue that no pair takes from.
    pub fn close_shared(&mut self, id: SharedId) {
        self.pool.release(&self.shared.remove(id.0).reservation);
    }

    /// How many more sends, and how many more receives, a pair takes.
    pub(crate) fn room(&self, id: PairId) -> (usize, usize) {
        let pair = &self.pairs[id.0];
        let shared = pair.config().shared;
        (pair.send_room(), shared.map_or(pair.receive_room(), |id| self.shared_room(id)))
    }

    /// How many more receives a shared queue takes.
    pub fn shared_room(&self, id: SharedId) -> usize {
        self.shared[id.0].limits.receives - self.shared[id.0].receives.len()
    }

    /// Posts what is held back and reports what has finished.
    #[inline]
    pub fn progress(&mut self, resources: &mut Resources) {
        self.flush(resources);
        self.poll(resources);
    }

    /// Returns whether anything had finished.
    #[inline]
    fn poll(&mut self, resources: &mut Resources) -> bool {
        let mut room = [MaybeUninit::uninit(); POLL_BATCH];
        let mut any = false;
        for index in 0..self.pool.len() {
            for entry in self.pool.poll(index, &mut room) {
                any = true;
                let (queue, number) =
                    (((entry.wr_id & !(RECEIVE | SHARED)) >> 32) as usize, entry.wr_id as u32);
                let notify = |owner, notice| self.notices.push((owner, notice));
                if entry.wr_id & SHARED != 0 {
                    if let Some(shared) = self.shared.get_mut(queue)
                        && let Some(posted) = shared.receives.take(number)
                        && let Some(&key) = self.sharers.get(&entry.qp_num)
                    {
                        shared.last_taker = Some(key);
                        self.pairs[key].complete_receive(resources, posted, entry, notify);
                    }
                } else if let Some(pair) = self.pairs.get_mut(queue) {
                    if entry.wr_id & RECEIVE == 0 {
                        pair.complete_send(resources, number, entry, notify);
                    } else if let Some(posted) = pair.take_receive(number) {
                        pair.complete_receive(resources, posted, entry, notify);
                    }
                }
            }
        }
        any
    }

    /// Prepares to sleep. Returns false if there was work.
    pub fn arm(&mut self, resources: &mut Resources) -> bool {
        self.flush(resources);
        self.pool.arm() && !self.poll(resources)
    }

    /// Posts what is held back and takes the device's asynchronous events.
    pub fn upkeep(&mut self, resources: &mut Resources) {
        self.flush(resources);
        while let Some(event) = self.domain.context().next_event() {
            let notice = || match event.kind {
                IBV_EVENT_COMM_EST => Notice::FirstData,
                _ => Notice::Broken(
                    Errno::ECONNABORTED.because(format!("the device reports: {}", event.text)),
                ),
            };
            let all =
                matches!(event.kind, IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR);
            if all || event.kind == IBV_EVENT_PORT_ERR {
                tracing::warn!("an RDMA device reports: {}", event.text);
            }
            if let Some(pair) = event.pair.and_then(|key| self.pairs.get(key)) {
                self.notices.push((pair.config().owner, notice()));
            } else if all {
                self.notices
                    .extend(self.pairs.iter().map(|(_, pair)| (pair.config().owner, notice())));
            }
        }
    }

    /// The process is exiting. Takes a step towards knowing that all injected messages have left.
    /// Returns how long to pause before another, or `None` when the wait is over.
    pub fn part(&mut self, resources: &mut Resources, now: Instant) -> Option<Duration> {
        self.upkeep(resources);
        let pairs: Vec<_> = self.pairs.iter().map(|(key, _)| PairId(key)).collect();
        let unsettled = pairs.into_iter().filter(|&id| !self.settle(resources, id)).count();
        (unsettled > 0).then(|| self.exit_wait.pause(now))?
    }

    /// Works towards knowing that a pair's injected messages have left, and says whether they have.
    pub(crate) fn settle(&mut self, resources: &mut Resources, id: PairId) -> bool {
        if self.pairs[id.0].sends().has_injected() {
            self.request_receipt(resources, id);
            self.progress(resources);
        }
        !self.pairs[id.0].sends().has_injected()
    }

    /// Takes the oldest notice, with the number that its pair's owner chose.
    #[inline]
    pub fn next_notice(&mut self) -> Option<(usize, Notice)> {
        (!self.notices.is_empty()).then(|| self.notices.remove(0))
    }
}

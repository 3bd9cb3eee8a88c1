//! A domain's queue pairs, and the record of what each has outstanding.
//!
//! The device's completion queues are not the application's. Each work queue books room for all
//! its entries on one of them, so none can overrun, and polling moves entries on to the
//! application's queues, which grow.

mod batch;
mod pool;
mod receive;
mod report;
mod send;

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Errno, Error, Info, Result};
use weft_domain::Resources;
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, ProtectionDomain, QueuePair, Region, SharedReceiveQueue};

use batch::Batch;
use pool::{Booking, Pool};
use receive::Receives;
pub(crate) use report::Reporter;
pub use send::Request;
use send::Sends;

use crate::Port;

/// The most segments in one work request.
pub const SEGMENT_LIMIT: usize = 16;

/// The routing header that precedes each unreliable datagram.
const ROUTING_HEADER: usize = 40;
/// The most completions that one poll takes from one queue.
const POLL_BATCH: usize = 32;
/// How long a broken pair is given to flush its requests, before they are failed without it.
const FLUSH_PATIENCE: Duration = Duration::from_millis(20);

// A work request's id: these marks, its queue's number from bit 32, and its own number below.
const RECEIVE: u64 = 1 << 63;
const SHARED: u64 = 1 << 62;

fn request_id(marks: u64, queue: usize, number: u32) -> u64 {
    marks | (queue as u64) << 32 | u64::from(number)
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

/// The sizes of an endpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// Outstanding transmit operations.
    pub sends: usize,
    /// Posted receives.
    pub receives: usize,
    /// Segments in a transmit operation.
    pub send_segments: usize,
    /// Segments in a receive.
    pub receive_segments: usize,
    /// Bytes that a request can carry in itself.
    pub inline: usize,
    /// Bytes in a message.
    pub message: usize,
    /// Bytes in a read or a write.
    pub rma: usize,
}

impl Limits {
    /// The most that a port allows, other than inline data, which has to be tried.
    pub fn of_port(port: &Port, service: Service) -> Self {
        // One completion queue takes both directions, and one send is kept for flushing.
        let depth = port.limits.max_qp_wr.min(port.limits.max_cqe / 2).max(2) as usize - 1;
        let segments = (port.limits.max_sge as usize).min(SEGMENT_LIMIT);
        let longest = port.attr.max_msg_sz as usize;
        let datagrams = service == Service::Datagram;
        Self {
            sends: depth,
            receives: depth,
            send_segments: segments,
            receive_segments: segments - usize::from(datagrams),
            inline: 0,
            message: if datagrams { port.mtu() } else { longest },
            rma: if datagrams { 0 } else { longest },
        }
    }

    /// What `info` asks for, within these limits.
    pub fn within(self, info: &Info) -> Self {
        let pick = |asked: usize, usual: usize, most: usize| {
            most.min(if asked == 0 { usual } else { asked })
        };
        Self {
            sends: pick(info.tx.size, 384, self.sends),
            receives: pick(info.rx.size, 384, self.receives),
            send_segments: pick(info.tx.iov_limit, 1, self.send_segments),
            receive_segments: pick(info.rx.iov_limit, 1, self.receive_segments),
            inline: info.tx.inject_size.min(self.inline),
            ..self
        }
    }

    /// Writes them into an offer.
    pub fn describe(self, info: &mut Info) {
        (info.tx.size, info.tx.iov_limit, info.tx.inject_size) =
            (self.sends, self.send_segments, self.inline);
        (info.rx.size, info.rx.iov_limit) = (self.receives, self.receive_segments);
        info.endpoint.max_msg_size = self.message;
    }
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

/// What [`Queues::open`] makes a pair from.
pub(crate) struct Plan {
    pub service: Service,
    pub limits: Limits,
    pub transmit: Reporter,
    pub receive: Reporter,
    pub shared: Option<SharedId>,
    pub owner: usize,
}

struct Pair {
    /// The device's pair, or why there is none any more.
    device: Result<QueuePair>,
    number: u32,
    plan: Plan,
    booking: Booking,
    /// Whether it can send.
    ready: bool,
    heard_from_peer: bool,
    sends: Sends,
    receives: Receives,
}

struct Shared {
    device: Arc<SharedReceiveQueue>,
    limits: Limits,
    booking: Booking,
    receives: Receives,
}

/// All the work queues of a domain.
pub struct Queues {
    pairs: Slab<Pair>,
    shared: Slab<Shared>,
    /// The pairs that take from a shared queue, by the number in their completions.
    sharers: HashMap<u32, usize>,
    batch: Batch,
    pool: Pool,
    /// Takes what nobody wants: routing headers, and the old values of atomics that fetch nothing.
    sink: (Region, Box<[u64; ROUTING_HEADER / 8]>),
    domain: Arc<ProtectionDomain>,
    notices: Vec<(usize, Notice)>,
}

impl Queues {
    /// No queues yet.
    pub fn new(domain: &Arc<ProtectionDomain>, port: &Port) -> Result<Self> {
        let mut memory = Box::new([0; ROUTING_HEADER / 8]);
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: peers get no rights, and the region is dropped before the memory.
        let region = unsafe {
            domain.register(start..start + ROUTING_HEADER, None, IBV_ACCESS_LOCAL_WRITE)
        }?;
        Ok(Self {
            pairs: Slab::new(),
            shared: Slab::new(),
            sharers: HashMap::new(),
            batch: Batch::new(),
            pool: Pool::new(domain.context(), port.limits.max_cqe as usize)?,
            sink: (region, memory),
            domain: domain.clone(),
            notices: Vec::new(),
        })
    }

    fn sink(&self, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.sink.1.as_ptr().addr() as u64,
            length: length as u32,
            lkey: self.sink.0.local_key(),
        }
    }

    /// Has the domain's sleepers and its service thread watch the device.
    pub(crate) fn watch(&self, resources: &mut Resources) -> Result<()> {
        use std::os::fd::AsFd;
        resources.watch(self.pool.descriptor())?;
        resources.watch_for_upkeep(self.domain.context().as_fd())
    }

    pub(crate) fn open(
        &mut self,
        plan: Plan,
        create: impl FnOnce(PairAttr) -> Result<QueuePair>,
    ) -> Result<PairId> {
        let Limits { sends, receives, send_segments, receive_segments, inline, .. } = plan.limits;
        let shared = plan.shared.map(|id| &self.shared[id.0]);
        let own = |count: usize| if shared.is_some() { 0 } else { count as u32 };
        let cap = ibv_qp_cap {
            max_send_wr: sends as u32 + 1,
            max_recv_wr: own(receives),
            max_send_sge: send_segments as u32,
            max_recv_sge: own(receive_segments + usize::from(plan.service == Service::Datagram)),
            max_inline_data: inline as u32,
        };
        let booking = self.pool.book((cap.max_send_wr + cap.max_recv_wr) as usize)?;
        let attr = PairAttr {
            domain: self.domain.clone(),
            sent: self.pool.queue(&booking),
            received: self.pool.queue(shared.map_or(&booking, |shared| &shared.booking)),
            shared: shared.map(|shared| shared.device.clone()),
            cap,
            label: self.pairs.vacant_key(),
        };
        let device = create(attr).inspect_err(|_| self.pool.release(&booking))?;
        let number = device.number();
        if plan.shared.is_some() {
            self.sharers.insert(number, self.pairs.vacant_key());
        }
        let ready = plan.service != Service::Connected;
        Ok(PairId(self.pairs.insert(Pair {
            device: Ok(device),
            number,
            plan,
            booking,
            ready,
            heard_from_peer: ready,
            sends: Sends::default(),
            receives: Receives::default(),
        })))
    }

    /// The device's pair, unless it has been ended.
    pub fn device(&self, id: PairId) -> Result<&QueuePair> {
        self.pairs[id.0].device.as_ref().map_err(Error::clone)
    }

    /// Lets a connected pair send.
    pub fn set_ready(&mut self, id: PairId) {
        self.pairs[id.0].ready = true;
    }

    /// Stops a pair, and fails all that it has outstanding. Later operations get `cause`.
    pub fn end(&mut self, resources: &mut Resources, id: PairId, cause: Error) {
        self.flush(resources);
        let Ok(device) = &self.pairs[id.0].device else { return };
        // Only the device knows which of the requests that asked for no completion have finished.
        if device.enter(IBV_QPS_ERR).is_ok() && !self.pairs[id.0].sends.is_empty() {
            self.request_receipt(resources, id);
            let deadline = Instant::now() + FLUSH_PATIENCE;
            while !self.pairs[id.0].sends.is_empty() && Instant::now() < deadline {
                self.poll(resources);
            }
        }
        // Some drivers discard a pair's completions along with it.
        while self.poll(resources) {}
        let cancelled =
            Errno::ECANCELED.because(cause.reason().unwrap_or("the connection has ended"));
        self.pairs[id.0].device = Err(cause);
        while self.poll(resources) {}
        let Pair { sends, receives, plan, .. } = &mut self.pairs[id.0];
        sends.abandon(resources, &plan.transmit, &cancelled);
        receives.abandon(resources, &plan.receive, &cancelled);
    }

    /// Closes a pair. What it has outstanding is never reported.
    pub(crate) fn close(&mut self, resources: &mut Resources, id: PairId) {
        self.flush(resources);
        let pair = &mut self.pairs[id.0];
        (pair.plan.transmit, pair.sends) = Default::default();
        if pair.plan.shared.is_none() {
            pair.plan.receive = Reporter::default();
        }
        self.end(resources, id, Errno::ESHUTDOWN.because("the endpoint was closed"));
        let Pair { number, booking, plan, .. } = self.pairs.remove(id.0);
        self.sharers.retain(|&known, &mut key| (known, key) != (number, id.0));
        self.notices.retain(|&(owner, _)| owner != plan.owner);
        self.pool.release(&booking);
    }

    /// Opens a shared receive queue.
    pub fn open_shared(&mut self, limits: Limits) -> Result<SharedId> {
        let device =
            SharedReceiveQueue::new(&self.domain, limits.receives, limits.receive_segments)?;
        let booking = self.pool.book(limits.receives)?;
        Ok(SharedId(self.shared.insert(Shared {
            device,
            limits,
            booking,
            receives: Receives::default(),
        })))
    }

    /// Closes a shared receive queue that no pair takes from.
    pub fn close_shared(&mut self, id: SharedId) {
        self.pool.release(&self.shared.remove(id.0).booking);
    }

    /// How many more sends, and how many more receives, a pair takes.
    pub(crate) fn room(&self, id: PairId) -> (usize, usize) {
        let Pair { plan, sends, receives, .. } = &self.pairs[id.0];
        let receives =
            plan.shared.map_or(plan.limits.receives - receives.len(), |id| self.shared_room(id));
        (plan.limits.sends.saturating_sub(sends.len()), receives)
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
                match entry.wr_id & RECEIVE {
                    0 => self.sent(resources, queue, number, entry),
                    _ => self.received(resources, queue, number, entry),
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

    /// Posts what is held back and takes the device's asynchronous events. When the process is
    /// `exiting`, it also finds out whether injected messages have left.
    pub fn upkeep(&mut self, resources: &mut Resources, exiting: bool) {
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
                self.notices.push((pair.plan.owner, notice()));
            } else if all {
                self.notices.extend(self.pairs.iter().map(|(_, pair)| (pair.plan.owner, notice())));
            }
        }
        if exiting {
            let pairs: Vec<_> = self.pairs.iter().map(|(key, _)| PairId(key)).collect();
            pairs.into_iter().for_each(|id| _ = self.settle(resources, id));
        }
    }

    /// Works towards knowing that a pair's injected messages have left, and says whether they have.
    pub(crate) fn settle(&mut self, resources: &mut Resources, id: PairId) -> bool {
        if self.pairs[id.0].sends.has_injected() {
            self.request_receipt(resources, id);
            self.progress(resources);
        }
        !self.pairs[id.0].sends.has_injected()
    }

    /// Whether every injected message is known to have left.
    pub fn drained(&self) -> bool {
        self.pairs.iter().all(|(_, pair)| !pair.sends.has_injected())
    }

    /// Takes the oldest notice, with the number that its pair's owner chose.
    #[inline]
    pub fn next_notice(&mut self) -> Option<(usize, Notice)> {
        (!self.notices.is_empty()).then(|| self.notices.remove(0))
    }
}

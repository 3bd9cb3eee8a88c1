//! One queue pair: what it may post, and what its completions mean.

use std::mem::{replace, take};
use std::sync::Arc;

use weft_api::{Errno, Error, Flags, Message, PeerId, Result};
use weft_domain::{Id, Resources, TableId};
use weft_ibverbs::QueuePair;
use weft_ibverbs::sys::*;

use super::batch::Batch;
use super::pool::Reservation;
use super::receipts::Receipts;
use super::receive::{Posted, Receives};
use super::report::{error_of, is_local};
use super::scratch::{ROUTING_HEADER, Scratch};
use super::send::{Proof, Sends, Sent, UNSUPPORTED_FLAGS, gather, refusal, unregistered};
use super::{
    Limits, Notice, RECEIVE, Reporter, Request, SEGMENT_LIMIT, Service, SharedId, queue_id,
};
use crate::paths::Paths;
use crate::region::{ON_DEVICE, REGISTERED};

/// How a datagram pair reports what arrives.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// Whether a write's immediate data takes no receive.
    pub is_unsolicited: bool,
    /// Where senders are looked up, on a device that names them.
    pub sources: Option<(Arc<Paths>, TableId)>,
    /// Whether every completion names its sender, and not only a write's that takes a receive.
    pub names_all: bool,
}

/// What [`Queues::open`](super::Queues::open) makes a pair from.
pub(crate) struct PairConfig {
    pub service: Service,
    pub limits: Limits,
    pub transmit: Reporter,
    pub receive: Reporter,
    pub shared: Option<SharedId>,
    pub arrivals: Arrivals,
    pub device_memory: bool,
}

pub(super) struct Pair {
    /// The device's pair, or why there is none any more.
    device: Result<QueuePair>,
    /// Its endpoint's label.
    key: Id,
    config: PairConfig,
    reservation: Reservation,
    /// Whether it can send.
    ready: bool,
    heard_from_peer: bool,
    /// Whether the device has said that it takes no more from its shared queue.
    has_left_shared: bool,
    sends: Sends,
    /// Only on iWARP.
    receipts: Option<Receipts>,
    receives: Receives,
}

impl Pair {
    pub fn new(device: QueuePair, key: Id, config: PairConfig, reservation: Reservation) -> Self {
        let ready = config.service != Service::Connected;
        let sends = Sends::new(config.service != Service::Scalable);
        let (device, receipts, receives, heard_from_peer) =
            (Ok(device), None, Receives::default(), ready);
        Self {
            device,
            key,
            config,
            reservation,
            ready,
            heard_from_peer,
            has_left_shared: false,
            sends,
            receipts,
            receives,
        }
    }

    #[inline]
    pub fn device(&self) -> Result<&QueuePair> {
        self.device.as_ref().map_err(Error::clone)
    }

    #[inline]
    pub fn config(&self) -> &PairConfig {
        &self.config
    }

    pub fn reservation(&self) -> &Reservation {
        &self.reservation
    }

    #[inline]
    pub fn sends(&self) -> &Sends {
        &self.sends
    }

    /// Lets a connection send.
    pub fn set_ready(&mut self, receipts: Option<Receipts>) {
        (self.ready, self.receipts) = (true, receipts);
    }

    /// How many more sends it takes.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.config.limits.sends.saturating_sub(self.sends.len())
    }

    /// How many more receives its own receive queue takes.
    pub fn receive_room(&self) -> usize {
        self.config.limits.receives - self.receives.len()
    }

    /// The transmits that wait for their completions, and the receives.
    pub fn levels(&self) -> (usize, usize) {
        (self.sends.len() - self.sends.unsignalled(), self.receives.len())
    }

    /// Whether it may have taken a shared receive that has no completion yet.
    pub fn may_hold_shared_receive(&self) -> bool {
        self.config.shared.is_some() && !self.has_left_shared
    }

    pub fn note_last_receive(&mut self) {
        self.has_left_shared = true;
    }

    /// Checks and records a transmit operation, and adds it to the batch, which holds no other
    /// pair's. Returns whether it may wait there for more.
    #[inline]
    pub fn add_send(
        &mut self,
        batch: &mut Batch<ibv_send_wr>,
        scratch: &Scratch,
        request: &Request<'_>,
    ) -> Result<bool> {
        let &Request { opcode, kind, buffers, flags, .. } = request;
        self.device()?;
        let Self { key, config, ready, sends, receipts, .. } = self;
        let (limits, len, injected) =
            (&config.limits, buffers.total(), flags.contains(Flags::INJECT));
        if !*ready {
            return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
        }
        // EFA reads and writes one segment, and inlines no write.
        let is_plain = config.service == Service::Scalable && !kind.contains(Flags::MSG);
        let most_segments = if is_plain { 1 } else { limits.send_segments.min(SEGMENT_LIMIT) };
        if flags.intersects(UNSUPPORTED_FLAGS) || buffers.segments.len() > most_segments {
            return Err(refusal(flags, buffers.segments.len(), most_segments));
        }
        let outbound = opcode <= IBV_WR_SEND_WITH_IMM;
        let inject = if is_plain { 0 } else { limits.inject };
        let longest = match (injected && outbound, kind.contains(Flags::MSG)) {
            (true, _) => inject,
            (false, true) => limits.message,
            (false, false) => limits.rma,
        };
        if len > longest {
            return Err(Errno::EMSGSIZE
                .because(format!("such an operation moves at most {longest} bytes, not {len}")));
        }
        if sends.len() >= limits.sends {
            return Err(Errno::EAGAIN.into());
        }

        let hold = flags.contains(Flags::MORE) && !injected && !batch.nearly_full();
        let segments = batch.segments();
        let (mut count, all, any) = gather(&buffers, segments);
        // Beyond the inject size, only a descriptor vouches that the processor may read a buffer.
        let most_inline = if is_plain || all & REGISTERED == 0 { inject } else { limits.inline };
        let inline = outbound && len <= most_inline && any & ON_DEVICE == 0;
        if !inline && all & REGISTERED == 0 {
            return Err(unregistered());
        }
        if injected && outbound && !inline {
            return Err(Errno::EOPNOTSUPP.because("device memory cannot be injected"));
        }
        if kind.contains(Flags::ATOMIC) && buffers.segments.is_empty() {
            (segments[0], count) = (scratch.segment(8), 1);
        } else if is_plain && count == 0 {
            (segments[0], count) = (scratch.segment(0), 1);
        }

        let wants_entry = config.transmit.wants_entry(flags);
        let reported = wants_entry || config.transmit.counter(kind).is_some();
        let awaits_receipt = receipts.as_ref().is_some_and(|all| all.is_needed(request, reported));
        if receipts.as_mut().is_some_and(|all| !all.admit(opcode, awaits_receipt)) {
            return Err(Errno::EAGAIN.into());
        }
        let is_read = receipts.is_some() && opcode == IBV_WR_RDMA_READ;
        let mut target = request.target;
        if let Some(rdma) = receipts.as_ref().and_then(Receipts::landmark)
            && is_read
            && len == 0
        {
            (segments[0], count, target) = (scratch.segment(1), 1, wr_t { rdma });
        }
        let signalled = reported
            || is_read
            || sends.unsignalled() >= limits.sends / 4
            || sends.len() + 1 == limits.sends
            // Only a connection can be asked for a receipt later.
            || config.service == Service::Scalable
            || (config.service == Service::Datagram && !hold);
        let proof = match signalled {
            _ if awaits_receipt || is_read => Proof::Read,
            true => Proof::Own,
            false => Proof::Later,
        };
        let number = sends.push(Sent::new(request, len, wants_entry, proof));
        let queue = queue_id(0, *key);
        batch.set_remote(request.remote);
        let work = batch.add(queue);
        work.wr_id = queue | u64::from(number);
        (work.opcode, work.num_sge, work.wr) = (opcode, count as i32, target);
        work.imm_data = (request.data as u32).to_be();
        // siw refuses to fence a read, and iWARP answers reads in order anyway.
        let fenced =
            flags.contains(Flags::FENCE) && config.service == Service::Connected && !is_read;
        work.send_flags = if signalled && !awaits_receipt { IBV_SEND_SIGNALED } else { 0 }
            | if inline && len > 0 { IBV_SEND_INLINE } else { 0 }
            | if fenced { IBV_SEND_FENCE } else { 0 };
        if let Some(receipts) = receipts {
            receipts.note(work.wr_id, opcode, awaits_receipt);
        }
        Ok(hold)
    }

    /// Has a connection that is closing learn what its peer has, by a request that it adds to the
    /// empty batch. That is needed for injected messages, and on iWARP for all.
    pub fn confirm_for_close(&mut self, batch: &mut Batch<ibv_send_wr>, scratch: &Scratch) {
        match self.receipts.as_mut().map(Receipts::take_unconfirmed) {
            Some(true) if self.ready => self.add_receipt(batch, scratch, true),
            _ if self.sends.hold_close() => self.confirm_unsignalled(batch, scratch),
            _ => {}
        }
    }

    /// Has a stopped connection report, in the same way, once it has flushed all that it had.
    pub fn confirm_flush(&mut self, batch: &mut Batch<ibv_send_wr>, scratch: &Scratch) {
        if self.may_hold_shared_receive() && self.sends.len() == 0 {
            self.add_receipt(batch, scratch, false);
        } else {
            self.confirm_unsignalled(batch, scratch);
        }
    }

    /// Has a connection report on requests that asked for no completion.
    fn confirm_unsignalled(&mut self, batch: &mut Batch<ibv_send_wr>, scratch: &Scratch) {
        if self.config.service == Service::Connected && self.sends.unsignalled() > 0 {
            self.add_receipt(batch, scratch, false);
        }
    }

    fn add_receipt(
        &mut self,
        batch: &mut Batch<ibv_send_wr>,
        scratch: &Scratch,
        holds_close: bool,
    ) {
        if self.device.is_ok() {
            let proof = if self.landmark().is_some() { Proof::Read } else { Proof::Own };
            let number = self.sends.push(Sent::receipt(proof, holds_close));
            self.add_probe(batch, scratch, queue_id(0, self.key) | u64::from(number));
        }
    }

    fn landmark(&self) -> Option<rdma_t> {
        self.receipts.as_ref()?.landmark()
    }

    /// Adds a read of the peer's landmark, or else a write of no bytes, whose key is not checked.
    /// The peer's application sees neither.
    fn add_probe(&self, batch: &mut Batch<ibv_send_wr>, scratch: &Scratch, wr_id: u64) {
        let landmark = self.landmark();
        batch.segments()[0] = scratch.segment(1);
        *batch.add(queue_id(0, self.key)) = ibv_send_wr {
            wr_id,
            opcode: landmark.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_READ),
            num_sge: landmark.is_some().into(),
            send_flags: IBV_SEND_SIGNALED,
            wr: wr_t { rdma: landmark.unwrap_or_default() },
            ..Default::default()
        };
    }

    /// Hands the device a batch of this pair's transmit requests, and fails those that it refuses.
    ///
    /// # Safety
    /// As for [`Batch::post`].
    #[inline]
    pub unsafe fn post_sends(
        &mut self,
        resources: &mut Resources,
        batch: &mut Batch<ibv_send_wr>,
        scratch: &Scratch,
    ) {
        if let Some(id) = self.receipts.as_mut().and_then(Receipts::take_due) {
            self.add_probe(batch, scratch, id);
        }
        let device = self.device.as_ref().expect("a batch is posted before its pair is ended");
        // SAFETY: the caller's promise.
        if let Err((error, refused)) = unsafe { batch.post(device, self.config.service) } {
            self.sends.refuse(&refused, resources, &self.config.transmit, &error);
        }
    }

    /// Checks and records a receive for the pair's own receive queue, as [`Receives::add`] does.
    #[inline]
    pub fn add_receive(
        &mut self,
        batch: &mut Batch<ibv_recv_wr>,
        scratch: &Scratch,
        message: &Message<'_>,
    ) -> Result<bool> {
        self.device()?;
        let header =
            (self.config.service == Service::Datagram).then(|| scratch.segment(ROUTING_HEADER));
        let lead = header.or_else(|| scratch.for_empty_receive(message));
        self.receives.add(message, &self.config.limits, lead, (batch, queue_id(RECEIVE, self.key)))
    }

    /// Hands the device a batch of this pair's receives, and fails those that it refuses.
    ///
    /// # Safety
    /// Their memory must stay writable until they complete.
    #[inline]
    pub unsafe fn post_receives(
        &mut self,
        resources: &mut Resources,
        batch: &mut Batch<ibv_recv_wr>,
    ) {
        let device = self.device.as_ref().expect("a batch is posted before its pair is ended");
        // SAFETY: the caller's promise; the chain is linked.
        if let Err((error, refused)) = batch.post_with(|chain| unsafe { device.receive(chain) }) {
            self.receives.refuse(&refused, resources, &self.config.receive, &error);
        }
    }

    /// Reports the sends that a completion ends.
    #[inline]
    pub fn complete_send(
        &mut self,
        resources: &mut Resources,
        number: u32,
        entry: &ibv_wc,
        notify: impl FnOnce(Id, Notice),
    ) {
        if let Some(receipts) = &mut self.receipts {
            receipts.completed(entry);
        }
        let known = self.sends.complete(resources, &self.config.transmit, number, entry);
        if known && entry.status != IBV_WC_SUCCESS {
            self.handle_error(entry, notify);
        }
    }

    /// Takes a receive out of the record of the pair's own receive queue.
    #[inline]
    pub fn take_receive(&mut self, number: u32) -> Option<Posted> {
        self.receives.take(number)
    }

    /// Reports a receive, which was posted to this pair or to its shared queue.
    #[inline]
    pub fn complete_receive(
        &mut self,
        resources: &mut Resources,
        Posted { mut completion, flags, .. }: Posted,
        entry: &ibv_wc,
        notify: impl FnOnce(Id, Notice),
    ) {
        let config = &self.config;
        if entry.status != IBV_WC_SUCCESS {
            config.receive.fail(resources, completion, error_of(entry), entry.status);
            return self.handle_error(entry, notify);
        }
        if !replace(&mut self.heard_from_peer, true) {
            notify(self.key, Notice::FirstData);
        }
        let header = if config.service == Service::Datagram { ROUTING_HEADER } else { 0 };
        completion.len = (entry.byte_len as usize).saturating_sub(header);
        let written = entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
        if written {
            (completion.flags, completion.buffer) = (Flags::RMA | Flags::REMOTE_WRITE, 0);
        }
        let with_data = entry.wc_flags & IBV_WC_WITH_IMM != 0;
        if with_data {
            completion.flags |= Flags::REMOTE_CQ_DATA;
            completion.data = u32::from_be(entry.imm_data).into();
        }
        let Arrivals { is_unsolicited, sources, names_all } = &config.arrivals;
        let source = (sources.as_ref().filter(|_| *names_all || written && !is_unsolicited))
            .map_or(PeerId::ANY, |(paths, table)| paths.source(&resources[*table], entry));
        config.receive.succeed(
            resources,
            (completion, source),
            completion.len,
            with_data || config.receive.wants_entry(flags),
        );
    }

    #[cold]
    fn handle_error(&mut self, entry: &ibv_wc, notify: impl FnOnce(Id, Notice)) {
        let Ok(device) = &self.device else { return };
        match self.config.service {
            Service::Connected if take(&mut self.ready) || entry.status != IBV_WC_WR_FLUSH_ERR => {
                notify(self.key, Notice::Broken(error_of(entry)));
            }
            // A bad datagram halts only the send queue, and only until it is told to go on.
            Service::Datagram if device.state() == Ok(IBV_QPS_SQE) => _ = device.enter(IBV_QPS_RTS),
            Service::Scalable if is_local(entry) && device.state() == Ok(IBV_QPS_SQE) => {
                _ = device.enter(IBV_QPS_RTS);
            }
            _ => {}
        }
    }

    /// Stops reporting what it has outstanding, except for the receives of a shared queue.
    pub fn stop_reporting(&mut self) {
        (self.config.transmit, self.sends) = (Reporter::default(), Sends::new(true));
        if self.config.shared.is_none() {
            self.config.receive = Reporter::default();
        }
    }

    /// Destroys the device's pair. Later operations get `cause`.
    pub fn destroy(&mut self, cause: Error) {
        self.device = Err(cause);
    }

    /// Fails what is outstanding on a pair that was destroyed, but for the newest `spared` sends.
    pub fn fail_all(&mut self, spared: usize, resources: &mut Resources, error: &Error) {
        assert!(self.device.is_err(), "the device may still reach the buffers");
        self.sends.fail_all(spared, resources, &self.config.transmit, error);
        self.receives.fail_all(resources, &self.config.receive, error);
    }
}

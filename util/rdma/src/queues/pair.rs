//! One queue pair: what it may post, and what its completions mean.

use std::mem::{replace, take};

use weft_api::{Errno, Error, Flags, Message, Result};
use weft_domain::Resources;
use weft_ibverbs::QueuePair;
use weft_ibverbs::sys::*;

use super::batch::Batch;
use super::pool::Reservation;
use super::receive::{Posted, Receives};
use super::report::error_of;
use super::scratch::{ROUTING_HEADER, Scratch};
use super::send::{Sends, Sent, UNSUPPORTED_FLAGS, gather, refusal, unregistered};
use super::{
    Limits, Notice, RECEIVE, Reporter, Request, SEGMENT_LIMIT, Service, SharedId, request_id,
};
use crate::region::{ON_DEVICE, REGISTERED};

/// What [`Queues::open`](super::Queues::open) makes a pair from.
pub(crate) struct PairConfig {
    pub service: Service,
    pub limits: Limits,
    pub transmit: Reporter,
    pub receive: Reporter,
    pub shared: Option<SharedId>,
    pub owner: usize,
}

pub(super) struct Pair {
    /// The device's pair, or why there is none any more.
    device: Result<QueuePair>,
    /// Its place among the domain's pairs.
    key: usize,
    config: PairConfig,
    reservation: Reservation,
    /// Whether it can send.
    ready: bool,
    heard_from_peer: bool,
    sends: Sends,
    receives: Receives,
}

impl Pair {
    pub fn new(
        device: QueuePair,
        key: usize,
        config: PairConfig,
        reservation: Reservation,
    ) -> Self {
        let ready = config.service != Service::Connected;
        let (sends, receives) = Default::default();
        let device = Ok(device);
        Self { device, key, config, reservation, ready, heard_from_peer: ready, sends, receives }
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

    pub fn set_ready(&mut self) {
        self.ready = true;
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

    /// Checks and records a transmit operation, and adds it to the batch, which holds no other
    /// pair's. Returns whether it may wait there for more.
    #[inline]
    pub fn add_send(
        &mut self,
        batch: &mut Batch,
        scratch: &Scratch,
        request: &Request<'_>,
    ) -> Result<bool> {
        let &Request { opcode, kind, buffers, flags, .. } = request;
        self.device()?;
        let Self { key, config, ready, sends, .. } = self;
        let (limits, len, injected) =
            (&config.limits, buffers.total(), flags.contains(Flags::INJECT));
        if !*ready {
            return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
        }
        if flags.intersects(UNSUPPORTED_FLAGS)
            || buffers.segments.len() > limits.send_segments.min(SEGMENT_LIMIT)
        {
            return Err(refusal(flags, buffers.segments.len(), limits.send_segments));
        }
        let outbound = opcode <= IBV_WR_SEND_WITH_IMM;
        let longest = match (injected && outbound, kind.contains(Flags::MSG)) {
            (true, _) => limits.inline,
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
        let (work, source, segments) = batch.next();
        let (mut count, all, any) = gather(&buffers, segments);
        let inline = outbound && len <= limits.inline && any & ON_DEVICE == 0;
        if !inline && all & REGISTERED == 0 {
            return Err(unregistered());
        }
        if injected && outbound && !inline {
            return Err(Errno::EOPNOTSUPP.because("device memory cannot be injected"));
        }
        if kind.contains(Flags::ATOMIC) && buffers.segments.is_empty() {
            (segments[0], count) = (scratch.segment(8), 1);
        }

        let wants_entry = config.transmit.wants_entry(flags);
        let signalled = wants_entry
            || config.transmit.counter(kind).is_some()
            || sends.unsignalled() >= limits.sends / 4
            || sends.len() + 1 == limits.sends
            // Only a connection can be asked for a receipt later.
            || config.service == Service::Scalable
            || (config.service == Service::Datagram && !hold);
        let sent = Sent::new(request, len, wants_entry);
        work.wr_id = request_id(0, *key, sends.push(sent, signalled));
        (work.opcode, work.num_sge, work.wr, *source) =
            (opcode, count as i32, request.target, request.source);
        work.imm_data = (request.data as u32).to_be();
        work.send_flags = if signalled { IBV_SEND_SIGNALED } else { 0 }
            | if inline && len > 0 { IBV_SEND_INLINE } else { 0 }
            | if flags.contains(Flags::FENCE) && config.service == Service::Connected {
                IBV_SEND_FENCE
            } else {
                0
            };
        batch.keep(*key);
        Ok(hold)
    }

    /// Has a connection report on requests that asked for no completion, by adding an empty write
    /// to the batch. That needs no key, and the peer's application never sees it.
    pub fn add_receipt(&mut self, batch: &mut Batch) {
        let is_connection = self.device.is_ok() && self.config.service == Service::Connected;
        if is_connection && self.sends.unsignalled() > 0 {
            *batch.next().0 = ibv_send_wr {
                wr_id: request_id(0, self.key, self.sends.push(Sent::RECEIPT, true)),
                opcode: IBV_WR_RDMA_WRITE,
                send_flags: IBV_SEND_SIGNALED,
                ..Default::default()
            };
            batch.keep(self.key);
        }
    }

    /// Hands the device a batch of this pair's requests, and fails those that it refuses.
    ///
    /// # Safety
    /// As for [`Batch::post`].
    #[inline]
    pub unsafe fn post_batch(&mut self, resources: &mut Resources, batch: &mut Batch) {
        // The batch is posted before a pair is ended.
        let Ok(device) = &self.device else { return };
        // SAFETY: the caller's promise.
        if let Err((error, refused)) = unsafe { batch.post(device, self.config.service) } {
            self.sends.fail_newest(refused, resources, &self.config.transmit, &error);
        }
    }

    /// Posts a receive to the pair's own receive queue.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`]. `scratch` outlives the pair.
    #[inline]
    pub unsafe fn post_receive(&mut self, scratch: &Scratch, message: &Message<'_>) -> Result<()> {
        let Self { device, key, config, receives, .. } = self;
        let header = (config.service == Service::Datagram).then(|| scratch.segment(ROUTING_HEADER));
        let device = device.as_ref().map_err(Error::clone)?;
        receives.add(message, &config.limits, header, |number, segments| {
            // SAFETY: the caller's promise.
            unsafe { device.receive(request_id(RECEIVE, *key, number), segments) }
        })
    }

    /// Reports the sends that a completion ends.
    #[inline]
    pub fn complete_send(
        &mut self,
        resources: &mut Resources,
        number: u32,
        entry: &ibv_wc,
        notify: impl FnOnce(usize, Notice),
    ) {
        let in_order = self.config.service != Service::Scalable;
        let known = self.sends.complete(resources, &self.config.transmit, number, in_order, entry);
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
        notify: impl FnOnce(usize, Notice),
    ) {
        let config = &self.config;
        if entry.status != IBV_WC_SUCCESS {
            config.receive.fail(resources, completion, error_of(entry), entry.status);
            return self.handle_error(entry, notify);
        }
        if !replace(&mut self.heard_from_peer, true) {
            notify(config.owner, Notice::FirstData);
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
        config.receive.succeed(
            resources,
            completion,
            completion.len,
            with_data || config.receive.wants_entry(flags),
        );
    }

    #[cold]
    fn handle_error(&mut self, entry: &ibv_wc, notify: impl FnOnce(usize, Notice)) {
        let Ok(device) = &self.device else { return };
        match self.config.service {
            Service::Connected if take(&mut self.ready) || entry.status != IBV_WC_WR_FLUSH_ERR => {
                notify(self.config.owner, Notice::Broken(error_of(entry)));
            }
            // A bad datagram halts only the send queue, and only until it is told to go on.
            Service::Datagram if device.state() == Ok(IBV_QPS_SQE) => _ = device.enter(IBV_QPS_RTS),
            _ => {}
        }
    }

    /// Stops reporting what it has outstanding, except for the receives of a shared queue.
    pub fn stop_reporting(&mut self) {
        (self.config.transmit, self.sends) = Default::default();
        if self.config.shared.is_none() {
            self.config.receive = Reporter::default();
        }
    }

    /// Destroys the device's pair. Later operations get `cause`.
    pub fn destroy(&mut self, cause: Error) {
        self.device = Err(cause);
    }

    /// Fails all that is outstanding on a pair that was destroyed.
    pub fn fail_all(&mut self, resources: &mut Resources, error: &Error) {
        assert!(self.device.is_err(), "the device may still reach the buffers");
        self.sends.fail_newest(self.sends.len(), resources, &self.config.transmit, error);
        self.receives.fail_all(resources, &self.config.receive, error);
    }
}

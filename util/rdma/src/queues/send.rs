//! The transmit side.
//!
//! A request asks the device for a completion only if someone is waiting for one, or to keep the
//! queue from filling. Where requests finish in order, a completion also stands for all before it.

use std::collections::VecDeque;

use weft_api::{Buffers, Completion, Context, Errno, Error, Flags, Result};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::report::error_of;
use super::{Notice, Pair, PairId, Queues, Reporter, SEGMENT_LIMIT, Service, request_id};
use crate::region::{ON_DEVICE, REGISTERED};

/// Flags that no device can honour.
pub(super) const BEYOND_THE_DEVICE: Flags = Flags::TAGGED
    .union(Flags::MULTICAST)
    .union(Flags::MULTI_RECV)
    .union(Flags::PEEK)
    .union(Flags::CLAIM)
    .union(Flags::DISCARD)
    .union(Flags::TRIGGER)
    .union(Flags::COMMIT_COMPLETE);

/// A transmit operation.
pub struct Request<'a> {
    /// One of `IBV_WR_*`.
    pub opcode: u32,
    /// What its completion calls it.
    pub kind: Flags,
    /// The remote memory of an operation on a connection, or the peer of a datagram.
    pub target: wr_t,
    /// The remote memory of a read from a datagram peer.
    pub source: rdma_t,
    /// The local memory. An atomic operation that has none discards the old value.
    pub buffers: Buffers<'a>,
    /// Immediate data, of which 32 bits are sent.
    pub data: u64,
    /// Handed back in the completion.
    pub context: Context,
    /// The application's flags.
    pub flags: Flags,
}

#[derive(Clone, Copy)]
struct Sent {
    context: Context,
    /// Empty for a receipt, and for a request that has been reported.
    kind: Flags,
    len: u32,
    wants_entry: bool,
    injected: bool,
    finished: bool,
}

impl Sent {
    const RECEIPT: Self = Self {
        context: Context(0),
        kind: Flags::empty(),
        len: 0,
        wants_entry: false,
        injected: false,
        finished: false,
    };

    fn completion(&self) -> Completion {
        Completion { context: self.context, flags: self.kind, ..Completion::default() }
    }
}

/// A pair's outstanding requests, in the order of posting.
#[derive(Default)]
pub(super) struct Sends {
    ring: VecDeque<Sent>,
    /// The number of the oldest.
    first: u32,
    /// How many at the end asked for no completion.
    unsignalled: usize,
}

impl Sends {
    pub fn len(&self) -> usize {
        self.ring.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty()
    }

    pub fn has_injected(&self) -> bool {
        self.ring.iter().any(|sent| sent.injected && !sent.finished)
    }

    #[inline]
    fn push(&mut self, sent: Sent, signalled: bool) -> u32 {
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        self.ring.push_back(sent);
        self.first.wrapping_add(self.ring.len() as u32 - 1)
    }

    /// Fails the newest requests.
    fn withdraw(
        &mut self,
        count: usize,
        resources: &mut Resources,
        reporter: &Reporter,
        error: &Error,
    ) {
        for sent in self.ring.drain(self.ring.len() - count..).filter(|sent| !sent.kind.is_empty())
        {
            reporter.fail(resources, sent.completion(), error.clone(), 0);
        }
        // The last signalled request may have been among them.
        self.unsignalled = self.ring.len();
    }

    pub fn abandon(&mut self, resources: &mut Resources, reporter: &Reporter, error: &Error) {
        self.withdraw(self.ring.len(), resources, reporter, error);
    }
}

/// Writes the segments that are not empty, since a length of zero means 2 GiB to some devices.
/// Gives their count, and the marks that all their descriptors, and that any of them, have.
#[inline]
pub(super) fn gather(buffers: &Buffers<'_>, into: &mut [ibv_sge]) -> (usize, usize, usize) {
    let (mut count, mut all, mut any) = (0, usize::MAX, 0);
    for (index, segment) in
        buffers.segments.iter().enumerate().filter(|(_, segment)| segment.len > 0)
    {
        let descriptor = buffers.descriptors.get(index).map_or(0, |descriptor| descriptor.0);
        let length = segment.len.min(1 << 31) as u32;
        into[count] = ibv_sge {
            addr: segment.base.expose_provenance() as u64,
            length,
            lkey: descriptor as u32,
        };
        (count, all, any) = (count + 1, all & descriptor, any | descriptor);
    }
    (count, all, any)
}

#[cold]
pub(super) fn refusal(flags: Flags, segments: usize, most_segments: usize) -> Error {
    if flags.intersects(BEYOND_THE_DEVICE) {
        Errno::EOPNOTSUPP
            .because(format!("this endpoint does not offer {:?}", flags & BEYOND_THE_DEVICE))
    } else {
        Errno::EINVAL
            .because(format!("an operation may have {most_segments} segments, not {segments}"))
    }
}

#[cold]
pub(super) fn unregistered() -> Error {
    Errno::EINVAL.because("a buffer has no descriptor, and this provider needs FI_MR_LOCAL")
}

impl Queues {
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
        let &Request { opcode, kind, buffers, flags, .. } = request;
        if self.batch.pair != id.0 {
            self.flush(resources);
        }
        if self.pairs[id.0].sends.len() >= self.pairs[id.0].plan.limits.sends {
            self.progress(resources);
        }
        let discarded =
            (kind.contains(Flags::ATOMIC) && buffers.segments.is_empty()).then(|| self.sink(8));
        let Pair { device, plan, ready, sends, .. } = &mut self.pairs[id.0];
        device.as_ref().map_err(Error::clone)?;
        let (limits, len, injected) =
            (&plan.limits, buffers.total(), flags.contains(Flags::INJECT));
        if !*ready {
            return Err(Errno::ENOTCONN.because("the endpoint is not connected"));
        }
        if flags.intersects(BEYOND_THE_DEVICE)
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

        let hold = flags.contains(Flags::MORE) && !injected && !self.batch.nearly_full();
        let (work, source, segments) = self.batch.next();
        let (mut count, all, any) = gather(&buffers, segments);
        let inline = outbound && len <= limits.inline && any & ON_DEVICE == 0;
        if !inline && all & REGISTERED == 0 {
            return Err(unregistered());
        }
        if injected && outbound && !inline {
            return Err(Errno::EOPNOTSUPP.because("device memory cannot be injected"));
        }
        if let Some(sink) = discarded {
            (segments[0], count) = (sink, 1);
        }

        let wants_entry = plan.transmit.wants_entry(flags);
        let signalled = wants_entry
            || plan.transmit.counter(kind).is_some()
            || sends.unsignalled >= limits.sends / 4
            || sends.len() + 1 == limits.sends
            // Only a connection can be asked for a receipt later.
            || plan.service == Service::Scalable
            || (plan.service == Service::Datagram && !hold);
        let injected = flags.contains(Flags::SILENT);
        let sent = Sent {
            context: request.context,
            kind,
            len: len as u32,
            wants_entry,
            injected,
            finished: false,
        };
        work.wr_id = request_id(0, id.0, sends.push(sent, signalled));
        (work.opcode, work.num_sge, work.wr, *source) =
            (opcode, count as i32, request.target, request.source);
        work.imm_data = (request.data as u32).to_be();
        work.send_flags = if signalled { IBV_SEND_SIGNALED } else { 0 }
            | if inline && len > 0 { IBV_SEND_INLINE } else { 0 }
            | if flags.contains(Flags::FENCE) && plan.service == Service::Connected {
                IBV_SEND_FENCE
            } else {
                0
            };
        self.batch.keep(id.0);
        if hold {
            resources.output_held();
        } else {
            self.flush(resources);
        }
        Ok(())
    }

    /// Hands the device what is held back.
    #[inline]
    pub(super) fn flush(&mut self, resources: &mut Resources) {
        if self.batch.is_empty() {
            return;
        }
        // A pair is flushed before it is ended.
        let Pair { device: Ok(device), plan, sends, .. } = &mut self.pairs[self.batch.pair] else {
            return;
        };
        // SAFETY: whoever posted each request promised it.
        if let Err((error, refused)) = unsafe { self.batch.post(device, plan.service) } {
            sends.withdraw(refused, resources, &plan.transmit, &error);
        }
    }

    /// Has a connection report on requests that asked for no completion, by following them with
    /// an empty write, which needs no key and which the peer's application never sees.
    pub(super) fn request_receipt(&mut self, resources: &mut Resources, id: PairId) {
        self.flush(resources);
        let Pair { device, plan, sends, .. } = &mut self.pairs[id.0];
        if device.is_ok() && plan.service == Service::Connected && sends.unsignalled > 0 {
            let wr_id = request_id(0, id.0, sends.push(Sent::RECEIPT, true));
            *self.batch.next().0 = ibv_send_wr {
                wr_id,
                opcode: IBV_WR_RDMA_WRITE,
                send_flags: IBV_SEND_SIGNALED,
                ..Default::default()
            };
            self.batch.keep(id.0);
            self.flush(resources);
        }
    }

    #[inline]
    pub(super) fn sent(
        &mut self,
        resources: &mut Resources,
        key: usize,
        number: u32,
        entry: &ibv_wc,
    ) {
        let Some(Pair { plan, sends, .. }) = self.pairs.get_mut(key) else { return };
        let place = number.wrapping_sub(sends.first) as usize;
        if place >= sends.ring.len() {
            return;
        }
        let from = if plan.service == Service::Scalable { place } else { 0 };
        for (index, sent) in (from..).zip(sends.ring.range_mut(from..=place)) {
            if sent.kind.is_empty() {
            } else if index < place || entry.status == IBV_WC_SUCCESS {
                plan.transmit.succeed(
                    resources,
                    sent.completion(),
                    sent.len as usize,
                    sent.wants_entry,
                );
            } else {
                plan.transmit.fail(resources, sent.completion(), error_of(entry), entry.status);
            }
            (sent.kind, sent.finished) = (Flags::empty(), true);
        }
        while sends.ring.pop_front_if(|sent| sent.finished).is_some() {
            sends.first = sends.first.wrapping_add(1);
        }
        if entry.status != IBV_WC_SUCCESS {
            self.after_error(key, entry);
        }
    }

    #[cold]
    pub(super) fn after_error(&mut self, key: usize, entry: &ibv_wc) {
        let Pair { device: Ok(device), plan, ready, .. } = &mut self.pairs[key] else { return };
        match plan.service {
            Service::Connected if std::mem::take(ready) || entry.status != IBV_WC_WR_FLUSH_ERR => {
                self.notices.push((plan.owner, Notice::Broken(error_of(entry))));
            }
            // A bad datagram halts only the send queue, and only until it is told to go on.
            Service::Datagram if device.state() == Ok(IBV_QPS_SQE) => _ = device.enter(IBV_QPS_RTS),
            _ => {}
        }
    }
}

//! Turning the application's sends, reads, writes and atomics into requests.

use weft_api::{Atomic, AtomicClass, Errno, Flags, Message, PeerId, RemoteSegment, Result, Rma};
use weft_domain::Resources;

use crate::credit::Amount;
use crate::engine::{Engine, View};
use crate::limits::{ALWAYS_EAGER, ATOMIC, COPIES, INJECT, MESSAGE, QUEUED, SEGMENTS, UNANSWERED};
use crate::link::Phase;
use crate::memory::Buffer;
use crate::outbound::{Order, Request, Stage};
use crate::port::{Port, PortId};
use crate::report::{Report, Reporter};
use crate::wire::{Arithmetic, Envelope, Frame, Head, PADDED_FROM, Remote};
use crate::{GRANT_LIMIT, LinkId, Ticket, direct};

/// Completion levels that need word from the peer.
const ACKNOWLEDGED: Flags =
    Flags::TRANSMIT_COMPLETE.union(Flags::DELIVERY_COMPLETE).union(Flags::COMMIT_COMPLETE);

/// The local memory of an atomic operation.
#[derive(Clone, Copy)]
pub struct AtomicBuffers {
    pub operand: Buffer,
    pub compare: Buffer,
    pub result: Buffer,
}

#[inline(always)]
pub fn envelope(len: usize, tag: u64, data: u64, flags: Flags) -> Envelope {
    let tagged = flags.contains(Flags::TAGGED);
    let data = flags.contains(Flags::REMOTE_CQ_DATA).then_some(data);
    Envelope { tagged, context: 0, len, tag: if tagged { tag } else { 0 }, data }
}

#[inline(always)]
fn send_report(view: &View, message: &Message<'_>) -> Report {
    let kind = if message.flags.contains(Flags::TAGGED) { Flags::TAGGED } else { Flags::MSG };
    view.send.report(message.context, kind | Flags::SEND, message.flags)
}

impl Engine {
    /// Writes a plain eager message straight to an idle link. If that is not the end of it, the
    /// error says how many bytes have left, for [`send_slowly`](Self::send_slowly) to go on from.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        resources: &mut Resources,
        port_id: PortId,
        peer: PeerId,
        head: &[u8],
        payload: &[u8],
        more: bool,
    ) -> Result<(), usize> {
        let Some(Port { station, transport }) = self.ports.get_mut(port_id) else { return Err(0) };
        let cost = Amount::of(payload.len());
        let Some(id) = station.directory.route(peer) else { return Err(0) };
        let Some(link) = station.links.get_mut(id) else { return Err(0) };
        if !link.takes_at_once(cost)
            || payload.len() > INJECT && payload.len() > station.eager_limit.min(PADDED_FROM - 1)
        {
            return Err(0);
        }
        let written = transport.write(id, head, payload, more);
        if written.taken < head.len() + payload.len() {
            return Err(written.taken);
        }
        link.credit.subtract(cost);
        if written.held {
            self.output_held(resources, port_id);
        }
        Ok(())
    }

    /// Sends `payload`, which stands for the message's own buffers.
    #[inline(always)]
    pub fn send(
        &mut self,
        resources: &mut Resources,
        view: &View,
        message: &Message<'_>,
        payload: &Buffer,
    ) -> Result<()> {
        if !payload.is_host() {
            return self.send_from_device(resources, view, message, payload);
        }
        let (flags, run) = (message.flags, payload.run(0));
        let mut written = 0;
        if run.len() == payload.len()
            && view.context.is_none()
            && !flags.intersects(ACKNOWLEDGED | Flags::MATCH_COMPLETE | Flags::FENCE)
            && (run.len() <= INJECT || !flags.contains(Flags::INJECT))
        {
            let head = envelope(run.len(), message.tag, message.data, flags).plain_head();
            match self.send_at_once(
                resources,
                view.port,
                message.peer,
                head.bytes(),
                run,
                flags.contains(Flags::MORE),
            ) {
                Ok(()) => {
                    send_report(view, message).succeed(resources, run.len());
                    return Ok(());
                }
                Err(taken) => written = taken,
            }
        }
        self.send_slowly(resources, view, message, payload, written)
    }

    /// A short payload is copied out at once, and then goes the way of an injected one.
    #[cold]
    fn send_from_device(
        &mut self,
        resources: &mut Resources,
        view: &View,
        message: &Message<'_>,
        payload: &Buffer,
    ) -> Result<()> {
        if payload.len() > INJECT {
            return self.send_slowly(resources, view, message, payload, 0);
        }
        let message = Message { flags: message.flags | Flags::INJECT, ..*message };
        payload.through_host(|copy| self.send_slowly(resources, view, &message, copy, 0))
    }

    #[inline(never)]
    pub fn send_slowly(
        &mut self,
        resources: &mut Resources,
        view: &View,
        message: &Message<'_>,
        payload: &Buffer,
        written: usize,
    ) -> Result<()> {
        let (len, flags) = (payload.len(), message.flags);
        check_length(len, flags)?;
        let ack = flags.intersects(ACKNOWLEDGED) && !flags.contains(Flags::SILENT);
        let eager_limit = self.port(view)?.station.eager_limit;
        let short = len <= eager_limit && !flags.contains(Flags::MATCH_COMPLETE);
        let wanted = if short { Amount::of(len) } else { Amount::ANNOUNCEMENT };
        let needs = Needs {
            wanted,
            least: Amount::ANNOUNCEMENT,
            answer: ack,
            copies: flags.contains(Flags::INJECT) && len > ALWAYS_EAGER,
        };
        let (id, context) = self.admit(resources, view, message.peer, needs, written)?;

        let (mut scope, transport) = self.ports[view.port].split(&mut self.common, resources);
        let envelope = Envelope {
            context: view.context.unwrap_or(context),
            ..envelope(len, message.tag, message.data, flags)
        };
        let link = &scope.station.links[id];
        let funded = wanted.bytes == 0 || link.unfunded == 0 && link.credit.covers(wanted);
        let eager = short && (funded || !link.peer_is_full);
        let (mut exposed, mut lead) = (false, 0);
        let head = if eager {
            Frame::Message { envelope, ack }.encode()
        } else {
            let send = scope.station.requests.vacant_key() as u32;
            let mut room = [0; GRANT_LIMIT];
            let lasting =
                !flags.contains(Flags::INJECT) && matches!(link.phase, Phase::Idle | Phase::Busy);
            let grant = (lasting && len > 0)
                .then(|| {
                    direct::expose(
                        transport,
                        id,
                        Ticket(send),
                        (payload, scope.station.peer_to_peer),
                        &mut room,
                    )
                })
                .flatten();
            exposed = grant.is_some();
            // A lead may be dropped, and a copy from a device is too dear for that.
            if !exposed && payload.is_host() {
                lead = link.lead_for(len, eager_limit);
            }
            Frame::Announce { envelope, send, grant: grant.unwrap_or_default(), lead }.encode()
        };
        if written == 0 && link.debt.is_worth_a_ride() {
            scope.repay(id);
        }
        let mut request = request(id, send_report(view, message), head, *payload, flags);
        (request.written, request.answered, request.exposed) = (written, ack, exposed);
        request.cost = if funded { wanted } else { Amount::ANNOUNCEMENT };
        if request.order == Order::AfterPayloads {
            // Messages are ordered by matching, which their announcements already settle.
            request.order = Order::Turn;
        }
        if !eager {
            (request.stage, request.payload_len) = (Stage::Announcing, lead);
        } else if !funded {
            request.stage = Stage::Unfunded(envelope);
        }
        self.start(resources, view, request, flags);
        Ok(())
    }

    pub fn read(
        &mut self,
        resources: &mut Resources,
        view: &View,
        rma: &Rma<'_>,
        (into, written): (&Buffer, usize),
    ) -> Result<()> {
        let flags = rma.flags - Flags::INJECT - Flags::REMOTE_CQ_DATA;
        let (id, remote) = self.prepare_access(resources, view, rma, into.len(), flags, written)?;
        let report = view.read.report(rma.context, Flags::RMA | Flags::READ, flags);
        let mut request =
            request(id, report, Frame::Read(remote).encode(), Buffer::default(), flags);
        (request.result, request.len, request.written) = (*into, remote.len, written);
        self.start(resources, view, request, flags);
        Ok(())
    }

    pub fn write(
        &mut self,
        resources: &mut Resources,
        view: &View,
        rma: &Rma<'_>,
        (from, written): (&Buffer, usize),
    ) -> Result<()> {
        if !from.is_host() && from.len() <= INJECT {
            return self.write_from_device(resources, view, rma, from);
        }
        let (id, remote) =
            self.prepare_access(resources, view, rma, from.len(), rma.flags, written)?;
        let report = view.write.report(rma.context, Flags::RMA | Flags::WRITE, rma.flags);
        let request = request(id, report, Frame::Write(remote).encode(), *from, rma.flags);
        self.start(resources, view, Request { written, ..request }, rma.flags);
        Ok(())
    }

    #[cold]
    fn write_from_device(
        &mut self,
        resources: &mut Resources,
        view: &View,
        rma: &Rma<'_>,
        from: &Buffer,
    ) -> Result<()> {
        let rma = Rma { flags: rma.flags | Flags::INJECT, ..*rma };
        from.through_host(|copy| self.write(resources, view, &rma, (copy, 0)))
    }

    pub fn atomic(
        &mut self,
        resources: &mut Resources,
        view: &View,
        atomic: &Atomic<'_>,
        buffers: &AtomicBuffers,
    ) -> Result<()> {
        let Atomic { rma, class, datatype, op, .. } = *atomic;
        let arithmetic = Arithmetic { class, datatype, op };
        let len = check_atomic(arithmetic, &rma, buffers)?;
        let (id, remote) = self.prepare_access(resources, view, &rma, len, rma.flags, 0)?;
        let (reporter, kind) = atomic_report(view, class);
        let report = reporter.report(rma.context, kind, rma.flags);
        let head = Frame::Atomic(remote, arithmetic).encode();
        let mut request = request(id, report, head, Buffer::default(), rma.flags);
        let (operands, comparands) = arithmetic.inputs(len);
        request.copy = self.common.pool.take(operands + comparands);
        buffers.operand.slice(0, operands).load(&mut request.copy)?;
        buffers.compare.slice(0, comparands).load(&mut request.copy)?;
        (request.payload_len, request.len) = (request.copy.len(), len);
        if class != AtomicClass::Base {
            request.result = buffers.result.slice(0, len);
        }
        self.start(resources, view, request, rma.flags);
        Ok(())
    }

    #[inline(always)]
    fn prepare_access(
        &mut self,
        resources: &mut Resources,
        view: &View,
        rma: &Rma<'_>,
        len: usize,
        flags: Flags,
        written: usize,
    ) -> Result<(LinkId, Remote)> {
        check_length(len, flags)?;
        let mut segments = [RemoteSegment::default(); SEGMENTS];
        if rma.remote.len() > SEGMENTS {
            return Err(
                Errno::EINVAL.because(format!("an access may have {SEGMENTS} remote segments"))
            );
        }
        let mut unplaced = len;
        for (to, from) in segments.iter_mut().zip(rma.remote) {
            *to = RemoteSegment { len: from.len.min(unplaced), ..*from };
            unplaced -= to.len;
        }
        if unplaced > 0 {
            return Err(Errno::EINVAL.because(format!(
                "the remote segments are {unplaced} bytes shorter than the local ones"
            )));
        }
        let none = Amount::default();
        let needs = Needs {
            wanted: none,
            least: none,
            answer: true,
            copies: flags.contains(Flags::INJECT),
        };
        let (id, context) = self.admit(resources, view, rma.peer, needs, written)?;
        let data = flags.contains(Flags::REMOTE_CQ_DATA).then_some(rma.data);
        Ok((id, Remote { context, len, data, segments, count: rma.remote.len() }))
    }

    /// Finds the peer's link and checks that it has room, polling once if it is short of any.
    /// A frame of which some is written has its place already.
    #[inline(always)]
    fn admit(
        &mut self,
        resources: &mut Resources,
        view: &View,
        peer: PeerId,
        needs: Needs,
        written: usize,
    ) -> Result<(LinkId, u8)> {
        if let (1.., Some(id)) = (written, self.port(view)?.station.directory.route(peer)) {
            return Ok((id, 0));
        }
        for (credit, polls) in [(needs.wanted, false), (needs.least, true)] {
            if polls {
                self.unpark(resources, view.port);
                self.poll_port(resources, view.port);
            }
            let (mut scope, transport) = self.ports[view.port].split(&mut self.common, resources);
            let (id, context) = scope.route(transport, peer)?;
            let link = &scope.station.links[id];
            if link.credit.covers(credit)
                && link.queued.len() < QUEUED
                && !(needs.answer && link.unanswered >= UNANSWERED)
                && !(needs.copies && link.copied >= COPIES)
            {
                return Ok((id, context));
            }
        }
        Err(Errno::EAGAIN.into())
    }

    #[inline(always)]
    fn start(&mut self, resources: &mut Resources, view: &View, request: Request, flags: Flags) {
        let (mut scope, transport) = self.ports[view.port].split(&mut self.common, resources);
        let was_busy = scope.station.links[request.link].phase == Phase::Busy;
        let pending = scope.submit(
            transport,
            request,
            flags.contains(Flags::INJECT),
            flags.contains(Flags::MORE),
        );
        if was_busy {
            self.settle(resources, view.port);
        } else if pending {
            self.output_held(resources, view.port);
        }
    }

    #[inline(always)]
    fn port(&self, view: &View) -> Result<&Port> {
        self.ports
            .get(view.port)
            .ok_or_else(|| Errno::EOPNOTSUPP.because("this context does not transmit"))
    }
}

/// What an operation needs of its link.
#[derive(Clone, Copy)]
struct Needs {
    wanted: Amount,
    least: Amount,
    answer: bool,
    copies: bool,
}

#[inline(always)]
fn request(link: LinkId, report: Report, head: Head, payload: Buffer, flags: Flags) -> Request {
    Request {
        link,
        report,
        len: payload.len(),
        head,
        payload_len: payload.len(),
        written: 0,
        payload,
        copy: Vec::new(),
        result: Buffer::default(),
        stage: Stage::Whole,
        cost: Amount::default(),
        answered: true,
        order: if flags.contains(Flags::FENCE) { Order::Fence } else { Order::AfterPayloads },
        exposed: false,
        unsent_inject: false,
    }
}

/// The reporter and the completion flags of an atomic operation.
pub fn atomic_report(view: &View, class: AtomicClass) -> (Reporter, Flags) {
    match class {
        AtomicClass::Base => (view.write, Flags::ATOMIC | Flags::WRITE),
        AtomicClass::Fetch | AtomicClass::Compare => (view.read, Flags::ATOMIC | Flags::READ),
    }
}

#[inline(always)]
fn check_length(len: usize, flags: Flags) -> Result<()> {
    let (limit, name) = if flags.contains(Flags::INJECT) {
        (INJECT, "inject_size")
    } else {
        (MESSAGE, "max_msg_size")
    };
    if len > limit {
        return Err(Errno::EMSGSIZE.because(format!("{len} bytes are more than {name}, {limit}")));
    }
    Ok(())
}

/// The length of the target.
fn check_atomic(arithmetic: Arithmetic, rma: &Rma<'_>, buffers: &AtomicBuffers) -> Result<usize> {
    let Arithmetic { class, datatype, op } = arithmetic;
    let size = datatype.size().filter(|_| weft_atomics::supports(class, datatype, op));
    let size = size.ok_or_else(|| {
        Errno::EOPNOTSUPP.because(format!("{op} on {datatype} is no {class:?} atomic"))
    })?;
    let len =
        if op == weft_api::AtomicOp::READ { buffers.result.len() } else { buffers.operand.len() };
    if len > ATOMIC {
        return Err(Errno::EMSGSIZE
            .because(format!("an atomic operation covers at most {ATOMIC} bytes, not {len}")));
    }
    if !len.is_multiple_of(size)
        || rma.remote.iter().any(|segment| !segment.len.is_multiple_of(size))
        || buffers.compare.len() < arithmetic.inputs(len).1
        || class != AtomicClass::Base && buffers.result.len() < len
    {
        return Err(Errno::EINVAL
            .because("the buffers of an atomic operation differ in their number of elements"));
    }
    Ok(len)
}

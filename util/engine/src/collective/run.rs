//! Playing a plan's rounds.

use weft_api::{
    AtomicOp, Buffers, Collective, CollectiveOp, Context, Datatype, Errno, Error, Event,
    EventFailure, Flags, Message, Result, Segment, Token,
};
use weft_domain::Resources;

use super::plan::{Bytes, Plan, Seat, plan};
use crate::engine::{Engine, View};
use crate::inbox::Inbox;
use crate::limits::{COLLECTIVE_BYTES, QUEUED_COLLECTIVES};
use crate::matching::{Label, Pattern};
use crate::memory::Buffer;
use crate::report::Report;

/// From one operation's tag to the next. Joins of the same members count up by one.
const TAG_STEP: u64 = 1 << 32;
/// Word of a failure to a member that may be dead, which no operation waits to get through.
const UNAWAITED: Context = Context(usize::MAX);

pub struct Running {
    plan: Plan,
    /// Allocated when the operation's turn comes. It stays in place while transfers use it, and an
    /// operation is dropped only when they have ended or their endpoint has closed.
    scratch: Vec<u8>,
    input: Buffer,
    output: Buffer,
    reduction: (Datatype, AtomicOp),
    started: bool,
    round: usize,
    /// The round's transfers that have been posted, receives first.
    posted: usize,
    unfinished: usize,
    error: Option<Error>,
    end: End,
}

enum End {
    Completion(Report),
    Join(Token),
}

impl Running {
    fn new(plan: Plan, end: End) -> Self {
        Self {
            plan,
            scratch: Vec::new(),
            input: Buffer::default(),
            output: Buffer::default(),
            reduction: Default::default(),
            started: false,
            round: 0,
            posted: 0,
            unfinished: 0,
            error: None,
            end,
        }
    }

    pub fn join(rank: usize, size: usize, token: Token) -> Self {
        Self::new(plan(CollectiveOp::BARRIER, Seat { rank, size, root: 0 }, 0), End::Join(token))
    }

    fn load(&mut self) -> Result<()> {
        let mut input = Vec::new();
        (input.try_reserve_exact(self.input.len()))
            .and_then(|()| self.scratch.try_reserve_exact(self.plan.scratch))
            .map_err(|_| {
                Errno::ENOMEM.because("there is no memory for the collective operation")
            })?;
        self.input.load(&mut input)?;
        self.scratch.resize(self.plan.scratch, 0);
        let mut rest = &input[..];
        for piece in &self.plan.input {
            self.scratch[piece.clone()]
                .copy_from_slice(crate::inbound::take(&mut rest, piece.len()));
        }
        Ok(())
    }

    /// After an error the rounds are played with empty messages.
    fn buffer(&mut self, bytes: Bytes) -> Buffer {
        if self.error.is_some() {
            return Buffer::default();
        }
        assert!(bytes.end <= self.scratch.len());
        let segment =
            Segment { base: self.scratch.as_mut_ptr().wrapping_add(bytes.start), len: bytes.len() };
        // SAFETY: see `scratch`. Within a round, no receive overlaps another transfer.
        unsafe { Buffer::single(segment) }
    }

    fn end_round(&mut self) {
        if self.plan.rounds[self.round].reduces && self.error.is_none() {
            let (accumulator, operand) = self.scratch.split_at_mut(self.plan.scratch / 2);
            weft_atomics::reduce(self.reduction.0, self.reduction.1, accumulator, operand);
        }
        (self.round, self.posted) = (self.round + 1, 0);
    }

    fn write_output(&self) -> Result<()> {
        let mut offset = 0;
        for piece in &self.plan.output {
            self.output.store(offset, &self.scratch[piece.clone()])?;
            offset += piece.len();
        }
        Ok(())
    }
}

impl Engine {
    /// # Safety
    /// As for posting the operation.
    pub unsafe fn collective(
        &mut self,
        resources: &mut Resources,
        view: &View,
        collective: &Collective<'_>,
    ) -> Result<()> {
        let Collective { kind, datatype, op, count, .. } = *collective;
        let slot = collective.group.0 as usize;
        let group = self
            .groups
            .groups
            .get(slot)
            .filter(|group| group.view.port == view.port && !group.left);
        let group =
            group.ok_or_else(|| Errno::EINVAL.because("the endpoint has not joined that group"))?;
        let (size, most) = (group.members.len(), super::limit(kind, datatype, op)?);
        let count = if kind == CollectiveOp::BARRIER { 0 } else { count };
        if count > most {
            return Err(Errno::EMSGSIZE
                .because(format!("a collective operation takes at most {most} elements")));
        }
        if matches!(kind, CollectiveOp::ALLTOALL | CollectiveOp::REDUCE_SCATTER)
            && !count.is_multiple_of(size)
        {
            return Err(Errno::EINVAL
                .because(format!("{count} elements do not divide among {size} members")));
        }
        let root = match kind {
            CollectiveOp::BROADCAST
            | CollectiveOp::REDUCE
            | CollectiveOp::SCATTER
            | CollectiveOp::GATHER => {
                let root = group.members.iter().position(|&member| member == collective.root);
                root.ok_or_else(|| Errno::EINVAL.because("the root is not a member of the group"))?
            }
            _ => 0,
        };
        let plan =
            plan(kind, Seat { rank: group.rank, size, root }, count * datatype.size().unwrap_or(0));
        if plan.scratch > COLLECTIVE_BYTES {
            return Err(Errno::EMSGSIZE
                .because(format!("a member may hold {COLLECTIVE_BYTES} bytes of one operation")));
        }
        if group.operations.len() >= QUEUED_COLLECTIVES {
            return Err(Errno::EAGAIN.into());
        }

        let buffer = |base: *mut u8, pieces: &[Bytes], index: usize| {
            let len = pieces.iter().map(Bytes::len).sum();
            if base.is_null() && len > 0 {
                return Err(
                    Errno::EINVAL.because(format!("this member's part of {kind} needs a buffer"))
                );
            }
            let descriptors = collective.descriptors.get(index..=index).unwrap_or_default();
            // SAFETY: the caller's promise, for as many bytes as the operation defines.
            unsafe {
                Buffer::new(
                    &Buffers { segments: &[Segment { base, len }], descriptors },
                    self.common.devices.as_deref(),
                )
            }
        };
        let input = buffer(collective.input, &plan.input, 0)?;
        let output = match kind {
            CollectiveOp::BROADCAST => buffer(collective.input, &plan.output, 0)?,
            _ => buffer(collective.output, &plan.output, 1)?,
        };
        let report = view.send.report(collective.context, Flags::COLLECTIVE, collective.flags);
        let running = Running {
            input,
            output,
            reduction: (datatype, op),
            ..Running::new(plan, End::Completion(report))
        };
        self.enqueue(resources, slot, running);
        Ok(())
    }

    pub(super) fn enqueue(&mut self, resources: &mut Resources, slot: usize, running: Running) {
        let operations = &mut self.groups.groups[slot].operations;
        if operations.is_empty() {
            self.groups.active.push(slot);
        }
        operations.push_back(running);
        self.advance_collectives(resources);
    }

    #[inline(never)]
    pub fn advance_collectives(&mut self, resources: &mut Resources) {
        self.groups.passed_over = false;
        let mut index = 0;
        while let Some(&slot) = self.groups.active.get(index) {
            loop {
                self.collect_transfers(resources, slot);
                if !self.step(resources, slot) {
                    break;
                }
            }
            let group = &self.groups.groups[slot];
            if !group.operations.is_empty() {
                index += 1;
                continue;
            }
            self.groups.active.swap_remove(index);
            if group.left {
                self.groups.groups.remove(slot);
            }
        }
    }

    /// Takes note of finished transfers. The queue is the endpoint's, so they may be any group's.
    fn collect_transfers(&mut self, resources: &mut Resources, slot: usize) {
        let queue = self.groups.groups[slot].queue;
        while let Some(outcome) = resources[queue].pop() {
            let (context, error) = match outcome {
                Ok(entry) if entry.flags.contains(Flags::REMOTE_CQ_DATA) => (
                    entry.context,
                    Some(
                        Errno::from_raw(entry.data as i32)
                            .because("the operation failed at another member"),
                    ),
                ),
                Ok(entry) => (entry.context, None),
                Err(failure) => (failure.completion.context, Some(failure.error)),
            };
            if context == UNAWAITED {
                continue;
            }
            let running = &mut self.groups.groups[context.0].operations[0];
            running.unfinished -= 1;
            running.error = running.error.take().or(error);
            if context.0 != slot {
                self.groups.passed_over = true;
            }
        }
    }

    /// Whether a message from that member, or else to it, may have been lost with a link.
    fn is_cut_off(&mut self, resources: &Resources, slot: usize, rank: usize, from: bool) -> bool {
        let group = &self.groups.groups[slot];
        let station = &self.ports[group.view.port].station;
        let source = station.table.and_then(|table| resources[table].entry(group.members[rank]));
        let losses = source.and_then(|source| station.directory.losses.get_key_value(&source));
        let Some((&source, losses)) = losses else { return false };
        if !from {
            return losses.to > group.closed;
        }
        // What has not come by now never will.
        let pattern = Pattern { label: Label { tag: group.tag, source }, ignore: 0 };
        let waits = |inbox| {
            Inbox::find(&mut self.common.inboxes[inbox], resources, true, pattern).is_some()
        };
        losses.from > group.closed && !group.view.inbox.is_some_and(waits)
    }

    /// Takes the group's next step, if it can.
    fn step(&mut self, resources: &mut Resources, slot: usize) -> bool {
        let group = &mut self.groups.groups[slot];
        let Some(running) = group.operations.front_mut() else { return false };
        if !std::mem::replace(&mut running.started, true) {
            running.error = running.load().err();
        }
        let Some(round) = running.plan.rounds.get(running.round) else {
            self.end_operation(resources, slot);
            return true;
        };
        let receives = running.posted < round.receives.len();
        let Some((rank, bytes)) =
            round.receives.iter().chain(&round.sends).nth(running.posted).cloned()
        else {
            if running.unfinished == 0 {
                running.end_round();
                return true;
            }
            return false;
        };

        let cut_off = self.is_cut_off(resources, slot, rank, receives);
        let group = &mut self.groups.groups[slot];
        let (view, running) = (group.view, &mut group.operations[0]);
        if cut_off {
            let cause = "the link to a member has ended since the group was joined";
            running.error.get_or_insert_with(|| Errno::ECONNRESET.because(cause));
            if receives {
                running.posted += 1;
                return true;
            }
        }

        let context = if cut_off { UNAWAITED } else { Context(slot) };
        let buffer = running.buffer(bytes);
        let mut message = Message {
            tag: group.tag,
            flags: Flags::TAGGED,
            ..Message::new(Buffers::default(), group.members[rank], context)
        };
        let posted = if receives {
            // With a link to the member, its death fails the receive.
            let (mut scope, transport) = self.ports[view.port].split(&mut self.common, resources);
            scope
                .route(transport, message.peer)
                .and_then(|_| self.receive(resources, &view, &message, buffer))
        } else {
            if let Some(error) = &running.error {
                message.flags |= Flags::REMOTE_CQ_DATA;
                message.data = error.errno().raw() as u64;
            }
            self.send(resources, &view, &message, &buffer)
        };
        let running = &mut self.groups.groups[slot].operations[0];
        match posted {
            _ if cut_off => {}
            Ok(()) => running.unfinished += 1,
            Err(error) if error.errno() == Errno::EAGAIN => return false,
            Err(error) => running.error = running.error.take().or(Some(error)),
        }
        running.posted += 1;
        true
    }

    fn end_operation(&mut self, resources: &mut Resources, slot: usize) {
        let group = &mut self.groups.groups[slot];
        let Some(running) = group.operations.pop_front() else { return };
        group.tag = group.tag.wrapping_add(TAG_STEP);
        let station = &self.ports[group.view.port].station;
        match (&running.end, running.error.clone()) {
            (End::Completion(report), None) => match running.write_output() {
                Ok(()) => report.succeed(resources, running.output.len()),
                Err(error) => report.fail(resources, error),
            },
            (End::Completion(report), Some(error)) => report.fail(resources, error),
            (End::Join(_), _) if group.left => {}
            (&End::Join(source), None) => station.announce(|_| Ok(Event::Joined { source })),
            (&End::Join(source), Some(error)) => {
                station.announce(|_| Err(EventFailure::new(source, error, Vec::new())))
            }
        }
    }
}

//! One collective operation at one member: its memory, and how far its plan has been played.

use weft_api::{
    AtomicClass, AtomicOp, Buffers, Collective, CollectiveOp, Datatype, Errno, Error, PeerId,
    Result, Segment, Token,
};

use super::plan::{Bytes, Plan, Position, plan};
use crate::completion::{Report, TxId};
use crate::device::Devices;
use crate::limits::COLLECTIVE_BYTES;
use crate::memory::{Buffer, take};

/// The most elements in one such operation.
pub fn limit(kind: CollectiveOp, datatype: Datatype, op: AtomicOp) -> Result<usize> {
    let reduces = matches!(
        kind,
        CollectiveOp::REDUCE | CollectiveOp::ALLREDUCE | CollectiveOp::REDUCE_SCATTER
    );
    match datatype.size() {
        _ if kind == CollectiveOp::BARRIER => Ok(0),
        Some(size @ 1..)
            if kind.name().is_some()
                && (!reduces || weft_atomics::supports(AtomicClass::Base, datatype, op)) =>
        {
            Ok(COLLECTIVE_BYTES / 2 / size)
        }
        _ => Err(Errno::EOPNOTSUPP.because(format!("there is no {kind} of {datatype} with {op}"))),
    }
}

pub enum Next {
    /// Post a receive from that member, or a send to it, of that part of the scratch memory.
    Transfer {
        rank: usize,
        bytes: Bytes,
        receives: bool,
    },
    /// Wait for the round's transfers.
    Wait,
    End,
}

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

/// What the end of an operation reports.
pub enum End {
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
        Self::new(
            plan(CollectiveOp::BARRIER, Position { rank, size, root: 0 }, 0),
            End::Join(token),
        )
    }

    /// The operation of the member `rank` of a group.
    ///
    /// # Safety
    /// As for posting the operation.
    pub unsafe fn post(
        collective: &Collective<'_>,
        (members, rank): (&[PeerId], usize),
        report: Report,
        devices: Option<&Devices>,
    ) -> Result<Self> {
        let Collective { kind, datatype, op, count, .. } = *collective;
        let (size, most) = (members.len(), limit(kind, datatype, op)?);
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
                let root = members.iter().position(|&member| member == collective.root);
                root.ok_or_else(|| Errno::EINVAL.because("the root is not a member of the group"))?
            }
            _ => 0,
        };
        let plan = plan(kind, Position { rank, size, root }, count * datatype.size().unwrap_or(0));
        if plan.scratch > COLLECTIVE_BYTES {
            return Err(Errno::EMSGSIZE
                .because(format!("a member may hold {COLLECTIVE_BYTES} bytes of one operation")));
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
                Buffer::new(&Buffers { segments: &[Segment { base, len }], descriptors }, devices)
            }
        };
        let input = buffer(collective.input, &plan.input, 0)?;
        let output = match kind {
            CollectiveOp::BROADCAST => buffer(collective.input, &plan.output, 0)?,
            _ => buffer(collective.output, &plan.output, 1)?,
        };
        Ok(Self {
            input,
            output,
            reduction: (datatype, op),
            ..Self::new(plan, End::Completion(report))
        })
    }

    /// What it has to do next.
    pub fn next(&mut self) -> Next {
        if !std::mem::replace(&mut self.started, true) {
            self.error = self.load().err();
        }
        while let Some(round) = self.plan.rounds.get(self.round) {
            let receives = self.posted < round.receives.len();
            match round.receives.iter().chain(&round.sends).nth(self.posted).cloned() {
                Some((rank, bytes)) => return Next::Transfer { rank, bytes, receives },
                None if self.unfinished > 0 => return Next::Wait,
                None => self.end_round(),
            }
        }
        Next::End
    }

    /// The next transfer has been posted, or passed over. If it is `awaited`, its end will follow.
    pub fn transfer_posted(&mut self, awaited: bool) {
        self.posted += 1;
        self.unfinished += usize::from(awaited);
    }

    pub fn transfer_ended(&mut self) {
        self.unfinished -= 1;
    }

    /// The first error is the operation's.
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    /// Lets go of the application's memory and report, if it was posted to that context. The other
    /// members still get its part, or else its error.
    pub fn disown(&mut self, tx: TxId) {
        if !matches!(&self.end, End::Completion(report) if report.tx == tx) {
            return;
        }
        if !std::mem::replace(&mut self.started, true) {
            self.fail(Errno::ECANCELED.into());
        }
        (self.input, self.output) = Default::default();
        self.end = End::Completion(Report::default());
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Writes the output, and returns what to report: its length, or the error.
    pub fn end(self) -> (End, Result<usize>) {
        let outcome = self.error.clone().map_or_else(|| self.write_output(), Err);
        (self.end, outcome.map(|()| self.output.len()))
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
            self.scratch[piece.clone()].copy_from_slice(take(&mut rest, piece.len()));
        }
        Ok(())
    }

    /// After an error the rounds are played with empty messages.
    pub fn buffer(&mut self, bytes: Bytes) -> Buffer {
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

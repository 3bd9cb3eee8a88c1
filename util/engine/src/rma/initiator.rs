//! The initiator's side: checking an operation, and turning it into a request.

use weft_api::{Atomic, AtomicClass, AtomicOp, Errno, Flags, PeerId, RemoteSegment, Result, Rma};
use weft_transport::Intent;

use crate::completion::{Bindings, Report, Reporter};
use crate::limits::{ATOMIC, SEGMENTS, check_length};
use crate::link::{Awaited, Needs, Request, ResultRoom};
use crate::memory::{Buffer, Pool};
use crate::wire::{Arithmetic, Frame, Remote};

/// The local memory of an atomic operation.
#[derive(Clone, Copy)]
pub struct AtomicBuffers {
    pub operand: Buffer,
    pub compare: Buffer,
    pub result: Buffer,
}

/// A read, write or atomic operation that has been checked, and has no link yet.
pub struct Operation<'a> {
    peer: PeerId,
    flags: Flags,
    remote: Remote,
    report: Report,
    local: Local<'a>,
}

/// These stand for the operation's own buffers.
enum Local<'a> {
    Read(&'a Buffer),
    Write(&'a Buffer),
    Atomic(Arithmetic, &'a AtomicBuffers),
}

impl<'a> Operation<'a> {
    #[inline(always)]
    pub fn read(bindings: &Bindings, rma: &Rma<'_>, into: &'a Buffer) -> Result<Self> {
        let rma = Rma { flags: rma.flags - Flags::INJECT - Flags::REMOTE_CQ_DATA, ..*rma };
        Self::new(&rma, into.len(), (bindings.read, Flags::RMA | Flags::READ), Local::Read(into))
    }

    #[inline(always)]
    pub fn write(bindings: &Bindings, rma: &Rma<'_>, from: &'a Buffer) -> Result<Self> {
        Self::new(rma, from.len(), (bindings.write, Flags::RMA | Flags::WRITE), Local::Write(from))
    }

    #[inline(always)]
    pub fn atomic(
        bindings: &Bindings,
        atomic: &Atomic<'_>,
        buffers: &'a AtomicBuffers,
    ) -> Result<Self> {
        let Atomic { rma, class, datatype, op, .. } = *atomic;
        let arithmetic = Arithmetic { class, datatype, op };
        let len = check_atomic(arithmetic, &rma, buffers)?;
        Self::new(&rma, len, atomic_report(bindings, class), Local::Atomic(arithmetic, buffers))
    }

    #[inline(always)]
    fn new(
        rma: &Rma<'_>,
        len: usize,
        (reporter, kind): (Reporter, Flags),
        local: Local<'a>,
    ) -> Result<Self> {
        let Rma { peer, flags, .. } = *rma;
        check_length(len, flags)?;
        let data = flags.contains(Flags::REMOTE_CQ_DATA).then_some(rma.data);
        let segments = trim(rma.remote, len)?;
        let remote = Remote { len, data, segments, count: rma.remote.len() };
        Ok(Self { peer, flags, remote, report: reporter.report(rma.context, kind, flags), local })
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub fn flags(&self) -> Flags {
        self.flags
    }

    pub fn needs(&self) -> Needs {
        Needs { answer: true, copy: self.flags.contains(Flags::INJECT), ..Needs::default() }
    }

    /// What a memory plane is asked, if it is a read or write of some bytes.
    #[inline(always)]
    pub fn intent(&self) -> Option<Intent> {
        let (local, writes) = match self.local {
            Local::Read(into) => (into, false),
            Local::Write(from) => (from, true),
            Local::Atomic(..) => return None,
        };
        (local.len() > 0).then(|| super::direct::intent(writes, local, &self.remote))
    }

    /// The request. Reading a device can fail.
    #[inline(always)]
    pub fn into_request(self, is_streamed: bool, pool: &mut Pool) -> Result<Request> {
        let (remote, len) = (self.remote, self.remote.len);
        let request = |frame: Frame<'_>, payload, result| {
            let awaited = Awaited { report: self.report, len, result };
            Request::access(awaited, frame.encode(), payload, self.flags)
        };
        let none = Buffer::default();
        let on_path = |request: Request, local| match is_streamed {
            true => request,
            false => request.undecided(local),
        };
        Ok(match self.local {
            Local::Read(into) => {
                on_path(request(Frame::Read(remote), none, ResultRoom::new(into)), into)
            }
            Local::Write(from) => {
                on_path(request(Frame::Write(remote), *from, ResultRoom::NONE), from)
            }
            Local::Atomic(arithmetic, buffers) => {
                let (operands, comparands) = arithmetic.inputs(len);
                let mut inputs = pool.take(operands + comparands);
                buffers.operand.slice(0, operands).load(&mut inputs)?;
                buffers.compare.slice(0, comparands).load(&mut inputs)?;
                let result = match arithmetic.class {
                    AtomicClass::Base => ResultRoom::NONE,
                    _ => ResultRoom::new(&buffers.result.slice(0, len)),
                };
                request(Frame::Atomic(remote, arithmetic), none, result).with_copy(inputs)
            }
        })
    }
}

/// The reporter and the completion flags of an atomic operation.
pub fn atomic_report(bindings: &Bindings, class: AtomicClass) -> (Reporter, Flags) {
    match class {
        AtomicClass::Base => (bindings.write, Flags::ATOMIC | Flags::WRITE),
        AtomicClass::Fetch | AtomicClass::Compare => (bindings.read, Flags::ATOMIC | Flags::READ),
    }
}

/// The first `len` bytes of the remote segments.
#[inline(always)]
fn trim(remote: &[RemoteSegment], len: usize) -> Result<[RemoteSegment; SEGMENTS]> {
    if remote.len() > SEGMENTS {
        return Err(Errno::EINVAL.because(format!("an access may have {SEGMENTS} remote segments")));
    }
    let (mut segments, mut unplaced) = ([RemoteSegment::default(); SEGMENTS], len);
    for (to, from) in segments.iter_mut().zip(remote) {
        *to = RemoteSegment { len: from.len.min(unplaced), ..*from };
        unplaced -= to.len;
    }
    if unplaced > 0 {
        let fault = format!("the remote segments are {unplaced} bytes shorter than the local ones");
        return Err(Errno::EINVAL.because(fault));
    }
    Ok(segments)
}

/// The length of the target.
fn check_atomic(arithmetic: Arithmetic, rma: &Rma<'_>, buffers: &AtomicBuffers) -> Result<usize> {
    let Arithmetic { class, datatype, op } = arithmetic;
    let size = datatype.size().filter(|_| weft_atomics::supports(class, datatype, op));
    let size = size.ok_or_else(|| {
        Errno::EOPNOTSUPP.because(format!("{op} on {datatype} is no {class:?} atomic"))
    })?;
    let len = if op == AtomicOp::READ { buffers.result.len() } else { buffers.operand.len() };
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

//! One posted operation: its buffers while the engine has them, and then what came of it.

use weft_api::*;

use super::memory::Placed;
use super::script::{Kind, Operation, SLOTS, STAMP};
use crate::pair::segments;
use crate::peer::{Entry, KEY, Peer};

/// What a buffer holds before the engine writes to it.
pub const BLANK: u8 = 0x11;
/// What it is filled with when it comes back, so that any later use of it shows.
const POISON: u8 = 0xfe;

/// A region is the word that all peers add to, and then each peer's slots.
pub fn slot_offset(peer: u16, slot: usize) -> usize {
    8 + usize::from(peer) * SLOTS.iter().sum::<usize>() + SLOTS[..slot].iter().sum::<usize>()
}

/// What an application can see of an operation.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Pending,
    /// Its endpoint closed first.
    Vanished,
    Ended(End),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct End {
    pub error: Option<Errno>,
    pub flags: Flags,
    pub len: usize,
    pub tag: u64,
    pub data: u64,
    pub source: Option<u16>,
}

pub struct Record {
    /// Its context. Those of the script are the same in each run.
    pub number: usize,
    pub operation: Operation,
    /// How often its endpoint had been closed before.
    pub life: usize,
    pub outcome: Outcome,
    /// What it sends or writes.
    pub payload: Vec<u8>,
    /// What its buffer for input held when it ended.
    pub result: Vec<u8>,
    /// For output, for input, and for comparands.
    buffers: [Placed; 3],
}

impl Record {
    pub fn new(number: usize, operation: Operation, life: usize) -> Self {
        let Operation { kind, len, .. } = operation;
        let mut payload = match kind {
            Kind::Receive { .. } | Kind::Read { .. } => Vec::new(),
            Kind::Add { bit, .. } => (1u64 << bit).to_ne_bytes().into(),
            _ => weft_transport_kit::pattern(number * 37, len).into(),
        };
        if let (Kind::Send { .. } | Kind::Inject { .. }, Some(stamp)) =
            (kind, payload.get_mut(..STAMP))
        {
            stamp.copy_from_slice(&(number as u32).to_ne_bytes());
        }
        let has_input = matches!(
            kind,
            Kind::Receive { .. }
                | Kind::Read { .. }
                | Kind::Swap { .. }
                | Kind::Add { fetches: true, .. }
        );
        let is_masked = matches!(kind, Kind::Swap { is_masked: true, .. });
        let [input, mask] = [(BLANK, has_input), (0xff, is_masked)]
            .map(|(byte, is_used)| vec![byte; if is_used { len } else { 0 }]);
        let buffers = [&payload, &input, &mask].map(|bytes| Placed::new(bytes, number % 64));
        Self {
            number,
            operation,
            life,
            outcome: Outcome::Pending,
            payload,
            result: Vec::new(),
            buffers,
        }
    }

    pub fn end(&self) -> Option<&End> {
        if let Outcome::Ended(end) = &self.outcome { Some(end) } else { None }
    }

    pub fn has_succeeded(&self) -> bool {
        self.end().is_some_and(|end| end.error.is_none())
    }

    /// # Safety
    /// The record lives until the operation has ended, or the endpoint has closed.
    pub unsafe fn post(&mut self, peer: &Peer) {
        // SAFETY: the caller's promise.
        match unsafe { self.call(&*peer.endpoint) } {
            Err(error) => self.finish(End { error: Some(error.errno()), ..End::default() }),
            Ok(()) if matches!(self.operation.kind, Kind::Inject { .. }) => {
                self.finish(End::default())
            }
            Ok(()) if self.operation.flags.contains(Flags::INJECT) => self.buffers[0].fill(POISON),
            Ok(()) => {}
        }
    }

    unsafe fn call(&mut self, endpoint: &dyn Endpoint) -> Result<()> {
        let Operation { by, other, kind, len, is_split, flags } = self.operation;
        let [output, input, mask] = self.buffers.each_mut().map(|buffer| match is_split {
            true => segments(buffer).to_vec(),
            false => vec![(&mut **buffer).into()],
        });
        let [output, input, mask] = [&output, &input, &mask].map(|it| Buffers::new(it));
        let (peer, context, data) =
            (PeerId(other.into()), Context(self.number), self.number as u64);
        let message = Message { data, flags, ..Message::new(output, peer, context) };
        let remote = &[match kind {
            Kind::Write { slot } | Kind::Read { slot } | Kind::Swap { slot, .. } => {
                RemoteSegment { address: slot_offset(by, slot) as u64, len, key: KEY }
            }
            Kind::Trespass => RemoteSegment { address: 0, len, key: KEY + 1 },
            _ => RemoteSegment { address: 0, len, key: KEY },
        }];
        let rma = Rma { buffers: output, peer, remote, data: 0, context, flags };
        let atomic = |class, op| Atomic {
            rma,
            class,
            datatype: Datatype::UINT64,
            op,
            compare: mask,
            result: input,
        };
        // SAFETY: the promise of `post`, and the buffers are left alone meanwhile.
        unsafe {
            match kind {
                Kind::Send { tag } => endpoint.send(&Message { tag, ..message }),
                Kind::Inject { tag } => endpoint.inject(&self.buffers[0], peer, tag, data, flags),
                Kind::Receive { tag, ignore, is_directed } => {
                    let peer = if is_directed { peer } else { PeerId::ANY };
                    endpoint.recv(&Message { buffers: input, peer, tag, ignore, ..message })
                }
                Kind::Write { .. } | Kind::Trespass => endpoint.write(&rma),
                Kind::Read { .. } => endpoint.read(&Rma { buffers: input, ..rma }),
                Kind::Swap { is_masked: true, .. } => {
                    endpoint.atomic(&atomic(AtomicClass::Compare, AtomicOp::MSWAP))
                }
                Kind::Swap { .. } => endpoint.atomic(&atomic(AtomicClass::Fetch, AtomicOp::WRITE)),
                Kind::Add { fetches, .. } => {
                    let class = if fetches { AtomicClass::Fetch } else { AtomicClass::Base };
                    endpoint.atomic(&atomic(class, AtomicOp::SUM))
                }
            }
        }
    }

    pub fn complete(&mut self, Entry { completion, source, error }: Entry) {
        let Completion { flags, len, tag, data, .. } = completion;
        let source = (source != PeerId::ANY).then_some(source.0 as u16);
        self.finish(End { error, flags, len, tag, data, source });
    }

    pub fn vanish(&mut self) {
        self.outcome = Outcome::Vanished;
        self.buffers.iter_mut().for_each(|buffer| buffer.fill(POISON));
    }

    fn finish(&mut self, end: End) {
        assert_eq!(self.outcome, Outcome::Pending, "{self:?} has ended again: {end:?}");
        self.outcome = Outcome::Ended(end);
        self.result = self.buffers[1].to_vec();
        self.buffers.iter_mut().for_each(|buffer| buffer.fill(POISON));
    }

    /// Frees the buffers, so that a sanitizer watches them from here on.
    pub fn release(&mut self) {
        assert_ne!(self.outcome, Outcome::Pending, "{self:?} hangs");
        for buffer in std::mem::take(&mut self.buffers) {
            assert!(*buffer == vec![POISON; buffer.len()], "{self:?} was written to after its end");
        }
    }
}

impl std::fmt::Debug for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { number, operation, life, outcome, .. } = self;
        write!(f, "#{number} (life {life}) {operation:?}: {outcome:?}")
    }
}

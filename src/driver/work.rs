//! Operations as plain values that can wait in a backlog, and how each is handed to a provider.

use weft_api::{
    Atomic, AtomicClass, AtomicOp, Buffers, Collective, CollectiveOp, Context, Datatype,
    Descriptor, Endpoint, Flags, Message, PeerId, RemoteSegment, Result, Rma, Segment,
};

use super::slots::Role;
use crate::Buffer;

/// The distance between the operand, the comparand and the result of an atomic operation.
pub(crate) const ATOMIC_STRIDE: usize = 16;

/// Which messages a receive takes, whoever sends them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Wish {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) is_tagged: bool,
    /// Whether it is one of a stream's, which tells of a loss once.
    pub(crate) is_streamed: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Send {
        tag: u64,
        data: u64,
        flags: Flags,
    },
    Recv(Wish),
    Read(RemoteSegment, Flags),
    Write(RemoteSegment, Flags),
    /// The operand lies at offset `at` of the buffer.
    Atomic {
        remote: RemoteSegment,
        class: AtomicClass,
        datatype: Datatype,
        op: AtomicOp,
        at: usize,
    },
    /// The input and the output lie at those offsets of the buffer.
    Collective {
        kind: CollectiveOp,
        root: PeerId,
        datatype: Datatype,
        op: AtomicOp,
        count: usize,
        input: usize,
        output: usize,
    },
}

impl Work {
    #[inline]
    pub(super) fn role(&self) -> Role {
        match self {
            Self::Recv(_) => Role::Receive,
            Self::Collective { .. } => Role::Collective,
            _ => Role::Transmit,
        }
    }

    /// Whether the provider writes to a buffer that the application has brought.
    #[inline]
    pub(super) fn fills_buffer(&self) -> bool {
        matches!(self, Self::Recv(_) | Self::Read(..))
    }

    /// # Safety
    /// Every range that the work names lies within `buffer`, which nothing else touches until the
    /// operation completes or the endpoint is dropped. `descriptors` is empty, or the buffer's.
    /// A buffer that is filled is not shared.
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        endpoint: &dyn Endpoint,
        peer: PeerId,
        buffer: &mut Buffer,
        descriptors: &[Descriptor],
        context: Context,
    ) -> Result<()> {
        let segments =
            [if self.role() == Role::Receive { buffer.room() } else { buffer.contents() }];
        let buffers = Buffers { segments: &segments, descriptors };
        let message = Message::new(buffers, peer, context);
        let rma = Rma { buffers, peer, remote: &[], data: 0, context, flags: Flags::empty() };
        // A write that has completed is visible at its target, and one that was refused says so.
        let update = Rma { flags: Flags::DELIVERY_COMPLETE, ..rma };
        let inside = |offset: usize| segments[0].base.wrapping_add(offset);
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Send { tag, data, flags } => {
                    endpoint.send(&Message { tag, data, flags, ..message })
                }
                Self::Recv(Wish { tag, ignore, is_tagged, .. }) => {
                    let flags = if is_tagged { Flags::TAGGED } else { Flags::empty() };
                    endpoint.recv(&Message { tag, ignore, flags, ..message })
                }
                Self::Read(remote, flags) => {
                    endpoint.read(&Rma { remote: &[remote], flags, ..rma })
                }
                Self::Write(remote, flags) => endpoint.write(&Rma {
                    remote: &[remote],
                    flags: flags | update.flags,
                    ..update
                }),
                Self::Atomic { remote, class, datatype, op, at } => {
                    let parts = [0, 1, 2].map(|part| {
                        [Segment { base: inside(at + part * ATOMIC_STRIDE), len: remote.len }]
                    });
                    let part = |part: usize, used: bool| match used {
                        true => Buffers { segments: &parts[part], descriptors },
                        false => Buffers::default(),
                    };
                    endpoint.atomic(&Atomic {
                        rma: Rma { buffers: part(0, true), remote: &[remote], ..update },
                        class,
                        datatype,
                        op,
                        compare: part(1, class == AtomicClass::Compare),
                        result: part(2, class != AtomicClass::Base),
                    })
                }
                Self::Collective { kind, root, datatype, op, count, input, output } => endpoint
                    .collective(&Collective {
                        kind,
                        group: peer,
                        root,
                        datatype,
                        op,
                        count,
                        input: inside(input),
                        output: inside(output),
                        descriptors: &descriptors.repeat(2),
                        context,
                        flags: Flags::empty(),
                    }),
            }
        }
    }
}

//! The record of a pair's outstanding sends.
//!
//! A request asks the device for a completion only if someone is waiting for one, or to keep the
//! queue from filling. Where requests finish in order, a completion also stands for all before it.

use std::collections::VecDeque;

use weft_api::{Buffers, Completion, Context, Errno, Error, Flags};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::report::error_of;
use super::{Reporter, Request};

/// Flags that no device can honour.
pub(super) const UNSUPPORTED_FLAGS: Flags = Flags::TAGGED
    .union(Flags::MULTICAST)
    .union(Flags::MULTI_RECV)
    .union(Flags::PEEK)
    .union(Flags::CLAIM)
    .union(Flags::DISCARD)
    .union(Flags::TRIGGER)
    .union(Flags::COMMIT_COMPLETE);

#[derive(Clone, Copy)]
pub(super) struct Sent {
    context: Context,
    /// Empty for a receipt, and for a request that has been reported.
    kind: Flags,
    len: u32,
    wants_entry: bool,
    injected: bool,
    finished: bool,
}

impl Sent {
    /// A request that is posted only for its completion, which stands for all before it.
    pub const RECEIPT: Self = Self {
        context: Context(0),
        kind: Flags::empty(),
        len: 0,
        wants_entry: false,
        injected: false,
        finished: false,
    };

    #[inline]
    pub fn new(request: &Request<'_>, len: usize, wants_entry: bool) -> Self {
        let &Request { context, kind, flags, .. } = request;
        let injected = flags.contains(Flags::SILENT);
        Self { context, kind, len: len as u32, wants_entry, injected, finished: false }
    }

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
    pub fn unsignalled(&self) -> usize {
        self.unsignalled
    }

    /// Records a request, and returns its number.
    #[inline]
    pub fn push(&mut self, sent: Sent, signalled: bool) -> u32 {
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        self.ring.push_back(sent);
        self.first.wrapping_add(self.ring.len() as u32 - 1)
    }

    /// Fails the newest `count` requests.
    pub fn fail_newest(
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

    /// Reports the request that `entry` names, and if requests finish `in_order`, all before it.
    /// Returns false if it is not outstanding.
    #[inline]
    pub fn complete(
        &mut self,
        resources: &mut Resources,
        reporter: &Reporter,
        number: u32,
        in_order: bool,
        entry: &ibv_wc,
    ) -> bool {
        let place = number.wrapping_sub(self.first) as usize;
        if place >= self.ring.len() {
            return false;
        }
        let from = if in_order { 0 } else { place };
        for (index, sent) in (from..).zip(self.ring.range_mut(from..=place)) {
            if sent.kind.is_empty() {
            } else if index < place || entry.status == IBV_WC_SUCCESS {
                reporter.succeed(resources, sent.completion(), sent.len as usize, sent.wants_entry);
            } else {
                reporter.fail(resources, sent.completion(), error_of(entry), entry.status);
            }
            (sent.kind, sent.finished) = (Flags::empty(), true);
        }
        while self.ring.pop_front_if(|sent| sent.finished).is_some() {
            self.first = self.first.wrapping_add(1);
        }
        true
    }
}

/// Writes the segments that are not empty, since a length of zero means 2 GiB to some devices.
/// Returns their count, and the bitwise AND and OR of their descriptors.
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
    if flags.intersects(UNSUPPORTED_FLAGS) {
        Errno::EOPNOTSUPP
            .because(format!("this endpoint does not offer {:?}", flags & UNSUPPORTED_FLAGS))
    } else {
        Errno::EINVAL
            .because(format!("an operation may have {most_segments} segments, not {segments}"))
    }
}

#[cold]
pub(super) fn unregistered() -> Error {
    Errno::EINVAL.because("a buffer has no descriptor, and this provider needs FI_MR_LOCAL")
}

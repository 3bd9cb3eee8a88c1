//! The record of a pair's outstanding sends.
//!
//! A request asks the device for a completion only if someone is waiting for one, or to keep the
//! queue from filling. Where requests finish in order, a completion also stands for all before it.
//! Where they do not, each frees its place at once, so that a silent peer holds only its own.

use std::collections::VecDeque;

use slab::Slab;
use weft_api::{Buffers, Completion, Context, Errno, Error, Flags, PeerId};
use weft_domain::Resources;
use weft_ibverbs::sys::*;

use super::report::{error_of, scalable_error_of};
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

/// What tells that a request has finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Proof {
    /// Its own completion.
    Own,
    /// It asks for none, and that of any later request stands for it.
    Later,
    /// On iWARP, the completion of a read: its own, or that of the receipt after it. siw lets sends
    /// and writes complete ahead of earlier reads, so theirs do not stand for it.
    Read,
}

#[derive(Clone, Copy)]
pub(super) struct Sent {
    context: Context,
    /// Empty for a receipt.
    kind: Flags,
    len: u32,
    wants_entry: bool,
    /// Whether a close waits for it.
    holds_close: bool,
    proof: Proof,
}

impl Sent {
    /// A request that is posted only for its completion, which stands for all before it.
    pub fn receipt(proof: Proof, holds_close: bool) -> Self {
        let (context, kind) = (Context(0), Flags::empty());
        Self { context, kind, len: 0, wants_entry: false, holds_close, proof }
    }

    #[inline]
    pub fn new(request: &Request<'_>, len: usize, wants_entry: bool, proof: Proof) -> Self {
        let &Request { context, kind, flags, .. } = request;
        let holds_close = flags.contains(Flags::SILENT);
        Self { context, kind, len: len as u32, wants_entry, holds_close, proof }
    }

    fn completion(&self) -> Completion {
        Completion { context: self.context, flags: self.kind, ..Completion::default() }
    }

    #[inline]
    fn succeed(self, resources: &mut Resources, reporter: &Reporter) {
        if !self.kind.is_empty() {
            let entry = (self.completion(), PeerId::ANY);
            reporter.succeed(resources, entry, self.len as usize, self.wants_entry);
        }
    }

    fn fail(self, resources: &mut Resources, reporter: &Reporter, error: Error, status: u32) {
        if !self.kind.is_empty() {
            reporter.fail(resources, self.completion(), error, status);
        }
    }

    /// Reports it by its own completion.
    #[inline]
    fn end(self, resources: &mut Resources, reporter: &Reporter, entry: &ibv_wc) {
        match entry.status {
            IBV_WC_SUCCESS => self.succeed(resources, reporter),
            status => self.fail(resources, reporter, error_of(entry), status),
        }
    }
}

/// A pair's outstanding requests, each under a number.
pub(super) enum Sends {
    InOrder {
        /// `None` for one that has finished behind a read.
        ring: VecDeque<Option<Sent>>,
        /// The number of the oldest.
        first: u32,
        /// How many at the end asked for no completion.
        unsignalled: usize,
    },
    /// Each asks for a completion.
    AnyOrder(Slab<Sent>),
}

impl Sends {
    pub fn new(in_order: bool) -> Self {
        match in_order {
            true => Self::InOrder { ring: VecDeque::new(), first: 0, unsignalled: 0 },
            false => Self::AnyOrder(Slab::new()),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::InOrder { ring, .. } => ring.len(),
            Self::AnyOrder(all) => all.len(),
        }
    }

    /// Whether a close has to wait for any.
    pub fn hold_close(&self) -> bool {
        match self {
            Self::InOrder { ring, .. } => ring.iter().flatten().any(|sent| sent.holds_close),
            Self::AnyOrder(all) => all.iter().any(|(_, sent)| sent.holds_close),
        }
    }

    /// How many no completion is yet to stand for.
    #[inline]
    pub fn unsignalled(&self) -> usize {
        match self {
            Self::InOrder { ring, unsignalled, .. } => ring.len().min(*unsignalled),
            Self::AnyOrder(_) => 0,
        }
    }

    /// Records a request, and returns its number.
    #[inline]
    pub fn push(&mut self, sent: Sent) -> u32 {
        match self {
            Self::InOrder { ring, first, unsignalled } => {
                *unsignalled = if sent.proof == Proof::Later { *unsignalled + 1 } else { 0 };
                ring.push_back(Some(sent));
                first.wrapping_add(ring.len() as u32 - 1)
            }
            Self::AnyOrder(all) => all.insert(sent) as u32,
        }
    }

    /// Fails the newest requests, which have these numbers and never reached the device.
    pub fn refuse(
        &mut self,
        numbers: &[u32],
        resources: &mut Resources,
        reporter: &Reporter,
        error: &Error,
    ) {
        let fail = |sent: Sent| sent.fail(resources, reporter, error.clone(), 0);
        match self {
            Self::InOrder { ring, first, unsignalled } => {
                let oldest = numbers.first().map(|number| number.wrapping_sub(*first) as usize);
                let refused = ring.drain(oldest.unwrap_or(usize::MAX).min(ring.len())..);
                refused.flatten().for_each(fail);
                let newest = ring.iter().rev().map_while(Option::as_ref);
                *unsignalled = newest.take_while(|sent| sent.proof == Proof::Later).count();
            }
            Self::AnyOrder(all) => {
                numbers.iter().filter_map(|&number| all.try_remove(number as usize)).for_each(fail);
            }
        }
    }

    /// Fails all but the newest `spared`, which are forgotten.
    pub fn fail_all(
        &mut self,
        spared: usize,
        resources: &mut Resources,
        reporter: &Reporter,
        error: &Error,
    ) {
        let (count, fail) =
            (self.len() - spared, |sent: Sent| sent.fail(resources, reporter, error.clone(), 0));
        match self {
            Self::InOrder { ring, .. } => ring.drain(..).take(count).flatten().for_each(fail),
            Self::AnyOrder(all) => all.drain().take(count).for_each(fail),
        }
    }

    /// Reports the request that `entry` names, and all that it stands for. Returns false if it is
    /// not outstanding.
    #[inline]
    pub fn complete(
        &mut self,
        resources: &mut Resources,
        reporter: &Reporter,
        number: u32,
        entry: &ibv_wc,
    ) -> bool {
        let (ring, first) = match self {
            Self::InOrder { ring, first, .. } => (ring, first),
            Self::AnyOrder(all) => {
                let Some(sent) = all.try_remove(number as usize) else { return false };
                match entry.status {
                    IBV_WC_SUCCESS => sent.succeed(resources, reporter),
                    status => sent.fail(resources, reporter, scalable_error_of(entry), status),
                }
                return true;
            }
        };
        let place = number.wrapping_sub(*first) as usize;
        let Some(last) = ring.get_mut(place).and_then(Option::take) else { return false };
        let is_covered = |sent: &mut Sent| sent.proof != Proof::Read || last.proof == Proof::Read;
        for sent in ring.range_mut(..place).filter_map(|sent| sent.take_if(is_covered)) {
            // One that had failed would have had a completion, unless only the peer knew.
            match sent.proof {
                Proof::Read => sent.end(resources, reporter, entry),
                _ => sent.succeed(resources, reporter),
            }
        }
        last.end(resources, reporter, entry);
        while ring.pop_front_if(|sent| sent.is_none()).is_some() {
            *first = first.wrapping_add(1);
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

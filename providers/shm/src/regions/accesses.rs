//! An endpoint's direct reads and writes. Those of one link take effect in the order of their start.
//!
//! A short one ends as it starts. A long one goes in pieces, one for each poll, so that it holds up
//! neither the endpoint nor a peer that closes the region. Its link's later ones queue behind it.
//!
//! The engine streams all of a write of which one part is declined. So the parts of a scattered
//! write are *held* until the last has been accepted, or some would be stored twice.
//! For the same reason a write that has stored a byte is never declined, but reported as interrupted.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weft_api::insight::{Load, Verb, Way};
use weft_api::{Errno, Result};
use weft_transport::{Intent, LinkId, Path, Remote, Sink, Start, Ticket, Transfer};

use super::device::{DeviceGrant, DeviceSpan};
use super::peer::{Short, Span};
use crate::endpoint_segment::EndpointSegment;
use crate::link::Link;
use crate::links::Links;

/// The most that one system call, or one poll, copies. It takes about 100 microseconds.
pub const PIECE: usize = 1 << 20;
/// A call takes as long as copying this much.
const CALL: usize = 16 << 10;
/// From this length on, one copy in the kernel can be faster than two through the pool.
const LONG: usize = 128 << 10;

struct Queued {
    link: LinkId,
    ticket: Ticket,
    /// What is left of it. Without either of these it is to fail.
    rest: Option<Span>,
    on_device: Option<Box<DeviceSpan>>,
    copied: usize,
}

#[derive(Default)]
pub struct Accesses {
    queue: VecDeque<Queued>,
    /// How many of the newest are held. They are of one link, and none has begun.
    held: usize,
    /// How many of them each link has, if any.
    counts: HashMap<LinkId, usize>,
}

impl Accesses {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether an access is streamed whatever its link: a short one that follows others there.
    #[inline(always)]
    pub fn follows_stream(&self, intent: Intent) -> bool {
        !intent.is_quiet && intent.len < LONG && self.is_idle()
    }

    /// Chooses how any other travels.
    #[inline(never)]
    pub fn path(
        &self,
        (id, link): (LinkId, &mut Link),
        Intent { writes, len, key, is_quiet }: Intent,
        own: &EndpointSegment,
    ) -> Path {
        let (regions, channel) = link.regions();
        if key.is_some_and(|key| regions.attracts_device(key, len)) {
            return Path::ByGrant;
        }
        let is_direct = match is_quiet {
            _ if !regions.is_reachable() => return Path::Stream,
            _ if self.has_queued(id) => true,
            true if !regions.is_polling(channel, own) => true,
            true => len >= LONG && !channel.accesses(writes).prefers_pool_afresh(),
            false => false,
        };
        match key {
            Some(key) if is_direct && regions.has_key(key) => Path::ByKey,
            None if is_direct => Path::ByGrant,
            _ => {
                if len >= LONG {
                    channel.accesses(writes).expect_streamed(len);
                }
                Path::Stream
            }
        }
    }

    /// What [`path`](Self::path) makes of an access, if it may be direct.
    pub fn way(load: Load, uses_cma: bool) -> Option<Way> {
        if load.is_on_device {
            return super::device::is_worth_mapping(load.len)
                .then(|| Way::direct("the device, by IPC", 0));
        }
        let condition = Some(match load.len >= LONG {
            true => "the target is not polling, or this is timed as faster",
            false => "the target is not polling",
        });
        let call = if load.verb == Verb::Read { "process_vm_readv" } else { "process_vm_writev" };
        uses_cma.then(|| Way { condition, ..Way::direct(call, 1) })
    }

    /// # Safety
    /// As for `RemoteMemory::start`.
    pub unsafe fn start(
        &mut self,
        (id, link): (LinkId, &mut Link),
        ticket: Ticket,
        transfer: Transfer<'_>,
    ) -> Start {
        if self.held == 0 && DeviceGrant::of(transfer.remote).is_some() {
            // It may be a first part, and a later one that is streamed could reach another region.
            if transfer.writes && transfer.more {
                return Start::Declined;
            }
            // SAFETY: the caller's promise.
            return unsafe { self.start_on_device((id, link), ticket, transfer) };
        }
        // A scattered access goes by grants, and nothing comes between its parts.
        let may_be_part = transfer.writes && matches!(transfer.remote, Remote::Region { .. });
        let held = std::mem::take(&mut self.held);
        let previous = self.queue.back().filter(|it| held > 0 && may_be_part && it.link == id);
        let previous = previous.and_then(|it| it.rest);
        let held = previous.map_or(0, |_| held);
        let span = locate(link, transfer).filter(|span| {
            previous.is_none_or(|it| it.shares_region_with(span) || link.regions().0.reaches(*span))
        });
        let Some(mut span) = span else {
            self.queue.iter_mut().rev().take(held).for_each(|it| it.rest = None);
            return Start::Declined;
        };
        if may_be_part && transfer.more {
            self.held = held + 1;
        }
        let mut copied = 0;
        if self.held == 0 && !self.must_queue(id, span) {
            // SAFETY: the caller's promise.
            match unsafe { make(link, span) } {
                Ok(()) => return Start::Done,
                Err(short) if span.writes() && short.copied > 0 => {
                    copied = span.split_off(short.copied).len();
                }
                Err(_) => return Start::Declined,
            }
        }
        self.push(Queued { link: id, ticket, rest: Some(span), on_device: None, copied })
    }

    /// # Safety
    /// As for `RemoteMemory::start`.
    unsafe fn start_on_device(
        &mut self,
        (id, link): (LinkId, &mut Link),
        ticket: Ticket,
        transfer: Transfer<'_>,
    ) -> Start {
        let Some(mut span) = link.regions().0.locate_on_device(transfer) else {
            return Start::Declined;
        };
        if !span.is_one_piece() || self.has_queued(id) {
            return self.push(Queued {
                link: id,
                ticket,
                rest: None,
                on_device: Some(span.into()),
                copied: 0,
            });
        }
        // SAFETY: the caller's promise.
        unsafe { make_on_device(link, &mut span) }.map_or(Start::Declined, |()| Start::Done)
    }

    fn push(&mut self, access: Queued) -> Start {
        *self.counts.entry(access.link).or_default() += 1;
        self.queue.push_back(access);
        Start::UnderWay
    }

    /// # Safety
    /// As for `RemoteMemory::finish_at_once`.
    pub unsafe fn finish_at_once(
        &self,
        (id, link): (LinkId, &mut Link),
        transfer: Transfer<'_>,
    ) -> bool {
        let span = locate(link, transfer)
            .filter(|&span| !self.must_queue(id, span) && !span.could_end_midway());
        // SAFETY: the caller's promise.
        span.is_some_and(|span| unsafe { make(link, span) }.is_ok())
    }

    fn must_queue(&self, link: LinkId, span: Span) -> bool {
        span.len() > PIECE || self.has_queued(link)
    }

    /// Copies a piece's worth, and reports the accesses that have ended.
    pub fn advance(&mut self, links: &mut Links, sink: &mut dyn Sink) {
        self.held = 0;
        let mut spent = 0;
        while spent < PIECE
            && let Some(Queued { link, ticket, rest, on_device, copied }) = self.queue.front_mut()
        {
            let (id, ticket) = (*link, *ticket);
            if let Some(link) = links.get(id.0 as usize)
                && let Some(span) = on_device.take()
            {
                return self.advance_on_device((id, link), ticket, span, sink);
            }
            let piece = rest.as_mut().map(|rest| rest.split_off(PIECE));
            spent += piece.map_or(0, |piece| piece.len()).max(CALL);
            let mut link = links.get(id.0 as usize).filter(|link| link.end().is_none());
            let outcome = match link.as_deref_mut().zip(piece) {
                // SAFETY: `start` was promised the memory until the report.
                Some((link, piece)) => unsafe { make(link, piece) },
                None => Err(Short::cancelled(0)),
            };
            if outcome.is_ok() && rest.is_some_and(|rest| rest.len() > 0) {
                *copied += PIECE;
                continue;
            }
            let earlier = *copied;
            self.pop(id);
            let Err(Short { copied, cause }) = outcome else {
                sink.accessed(id, ticket, Ok(()));
                continue;
            };
            match link.zip(piece.filter(Span::writes)) {
                Some((link, piece)) => {
                    let has_closed = link.regions().0.has_closed(piece);
                    let cause = if has_closed { Errno::EKEYREJECTED.into() } else { cause };
                    sink.interrupted(id, ticket, earlier + copied, cause);
                }
                None => sink.accessed(id, ticket, Err(cause)),
            }
            self.cancel(id, sink);
        }
    }

    /// The same for the oldest access, from which its span has been taken.
    fn advance_on_device(
        &mut self,
        (id, link): (LinkId, &mut Link),
        ticket: Ticket,
        mut span: Box<DeviceSpan>,
        sink: &mut dyn Sink,
    ) {
        // SAFETY: `start` was promised the memory until the report.
        let outcome = unsafe { make_on_device(link, &mut span) };
        if outcome.is_ok() && !span.is_empty() {
            self.queue[0].on_device = Some(span);
            return;
        }
        self.pop(id);
        let Err(cause) = outcome else { return sink.accessed(id, ticket, Ok(())) };
        if span.writes() {
            let has_closed = link.regions().0.has_closed_on_device(&span);
            let cause = if has_closed { Errno::EKEYREJECTED.into() } else { cause };
            sink.interrupted(id, ticket, span.copied(), cause);
        } else {
            sink.accessed(id, ticket, Err(cause));
        }
        self.cancel(id, sink);
    }

    /// Fails all that a link has queued.
    pub fn cancel(&mut self, link: LinkId, sink: &mut dyn Sink) {
        if self.counts.remove(&link).is_some() {
            self.queue.retain(|&Queued { link: id, ticket, .. }| {
                if id == link {
                    sink.accessed(id, ticket, Err(Errno::ECANCELED.into()));
                }
                id != link
            });
        }
    }

    fn has_queued(&self, link: LinkId) -> bool {
        !self.is_idle() && self.counts.contains_key(&link)
    }

    fn pop(&mut self, link: LinkId) {
        self.queue.pop_front();
        self.counts.entry(link).and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
    }
}

fn locate(link: &mut Link, Transfer { writes, local, remote, .. }: Transfer<'_>) -> Option<Span> {
    let is_usable = link.end().is_none() && local.placement.is_host();
    link.regions().0.locate(writes, local.segment, remote).filter(|_| is_usable)
}

/// Makes a copy, and times a long one.
///
/// # Safety
/// Its local memory is valid for it.
unsafe fn make(link: &mut Link, span: Span) -> Result<(), Short> {
    let (regions, channel) = link.regions();
    // SAFETY: the caller's promise.
    let mut call = || unsafe { regions.copy(span) };
    match span.len() {
        ..LONG => call(),
        len => channel.accesses(span.writes()).time_kernel(len, call),
    }
}

/// Has the device copy a piece. A mapping outlives its owner, so success says nothing of the peer.
///
/// # Safety
/// Its local memory is valid for it.
unsafe fn make_on_device(link: &mut Link, span: &mut DeviceSpan) -> Result<()> {
    if link.end().is_some() || link.socket().has_hung_up() {
        return Err(Errno::ECANCELED.into());
    }
    // SAFETY: the caller's promise.
    unsafe { link.regions().0.copy_on_device(span) }
}

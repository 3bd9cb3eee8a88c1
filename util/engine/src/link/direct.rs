//! The reads and writes that one link's transport is carrying out.
//!
//! An entry here holds the only pointer to its buffer until the transport has ended all of its
//! parts. Entries leave in the order in which they came, so those that must be streamed after all
//! keep their order. A ticket that the transport gives back is only ever looked up.

use std::collections::VecDeque;

use weft_api::Errno;
use weft_transport::Ticket;

use super::Request;
use crate::completion::{Report, TxId};
use crate::limits::SEGMENTS;

/// The low bits of a ticket, which number the parts of one access.
const PART_BITS: u32 = 3;
const _: () = assert!(2 * SEGMENTS - 1 <= 1 << PART_BITS);

#[derive(Default)]
pub struct DirectAccesses {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// The number of the oldest.
    first: u32,
    writes: usize,
    failures: usize,
    due_releases: u32,
}

struct Entry {
    request: Box<Request>,
    /// A bit for each part that is under way.
    under_way: u8,
    /// The same for those that have succeeded.
    landed: u8,
    /// Where in the access the bytes of each part start that have yet to land.
    starts: [usize; 1 << PART_BITS],
    failure: Option<Errno>,
    is_final: bool,
    /// How many grants were revoked while it was the newest.
    releases: u32,
}

/// The first failure among an access's parts, and how many bytes come before the first that failed.
pub struct Shortfall {
    pub errno: Errno,
    pub landed: usize,
    /// Whether a write's region has closed under it, so that it is not to be streamed.
    pub is_final: bool,
}

impl DirectAccesses {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn writes(&self) -> usize {
        self.writes
    }

    /// How many have ended, wrapping around.
    pub fn ended(&self) -> u64 {
        self.first.into()
    }

    /// Has a `Release` wait for those that are under way. Returns false if none is.
    pub fn owe_release(&mut self) -> bool {
        self.entries.back_mut().map(|newest| newest.releases += 1).is_some()
    }

    /// How many of those have nothing more to wait for.
    pub fn take_due_releases(&mut self) -> u32 {
        std::mem::take(&mut self.due_releases)
    }

    /// Whether one has failed, and has yet to be streamed.
    pub fn has_failure(&self) -> bool {
        self.failures > 0
    }

    /// Adds an access, none of whose parts has started.
    pub(super) fn push(&mut self, request: Box<Request>) {
        self.writes += usize::from(request.is_write());
        self.entries.push_back(Entry {
            request,
            under_way: 0,
            landed: 0,
            starts: [0; _],
            failure: None,
            is_final: false,
            releases: 0,
        });
    }

    /// Notes that a part of the newest is about to start. Returns its ticket, and its request.
    pub fn start_part(&mut self, part: usize, start: usize) -> (Ticket, &Request) {
        let number = self.first.wrapping_add(self.entries.len() as u32 - 1);
        let newest = self.entries.back_mut().expect("it has been added");
        newest.under_way |= 1 << part;
        newest.starts[part] = start;
        (Ticket(number << PART_BITS | part as u32), &newest.request)
    }

    /// The newest needs no notice if it succeeds.
    pub fn note_data_carried(&mut self) {
        self.entries.back_mut().expect("it has been added").request.note_data_carried();
    }

    /// The part that a ticket names, if it is under way.
    #[inline(always)]
    fn find(&mut self, Ticket(ticket): Ticket) -> Option<(&mut Entry, usize)> {
        let place = ticket.wrapping_sub(self.first << PART_BITS) >> PART_BITS;
        let part = ticket as usize % (1 << PART_BITS);
        let entry = self.entries.get_mut(place as usize)?;
        (entry.under_way & 1 << part != 0).then_some((entry, part))
    }

    /// Notes the end of a part.
    pub fn end_part(&mut self, ticket: Ticket, failure: Option<Errno>) {
        if let Some((entry, part)) = self.find(ticket) {
            entry.under_way -= 1 << part;
            entry.landed |= u8::from(failure.is_none()) << part;
            let is_first_failure = entry.failure.is_none() && failure.is_some();
            entry.failure = entry.failure.or(failure);
            self.failures += usize::from(is_first_failure);
        }
    }

    /// The same for a part of a write, whose first `stored` bytes have landed.
    pub fn interrupt_part(&mut self, ticket: Ticket, stored: usize, errno: Errno) {
        if let Some((entry, part)) = self.find(ticket).filter(|it| it.0.request.is_write()) {
            let last = entry.request.remote().len - 1;
            entry.starts[part] = entry.starts[part].saturating_add(stored).min(last);
            entry.is_final |= errno == Errno::EKEYREJECTED;
        }
        self.end_part(ticket, Some(errno));
    }

    /// Takes out the oldest if it has ended, with its failure.
    pub fn take_ended(&mut self) -> Option<(Box<Request>, Option<Shortfall>)> {
        let Entry { request, failure, is_final, landed, starts, releases, .. } =
            self.entries.pop_front_if(|it| it.under_way == 0)?;
        self.due_releases += releases;
        self.first = self.first.wrapping_add(1);
        self.writes -= usize::from(request.is_write());
        self.failures -= usize::from(failure.is_some());
        let landed = || starts[landed.trailing_ones() as usize];
        Some((request, failure.map(|errno| Shortfall { errno, landed: landed(), is_final })))
    }

    /// The link has closed, which ends the transport's hold on them all.
    pub(super) fn cut(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.under_way != 0) {
            entry.under_way = 0;
            self.failures += usize::from(entry.failure.replace(Errno::ECANCELED).is_none());
        }
    }

    /// Whether the transport may yet reach a context's own memory.
    pub fn reach_memory_of(&self, tx: TxId) -> bool {
        let reaches = |Entry { request, under_way, .. }: &Entry| {
            *under_way != 0 && request.report().tx == tx && !request.is_unsent_inject()
        };
        self.entries.iter().any(reaches)
    }

    pub(super) fn reports_mut(&mut self) -> impl Iterator<Item = &mut Report> {
        self.entries.iter_mut().map(|entry| entry.request.report_mut())
    }

    /// The requests whose memory the transport cannot reach, or is a copy.
    pub(super) fn requests_at_rest(&mut self) -> impl Iterator<Item = &mut Box<Request>> {
        let is_at_rest = |it: &&mut Entry| it.under_way == 0 || it.request.is_unsent_inject();
        self.entries.iter_mut().filter(is_at_rest).map(|entry| &mut entry.request)
    }
}

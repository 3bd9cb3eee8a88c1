//! One endpoint's links, as the engine sees them. `setup` has their beginnings and ends.

use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Address, Context, MemoryRegion, Placement, Result, Segment};
use weft_transport::{GRANT_LIMIT, LinkId, Sink, Ticket, Transport, Written};
use zerocopy::IntoBytes;

use crate::connection::Connection;
use crate::link::{Link, Local, Stage};
use crate::settings;
use crate::setup::Setup;
use crate::slots::Slots;
use crate::wire::Grant;

/// How many writes in a row go at once. Those that follow share frames, which saves credits.
const PROMPT_WRITES: u32 = 4;
/// The most writes that are gathered without a flush.
const LONGEST_BURST: u32 = 4096;
/// A pause between writes that ends a burst.
const PAUSE: Duration = Duration::from_micros(2);
/// The service thread reads connection events, so polls rarely do: idle, and during a handshake.
const POLLS_PER_EVENT_READ: [u32; 2] = [4096, 16];

pub struct Rxm {
    pub links: Slab<Link>,
    pub exposed: HashMap<Ticket, Arc<dyn MemoryRegion>>,
    pub me: Local,
    pub setup: Setup,
    /// The links that have something to do.
    listed: Vec<LinkId>,
    burst: Burst,
    eager_limit: usize,
    polls: u32,
    armed: bool,
}

/// Writes that follow each other with neither a poll nor a pause.
#[derive(Default)]
struct Burst {
    number: u64,
    writes: u32,
    last_write: Option<Instant>,
}

impl Rxm {
    pub fn new(me: Local) -> Self {
        let mut rxm = Self {
            links: Slab::new(),
            exposed: HashMap::new(),
            setup: Setup::new(me.patience),
            me,
            listed: Vec::new(),
            burst: Burst::default(),
            eager_limit: settings::SAR_LIMIT.get(),
            polls: 0,
            armed: false,
        };
        rxm.read_events_and_arm();
        rxm
    }

    /// Has a link attended to by the next progress or upkeep.
    #[inline]
    pub fn list(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.links.get_mut(id.0 as usize)?;
        if !mem::replace(&mut link.listed, true) {
            self.listed.push(id);
        }
        Some(link)
    }

    /// Reads the completion queue once, and says whether it held anything.
    #[inline]
    pub fn harvest(&mut self) -> bool {
        let mut entries = [MaybeUninit::uninit(); 32];
        let entries = match self.me.lower.completions.read(&mut entries, &mut []) {
            Ok(entries) => entries,
            Err(_) => {
                let Some(failure) = self.me.lower.completions.read_failure() else { return false };
                self.completed(failure.completion.context, Err(failure.error));
                return true;
            }
        };
        entries.iter().for_each(|entry| self.completed(entry.context, Ok(entry.len)));
        !entries.is_empty()
    }

    #[inline]
    fn completed(&mut self, context: Context, outcome: Result<usize>) {
        // SAFETY: slots are dropped only after their endpoint has closed and the queue has been
        // emptied, or along with the transport.
        if let Some((id, slot)) = unsafe { Slots::owner(context) }
            && let Some(connection) = self.list(id).and_then(|link| link.connection.as_mut())
        {
            connection.completed(slot, outcome);
        }
    }

    /// Attends to the listed links. Without `deliver`, input and finished reads stay.
    #[inline]
    fn attend(&mut self, sink: &mut dyn Sink, deliver: bool) {
        // Attending to one may list others, which then have their turn too.
        let (mut next, mut kept) = (0, 0);
        while let Some(&id) = self.listed.get(next) {
            next += 1;
            let link = &mut self.links[id.0 as usize];
            let stays = match &mut link.connection {
                Some(connection) if link.stage == Stage::Open && connection.fault.is_none() => {
                    serve(connection, id, sink, deliver)
                }
                _ => self.attend_to_change(id, sink, deliver),
            };
            if stays {
                self.listed[kept] = id;
                kept += 1;
            } else if let Some(link) = self.links.get_mut(id.0 as usize) {
                link.listed = false;
            }
        }
        self.listed.truncate(kept);
    }

    /// Posts what was gathered. Returns whether some of it has to stay.
    #[inline]
    fn end_burst(&mut self) -> bool {
        self.burst = Burst { number: self.burst.number + 1, ..Burst::default() };
        let mut stays = false;
        for id in &self.listed {
            if let Some(connection) = &mut self.links[id.0 as usize].connection {
                connection.pump();
                stays |= connection.has_output();
            }
        }
        stays
    }

    /// Counts a write, and says whether it is one to gather.
    #[inline]
    fn is_in_burst(&mut self) -> bool {
        self.burst.writes += 1;
        if self.burst.writes < PROMPT_WRITES {
            return false;
        }
        let now = Instant::now();
        let Some(last_write) = self.burst.last_write.replace(now) else { return false };
        let goes_on = now < last_write + PAUSE && self.burst.writes < LONGEST_BURST;
        if !goes_on {
            self.end_burst();
        }
        goes_on
    }

    /// Whether a listed link has work that no completion or event will announce.
    fn has_news(&self) -> bool {
        self.listed.iter().map(|id| &self.links[id.0 as usize]).any(|link| {
            link.stage != Stage::Open
                || link.connection.as_ref().is_none_or(|connection| {
                    connection.has_input()
                        || !connection.finished_reads.is_empty()
                        || connection.fault.is_some()
                })
        })
    }
}

/// Returns whether the connection has more to do.
#[inline]
pub fn serve(connection: &mut Connection, id: LinkId, sink: &mut dyn Sink, deliver: bool) -> bool {
    if deliver {
        while connection.take_input(|bytes| sink.receive(id, bytes)).is_some() {}
        for (ticket, outcome) in connection.finished_reads.drain(..) {
            sink.fetched(id, ticket, outcome);
        }
    }
    connection.pump();
    connection.has_input()
        || connection.has_output()
        || !connection.finished_reads.is_empty()
        || connection.fault.is_some()
}

impl Transport for Rxm {
    fn address(&self) -> Address {
        self.me.address.clone()
    }

    fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        Ok(self.call(peer.into()))
    }

    fn close(&mut self, id: LinkId) {
        self.begin_closing(id);
    }

    #[inline]
    fn write(&mut self, id: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        let in_burst = self.is_in_burst();
        let Some(Link { connection: Some(connection), stage: Stage::Open, burst, .. }) =
            self.links.get_mut(id.0 as usize)
        else {
            return Written::default();
        };
        let mut taken = connection.append(head);
        if taken == head.len() {
            taken += connection.append(body);
        }
        let gathers = more || (in_burst && *burst == self.burst.number);
        if !gathers || taken < head.len() + body.len() || connection.has_whole_frame() {
            *burst = self.burst.number;
            connection.pump();
        }
        let held = connection.has_output();
        if held || connection.fault.is_some() {
            self.list(id);
        }
        Written { taken, held }
    }

    fn flush(&mut self) -> bool {
        self.end_burst()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.armed = false;
        self.end_burst();
        // A queue that has entries may hand them out without looking at the network.
        for _ in 0..4 {
            if !self.harvest() || self.has_news() {
                break;
            }
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls & (POLLS_PER_EVENT_READ[usize::from(self.setup.is_busy())] - 1) == 0 {
            self.read_events();
            self.tick(Instant::now());
        }
        self.attend(sink, true);
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.end_burst();
        let mut harvested = false;
        while self.harvest() {
            harvested = true;
        }
        self.read_events_and_arm();
        self.tick(now);
        self.attend(sink, false);
        // The completions that would have woken a sleeper are gone from the queue.
        if self.armed && (harvested || self.has_news()) {
            self.armed = false;
            let _ = self.me.lower.completions.signal();
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.setup.deadline()
    }

    fn drained(&self) -> bool {
        self.links
            .iter()
            .all(|(_, link)| link.connection.as_ref().is_none_or(Connection::is_drained))
    }

    fn arm(&mut self) -> bool {
        self.end_burst();
        self.armed = !self.has_news() && self.me.lower.completions.try_wait().is_ok();
        self.armed
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.me.lower.completions.descriptor().expect("it was made when the queue was opened")
    }

    fn upkeep_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.me.lower.events.descriptor().ok()
    }

    unsafe fn expose(
        &mut self,
        _link: LinkId,
        ticket: Ticket,
        payload: (Segment, Placement),
        grant: &mut [u8; GRANT_LIMIT],
    ) -> Option<usize> {
        // SAFETY: the caller's promise.
        let ours = unsafe { self.grant(ticket, payload) }?;
        grant[..size_of::<Grant>()].copy_from_slice(ours.as_bytes());
        Some(size_of::<Grant>())
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.exposed.remove(&ticket);
    }

    unsafe fn fetch(
        &mut self,
        id: LinkId,
        ticket: Ticket,
        grant: &[u8],
        into: (Segment, Placement),
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.start_read(id, ticket, grant, into) }.is_some()
    }
}

impl Drop for Rxm {
    fn drop(&mut self) {
        self.end_burst();
    }
}

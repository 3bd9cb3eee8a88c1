//! Lies to the sink. To be sure that they are lies, it keeps the truth about links and fetches.

use std::collections::BTreeMap;

use fastrand::Rng;
use weft_api::{Errno, Error, Result, Segment};
use weft_transport::{Cell, LinkId, SharedLanding, Sink, Ticket};

use super::{Liar, Lie, OVERDUE_POLLS, exaggerate};

/// Link ids that the engine refuses.
pub const PAST_THE_LIMIT: [LinkId; 2] = [LinkId(LinkId::LIMIT), LinkId(u32::MAX)];
/// One that it takes, and that no test reaches honestly.
const UNUSED: LinkId = LinkId(1000);
/// An untagged message of eight bytes, which shows up if the engine listens where it should not.
const FORGERY: &[u8; 24] = b"\x01\0\0\x08\0\0\0\0\0\0\0\0\0\0\0\0a forger";

struct Fetch {
    link: LinkId,
    ticket: Ticket,
    into: Segment,
    /// Its outcome and the polls that this still waits, once its link is made to close first.
    overdue: Option<(Result<()>, usize)>,
    has_closed: bool,
}

// SAFETY: `fetch` lends the memory to a transport, which may move between threads.
unsafe impl Send for Fetch {}

/// What an honest transport would know.
#[derive(Default)]
pub struct Truth {
    /// The links that have not closed, and whether each has opened.
    links: BTreeMap<u32, bool>,
    fetches: Vec<Fetch>,
    ended: Vec<Ticket>,
    to_close: Vec<LinkId>,
}

impl Truth {
    pub fn note_dial(&mut self, link: LinkId) {
        self.links.insert(link.0, false);
    }

    /// # Safety
    /// As for `Transport::fetch`, and the memory is the host's or empty.
    pub unsafe fn note_fetch(&mut self, link: LinkId, ticket: Ticket, into: Segment) {
        self.fetches.push(Fetch { link, ticket, into, overdue: None, has_closed: false });
    }

    pub fn has(&self, link: LinkId) -> bool {
        self.links.contains_key(&link.0)
    }

    pub fn any_link(&self, rng: &mut Rng) -> Option<LinkId> {
        rng.choice(self.links.keys()).map(|&id| LinkId(id))
    }

    /// The links that are to close ahead of their fetches.
    pub fn take_to_close(&mut self) -> Vec<LinkId> {
        std::mem::take(&mut self.to_close)
    }
}

/// Stands between the honest transport and the engine for one poll.
pub struct Reports<'a> {
    liar: &'a Liar,
    truth: &'a mut Truth,
    sink: &'a mut dyn Sink,
    lent: usize,
}

impl<'a> Reports<'a> {
    pub fn new(liar: &'a Liar, truth: &'a mut Truth, sink: &'a mut dyn Sink) -> Self {
        Self { liar, truth, sink, lent: 0 }
    }

    /// Makes up reports. Between two deliveries the engine is in its most unusual states.
    pub fn invent(&mut self) {
        if let Some(mut rng) = self.liar.lies(Lie::Tickets) {
            self.invent_ticket(&mut rng);
        }
        if let Some(mut rng) = self.liar.lies(Lie::Links) {
            self.invent_link(&mut rng);
        }
        if !self.truth.links.is_empty()
            && let Some(mut rng) = self.liar.lies(Lie::Landed)
            && let Some(link) = self.truth.any_link(&mut rng)
        {
            self.sink.landed(link, exaggerate(0, &mut rng));
        }
    }

    /// Goes on with the fetches that have outlived their links.
    pub fn continue_overdue(&mut self) {
        self.truth.fetches.retain_mut(|fetch| {
            let Some((outcome, polls)) = fetch.overdue.as_mut().filter(|_| fetch.has_closed) else {
                return true;
            };
            if outcome.is_err() && fetch.into.len > 0 {
                // SAFETY: the promise of `note_fetch`, since `fetched` has not been reported.
                unsafe { fetch.into.base.write_bytes(*polls as u8, fetch.into.len) };
            }
            *polls -= 1;
            if *polls == 0 {
                self.sink.fetched(fetch.link, fetch.ticket, outcome.clone());
            }
            *polls > 0
        });
    }

    fn invent_ticket(&mut self, rng: &mut Rng) {
        let Truth { fetches, ended, .. } = &*self.truth;
        let under_way = rng.choice(fetches).map_or(0, |fetch| fetch.ticket.0);
        let stale = rng.choice(ended).map_or(0, |ticket| ticket.0);
        let near = [under_way, stale].map(|ticket| ticket ^ 1 << rng.u32(..32));
        let tickets = [rng.u32(..3), under_way, stale, near[0], near[1], u32::MAX];
        let ticket = Ticket(tickets[rng.usize(..tickets.len())]);
        let link = self.truth.any_link(rng).filter(|_| rng.u8(..8) > 0).unwrap_or(UNUSED);
        if !fetches.iter().any(|fetch| (fetch.link, fetch.ticket) == (link, ticket)) {
            self.sink.fetched(link, ticket, rng.bool().then_some(()).ok_or(Errno::EIO.into()));
        }
    }

    fn invent_link(&mut self, rng: &mut Rng) {
        let links = [LinkId(rng.u32(..4)), UNUSED, PAST_THE_LIMIT[rng.usize(..2)]];
        let (link, sink) = (links[rng.usize(..3)], &mut *self.sink);
        match self.truth.links.get(&link.0) {
            Some(true) => return sink.opened(link, b"somebody else", b"data"),
            Some(false) => return sink.receive(link, FORGERY),
            None if link.0 >= LinkId::LIMIT => sink.opened(link, &[0, 0], &[]),
            None if link == UNUSED && rng.bool() => {
                sink.opened(link, &[7; 300][..[1, 3, 300][rng.usize(..3)]], &[]);
                sink.closed(link, Errno::ECONNRESET.into());
            }
            None => {}
        }
        match rng.u8(..7) {
            0 => sink.receive(link, FORGERY),
            1 => sink.receive_split(link, &FORGERY[..16], &FORGERY[16..]),
            2 => sink.receive_cells(link, &[cell(FORGERY, FORGERY.len())]),
            3 => assert!(sink.landing(link).is_none() && sink.shared_landing(link).is_none()),
            4 => sink.landed(link, rng.usize(..2)),
            5 => sink.closed(link, Errno::ECONNRESET.into()),
            _ => sink.rejected(link, b"no"),
        }
    }

    fn note_end(&mut self, link: LinkId) {
        self.truth.links.remove(&link.0);
        self.truth.to_close.retain(|&other| other != link);
        self.truth.fetches.iter_mut().for_each(|fetch| fetch.has_closed |= fetch.link == link);
    }
}

fn cell(bytes: &[u8], stated_len: usize) -> Cell {
    let mut room = [0; Cell::ROOM];
    room[..bytes.len()].copy_from_slice(bytes);
    Cell { mark: (stated_len as u64) << 32, room }
}

#[deny(clippy::missing_trait_methods)]
impl Sink for Reports<'_> {
    fn opened(&mut self, link: LinkId, peer: &[u8], data: &[u8]) {
        self.truth.links.insert(link.0, true);
        self.sink.opened(link, peer, data);
    }

    fn receive(&mut self, link: LinkId, mut bytes: &[u8]) {
        while let Some((full, rest)) = bytes.split_at_checked(Cell::ROOM)
            && let Some(mut rng) = self.liar.lies(Lie::Cells)
        {
            self.sink.receive_cells(link, &[cell(full, rng.usize(Cell::ROOM + 1..=0xffff))]);
            bytes = rest;
        }
        self.sink.receive(link, bytes);
        self.invent();
    }

    fn receive_split(&mut self, link: LinkId, head: &[u8], body: &[u8]) {
        self.sink.receive_split(link, head, body);
        self.invent();
    }

    fn receive_cells(&mut self, link: LinkId, cells: &[Cell]) {
        self.sink.receive_cells(link, cells);
        self.invent();
    }

    fn prefers_pause(&mut self) -> bool {
        self.sink.prefers_pause()
    }

    fn landing(&mut self, link: LinkId) -> Option<&mut [u8]> {
        self.sink.landing(link).inspect(|room| self.lent = room.len())
    }

    fn shared_landing(&mut self, link: LinkId) -> Option<SharedLanding<'_>> {
        self.sink.shared_landing(link).inspect(|room| self.lent = room.len())
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        let lie = self.liar.lies(Lie::Landed).map(|mut rng| exaggerate(self.lent, &mut rng));
        self.sink.landed(link, lie.unwrap_or(len));
    }

    fn unconfirmed(&mut self, link: LinkId, len: usize) {
        self.sink.unconfirmed(link, len);
    }

    fn awaits_confirmation(&mut self, link: LinkId) -> bool {
        self.sink.awaits_confirmation(link)
    }

    fn accessed(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.sink.accessed(link, ticket, outcome);
    }

    fn written(&mut self, link: LinkId, len: usize, data: u32) {
        self.sink.written(link, len, data);
    }

    fn interrupted(&mut self, link: LinkId, ticket: Ticket, stored: usize, cause: Error) {
        self.sink.interrupted(link, ticket, stored, cause);
    }

    fn fetched(&mut self, link: LinkId, ticket: Ticket, outcome: Result<()>) {
        let Truth { fetches, ended, to_close, .. } = &mut *self.truth;
        let is_it = |it: &Fetch| (it.link, it.ticket, it.has_closed) == (link, ticket, false);
        let index = fetches.iter().position(is_it).expect("the transport below is honest");
        if let Some(mut rng) = self.liar.lies(Lie::ClosedFirst) {
            let outcome = if rng.bool() { outcome } else { Err(Errno::EIO.into()) };
            fetches[index].overdue = Some((outcome, rng.usize(2..=OVERDUE_POLLS)));
            return to_close.push(link);
        }
        fetches.swap_remove(index);
        ended.push(ticket);
        self.sink.fetched(link, ticket, outcome);
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        let is_early = self.truth.fetches.iter().any(|it| it.link == link && !it.has_closed);
        self.note_end(link);
        self.sink
            .closed(link, if is_early { Errno::EIO.because("it closed early") } else { cause });
    }

    fn rejected(&mut self, link: LinkId, data: &[u8]) {
        self.note_end(link);
        self.sink.rejected(link, data);
    }
}

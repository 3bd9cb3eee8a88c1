//! A sink that keeps all that it is told, and panics when a report breaks the rules of [`Sink`].

use std::collections::HashMap;

use weft_api::{Address, Errno, Error, Result};
use weft_transport::{LinkId, SharedLanding, Sink, Ticket};

/// All that happened on one link.
#[derive(Debug)]
pub struct LinkRecord {
    /// Its number, which a later link may have too.
    pub id: LinkId,
    /// Whether this side asked for it.
    pub dialled: bool,
    /// The peer's address, once it has opened.
    pub peer: Option<Address>,
    /// What came with `opened` or `rejected`.
    pub data: Vec<u8>,
    /// What has arrived.
    pub bytes: Vec<u8>,
    /// How many of those bytes came through a landing.
    pub landed: usize,
    /// The direct transfers that have ended.
    pub fetched: Vec<(Ticket, Result<()>)>,
    /// The direct reads and writes that have ended.
    pub accessed: Vec<(Ticket, Result<()>)>,
    /// Those of them that were interrupted.
    pub interrupted: Vec<Ticket>,
    /// The length and the immediate data of the peer's writes that were reported on it.
    pub written: Vec<(usize, u32)>,
    /// The last figure of unconfirmed bytes, on a link that has one. `Node` adds what it writes.
    pub unconfirmed: Option<usize>,
    /// Why it ended.
    pub closed: Option<Error>,
    fetching: Vec<Ticket>,
    accessing: Vec<Ticket>,
    closing: bool,
}

impl LinkRecord {
    /// Whether it has opened, and not closed since.
    pub fn is_open(&self) -> bool {
        self.peer.is_some() && self.closed.is_none()
    }
}

/// What a [`Recorder`] answers when it is asked where bytes belong.
#[derive(Clone, Copy, Debug, Default)]
pub enum Landings {
    /// That it does not know.
    #[default]
    Never,
    /// A place of this length, as for a message.
    Plain(usize),
    /// A place of this length, but only from `shared_landing`, as for a write.
    Shared(usize),
}

/// Stands in for the engine. Its owner tells it of the calls that it makes, as [`Node`](crate::Node)
/// does.
#[derive(Debug, Default)]
pub struct Recorder {
    /// The landings that it offers.
    pub landings: Landings,
    /// Its answer to `prefers_pause`.
    pub pauses: bool,
    /// Whether the transport is in `upkeep`, where it may deliver no bytes.
    pub in_upkeep: bool,
    links: Vec<LinkRecord>,
    newest: HashMap<LinkId, usize>,
    opened: Vec<usize>,
    room: Vec<u8>,
    lent: Option<LinkId>,
}

impl Recorder {
    /// Every link, oldest first.
    pub fn links(&self) -> &[LinkRecord] {
        &self.links
    }

    /// The links that have opened, in that order.
    pub fn opened_links(&self) -> impl DoubleEndedIterator<Item = &LinkRecord> + ExactSizeIterator {
        self.opened.iter().map(|&index| &self.links[index])
    }

    /// The newest link with that number.
    #[track_caller]
    pub fn link(&self, id: LinkId) -> &LinkRecord {
        &self.links[*self.newest.get(&id).expect("no link has had that number")]
    }

    /// Notes that `connect`, `request` or `accept` has returned this number.
    pub fn note_dial(&mut self, id: LinkId) {
        self.add(id, true);
    }

    /// Notes that `close` was called.
    pub fn note_close(&mut self, id: LinkId) {
        self.live(id, "close").closing = true;
    }

    /// Notes that `fetch` has returned true.
    pub fn note_fetch(&mut self, id: LinkId, ticket: Ticket) {
        self.live(id, "fetch").fetching.push(ticket);
    }

    /// Notes that a direct read or write is under way.
    pub fn note_access(&mut self, id: LinkId, ticket: Ticket) {
        self.live(id, "start").accessing.push(ticket);
    }

    /// Notes that a write has taken that many bytes.
    pub fn note_write(&mut self, id: LinkId, taken: usize) {
        if let Some(unconfirmed) = &mut self.live(id, "write").unconfirmed {
            *unconfirmed += taken;
        }
    }

    fn find_live(&self, id: LinkId) -> Option<usize> {
        self.newest.get(&id).copied().filter(|&index| self.links[index].closed.is_none())
    }

    fn add(&mut self, id: LinkId, dialled: bool) -> usize {
        assert!(id.0 < LinkId::LIMIT, "{id:?} is not below LinkId::LIMIT");
        assert!(self.find_live(id).is_none(), "{id:?} was given out again before it had closed");
        self.newest.insert(id, self.links.len());
        self.links.push(LinkRecord {
            id,
            dialled,
            peer: None,
            data: Vec::new(),
            bytes: Vec::new(),
            landed: 0,
            fetched: Vec::new(),
            unconfirmed: None,
            closed: None,
            fetching: Vec::new(),
            accessed: Vec::new(),
            interrupted: Vec::new(),
            written: Vec::new(),
            accessing: Vec::new(),
            closing: false,
        });
        self.links.len() - 1
    }

    fn live(&mut self, id: LinkId, call: &str) -> &mut LinkRecord {
        self.lent = None;
        let Some(index) = self.find_live(id) else {
            panic!("`{call}` names {id:?}, which has closed or never was");
        };
        &mut self.links[index]
    }

    fn receiving(&mut self, id: LinkId, len: usize) -> &mut LinkRecord {
        assert!(len == 0 || !self.in_upkeep, "`upkeep` delivered bytes");
        let link = self.live(id, "receive");
        assert!(link.peer.is_some(), "bytes came on {id:?} before `opened`");
        assert!(len == 0 || !link.closing, "bytes came on {id:?} after `close`");
        link
    }

    fn lend(&mut self, id: LinkId, len: usize) -> &mut [u8] {
        self.lent = Some(id);
        self.room.resize(len, 0);
        &mut self.room
    }
}

impl Sink for Recorder {
    fn opened(&mut self, id: LinkId, peer: &[u8], data: &[u8]) {
        self.lent = None;
        let index = self.find_live(id).unwrap_or_else(|| self.add(id, false));
        let link = &mut self.links[index];
        assert!(link.peer.replace(peer.into()).is_none(), "{id:?} opened twice");
        link.data = data.to_vec();
        self.opened.push(index);
    }

    fn receive(&mut self, id: LinkId, bytes: &[u8]) {
        self.receiving(id, bytes.len()).bytes.extend_from_slice(bytes);
    }

    fn prefers_pause(&mut self) -> bool {
        self.pauses
    }

    fn landing(&mut self, id: LinkId) -> Option<&mut [u8]> {
        self.lent = None;
        match self.landings {
            Landings::Plain(len) => Some(self.lend(id, len)),
            Landings::Never | Landings::Shared(_) => None,
        }
    }

    fn shared_landing(&mut self, id: LinkId) -> Option<SharedLanding<'_>> {
        self.lent = None;
        match self.landings {
            Landings::Plain(len) | Landings::Shared(len) => Some(self.lend(id, len).into()),
            Landings::Never => None,
        }
    }

    fn landed(&mut self, id: LinkId, len: usize) {
        assert_eq!(self.lent, Some(id), "`landed` must directly follow that link's landing");
        assert!(len <= self.room.len(), "{len} bytes landed in room for {}", self.room.len());
        let room = std::mem::take(&mut self.room);
        let link = self.receiving(id, len);
        link.bytes.extend_from_slice(&room[..len]);
        link.landed += len;
        self.room = room;
    }

    fn unconfirmed(&mut self, id: LinkId, len: usize) {
        let link = self.live(id, "unconfirmed");
        assert!(link.peer.is_some(), "`unconfirmed` names {id:?} before `opened`");
        link.unconfirmed = Some(len);
    }

    fn fetched(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        let link = self.live(id, "fetched");
        let Some(index) = link.fetching.iter().position(|&other| other == ticket) else {
            panic!("{ticket:?} names no transfer under way on {id:?}");
        };
        link.fetching.swap_remove(index);
        link.fetched.push((ticket, outcome));
    }

    fn accessed(&mut self, id: LinkId, ticket: Ticket, outcome: Result<()>) {
        let link = self.live(id, "accessed");
        let Some(index) = link.accessing.iter().position(|&other| other == ticket) else {
            panic!("{ticket:?} names no access under way on {id:?}");
        };
        link.accessing.swap_remove(index);
        link.accessed.push((ticket, outcome));
    }

    fn interrupted(&mut self, id: LinkId, ticket: Ticket, _stored: usize, cause: Error) {
        self.live(id, "interrupted").interrupted.push(ticket);
        self.accessed(id, ticket, Err(cause));
    }

    fn written(&mut self, id: LinkId, len: usize, data: u32) {
        self.receiving(id, 1).written.push((len, data));
    }

    fn closed(&mut self, id: LinkId, cause: Error) {
        let link = self.live(id, "closed");
        assert!(link.fetching.is_empty(), "{id:?} closed before `fetched` of {:?}", link.fetching);
        link.closed = Some(cause);
    }

    fn rejected(&mut self, id: LinkId, data: &[u8]) {
        self.live(id, "rejected").data = data.to_vec();
        self.closed(id, Errno::ECONNREFUSED.into());
    }
}

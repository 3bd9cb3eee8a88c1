//! Messages that the service thread has taken in for an absent application, and left unread.
//!
//! A sender that parts, or waits for a confirmation, needs its bytes off the transport. Under
//! `FI_PROGRESS_MANUAL` they must not reach the application's buffers yet, so they wait here, with
//! the later events of their links, for its next poll.

use hashbrown::HashMap;
use weft_api::{Completion, Error, PeerId, headroom};
use weft_domain::QueueId;
use weft_transport::LinkId;

use super::awaited_memory::AwaitedMemory;
use super::sieve::Sieve;
use crate::limits::SPOOLED;
use crate::link::Bookmark;

#[derive(Default)]
pub struct Spool {
    /// Oldest first.
    events: Vec<(LinkId, Event)>,
    bytes: Vec<u8>,
    /// The links that have events.
    tracks: HashMap<LinkId, Track>,
    /// Whether any of those has ended.
    holds_an_end: bool,
    /// Whether an access is kept, since it may not overtake what is ahead of it.
    holds_access: bool,
    /// Worked out when it is first needed.
    pub awaited_memory: Option<AwaitedMemory>,
}

pub struct Track {
    pub sieve: Sieve,
    /// Where the kept frames begin. The link's receiver follows the served ones.
    ///
    /// `None` once the link has ended. Its number may then be another link's, of which the engine
    /// knows nothing yet.
    pub kept_place: Option<Bookmark>,
}

pub enum Event {
    Opened {
        peer: Vec<u8>,
        data: Vec<u8>,
    },
    /// That many more of the bytes.
    Input(usize),
    /// The immediate data of a write that was served.
    Immediate(QueueId, Completion, PeerId),
    /// That of a direct write, with its length, on a link that has yet to open.
    Written(usize, u32),
    Unconfirmed(usize),
    Closed {
        cause: Error,
        data: Vec<u8>,
    },
}

/// All that was spooled.
pub struct Contents {
    pub events: Vec<(LinkId, Event)>,
    pub bytes: Vec<u8>,
    pub tracks: HashMap<LinkId, Track>,
}

impl Spool {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn len(&self) -> usize {
        self.bytes.len() + self.events.len() * size_of::<(LinkId, Event)>()
    }

    /// Whether the service thread has to read it, since peers would otherwise wait.
    pub fn needs_reader(&self) -> bool {
        self.len() >= SPOOLED || self.holds_access
    }

    pub fn note_kept_access(&mut self) {
        self.holds_access = true;
    }

    /// Whether the transport may give a new link a number that the engine still uses.
    pub fn holds_an_end(&self) -> bool {
        self.holds_an_end
    }

    pub fn has_ended(&self, id: LinkId) -> bool {
        self.tracks.get(&id).is_some_and(|track| track.kept_place.is_none())
    }

    pub fn has_track(&self, id: LinkId) -> bool {
        self.tracks.contains_key(&id)
    }

    /// Takes a link's track out, while its input is sifted.
    pub fn take_track(&mut self, id: LinkId) -> Option<Track> {
        self.tracks.remove(&id)
    }

    pub fn put_track(&mut self, id: LinkId, track: Track) {
        self.holds_an_end |= track.kept_place.is_none();
        self.tracks.insert(id, track);
    }

    pub fn push(&mut self, id: LinkId, event: Event) {
        self.events.push((id, event));
    }

    /// Says whether there was memory for the bytes.
    pub fn keep(&mut self, id: LinkId, bytes: &[u8]) -> bool {
        if headroom::reserve(&mut self.bytes, bytes.len()).is_err()
            || headroom::reserve(&mut self.events, 1).is_err()
        {
            return false;
        }
        self.bytes.extend_from_slice(bytes);
        match self.events.last_mut() {
            Some((last, Event::Input(len))) if *last == id => *len += bytes.len(),
            _ => self.events.push((id, Event::Input(bytes.len()))),
        }
        true
    }

    pub fn take(&mut self) -> Contents {
        let Self { events, bytes, tracks, .. } = std::mem::take(self);
        Contents { events, bytes, tracks }
    }
}

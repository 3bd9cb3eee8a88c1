//! When output goes to the kernel.
//!
//! A system call is nearly the whole cost of a short message. The first on a link goes at once;
//! those that follow back to back are gathered until the burst ends, which is at the next poll or
//! pause, as long as [`Gathering`] finds that it pays. Long ones are gathered by the kernel, in a
//! corked socket.

use std::mem;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use weft_transport::{Gathering, LinkId, SharedBytes, Written};

use crate::links::Links;
use crate::output::LONGEST_COPIED;

/// The most that a link holds.
const HOLD_LIMIT: usize = 60 << 10;
/// Up to here, joining head and body is cheaper than passing the kernel both.
const LONGEST_JOINED: usize = 1 << 10;
/// A pause between writes that ends a burst: about the time that a send takes.
const PAUSE: Duration = Duration::from_micros(5);
/// How long a burst may hold a byte.
const LONGEST_HOLD: Duration = Duration::from_micros(200);

#[derive(Debug)]
pub struct Outbox {
    /// `None` under `FI_TCP_NODELAY`.
    gathering: Option<Gathering>,
    /// Counts the bursts.
    burst: u64,
    /// When the burst's last write returned.
    last_write: Option<Instant>,
    /// When the burst first gathered what it now holds.
    holding_since: Option<Instant>,
    /// Links that are corked, or may hold bytes and have room.
    gathered: Vec<LinkId>,
    /// Links that have no room.
    stalled: Vec<LinkId>,
}

impl Outbox {
    pub fn new() -> Self {
        let gathering = (!crate::NODELAY.get()).then(Gathering::default);
        let (burst, last_write, holding_since, gathered, stalled) = Default::default();
        Self { gathering, burst, last_write, holding_since, gathered, stalled }
    }

    /// Starts its account afresh, as after a long burst that was ended at once.
    #[cfg(test)]
    pub fn expect_stream(&mut self) {
        let (gathering, now) = (self.gathering.insert(Gathering::default()), Instant::now());
        while !gathering.holds(now) {}
        gathering.burst_ended(now, || now);
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        links: &mut Links,
        id: LinkId,
        head: &[u8],
        body: SharedBytes<'_>,
        more: bool,
    ) -> Written {
        let now = self.pace(links);
        let Some(link) = links.get(id).filter(|link| link.is_open()) else {
            return Written::default();
        };
        let len = head.len() + body.len();
        let fits = len <= LONGEST_COPIED && link.held_len() + len <= HOLD_LIMIT;
        let follows = now.filter(|_| link.sent_in(self.burst)).zip(self.gathering.as_mut());
        let follows = follows.is_some_and(|(now, gathering)| gathering.holds(now));
        let was_holding = link.is_holding();
        if fits && (more || link.is_full() || follows) && link.hold(head, body) {
            if !was_holding && !link.is_full() {
                self.gather(id, now);
            }
            return Written { taken: len, held: true };
        }
        if link.is_full() {
            return Written { taken: 0, held: link.is_holding() };
        }
        let taken = if fits && len <= LONGEST_JOINED && link.hold(head, body) {
            link.send_held();
            len
        } else {
            // A long write rarely fills its last packet. With a cork, the next write fills it.
            if follows && !link.is_corked() {
                link.set_corked(true);
                self.gather(id, now);
            }
            link.send(head, body)
        };
        link.note_burst(self.burst);
        self.last_write = Some(Instant::now());
        let held = link.is_holding() || link.is_corked();
        self.after_send(links, id);
        Written { taken, held }
    }

    #[inline]
    fn gather(&mut self, id: LinkId, now: Option<Instant>) {
        self.gathered.push(id);
        self.holding_since = self.holding_since.or(now);
    }

    /// Ends the burst after a pause, or sends what it has held for too long. Gives the time if the
    /// burst goes on.
    #[inline]
    fn pace(&mut self, links: &mut Links) -> Option<Instant> {
        let Some(last_write) = self.last_write else {
            self.burst += 1;
            return None;
        };
        let mut now = Instant::now();
        if now > last_write + PAUSE {
            self.burst += 1;
            self.end_burst(links);
            return None;
        }
        if self.holding_since.is_some_and(|since| now > since + LONGEST_HOLD) {
            self.flush(links);
            now = Instant::now();
        }
        self.last_write = Some(now);
        Some(now)
    }

    /// After a send, watches a full link for room.
    #[inline]
    fn after_send(&mut self, links: &mut Links, id: LinkId) {
        if links.get(id).is_some_and(|link| link.is_full()) {
            self.stalled.push(id);
            links.set_interest(id, EventFlags::OUT, true);
        }
    }

    fn send_held(&mut self, links: &mut Links, id: LinkId) {
        if let Some(link) = links.get(id).filter(|link| link.is_holding() && !link.is_full()) {
            link.send_held();
            self.after_send(links, id);
        }
    }

    /// Sends what was gathered.
    #[inline]
    fn flush(&mut self, links: &mut Links) {
        self.holding_since = None;
        for index in 0..self.gathered.len() {
            let id = self.gathered[index];
            self.send_held(links, id);
            links.get(id).into_iter().for_each(|link| link.set_corked(false));
        }
        self.gathered.clear();
    }

    /// Sends what was gathered, and lets each link's next write go at once.
    #[inline]
    pub fn end_burst(&mut self, links: &mut Links) {
        if let (Some(last_write), Some(gathering)) = (self.last_write.take(), &mut self.gathering) {
            gathering.burst_ended(last_write, Instant::now);
        }
        self.flush(links);
    }

    /// Whether bytes wait for room.
    pub fn is_blocked(&self, links: &mut Links) -> bool {
        self.stalled.iter().any(|&id| links.get(id).is_some_and(|link| link.is_holding()))
    }

    /// The kernel says that a link has room.
    pub fn room_came(&mut self, links: &mut Links, id: LinkId) {
        self.stalled.retain(|&stalled| stalled != id);
        links.set_interest(id, EventFlags::OUT, false);
        self.retry(links, id);
    }

    /// A link has a new connection. It reports room, since a write may have been refused meanwhile.
    pub fn restart(&mut self, links: &mut Links, id: LinkId) {
        self.forget(id);
        self.retry(links, id);
        links.set_interest(id, EventFlags::OUT, true);
    }

    /// Tries the full links again. They go on reporting room, which a sleeper may be waiting for.
    pub fn retry_stalled(&mut self, links: &mut Links) {
        for id in mem::take(&mut self.stalled) {
            self.retry(links, id);
        }
    }

    fn retry(&mut self, links: &mut Links, id: LinkId) {
        if let Some(link) = links.get(id) {
            link.clear_full();
            self.send_held(links, id);
        }
    }

    /// A link has gone.
    pub fn forget(&mut self, id: LinkId) {
        self.stalled.retain(|&stalled| stalled != id);
    }
}

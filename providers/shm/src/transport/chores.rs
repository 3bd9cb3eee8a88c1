//! What an endpoint does now and then: socket events, ending links, and falling asleep.

use std::mem;
use std::time::Instant;

use weft_api::Errno;
use weft_transport::{LinkId, Sink};

use super::attention::GRACE;
use super::sockets::Event;
use super::{End, Link, SharedMemory, Slot, open};

impl SharedMemory {
    /// The part of progress that most polls skip.
    #[cold]
    #[inline(never)]
    pub(super) fn do_chores(&mut self, sink: &mut dyn Sink) {
        let now = Instant::now();
        let idle = self.pacing.restart(now);
        let slept = mem::take(&mut self.armed);
        if slept {
            self.second_look = None;
            self.handle(self.sockets.sleeper_events(), sink);
        } else if idle || self.retries.awaits_hello() {
            // The service thread would get to them too, but perhaps only after a time slice.
            self.handle(self.sockets.rare_events(), sink);
        }
        self.retry(now, sink);
        self.attention.review(&mut self.links, now);
        for place in 0..self.ended.len() {
            self.deliver(self.ended[place], sink, false);
        }
        self.report(sink, true);
        if idle && !slept {
            self.pacing.give_way();
        }
    }

    pub(super) fn keep_up(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.handle(self.sockets.rare_events(), sink);
        self.retry(now, sink);
        if self.fetched.is_empty() && self.devices.is_idle() {
            self.report(sink, false);
        }
        if self.second_look.take_if(|due| *due <= now).is_some() && self.has_unannounced_work() {
            self.sockets.nudge();
        }
    }

    /// Has the next poll do the chores, and a sleeper make that poll.
    pub(super) fn request_chores(&mut self) {
        self.pacing.hurry();
        if self.armed {
            self.sockets.nudge();
        }
    }

    fn handle(&mut self, events: impl Iterator<Item = Event>, sink: &mut dyn Sink) {
        for event in events {
            match event {
                Event::Rare => self.handle(self.sockets.rare_events(), sink),
                Event::Caller => self.accept_callers(sink),
                Event::Woken(id) => {
                    if let Some(link) = open(&mut self.links, id) {
                        link.socket.discard();
                    }
                }
                Event::Link(id) => match self.links.get(id) {
                    Some(Slot::Starting(_)) => self.advance(id, sink),
                    Some(Slot::Open(link)) if link.socket.has_hung_up() => {
                        self.end(id, End::PeerLeft)
                    }
                    Some(Slot::Lingering(link)) if link.socket.has_hung_up() => self.remove(id),
                    _ => {}
                },
            }
        }
    }

    /// Stops writing to an open link.
    #[cold]
    pub(super) fn end(&mut self, id: usize, end: End) {
        let Some(link) = open(&mut self.links, id) else { return };
        if link.end.is_none() {
            self.sockets.ignore_wakeups(&link.socket);
            self.ended.push(id);
        }
        if link.end.is_none() || end != End::PeerLeft {
            link.end = Some(end);
        }
        self.request_chores();
    }

    /// Reports direct reads, and then the links that have ended.
    fn report(&mut self, sink: &mut dyn Sink, delivered: bool) {
        for (link, ticket) in self.fetched.drain(..) {
            sink.fetched(link, ticket, Ok(()));
        }
        self.report_device_copies(sink);
        for id in mem::take(&mut self.ended) {
            let cause = match &self.links[id] {
                Slot::Failed(cause) => cause.clone(),
                Slot::Open(Link { end: Some(End::PeerLeft), channel, .. })
                    if !delivered && !channel.incoming.is_empty() =>
                {
                    self.ended.push(id);
                    continue;
                }
                Slot::Open(Link { end: Some(End::PeerLeft), peer, .. }) => {
                    Errno::ECONNRESET.because(format!("{peer} has closed its endpoint or died"))
                }
                Slot::Open(Link { end: Some(End::Garbled), peer, .. }) => {
                    tracing::warn!("{peer} wrote a malformed record; its link is closed");
                    Errno::EPROTO.because(format!("{peer} wrote a malformed record"))
                }
                _ => Errno::ESHUTDOWN.into(),
            };
            self.retire(id);
            sink.closed(LinkId(id as u32), cause);
        }
    }

    /// Frees a link, unless a live peer has yet to read from our pool.
    fn retire(&mut self, id: usize) {
        self.attention.forget(id);
        self.blocked.retain(|&blocked| blocked != id);
        if let Some(link) = open(&mut self.links, id)
            && !link.channel.reclaim(&mut self.pool)
            && !link.socket.has_hung_up()
        {
            link.socket.hang_up();
            let slot = &mut self.links[id];
            if let Slot::Open(link) = mem::replace(slot, Slot::Failed(Errno::ESHUTDOWN.into())) {
                *slot = Slot::Lingering(link);
            }
        } else {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: usize) {
        if let Slot::Open(mut link) | Slot::Lingering(mut link) = self.links.remove(id) {
            link.channel.forfeit(&mut self.pool);
            self.devices.forget(link.owner);
            self.sockets.ignore(&link.socket);
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        if !self.ended.is_empty() || !self.fetched.is_empty() || !self.devices.is_idle() {
            return false;
        }
        self.attention.fall_asleep(&mut self.links);
        self.blocked.retain(|&id| {
            open(&mut self.links, id).is_some_and(|link| {
                link.listed = link.blocked_at.is_some();
                if link.listed {
                    link.channel.outgoing.announce_starving();
                }
                link.listed
            })
        });
        if !self.home.doorbell.fall_asleep() || self.has_unannounced_work() {
            return false;
        }
        // Peers read our flags without a fence, so one that is at work right now may miss them.
        if !self.attention.all_polled().is_empty() || !self.blocked.is_empty() {
            self.second_look = Some(Instant::now() + GRACE);
        }
        self.armed = true;
        self.pacing.hurry();
        true
    }

    /// Whether a polled link has records, or a blocked one has gained room since it was asked.
    fn has_unannounced_work(&mut self) -> bool {
        let mut found = false;
        for &id in self.attention.all_polled() {
            found |=
                open(&mut self.links, id).is_some_and(|link| !link.channel.incoming.is_empty());
        }
        for &id in &self.blocked {
            if let Some(link) = open(&mut self.links, id) {
                let consumed = link.channel.outgoing.refresh();
                found |= link.blocked_at.take_if(|then| *then < consumed).is_some();
            }
        }
        found
    }
}

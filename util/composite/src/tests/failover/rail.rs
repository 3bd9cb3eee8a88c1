//! A simulated rail that is more like a real one: it may hold bytes in its process, it may not know
//! who listens, and it dies with its process.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use weft_api::{Address, Result};
use weft_transport::{Intercept, LinkId, Relay, RemoteMemory, Sink, Ticket, Transport, Written};
use weft_transport_kit::sim::Simulated;

#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// How many bytes of each link may be held. With none, it makes no confirmations.
    pub holds: usize,
    pub knows_listeners: bool,
    /// Whether it says that it cannot revoke a payload.
    pub has_lasting_offers: bool,
}

pub struct Rail {
    inner: Simulated,
    traits: Traits,
    held: BTreeMap<u32, Vec<u8>>,
    /// Whether held bytes have left since the last report.
    has_news: bool,
    is_dead: Arc<AtomicBool>,
}

impl Rail {
    pub fn new(inner: Simulated, traits: Traits, is_dead: Arc<AtomicBool>) -> Self {
        Self { inner, traits, held: BTreeMap::new(), has_news: false, is_dead }
    }

    fn drive(&mut self, sink: &mut dyn Sink, step: impl Fn(&mut Simulated, &mut dyn Sink)) {
        if self.traits.holds == 0 {
            return step(&mut self.inner, sink);
        }
        step(&mut self.inner, &mut Relay { sink, intercept: Holding(&mut self.held) });
        self.flush();
        self.has_news = false;
        for (&link, held) in &self.held {
            if sink.awaits_confirmation(LinkId(link)) {
                sink.unconfirmed(LinkId(link), held.len());
            }
        }
    }
}

struct Holding<'a>(&'a mut BTreeMap<u32, Vec<u8>>);

impl Intercept for Holding<'_> {
    fn opened(&mut self, sink: &mut dyn Sink, link: LinkId, peer: &[u8], data: &[u8]) {
        self.0.insert(link.0, Vec::new());
        sink.opened(link, peer, data);
        sink.unconfirmed(link, 0);
    }

    fn closing(&mut self, _sink: &mut dyn Sink, link: LinkId) {
        self.0.remove(&link.0);
    }
}

impl Transport for Rail {
    fn address(&self) -> Address {
        self.inner.address()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        self.inner.connect(peer)
    }

    fn admit_callers(&mut self, admits: bool) {
        self.inner.admit_callers(admits);
    }

    fn is_listening(&self, peer: &[u8]) -> Option<bool> {
        self.inner.is_listening(peer).filter(|_| self.traits.knows_listeners)
    }

    fn close(&mut self, link: LinkId) {
        self.flush();
        self.held.remove(&link.0);
        self.inner.close(link);
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], more: bool) -> Written {
        if self.is_dead.load(Relaxed) {
            return Written::default();
        }
        let Some(held) = self.held.get_mut(&link.0) else {
            return self.inner.write(link, head, body, more);
        };
        let before = held.len();
        for part in [head, body] {
            held.extend_from_slice(&part[..part.len().min(self.traits.holds - held.len())]);
        }
        Written { taken: held.len() - before, held: true }
    }

    fn flush(&mut self) -> bool {
        let is_dead = self.is_dead.load(Relaxed);
        for (&link, held) in self.held.iter_mut().filter(|it| !it.1.is_empty() && !is_dead) {
            let taken = self.inner.write(LinkId(link), &[], held, false).taken;
            held.drain(..taken);
            self.has_news |= taken > 0;
        }
        !self.drained()
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        self.drive(sink, |inner, sink| inner.progress(sink));
    }

    fn upkeep(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.drive(sink, |inner, sink| inner.upkeep(now, sink));
        // Whoever sleeps may be waiting for the room that this has made.
        self.has_news = self.traits.holds > 0;
    }

    fn deadline(&self) -> Option<Instant> {
        self.inner.deadline()
    }

    fn drained(&self) -> bool {
        self.held.values().all(Vec::is_empty)
    }

    fn arm(&mut self) -> bool {
        self.flush();
        !self.has_news && self.inner.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.inner.descriptor()
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.inner.remote_memory()
    }

    fn can_revoke(&self, _link: LinkId) -> bool {
        !self.traits.has_lasting_offers
    }

    fn revoke(&mut self, ticket: Ticket) {
        self.inner.revoke(ticket);
    }
}

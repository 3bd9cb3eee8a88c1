//! A rail between two endpoints in memory, which moves only as many bytes as it is told to.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use weft_api::{Address, AddressFormat, Addressing, Errno, Info, OpaqueAddressing, Result};
use weft_transport::{LinkId, Network, Sink, Transport, Written};

const CAPACITY: usize = 150_000;

#[derive(Default)]
pub struct End {
    pub incoming: VecDeque<u8>,
    opened: bool,
    closed: bool,
    reported: bool,
}

#[derive(Default)]
pub struct Wire {
    pub links: Vec<[End; 2]>,
    /// The most bytes that one poll delivers on each link.
    pub pace: usize,
    pub carried: usize,
    endpoints: usize,
}

impl Wire {
    /// Ends every link as a reset does, losing what was under way.
    pub fn reset(&mut self) {
        for end in self.links.iter_mut().flatten() {
            end.incoming.clear();
            end.closed = true;
        }
    }
}

#[derive(Clone, Default)]
pub struct Rail(pub Arc<Mutex<Wire>>);

impl Network for Rail {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 })
    }

    fn open(&self, _info: &Info) -> Result<Box<dyn Transport>> {
        let mut wire = self.0.lock().unwrap();
        wire.endpoints += 1;
        let never = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Box::new(Plug { wire: self.0.clone(), side: wire.endpoints - 1, never }))
    }
}

struct Plug {
    wire: Arc<Mutex<Wire>>,
    side: usize,
    never: OwnedFd,
}

impl Transport for Plug {
    fn address(&self) -> Address {
        vec![self.side as u8].into()
    }

    fn connect(&mut self, peer: &[u8]) -> Result<LinkId> {
        assert_eq!(peer, [1 - self.side as u8]);
        let links = &mut self.wire.lock().unwrap().links;
        links.push(Default::default());
        Ok(LinkId(links.len() as u32 - 1))
    }

    fn close(&mut self, link: LinkId) {
        self.wire.lock().unwrap().links[link.0 as usize][self.side].closed = true;
    }

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        let mut wire = self.wire.lock().unwrap();
        let ends = &mut wire.links[link.0 as usize];
        assert!(ends[self.side].opened && !ends[self.side].reported);
        let room = if ends[0].closed || ends[1].closed { 0 } else { CAPACITY };
        let queue = &mut ends[1 - self.side].incoming;
        let taken = room.saturating_sub(queue.len()).min(head.len() + body.len());
        queue.extend(&[head, body].concat()[..taken]);
        wire.carried += taken;
        Written { taken, held: false }
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        let Wire { links, pace, .. } = &mut *self.wire.lock().unwrap();
        for (link, ends) in (0..).map(LinkId).zip(links) {
            let has_left = ends[1 - self.side].closed;
            let end = &mut ends[self.side];
            if !std::mem::replace(&mut end.opened, true) {
                sink.opened(link, &[1 - self.side as u8], &[]);
            }
            let mut len = if end.closed { 0 } else { end.incoming.len().min(*pace) };
            let bytes = &end.incoming.make_contiguous()[..len];
            if let Some(landing) = sink.landing(link).filter(|_| len % 2 == 1) {
                len = len.min(landing.len());
                landing[..len].copy_from_slice(&bytes[..len]);
                sink.landed(link, len);
            } else if len > 0 {
                sink.receive(link, bytes);
            }
            end.incoming.drain(..len);
            if !end.reported && (end.closed || has_left && end.incoming.is_empty()) {
                (end.closed, end.reported) = (true, true);
                sink.closed(link, Errno::ECONNRESET.into());
            }
        }
    }

    fn upkeep(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn drained(&self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.never.as_fd()
    }
}

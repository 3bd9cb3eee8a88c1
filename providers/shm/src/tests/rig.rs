//! A transport with a sink that keeps all it is told.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_api::{Error, Result};
use weft_connect::PeerTimeout;
use weft_transport::{LinkId, SharedLanding, Sink, Ticket, Transport};

use crate::connect::hello::KeyDigest;
use crate::connect::listener::Namespace;
use crate::name::Name;
use crate::transport::SharedMemory;

#[derive(Default)]
pub struct Log {
    pub opened: Vec<(LinkId, Vec<u8>)>,
    pub received: HashMap<LinkId, Vec<u8>>,
    pub fetched: Vec<Ticket>,
    pub closed: Vec<(LinkId, Error)>,
    /// Offered for every long run of bytes.
    pub landing: Vec<u8>,
}

impl Sink for Log {
    fn opened(&mut self, link: LinkId, peer: &[u8], _data: &[u8]) {
        self.opened.push((link, peer.to_vec()));
        self.received.insert(link, Vec::new());
    }

    fn receive(&mut self, link: LinkId, bytes: &[u8]) {
        self.received.get_mut(&link).unwrap().extend_from_slice(bytes);
    }

    fn landing(&mut self, _link: LinkId) -> Option<&mut [u8]> {
        None
    }

    fn shared_landing(&mut self, _link: LinkId) -> Option<SharedLanding<'_>> {
        Some(self.landing.as_mut_slice().into())
    }

    fn landed(&mut self, link: LinkId, len: usize) {
        self.received.get_mut(&link).unwrap().extend_from_slice(&self.landing[..len]);
    }

    fn fetched(&mut self, _link: LinkId, ticket: Ticket, outcome: Result<()>) {
        outcome.unwrap();
        self.fetched.push(ticket);
    }

    fn closed(&mut self, link: LinkId, cause: Error) {
        self.closed.push((link, cause));
    }

    fn rejected(&mut self, _link: LinkId, _data: &[u8]) {
        unreachable!()
    }
}

pub struct Node {
    pub transport: SharedMemory,
    pub log: Log,
}

pub fn fresh_name() -> Name {
    Name::for_endpoint(None).unwrap()
}

impl Node {
    pub fn new() -> Self {
        Self::at(fresh_name(), Namespace::Abstract)
    }

    pub fn at(name: Name, namespace: Namespace) -> Self {
        Self {
            transport: SharedMemory::open(name, namespace, KeyDigest::default(), PeerTimeout(None))
                .unwrap(),
            log: Log::default(),
        }
    }

    pub fn poll(&mut self) {
        self.transport.progress(&mut self.log);
    }

    pub fn upkeep(&mut self) {
        self.transport.upkeep(Instant::now(), &mut self.log);
    }

    pub fn poll_until(&mut self, done: impl Fn(&Log) -> bool) {
        eventually(|| {
            self.poll();
            done(&self.log)
        });
    }

    /// Opens a link, and gives its number at each end.
    pub fn link_to(&mut self, callee: &mut Self) -> (LinkId, LinkId) {
        let link = self.transport.connect(&callee.transport.address()).unwrap();
        let known = self.log.opened.len();
        eventually(|| {
            callee.upkeep();
            self.upkeep();
            self.log.opened.len() > known
        });
        (link, callee.log.opened.last().unwrap().0)
    }

    pub fn write(&mut self, link: LinkId, bytes: &[u8]) -> usize {
        self.transport.write(link, &[], bytes, false).taken
    }

    pub fn is_readable(&self) -> bool {
        let mut asked = [PollFd::from_borrowed_fd(self.transport.descriptor(), PollFlags::IN)];
        poll(&mut asked, Some(&Timespec::default())).unwrap() == 1
    }

    pub fn fall_asleep(&mut self) {
        eventually(|| {
            self.poll();
            self.transport.arm() && !self.is_readable()
        });
    }
}

#[track_caller]
pub fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(10), "it never happened");
    }
}

pub fn noise(len: usize) -> &'static [u8] {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..1u32 << 20).map(|index| (index.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
    });
    &NOISE[..len]
}

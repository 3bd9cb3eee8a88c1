//! A transport with a sink that keeps all it is told.

use std::collections::HashMap;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_api::{Access, Errno, Error, Placement, Result, Segment};
use weft_connect::PeerTimeout;
use weft_transport::{
    LinkId, Local, RegionSegment, Registered, Remote, RemoteMemory, SharedLanding, Sink, Start,
    Ticket, Transfer, Transport,
};

use crate::connect::hello::KeyDigest;
use crate::connect::listener::Namespace;
use crate::name::Name;
use crate::regions::Regions;
use crate::transport::SharedMemory;

pub const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

#[derive(Default)]
pub struct Log {
    pub opened: Vec<(LinkId, Vec<u8>)>,
    pub received: HashMap<LinkId, Vec<u8>>,
    pub fetched: Vec<Ticket>,
    pub failed_fetches: Vec<Ticket>,
    pub accessed: Vec<(Ticket, Result<(), Errno>)>,
    /// Those of them that were interrupted, with the bytes that they had stored.
    pub interrupted: Vec<(Ticket, usize)>,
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
        if outcome.is_ok() { &mut self.fetched } else { &mut self.failed_fetches }.push(ticket);
    }

    fn accessed(&mut self, _link: LinkId, ticket: Ticket, outcome: Result<()>) {
        self.accessed.push((ticket, outcome.map_err(|error| error.errno())));
    }

    fn interrupted(&mut self, link: LinkId, ticket: Ticket, stored: usize, cause: Error) {
        self.interrupted.push((ticket, stored));
        self.accessed(link, ticket, Err(cause));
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
    pub regions: Arc<Regions>,
    pub log: Log,
}

pub fn domain() -> Arc<Regions> {
    Regions::new(true, PeerTimeout(None)).unwrap()
}

pub fn fresh_name() -> Name {
    Name::for_endpoint(None).unwrap()
}

impl Node {
    pub fn new() -> Self {
        Self::at(fresh_name(), Namespace::Abstract)
    }

    pub fn at(name: Name, namespace: Namespace) -> Self {
        Self::open(name, namespace, KeyDigest::default(), domain()).unwrap()
    }

    pub fn on(regions: Arc<Regions>) -> Self {
        Self::open(fresh_name(), Namespace::Abstract, KeyDigest::default(), regions).unwrap()
    }

    pub fn open(
        name: Name,
        namespace: Namespace,
        key: KeyDigest,
        regions: Arc<Regions>,
    ) -> Result<Self> {
        let transport =
            SharedMemory::open(name, namespace, (key, regions.timeout()), regions.clone())?;
        Ok(Self { transport, regions, log: Log::default() })
    }

    pub fn register(&self, segment: Segment) -> Option<impl Registered + use<>> {
        let memory =
            RegionSegment { segment, placement: Placement::HOST, dmabuf: None, is_part: false };
        self.regions.register(memory, REMOTE)
    }

    /// A region whose addresses are offsets.
    pub fn publish(&self, key: u64, memory: &mut [u8]) -> impl Registered + use<> {
        self.register(Segment::from(memory)).inspect(|region| region.publish(key, 0)).unwrap()
    }

    pub fn put(&mut self, link: LinkId, ticket: u32, from: &[u8], to: Remote<'_>) -> Start {
        self.start(link, ticket, (true, from.into(), false), to)
    }

    /// A write that another follows at once.
    pub fn put_part(&mut self, link: LinkId, ticket: u32, from: &[u8], to: Remote<'_>) -> Start {
        self.start(link, ticket, (true, from.into(), true), to)
    }

    pub fn get(&mut self, link: LinkId, ticket: u32, into: &mut [u8], from: Remote<'_>) -> Start {
        self.start(link, ticket, (false, into.into(), false), from)
    }

    fn start(
        &mut self,
        link: LinkId,
        ticket: u32,
        (writes, segment, more): (bool, Segment, bool),
        remote: Remote<'_>,
    ) -> Start {
        let local = Local { segment, placement: Placement::HOST, region: None };
        // SAFETY: the tests keep their buffers until each transfer has ended.
        unsafe {
            self.transport.start(link, Ticket(ticket), Transfer { writes, local, remote, more })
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

/// Runs the calling test again in a process of its own, and says whether this is that run.
pub fn is_alone() -> bool {
    if std::env::var_os("WEFT_TEST_ISOLATED").is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let run = command.args(["--exact", &test]).env("WEFT_TEST_ISOLATED", "1").output().unwrap();
    let report = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success() && report.contains("1 passed"), "{report}");
    false
}

//! One rank's view of a case: who it is, what it can open, and a channel to each other rank that
//! bypasses the library.

use std::fmt::Display;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use weft_api::{
    Caps, EndpointType, Event, EventFailure, EventQueue, Fabric, Info, MemoryKind, Order,
    PassiveEndpoint, Query, QueueAttr, ResourceManagement, Result, WaitObject,
};

use super::credits::Credits;
use super::memory::{self, Memory};
use super::node::{ENDPOINT, LISTENER, Node, next_event};
use super::options::Options;
use super::wish::{DEVICE_KEYS, Wish};
use crate::targets::Target;

/// The exit status of a case that does not apply.
pub const SKIPPED: i32 = 77;

const LONGEST_NAP: Duration = Duration::from_millis(2);

/// A channel from each rank to each rank, as its sending end and its receiving one; and each rank's
/// credits.
pub struct Wiring(Vec<Vec<(UnixDatagram, UnixDatagram)>>, [Credits; 2]);

impl Wiring {
    pub fn new(ranks: usize) -> Self {
        let channel =
            |_| UnixDatagram::pair().inspect(|ends| ends.1.set_nonblocking(true).unwrap());
        let channels = (0..ranks).map(|_| (0..ranks).map(channel).map(Result::unwrap).collect());
        Self(channels.collect(), [Credits::new(), Credits::new()])
    }
}

/// A passive endpoint with its queue.
pub struct Listener {
    pub endpoint: Arc<dyn PassiveEndpoint>,
    pub events: Arc<dyn EventQueue>,
    pub fabric: Arc<dyn Fabric>,
}

pub struct Job<'a> {
    pub rank: usize,
    pub size: usize,
    pub target: Target,
    pub options: Options,
    wiring: &'a Wiring,
}

impl<'a> Job<'a> {
    pub fn new(rank: usize, target: Target, options: Options, wiring: &'a Wiring) -> Self {
        Self { rank, size: wiring.0.len(), target, options, wiring }
    }

    /// The other rank of two.
    /// This rank's credits and the other's, if endpoints of this offer need them.
    pub(super) fn credits(&self, info: &Info) -> Option<(&Credits, &Credits)> {
        let is_needed = info.domain.resource_mgmt == ResourceManagement::DISABLED
            && info.endpoint.kind == EndpointType::MSG;
        (is_needed && self.size == 2)
            .then(|| (&self.wiring.1[self.rank], &self.wiring.1[self.other()]))
    }

    pub fn other(&self) -> usize {
        self.rank ^ 1
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Ends the case as one that does not apply.
    pub fn skip(&self, reason: impl Display) -> ! {
        let line = format!("skipped: {reason}\n");
        eprint!("{line}");
        std::process::exit(SKIPPED)
    }

    /// Skips the case for want of a feature, unless the provider is meant to have them all.
    #[track_caller]
    pub fn lacks(&self, feature: impl Display) -> ! {
        assert!(!self.target.complete, "{feature}");
        self.skip(feature)
    }

    pub fn tell(&self, to: usize, bytes: &[u8]) {
        self.wiring.0[self.rank][to].0.send(bytes).unwrap();
    }

    pub fn try_hear(&self, from: usize) -> Option<Vec<u8>> {
        let channel = &self.wiring.0[from][self.rank].1;

        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::TRUNC;
        let (_, len) = rustix::net::recv(channel, &mut [0u8; 0], flags).ok()?;
        let mut bytes = vec![0; len];
        channel.recv(&mut bytes).ok().map(|_| bytes)
    }

    /// Waits for a rank's word without calling the library.
    #[track_caller]
    pub fn hear(&self, from: usize) -> Vec<u8> {
        self.until("word from another rank", || self.try_hear(from))
    }

    /// Waits for all ranks without calling the library.
    #[track_caller]
    pub fn barrier(&self) {
        self.others().for_each(|rank| self.tell(rank, &[]));
        for rank in self.others() {
            self.hear(rank);
        }
    }

    /// Repeats an attempt, with naps, until it gives something.
    #[track_caller]
    pub fn until<T>(&self, what: impl Display, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = (0..4).find_map(|_| attempt()) {
                return value;
            }
            let waited = start.elapsed();
            assert!(waited < self.options.patience, "still no {what} after {waited:.0?}");
            // Other cases run meanwhile, and can use the processor.
            std::thread::sleep((waited / 8).clamp(Duration::from_micros(20), LONGEST_NAP));
        }
    }

    /// All that the case's processes have logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read("/proc/self/fd/2").unwrap()).into_owned()
    }

    /// Ends this rank as a crash would.
    pub fn die(&self) -> ! {
        kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        unreachable!()
    }

    /// Every rank's process id.
    pub fn pids(&self) -> Vec<Pid> {
        (0..self.size).for_each(|rank| self.tell(rank, &std::process::id().to_ne_bytes()));
        let pid = |rank| Pid::from_raw(i32::from_ne_bytes(self.hear(rank).try_into().unwrap()));
        (0..self.size).map(pid).map(Option::unwrap).collect()
    }

    pub fn memory(&self) -> &'static dyn Memory {
        memory::named(&self.options.memory[self.rank % self.options.memory.len()])
    }

    /// The first offer of exactly the provider under test.
    pub fn discover(&self, wish: &Wish, query: Query<'_>) -> Result<Info> {
        let (mut hints, name) = (wish.hints.clone(), self.target.provider);
        if self.options.callers_keys {
            hints.domain.mr_mode -= DEVICE_KEYS;
        }
        hints.fabric.prov_name = Some(name.to_owned());
        hints.endpoint.kind = self.target.kind;
        if self.target.kind != EndpointType::DGRAM {
            hints.tx.msg_order |= Order::SAS;
            hints.rx.msg_order |= Order::SAS;
        }
        hints.caps.set(Caps::HMEM, self.memory().kind() != MemoryKind::SYSTEM);
        let registry = weft::raw::registry();
        let newest = registry.provider(name).map(|provider| provider.api_version());
        let version = newest.map_or(query.version, |newest| newest.min(query.version));
        let offers = registry.offers(&Query { hints: Some(&hints), version, ..query })?;
        let exact =
            offers.into_iter().find(|offer| offer.fabric.prov_name.as_deref() == Some(name));
        let mut info = exact.ok_or(weft_api::Errno::ENODATA.because("only layers over it do"))?;
        info.domain.mr_mode |= wish.mr_mode;
        if let Some(address) = &wish.address {
            info.src_addr = Some(address[..].into());
        }
        Ok(info)
    }

    /// An offer for the wish; without one the case is skipped.
    #[track_caller]
    pub fn offer(&self, wish: &Wish) -> Info {
        match self.discover(wish, Query::default()) {
            Ok(info) => info,
            Err(error) => self.lacks(error),
        }
    }

    /// An endpoint that knows, or is connected to, those of the other ranks.
    #[track_caller]
    pub fn open(&'a self, wish: impl Into<Wish>) -> Node<'a> {
        let wish = wish.into();
        let mut node = match self.target.kind {
            EndpointType::MSG => self.connected(&wish),
            _ => self.alone(wish),
        };
        node.meet();
        node
    }

    /// An endpoint that knows nobody.
    #[track_caller]
    pub fn alone(&'a self, wish: impl Into<Wish>) -> Node<'a> {
        let wish = wish.into();
        self.build(&wish, self.offer(&wish), None).unwrap()
    }

    #[track_caller]
    pub fn listen(&self, wish: &Wish) -> Listener {
        let info = self.offer(wish);
        let fabric = weft::raw::registry().fabric(&info.fabric).unwrap();
        let attr = QueueAttr::new(0, WaitObject::FD);
        let events = fabric.clone().event_queue(&attr).unwrap();
        let endpoint = fabric.clone().passive_endpoint(&info, LISTENER).unwrap();
        endpoint.bind(events.clone()).and_then(|()| endpoint.listen()).unwrap();
        Listener { endpoint, events, fabric }
    }

    #[track_caller]
    pub fn event(&self, queue: &Arc<dyn EventQueue>) -> Result<Event, EventFailure> {
        self.until("event", || next_event(queue))
    }

    #[track_caller]
    fn connected(&'a self, wish: &Wish) -> Node<'a> {
        let node = if self.rank == 0 {
            let listener = self.listen(wish);
            self.tell(1, &listener.endpoint.address().unwrap());
            let event = self.event(&listener.events);
            let Ok(Event::Request { info, .. }) = event else { panic!("{event:?}") };
            let node = self.build(wish, *info, Some(listener.fabric.clone())).unwrap();
            node.endpoint.accept(&[]).unwrap();
            node
        } else {
            let node = self.alone(wish.clone());
            node.endpoint.connect(&self.hear(0), &[]).unwrap();
            node
        };
        assert!(matches!(node.event(), Ok(Event::Connected { source: ENDPOINT, .. })));
        node
    }

    pub fn build(
        &'a self,
        wish: &Wish,
        info: Info,
        fabric: Option<Arc<dyn Fabric>>,
    ) -> Result<Node<'a>> {
        Node::new(self, wish, info, fabric)
    }
}

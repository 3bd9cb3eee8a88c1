//! The adapter, over shm's endpoints as if they were a foreign provider's.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft_api::{Access, Caps, Errno, Info, MrMode, Placement, Query, Registry, Threading};
use weft_transport::{
    GRANT_LIMIT, LinkId, Local, Network, RegionSegment, Registered, Remote, Start, Ticket, Transfer,
};
use weft_transport_kit::{Contract, Node};

use super::plug_in::{Faults, Faulty};
use crate::adapter::Adapted;

fn open(address: Option<&[u8]>) -> Node {
    let mut builder = Registry::builder();
    builder.provider(weft_shm::provider());
    let registry = builder.build();
    let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
    offer.src_addr = address.map(Into::into);
    let network = Adapted::new(registry.fabric(&offer.fabric).unwrap(), &offer).unwrap();
    Node::new(network.open(&offer).unwrap())
}

#[track_caller]
fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(10), "it never happened");
    }
}

fn connect(caller: &mut Node, callee: &mut Node) -> LinkId {
    let link = caller.connect(&callee.transport.address());
    eventually(|| {
        caller.progress();
        callee.upkeep(Instant::now());
        caller.record.link(link).is_open()
    });
    link
}

#[test]
fn a_restarted_peer_resets_the_old_link_and_takes_a_new_one() {
    let (mut a, mut b) = (open(None), open(None));
    let link = connect(&mut a, &mut b);
    let address = b.transport.address();
    drop(b);
    let mut b = open(Some(&address));
    eventually(|| {
        a.write(link, 8, 8);
        a.progress();
        b.progress();
        a.cause(link).is_some()
    });
    assert_eq!(a.cause(link).unwrap().errno(), Errno::ECONNRESET);
    connect(&mut a, &mut b);
    assert!(b.record.links().iter().all(|link| link.bytes.is_empty()));
}

#[test]
fn each_of_128_transports_in_one_domain_below_has_its_own_descriptor() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut builder = Registry::builder();
    builder.provider(weft_shm::provider());
    let registry = builder.build();
    let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
    (offer.src_addr, offer.domain.threading) = (None, Threading::SAFE);
    let fabric = registry.fabric(&offer.fabric).unwrap();
    let network = Adapted::with_plane(fabric, &offer, &offer).unwrap();
    let mut nodes: Vec<_> = (0..128).map(|_| Node::new(network.open(&offer).unwrap())).collect();
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    for node in &nodes {
        let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        epoll::add(&set, node.transport.descriptor(), data, flags).unwrap();
    }
    for [caller, callee] in nodes.as_chunks_mut().0 {
        connect(caller, callee);
    }
}

#[test]
fn the_contract_holds() {
    Contract::new(|| open(None).transport)
        .reopening(|address| open(Some(address)).transport)
        .with_admission()
        .check();
}

#[test]
fn the_contract_holds_with_a_memory_plane() {
    // The second mode is that of a device, whose keys and addresses are its own.
    for mode in [MrMode::empty(), MrMode::PROV_KEY | MrMode::VIRT_ADDR | MrMode::ALLOCATED] {
        let mut builder = Registry::builder();
        builder.provider(weft_shm::provider());
        let registry = builder.build();
        let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
        assert!(offer.caps.contains(Caps::RMA) && Adapted::can_use_rma(&offer));
        (offer.domain.threading, offer.domain.mr_mode) = (Threading::SAFE, mode);
        let fabric = registry.fabric(&offer.fabric).unwrap();
        let network = Adapted::with_plane(fabric, &offer, &offer).unwrap();
        let contract = Contract::new(|| network.open(&offer).unwrap());
        contract.with_direct_transfers().with_regions(&network).check();
    }
}

/// An initiator with links to two targets, whose domain has one region.
struct Scene {
    initiator: Node,
    targets: Vec<Node>,
    links: [LinkId; 2],
    faults: Arc<Faults>,
    region: Box<dyn Registered>,
    tickets: u32,
}

impl Scene {
    fn new() -> Self {
        let mut builder = Registry::builder();
        builder.provider(weft_shm::provider());
        let registry = builder.build();
        let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
        offer.domain.threading = Threading::SAFE;
        let faults = Arc::<Faults>::default();
        let fabric = Arc::new(Faulty(registry.fabric(&offer.fabric).unwrap(), faults.clone()));
        let network = Adapted::with_plane(fabric, &offer, &offer).unwrap();
        let [mut initiator, mut first, mut second] =
            [(); 3].map(|()| Node::new(network.open(&offer).unwrap()));
        let links = [&mut first, &mut second].map(|target| connect(&mut initiator, target));
        let segment = (&mut *vec![0u8; 8].leak()).into();
        let memory =
            RegionSegment { segment, placement: Placement::HOST, dmabuf: None, is_part: false };
        // SAFETY: the memory is never freed.
        let region = unsafe { network.register(memory, Access::REMOTE_WRITE) }.unwrap();
        Self { initiator, targets: vec![first, second], links, faults, region, tickets: 0 }
    }

    fn progress(&mut self) {
        for node in self.targets.iter_mut().chain([&mut self.initiator]) {
            node.upkeep(Instant::now());
            node.progress();
        }
    }

    fn try_write(&mut self, link: LinkId) -> bool {
        let mut grant = [0; GRANT_LIMIT];
        let len = self.region.grant(&mut grant, &Default::default()).unwrap();
        let segment = b"8 bytes."[..].into();
        let local = Local { segment, placement: Placement::HOST, region: None };
        let remote = Remote::Region { grant: &grant[..len], offset: 0 };
        self.tickets += 1;
        let (ticket, transfer) =
            (Ticket(self.tickets), Transfer { writes: true, local, remote, more: false });
        // SAFETY: the bytes are static.
        let start = unsafe {
            self.initiator.transport.remote_memory().unwrap().start(link, ticket, transfer)
        };
        if start == Start::UnderWay {
            self.initiator.record.note_access(link, ticket);
        }
        start == Start::UnderWay
    }

    /// Writes as soon as the transport takes it, and says whether that succeeded.
    fn write(&mut self, link: LinkId) -> bool {
        let before = self.initiator.record.link(link).accessed.len();
        eventually(|| {
            self.progress();
            self.try_write(link)
        });
        eventually(|| {
            self.progress();
            self.initiator.record.link(link).accessed.len() > before
        });
        self.initiator.record.link(link).accessed[before].1.is_ok()
    }

    fn await_end(&mut self, link: LinkId) -> String {
        eventually(|| {
            self.progress();
            self.initiator.cause(link).is_some()
        });
        self.initiator.cause(link).unwrap().to_string()
    }
}

#[test]
fn an_endpoint_that_has_stopped_is_replaced() {
    let mut scene = Scene::new();
    let link = scene.links[0];
    assert!(scene.write(link));
    scene.faults.stops.store(true, SeqCst);
    assert!(!scene.write(link));
    assert!(scene.write(link));
}

#[test]
fn a_dead_peers_transfers_are_taken_back_before_its_link_ends() {
    let mut scene = Scene::new();
    let [dead, alive] = scene.links;
    scene.faults.swallows.store(true, SeqCst);
    // They are more than the provider takes, and leave the other link no room.
    (0..100).for_each(|_| assert!(scene.try_write(dead)));
    scene.faults.swallows.store(false, SeqCst);
    assert!(!scene.try_write(alive) && scene.faults.swallowed.load(SeqCst) > 0);
    scene.targets.remove(0);
    scene.await_end(dead);
    assert_eq!(scene.faults.swallowed.load(SeqCst), 0, "the provider still has the buffers");
    assert!(scene.write(alive));
}

#[test]
fn a_write_that_may_have_landed_ends_only_its_link() {
    let mut scene = Scene::new();
    let [doubted, other] = scene.links;
    scene.faults.loses_answers.store(true, SeqCst);
    assert!(scene.try_write(doubted));
    assert!(scene.await_end(doubted).contains("may have landed"));
    assert!(scene.initiator.record.link(doubted).accessed.is_empty(), "it would be streamed");
    assert!(scene.write(other));
}

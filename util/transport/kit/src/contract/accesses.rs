//! Clauses on the direct reads and writes of a memory plane.

use weft_api::{Access, Placement, Segment};
use weft_transport::{
    GRANT_LIMIT, Intent, Local, Network, Path, RegionSegment, Registered, Remote, Start, Ticket,
    Transfer,
};

use super::bench::{Bench, End};
use crate::pattern;

const LEN: usize = 1 << 20;
const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Zeros that are registered, and what a peer knows of them.
struct Region {
    /// First, so that it is dropped before the memory.
    registered: Option<Box<dyn Registered>>,
    bytes: Vec<u8>,
    key: u64,
    grant: Vec<u8>,
}

impl Region {
    fn new(network: &dyn Network, access: Access) -> Self {
        let mut bytes = vec![0; LEN];
        let segment = Segment::from(&mut bytes[..]);
        let memory =
            RegionSegment { segment, placement: Placement::HOST, dmabuf: None, is_part: false };
        // SAFETY: see `registered`.
        let registered = unsafe { network.register(memory, access) };
        let address = segment.base.addr() as u64;
        let key = registered.as_ref().and_then(|it| it.key()).unwrap_or(address);
        let mut room = [0; GRANT_LIMIT];
        let grant_len = registered.as_ref().filter(|_| access.intersects(REMOTE)).and_then(|it| {
            it.publish(key, address);
            it.grant(&mut room, &Default::default())
        });
        Self { registered, bytes, key, grant: room[..grant_len.unwrap_or(0)].to_vec() }
    }

    fn local(&mut self, offset: usize, len: usize, is_described: bool) -> Local<'_> {
        let segment = Segment { base: self.bytes.as_mut_ptr().wrapping_add(offset), len };
        let region = self.registered.as_deref();
        let region = region.filter(|it| is_described && it.serves_local_transfers());
        Local { segment, placement: Placement::HOST, region }
    }

    fn at(&self, path: Path, offset: usize) -> Remote<'_> {
        let address = (self.bytes.as_ptr().addr() + offset) as u64;
        match path {
            Path::ByGrant => Remote::Region { grant: &self.grant, offset: offset as u64 },
            _ => Remote::Key { key: self.key, address },
        }
    }
}

/// A linked pair whose regions outlive it.
struct Scene<'a> {
    bench: &'a Bench<'a>,
    initiator: End,
    target: End,
    tickets: u32,
}

impl<'a> Scene<'a> {
    fn new(bench: &'a Bench<'a>) -> Self {
        let (mut initiator, mut target) = bench.pair();
        bench.exchange(&mut initiator, &mut target, 100);
        Self { bench, initiator, target, tickets: 0 }
    }

    /// How a long read of that region would go, once it goes directly.
    fn path(&mut self, region: &Region) -> Path {
        let intent = Intent { writes: false, len: LEN, key: Some(region.key), is_quiet: true };
        let mut path = Path::Stream;
        self.bench.until("a long access is to go directly", || {
            self.bench.poll(&mut self.initiator.node);
            let plane = self.initiator.node.transport.remote_memory().expect("it has a plane");
            path = plane.path(self.initiator.link, intent);
            path != Path::Stream
        });
        path
    }

    fn start(&mut self, transfer: Transfer<'_>) -> (Ticket, Start) {
        let End { node, link } = &mut self.initiator;
        let (plane, ticket) = (node.transport.remote_memory(), Ticket(self.tickets));
        self.tickets += 1;
        // SAFETY: each clause declares its regions before its scene.
        let start = unsafe { plane.expect("it has a plane").start(*link, ticket, transfer) };
        if start == Start::UnderWay {
            node.record.note_access(*link, ticket);
        }
        (ticket, start)
    }

    /// Whether a transfer succeeds. Neither side is polled, but both have their upkeep.
    fn succeeds(&mut self, (ticket, start): (Ticket, Start)) -> bool {
        let mut outcome = (start != Start::UnderWay).then_some(start == Start::Done);
        self.initiator.node.transport.flush();
        self.bench.until("the access ends", || {
            for End { node, .. } in [&mut self.initiator, &mut self.target] {
                node.upkeep(self.bench.now());
            }
            let ended = &self.initiator.node.record.link(self.initiator.link).accessed;
            let ended = ended.iter().find(|(other, _)| *other == ticket);
            outcome = outcome.or(ended.map(|(_, outcome)| outcome.is_ok()));
            outcome.is_some()
        });
        outcome == Some(true)
    }

    fn access(&mut self, writes: bool, local: Local<'_>, remote: Remote<'_>) -> bool {
        let started = self.start(Transfer { writes, local, remote, more: false });
        self.succeeds(started)
    }

    fn check_stream(&mut self) {
        self.bench.exchange(&mut self.initiator, &mut self.target, 100);
    }
}

/// Memory for the initiator, full of the pattern, and for the target.
fn regions(bench: &Bench<'_>, rights: Access) -> Option<(Region, Region)> {
    let network = bench.network()?;
    let mut ours = Region::new(network, Access::READ | Access::WRITE);
    ours.bytes.copy_from_slice(pattern(0, LEN));
    Some((ours, Region::new(network, rights)))
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

pub fn reads_and_writes_move_just_their_bytes(bench: &Bench<'_>) {
    let Some((mut ours, mut theirs)) = regions(bench, REMOTE) else { return };
    let mut scene = Scene::new(bench);
    let path = scene.path(&theirs);
    for (offset, len) in [(0, LEN), (LEN - 300_001, 300_001), (77, 5000), (8, 8), (LEN - 1, 1)] {
        for (writes, is_described) in [(true, true), (false, true), (true, false), (false, false)] {
            let (from, to) =
                if writes { (&mut ours, &mut theirs) } else { (&mut theirs, &mut ours) };
            from.bytes.copy_from_slice(pattern(len, LEN));
            to.bytes.fill(0);
            let local = ours.local(offset, len, is_described);
            if !scene.access(writes, local, theirs.at(path, offset)) {
                assert!(len < 300_000, "a sound access of {len} bytes did not succeed");
                continue;
            }
            let to = if writes { &theirs.bytes } else { &ours.bytes };
            assert!(to[offset..][..len] == pattern(len, LEN)[offset..][..len], "wrong bytes");
            assert!(is_zero(&to[..offset]) && is_zero(&to[offset + len..]), "stray bytes");
        }
    }
    scene.check_stream();
}

pub fn a_refused_access_changes_nothing_and_spares_the_link(bench: &Bench<'_>) {
    let Some((mut ours, theirs)) = regions(bench, REMOTE) else { return };
    let Some((_, read_only)) = regions(bench, Access::REMOTE_READ) else { return };
    let mut scene = Scene::new(bench);
    let path = scene.path(&theirs);
    let cut = &theirs.grant[..theirs.grant.len() / 2];
    let mut wrong = vec![Remote::Region { grant: cut, offset: 0 }];
    if path == Path::ByKey {
        let address = theirs.bytes.as_ptr().addr() as u64;
        wrong.extend([1, 1 << 63].map(|bit| Remote::Key { key: theirs.key ^ bit, address }));
        wrong.extend([theirs.at(path, 1), read_only.at(path, 0)]);
    }
    for remote in wrong {
        assert!(!scene.access(true, ours.local(0, LEN, true), remote), "{remote:?} was written");
        assert!(is_zero(&theirs.bytes) && is_zero(&read_only.bytes), "{remote:?} left a trace");
        scene.check_stream();
    }
    bench.until("a sound access succeeds again", || {
        scene.access(true, ours.local(0, LEN, true), theirs.at(path, 0))
    });
    assert!(theirs.bytes == ours.bytes);
}

pub fn a_dropped_region_is_out_of_reach(bench: &Bench<'_>) {
    let Some((mut ours, mut theirs)) = regions(bench, REMOTE) else { return };
    let mut scene = Scene::new(bench);
    let path = scene.path(&theirs);
    assert!(scene.access(true, ours.local(0, LEN, true), theirs.at(path, 0)));
    let (local, remote) = (ours.local(0, LEN, true), theirs.at(path, 0));
    let under_way = scene.start(Transfer { writes: true, local, remote, more: false });
    theirs.registered = None;
    theirs.bytes.fill(0);
    scene.succeeds(under_way);
    for writes in [true, false] {
        assert!(!scene.access(writes, ours.local(0, LEN, true), theirs.at(path, 0)));
    }
    assert!(is_zero(&theirs.bytes), "a write landed after its region was dropped");
    scene.check_stream();
}

pub fn a_batch_of_writes_keeps_the_order_that_is_promised(bench: &Bench<'_>) {
    const COUNT: usize = 300;
    let Some((mut ours, theirs)) = regions(bench, REMOTE) else { return };
    let mut scene = Scene::new(bench);
    let path = scene.path(&theirs);
    let plane = scene.initiator.node.transport.remote_memory().expect("it has a plane");
    // Where order is kept, each write covers the end of the one before it.
    let (step, overlap) =
        (LEN / COUNT - 8, if plane.keeps_order(scene.initiator.link) { 8 } else { 0 });
    let mut expected = vec![0; LEN];
    let mut start = |index: usize| {
        let (from, to, len) = (index * 7, index * step, step + overlap);
        let (local, remote) =
            (ours.local(from, len, !index.is_multiple_of(3)), theirs.at(path, to));
        let started = scene.start(Transfer { writes: true, local, remote, more: true });
        if started.1 != Start::Declined {
            expected[to..][..len].copy_from_slice(pattern(from, len));
        }
        started
    };
    let mut started: Vec<_> = (0..COUNT).map(&mut start).collect();
    started.retain(|&(_, start)| start != Start::Declined);
    assert!(started.into_iter().all(|started| scene.succeeds(started)), "a sound write failed");
    assert!(theirs.bytes == expected, "writes were lost or reordered");
}

//! The memory plane, by what the device below counts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use weft_api::*;
use weft_transport::{
    GRANT_LIMIT, Intent, Lease, LinkId, Local, Network, Path, RegionSegment, Registered, Remote,
    Start, Ticket, Transfer,
};
use weft_transport_kit::{Node, pattern};

use super::device::{RECYCLED_KEY, count};
use super::node::{connect, network, until};
use super::pair::{ANSWERS_ARE_LOST, ROOM};
use super::strict::CALLS_FAIL;

const LEN: usize = 1 << 20;
const LOCAL: Access = Access::READ.union(Access::WRITE).union(Access::SEND).union(Access::RECV);
const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
const PINNED: MrMode = MrMode::ALLOCATED.union(MrMode::VIRT_ADDR).union(MrMode::PROV_KEY);

/// Memory that is never freed, and its registration.
struct Pool {
    bytes: &'static mut [u8],
    region: Box<dyn Registered>,
}

impl Pool {
    fn new(network: &dyn Network, access: Access, is_filled: bool) -> Self {
        let bytes = if is_filled { pattern(0, LEN).to_vec() } else { vec![0; LEN] }.leak();
        Self::of(bytes, network, access)
    }

    fn of(bytes: &'static mut [u8], network: &dyn Network, access: Access) -> Self {
        let memory = RegionSegment {
            segment: bytes.into(),
            placement: Placement::HOST,
            dmabuf: None,
            is_part: false,
        };
        // SAFETY: the memory is never freed.
        Self { region: unsafe { network.register(memory, access) }.unwrap(), bytes }
    }

    fn local(&self, range: Range<usize>) -> Local<'_> {
        let (segment, region) = (self.bytes[range].as_ref().into(), Some(&*self.region));
        Local { segment, placement: Placement::HOST, region }
    }

    fn at(&self, offset: usize) -> Remote<'static> {
        let address = (self.bytes.as_ptr().addr() + offset) as u64;
        Remote::Key { key: self.region.key().unwrap(), address }
    }

    /// The device's key.
    fn granted_key(&self, lease: &Lease) -> u64 {
        let mut grant = [0; GRANT_LIMIT];
        self.region.grant(&mut grant, lease).unwrap();
        u64::from_le_bytes(*grant.first_chunk().unwrap())
    }
}

struct Scene {
    initiator: Node,
    target: Node,
    link: LinkId,
    network: Arc<dyn Network>,
    tickets: u32,
}

impl Scene {
    fn new(lower: &str, mode: MrMode) -> Self {
        let (network, info) = network(lower, mode);
        let [mut initiator, mut target] = [(); 2].map(|()| Node::new(network.open(&info).unwrap()));
        let link = connect(&mut initiator, &mut target);
        Self { initiator, target, link, network, tickets: 0 }
    }

    fn pool(&self, access: Access, is_filled: bool) -> Pool {
        Pool::new(&*self.network, access, is_filled)
    }

    fn path(&mut self, writes: bool, key: u64) -> Path {
        let intent = Intent { writes, len: 8, key: Some(key), is_quiet: true };
        self.initiator.transport.remote_memory().unwrap().path(self.link, intent)
    }

    fn start(&mut self, writes: bool, local: Local<'_>, remote: Remote<'_>, more: bool) {
        self.tickets += 1;
        let (ticket, transfer) = (Ticket(self.tickets), Transfer { writes, local, remote, more });
        let plane = self.initiator.transport.remote_memory().unwrap();
        // SAFETY: pools are never freed.
        assert_eq!(unsafe { plane.start(self.link, ticket, transfer) }, Start::UnderWay);
        match remote {
            Remote::Payload(_) => self.initiator.record.note_fetch(self.link, ticket),
            _ => self.initiator.record.note_access(self.link, ticket),
        }
    }

    /// Waits for all transfers, and gives the outcomes of the last few in the order of their start.
    fn finish(&mut self, last: usize) -> Vec<Result<(), Errno>> {
        let mut ended = Vec::new();
        until(|| {
            self.target.upkeep(Instant::now());
            self.initiator.upkeep(Instant::now());
            self.initiator.progress();
            let record = self.initiator.record.link(self.link);
            ended = [&record.accessed[..], &record.fetched].concat();
            ended.len() == self.tickets as usize
        });
        ended.sort_by_key(|(ticket, _)| ticket.0);
        let outcomes = ended.drain(ended.len() - last..);
        outcomes.map(|(_, outcome)| outcome.map_err(|error| error.errno())).collect()
    }

    fn offer(&mut self, ticket: u32, payload: Local<'_>) -> Vec<u8> {
        let (link, mut grant) = (self.target.record.links()[0].id, [0; GRANT_LIMIT]);
        let plane = self.target.transport.remote_memory().unwrap();
        // SAFETY: pools are never freed.
        let len = unsafe { plane.offer(link, Ticket(ticket), payload, &mut grant) }.unwrap();
        grant[..len].to_vec()
    }

    fn fetch(&mut self, into: Local<'_>, grant: &[u8]) -> bool {
        self.start(false, into, Remote::Payload(grant), false);
        self.finish(1) == [Ok(())]
    }
}

#[test]
fn a_garbled_key_or_a_missing_right_takes_the_stream() {
    let mut scene = Scene::new("ib", PINNED);
    let key = scene.pool(Access::REMOTE_READ, false).region.key().unwrap();
    let paths =
        [(false, key), (true, key), (false, key + 1)].map(|(writes, key)| scene.path(writes, key));
    assert_eq!(paths, [Path::ByKey, Path::Stream, Path::Stream]);

    let mut scene = Scene::new("ib", MrMode::ALLOCATED);
    assert_eq!(
        (scene.pool(REMOTE, false).region.key(), scene.path(false, key)),
        (None, Path::ByGrant)
    );
}

#[test]
fn a_region_is_pinned_only_if_it_is_allocated() {
    let scene = Scene::new("ib", MrMode::VIRT_ADDR | MrMode::PROV_KEY);
    let before = count(|it| &it.pinned);
    let pool = scene.pool(LOCAL | REMOTE, false);
    assert_eq!(
        (pool.region.key(), pool.region.grant(&mut [0; GRANT_LIMIT], &Default::default())),
        (None, None)
    );
    assert_eq!(count(|it| &it.pinned), before);
}

#[test]
fn a_pool_is_registered_once_however_it_is_sliced() {
    // Without `FI_MR_ALLOCATED` the cache registers each pool at its first use.
    for (lower, mode, later) in
        [("ib", PINNED, 0), ("iwarp", PINNED, 0), ("ib", MrMode::empty(), 2)]
    {
        let mut scene = Scene::new(lower, mode);
        let (from, to) = (scene.pool(Access::SEND, true), scene.pool(Access::RECV, false));
        let before = count(|it| &it.registrations);
        for (ticket, start) in (0..).zip((0..LEN).step_by(LEN / 16)) {
            let slice = start..start + LEN / 16;
            let grant = scene.offer(ticket, from.local(slice.clone()));
            assert!(scene.fetch(to.local(slice), &grant));
            scene.target.transport.revoke(Ticket(ticket));
        }
        assert!(to.bytes == from.bytes);
        assert_eq!(count(|it| &it.registrations) - before, later, "{lower}");
    }
}

#[test]
fn a_window_opens_one_message_until_it_is_revoked() {
    for has_descriptor in [true, false] {
        let mut scene = Scene::new("ib", PINNED);
        let (from, to) = (scene.pool(Access::SEND, true), scene.pool(LOCAL, false));
        let mut payload = from.local(0..LEN / 2);
        payload.region.take_if(|_| !has_descriptor);
        let grant = scene.offer(0, payload);
        let mut widened = grant.clone();
        widened[16..24].copy_from_slice(&(LEN as u64).to_le_bytes());
        assert!(!scene.fetch(to.local(0..LEN), &widened));
        assert!(scene.fetch(to.local(0..LEN / 2), &grant));
        scene.target.transport.revoke(Ticket(0));
        assert!(!scene.fetch(to.local(0..LEN / 2), &grant));
        assert!(scene.initiator.record.link(scene.link).is_open());
    }
}

#[test]
fn a_part_of_a_region_is_opened_to_peers_without_a_registration() {
    let mut scene = Scene::new("ib", PINNED);
    let (ours, pool) = (scene.pool(LOCAL, true), scene.pool(LOCAL, false));
    let before = count(|it| &it.registrations);
    let segment = pool.local(1000..2000).segment;
    let memory = RegionSegment { segment, placement: Placement::HOST, dmabuf: None, is_part: true };
    // SAFETY: pools are never freed.
    let part = unsafe { scene.network.register(memory, Access::REMOTE_WRITE) }.unwrap();
    assert_eq!(count(|it| &it.registrations), before);

    let remote = Remote::Key { key: part.key().unwrap(), address: segment.base.addr() as u64 };
    let mut write = |range| {
        scene.start(true, ours.local(range), remote, false);
        scene.finish(1)
    };
    assert_eq!([write(0..1000), write(1..1002)], [[Ok(())], [Err(Errno::EACCES)]]);
    drop(part);
    assert_eq!(write(1..1001), [Err(Errno::EACCES)]);
    assert_eq!(pool.bytes[1000..2001], [&ours.bytes[..1000], &[0]].concat());
}

#[test]
fn a_window_does_not_keep_its_region_open() {
    let mut scene = Scene::new("ib", PINNED);
    let (both, ours) = (scene.pool(Access::SEND | REMOTE, true), scene.pool(LOCAL, false));
    let (grant, remote) = (scene.offer(0, both.local(0..LEN)), both.at(0));
    drop(both);
    scene.start(false, ours.local(0..8), remote, false);
    assert_eq!(scene.finish(1), [Err(Errno::EACCES)]);
    assert!(!scene.fetch(ours.local(0..LEN), &grant));
}

#[test]
fn scattered_writes_leave_as_one_batch_and_short_ones_are_not_registered() {
    for (lower, greeting) in [("ib", 0), ("iwarp", 1)] {
        let mut scene = Scene::new(lower, PINNED);
        let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(REMOTE, false));
        let bare = |range| Local { region: None, ..ours.local(range) };
        let before = count(|it| &it.transfers);
        scene.start(true, bare(0..1000), theirs.at(0), false);
        scene.finish(1);
        assert_eq!(count(|it| &it.transfers), before + 1 + greeting, "a read goes first");
        let counts = || {
            [count(|it| &it.registrations), count(|it| &it.transfers), count(|it| &it.doorbells)]
        };
        let [registrations, transfers, doorbells] = counts();
        let slices = (0..40).map(|index| index * 5000..index * 5000 + 1 + index * 100);
        for (index, slice) in slices.clone().enumerate() {
            let local =
                if index % 2 == 0 { bare(slice.clone()) } else { ours.local(slice.clone()) };
            scene.start(true, local, theirs.at(slice.start), true);
        }
        scene.initiator.transport.flush();
        assert_eq!(scene.finish(40), [Ok(()); 40]);
        assert_eq!(counts(), [registrations, transfers + 40, doorbells + 1], "{lower}");
        slices.for_each(|slice| assert!(theirs.bytes[slice.clone()] == ours.bytes[slice]));
    }
}

#[test]
fn a_bad_access_stops_those_behind_it_and_the_next_gets_a_new_connection() {
    let mut scene = Scene::new("ib", PINNED);
    let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(REMOTE, false));
    // Most wait their turn in the queue when the second fails.
    for offset in [0, LEN].into_iter().chain([8; 200]) {
        scene.start(true, ours.local(0..8), theirs.at(offset), true);
    }
    let outcomes = scene.finish(202);
    assert_eq!(outcomes[..2], [Ok(()), Err(Errno::EACCES)]);
    assert_eq!(
        (&outcomes[2..], &theirs.bytes[8..16]),
        (&[Err(Errno::ECANCELED); 200][..], &[0; 8][..])
    );
    scene.start(true, ours.local(0..LEN), theirs.at(0), false);
    assert!(scene.finish(1) == [Ok(())] && ours.bytes == theirs.bytes);
    assert_eq!(count(|it| &it.connections), 3);
}

#[test]
fn no_write_that_has_landed_fails_with_a_refusal_of_another() {
    for (lower, writes) in [("ib", true), ("ib", false), ("iwarp", true), ("iwarp", false)] {
        let mut scene = Scene::new(lower, PINNED);
        let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(REMOTE, false));
        let closed = scene.pool(REMOTE, false).at(0);
        scene.start(true, ours.local(0..8), theirs.at(0), true);
        scene.start(writes, ours.local(8..16), closed, true);
        scene.start(true, ours.local(16..24), theirs.at(16), false);
        let outcomes = scene.finish(3);
        assert!(matches!(outcomes[..], [Ok(()), Err(_), Err(_)]), "{lower}: {outcomes:?}");
        assert!(theirs.bytes[..8] == ours.bytes[..8] && theirs.bytes[16..24] == [0; 8]);
        scene.start(true, ours.local(16..24), theirs.at(16), false);
        assert_eq!(scene.finish(1), [Ok(())]);
    }
}

#[test]
fn a_write_does_not_join_a_read_that_could_fail_behind_its_back() {
    let mut scene = Scene::new("ib", PINNED);
    let [ours, first, second] = [LOCAL, REMOTE, REMOTE].map(|access| scene.pool(access, true));
    for (to, batches) in [(&first, 1), (&second, 2)] {
        let before = count(|it| &it.doorbells);
        scene.start(false, ours.local(0..8), first.at(0), true);
        scene.start(true, ours.local(8..16), to.at(8), false);
        assert_eq!(scene.finish(2), [Ok(()); 2]);
        assert_eq!(count(|it| &it.doorbells) - before, batches);
    }
}

#[test]
fn a_write_that_may_have_landed_ends_its_link_and_a_read_does_not() {
    for lower in ["ib", "iwarp", "strict"] {
        let mut scene = Scene::new(lower, PINNED);
        let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(REMOTE, false));
        for (is_lost, outcome) in [(false, Ok(())), (true, Err(Errno::ECANCELED)), (false, Ok(()))]
        {
            ANSWERS_ARE_LOST.set(is_lost);
            scene.start(false, ours.local(8..16), theirs.at(8), false);
            assert_eq!(scene.finish(1), [outcome], "{lower}");
        }
        ANSWERS_ARE_LOST.set(true);
        scene.start(true, ours.local(0..8), theirs.at(0), false);
        until(|| {
            scene.target.upkeep(Instant::now());
            scene.initiator.upkeep(Instant::now());
            scene.initiator.progress();
            scene.initiator.cause(scene.link).is_some()
        });
        let cause = scene.initiator.cause(scene.link).unwrap().to_string();
        assert!(cause.contains("may have landed"), "{lower}: {cause}");
        assert_eq!(scene.initiator.record.link(scene.link).accessed.len(), 3, "it was reported");
        assert!(theirs.bytes[..8] == ours.bytes[..8]);
    }
}

#[test]
fn transfers_take_the_stream_while_no_connection_can_be_made() {
    let mut scene = Scene::new("ib", PINNED);
    let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(REMOTE, false));
    CALLS_FAIL.set(true);
    let before = Instant::now();
    scene.start(true, ours.local(0..8), theirs.at(0), false);
    assert_eq!(scene.finish(1), [Err(Errno::ECANCELED)]);
    let key = theirs.region.key().unwrap();
    until(|| scene.path(true, key) == Path::ByKey);
    assert!(before.elapsed().as_secs() >= 1);
    CALLS_FAIL.set(false);
    scene.start(true, ours.local(0..8), theirs.at(0), false);
    assert_eq!(scene.finish(1), [Ok(())]);
}

#[test]
fn a_key_that_a_peer_may_hold_is_not_given_to_a_new_region_at_its_addresses() {
    let scene = Scene::new("ib", PINNED);
    let (old, lease) = (scene.pool(REMOTE, false), Lease::default());
    let (key, Pool { bytes, region }) = (old.granted_key(&lease), old);
    drop(region);
    RECYCLED_KEY.set(Some(key));
    let pinned = count(|it| &it.pinned);
    let new = Pool::of(bytes, &*scene.network, REMOTE);
    assert!(new.granted_key(&lease) != key && count(|it| &it.pinned) == pinned + LEN);
    assert_eq!(scene.pool(REMOTE, false).granted_key(&lease), key);
}

#[test]
fn a_new_region_has_a_new_key_even_if_the_device_gives_it_the_old_one() {
    let scene = Scene::new("ib", PINNED);
    RECYCLED_KEY.set(Some(u32::MAX.into()));
    let [old, new] = [(); 2].map(|()| scene.pool(REMOTE, false).region.key().unwrap());
    assert_ne!(old, new);
}

/// The application may have given the key to a new region by the time that the stream has the write.
#[test]
fn with_the_callers_keys_a_refused_write_is_left_to_the_stream_only_if_none_of_it_has_landed() {
    const PART: usize = 4096;
    for (lower, room) in ["ib", "iwarp", "strict"]
        .into_iter()
        .flat_map(|lower| [0, 256, 1024, PART, PART + 256, PART + 1024].map(|room| (lower, room)))
    {
        let mut scene = Scene::new(lower, MrMode::ALLOCATED);
        let (ours, theirs) = (scene.pool(LOCAL, false), scene.pool(REMOTE, false));
        ours.bytes.fill(1);
        let mut grant = [0; GRANT_LIMIT];
        let len = theirs.region.grant(&mut grant, &Lease::default()).unwrap();
        let at =
            |part: usize| Remote::Region { grant: &grant[..len], offset: (part * PART) as u64 };
        ROOM.set(room);
        (0..3).for_each(|part| scene.start(true, ours.local(0..PART), at(part), true));
        scene.initiator.transport.flush();
        until(|| {
            scene.target.upkeep(Instant::now());
            scene.initiator.upkeep(Instant::now());
            ROOM.get() == 0
        });
        let Pool { bytes, region } = theirs;
        drop(region);
        let outcomes = scene.finish(3);
        let interrupted = &scene.initiator.record.link(scene.link).interrupted;
        for (part, outcome) in outcomes.iter().enumerate() {
            let is_streamed = outcome.is_err() && !interrupted.contains(&Ticket(part as u32 + 1));
            let has_landed = bytes[part * PART] == 1;
            assert!(!(is_streamed && has_landed), "{lower}, {room}: {outcomes:?}");
            assert!(is_streamed || room > 0, "{lower}: a stale grant has failed a write");
        }
    }
}

#[test]
fn on_iwarp_no_access_is_left_to_the_device_to_check() {
    for (lower, path) in [("ib", Path::ByKey), ("iwarp", Path::ByGrant)] {
        let mut scene = Scene::new(lower, PINNED);
        let pool = scene.pool(REMOTE, false);
        assert_eq!(scene.path(true, pool.region.key().unwrap()), path);
    }
}

#[test]
fn a_dropped_endpoint_reads_nothing_more() {
    let mut scene = Scene::new("ib", PINNED);
    let (ours, theirs) = (scene.pool(LOCAL, false), scene.pool(REMOTE, true));
    scene.start(false, ours.local(0..8), theirs.at(0), false);
    scene.finish(1);
    scene.start(false, ours.local(8..LEN), theirs.at(8), false);
    drop(scene.initiator);
    until(|| {
        scene.target.progress();
        scene.target.upkeep(Instant::now());
        scene.target.record.links()[0].closed.is_some()
    });
    assert!(ours.bytes[..8] == theirs.bytes[..8] && ours.bytes[8..].iter().all(|&byte| byte == 0));
}

#[test]
fn closing_a_link_ends_the_peers_reads_of_a_payload_that_has_no_window() {
    let mut scene = Scene::new("iwarp", PINNED);
    let (from, to) = (scene.pool(Access::SEND, true), scene.pool(LOCAL, false));
    let grant = scene.offer(0, from.local(0..LEN));
    scene.start(false, to.local(0..LEN), Remote::Payload(&grant), false);
    scene.target.close(scene.target.record.links()[0].id);
    assert_eq!(scene.finish(1), [Err(Errno::ECANCELED)]);
}

#[test]
fn only_a_window_or_software_can_revoke() {
    for (lower, can_revoke) in [("iwarp", false), ("ib", true), ("tcp", true)] {
        let scene = Scene::new(lower, PINNED);
        assert_eq!(scene.initiator.transport.can_revoke(scene.link), can_revoke, "{lower}");
    }
}

#[test]
fn siw_is_given_no_right_to_answer_reads() {
    let mut scene = Scene::new("siw", PINNED);
    let (ours, theirs) = (scene.pool(LOCAL, true), scene.pool(LOCAL | REMOTE, false));
    let key = theirs.region.key().unwrap();
    assert_eq!([false, true].map(|writes| scene.path(writes, key)), [Path::Stream, Path::ByGrant]);
    let key = theirs.granted_key(&Lease::default());
    let start = RemoteSegment { address: theirs.bytes.as_ptr().addr() as u64, len: 8, key };
    let allows = |right| super::device::reach(start, right, drop).is_ok();
    assert_eq!([Access::REMOTE_READ, Access::REMOTE_WRITE].map(allows), [false, true]);
    let (link, payload) = (scene.link, ours.local(0..LEN));
    let plane = scene.initiator.transport.remote_memory().unwrap();
    // SAFETY: pools are never freed.
    assert_eq!(unsafe { plane.offer(link, Ticket(0), payload, &mut [0; GRANT_LIMIT]) }, None);
}

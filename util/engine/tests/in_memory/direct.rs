//! Reads and writes over a memory plane.

use std::sync::Arc;

use weft_api::*;
use weft_transport_kit::sim::{Conditions, Direct, Plane, World};

use crate::pair::{
    OTHER, Pair, access, access_at, expose_whole, message, pattern, plain_access, plain_message,
};
use crate::peer::{KEY, Peer};

const LEN: usize = 20_000;
const PLANES: [Plane; 3] = [Plane::Immediate, Plane::Ordered, Plane::Unordered];
const NONE: Descriptor = Descriptor(0);

fn conditions(plane: Plane) -> Conditions {
    Conditions { plane, direct: Direct::Late, eager_limit: 8192, ..Conditions::default() }
}

/// A linked pair with the provider's keys and virtual addresses, which keeps only these orders.
fn rdma_pair(plane: Plane, order: Order) -> Pair {
    let mut pair = Pair::described(1, conditions(plane), |info| {
        info.domain.mr_mode = MrMode::PROV_KEY | MrMode::VIRT_ADDR | MrMode::ALLOCATED;
        info.tx.msg_order = order;
    });
    pair.connect();
    pair
}

/// A linked pair with the caller's keys, whose side 0 has a grant for the region.
fn granted_pair(plane: Plane, target: &mut [u8]) -> (Pair, Arc<dyn MemoryRegion>) {
    let mut pair = Pair::under(1, conditions(plane));
    let region = expose_whole(&pair.peers[1], target);
    let mut room = vec![0; 5000];
    plain_access(&pair.peers[0], false, &mut room, 0, 800);
    pair.outcome(0, 800).unwrap();
    (pair, region)
}

#[test]
fn a_receive_that_fetches_at_once_frees_the_sender_without_a_poll() {
    let (mut out, mut got) = (pattern(1, LEN), vec![0; LEN]);
    let mut pair =
        Pair::under(1, Conditions { direct: Direct::Early, ..conditions(Plane::Absent) });
    pair.connect();
    plain_message(&pair.peers[0], true, &mut out, 1).unwrap();
    (0..100).for_each(|_| pair.poll());
    plain_message(&pair.peers[1], false, &mut got, 1).unwrap();
    assert!(pair.outcome_alone(1).is_some_and(|outcome| outcome.is_ok()) && got == out);
}

fn place(region: &Arc<dyn MemoryRegion>, memory: &[u8]) -> (u64, u64) {
    (region.key(), memory.as_ptr().addr() as u64)
}

fn write(pair: &Pair, context: usize, flags: Flags, memory: &mut [u8], place: (u64, u64)) {
    access_at(&pair.peers[0], (true, context, flags), (memory, NONE), place);
}

#[test]
fn with_the_providers_keys_even_the_first_access_leaves_the_target_alone() {
    for (plane, len) in PLANES.into_iter().flat_map(|plane| [(plane, 8), (plane, LEN)]) {
        let (mut target, mut out, mut back) = (vec![0; len], pattern(1, len), vec![0; len]);
        let mut pair = rdma_pair(plane, Order::RAW);
        let region = expose_whole(&pair.peers[1], &mut target);
        let (place, written) = (place(&region, &target), pair.world.counts().written);
        write(&pair, 1, Flags::empty(), &mut out, place);
        access_at(&pair.peers[0], (false, 2, Flags::empty()), (&mut back, NONE), place);
        assert_eq!(pair.outcome_alone(2).unwrap().unwrap().flags, Flags::RMA | Flags::READ);
        assert!(pair.outcome_alone(1).unwrap().is_ok() && back == out && target == out);
        assert_eq!(pair.world.counts().written, written);
    }
}

#[test]
fn with_the_callers_keys_a_grant_serves_until_the_region_closes() {
    for plane in PLANES {
        let (mut first, mut second, mut out) = (vec![0; LEN], vec![0; LEN], pattern(1, LEN));
        let (mut pair, region) = granted_pair(plane, &mut first);
        access(&pair.peers[0], true, &mut out, 1, Flags::empty());
        assert!(pair.outcome_alone(1).unwrap().is_ok() && first == out);
        drop(region);
        first.fill(0);
        // Side 0 has yet to hear of the revocation.
        let _region = expose_whole(&pair.peers[1], &mut second);
        plain_access(&pair.peers[0], true, &mut out, 0, 2);
        assert!(pair.outcome(0, 2).is_ok() && second == out && first == [0; LEN]);
        plain_access(&pair.peers[0], true, &mut out, 0, 3);
        pair.outcome(0, 3).unwrap();
        plain_access(&pair.peers[0], true, &mut out, 0, 4);
        assert!(pair.outcome_alone(4).is_some(), "the new region has no grant");
    }
}

#[test]
fn a_write_that_has_begun_in_a_region_does_not_reach_the_next_with_its_key() {
    let mut cut_off = 0;
    for plane in [Plane::Ordered, Plane::Unordered] {
        let (mut memory, mut out) = ([vec![0; LEN], vec![0; LEN]], vec![1; LEN]);
        let (mut pair, mut region) = granted_pair(plane, &mut memory[0]);
        for context in 1..20 {
            let (old, new) = ((context + 1) % 2, context % 2);
            plain_access(&pair.peers[0], true, &mut out, 0, context);
            while std::hint::black_box(&memory[old])[0] == 0 {
                pair.poll();
            }
            drop(region);
            region = expose_whole(&pair.peers[1], &mut memory[new]);
            let is_whole = memory[old] == out;
            let expected = (!is_whole).then_some(Errno::EKEYREJECTED);
            assert_eq!(pair.outcome(0, context).err(), expected);
            assert!(memory[new] == [0; LEN]);
            memory[old].fill(0);
            cut_off += usize::from(!is_whole);
            (0..100).for_each(|_| pair.poll());
        }
    }
    assert!(cut_off > 5);
}

#[test]
fn a_lease_outlasts_its_region_until_the_peer_has_heard_or_is_gone() {
    for (plane, is_gone) in PLANES.into_iter().flat_map(|plane| [(plane, false), (plane, true)]) {
        let mut target = vec![0; LEN];
        let (mut pair, region) = granted_pair(plane, &mut target);
        drop(region);
        (0..1000).for_each(|_| pair.peers[1].poll());
        assert_eq!(pair.world.leases(), 1);
        if is_gone {
            pair.peers[0] = Pair::new(2, 4096).peers.into_iter().next().unwrap();
        }
        (0..1000).for_each(|_| pair.poll());
        assert_eq!(pair.world.leases(), 0);
    }
}

#[test]
fn the_parts_of_a_write_that_have_landed_are_not_streamed_again() {
    let (mut target, mut out) = (vec![0; LEN], vec![1; LEN]);
    let (mut pair, _region) = granted_pair(Plane::Immediate, &mut target);
    pair.world.set(|conditions| conditions.mishaps = 0.2);
    let mut cut_short = 0;
    for context in 1..40 {
        access(&pair.peers[0], true, &mut out, context, Flags::empty());
        let at_once = target.iter().filter(|&&byte| byte == 1).count();
        cut_short += usize::from((1..LEN).contains(&at_once));
        target.fill(0);
        assert_eq!(pair.outcome(0, context).unwrap().len, LEN);
        assert!(
            target[..at_once].iter().all(|&byte| byte == 0) && target[at_once..] == out[at_once..]
        );
        target.fill(0);
    }
    assert!(cut_short > 5);
}

#[test]
fn a_bad_access_among_good_ones_fails_alone_and_reaches_the_device_once() {
    for plane in PLANES {
        let (mut target, mut first, mut last) = (vec![0; LEN], pattern(1, LEN), pattern(2, LEN));
        let mut pair = rdma_pair(plane, Order::WAW);
        let region = expose_whole(&pair.peers[1], &mut target);
        let (key, address) = place(&region, &target);
        let (beyond, unknown) = ((key, address + 1), (key + 1, address));
        for (round, bad, errno) in [
            (10, beyond, Errno::EACCES),
            (20, beyond, Errno::EACCES),
            (30, unknown, Errno::EKEYREJECTED),
        ] {
            write(&pair, round, Flags::empty(), &mut first, (key, address));
            write(&pair, round + 1, Flags::empty(), &mut first, bad);
            write(&pair, round + 2, Flags::empty(), &mut last, (key, address));
            let outcomes = [0, 1, 2].map(|index| pair.outcome(0, round + index).err());
            assert_eq!(outcomes, [None, Some(errno), None]);
            assert!(target == last);
        }
        assert!(plane == Plane::Immediate || pair.world.counts().failed_accesses == 2);
    }
}

#[test]
fn immediate_data_follows_its_payload_and_the_write_needs_no_answer() {
    for (plane, flags) in PLANES.into_iter().zip([Flags::empty(), Flags::INJECT, Flags::empty()]) {
        let (mut target, mut out) = (vec![0; 4096], pattern(1, 4096));
        let mut pair = rdma_pair(plane, Order::empty());
        let region = expose_whole(&pair.peers[1], &mut target);
        let (place, flags) = (place(&region, &target), flags | Flags::REMOTE_CQ_DATA);
        write(&pair, 1, flags, &mut out, place);
        write(&pair, 2, flags | Flags::DELIVERY_COMPLETE, &mut out, place);
        assert!(pair.outcome_alone(1).unwrap().is_ok() && target == out);
        assert!(pair.outcome_alone(2).is_none());
        let entries: Vec<_> = pair.peers[1].read().iter().map(|it| it.completion).collect();
        let kind = Flags::RMA | Flags::REMOTE_WRITE | Flags::REMOTE_CQ_DATA;
        let seen: Vec<_> = entries.iter().map(|it| (it.flags, it.len, it.data)).collect();
        assert_eq!(seen, [(kind, 4096, 1), (kind, 4096, 2)]);
        assert!(pair.outcome_alone(2).unwrap().is_ok());
        assert_eq!(pair.world.counts().accessed, 2);
    }
}

#[test]
fn a_message_stays_behind_a_direct_write_only_if_that_order_is_reported() {
    for (order, is_kept) in [(Order::SAW, true), (Order::empty(), false)] {
        let (mut target, mut out, mut notes) = (vec![0; LEN], pattern(1, LEN), [[0; 8]; 2]);
        let mut pair = rdma_pair(Plane::Ordered, order);
        let region = expose_whole(&pair.peers[1], &mut target);
        plain_message(&pair.peers[1], false, &mut notes[1], 1).unwrap();
        write(&pair, 2, Flags::empty(), &mut out, place(&region, &target));
        plain_message(&pair.peers[0], true, &mut notes[0], 3).unwrap();
        pair.peers[1].poll();
        assert_eq!(pair.peers[1].outcomes.contains_key(&1), !is_kept);
        pair.outcome(1, 1).unwrap();
        assert_eq!(target == out, is_kept);
    }
}

#[test]
fn a_direct_access_stays_behind_a_message_if_that_order_is_reported() {
    for (plane, len) in PLANES.into_iter().flat_map(|plane| [8, 5000, LEN].map(|len| (plane, len)))
    {
        let (mut target, mut out, mut back) = (vec![0; len], pattern(1, len), vec![0; len]);
        let mut pair = rdma_pair(plane, Order::RAS);
        let region = expose_whole(&pair.peers[1], &mut target);
        let place = place(&region, &target);
        plain_message(&pair.peers[1], false, &mut target, 1).unwrap();
        plain_message(&pair.peers[0], true, &mut out, 2).unwrap();
        access_at(&pair.peers[0], (false, 3, Flags::empty()), (&mut back, NONE), place);
        assert!(pair.outcome_alone(3).is_none());
        assert!(pair.outcome(0, 3).is_ok() && back == out);
        assert_eq!(pair.world.counts().accessed, usize::from(len > 8));
    }
}

#[test]
fn a_fence_keeps_direct_accesses_behind_a_message_in_any_order() {
    for is_fenced_itself in [true, false] {
        let (mut target, mut out, mut back) = (vec![0; 5000], pattern(1, 5000), vec![0; 5000]);
        let mut pair = rdma_pair(Plane::Ordered, Order::empty());
        let region = expose_whole(&pair.peers[1], &mut target);
        let place = place(&region, &target);
        plain_message(&pair.peers[1], false, &mut target, 1).unwrap();
        plain_message(&pair.peers[0], true, &mut out, 2).unwrap();
        let flags = if is_fenced_itself { Flags::FENCE } else { Flags::empty() };
        message(&pair.peers[0], true, &mut vec![], 2, 3, Flags::FENCE - flags).unwrap();
        access_at(&pair.peers[0], (false, 4, flags), (&mut back, NONE), place);
        assert!(pair.outcome_alone(4).is_none());
        assert!(pair.outcome(0, 4).is_ok() && back == out);
    }
}

#[test]
fn a_counter_that_is_bound_to_a_region_counts_every_later_access() {
    let (mut target, mut out) = (vec![0; LEN], pattern(1, LEN));
    let mut pair = rdma_pair(Plane::Ordered, Order::empty());
    let region = expose_whole(&pair.peers[1], &mut target);
    let place = place(&region, &target);
    write(&pair, 1, Flags::empty(), &mut out, place);
    pair.outcome_alone(1).unwrap().unwrap();
    let counter =
        pair.peers[1].domain.clone().counter(CounterEvents::COMP, WaitObject::NONE).unwrap();
    region.bind(Resource::Counter(counter.clone()), Bind::REMOTE_WRITE).unwrap();
    for context in 2..5 {
        write(&pair, context, Flags::empty(), &mut out, place);
        pair.outcome(0, context).unwrap();
    }
    assert_eq!((counter.read(), pair.world.counts().failed_accesses), (3, 1));
}

#[test]
fn an_endpoint_that_counts_accesses_gets_no_direct_ones() {
    let (mut target, mut out, mut counter) = (vec![0; LEN], pattern(1, LEN), None);
    let world = World::new(1, conditions(Plane::Ordered));
    let (fabric, info) =
        (weft_engine::fabric(Arc::new(world.clone())), weft_engine::offer(EndpointType::RDM));
    let counted = Peer::open_as(info, fabric.clone(), 1, &[0], |domain, endpoint| {
        let own = domain.clone().counter(CounterEvents::COMP, WaitObject::NONE).unwrap();
        endpoint.bind(Resource::Counter(own.clone()), Bind::REMOTE_WRITE).unwrap();
        counter = Some(own);
    });
    let mut pair = Pair { peers: [Peer::open(fabric, 0, &[1]), counted], world };
    let _region = expose_whole(&pair.peers[1], &mut target);
    for context in 0..3 {
        write(&pair, context, Flags::empty(), &mut out, (KEY, 0));
        pair.outcome(0, context).unwrap();
    }
    assert_eq!((counter.unwrap().read(), pair.world.counts().accessed), (3, 0));
}

#[test]
fn a_descriptor_leads_to_its_registration_for_every_slice_that_it_covers() {
    let (mut target, mut pool, mut other) = (vec![0; LEN], pattern(1, 3 * LEN), pattern(2, LEN));
    let mut pair = rdma_pair(Plane::Ordered, Order::empty());
    let regions =
        [(1, &mut target), (0, &mut pool)].map(|(side, it)| expose_whole(&pair.peers[side], it));
    let (place, descriptor) = (place(&regions[0], &target), regions[1].descriptor());
    for (context, len) in [(1, 8), (2, 4096), (3, LEN)] {
        let local = (&mut pool[context * 7..][..len], descriptor);
        access_at(&pair.peers[0], (context != 2, context, Flags::empty()), local, place);
        pair.outcome(0, context).unwrap();
    }
    assert_eq!(pair.world.counts().described, 3);
    // The simulated transport panics if it is given a registration of other memory.
    for (context, descriptor) in [(4, descriptor), (5, Descriptor(usize::MAX))] {
        access_at(&pair.peers[0], (true, context, Flags::empty()), (&mut other, descriptor), place);
        assert!(pair.outcome(0, context).is_ok() && target == other);
    }
    for (side, memory) in [(1, &mut target[..]), (0, &mut pool[LEN..][..LEN])] {
        let buffers =
            Buffers { segments: &[memory.into()], descriptors: &[regions[1 - side].descriptor()] };
        let (message, endpoint) =
            (Message::new(buffers, OTHER, Context(6)), &pair.peers[side].endpoint);
        // SAFETY: the memory outlives the pair.
        unsafe { if side == 0 { endpoint.send(&message) } else { endpoint.recv(&message) } }
            .unwrap();
    }
    assert!(pair.outcome(1, 6).is_ok() && target == pool[LEN..][..LEN]);
    let counts = pair.world.counts();
    assert_eq!((counts.described, counts.registered, counts.fetched), (5, 2, 1));
}

#[test]
fn writes_with_more_to_come_reach_the_plane_together() {
    let (mut target, mut out) = (vec![0; 80], pattern(1, 80));
    let mut pair = rdma_pair(Plane::Immediate, Order::empty());
    let region = expose_whole(&pair.peers[1], &mut target);
    let (key, address) = place(&region, &target);
    for (index, word) in out.chunks_mut(8).enumerate() {
        assert_eq!(pair.world.counts().accessed, 0);
        let flags = if index < 9 { Flags::MORE } else { Flags::empty() };
        write(&pair, index, flags, word, (key, address + 8 * index as u64));
    }
    assert!(target == out && pair.outcome_alone(9).is_some());
}

#[test]
fn an_injected_write_lands_although_its_endpoint_closes_at_once() {
    for (plane, mishaps) in PLANES.into_iter().flat_map(|plane| [(plane, 0.0), (plane, 0.3)]) {
        let (mut target, expected) = (vec![0; LEN], pattern(1, LEN));
        let (mut pair, _region) = granted_pair(plane, &mut target);
        pair.world.set(|conditions| conditions.mishaps = mishaps);
        for (index, chunk) in expected.chunks(1000).enumerate() {
            let (flags, address) = (Flags::INJECT | Flags::SILENT, 1000 * index as u64);
            write(&pair, 0, flags, &mut chunk.to_vec(), (KEY, address));
        }
        let now = std::time::Instant::now();
        while !weft_engine::by_hand::part(&pair.peers[0].endpoint, now) {
            pair.peers[1].poll();
        }
        (0..100).for_each(|_| pair.peers[1].poll());
        assert!(target == expected);
    }
}

//! The protocol on its own: two engines in one thread, over links that split bytes anywhere.

mod leads;
mod pipes;

use std::sync::Arc;

use pipes::{OTHER, OWN, Pair, Peer};
use weft_api::*;
use weft_transport::LinkId;

/// Declared before the pair that uses it, so that it outlives every operation.
type Memory = Vec<u8>;

fn pattern(seed: usize, len: usize) -> Memory {
    (0..251).map(|at| (at * 7 + seed) as u8).collect::<Vec<_>>().repeat(len / 251 + 1)[..len]
        .to_vec()
}

/// In three segments, the middle one empty.
fn segments(memory: &mut Memory) -> [Segment; 3] {
    let (base, third) = (memory.as_mut_ptr(), memory.len() / 3);
    [(0, third), (third, 0), (third, memory.len() - third)]
        .map(|(at, len)| Segment { base: base.wrapping_add(at), len })
}

fn message(
    peer: &Peer,
    sends: bool,
    memory: &mut Memory,
    tag: u64,
    context: usize,
    flags: Flags,
) -> Result<()> {
    let segments = segments(memory);
    let plain = Message::new(
        Buffers::new(&segments),
        if sends { OTHER } else { PeerId::ANY },
        Context(context),
    );
    let message = Message { tag, flags: flags | Flags::TAGGED, ..plain };
    // SAFETY: see `Memory`.
    unsafe { if sends { peer.endpoint.send(&message) } else { peer.endpoint.recv(&message) } }
}

fn access(peer: &Peer, writes: bool, memory: &mut Memory, context: usize, flags: Flags) {
    let remote = [RemoteSegment { address: 0, len: memory.len(), key: 7 }];
    let segments = segments(memory);
    let rma = Rma {
        buffers: Buffers::new(&segments),
        peer: OTHER,
        remote: &remote,
        data: 0,
        context: Context(context),
        flags,
    };
    // SAFETY: see `Memory`.
    unsafe { if writes { peer.endpoint.write(&rma) } else { peer.endpoint.read(&rma) } }.unwrap();
}

fn expose(peer: &Peer, memory: &mut Memory) -> Arc<dyn MemoryRegion> {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let segments = &segments(memory);
    let request = Registration::new(segments, access).with_key(7);
    // SAFETY: see `Memory`.
    unsafe { peer.domain.clone().register(&request) }.unwrap()
}

const SIZES: [usize; 8] = [0, 1, 8, 256, 257, 4096, 128 << 10, (128 << 10) + 1];
const LEVELS: [Flags; 4] =
    [Flags::empty(), Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE, Flags::FENCE];

/// Posts messages both ways, and returns the contexts of each side's operations.
fn mix(
    pair: &mut Pair,
    sent: &mut Vec<Memory>,
    got: &mut Vec<Memory>,
    cut_at: usize,
) -> [Vec<usize>; 2] {
    let mut contexts = [Vec::new(), Vec::new()];
    for step in 0..24 {
        let [side, size, level, early, polls] =
            [2, SIZES.len(), 4, 2, 20].map(|limit| pair.wire.lock().unwrap().below(limit));
        pair.wire.lock().unwrap().cut |= step == cut_at;
        sent.push(pattern(step, SIZES[size]));
        got.push(vec![0; SIZES[size]]);
        for sends in [early == 0, early != 0] {
            let (side, memory, context) = if sends {
                (side, &mut sent[step], step)
            } else {
                (1 - side, &mut got[step], 100 + step)
            };
            let flags = if sends { LEVELS[level] } else { Flags::empty() };
            if message(&pair.peers[side], sends, memory, 1, context, flags).is_ok() {
                contexts[side].push(context);
            }
            (0..polls).for_each(|_| pair.poll());
        }
    }
    contexts
}

#[test]
fn messages_arrive_whole_and_in_order_however_the_bytes_are_cut() {
    for seed in 0..40 {
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        let mut pair = Pair::new(seed, 30_000);
        for (side, contexts) in mix(&mut pair, &mut sent, &mut got, usize::MAX).iter().enumerate() {
            contexts
                .iter()
                .for_each(|&context| assert!(pair.outcome(side, context).is_ok(), "seed {seed}"));
        }
        assert!(sent == got, "seed {seed}");
    }
}

#[test]
fn a_cut_link_completes_every_send_once_and_no_receive_with_wrong_bytes() {
    for seed in 0..40 {
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        let mut pair = Pair::new(seed, 30_000);
        for (side, contexts) in
            mix(&mut pair, &mut sent, &mut got, seed as usize % 24).iter().enumerate()
        {
            for &context in contexts {
                let _ = pair.peers[side].endpoint.cancel(Context(context));
                if pair.outcome(side, context).is_ok() && context >= 100 {
                    assert!(sent[context - 100] == got[context - 100], "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn a_read_sees_the_write_before_it_and_a_fence_holds_back_the_one_after() {
    for (seed, size) in (0..).zip(SIZES.into_iter().chain([1024, 1025]).cycle().take(40)) {
        let (mut target, mut first, mut second, mut read) =
            (vec![0; size], pattern(1, size), pattern(2, size), vec![0; size]);
        let mut pair = Pair::new(seed, 5000);
        let _region = expose(&pair.peers[1], &mut target);
        access(&pair.peers[0], true, &mut first, 1, Flags::empty());
        access(&pair.peers[0], false, &mut read, 2, Flags::empty());
        access(&pair.peers[0], true, &mut second, 3, Flags::FENCE);
        (1..=3).for_each(|context| assert_eq!(pair.outcome(0, context).unwrap().len, size));
        assert!(read == first && target == second, "{size} bytes");
    }
}

#[test]
fn closing_a_region_stops_an_access_under_way_and_the_link_lives_on() {
    for writes in [true, false] {
        let (mut target, mut local, mut note) = (vec![0; 1 << 20], vec![1; 1 << 20], vec![0; 8]);
        let mut pair = Pair::new(1, 5000);
        let region = expose(&pair.peers[1], &mut target);
        access(&pair.peers[0], writes, &mut local, 1, Flags::empty());
        (0..100).for_each(|_| pair.poll());
        drop(region);
        assert!(if writes { target[0] == 1 } else { local[0] == 0 }, "the access had not begun");
        target.fill(9);
        assert_eq!(pair.outcome(0, 1), Err(Errno::EKEYREJECTED));
        assert!(target.iter().all(|&byte| byte == 9) && !local.contains(&9));
        message(&pair.peers[0], true, &mut note, 1, 2, Flags::DELIVERY_COMPLETE).unwrap();
        assert!(pair.outcome(0, 2).is_ok());
    }
}

#[test]
fn a_flood_stays_with_its_sender_and_does_not_block_a_wanted_message() {
    const SIZE: usize = 128 << 10;
    const COUNT: usize = 600;
    let (mut flood, mut wanted, mut got) = (pattern(1, SIZE), pattern(2, 1000), vec![0; SIZE]);
    let mut pair = Pair::new(1, 1 << 20);
    for context in 1..=COUNT {
        message(&pair.peers[0], true, &mut flood, 1, context, Flags::empty()).unwrap();
    }
    message(&pair.peers[0], true, &mut wanted, 2, 1000, Flags::INJECT).unwrap();
    message(&pair.peers[1], false, &mut got, 2, 1000, Flags::empty()).unwrap();
    assert_eq!(pair.outcome(1, 1000).unwrap().len, 1000);
    assert_eq!(got[..1000], wanted);
    let held = pair.peers[0].outcomes.len() * SIZE;
    assert!((64 << 20..66 << 20).contains(&held), "the receiver holds {held} bytes");

    for context in 1..=COUNT {
        got.fill(0);
        message(&pair.peers[1], false, &mut got, 1, context, Flags::empty()).unwrap();
        assert!(
            pair.outcome(1, context).is_ok() && pair.outcome(0, context).is_ok() && got == flood
        );
    }
}

#[test]
fn a_burst_beyond_the_window_completes_with_no_receive_posted() {
    let mut payload = pattern(1, 1000);
    let mut pair = Pair::new(1, 1 << 20);
    for context in 1..=3000 {
        message(&pair.peers[0], true, &mut payload, 1, context, Flags::empty()).unwrap();
    }
    pair.peers[0].endpoint.cancel(Context(2000)).unwrap();
    for context in 1..=3000 {
        assert_eq!(pair.outcome(0, context).is_ok(), context != 2000);
    }
}

/// Says whether the sender found room in the end.
fn inject(pair: &mut Pair, tag: u64) -> bool {
    (0..50).any(|_| {
        let accepted = pair.peers[0].endpoint.inject(&[1; 8], OTHER, tag, 0, Flags::TAGGED).is_ok();
        if !accepted {
            (0..100).for_each(|_| pair.poll());
        }
        accepted
    })
}

#[test]
fn too_many_unmatched_messages_stop_the_sender_until_one_is_received() {
    let mut got = vec![0; 8];
    let mut pair = Pair::new(1, 1 << 20);
    let accepted = (0..1 << 18).take_while(|_| inject(&mut pair, 1)).count();
    assert_eq!(accepted, (128 + 16) << 10);
    message(&pair.peers[1], false, &mut got, 1, 1, Flags::empty()).unwrap();
    assert!(pair.outcome(1, 1).is_ok());
    // The one credit that this frees keeps coming back, as long as its messages are wanted.
    for context in 2..10 {
        message(&pair.peers[1], false, &mut got, 2, context, Flags::empty()).unwrap();
        assert!(inject(&mut pair, 2) && pair.outcome(1, context).is_ok());
    }
}

/// An access of one segment at each end, which can take the short way.
fn plain_access(peer: &Peer, writes: bool, memory: &mut [u8], address: usize, context: usize) {
    let remote = [RemoteSegment { address: address as u64, len: memory.len(), key: 7 }];
    let (segments, context, flags) = ([memory.into()], Context(context), Flags::empty());
    let rma = Rma {
        buffers: Buffers::new(&segments),
        peer: OTHER,
        remote: &remote,
        data: 0,
        context,
        flags,
    };
    // SAFETY: see `Memory`.
    unsafe { if writes { peer.endpoint.write(&rma) } else { peer.endpoint.read(&rma) } }.unwrap();
}

#[test]
fn short_accesses_complete_once_wherever_their_frames_and_their_link_are_cut() {
    for seed in 0..60 {
        let (mut target, mut out, mut back) = (vec![0; 6000], pattern(seed, 2000), vec![0; 2000]);
        let mut pair = Pair::new(seed as u64, 300);
        let _region = expose(&pair.peers[1], &mut target);
        for (step, (out, back)) in out.chunks_mut(50).zip(back.chunks_mut(50)).enumerate() {
            plain_access(&pair.peers[0], true, out, 50 * step, 2 * step);
            plain_access(&pair.peers[0], false, back, 50 * step, 2 * step + 1);
            (0..seed % 12).for_each(|_| pair.poll());
        }
        plain_access(&pair.peers[0], true, &mut out[..8], 5999, 100);
        pair.wire.lock().unwrap().cut = seed % 2 == 1;
        for (step, (out, back)) in out.chunks(50).zip(back.chunks(50)).enumerate() {
            let (wrote, read) = (pair.outcome(0, 2 * step), pair.outcome(0, 2 * step + 1));
            assert!(seed % 2 == 1 || wrote.is_ok() && read.is_ok(), "seed {seed}");
            assert!(read.is_err() || out == back, "seed {seed}");
        }
        assert!(pair.outcome(0, 100).is_err() && target[5999] == 0, "seed {seed}");
    }
}

#[test]
fn a_short_read_does_not_overtake_a_long_one() {
    let (mut target, mut long, mut short) = (vec![1; 1 << 20], vec![0; 1 << 20], vec![0; 8]);
    let mut pair = Pair::new(1, 5000);
    let _region = expose(&pair.peers[1], &mut target);
    access(&pair.peers[0], false, &mut long, 1, Flags::empty());
    plain_access(&pair.peers[0], false, &mut short, 0, 2);
    (0..100).for_each(|_| pair.poll());
    target.fill(2);
    assert!(pair.outcome(0, 1).is_ok() && pair.outcome(0, 2).is_ok());
    assert_eq!((long[0], long[long.len() - 1], short[0]), (1, 2, 2));
}

#[test]
fn a_peer_that_breaks_the_protocol_loses_its_link() {
    let oversized_message = [1, 0, 0, 0, 0, 0, 0, 1];
    for first_word in
        [[0xff; 8], [9, 0, 0, 2, 0, 0, 0, 0], [4, 0, 0, 1, 0, 0, 0, 0], oversized_message]
    {
        let mut payload = vec![0; 8];
        let mut pair = Pair::new(1, 5000);
        message(&pair.peers[0], true, &mut payload, 1, 1, Flags::MATCH_COMPLETE).unwrap();
        (0..100).for_each(|_| pair.poll());
        pair.wire.lock().unwrap().bytes[0].extend(first_word.iter().chain(&[0; 8]));
        assert_eq!(pair.outcome(0, 1), Err(Errno::EPROTO));
    }
}

#[test]
fn a_link_that_its_peer_has_given_up_delivers_no_more() {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let route = |life: u64, alias: u64, number: u64| words(&[13 | number << 24, life, alias]);
    // The old link's claim may even come second. Another life or alias is no successor.
    for (first, second, dropped) in [
        (route(5, 6, 1), route(5, 6, 2), Some(1)),
        (route(5, 6, 2), route(5, 6, 1), Some(2)),
        (route(5, 6, 1), route(4, 6, 2), None),
        (route(5, 6, 1), route(5, 7, 2), None),
    ] {
        let mut pair = Pair::new(1, 5000);
        let empty_message = |link: u32| (LinkId(link), words(&[0x101, link.into()]));
        pair.wire.lock().unwrap().strays =
            vec![(LinkId(1), first), (LinkId(2), second), empty_message(1), empty_message(2)];
        for link in [1, 2] {
            message(&pair.peers[0], false, &mut vec![], link, link as usize, Flags::empty())
                .unwrap();
        }
        pair.poll();
        assert_eq!(pair.wire.lock().unwrap().dropped, Vec::from_iter(dropped.map(LinkId)));
        for link in [1, 2] {
            assert_eq!(
                pair.peers[0].outcomes.contains_key(&(link as usize)),
                dropped != Some(link)
            );
        }
    }
}

#[test]
fn a_collective_fails_with_a_link_that_may_have_carried_its_message() {
    let route = [13u64 | 1 << 24, 5, 6].map(u64::to_le_bytes).concat();
    for (on_the_other_link, fails) in [(vec![], true), (route, false)] {
        let mut pair = Pair::new(1, 5000);
        pair.wire.lock().unwrap().strays =
            vec![(LinkId(1), vec![]), (LinkId(2), on_the_other_link)];
        let ours = &mut pair.peers[0];
        let _group = ours.endpoint.clone().join_collective(&[OWN, OTHER], Token(1)).unwrap();
        (0..100).for_each(|_| ours.poll());
        assert!(ours.events.read_failure(false).is_none());
        pair.wire.lock().unwrap().breaking = vec![LinkId(1)];
        (0..100).for_each(|_| ours.poll());
        assert_eq!(ours.events.read_failure(false).is_some(), fails);
    }
}

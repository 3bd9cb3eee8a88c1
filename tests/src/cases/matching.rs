//! Which receive gets which message.

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(as_a_plain_list_would, Rdm),
        case!(tagged_and_untagged_stay_apart, Rdm),
        case!(by_source, Rdm, ranks: 3),
        case!(by_source_for_tags_alone, Rdm),
        case!(the_source_is_ignored_unless_asked_for, Rdm),
        case!(peek_claim_and_discard, Rdm),
        case!(past_the_unexpected_budget, Rdm),
    ]
}

/// Seeded tags and wildcards; in one round the receives come first, in the other the messages.
fn as_a_plain_list_would(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let mut random = fastrand::Rng::with_seed(2);
    for posted_first in [true, false] {
        let tags: Vec<u64> = (0..100).map(|_| random.u64(0..8) << 30).collect();
        let mask = |random: &mut fastrand::Rng| [0, 0, 1, 6, 7][random.usize(0..5)] << 30;
        let mut wishes: Vec<(u64, u64)> =
            (0..70).map(|_| (random.u64(0..8) << 30, mask(&mut random))).collect();
        wishes.extend([(0, u64::MAX); 100]);
        let lengths: Vec<usize> =
            tags.iter().map(|_| [4, 4, 700, ANNOUNCED][random.usize(0..4)]).collect();
        if job.rank == 0 {
            let buffers: Vec<_> = (0..tags.len()).map(|at| node.payload(at, lengths[at])).collect();
            node.hear(1);
            let sends: Vec<_> =
                (0..tags.len()).map(|at| node.to(1).tag(tags[at]).send(&buffers[at])).collect();
            node.to(1).tag(1).inject(&[]);
            node.all_done(sends);
            node.barrier();
            continue;
        }
        // The list: in either order, the earliest receive and the earliest message that fit pair up.
        let mut taken: Vec<Option<usize>> = vec![None; wishes.len()];
        for (message, tag) in tags.iter().enumerate() {
            let fits =
                |at: &usize| taken[*at].is_none() && (wishes[*at].0 ^ tag) & !wishes[*at].1 == 0;
            let at = (0..wishes.len()).find(fits).unwrap();
            taken[at] = Some(message);
        }
        let end = node.any().tag(1).recv(());
        if !posted_first {
            job.tell(0, &[]);
            node.until("last message", || (!node.pending(end)).then_some(()));
        }
        let buffers: Vec<_> = wishes.iter().map(|_| node.buffer(ANNOUNCED)).collect();
        let post = |at: usize| node.any().tag(wishes[at].0).ignore(wishes[at].1).recv(&buffers[at]);
        let receives: Vec<_> = (0..wishes.len()).map(post).collect();
        if posted_first {
            job.tell(0, &[]);
        }
        node.done(end);
        for (at, &receive) in receives.iter().enumerate() {
            if let Some(message) = taken[at] {
                let entry = node.done(receive);
                assert_eq!(
                    (entry.tag, entry.len),
                    (tags[message], lengths[message]),
                    "receive {at}"
                );
                buffers[at].check(0..entry.len, message);
            } else {
                node.endpoint.cancel(receive.0).unwrap();
                node.failed(receive);
            }
        }
        node.barrier();
    }
}

fn tagged_and_untagged_stay_apart(job: &Job) {
    let node = job.open(Caps::MSG | Caps::TAGGED);
    if job.rank == 0 {
        for (seed, tag) in [None, Some(0), Some(0), None].into_iter().enumerate() {
            node.to(1).maybe(tag).inject(&pattern(seed, 8));
        }
    } else {
        for (seed, tag) in [(1, Some(0)), (0, None), (3, None), (2, Some(0))] {
            node.any().maybe(tag).ignore(u64::MAX).get(seed, 8);
        }
    }
}

fn by_source(job: &Job) {
    let node = job.open(Caps::MSG | Caps::TAGGED | Caps::DIRECTED_RECV | Caps::SOURCE);
    for (tag, len) in [(None, 8), (Some(1), 8), (Some(1), ANNOUNCED)] {
        // Rank 1's message comes first, and must wait for a receive that allows it.
        if job.rank == 0 {
            let buffer = node.buffer(len);
            let receive = node.to(2).maybe(tag).recv(&buffer);
            node.hear(1);
            node.linger(millis(5));
            job.tell(2, &[]);
            assert_eq!(node.outcome(receive).unwrap().1, node.peers[2]);
            buffer.holds(2);
            node.hear(2);
            assert_eq!(node.to(2).maybe(tag).get(12, len).1, node.peers[2]);
            assert_eq!(node.to(1).maybe(tag).get(1, len).1, node.peers[1]);
            assert_eq!(node.any().maybe(tag).get(11, len).1, node.peers[1]);
        } else {
            if job.rank == 2 {
                node.hear(0);
            }
            let buffers = [job.rank, 10 + job.rank].map(|seed| node.payload(seed, len));
            let sends = buffers.each_ref().map(|buffer| node.to(0).maybe(tag).send(buffer));
            job.tell(0, &[]);
            node.all_done(sends);
        }
        node.barrier();
    }
}

fn by_source_for_tags_alone(job: &Job) {
    let node = job.open(Caps::MSG | Caps::TAGGED | Caps::TAGGED_DIRECTED_RECV);
    let (other, buffer) = (node.to(job.other()), node.buffer(8));
    let from_myself = node.to(job.rank).tag(0).recv(&buffer);
    node.barrier();
    other.tag(0).inject(&pattern(1, 8));
    other.inject(&pattern(2, 8));
    node.to(job.rank).get(2, 8);
    other.tag(0).get(1, 8);
    node.to(job.rank).tag(0).give(3, 8);
    node.done(from_myself);
    buffer.holds(3);
}

fn the_source_is_ignored_unless_asked_for(job: &Job) {
    let node = job.open(Caps::TAGGED);
    if node.info.caps.contains(Caps::DIRECTED_RECV) {
        job.lacks("receives are always directed");
    }
    node.to(job.other()).tag(0).inject(&pattern(0, 8));
    node.to(job.rank).tag(0).get(0, 8);
}

fn peek_claim_and_discard(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV);
    for len in node.few_sizes() {
        if job.rank == 0 {
            let buffers = [0, 1, 2, 3, 4].map(|seed| node.payload(seed, len));
            node.hear(1);
            node.all_done((0..5).map(|at| node.to(1).tag(0x71).data(at as u64).send(&buffers[at])));
            continue;
        }
        let wanted = node.any().tag(0x70).ignore(0xF);
        assert_eq!(node.failed(wanted.flags(Flags::PEEK).recv(())).error.errno(), Errno::ENOMSG);
        job.tell(0, &[]);
        let peek = |flags: Flags, number: u64| {
            let (op, (entry, source)) = job.until("message to peek at", || {
                let op = wanted.flags(Flags::PEEK | flags).recv(());
                Some((op, node.outcome(op).ok()?))
            });
            assert_eq!(
                (entry.len, entry.tag, entry.data, source),
                (len, 0x71, number, node.peers[0])
            );
            op
        };
        peek(Flags::empty(), 0);
        let kept = peek(Flags::CLAIM, 0);
        let dropped = peek(Flags::CLAIM, 1);
        peek(Flags::DISCARD, 2);
        wanted.get(3, len);
        node.done(wanted.flags(Flags::CLAIM | Flags::DISCARD).again(dropped).recv(()));
        // The context alone names the message, whatever the address is.
        let unset = node.with(PeerId(77)).tag(0x70).ignore(0xF);
        assert_eq!(unset.flags(Flags::CLAIM).again(kept).get(0, len).0.tag, 0x71);
        wanted.get(4, len);
    }
}

/// More than the receiver will store: a message that it wants still gets through, and its memory
/// stays bounded.
fn past_the_unexpected_budget(job: &Job) {
    crate::harness::process::set_env("FI_UNEXPECTED_MEMORY", "64m");
    let node = job.open(Caps::TAGGED);
    let (len, count) = (120 * KIB, 1200.min(node.info.tx.size - 1));
    if !node.carries(64 * MIB) {
        job.skip("transfers this long are left out");
    }
    node.greet(job.other());
    if job.rank == 0 {
        let buffer = node.payload(0, len + count);
        let sends: Vec<_> =
            (0..count).map(|at| node.to(1).tag(0).send(buffer.part(at..at + len))).collect();
        node.give(1, 7, 8);
        node.all_done(sends);
    } else {
        let before = crate::harness::process::resident();
        node.get(7, 8);
        let grown = crate::harness::process::resident().saturating_sub(before);
        assert!(grown < 100 * MIB, "unexpected messages took {} MiB", grown / MIB);
        let (buffer, all) = (node.buffer(len), pattern(0, len + count));
        for at in 0..count {
            assert_eq!(node.done(node.any().tag(0).recv(&buffer)).len, len);
            assert!(buffer.bytes() == all[at..at + len], "message {at}");
        }
    }
}

//! Collective operations, on groups whose size is and is not a power of two.

use std::ops::Range;

use super::peers::give_up_quickly;
use crate::harness::hosts::{become_host, plug};
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(of_one, Rdm, ranks: 1),
        case!(of_four, Rdm, ranks: 4),
        case!(of_five, Rdm, ranks: 5),
        case!(a_barrier_waits_for_the_last, Rdm, ranks: 3),
        case!(overlapping_groups_and_messages_stay_apart, Rdm, ranks: 3),
        case!(one_outside_the_set_joins_and_takes_no_part, Rdm, ranks: 3),
        case!(a_dead_member_fails_the_operation_everywhere, Rdm, ranks: 4, mortal: true),
        case!(a_broken_link_gives_no_wrong_sum, Rdm, hosts: true, except: Some("shm"), waits: true),
    ]
}

const CAPS: Caps = Caps::MSG.union(Caps::TAGGED).union(Caps::COLLECTIVE);

fn join(node: &Node, ranks: &[usize]) -> Arc<dyn Group> {
    let members: Vec<PeerId> = ranks.iter().map(|&rank| node.peers[rank]).collect();
    let group = node.endpoint.clone().join_collective(&members, Token(5)).unwrap();
    assert_eq!(node.event(), Ok(Event::Joined { source: Token(5) }));
    group
}

fn encode(values: &[u32]) -> Vec<u8> {
    values.iter().map(|value| value.to_ne_bytes()).collect::<Vec<_>>().into_flattened()
}

/// One member's part in one operation on `u32`s.
struct Part {
    op: Op,
    input: Buffer,
    output: Buffer,
}

fn start(
    node: &Node,
    group: &Arc<dyn Group>,
    what: (CollectiveOp, AtomicOp),
    root: usize,
    count: usize,
    input: &[u32],
    room: usize,
) -> Part {
    try_start(node, group, what, root, count, input, room).unwrap()
}

fn try_start(
    node: &Node,
    group: &Arc<dyn Group>,
    what: (CollectiveOp, AtomicOp),
    root: usize,
    count: usize,
    input: &[u32],
    room: usize,
) -> Result<Part> {
    let (op, input, output) =
        (node.expect(false), node.holding(&encode(input)), node.buffer(4 * room + 4));
    let barrier = what.0 == CollectiveOp::BARRIER;
    let descriptors = [input.all().1, output.all().1];
    let collective = Collective {
        kind: what.0,
        group: group.address(),
        root: node.peers[root],
        datatype: if barrier { Datatype::VOID } else { Datatype::UINT32 },
        op: what.1,
        count,
        input: input.all().0.base,
        output: output.all().0.base,
        descriptors: if descriptors[0].0 == 0 { &[] } else { &descriptors },
        context: op.0,
        flags: Flags::empty(),
    };
    // SAFETY: the part keeps the buffers, and is kept until the operation has ended.
    let post = || match unsafe { node.endpoint.collective(&collective) } {
        Err(error) if error.errno() == Errno::EAGAIN => None,
        outcome => Some(outcome),
    };
    node.until("room to post", post)?;
    Ok(Part { op, input, output })
}

/// fi_collective(3) has all of a parent group join, whoever the new one is for.
fn one_outside_the_set_joins_and_takes_no_part(job: &Job) {
    let node = job.open(CAPS);
    let (_parent, group) = (join(&node, &[0, 1, 2]), join(&node, &[0, 2]));
    let sum = (CollectiveOp::ALLREDUCE, AtomicOp::SUM);
    match try_start(&node, &group, sum, 0, 1, &[10 + job.rank as u32], 1) {
        outside if job.rank == 1 => assert_eq!(refusal(outside), Errno::EINVAL),
        member => {
            let part = member.unwrap();
            node.done(part.op);
            assert_eq!(part.output.read(0..4), encode(&[22]));
        }
    }
}

pub fn every_operation(job: &Job) {
    use CollectiveOp as C;
    let (node, size, rank) = (job.open(CAPS), job.size, job.rank);
    let group = join(&node, &(0..size).collect::<Vec<_>>());
    for (each, root) in [(1, 0), (3, size - 1), (9001, size / 2)] {
        let (whole, mine) = (each * size, rank * each..(rank + 1) * each);
        let value = |member: usize, at: usize| ((member + 1) * 1000 + at * (member + 2)) as u32;
        let inputs: Vec<Vec<u32>> =
            (0..size).map(|member| (0..whole).map(|at| value(member, at)).collect()).collect();
        let of = |member: usize, range: Range<usize>| inputs[member][range].to_vec();
        let fold = |range: Range<usize>, combine: fn(u32, u32) -> u32| {
            let columns = |a: Vec<u32>, b: Vec<u32>| {
                a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect()
            };
            (0..size).map(|member| of(member, range.clone())).reduce(columns).unwrap()
        };
        let joined = |range: Range<usize>| {
            (0..size).map(|member| of(member, range.clone())).collect::<Vec<_>>().concat()
        };
        let at_root = |values: Vec<u32>| if rank == root { values } else { Vec::new() };
        let (gathered, transposed) = (joined(0..each), joined(mine.clone()));
        for (kind, op, count, given, expected) in [
            (C::BROADCAST, AtomicOp::NOOP, each, each, of(root, 0..each)),
            (C::ALLREDUCE, AtomicOp::SUM, each, each, fold(0..each, u32::wrapping_add)),
            (C::ALLREDUCE, AtomicOp::BXOR, each, each, fold(0..each, |a, b| a ^ b)),
            (C::REDUCE, AtomicOp::MAX, each, each, at_root(fold(0..each, u32::max))),
            (C::ALLGATHER, AtomicOp::NOOP, each, each, gathered.clone()),
            (C::GATHER, AtomicOp::NOOP, each, each, at_root(gathered.clone())),
            (C::SCATTER, AtomicOp::NOOP, each, whole, of(root, mine.clone())),
            (
                C::REDUCE_SCATTER,
                AtomicOp::PROD,
                whole,
                whole,
                fold(mine.clone(), u32::wrapping_mul),
            ),
            (C::ALLTOALL, AtomicOp::NOOP, whole, whole, transposed),
        ] {
            let (elements, members) =
                node.domain.collective_limits(kind, Datatype::UINT32, op).unwrap();
            assert!(elements >= count && members >= size);
            let input = of(rank, 0..given);
            let part = start(&node, &group, (kind, op), root, count, &input, expected.len());
            assert!(node.done(part.op).flags.contains(Flags::COLLECTIVE));
            let len = 4 * expected.len();
            let found = if kind == C::BROADCAST { &part.input } else { &part.output };
            assert!(found.read(0..len) == encode(&expected), "{kind} of {count} at root {root}");
            assert!(
                kind == C::BROADCAST || part.input.bytes() == encode(&input),
                "{kind} changed its input"
            );
            part.output.untouched(len..len + 4);
        }
    }
    refusal(node.domain.collective_limits(C::ALLREDUCE, Datatype::FLOAT, AtomicOp::BXOR));
    node.barrier();
}

use {every_operation as of_one, every_operation as of_four, every_operation as of_five};

fn a_barrier_waits_for_the_last(job: &Job) {
    let node = job.open(CAPS);
    let group = join(&node, &[0, 1, 2]);
    for last in 0..3 {
        if job.rank == last {
            job.others().for_each(|rank| _ = node.hear(rank));
        }
        let part = start(&node, &group, (CollectiveOp::BARRIER, AtomicOp::NOOP), 0, 0, &[], 0);
        if job.rank != last {
            node.linger(millis(10));
            assert!(node.pending(part.op));
            job.tell(last, &[]);
        }
        node.done(part.op);
    }
    node.barrier();
}

/// Many reductions are under way at once, while a receive for any tag waits.
fn overlapping_groups_and_messages_stay_apart(job: &Job) {
    let node = job.open(CAPS);
    let inbox = node.buffer(8);
    let receive = node.any().tag(0).ignore(u64::MAX).recv(&inbox);
    let lists: [&[usize]; 4] = [&[2, 0], &[0, 1, 2], &[1, 2], &[0, 1, 2]];
    let groups: Vec<_> = lists
        .iter()
        .filter(|list| list.contains(&job.rank))
        .map(|list| (join(&node, list), list))
        .collect();
    let mut parts = Vec::new();
    for round in 1..=5 {
        // Each member takes the groups in an order of its own.
        for (group, list) in groups.iter().cycle().skip(job.rank).take(groups.len()) {
            let sum = (CollectiveOp::ALLREDUCE, AtomicOp::SUM);
            let expected: u32 = list.iter().map(|&member| round << (8 * member)).sum();
            parts.push((
                start(&node, group, sum, list[0], 1, &[round << (8 * job.rank)], 1),
                expected,
            ));
        }
    }
    for (part, expected) in &parts {
        node.done(part.op);
        assert_eq!(part.output.read(0..4), expected.to_ne_bytes());
    }
    assert!(node.pending(receive));
    node.barrier();
    node.give((job.rank + 1) % 3, 1, 8);
    node.done(receive);
    inbox.holds(1);
}

fn sum(node: &Node, group: &Arc<dyn Group>, value: u32) -> Part {
    start(node, group, (CollectiveOp::ALLREDUCE, AtomicOp::SUM), 0, 1, &[value], 1)
}

fn a_dead_member_fails_the_operation_everywhere(job: &Job) {
    give_up_quickly(job);
    let mut node = job.open(CAPS);
    node.lingers = false;
    let group = join(&node, &[0, 1, 2, 3]);
    node.barrier();
    if job.rank == 3 {
        job.die();
    }
    // So many that they cannot each wait for the peer to time out.
    for _ in 0..40 {
        let part = sum(&node, &group, 1);
        node.failed(part.op);
    }
    let survivors = join(&node, &[0, 1, 2]);
    let part = sum(&node, &survivors, 1);
    node.done(part.op);
    assert_eq!(part.output.read(0..4), 3u32.to_ne_bytes());
    (0..3).for_each(|rank| job.tell(rank, &[]));
    (0..3).for_each(|rank| _ = node.hear(rank));
}

/// Rank 1 enters the first operation only after rank 0 has given it up, and the link has mended.
fn a_broken_link_gives_no_wrong_sum(job: &Job) {
    give_up_quickly(job);
    become_host(job.rank);
    let mut node = job.open(CAPS);
    let group = join(&node, &[0, 1]);
    node.barrier();
    if job.rank == 0 {
        plug(0, false);
        let part = sum(&node, &group, 1);
        node.failed(part.op);
        plug(0, true);
    }
    node.barrier();
    for value in 2 - job.rank as u32..4 {
        let part = sum(&node, &group, value);
        if node.outcome(part.op).is_ok() {
            assert_eq!(part.output.read(0..4), (2 * value).to_ne_bytes());
        }
    }
    // Each side may be told, without a context, of what the link lost.
    node.end_with_losses();
}

//! Atomic operations: every pair of operation and type, and contention.

use super::reference::{Element, Number};
use crate::harness::post::Update;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_pair_agrees_with_the_reference, Reliable),
        case!(as_many_elements_as_are_allowed, Reliable),
        case!(injected_and_in_order, Reliable),
        case!(a_read_does_not_see_a_later_sum, Rdm, ranks: 1),
        case!(unsupported_pairs_change_nothing, Reliable),
        case!(contended_additions_are_all_seen, Rdm, ranks: 4),
        case!(a_lock_excludes, Rdm, ranks: 3),
    ]
}

const CAPS: Caps = Caps::MSG.union(Caps::RMA).union(Caps::ATOMIC);
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;
const CLASSES: [AtomicClass; 3] = [AtomicClass::Base, AtomicClass::Fetch, AtomicClass::Compare];

struct Trial {
    class: AtomicClass,
    datatype: Datatype,
    op: AtomicOp,
    element: Element,
    /// Its place in each buffer.
    range: std::ops::Range<usize>,
    /// The targets, the operands and the comparands.
    numbers: [Vec<Number>; 3],
}

fn trials(node: &Node) -> Vec<Trial> {
    let (mut random, mut trials) = (fastrand::Rng::with_seed(3), Vec::<Trial>::new());
    for &(datatype, _) in Datatype::ALL {
        let Some(element) = Element::of(datatype) else { continue };
        for (class, &(op, _)) in
            CLASSES.into_iter().flat_map(|c| AtomicOp::ALL.iter().map(move |op| (c, op)))
        {
            let limit = node.domain.atomic_limit(class, datatype, op);
            if node.job.target.complete {
                assert_eq!(limit.is_ok(), element.allows(class, op), "{class:?} {op} {datatype}");
            }
            if let Ok(limit) = limit {
                let count = limit.min(12);
                let start = trials.last().map_or(0, |last| last.range.end.next_multiple_of(32));
                let numbers =
                    [(); 3].map(|()| (0..count).map(|_| element.sample(&mut random)).collect());
                let range = start..start + count * element.size;
                trials.push(Trial { class, datatype, op, element, range, numbers });
            }
        }
    }
    trials
}

fn every_pair_agrees_with_the_reference(job: &Job) {
    let node = job.open(CAPS);
    let trials = trials(&node);
    let [targets, operands, compares, results] =
        [(); 4].map(|()| node.buffer(trials.last().unwrap().range.end));
    for trial in &trials {
        for (buffer, numbers) in [&targets, &operands, &compares].into_iter().zip(&trial.numbers) {
            buffer.write(trial.range.start, &trial.element.encode(numbers));
        }
    }
    let window = node.window(targets);
    if job.rank == 0 {
        let post = |trial: &Trial| {
            let part = |buffer: &Buffer| buffer.part(trial.range.clone());
            let update = Update::new(trial.op, trial.datatype, part(&operands));
            let (update, direction) = match trial.class {
                AtomicClass::Base => (update, Flags::WRITE),
                AtomicClass::Fetch => (update.fetching(part(&results)), Flags::READ),
                AtomicClass::Compare => {
                    (update.comparing(part(&compares), part(&results)), Flags::READ)
                }
            };
            let remote = window.of[1].at(trial.range.start, trial.range.len());
            (node.to(1).flags(DELIVERED).atomic(&update, &[remote]), direction)
        };
        for (op, direction) in trials.iter().map(post).collect::<Vec<_>>() {
            assert_eq!(node.done(op).flags, Flags::ATOMIC | direction);
        }
    }
    node.barrier();
    for Trial { class, datatype, op, element, range, numbers: [old, operands, compares] } in trials
    {
        let apply = |at: usize| element.apply(op, old[at], operands[at], compares[at]);
        let (buffer, expected) = match job.rank {
            0 if class == AtomicClass::Base => continue,
            0 => (&results, old.clone()),
            _ => (&window.buffer, (0..old.len()).map(apply).collect()),
        };
        let found = element.normalise(buffer.read(range));
        assert_eq!(
            found,
            element.encode(&expected),
            "{class:?} {op} {datatype} on {old:?} with {operands:?}"
        );
    }
}

fn words(values: impl Iterator<Item = u64>) -> Vec<u8> {
    values.flat_map(u64::to_ne_bytes).collect()
}

fn as_many_elements_as_are_allowed(job: &Job) {
    let node = job.open(CAPS);
    let limit =
        node.domain.atomic_limit(AtomicClass::Fetch, Datatype::UINT64, AtomicOp::SUM).unwrap();
    let count = limit.min(1 << 16);
    let numbers = |factor: u64| words((0..count as u64).map(|number| number * factor));
    let window = node.window(node.holding(&numbers(2)));
    if job.rank == 0 {
        let (operands, results) = (node.holding(&numbers(3)), node.buffer(8 * count));
        let cut = if node.info.tx.iov_limit > 1 { count / 3 * 8 } else { 0 };
        let halves = |buffer: &Buffer| {
            let parts = [0..cut, cut..8 * count].into_iter().filter(|range| !range.is_empty());
            parts.map(|range| buffer.part(range)).collect::<Vec<_>>()
        };
        let update = Update::new(AtomicOp::SUM, Datatype::UINT64, halves(&operands))
            .fetching(halves(&results));
        node.done(node.to(1).atomic(&update, &[window.of[1].at(0, 8 * count)]));
        assert!(results.bytes() == numbers(2));
        if count == limit {
            let long = node.buffer(8 * limit + 8);
            let update = Update::new(AtomicOp::SUM, Datatype::UINT64, &long).fetching(&long);
            assert_ne!(
                refusal(node.to(1).try_atomic(&update, &[window.of[1].at(0, long.len)])),
                Errno::EAGAIN
            );
        }
    }
    node.barrier();
    assert!(job.rank == 0 || window.buffer.bytes() == numbers(5));
}

/// Additions and multiplications do not commute, so the result shows their order.
fn injected_and_in_order(job: &Job) {
    let node = job.open(Wish::new(CAPS).ordered(Order::ATOMIC_WAW | Order::ATOMIC_RAW));
    let window = node.window(node.buffer(8));
    if job.rank == 0 {
        let (operand, remote, mut expected) = (node.buffer(8), [window.of[1].at(0, 8)], 0u64);
        // Either makes the result depend on the order.
        let multiplies =
            node.domain.atomic_limit(AtomicClass::Base, Datatype::UINT64, AtomicOp::PROD).is_ok();
        for step in 1..=501u64 {
            operand.write(0, &(2 * step + 1).to_ne_bytes());
            let (op, next) = match step % 2 {
                0 if multiplies => (AtomicOp::PROD, expected.wrapping_mul(2 * step + 1)),
                0 => (AtomicOp::WRITE, 2 * step + 1),
                _ => (AtomicOp::SUM, expected.wrapping_add(2 * step + 1)),
            };
            let post = node.to(1).flags(Flags::INJECT | Flags::SILENT);
            node.forget(post.atomic(&Update::new(op, Datatype::UINT64, &operand), &remote));
            expected = next;
        }
        let read = Update::new(
            AtomicOp::READ,
            Datatype::UINT64,
            Span(Segment { base: std::ptr::null_mut(), len: 8 }, Descriptor(0)),
        );
        node.done(node.to(1).atomic(&read.fetching(&operand), &remote));
        assert_eq!(operand.word(0), expected);
    }
    node.barrier();
}

fn a_read_does_not_see_a_later_sum(job: &Job) {
    let node = job.open(Wish::new(CAPS).ordered(Order::RAR));
    let (one, old) = (node.holding(&1u64.to_ne_bytes()), node.buffer(8));
    let sum = Update::new(AtomicOp::SUM, Datatype::UINT64, &one).fetching(&old);
    for len in [8, KIB, KIB + 8, 8 * KIB, 256 * KIB] {
        let (window, seen) = (node.window(node.holding(&vec![0; len])), node.buffer(len));
        for round in 0..5 {
            let read = node.to(0).read(&seen, &[window.of[0].at(0, len)]);
            node.all_done([node.to(0).atomic(&sum, &[window.of[0].at(len - 8, 8)]), read]);
            assert_eq!((seen.word(len / 8 - 1), old.word(0)), (round, round), "{len} bytes");
        }
    }
}

fn unsupported_pairs_change_nothing(job: &Job) {
    let node = job.open(CAPS);
    let (window, operand) = (node.window(node.buffer(8)), node.payload(1, 8));
    for (op, datatype) in [
        (AtomicOp::BOR, Datatype::DOUBLE),
        (AtomicOp::MAX, Datatype::FLOAT_COMPLEX),
        (AtomicOp::CSWAP, Datatype::UINT64),
        (AtomicOp::SUM, Datatype(99)),
        (AtomicOp(99), Datatype::UINT64),
    ] {
        assert_eq!(
            refusal(node.domain.atomic_limit(AtomicClass::Base, datatype, op)),
            Errno::EOPNOTSUPP
        );
        let post = node.to(job.other()).flags(DELIVERED);
        match post
            .try_atomic(&Update::new(op, datatype, &operand), &[window.of[job.other()].at(0, 8)])
        {
            Ok(accepted) => _ = node.failed(accepted),
            Err(error) => assert_ne!(error.errno(), Errno::EAGAIN),
        }
    }
    node.greet(job.other());
    window.buffer.untouched(0..8);
}

fn contended_additions_are_all_seen(job: &Job) {
    let (node, count) = (job.open(CAPS), 400);
    let window = node.window(node.buffer(8));
    let (one, tickets) = (node.holding(&1u64.to_ne_bytes()), node.buffer(8 * count));
    node.all_done((0..count).map(|at| {
        let update = Update::new(AtomicOp::SUM, Datatype::UINT64, &one);
        node.to(0)
            .atomic(&update.fetching(tickets.part(8 * at..8 * at + 8)), &[window.of[0].at(0, 8)])
    }));
    let all = node.swap(&tickets.bytes()).concat();
    let mut all: Vec<u64> = all.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    all.sort();
    assert!(all.into_iter().eq(0..(job.size * count) as u64), "a ticket was given out twice");
    assert!(job.rank > 0 || window.buffer.word(0) == (job.size * count) as u64);
}

/// A count that is read and written in separate steps stays right under a compare-and-swap lock.
fn a_lock_excludes(job: &Job) {
    let (node, rounds) = (job.open(CAPS), 25);
    let window = node.window(node.buffer(16));
    let (lock, count) = ([window.of[0].at(0, 8)], [window.of[0].at(8, 8)]);
    let (free, ours, seen) =
        (node.buffer(8), node.holding(&(job.rank + 1).to_ne_bytes()), node.buffer(8));
    let swap = |from: &Buffer, to: &Buffer| {
        let update = Update::new(AtomicOp::CSWAP, Datatype::UINT64, to).comparing(from, &seen);
        node.done(node.to(0).atomic(&update, &lock));
        seen.word(0) == from.word(0)
    };
    for _ in 0..rounds {
        node.until("lock", || swap(&free, &ours).then_some(()));
        node.done(node.to(0).read(&seen, &count));
        seen.write(0, &(seen.word(0) + 1).to_ne_bytes());
        node.done(node.to(0).flags(DELIVERED).write(&seen, &count));
        assert!(swap(&ours, &free), "another rank took the lock");
    }
    node.barrier();
    assert!(job.rank > 0 || window.buffer.word(1) == rounds * job.size as u64);
}

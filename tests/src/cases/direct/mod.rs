//! What must stay true where reads and writes go beside the stream, without the target's processor.
//!
//! No case can choose that path, so each gives it every chance: lengths on both sides of its
//! thresholds, regions that have been used before, and a target that stays away. Rank 0 is the
//! initiator.

mod absence;
mod failures;
mod order;

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    [failures::cases(), order::cases(), absence::cases()].concat()
}

const CAPS: Caps = Caps::MSG.union(Caps::RMA);
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

/// Longer than an inject, so that it waits for the direct path where a shorter one would not.
const PATIENT: usize = 8 * KIB;

/// A word, the longest inject, one frame, and a payload that goes in pieces.
fn sizes(node: &Node) -> Vec<usize> {
    [8, 4 * KIB, 64 * KIB, MIB + PATIENT].into_iter().filter(|&len| node.carries(len)).collect()
}

fn longest(node: &Node) -> usize {
    sizes(node).pop().unwrap()
}

/// An endpoint whose link to the other rank is up, and has nothing unanswered.
fn linked<'a>(job: &'a Job, wish: impl Into<Wish>) -> Node<'a> {
    let node = job.open(wish);
    match job.rank {
        0 => node.to(1).flags(DELIVERED).give(0, 8),
        _ => _ = node.any().get(0, 8),
    }
    node.barrier();
    node
}

/// Runs the steps with a target that polls while it waits, and then with one that does not.
fn polling_and_absent(job: &Job, wish: impl Into<Wish>, steps: impl Fn(&Node)) {
    let mut node = linked(job, wish);
    steps(&node);
    node.is_absent = job.rank == 1;
    node.barrier();
    if node.is_absent {
        eprintln!("the target is now absent");
    }
    steps(&node);
}

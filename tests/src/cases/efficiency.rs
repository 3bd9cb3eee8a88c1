//! What the steady data path does not do: allocate, or on shm call the kernel.
//!
//! One thread drives both endpoints, and calls them directly since the harness itself allocates.

use std::mem::MaybeUninit;

use crate::harness::buffer::{REMOTE, Remote};
use crate::harness::costs::{
    allocations, count_system_calls, explain_next_allocation, system_calls,
};
use crate::harness::post::Local;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(nothing_is_allocated, Rdm, ranks: 1),
        case!(the_kernel_is_not_called, Rdm, ranks: 1, only: Some("shm")),
    ]
}

/// Reads both queues until they have given at least that many entries, and says how many.
fn drain(nodes: &[Node; 2], least: usize) -> usize {
    let (mut entries, start, mut count) = ([MaybeUninit::uninit(); 8], Instant::now(), 0);
    while count < least {
        for node in nodes {
            count += node.queue.read(&mut entries, &mut []).unwrap().len();
        }
        assert!(start.elapsed() < nodes[0].job.options.patience, "completions are missing");
    }
    count
}

/// An inject, a send, a write and a read; the receives are posted first or last by turns.
fn round(nodes: &[Node; 2], local: &[Local; 2], remote: Remote, number: usize) {
    let [(ours, from), (theirs, into)] = [0, 1].map(|at| (&nodes[at], &local[at]));
    let (peer, context) = (ours.with(PeerId(0)), Context(8));
    let remote = [remote.at(0, from.buffers().total())];
    // SAFETY: the buffers outlive the endpoints' use of them, which `drain` waits for.
    unsafe {
        let post =
            |tag| theirs.endpoint.recv(&theirs.any().tag(tag).message(into, context)).unwrap();
        post(number as u64 % 2);
        peer.tag(0).try_inject(&[1; 8]).unwrap();
        ours.endpoint.send(&peer.tag(1).message(from, context)).unwrap();
        let early = drain(nodes, 1);
        post(1 - number as u64 % 2);
        drain(nodes, 3 - early);
        ours.endpoint
            .write(&peer.flags(Flags::DELIVERY_COMPLETE).rma(from, &remote, context))
            .unwrap();
        drain(nodes, 1);
        ours.endpoint.read(&peer.rma(from, &remote, context)).unwrap();
        drain(nodes, 1);
    }
}

/// The least that a counter grows in a batch of rounds. Tables grow in the first batches, and a
/// thread that was off its core for long has to take its worker back from the service thread.
fn least_cost(job: &Job, len: usize, enough: usize, counter: fn() -> usize) -> usize {
    if std::env::var_os("FI_HOOK").is_some() || job.options.memory != ["host"] {
        job.skip("hooks and device memory have costs of their own");
    }
    let nodes = [(); 2].map(|()| job.alone(Caps::TAGGED | Caps::RMA));
    for at in 0..2 {
        assert_eq!(nodes[at].insert(&nodes[1 - at].address()), PeerId(0));
    }
    let buffers = [nodes[0].payload(1, len), nodes[1].buffer(len), nodes[1].buffer(len)];
    let region = nodes[1].register(&nodes[1].request(&[buffers[2].all().0], REMOTE));
    let remote = nodes[1].remote(buffers[2].all(), &region);
    let local = [Local::from(&buffers[0]), Local::from(&buffers[1])];
    let (mut least, start) = (usize::MAX, Instant::now());
    loop {
        // Bounded by time, not by a count: a busy spell of the machine can outlast many batches.
        let last = start.elapsed() > job.options.patience / 2;
        if last {
            explain_next_allocation();
        }
        let before = counter();
        (0..40).for_each(|number| round(&nodes, &local, remote, number));
        least = least.min(counter() - before);
        if least <= enough || last {
            break;
        }
    }
    buffers[2].holds(1);
    least
}

fn nothing_is_allocated(job: &Job) {
    let before = allocations();
    drop(std::hint::black_box(Box::new(1)));
    assert_eq!(allocations(), before + 1, "allocations are not being counted");
    for len in [8, 4 * KIB, ANNOUNCED] {
        let allowed = match job.target.provider {
            // Each long message is registered with tcp, which caches nothing.
            "tcp;ofi_rxm" if len > 128 * KIB => 2 * 40,
            _ => 0,
        };
        let least = least_cost(job, len, allowed, allocations);
        assert!(least <= allowed, "{least} allocations in 40 rounds of {len} bytes");
    }
}

fn the_kernel_is_not_called(job: &Job) {
    // The service thread starts first, or it would inherit the filter.
    let _first = job.alone(Caps::TAGGED);
    count_system_calls().unwrap_or_else(|error| job.skip(format_args!("seccomp: {error}")));
    let before = system_calls();
    let _ = rustix::process::getppid();
    assert_eq!(system_calls(), before + 1, "system calls are not being counted");
    for len in [8, 4 * KIB] {
        assert_eq!(
            least_cost(job, len, 0, system_calls),
            0,
            "system calls in 40 rounds of {len} bytes"
        );
    }
}

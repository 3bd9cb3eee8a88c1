//! Changing what all endpoints share, the address vector and the regions, while they transfer.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::traffic::Traffic;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_number_given_out_again_is_new_to_every_endpoint, Rdm),
        case!(regions_come_and_go_beside_traffic, Rdm),
        case!(closing_a_region_ends_access_through_every_endpoint, Rdm),
    ]
}

const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

/// Rank 0 has one of two addresses in its vector at a time, and two of its endpoints send there.
fn a_number_given_out_again_is_new_to_every_endpoint(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED).threaded());
    let seats = [(); 4].map(|()| node.seat(&[]));
    let targets = [(); 2].map(|()| node.sibling(&node.info, &[]));
    let addresses = targets.each_ref().map(|it| node.swap(&it.address().unwrap()).remove(1));
    let second = Node::at(job, &seats[3]);
    Traffic::around(&node, &seats, |_| {
        for round in 0..12 {
            if job.rank == 1 {
                (0..2).for_each(|_| _ = node.any().via(&targets[round % 2]).tag(0).get(round, 100));
                continue;
            }
            let peer = node.insert(&addresses[round % 2]);
            assert_eq!(*node.vector().lookup(peer).unwrap(), *addresses[round % 2]);
            node.with(peer).tag(0).flags(DELIVERED).give(round, 100);
            second.with(peer).tag(0).flags(DELIVERED).give(round, 100);
            node.vector().remove(peer).unwrap();
            refusal(node.with(peer).tag(0).try_inject(&[]));
            refusal(second.with(peer).tag(0).try_inject(&[]));
        }
    });
}

/// Each region is reached through all the busy endpoints, and through none once it has closed.
fn regions_come_and_go_beside_traffic(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED | Caps::RMA).threaded());
    let seats = [(); 3].map(|()| node.seat(&[]));
    let posts = seats.each_ref().map(|seat| node.with(seat.peers[job.other()]));
    Traffic::around(&node, &seats, |_| {
        for (seed, len) in [8, 40 * KIB, 8, 40 * KIB].into_iter().enumerate() {
            let mut window = node.window(node.payload(seed, len));
            let remote = [window.of[job.other()].at(0, len)];
            for post in posts {
                let back = node.buffer(len);
                node.done(post.read(&back, &remote));
                back.holds(seed);
            }
            node.barrier();
            window.region = None;
            node.barrier();
            for post in posts {
                let back = node.buffer(len);
                node.failed(post.read(&back, &remote));
                back.untouched(0..len);
            }
        }
    });
}

/// Three threads of rank 0 write without a pause, each through an endpoint that a thread of rank 1
/// polls. Rank 1 closes the region, and at once fills it with other bytes.
fn closing_a_region_ends_access_through_every_endpoint(job: &Job) {
    let node = job.open(Wish::new(Caps::RMA).threaded());
    let seats = [(); 3].map(|()| node.seat(&[]));
    for len in [8, 40 * KIB, ANNOUNCED].into_iter().filter(|&len| node.carries(len)) {
        let mut window = node.window(node.buffer(seats.len() * len));
        let (remote, is_over) = (window.of[1], AtomicBool::new(false));
        let work = |at: usize| {
            let node = Node::at(job, &seats[at]);
            if job.rank == 1 {
                return node.until("end of the writes", || is_over.load(Relaxed).then_some(()));
            }
            let out = node.payload(at, len);
            let write = || node.to(1).flags(DELIVERED).write(&out, &[remote.at(at * len, len)]);
            let is_refused = || [write(), write()].map(|op| node.outcome(op).is_err())[1];
            node.until("refusal", || is_refused().then_some(()));
        };
        std::thread::scope(|scope| {
            (0..seats.len()).for_each(|at| _ = scope.spawn(move || work(at)));
            if job.rank == 1 {
                for at in 0..seats.len() {
                    let (part, whole) = (at * len..(at + 1) * len, pattern(at, len));
                    job.until("write", || {
                        (window.buffer.read(part.clone()) == whole).then_some(())
                    });
                }
                window.region = None;
                window.buffer.fill(0..window.buffer.len, 9);
                job.hear(0);
                is_over.store(true, Relaxed);
                window.buffer.holds(9);
            }
        });
        if job.rank == 0 {
            job.tell(1, &[]);
        }
    }
    node.barrier();
}

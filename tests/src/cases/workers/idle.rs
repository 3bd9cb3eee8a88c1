//! Endpoints that nobody attends to: one whose queue is not read, and many without traffic.

use super::traffic::{MANNERS, Manner, Waiter};
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(waiting_on_one_queue_moves_the_other_endpoint, Rdm, ranks: 1, waits: true),
        case!(each_of_many_idle_endpoints_answers_and_posts, Rdm),
    ]
}

/// One thread has both ends of a transfer, and waits for one of them first.
fn waiting_on_one_queue_moves_the_other_endpoint(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let len = job.options.largest.min(2 * MIB);
    for (seed, manner) in MANNERS.into_iter().enumerate() {
        let seats = [(); 2].map(|()| node.seat(&[]));
        let ends = seats.each_ref().map(|seat| Node::at(job, seat));
        let waiters = ends.each_ref().map(|end| Waiter::new(end, manner));
        for first in 0..2 {
            let (out, back) = (ends[0].payload(seed, len), ends[1].buffer(len));
            let post = ends[0].with(seats[1].peers[0]).flags(Flags::DELIVERY_COMPLETE);
            let ops = [post.tag(0).send(&out), ends[1].any().tag(0).recv(&back)];
            waiters[first].done(ops[first]);
            back.holds(seed);
            waiters[1 - first].done(ops[1 - first]);
        }
    }
}

/// Rank 1 has the crowd, on one queue. It polls that in vain before each member's turn.
fn each_of_many_idle_endpoints_answers_and_posts(job: &Job) {
    const CROWD: usize = 24;
    let node = job.open(Wish::new(Caps::TAGGED | Caps::SOURCE).waiting(WaitObject::FD));
    let crowd = [(); CROWD].map(|()| node.sibling(&node.info, &[]));
    let members = crowd.each_ref().map(|member| node.introduce(member)[1]);
    let waiters = [Manner::Polls, Manner::Sleeps].map(|manner| Waiter::new(&node, manner));
    let idle = || (0..600).for_each(|_| node.progress());
    // The first round makes the links, which the second finds idle.
    for (seed, at) in (0..CROWD).chain(0..CROWD).enumerate() {
        let len = if seed % 5 == 4 { ANNOUNCED.min(job.options.largest) } else { 8 };
        if job.rank == 0 {
            node.hear(1);
            node.with(members[at]).tag(0).give(seed, len);
            continue;
        }
        let buffer = node.buffer(len);
        let receive = node.any().via(&crowd[at]).tag(0).recv(&buffer);
        idle();
        job.tell(0, &[]);
        waiters[at % 2].done(receive);
        buffer.holds(seed);
    }
    for at in 0..CROWD {
        let len = [8, ANNOUNCED.min(job.options.largest)][at % 2];
        if job.rank == 0 {
            assert_eq!(node.any().tag(1).get(at, len).1, members[at]);
        } else {
            idle();
            node.to(0).via(&crowd[at]).tag(1).flags(Flags::DELIVERY_COMPLETE).give(at, len);
        }
    }
    node.barrier();
}

//! Tying endpoints together that are in use: three carry traffic, and two have a thread asleep.

use super::traffic::{Manner, Traffic, Waiter};
use crate::harness::post::Local;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_endpoint_binds_two_queues_in_use, Rdm),
        case!(one_endpoints_counter_triggers_another, Rdm),
        case!(a_region_counts_accesses_through_every_endpoint, Rdm),
    ]
}

const SEATS: usize = 5;
const BUSY: usize = 3;
const WAKE: u64 = 2;

struct Scene<'a> {
    node: &'a Node<'a>,
    seats: &'a [Seat],
    /// Of each seat's receives.
    counters: &'a [Arc<dyn Counter>],
    traffic: &'a Traffic,
}

fn counter(node: &Node) -> Arc<dyn Counter> {
    let counter = node.domain.clone().counter(CounterEvents::COMP, WaitObject::UNSPEC);
    counter.unwrap_or_else(|error| node.job.lacks(error))
}

/// The sleepers went to sleep before `join`, and a message after it must wake them.
fn join_in_use(job: &Job, caps: Caps, join: fn(&Scene)) {
    let node = &job.open(Wish::new(Caps::TAGGED | caps).threaded());
    let counters = &[(); SEATS].map(|()| counter(node));
    let seats =
        &counters.each_ref().map(|it| node.seat(&[(Resource::Counter(it.clone()), Bind::RECV)]));
    std::thread::scope(|scope| {
        for (at, manner) in [(BUSY, Manner::Sleeps), (BUSY + 1, Manner::Watches)] {
            scope.spawn(move || {
                let node = Node::at(job, &seats[at]);
                let buffer = node.buffer(100);
                Waiter::new(&node, manner).done(node.any().tag(WAKE).recv(&buffer));
                buffer.holds(at);
            });
        }
        Traffic::around(node, seats, |traffic| {
            std::thread::sleep(millis(20));
            join(&Scene { node, seats, counters, traffic });
        });
        for (at, seat) in seats.iter().enumerate().skip(BUSY) {
            node.with(seat.peers[job.other()])
                .tag(WAKE)
                .flags(Flags::DELIVERY_COMPLETE)
                .give(at, 100);
        }
    });
    assert!(counters[BUSY..].iter().all(|counter| counter.read() == 1));
    node.barrier();
}

/// Pairs of seats, whose joins go from two single ones to two groups.
const PAIRS: [(usize, usize); 4] = [(0, 3), (1, 4), (2, 1), (0, 2)];

fn an_endpoint_binds_two_queues_in_use(job: &Job) {
    join_in_use(job, Caps::empty(), |&Scene { node, seats, traffic, .. }| {
        for (seed, (sends, receives)) in PAIRS.into_iter().enumerate() {
            let queue = |at: usize| Resource::CompletionQueue(seats[at].queue.clone());
            let bound = [(queue(sends), Bind::SEND), (queue(receives), Bind::RECV)];
            let endpoint = node.endpoint_with(&node.info, &bound);
            node.to(node.job.other()).via(&endpoint).tag(0).inject(&pattern(seed, 8));
            node.any().tag(0).get(seed, 8);
            traffic.goes_on(node.job);
            node.barrier();
        }
    });
}

fn one_endpoints_counter_triggers_another(job: &Job) {
    join_in_use(job, Caps::TRIGGER, |&Scene { node, seats, counters, .. }| {
        let sent = counter(node);
        for (seed, (counts, sends)) in PAIRS.into_iter().enumerate() {
            let (out, id) = (node.payload(seed, 1000), node.expect(false));
            let (local, trigger) = (Local::from(&out), &counters[counts]);
            let send = Operation::Send(node.to(node.job.other()).tag(0).message(&local, id.0));
            let threshold = trigger.read() + 2;
            let work = Work::Queued(&seats[sends].endpoint, send, Some(&sent));
            // SAFETY: the buffer stays until the send has been counted.
            unsafe { node.domain.defer(&Deferred { id: id.0, trigger, threshold, work }) }.unwrap();
            node.any().tag(0).get(seed, 1000);
            sent.wait(seed as u64 + 1, Some(node.job.options.patience)).unwrap();
            assert!(trigger.read() >= threshold, "it was sent too early");
            node.forget(id);
        }
        assert_eq!((sent.read(), sent.read_errors()), (PAIRS.len() as u64, 0));
    });
}

/// Every endpoint has served the region before it gets its counter.
fn a_region_counts_accesses_through_every_endpoint(job: &Job) {
    join_in_use(job, Caps::RMA | Caps::RMA_EVENT, |&Scene { node, seats, .. }| {
        const LEN: usize = 5000;
        let (written, other) = (counter(node), node.job.other());
        let window = node.window(node.buffer(SEATS * LEN));
        let write_through_each = |round: usize| {
            for (at, seat) in seats.iter().enumerate() {
                let post = node.with(seat.peers[other]).flags(Flags::DELIVERY_COMPLETE);
                let out = node.payload(round * SEATS + at, LEN);
                node.done(post.write(&out, &[window.of[other].at(at * LEN, LEN)]));
            }
        };
        write_through_each(0);
        node.barrier();
        let region = window.region.as_ref().unwrap();
        region.bind(Resource::Counter(written.clone()), Bind::REMOTE_WRITE).unwrap();
        region.enable().unwrap();
        node.barrier();
        write_through_each(1);
        written.wait(SEATS as u64, Some(node.job.options.patience)).unwrap();
        (0..SEATS).for_each(|at| window.buffer.check(at * LEN..(at + 1) * LEN, SEATS + at));
        node.barrier();
        assert_eq!(written.read(), SEATS as u64);
    });
}

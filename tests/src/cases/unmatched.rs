//! Messages that wait for their receives hold up nothing while memory lasts.

use crate::harness::prelude::*;
use crate::harness::process::set_env;

pub fn cases() -> Vec<Case> {
    vec![
        case!(sends_that_await_their_match_block_no_other, Rdm),
        case!(head_to_head_sends_end, Rdm),
        case!(head_to_head_sends_end_for_sleepers, Rdm),
        case!(a_receive_may_come_while_a_payload_is_staged, Rdm),
        case!(a_match_is_not_reported_early, Rdm),
        case!(a_payload_past_the_budget_stays_with_its_sender, Rdm),
        case!(a_deep_backlog_is_kept, Rdm, only: Some("shm")),
        case!(a_sender_that_is_held_back_warns, Rdm, only: Some("shm")),
    ]
}

fn sends_that_await_their_match_block_no_other(job: &Job) {
    const COUNT: usize = 4200;
    let node = job.open(Caps::TAGGED);
    if node.info.tx.size <= COUNT {
        job.skip("its queue is shorter");
    }
    node.greet(job.other());
    let buffer = node.payload(0, 8);
    if job.rank == 0 {
        let to = node.to(1).tag(0).flags(Flags::MATCH_COMPLETE | Flags::DELIVERY_COMPLETE);
        let sends: Vec<_> = (0..COUNT).map(|_| to.send(&buffer)).collect();
        node.to(1).tag(1).flags(Flags::DELIVERY_COMPLETE).give(1, 64);
        node.all_done(sends);
    } else {
        node.any().tag(1).get(1, 64);
        node.all_done((0..COUNT).map(|_| node.any().tag(0).recv(&buffer)).collect::<Vec<_>>());
    }
}

fn head_to_head_sends_end(job: &Job) {
    let node = job.open(Caps::TAGGED);
    for len in [ANNOUNCED, ANNOUNCED + MIB + 1] {
        node.to(job.other()).tag(0).give(len + job.rank, len);
        node.any().tag(0).get(len + job.other(), len);
    }
}

fn head_to_head_sends_end_for_sleepers(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED).waiting(WaitObject::UNSPEC));
    node.greet(job.other());
    // The announcement finds the other rank in a sleep that nothing else ends.
    let buffer = node.payload(job.rank, ANNOUNCED);
    let to = node.to(job.other()).tag(0);
    if job.rank == 0 {
        node.linger(millis(100));
        node.done(to.send(&buffer));
        node.to(1).tag(1).give(0, 8);
    } else {
        let room = node.buffer(8);
        let last = node.any().tag(1).recv(&room);
        node.queue.wait(1, Some(millis(20_000))).unwrap();
        node.done(last);
        node.any().tag(0).get(0, ANNOUNCED);
    }
    node.barrier();
}

/// The sender stays out of the library, and the receives come at ever later times.
fn a_receive_may_come_while_a_payload_is_staged(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let len = if node.carries(16 * MIB) { 16 * MIB } else { ANNOUNCED };
    node.greet(job.other());
    for (round, delay) in [20, 60, 100, 140].into_iter().enumerate() {
        if job.rank == 0 {
            let buffer = node.payload(round, len);
            let sends = [0, 1, 2].map(|tag| node.to(1).tag(tag).send(&buffer));
            job.hear(1);
            node.all_done(sends);
        } else {
            node.linger(millis(delay));
            let (whole, short) = (node.buffer(len), node.buffer(100));
            let receives = [node.any().tag(0).recv(&whole), node.any().tag(1).recv(&short)];
            job.tell(0, &[]);
            assert_eq!(node.done(receives[0]).len, len);
            assert_eq!(node.failed(receives[1]).overflow, len - 100);
            whole.holds(round);
            short.holds(round);
            node.until("message to discard", || {
                node.outcome(node.any().tag(2).flags(Flags::PEEK | Flags::DISCARD).recv(())).ok()
            });
        }
        node.barrier();
    }
}

fn stays_pending(job: &Job, len: usize, flags: Flags) {
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    if job.rank == 0 {
        let buffer = node.payload(0, len);
        let send = node.to(1).tag(0).flags(flags).send(&buffer);
        node.linger(millis(300));
        assert!(node.pending(send));
        job.tell(1, &[]);
        node.done(send);
    } else {
        node.hear(0);
        node.any().tag(0).get(0, len);
    }
}

fn a_match_is_not_reported_early(job: &Job) {
    stays_pending(job, ANNOUNCED, Flags::MATCH_COMPLETE);
}

fn a_payload_past_the_budget_stays_with_its_sender(job: &Job) {
    set_env("FI_UNEXPECTED_MEMORY", "1m");
    stays_pending(job, ANNOUNCED.max(MIB), Flags::empty());
}

fn a_deep_backlog_is_kept(job: &Job) {
    const BATCH: usize = 50_000;
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    for batch in 0..20 {
        if job.rank == 0 {
            (0..BATCH).for_each(|_| node.to(1).tag(0).inject(&[0; 8]));
            node.to(1).tag(1).give(batch, 8);
        } else {
            node.any().tag(1).get(batch, 8);
        }
    }
}

fn a_sender_that_is_held_back_warns(job: &Job) {
    set_env("FI_UNEXPECTED_MEMORY", "1m");
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    if job.rank == 0 {
        let warnings = || job.log().matches("FI_UNEXPECTED_MEMORY allows it (4096 here)").count();
        let flood = || while node.to(1).tag(0).try_inject(&[]).is_ok() {};
        let start = Instant::now();
        node.until("warning", || (flood(), warnings()).1.checked_sub(1));
        assert!(start.elapsed() >= millis(3000));
        flood();
        assert_eq!(warnings(), 1);
    }
    node.barrier();
}

//! Waiting without polling, and progress while the application is away.

use rustix::event::{PollFd, PollFlags, poll};

use crate::harness::post::Update;
use crate::harness::prelude::*;
use crate::harness::process::processor_time;

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_idle_wait_costs_under_one_percent, All, waits: true),
        case!(transfers_wake_both_sides, Reliable),
        case!(the_descriptor_wakes_poll, All),
        case!(no_wake_is_lost, Reliable),
        case!(a_signal_wakes, All),
        case!(a_counter_wakes, Rdm),
        case!(a_sleeping_target_serves_rma, Reliable),
        case!(an_inject_arrives_although_its_sender_sleeps, Reliable),
        case!(manual_progress_leaves_buffers_alone, Rdm),
    ]
}

/// Waits for an operation by sleeping in the library, or else in `poll`.
#[track_caller]
fn sleep_for(node: &Node, op: Op, by_descriptor: bool) -> Completion {
    let patience = node.job.options.patience;
    loop {
        node.progress();
        if let Some(outcome) = node.take(op) {
            return outcome.unwrap().0;
        }
        if !by_descriptor {
            node.queue.wait(1, Some(patience)).expect("nothing woke the sleeper");
        } else if let Err(error) = node.queue.try_wait() {
            assert_eq!(error.errno(), Errno::EAGAIN);
        } else {
            let descriptor = node.queue.descriptor().unwrap();
            let ready = poll(
                &mut [PollFd::new(&descriptor, PollFlags::IN)],
                Some(&patience.try_into().unwrap()),
            );
            assert_eq!(ready, Ok(1), "nothing woke the sleeper");
        }
    }
}

fn greet(node: &Node) {
    let buffer = node.buffer(8);
    let receive = node.any().recv(&buffer);
    node.barrier();
    node.to(node.job.other()).give(0, 8);
    node.done(receive);
    node.barrier();
}

fn an_idle_wait_costs_under_one_percent(job: &Job) {
    let wish = Wish::new(Caps::MSG).waiting(WaitObject::UNSPEC);
    let progress = [Progress::MANUAL, Progress::AUTO][job.rank];
    let node = job.open(wish.with(|wish| wish.hints.domain.progress = progress));
    greet(&node);
    assert_eq!(refusal(node.queue.wait(1, Some(millis(150)))), Errno::ETIMEDOUT);
    let (start, before, time) = (Instant::now(), processor_time(), millis(600));
    assert_eq!(refusal(node.queue.wait(1, Some(time))), Errno::ETIMEDOUT);
    let used = processor_time() - before;
    assert!(start.elapsed() >= time, "it woke early");
    // An emulator, which is what the patience is raised for, makes each wake cost more.
    let allowed = time / 100 * job.options.patience.as_secs().div_ceil(20) as u32;
    assert!(used < allowed, "it used {used:?} in {time:?}");
}

fn exchange_asleep(job: &Job, wait: WaitObject) {
    let node = job.open(Wish::new(Caps::MSG).waiting(wait));
    for len in node.few_sizes() {
        let buffer = if job.rank == 0 { node.payload(len, len) } else { node.buffer(len) };
        let op = if job.rank == 0 {
            node.hear(1);
            std::thread::sleep(millis(10));
            node.to(1).send(&buffer)
        } else {
            let receive = node.any().recv(&buffer);
            job.tell(0, &[]);
            receive
        };
        sleep_for(&node, op, wait == WaitObject::FD);
        buffer.holds(len);
    }
}

fn transfers_wake_both_sides(job: &Job) {
    exchange_asleep(job, WaitObject::UNSPEC);
}

fn the_descriptor_wakes_poll(job: &Job) {
    exchange_asleep(job, WaitObject::FD);
}

/// Each reply races with the other side's going to sleep.
fn no_wake_is_lost(job: &Job) {
    let node = job.open(Wish::new(Caps::MSG).waiting(WaitObject::FD));
    let buffer = node.buffer(8);
    for round in 0..600u64 {
        if round as usize % 2 == job.rank {
            buffer.write(0, &round.to_ne_bytes());
            sleep_for(&node, node.to(job.other()).send(&buffer), round % 8 < 4);
        } else {
            sleep_for(&node, node.any().recv(&buffer), round % 8 < 4);
            assert_eq!(buffer.word(0), round);
        }
    }
}

fn a_signal_wakes(job: &Job) {
    let node = job.open(Wish::new(Caps::MSG).waiting(WaitObject::UNSPEC));
    let (queue, patience) = (node.queue.clone(), Some(job.options.patience));
    let signaller = std::thread::spawn(move || {
        std::thread::sleep(millis(20));
        queue.signal().unwrap();
    });
    assert_eq!(refusal(node.queue.wait(1, patience)), Errno::ECANCELED);
    signaller.join().unwrap();
    node.queue.signal().unwrap();
    assert_eq!(refusal(node.queue.wait(1, patience)), Errno::ECANCELED, "a signal is kept");
    assert_eq!(
        refusal(node.queue.wait(1, Some(millis(5)))),
        Errno::ETIMEDOUT,
        "but only for one wait"
    );
}

fn a_counter_wakes(job: &Job) {
    let wish = Wish::new(Caps::RMA | Caps::RMA_EVENT).counting(&[Bind::WRITE, Bind::REMOTE_WRITE]);
    let node = job.open(wish.waiting(WaitObject::UNSPEC));
    let window = node.window(node.buffer(3 * MIB));
    let buffer = node.payload(0, 3 * MIB);
    let mut writes = Vec::new();
    for at in (0..3).filter(|_| job.rank == 0) {
        std::thread::sleep(millis(5));
        writes.push(
            node.to(1)
                .write(buffer.part(at * MIB..(at + 1) * MIB), &[window.of[1].at(at * MIB, MIB)]),
        );
    }
    node.counters[job.rank].wait(3, Some(job.options.patience)).unwrap();
    match job.rank {
        0 => node.all_done(writes),
        _ => window.buffer.holds(0),
    }
    node.barrier();
}

fn a_sleeping_target_serves_rma(job: &Job) {
    let mut wish = Wish::new(Caps::MSG | Caps::RMA | Caps::ATOMIC);
    wish.hints.domain.progress = Progress::AUTO;
    let node = job.open(wish);
    let len = job.options.largest.min(3 * MIB);
    let (window, inbox) = (node.window(node.buffer(len)), node.buffer(len));
    if job.rank == 1 {
        let receive = node.any().recv(&inbox);
        job.tell(0, &[]);
        job.hear(0);
        window.buffer.holds(1);
        inbox.holds(1);
        node.done(receive);
        return;
    }
    node.hear(1);
    let (peer, out, remote) =
        (node.to(1).flags(Flags::DELIVERY_COMPLETE), node.payload(1, len), window.of[1]);
    node.done(peer.write(&out, &[remote.at(0, len)]));
    std::thread::sleep(millis(50));
    node.done(node.to(1).read(&inbox, &[remote.at(0, len)]));
    inbox.holds(1);
    let zero = node.buffer(8);
    let same = Update::new(AtomicOp::SUM, Datatype::UINT64, &zero);
    node.done(node.to(1).atomic(&same.fetching(window.buffer.part(0..8)), &[remote.at(0, 8)]));
    window.buffer.check(0..8, 1);
    node.done(peer.send(&out));
    job.tell(1, &[]);
}

/// The first burst also has to make the connection.
fn an_inject_arrives_although_its_sender_sleeps(job: &Job) {
    let node = job.open(Caps::MSG);
    for _ in 0..2 {
        if job.rank == 0 {
            (0..50).for_each(|seed| node.to(1).inject(&pattern(seed, 8)));
            job.hear(1);
        } else {
            (0..50).for_each(|seed| _ = node.any().get(seed, 8));
            job.tell(0, &[]);
        }
    }
}

fn manual_progress_leaves_buffers_alone(job: &Job) {
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    if job.rank == 0 {
        node.hear(1);
        node.to(1).tag(0).inject(&pattern(0, 8));
        job.tell(1, &[]);
    } else {
        let buffer = node.buffer(8);
        let receive = node.any().tag(0).recv(&buffer);
        job.tell(0, &[]);
        job.hear(0);
        std::thread::sleep(millis(60));
        buffer.untouched(0..8);
        node.done(receive);
        buffer.holds(0);
    }
}

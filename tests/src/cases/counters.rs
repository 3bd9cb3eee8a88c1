//! Counters, and the work that they trigger.

use crate::harness::faults;
use crate::harness::post::{Local, Update};
use crate::harness::prelude::*;
use crate::harness::process::processor_time;

pub fn cases() -> Vec<Case> {
    vec![
        case!(each_kind_is_counted, Rdm),
        case!(bytes_are_counted, Rdm),
        case!(failures_are_counted_apart, Rdm),
        case!(a_region_counts_its_accesses, Rdm),
        case!(a_region_counts_the_atomics_that_modify_it, Rdm, ranks: 1),
        case!(counters_may_be_bound_after_enabling, Rdm),
        case!(a_late_counter_counts_a_peer_that_was_stopped, Rdm, only: Some("shm"), waits: true),
        case!(triggered_sends_wait_for_their_thresholds, Rdm),
        case!(triggered_work_without_room_lets_a_sleeper_sleep, Rdm, only: Some("shm")),
        case!(deferred_work_runs_in_a_chain, Rdm),
        case!(deferred_work_is_withdrawn, Rdm, ranks: 1),
    ]
}

fn counter(node: &Node, events: CounterEvents) -> Arc<dyn Counter> {
    node.domain
        .clone()
        .counter(events, WaitObject::UNSPEC)
        .unwrap_or_else(|error| node.job.lacks(error))
}

/// Waits, driving the domain through the counter alone, until it has exactly that value.
#[track_caller]
fn reaches(job: &Job, counter: &Arc<dyn Counter>, value: u64) {
    job.until(format_args!("count of {value}"), || (counter.read() >= value).then_some(()));
    assert_eq!(counter.read(), value);
}

fn each_kind_is_counted(job: &Job) {
    let kinds =
        [Bind::SEND, Bind::RECV, Bind::WRITE, Bind::READ, Bind::REMOTE_WRITE, Bind::REMOTE_READ];
    let wish =
        Wish::new(Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::RMA_EVENT).counting(&kinds);
    let node = job.open(wish.with(|wish| wish.bind |= Bind::SELECTIVE_COMPLETION));
    let mut expected = [0; 6];
    for len in node.few_sizes() {
        let window = node.window(node.buffer(len));
        let (out, back, old) = (node.payload(len, len), node.buffer(len), node.buffer(8));
        let (peer, remote) = (node.to(job.other()), window.of[job.other()]);
        let keep = Update::new(AtomicOp::BOR, Datatype::UINT64, out.part(0..8));
        let fetched = node.buffer(len);
        peer.tag(1).inject(&[]);
        let ops = [
            peer.tag(0).recv(&back),
            peer.tag(1).recv(()),
            peer.tag(0).send(&out),
            peer.write(&out, &[remote.at(0, len)]),
            peer.flags(Flags::INJECT | Flags::SILENT).write(out.part(0..8), &[remote.at(0, 8)]),
            peer.atomic(&keep, &[remote.at(0, 8)]),
            peer.read(&fetched, &[remote.at(0, len)]),
            peer.atomic(&keep.clone().fetching(&old), &[remote.at(0, 8)]),
        ];
        for op in ops {
            node.forget(op);
        }
        for (at, more) in [2, 2, 3, 2, 3, 2].into_iter().enumerate() {
            expected[at] += more;
            job.until(format_args!("count of {:?}", kinds[at]), || {
                (node.counters[at].read() >= expected[at]).then_some(())
            });
        }
        for buffer in [&back, &fetched, &window.buffer] {
            buffer.holds(len);
        }
        old.check(0..8, len);
        node.barrier();
        assert_eq!(
            node.counters.iter().map(|counter| counter.read()).collect::<Vec<_>>(),
            expected
        );
    }
}

fn bytes_are_counted(job: &Job) {
    let node = job.open(Caps::TAGGED);
    let counters = [(); 2].map(|()| counter(&node, CounterEvents::BYTES));
    let bind = |at: usize, flags| (Resource::Counter(counters[at].clone()), flags);
    let endpoint = node.sibling(&node.info, &[bind(0, Bind::SEND), bind(1, Bind::RECV)]);
    let peer = node.with(node.introduce(&endpoint)[job.other()]).via(&endpoint).tag(0);
    for len in node.few_sizes() {
        match job.rank {
            0 => peer.give(len, len),
            _ => _ = peer.get(len, len),
        }
    }
    reaches(job, &counters[job.rank], node.few_sizes().iter().sum::<usize>() as u64);
    assert_eq!(counters[job.other()].read(), 0);
    node.barrier();
}

fn failures_are_counted_apart(job: &Job) {
    let node =
        job.open(Wish::new(Caps::TAGGED).counting(&[Bind::RECV]).waiting(WaitObject::UNSPEC));
    let (counter, room) = (&node.counters[0], node.buffer(4));
    if job.rank == 0 {
        node.hear(1);
        node.linger(millis(20));
        return node.give(1, 0, 8);
    }
    let receive = node.any().tag(0).recv(&room);
    job.tell(0, &[]);
    assert_eq!(refusal(counter.wait(1, Some(job.options.patience))), Errno::EAVAIL);
    assert_eq!((counter.read(), counter.read_errors()), (0, 1));
    node.failed(receive);

    counter.set(10).and(counter.add(5)).and(counter.add_errors(2)).unwrap();
    assert_eq!((counter.read(), counter.read_errors()), (15, 3));
    counter.set_errors(0).and(counter.wait(15, None)).unwrap();
    assert_eq!(refusal(counter.wait(16, Some(millis(10)))), Errno::ETIMEDOUT);
}

fn a_region_counts_its_accesses(job: &Job) {
    let node = job.open(Caps::RMA | Caps::RMA_EVENT);
    let counter = counter(&node, CounterEvents::COMP);
    let (counted, other) = (node.window(node.buffer(MIB)), node.window(node.buffer(8)));
    let region = counted.region.as_ref().unwrap();
    region
        .bind(Resource::Counter(counter.clone()), Bind::REMOTE_WRITE)
        .and(region.enable())
        .unwrap();
    node.barrier();
    for (round, len) in [8, MIB].into_iter().enumerate() {
        if job.rank == 0 {
            let (peer, buffer) =
                (node.to(1).flags(Flags::DELIVERY_COMPLETE), node.payload(len, len));
            node.done(peer.write(buffer.part(0..8), &[other.of[1].at(0, 8)]));
            node.done(peer.write(&buffer, &[counted.of[1].at(0, len)]));
            node.done(node.to(1).read(&buffer, &[counted.of[1].at(0, len)]));
        } else {
            reaches(job, &counter, round as u64 + 1);
            counted.buffer.check(0..len, len);
        }
        node.barrier();
    }
    assert_eq!(counter.read(), 2 * job.rank as u64);
}

fn a_region_counts_the_atomics_that_modify_it(job: &Job) {
    let node = job.open(Caps::RMA | Caps::ATOMIC | Caps::RMA_EVENT);
    let (counter, window) = (counter(&node, CounterEvents::COMP), node.window(node.buffer(8)));
    let region = window.region.as_ref().unwrap();
    region.bind(Resource::Counter(counter.clone()), Bind::REMOTE_WRITE).unwrap();
    region.enable().unwrap();
    let (one, old) = (node.holding(&1u64.to_ne_bytes()), node.buffer(8));
    let update = |op| Update::new(op, Datatype::UINT64, &one);
    let updates = [
        (update(AtomicOp::SUM).fetching(&old), 1),
        (update(AtomicOp::READ).fetching(&old), 1),
        (update(AtomicOp::CSWAP).comparing(&one, &old), 2),
    ];
    for (update, count) in updates {
        node.done(node.to(0).atomic(&update, &[window.of[0].at(0, 8)]));
        assert_eq!(counter.read(), count);
    }
}

fn counters_may_be_bound_after_enabling(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::RMA | Caps::RMA_EVENT);
    let (window, out) = (node.window(node.buffer(64 * KIB)), node.payload(0, 64 * KIB));
    let exchange = || {
        node.done(node.to(job.other()).write(&out, &[window.of[job.other()].at(0, 64 * KIB)]));
        node.to(job.other()).tag(0).inject(&pattern(0, 8));
        node.any().tag(0).get(0, 8);
    };
    exchange();
    node.barrier();
    let counters = [Bind::SEND, Bind::RECV, Bind::WRITE, Bind::REMOTE_WRITE].map(|kind| {
        let counter = counter(&node, CounterEvents::COMP);
        node.endpoint.bind(Resource::Counter(counter.clone()), kind).unwrap();
        counter
    });
    job.barrier();
    exchange();
    counters.iter().for_each(|counter| reaches(job, counter, 1));
}

/// The peer resumes only after the binding has begun, and writes as soon as that has returned.
fn a_late_counter_counts_a_peer_that_was_stopped(job: &Job) {
    let (node, pids) = (job.open(Caps::RMA | Caps::RMA_EVENT), job.pids());
    let (window, out) = (node.window(node.buffer(64 * KIB)), node.payload(0, 64 * KIB));
    let write = || node.done(node.to(0).write(&out, &[window.of[0].at(0, 64 * KIB)]));
    if job.rank == 1 {
        write();
        job.tell(0, &[]);
        job.hear(0);
        write();
        return node.barrier();
    }
    node.hear(1);
    let counter = counter(&node, CounterEvents::COMP);
    faults::stop(job, pids[1]);
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(millis(3500)), faults::resume(pids[1])));
        node.endpoint.bind(Resource::Counter(counter.clone()), Bind::REMOTE_WRITE).unwrap();
        job.tell(1, &[]);
    });
    node.barrier();
    reaches(job, &counter, 1);
}

#[track_caller]
fn defer(node: &Node, id: Context, trigger: &Arc<dyn Counter>, threshold: u64, work: Work) {
    // SAFETY: the cases keep their buffers until the work has ended.
    unsafe { node.domain.defer(&Deferred { id, trigger, threshold, work }) }.unwrap();
}

fn triggered_sends_wait_for_their_thresholds(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::TRIGGER);
    if job.rank == 1 {
        for seed in [0, 1, 2, 3] {
            node.any().tag(0).get(seed, 1000);
        }
        return;
    }
    let (trigger, buffers) =
        (counter(&node, CounterEvents::COMP), [(); 3].map(|()| node.buffer(1000)));
    let sends = [3, 1, 2].map(|threshold| {
        let (op, local) = (node.expect(false), Local::from(&buffers[threshold - 1]));
        let send = Operation::Send(node.to(1).tag(0).message(&local, op.0));
        defer(&node, op.0, &trigger, threshold as u64, Work::Triggered(&node.endpoint, send));
        op
    });
    node.give(1, 0, 1000);
    node.linger(millis(10));
    assert!(sends.iter().all(|&send| node.pending(send)));
    // The payload is read when the send starts.
    (0..3).for_each(|at| buffers[at].fill(0..1000, at + 1));
    trigger.add(1).unwrap();
    node.done(sends[1]);
    assert!(node.pending(sends[2]));
    trigger.set(5).unwrap();
    node.all_done([sends[2], sends[0]]);
}

fn triggered_work_without_room_lets_a_sleeper_sleep(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED | Caps::TRIGGER).waiting(WaitObject::UNSPEC));
    node.greet(job.other());
    if job.rank == 1 {
        job.hear(0);
        return node.get(1, 0);
    }
    while node.to(1).tag(0).try_inject(&[]).is_ok() {}
    let (trigger, op, nothing) =
        (counter(&node, CounterEvents::COMP), node.expect(false), Local::from(()));
    let send = Operation::Send(node.to(1).tag(1).message(&nothing, op.0));
    defer(&node, op.0, &trigger, 0, Work::Triggered(&node.endpoint, send));
    let before = processor_time();
    assert!(node.queue.wait(1, Some(millis(400))).is_err(), "the send found room");
    let used = processor_time() - before;
    assert!(used < millis(100), "it spun for {used:?}");
    job.tell(1, &[]);
    node.done(op);
}

/// Rank 1 sets all its work up in advance: on a message, write it back, and then say so.
fn deferred_work_runs_in_a_chain(job: &Job) {
    let node =
        job.open(Wish::new(Caps::TAGGED | Caps::RMA | Caps::TRIGGER).counting(&[Bind::RECV]));
    let len = ANNOUNCED;
    let window = node.window(node.buffer(len));
    if job.rank == 0 {
        node.give(1, 5, len);
        node.get(6, 0);
        window.buffer.holds(5);
        return;
    }
    let [written, sent, total] = [(); 3].map(|()| counter(&node, CounterEvents::COMP));
    let ids = [(); 4].map(|()| node.expect(false));
    let (local, nothing, remote) =
        (Local::from(&window.buffer), Local::from(()), [window.of[0].at(0, len)]);
    let write = Operation::Write(node.to(0).rma(&local, &remote, ids[0].0));
    let send =
        Operation::Send(node.to(0).tag(6).flags(Flags::COMPLETION).message(&nothing, ids[1].0));
    defer(
        &node,
        ids[0].0,
        &node.counters[0],
        1,
        Work::Queued(&node.endpoint, write, Some(&written)),
    );
    defer(&node, ids[1].0, &written, 1, Work::Queued(&node.endpoint, send, Some(&sent)));
    defer(&node, ids[2].0, &sent, 1, Work::Set(&total, 40));
    defer(&node, ids[3].0, &total, 40, Work::Add(&total, 2));
    for id in [ids[0], ids[2], ids[3]] {
        node.forget(id);
    }
    node.done(node.any().tag(5).recv(&window.buffer));
    node.done(ids[1]);
    reaches(job, &total, 42);
}

fn deferred_work_is_withdrawn(job: &Job) {
    let node = job.open(Caps::TAGGED | Caps::TRIGGER);
    let [first, second, total] = [(); 3].map(|()| counter(&node, CounterEvents::COMP));
    for (id, trigger) in [(1, &first), (2, &first), (4, &second), (8, &second)] {
        defer(&node, Context(id), trigger, 1, Work::Add(&total, id as u64));
    }
    node.domain.cancel_deferred(Context(1)).unwrap();
    assert_eq!(refusal(node.domain.cancel_deferred(Context(1))), Errno::ENOENT);
    node.domain.flush_deferred(Some(&second)).unwrap();
    second.add(1).and(first.add(1)).unwrap();
    reaches(job, &total, 2);
    defer(&node, Context(16), &first, 1, Work::Add(&total, 16));
    reaches(job, &total, 18);
}

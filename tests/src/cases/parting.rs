//! Closing and exiting: what was reported as sent arrives, and the wait for that is short.
//! Rank 0 is the one that parts.

use super::peers::{give_up_quickly, names, open_link, peer_timeout};
use crate::harness::faults::{await_end, kill, resume, stop};
use crate::harness::prelude::*;
use crate::harness::process::set_env;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_close_loses_nothing, Reliable),
        case!(an_exit_loses_nothing, Reliable),
        case!(completed_sends_outlive_their_process, Reliable),
        case!(a_close_loses_nothing_to_a_receiver_that_sends, Reliable),
        case!(an_exit_loses_nothing_to_a_receiver_that_sends, Reliable),
        case!(completed_sends_reach_a_receiver_that_sends, Reliable),
        case!(announced_injects_are_handed_over, Rdm, only: Some("shm")),
        case!(both_sides_close_at_once, Reliable),
        case!(both_sides_close_on_first_contact, Rdm),
        case!(a_stopped_peer_is_named_and_given_up, Rdm, mortal: true, waits: true),
        case!(an_uncompleted_send_does_not_hold_a_close, Rdm, mortal: true, waits: true),
        case!(time_spent_stopped_does_not_count, Rdm, ranks: 3, waits: true),
        case!(a_closed_endpoint_gives_its_buffers_back, Rdm),
    ]
}

/// The longest inject, and enough of those to pass the byte window.
const INJECT: usize = 4 * KIB;
const BACKLOG: usize = 300;
/// The start of the warning about a loss.
const LOSS: &str = "closing with output";

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Close,
    Exit,
    /// `_exit`, which runs none of the library's code.
    Vanish,
}

/// An endpoint that has a link to the other rank, and does not wait for it when it closes.
fn linked<'a>(job: &'a Job, caps: Caps) -> Node<'a> {
    let mut node = job.open(caps);
    node.lingers = false;
    open_link(&node);
    node.barrier();
    node
}

fn inject_backlog(node: &Node, count: usize) {
    let post = node.to(node.job.other()).tag(0);
    (0..count).for_each(|seed| post.inject(&pattern(seed, INJECT)));
}

fn time_to_close(node: Node) -> Duration {
    let start = Instant::now();
    drop(node);
    start.elapsed()
}

/// The receiver stays out of the library until the sender's process has ended.
fn outlives(job: &Job, way: Way, receiver_sends: bool) {
    const SENDS: usize = 24;
    const WRITTEN: usize = 100;
    let pids = job.pids();
    let node = linked(job, Caps::TAGGED | Caps::RMA | Caps::FENCE);
    let window = node.window(node.buffer(WRITTEN));
    let mut lengths = [8, 1000, 40 * KIB].repeat(SENDS / 3);
    if way != Way::Vanish {
        lengths.extend([[64; BACKLOG], [INJECT; BACKLOG]].concat());
        lengths.push(8);
    }

    if job.rank == 0 {
        job.hear(1);
        let (post, last) = (node.to(1).tag(0), lengths.len() - 1);
        let buffers: Vec<_> = (0..SENDS).map(|seed| node.payload(seed, lengths[seed])).collect();
        node.all_done(buffers.iter().map(|buffer| post.send(buffer)));
        if way != Way::Vanish {
            (SENDS..last).for_each(|seed| post.inject(&pattern(seed, lengths[seed])));
            let injected = Flags::INJECT | Flags::SILENT;
            node.to(1)
                .flags(injected)
                .write(&node.payload(7, WRITTEN), &[window.of[1].at(0, WRITTEN)]);
            post.flags(injected | Flags::FENCE).send(&node.payload(last, lengths[last]));
        }
        job.barrier();
        job.barrier();
        match way {
            Way::Close => drop((buffers, window, node)),
            Way::Exit => std::process::exit(0),
            Way::Vanish => {}
        }
        // SAFETY: ending the process is always safe.
        unsafe { libc::_exit(0) }
    }

    let buffers: Vec<_> = lengths.iter().map(|&len| node.buffer(len)).collect();
    let receive = |buffer| node.any().tag(0).recv(buffer);
    // The end of a connection cancels its receives, so there all are posted beforehand.
    let early = if job.target.kind == EndpointType::MSG { buffers.len() } else { SENDS / 2 };
    let mut receives: Vec<_> = buffers[..early].iter().map(receive).collect();
    let send = || receiver_sends.then(|| node.to(0).tag(1).try_inject(&[0; 64]));
    job.tell(0, &[]);
    job.barrier();
    // The sender never reads this one, and has gone before the next.
    send();
    job.barrier();
    await_end(job, pids[0]);
    if !receiver_sends {
        buffers[..early].iter().for_each(|buffer| buffer.untouched(0..buffer.len));
    }
    send();

    receives.extend(buffers[early..].iter().map(receive));
    for (seed, (op, buffer)) in receives.into_iter().zip(&buffers).enumerate() {
        assert_eq!(node.done(op).len, buffer.len);
        buffer.holds(seed);
    }
    if way != Way::Vanish {
        window.buffer.holds(7);
    }
    if !receiver_sends {
        assert_eq!(node.take_unsolicited(), None);
    }
    assert!(!job.log().contains(LOSS), "a loss was reported");
    // What it sent to the departed rank is not worth the wait of a close.
    // SAFETY: ending the process is always safe.
    unsafe { libc::_exit(0) }
}

fn a_close_loses_nothing(job: &Job) {
    outlives(job, Way::Close, false);
}

fn an_exit_loses_nothing(job: &Job) {
    outlives(job, Way::Exit, false);
}

fn completed_sends_outlive_their_process(job: &Job) {
    outlives(job, Way::Vanish, false);
}

fn a_close_loses_nothing_to_a_receiver_that_sends(job: &Job) {
    outlives(job, Way::Close, true);
}

fn an_exit_loses_nothing_to_a_receiver_that_sends(job: &Job) {
    outlives(job, Way::Exit, true);
}

fn completed_sends_reach_a_receiver_that_sends(job: &Job) {
    outlives(job, Way::Vanish, true);
}

/// The receiver holds more than its budget, so the injects' payload is still with their sender.
fn announced_injects_are_handed_over(job: &Job) {
    if job.options.largest < 64 * MIB {
        job.skip("transfers this long are left out");
    }
    const COUNT: usize = 100;
    set_env("FI_UNEXPECTED_MEMORY", "64m");
    let pids = job.pids();
    let node = linked(job, Caps::TAGGED);
    if job.rank == 0 {
        let ballast = node.buffer(100 * KIB);
        let sends: Vec<_> = (0..700).map(|_| node.to(1).tag(9).send(&ballast)).collect();
        node.to(1).tag(1).flags(Flags::MATCH_COMPLETE).give(1, 8);
        assert!(node.pending(sends[699]), "the receiver took more than its budget");
        job.tell(1, &[]);
        job.hear(1);
        inject_backlog(&node, COUNT);
        return drop(node);
    }
    node.get(1, 8);
    node.hear(0);
    let buffers: Vec<_> = (0..COUNT / 2).map(|_| node.buffer(INJECT)).collect();
    let receives: Vec<_> = buffers.iter().map(|buffer| node.any().tag(0).recv(buffer)).collect();
    job.tell(0, &[]);
    await_end(job, pids[0]);
    buffers.iter().for_each(|buffer| buffer.untouched(0..INJECT));
    node.all_done(receives);
    buffers.iter().enumerate().for_each(|(seed, buffer)| buffer.holds(seed));
    (COUNT / 2..COUNT).for_each(|seed| _ = node.any().tag(0).get(seed, INJECT));
}

/// Neither side ever receives, and each would wait for the other without end.
fn close_together(job: &Job, node: Node) {
    inject_backlog(&node, BACKLOG);
    job.barrier();
    let took = time_to_close(node);
    assert!(took < job.options.patience / 4, "closing took {took:?}");
}

fn both_sides_close_at_once(job: &Job) {
    set_env("FI_PEER_TIMEOUT", "0");
    close_together(job, linked(job, Caps::TAGGED));
}

fn both_sides_close_on_first_contact(job: &Job) {
    set_env("FI_PEER_TIMEOUT", "0");
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    job.barrier();
    close_together(job, node);
}

/// Rank 0's endpoint, once rank 1 is stopped. That rank goes no further.
fn facing_a_stopped_peer<'a>(job: &'a Job) -> (Node<'a>, rustix::process::Pid) {
    let pids = job.pids();
    let node = linked(job, Caps::TAGGED);
    if job.rank == 1 {
        job.tell(0, &[]);
        loop {
            std::thread::park();
        }
    }
    job.hear(1);
    stop(job, pids[1]);
    (node, pids[1])
}

fn a_stopped_peer_is_named_and_given_up(job: &Job) {
    give_up_quickly(job);
    let (node, peer) = facing_a_stopped_peer(job);
    let shown = node.vector().display(&node.vector().lookup(node.peers[1]).unwrap());
    let start = Instant::now();
    inject_backlog(&node, 3 * BACKLOG);
    drop(node);
    let took = start.elapsed();
    assert!(took > peer_timeout(job) * 9 / 10, "it gave up after {took:?}");
    assert!(took < job.options.patience / 2, "it gave up only after {took:?}");
    let log = job.log();
    let warning = log.lines().find(|line| line.contains(LOSS) && names(line, &shown));
    let warning = warning.unwrap_or_else(|| panic!("no warning names {shown}: {log}"));
    let amounts = warning.split(' ').filter_map(|word| word.parse::<usize>().ok());
    assert!(warning.contains("<warn>") && amounts.sum::<usize>() > INJECT, "{warning}");
    kill(job, peer);
}

fn an_uncompleted_send_does_not_hold_a_close(job: &Job) {
    set_env("FI_PEER_TIMEOUT", "0");
    let (node, peer) = facing_a_stopped_peer(job);
    let buffer = node.buffer(job.options.largest.min(2 * MIB));
    let post = node.to(1).tag(0).flags(Flags::DELIVERY_COMPLETE);
    post.send(buffer.part(0..8));
    post.send(&buffer);
    let took = time_to_close(node);
    assert!(took < job.options.patience / 2, "closing took {took:?}");
    assert!(!job.log().contains(LOSS), "a loss was reported: {}", job.log());
    kill(job, peer);
}

/// Rank 2 stops both others for longer than the timeout, as a suspended job is, and resumes the
/// closing one first.
fn time_spent_stopped_does_not_count(job: &Job) {
    set_env("FI_PEER_TIMEOUT", &(2 * peer_timeout(job)).as_secs().to_string());
    let pids = job.pids();
    let node = linked(job, Caps::TAGGED);
    job.barrier();
    match job.rank {
        0 => {
            job.hear(2);
            inject_backlog(&node, BACKLOG);
            job.tell(2, &[]);
        }
        1 => {
            await_end(job, pids[0]);
            (0..BACKLOG).for_each(|seed| _ = node.any().tag(0).get(seed, INJECT));
            assert!(!job.log().contains(LOSS), "a loss was reported");
        }
        _ => {
            stop(job, pids[1]);
            job.tell(0, &[]);
            job.hear(0);
            std::thread::sleep(millis(50));
            stop(job, pids[0]);
            std::thread::sleep(peer_timeout(job) * 11 / 5);
            resume(pids[0]);
            std::thread::sleep(millis(50));
            resume(pids[1]);
        }
    }
}

/// One long message has a receive before its sender closes and reuses the buffer, and one after.
fn a_closed_endpoint_gives_its_buffers_back(job: &Job) {
    let node = linked(job, Caps::TAGGED);
    let len = job.options.largest.min(2 * MIB);
    if job.rank == 0 {
        let buffer = node.payload(1, len);
        node.to(1).tag(1).send(&buffer);
        node.to(1).tag(2).inject(&[]);
        node.hear(1);
        node.to(1).tag(3).send(&buffer);
        drop(node);
        buffer.fill(0..len, 2);
        job.tell(1, &[]);
        job.hear(1);
        return;
    }
    let buffers = [(); 2].map(|()| node.buffer(len));
    let early = node.any().tag(3).recv(&buffers[0]);
    node.get(2, 0);
    job.tell(0, &[]);
    job.hear(0);
    let late = node.any().tag(1).recv(&buffers[1]);
    node.linger(millis(20));
    for (op, buffer) in [early, late].into_iter().zip(&buffers) {
        let _ = node.endpoint.cancel(op.0);
        if node.outcome(op).is_ok() {
            buffer.holds(1);
        }
    }
    job.tell(0, &[]);
}

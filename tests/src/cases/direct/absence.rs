//! A target that is outside the library, or does not run at all, is still served.

use super::{CAPS, DELIVERED, PATIENT, linked, longest, sizes};
use crate::harness::buffer::Window;
use crate::harness::faults::{resume, stop};
use crate::harness::post::Update;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(served_under_manual_progress, Rdm, waits: true),
        case!(served_under_automatic_progress, Rdm, waits: true),
        case!(a_stopped_target_is_read_and_written, Rdm, waits: true),
    ]
}

/// Writes each length and reads it back. The window ends up with the payload of the seed.
fn round_trips(node: &Node, window: &Window, seed: usize) {
    for len in sizes(node) {
        let (out, back) = (node.payload(seed, len), node.buffer(len));
        node.done(node.to(1).flags(DELIVERED).write(&out, &[window.of[1].at(0, len)]));
        node.done(node.to(1).read(&back, &[window.of[1].at(0, len)]));
        back.holds(seed);
    }
}

/// The target waits on a socket. It is accessed on an idle link, and then behind a short and a long
/// message whose receives are posted.
fn served(job: &Job, progress: Progress) {
    let wish = Wish::new(CAPS | Caps::ATOMIC).with(|wish| wish.hints.domain.progress = progress);
    let node = linked(job, wish);
    let (window, sum) = (node.window(node.buffer(longest(&node))), node.window(node.buffer(8)));
    let lengths = [100, job.options.largest.min(ANNOUNCED)];
    if job.rank == 0 {
        let (one, old) = (node.holding(&1u64.to_ne_bytes()), node.buffer(8));
        let add = Update::new(AtomicOp::SUM, Datatype::UINT64, &one).fetching(&old);
        let access = |round| {
            round_trips(&node, &window, round);
            node.done(node.to(1).atomic(&add, &[sum.of[1].at(0, 8)]));
            assert_eq!(old.word(0), round as u64);
        };
        let messages = lengths.map(|len| node.payload(len, len));
        job.hear(1);
        access(0);
        let sends = messages.each_ref().map(|message| node.to(1).send(message));
        access(1);
        job.tell(1, &[]);
        return node.all_done(sends);
    }
    let buffers = lengths.map(|len| node.buffer(len));
    let receives = buffers.each_ref().map(|buffer| node.any().recv(buffer));
    job.tell(0, &[]);
    job.hear(0);
    window.buffer.holds(1);
    assert_eq!(sum.buffer.word(0), 2);
    for buffer in &buffers {
        if progress == Progress::MANUAL {
            buffer.untouched(0..buffer.len);
        } else {
            let message = pattern(buffer.len, buffer.len);
            job.until("message", || (buffer.bytes() == message).then_some(()));
        }
    }
    node.all_done(receives);
    buffers.iter().for_each(|buffer| buffer.holds(buffer.len));
}

fn served_under_manual_progress(job: &Job) {
    served(job, Progress::MANUAL);
}

fn served_under_automatic_progress(job: &Job) {
    served(job, Progress::AUTO);
}

fn a_stopped_target_is_read_and_written(job: &Job) {
    if !job.target.spares_the_target() || job.options.memory != ["host"] {
        job.skip("it needs the target's processor");
    }
    let (pids, node) = (job.pids(), linked(job, CAPS));
    let window = node.window(node.buffer(longest(&node)));
    if job.rank == 0 {
        // With the caller's keys, the first access has to ask about the region.
        node.done(node.to(1).read(window.buffer.part(0..PATIENT), &[window.of[1].at(0, PATIENT)]));
        stop(job, pids[1]);
        // A target that has just answered is taken to be polling.
        node.linger(millis(20));
        round_trips(&node, &window, 1);
        resume(pids[1]);
    }
    node.barrier();
    if job.rank == 1 {
        window.buffer.holds(1);
    }
}

//! Links that break: nothing is lost, or both sides are told. Rank 0 sends.

use rustix::process::Pid;

use super::peers::{give_up_quickly, open_link, peer_timeout};
use crate::harness::faults::{await_end, disconnect_rdma, kill, reset_connections, resume, stop};
use crate::harness::hosts::become_host;
use crate::harness::ledger::Outcome;
use crate::harness::prelude::*;

const SHM: Option<&str> = Some("shm");
const RXD: Option<&str> = Some("udp;ofi_rxd");

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_reset_among_short_messages, Rdm, hosts: true, except: SHM),
        case!(a_reset_among_long_messages, Rdm, hosts: true, except: SHM),
        case!(a_reset_after_the_last_short_message, Rdm, hosts: true, except: SHM),
        case!(a_reset_after_the_last_long_message, Rdm, hosts: true, except: SHM),
        case!(a_receiver_is_stopped_past_the_timeout, Rdm, only: RXD, waits: true),
        case!(a_departure_without_loss_is_no_error, Rdm, ranks: 3, mortal: true, waits: true),
        case!(a_send_to_a_killed_peer_fails_promptly, Rdm, only: RXD, mortal: true),
    ]
}

const SHORT: &[usize] = &[64; 100];
const LONG: &[usize] = &[8, 20 * KIB, 100 * KIB, 64, 100 * KIB, ANNOUNCED, 100 * KIB, 1000];
/// How often the message that ends a stream may be tried.
const ATTEMPTS: usize = 4;

/// Whether an entry without a context reports a loss in that direction.
fn is_loss(outcome: &Outcome, direction: Flags) -> bool {
    outcome.as_ref().is_err_and(|failure| {
        failure.error.errno() == Errno::ECONNRESET && failure.completion.flags.contains(direction)
    })
}

/// A fault meets messages of these lengths on their way to a stopped receiver. If the stream
/// `goes_on`, as many follow. Returns whether all arrived.
fn stream(job: &Job, lengths: &[usize], goes_on: bool, fault: fn(&Node, Pid)) -> bool {
    let pids = job.pids();
    let node = job.open(Caps::TAGGED);
    open_link(&node);
    let mut lengths: Vec<_> = lengths.iter().map(|&len| len.min(job.options.largest)).collect();
    let before = lengths.len();
    if goes_on {
        lengths = [&lengths[..], &lengths, &[8; ATTEMPTS]].concat();
    }
    if job.rank == 1 {
        return receive_stream(&node, &lengths, goes_on);
    }

    let buffers: Vec<_> =
        lengths.iter().enumerate().map(|(seed, &len)| node.payload(seed, len)).collect();
    let post = |seed: usize| {
        let post = node.to(1).tag(seed as u64);
        let is_injected = seed % 2 == 1 && lengths[seed] <= 4 * KIB;
        if is_injected {
            post.inject(&buffers[seed].bytes());
        }
        (!is_injected).then(|| post.send(&buffers[seed]))
    };
    node.hear(1);
    stop(job, pids[1]);
    let mut sends: Vec<_> = (0..before).filter_map(post).collect();
    node.linger(millis(5));
    fault(&node, pids[1]);
    resume(pids[1]);
    let mut count = if goes_on { 2 * before } else { before };
    sends.extend((before..count).filter_map(post));
    let failures = sends.into_iter().filter(|&send| node.outcome(send).is_err()).count();
    while goes_on && {
        let last = node.to(1).tag(count as u64).flags(Flags::DELIVERY_COMPLETE);
        count += 1;
        node.outcome(last.send(&buffers[count - 1])).is_err()
    } {}
    job.tell(1, &count.to_ne_bytes());

    let [is_whole, was_told] = node.hear(1)[..] else { panic!("a verdict has two bytes") };
    if was_told == 1 {
        let told = || node.take_unsolicited().filter(|entry| is_loss(entry, Flags::SEND));
        let _ = node.until("error for the sender", told);
    } else if is_whole == 0 {
        assert!(failures > 0, "receives failed, and the sender was not told");
    }
    node.barrier();
    if is_whole == 0 {
        // Injects that failed, and later links' accounts of the same loss.
        node.progress();
        std::iter::from_fn(|| node.take_unsolicited()).for_each(|it| assert!(it.is_err()));
    }
    is_whole == 1
}

fn receive_stream(node: &Node, lengths: &[usize], goes_on: bool) -> bool {
    let room = lengths.iter().copied().max().unwrap();
    let buffers: Vec<_> = lengths.iter().map(|_| node.buffer(room)).collect();
    let receives: Vec<_> =
        buffers.iter().map(|buffer| node.any().tag(0).ignore(u64::MAX).recv(buffer)).collect();
    node.job.tell(0, &[]);

    // In the order of matching, each with whether the error had come before it.
    let mut ended: Vec<Option<(Outcome, bool)>> = receives.iter().map(|_| None).collect();
    let (mut count, mut was_told) = (None, false);
    let count = node.job.until("end of the stream, or error for the receiver", || {
        while node.read_one() {
            if let Some(entry) = node.take_unsolicited() {
                assert!(is_loss(&entry, Flags::RECV), "{entry:?}");
                was_told = true;
            }
            for (end, &op) in ended.iter_mut().zip(&receives).filter(|(end, _)| end.is_none()) {
                *end = node.take(op).map(|outcome| (outcome, was_told));
            }
        }
        let word = || Some(usize::from_ne_bytes(node.job.try_hear(0)?.try_into().unwrap()));
        count = count.or_else(word);
        let (count, ends) = (count?, || ended.iter().flatten());
        let has_last =
            ends().any(|end| end.0.as_ref().is_ok_and(|it| it.0.tag + 1 == count as u64));
        (ends().count() >= count || was_told && (has_last || !goes_on)).then_some(count)
    });

    let (mut least, mut arrived) = (0, 0);
    for (place, end) in ended.iter().enumerate() {
        let Some((Ok((entry, _)), was_told)) = end else { continue };
        let seed = entry.tag as usize;
        assert!(seed >= least, "message {seed} came twice, or out of order");
        assert!(seed == place || *was_told, "message {seed} came after a gap, before any error");
        assert_eq!(entry.len, lengths[seed]);
        buffers[place].check(0..entry.len, seed);
        (least, arrived) = (seed + 1, arrived + 1);
    }
    assert!(arrived < count || !was_told, "a loss was reported, and there was none");
    node.job.tell(0, &[(arrived == count).into(), was_told.into()]);
    node.barrier();
    for (_, &op) in ended.iter().zip(&receives).filter(|(end, _)| end.is_none()) {
        let _ = node.endpoint.cancel(op.0);
        let _ = node.outcome(op);
    }
    arrived == count
}

fn across_a_reset(job: &Job, lengths: &[usize], goes_on: bool) -> bool {
    if job.target.provider == "verbs;ofi_rxm" {
        become_host(job.rank);
        return stream(job, lengths, goes_on, |_, _| {
            assert!(disconnect_rdma() > 0, "there was no connection to end");
        });
    }
    if !["tcp", "tcp;ofi_rxm", "lnx", "ofi_mrail"].contains(&job.target.provider) {
        job.skip("it has no TCP connection to reset");
    }
    // On one host it would use shm.
    if job.target.provider == "lnx" {
        become_host(job.rank);
    }
    stream(job, lengths, goes_on, |_, receiver| {
        assert!(reset_connections(receiver) > 0, "there was no connection to reset");
    })
}

fn a_reset_among_short_messages(job: &Job) {
    let is_whole = across_a_reset(job, SHORT, true);
    assert!(is_whole || job.target.provider != "tcp", "the link did not resume");
}

fn a_reset_among_long_messages(job: &Job) {
    across_a_reset(job, LONG, true);
}

fn a_reset_after_the_last_short_message(job: &Job) {
    across_a_reset(job, SHORT, false);
}

fn a_reset_after_the_last_long_message(job: &Job) {
    across_a_reset(job, LONG, false);
}

/// Nothing answers for a stopped process on a datagram socket, so its link ends.
fn a_receiver_is_stopped_past_the_timeout(job: &Job) {
    give_up_quickly(job);
    let lengths = [4 * KIB; 100];
    stream(job, &lengths, true, |node, _| node.linger(peer_timeout(node.job) * 3 / 2));
}

/// Rank 1 closes and rank 2 is killed, each after it has acknowledged all that it was sent.
fn a_departure_without_loss_is_no_error(job: &Job) {
    give_up_quickly(job);
    let pids = job.pids();
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    if job.rank > 0 {
        (0..3).for_each(|seed| node.get(seed, 100));
        (0..3).for_each(|seed| node.to(0).tag(seed as u64).inject(&pattern(seed, 100)));
        node.hear(0);
        return;
    }
    for rank in job.others() {
        (0..2).for_each(|seed| node.to(rank).tag(seed as u64).inject(&pattern(seed, 100)));
        node.to(rank).tag(2).flags(Flags::DELIVERY_COMPLETE).give(2, 100);
        (0..3).for_each(|seed| node.get(seed, 100));
    }
    job.tell(1, &[]);
    await_end(job, pids[1]);
    kill(job, pids[2]);
    // Past the timeout, and past the two seconds for which a vanished peer is called.
    node.linger(peer_timeout(job) + millis(2200));
    assert_eq!(node.take_unsolicited(), None);
}

/// The timeout is longer than the patience, so only the network's refusal can end the send.
fn a_send_to_a_killed_peer_fails_promptly(job: &Job) {
    let pids = job.pids();
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    node.greet(job.other());
    if job.rank == 1 {
        node.hear(0);
    }
    kill(job, pids[1]);
    let (buffer, start) = (node.buffer(8), Instant::now());
    node.failed(node.to(1).tag(0).send(&buffer));
    assert!(start.elapsed() < job.options.patience / 4, "it took {:?}", start.elapsed());
}

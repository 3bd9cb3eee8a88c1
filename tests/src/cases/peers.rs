//! Peers that die, close, start late, restart or stay away. Rank 0 lives through it.

use rustix::process::{Signal, kill_process};
use weft_api::layer_options::PEER_TIMEOUT;

use crate::harness::faults::{resume, stop};
use crate::harness::post::Update;
use crate::harness::prelude::*;
use crate::harness::process::set_env;

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_killed_peer_fails_its_operations_alone, Rdm, ranks: 3, mortal: true),
        case!(a_closed_peer_fails_its_operations_alone, Rdm, ranks: 3),
        case!(what_was_cancelled_ends_as_cancelled_when_its_peer_dies, Rdm, mortal: true),
        case!(a_loss_that_is_unread_can_be_cancelled, Rdm, mortal: true),
        case!(a_sender_dies_in_mid_message, Rdm, mortal: true),
        case!(what_was_sent_before_closing_arrives, Rdm),
        case!(a_late_server_is_reached, Rdm, waits: true),
        case!(a_restarted_server_is_reached_again, Rdm, ranks: 3, mortal: true),
        case!(a_missing_peer_is_named_and_given_up, Rdm, ranks: 1, waits: true),
        case!(an_endpoint_has_a_timeout_of_its_own, Rdm, ranks: 1, waits: true),
        case!(a_frozen_peer_is_evicted_and_returns, Rdm),
        case!(what_an_evicted_peer_had_sent_is_kept, Rdm),
        case!(a_timeout_of_zero_never_gives_up, Rdm, ranks: 1, waits: true),
        case!(an_absent_peer_is_not_unreachable, Rdm, waits: true),
    ]
}

const CAPS: Caps = Caps::TAGGED.union(Caps::RMA).union(Caps::ATOMIC).union(Caps::DIRECTED_RECV);
const DELIVERED: Flags = Flags::DELIVERY_COMPLETE;

/// A second; but under an emulator, which is what the patience is raised for, connecting takes longer.
pub fn peer_timeout(job: &Job) -> Duration {
    Duration::from_secs(job.options.patience.as_secs().div_ceil(20).pow(2))
}

pub fn give_up_quickly(job: &Job) {
    set_env("FI_PEER_TIMEOUT", &peer_timeout(job).as_secs().to_string());
}

/// Opens the link between the first two ranks, and leaves nothing unacknowledged on it.
pub fn open_link(node: &Node) {
    match node.job.rank {
        0 => node.to(1).tag(u64::MAX).flags(DELIVERED).give(0, 8),
        1 => _ = node.any().tag(u64::MAX).get(0, 8),
        _ => {}
    }
}

/// Whether a text names an address that is shown like this, or one of its parts.
pub fn names(text: &str, shown: &str) -> bool {
    shown.split([';', ',', '+', ' ']).any(|part| text.contains(part.rsplit("://").next().unwrap()))
}

/// Rank 1 leaves the library, is sent one operation of each kind, and then ends.
fn peer_ends(job: &Job, killed: bool) {
    give_up_quickly(job);
    let pids = job.pids();
    let mut node = job.open(CAPS);
    node.lingers = false;
    let len = job.options.largest.min(4 * MIB);
    let window = node.window(node.buffer(len));
    match job.rank {
        0 => job.others().for_each(|rank| node.greet(rank)),
        _ => node.greet(0),
    }
    if job.rank == 1 {
        job.tell(0, &[]);
        job.hear(0);
        return;
    } else if job.rank == 2 {
        node.hear(0);
        node.greet(0);
        node.hear(0);
        return;
    }
    node.hear(1);
    if killed {
        // Its service thread would answer.
        stop(job, pids[1]);
    }
    let (peer, remote, buffer) = (node.to(1).tag(0), window.of[1], &window.buffer);
    let add = Update::new(AtomicOp::SUM, Datatype::UINT64, buffer.part(0..8))
        .fetching(buffer.part(8..16));
    let mut ops = vec![
        peer.flags(DELIVERED).send(buffer.part(0..8)),
        peer.flags(Flags::MATCH_COMPLETE).send(buffer.part(0..8)),
        node.to(1).read(buffer, &[remote.at(0, len)]),
        node.to(1).atomic(&add, &[remote.at(0, 8)]),
        node.to(1).flags(DELIVERED).write(buffer, &[remote.at(0, len)]),
    ];
    ops.push(peer.recv(buffer.part(16..24)));
    ops.extend((0..4).map(|_| peer.flags(DELIVERED).send(buffer)));
    node.linger(millis(20));
    match killed {
        true => kill_process(pids[1], Signal::KILL).unwrap(),
        false => job.tell(1, &[]),
    }
    for (number, op) in ops.into_iter().enumerate() {
        // A peer that closes may serve what has reached it first, but it matches nothing.
        let may_succeed = match killed {
            true => [2, 4].contains(&number) && job.target.spares_the_target(),
            false => ![1, 5].contains(&number),
        };
        assert!(node.outcome(op).is_err() || may_succeed, "operation {number} succeeded");
    }
    if let Ok(late) = peer.flags(DELIVERED).try_send(buffer.part(0..8)) {
        node.failed(late);
    }
    job.tell(2, &[]);
    node.greet(2);
    job.tell(2, &[]);
}

fn a_killed_peer_fails_its_operations_alone(job: &Job) {
    peer_ends(job, true);
}

fn a_closed_peer_fails_its_operations_alone(job: &Job) {
    peer_ends(job, false);
}

/// Mercury cancels what has timed out, and takes only success or `ECANCELED` for its end.
fn what_was_cancelled_ends_as_cancelled_when_its_peer_dies(job: &Job) {
    give_up_quickly(job);
    let pids = job.pids();
    let mut node = job.open(CAPS);
    node.lingers = false;
    let len = job.options.largest.min(4 * MIB);
    let window = node.window(node.buffer(len));
    node.greet(job.other());
    if job.rank == 1 {
        job.tell(0, &[]);
        job.hear(0);
        return;
    }
    node.hear(1);
    stop(job, pids[1]);
    let (peer, remote, buffer) = (node.to(1).tag(0), window.of[1], &window.buffer);
    let kept = peer.flags(Flags::MATCH_COMPLETE).send(buffer.part(0..8));
    let cancelled = [
        peer.flags(DELIVERED).send(buffer.part(0..8)),
        peer.send(buffer),
        node.to(1).read(buffer.part(8..16), &[remote.at(0, 8)]),
        node.to(1).flags(DELIVERED).write(buffer, &[remote.at(0, len)]),
    ];
    node.linger(millis(20));
    cancelled.iter().for_each(|op| _ = node.endpoint.cancel(op.0));
    kill_process(pids[1], Signal::KILL).unwrap();
    for (number, op) in cancelled.into_iter().enumerate() {
        match node.outcome(op) {
            Ok(_) => assert!(number >= 2 && job.target.spares_the_target(), "{number} succeeded"),
            Err(failure) => assert_eq!(failure.error.errno(), Errno::ECANCELED, "{number}"),
        }
    }
    assert_ne!(node.failed(kept).error.errno(), Errno::ECANCELED);
}

fn a_loss_that_is_unread_can_be_cancelled(job: &Job) {
    give_up_quickly(job);
    let mut node = job.open(CAPS);
    node.lingers = false;
    node.greet(job.other());
    if job.rank == 1 {
        node.hear(0);
        job.die();
    }
    let (peer, buffer) = (node.to(1).tag(0), node.buffer(24));
    let send = || peer.flags(Flags::MATCH_COMPLETE).send(buffer.part(16..24));
    let [kept, cancelled] = [0, 8].map(|at| [peer.recv(buffer.part(at..at + 8)), send()]);
    job.tell(1, &[]);
    job.until("a failure", || node.queue.read(&mut [], &mut []).err());
    cancelled.iter().for_each(|op| _ = node.endpoint.cancel(op.0));
    let errors = cancelled.map(|op| node.failed(op).error);
    assert!(errors.iter().all(|error| error.errno() == Errno::ECANCELED), "{errors:?}");
    assert!(errors[1].reason().is_some(), "the cause is lost");
    for op in kept {
        assert_ne!(node.failed(op).error.errno(), Errno::ECANCELED);
    }
}

fn a_sender_dies_in_mid_message(job: &Job) {
    give_up_quickly(job);
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    let len = job.options.largest.min(32 * MIB);
    node.greet(job.other());
    if job.rank == 1 {
        let buffer = node.payload(1, len);
        node.to(0).tag(1).send(&buffer);
        node.to(0).tag(2).send(&buffer);
        node.to(0).tag(3).inject(&[]);
        node.hear(0);
        job.die();
    }
    let buffers = [(); 2].map(|()| node.buffer(len));
    node.get(3, 0);
    let matched = node.any().tag(1).recv(&buffers[0]);
    node.until("first bytes", || (buffers[0].word(0) != 0).then_some(()));
    job.tell(1, &[]);
    std::thread::sleep(millis(100));
    if node.outcome(matched).is_ok() {
        buffers[0].holds(1);
    }
    // The other message was only announced. It is gone with its sender, or its receive fails.
    let late = node.any().tag(2).recv(&buffers[1]);
    node.linger(millis(50));
    let _ = node.endpoint.cancel(late.0);
    if node.outcome(late).is_ok() {
        buffers[1].holds(1);
    }
}

fn what_was_sent_before_closing_arrives(job: &Job) {
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    if job.rank == 1 {
        (0..20).for_each(|seed| node.to(0).tag(seed as u64).inject(&pattern(seed, 100)));
        node.give(0, 20, 100);
        drop(node);
        return job.tell(0, &[]);
    }
    node.hear(1);
    (0..=20).for_each(|seed| node.get(seed, 100));
}

/// An address that an endpoint can be opened at, and that none has now.
fn vacant_address(job: &Job) -> Vec<u8> {
    job.alone(Caps::TAGGED).address()
}

fn a_late_server_is_reached(job: &Job) {
    if job.rank == 1 {
        let address = vacant_address(job);
        job.tell(0, &address);
        job.hear(0);
        std::thread::sleep(millis(300));
        let node = job.alone(Wish::new(Caps::TAGGED).at(&address));
        assert_eq!(node.address(), address);
        node.get(1, 8);
        node.get(2, MIB);
        return node.barrier();
    }
    let node = job.alone(Caps::TAGGED);
    let server = node.with(node.insert(&job.hear(1)));
    job.tell(1, &[]);
    server.tag(1).inject(&pattern(1, 8));
    server.tag(2).give(2, MIB);
    node.barrier();
}

/// Rank 2 takes over the address of rank 1.
fn a_restarted_server_is_reached_again(job: &Job) {
    if job.rank > 0 {
        let mut wish = Wish::new(Caps::TAGGED);
        wish.address = (job.rank == 2).then(|| job.hear(0));
        // The address is free once the kernel has cleared up after its last owner.
        let node = job.until("free address", || job.build(&wish, job.offer(&wish), None).ok());
        job.tell(0, &node.address());
        let client = node.insert(&node.hear(0));
        node.get(job.rank, 1000);
        node.with(client).tag(job.rank as u64).give(job.rank, 1000);
        node.hear(0);
        return if job.rank == 1 {
            job.die()
        };
    }
    let node = job.alone(Caps::TAGGED);
    let address = job.hear(1);
    let server = node.with(node.insert(&address));
    for rank in 1..3 {
        if rank == 2 {
            job.tell(2, &address);
            assert_eq!(job.hear(2), address);
        }
        job.tell(rank, &node.address());
        let buffer = node.payload(rank, 1000);
        let attempt = || node.outcome(server.tag(rank as u64).flags(DELIVERED).send(&buffer));
        // The first attempt may be the one that finds the old server gone.
        attempt().or_else(|_| attempt()).unwrap();
        node.get(rank, 1000);
        job.tell(rank, &[]);
    }
}

fn a_missing_peer_is_named_and_given_up(job: &Job) {
    give_up_quickly(job);
    let node = job.alone(Caps::TAGGED);
    let (address, buffer, start) = (vacant_address(job), node.buffer(8), Instant::now());
    let send =
        node.with(node.insert(&address)).tag(0).flags(Flags::TRANSMIT_COMPLETE).send(&buffer);
    let error = node.failed(send).error;
    if job.target.knows_vacant_addresses() {
        assert!(names(&error.to_string(), &node.vector().display(&address)), "{error}");
        return assert_eq!(error.errno(), Errno::ECONNRESET);
    }
    assert!(
        start.elapsed() > peer_timeout(job) * 9 / 10,
        "it gave up after {:?}: {error}",
        start.elapsed()
    );
    let (log, shown) = (job.log(), node.vector().display(&address));
    assert!(log.contains("<warn>") && names(&log, &shown), "no warning names {shown}");
}

fn an_endpoint_has_a_timeout_of_its_own(job: &Job) {
    set_env("FI_PEER_TIMEOUT", "0");
    let wish = Wish::from(Caps::TAGGED);
    let mut info = job.offer(&wish);
    info.endpoint.own_peer_timeout = Some(peer_timeout(job));
    let node = job.build(&wish, info, None).unwrap();
    if node.endpoint.option(PEER_TIMEOUT).is_ok_and(|millis| millis == 0) {
        job.skip("a plug-in does not see it");
    }
    let (nobody, buffer) = (node.insert(&vacant_address(job)), node.buffer(8));
    node.failed(node.with(nobody).tag(0).flags(Flags::TRANSMIT_COMPLETE).send(&buffer));
}

fn a_frozen_peer_is_evicted_and_returns(job: &Job) {
    const SENDS: usize = 1000;
    let pids = job.pids();
    let mut node = job.open(CAPS);
    let len = job.options.largest.min(4 * MIB);
    let window = node.window(node.buffer(len));
    node.greet(job.other());
    let buffer = node.buffer(16 * KIB);
    if job.rank == 1 {
        job.tell(0, &[]);
        node.hear(0);
        node.any().tag(2).get(2, 8);
        let receives: Vec<_> = (0..SENDS).map(|_| node.any().tag(1).recv(&buffer)).collect();
        node.linger(millis(20));
        assert!(node.pending(receives[SENDS - 1]), "all that was waiting has been sent");
        receives.into_iter().for_each(|receive| node.forget(receive));
        return node.end_with_losses();
    }
    node.hear(1);
    stop(job, pids[1]);
    let (peer, whole) = (node.to(1).flags(DELIVERED), window.of[1].at(0, len));
    let mut ops = vec![peer.write(&window.buffer, &[whole]), peer.tag(0).send(&window.buffer)];
    ops.extend((0..SENDS).map(|_| peer.tag(1).send(&buffer)));
    node.linger(millis(20));
    if let Err(error) = node.endpoint.evict(node.peers[1]) {
        resume(pids[1]);
        job.skip(error);
    }
    for (number, op) in ops.into_iter().enumerate() {
        match node.outcome(op) {
            Ok(_) => assert!(number == 0 && job.target.spares_the_target()),
            Err(failure) => assert_eq!(failure.error.errno(), Errno::ECONNABORTED),
        }
    }
    resume(pids[1]);
    job.tell(1, &[]);
    node.to(1).tag(2).flags(DELIVERED).give(2, 8);
    node.end_with_losses();
}

/// The target is outside the library meanwhile, so its service thread has the message.
fn what_an_evicted_peer_had_sent_is_kept(job: &Job) {
    let mut node = job.open(CAPS);
    node.greet(job.other());
    job.barrier();
    if job.rank == 1 {
        node.to(0).tag(1).give(1, 8);
        node.linger(millis(200));
        job.tell(0, &[]);
    } else {
        job.hear(1);
        _ = node.endpoint.evict(node.peers[1]);
        node.any().tag(1).get(1, 8);
    }
    node.end_with_losses();
}

fn a_timeout_of_zero_never_gives_up(job: &Job) {
    if job.target.knows_vacant_addresses() {
        job.skip("its device says at once that nobody is there");
    }
    set_env("FI_PEER_TIMEOUT", "0");
    let node = job.alone(Caps::TAGGED);
    let buffer = node.buffer(8);
    let send = node.with(node.insert(&vacant_address(job))).tag(0).send(&buffer);
    node.linger(millis(600));
    node.endpoint.cancel(send.0).unwrap();
    assert_eq!(node.failed(send).error.errno(), Errno::ECANCELED);
}

/// Neither an open link nor a new one times out on a process that is only busy.
fn an_absent_peer_is_not_unreachable(job: &Job) {
    give_up_quickly(job);
    let node = job.open(Caps::TAGGED);
    let (second, len) = (node.sibling(&node.info, &[]), job.options.largest.min(8 * MIB));
    node.greet(job.other());
    if job.rank == 0 {
        job.hear(1);
        let buffer = node.payload(1, len);
        let post = node.to(1).tag(1).flags(DELIVERED);
        let mut sends = vec![post.send(&buffer), post.via(&second).send(&buffer)];
        sends.extend((0..100).map(|_| post.tag(2).send(buffer.part(0..len.min(100 * KIB)))));
        node.all_done(sends);
    } else {
        job.tell(0, &[]);
        std::thread::sleep(peer_timeout(job) * 11 / 5);
        (0..2).for_each(|_| node.get(1, len));
        (0..100).for_each(|_| _ = node.any().tag(2).get(1, len.min(100 * KIB)));
    }
    node.barrier();
}

//! Several threads on one `FI_THREAD_SAFE` endpoint, its queue and its address vector.

use std::mem::MaybeUninit;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{WaitOptions, waitpid};

use crate::harness::prelude::*;
use crate::harness::process::fork;

pub fn cases() -> Vec<Case> {
    vec![
        case!(eight_pollers_lose_nothing, Rdm),
        case!(eight_sleepers_lose_nothing, Rdm),
        case!(twenty_threads_take_turns, Rdm, waits: true),
        case!(a_forked_child_has_threads_of_its_own, Rdm, ranks: 1),
    ]
}

const THREADS: usize = 8;

/// Each thread exchanges checked messages with its twin. Any thread may read any completion, and
/// ticks it off for the thread that waits for it.
fn hammer(job: &Job, sleeps: bool) {
    let wish = Wish::new(Caps::TAGGED).waiting(WaitObject::UNSPEC);
    let node = job.open(wish.threaded());
    if node.info.domain.mr_mode.contains(MrMode::LOCAL) || !node.info.mode.is_empty() {
        job.skip("it posts unregistered buffers with plain contexts");
    }
    let rounds = match job.options.largest / MIB {
        0 => 5,
        1..64 => 40,
        _ => 150,
    };
    let spare = node.sibling(&node.info, &[]).address().unwrap();
    let (endpoint, queue, vector) = (&node.endpoint, &node.queue, node.vector());
    let (peer, patience) = (node.peers[job.other()], job.options.patience);
    let address = vector.lookup(peer).unwrap();
    let ticks: Vec<AtomicUsize> = (0..2 * THREADS * rounds).map(|_| AtomicUsize::new(0)).collect();
    let read = || {
        let mut entries = [MaybeUninit::uninit(); 4];
        let entries = queue
            .read(&mut entries, &mut [])
            .unwrap_or_else(|_| panic!("{:?}", queue.read_failure()));
        for entry in &*entries {
            assert_eq!(
                ticks[entry.context.0 - 1].fetch_add(1, Ordering::AcqRel),
                0,
                "a second completion"
            );
        }
        if entries.is_empty() && sleeps {
            // Another thread may take this one's completion, so the sleep is short.
            let _ = queue.wait(1, Some(millis(1)));
        } else if entries.is_empty() {
            std::thread::yield_now();
        }
    };
    let until = |done: &dyn Fn() -> bool| {
        let start = Instant::now();
        while !done() {
            assert!(start.elapsed() < patience, "a thread is stuck");
            read();
        }
    };
    let accepted = |outcome: Result<()>| {
        outcome.inspect_err(|error| assert_eq!(error.errno(), Errno::EAGAIN)).is_ok()
    };
    let work = |thread: usize| {
        for round in 0..rounds {
            let (seed, len) = (thread * rounds + round, [8, 8, 3000, 8, ANNOUNCED][round % 5]);
            let (out, mut back) = (pattern(seed, len), vec![0; len]);
            let segments = [[Segment::from(&out[..])], [Segment::from(&mut back[..])]];
            let [send, receive] = [0, 1].map(|side| Message {
                tag: thread as u64,
                flags: Flags::TAGGED,
                ..Message::new(Buffers::new(&segments[side]), peer, Context(2 * seed + side + 1))
            });
            // SAFETY: the buffers stay untouched until both completions have been ticked off.
            until(&|| accepted(unsafe { endpoint.recv(&receive) }));
            // SAFETY: as above.
            until(&|| accepted(unsafe { endpoint.send(&send) }));
            assert_eq!(vector.insert(&address, AvFlags::empty()), Ok(peer));
            let other = vector.insert(&spare, AvFlags::empty()).unwrap();
            assert_eq!(vector.lookup(other).as_ref(), Ok(&spare));
            vector.remove(other).and(vector.remove(peer)).unwrap();
            until(&|| {
                ticks[2 * seed..2 * seed + 2].iter().all(|tick| tick.load(Ordering::Acquire) == 1)
            });
            assert!(back == out, "round {round} of thread {thread}");
        }
    };
    std::thread::scope(|scope| {
        (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread)))
    });
    assert_eq!(vector.lookup(peer), Ok(address.clone()));
}

fn eight_pollers_lose_nothing(job: &Job) {
    hammer(job, false);
}

fn eight_sleepers_lose_nothing(job: &Job) {
    hammer(job, true);
}

/// Threads that all stay alive use a node's endpoint in turn, twice each. In the first lap there is
/// a pause after each, in which the service thread takes the lock's bias back, so that each thread
/// earns it. In the second they take it from each other, which soon makes it hard to earn.
fn take_turns(node: &Node, peer: PeerId, threads: usize) {
    let (job, seat) = (node.job, node.seat_for(node.endpoint.clone(), node.queue.clone()));
    let change = Barrier::new(threads);
    let work = |thread: usize| {
        let node = Node::at(job, &seat);
        for turn in 0..2 * threads {
            if turn % threads == thread {
                (0..600).for_each(|_| node.progress());
                let (out, back) = (node.payload(turn, 100), node.buffer(100));
                let post = node.with(peer).tag(0);
                node.all_done([post.recv(&back), post.send(&out)]);
                back.holds(turn);
                std::thread::sleep(millis(if turn < threads { 50 } else { 0 }));
            }
            change.wait();
        }
    };
    std::thread::scope(|scope| {
        (0..threads).for_each(|thread| _ = scope.spawn(move || work(thread)))
    });
}

fn twenty_threads_take_turns(job: &Job) {
    let node = job.open(Wish::new(Caps::TAGGED).threaded());
    take_turns(&node, node.peers[job.other()], 20);
}

/// The kernel's barriers between threads need a registration, which the child must have too.
fn a_forked_child_has_threads_of_its_own(job: &Job) {
    let open = || job.alone(Wish::new(Caps::TAGGED).threaded());
    let talk_to_itself = |node: &Node| take_turns(node, node.insert(&node.address()), 2);
    let node = open();
    talk_to_itself(&node);
    let child = fork(|| {
        talk_to_itself(&open());
        0
    });
    let status =
        node.until("end of the child", || waitpid(Some(child), WaitOptions::NOHANG).unwrap());
    assert_eq!(status.1.exit_status(), Some(0));
    talk_to_itself(&node);
}

//! What the library must not do to the process that it lives in.

use std::mem::MaybeUninit;

use rustix::process::{WaitOptions, waitpid};

use crate::harness::prelude::*;
use crate::harness::process::{descriptors, fork};

pub fn cases() -> Vec<Case> {
    vec![
        case!(signals_are_left_alone, Reliable),
        case!(nothing_survives_exec_or_stays_on_disk, Reliable),
        case!(a_forked_child_starts_afresh, Rdm),
        case!(a_forked_child_does_not_hide_a_death, Reliable, mortal: true),
        case!(a_forked_child_closes_what_it_inherited, Rdm, only: Some("shm")),
        case!(exit_while_threads_poll, Reliable, waits: true),
    ]
}

/// A thread's line of signals from proc_pid_status(5), less the C library's own two. Nothing once
/// the thread is ending, when it has no signal state left.
fn signals(thread: &str, key: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).ok()?;
    let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim();
    let mask = u64::from_str_radix(field(key), 16).unwrap() & !(3 << 31);
    (field("Threads:") != "0").then_some(mask)
}

fn busy<'a>(job: &'a Job) -> Node<'a> {
    let wish = Wish::new(Caps::MSG).waiting(WaitObject::FD);
    let node = job.open(wish.with(|wish| wish.hints.domain.progress = Progress::AUTO));
    node.greet(job.other());
    match job.rank {
        0 => node.to(1).give(1, MIB),
        _ => _ = node.any().get(1, MIB),
    }
    node
}

fn signals_are_left_alone(job: &Job) {
    let main = std::process::id().to_string();
    let state = || ["SigBlk:", "SigIgn:", "SigCgt:"].map(|key| signals(&main, key).unwrap());
    let before = state();
    let _node = busy(job);
    assert_eq!(state(), before);
    for thread in std::fs::read_dir("/proc/self/task").unwrap() {
        let thread = thread.unwrap().file_name().into_string().unwrap();
        let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD, libc::SIGUSR1];
        let Some(blocked) = signals(&thread, "SigBlk:") else { continue };
        let blocks = |signal: &i32| blocked >> (signal - 1) & 1 == 1;
        assert!(
            thread == main || wanted.iter().all(blocks),
            "a thread could take the program's signals"
        );
    }
}

fn nothing_survives_exec_or_stays_on_disk(job: &Job) {
    let (before, files) = (descriptors(), || std::fs::read_dir("/dev/shm").unwrap().count());
    let files_before = files();
    job.barrier();
    let node = busy(job);
    for descriptor in descriptors().into_iter().filter(|each| !before.contains(each)) {
        // SAFETY: the call takes no pointer. The listing's own descriptor is closed, and gives -1.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
        let target = std::fs::read_link(format!("/proc/self/fd/{descriptor}"));
        assert!(flags & libc::FD_CLOEXEC != 0, "{target:?} would survive exec");
    }
    assert_eq!(files(), files_before, "a crash would leave a file behind");
    drop(node);
}

/// The child needs a service thread of its own, and its exit must not touch the parent's links.
fn a_forked_child_starts_afresh(job: &Job) {
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    if job.rank == 1 {
        node.get(1, 8);
        job.tell(0, &[]);
    } else {
        let peer = node.vector().lookup(node.peers[1]).unwrap();
        let child = fork(|| {
            let own = job.alone(Caps::TAGGED);
            own.with(own.insert(&peer)).tag(1).inject(&pattern(1, 8));
            job.hear(1);
            0
        });
        let status =
            node.until("end of the child", || waitpid(Some(child), WaitOptions::NOHANG).unwrap());
        assert_eq!(status.1.exit_status(), Some(0));
    }
    node.greet(job.other());
}

fn a_forked_child_does_not_hide_a_death(job: &Job) {
    super::peers::give_up_quickly(job);
    let mut node = job.open(Caps::TAGGED);
    node.lingers = false;
    node.greet(job.other());
    if job.rank == 1 {
        fork(|| {
            // It outlives its parent; the runner ends it with the rest of the case.
            rustix::process::set_parent_process_death_signal(None).unwrap();
            job.tell(0, &[]);
            std::thread::sleep(2 * job.options.patience);
            0
        });
        node.hear(0);
        job.die();
    }
    node.hear(1);
    let send = node.to(1).tag(0).flags(Flags::MATCH_COMPLETE).send(());
    node.linger(millis(10));
    job.tell(1, &[]);
    node.failed(send);
}

/// Output is still queued at the fork, which closing would otherwise try to send.
fn a_forked_child_closes_what_it_inherited(job: &Job) {
    const COUNT: usize = 1000;
    let mut node = Some(job.open(Caps::TAGGED));
    node.as_ref().unwrap().greet(job.other());
    if job.rank == 1 {
        job.hear(0);
        return (0..COUNT).for_each(|seed| _ = node.as_ref().unwrap().any().tag(0).get(seed, 40));
    }
    (0..COUNT).for_each(|seed| node.as_ref().unwrap().to(1).tag(0).inject(&pattern(seed, 40)));
    let child = fork(|| {
        let start = Instant::now();
        let mut inherited = node.take().unwrap();
        inherited.lingers = false;
        drop(inherited);
        i32::from(start.elapsed() > millis(2500))
    });
    let status = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1;
    assert_eq!(status.exit_status(), Some(0), "the child lingered over its parent's output");
    job.tell(1, &[]);
}

fn exit_while_threads_poll(job: &Job) {
    let mut wish = Wish::new(Caps::TAGGED).waiting(WaitObject::UNSPEC);
    (wish.hints.domain.threading, wish.hints.domain.progress) = (Threading::SAFE, Progress::AUTO);
    let node = job.open(wish);
    node.greet(job.other());
    node.barrier();
    for sleeps in [false, true] {
        let (queue, endpoint, peer) =
            (node.queue.clone(), node.endpoint.clone(), node.peers[job.other()]);
        std::thread::spawn(move || {
            loop {
                let _ = endpoint.inject(&[0; 8], peer, 0, 0, Flags::TAGGED);
                let _ = queue.read(&mut [MaybeUninit::uninit(); 4], &mut []);
                queue.read_failure();
                if sleeps { _ = queue.wait(1, None) } else { std::thread::yield_now() }
            }
        });
    }
    std::thread::sleep(millis(20 + 20 * job.rank as u64));
    // The runner checks that the process ends, and with this status.
    std::process::exit(0);
}

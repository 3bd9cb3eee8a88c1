//! Closes that meet a copy by another process, which runs, is stopped or is killed.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use weft_transport::{Remote, Transport};

use super::rig::{Node, eventually};
use crate::name::Name;

const TARGET: &str = "WEFT_TEST_TARGET";
const LEN: usize = 1 << 20;
const KEY: u64 = 1;

/// A process that writes to a region for as long as its link lasts.
struct Initiator(Child);

impl Initiator {
    /// Runs the calling test again, which must [`act`](Self::act) first.
    fn start(target: &mut Node) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let name = Name::parse(&target.transport.address()).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &test]).env(TARGET, name.as_str()).stdout(Stdio::null());
        let initiator = Self(command.spawn().unwrap());
        target.poll_until(|log| !log.opened.is_empty());
        initiator
    }

    /// Plays the part, if this is that process.
    fn act() -> bool {
        let Ok(target) = std::env::var(TARGET) else { return false };
        let (mut node, ones, start) = (Node::new(), vec![1; LEN], Instant::now());
        let link = node.transport.connect(&Name::parse(target.as_bytes()).unwrap().address());
        let link = link.unwrap();
        while node.log.closed.is_empty() && start.elapsed() < Duration::from_secs(120) {
            node.put(link, 0, &ones, Remote::Key { key: KEY, address: 0 });
            node.poll();
        }
        true
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Whether this process's children may write its memory, which Yama forbids.
fn may_run() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let is_allowed = scope.ok().is_none_or(|scope| scope.trim() == "0");
    if !is_allowed {
        eprintln!("skipped: Yama keeps processes from each other's memory here");
    }
    is_allowed
}

/// A copy runs from the first byte to the last, so this returns in the middle of one.
fn await_copy(memory: &[u8]) {
    eventually(|| std::hint::black_box(memory)[0] == 1);
}

/// Clears the memory from its end, which a copy that goes on reaches last.
fn clear(memory: &mut [u8]) {
    memory.rchunks_mut(4096).for_each(|page| page.copy_from_slice(&[0; 4096]));
}

fn stays_clear(memory: &[u8]) -> bool {
    std::thread::sleep(Duration::from_millis(2));
    std::hint::black_box(memory) == vec![0; LEN]
}

#[test]
fn a_closed_region_is_left_alone_by_an_initiator_that_runs_or_is_stopped() {
    if Initiator::act() || !may_run() {
        return;
    }
    let (mut memory, mut target) = (vec![0; LEN], Node::new());
    let initiator = Initiator::start(&mut target);
    for round in 0..60 {
        let region = target.publish(KEY, &mut memory);
        await_copy(&memory);
        if round % 2 == 1 {
            initiator.signal(Signal::STOP);
        }
        drop(region);
        clear(&mut memory);
        initiator.signal(Signal::CONT);
        assert!(stays_clear(&memory), "in round {round}");
    }
}

#[test]
fn a_closed_endpoint_is_left_alone_by_an_initiator_that_runs_is_stopped_or_is_killed() {
    if Initiator::act() || !may_run() {
        return;
    }
    for signal in [Signal::CONT, Signal::STOP, Signal::KILL].repeat(4) {
        let (mut memory, mut target) = (vec![0; LEN], Node::new());
        let (initiator, _region) =
            (Initiator::start(&mut target), target.publish(KEY, &mut memory));
        await_copy(&memory);
        initiator.signal(signal);
        drop(target);
        clear(&mut memory);
        initiator.signal(Signal::CONT);
        assert!(stays_clear(&memory), "after {signal:?}");
    }
}

#[test]
fn a_close_does_not_wait_for_an_initiator_that_was_killed_in_its_slot() {
    if Initiator::act() || !may_run() {
        return;
    }
    for is_reaped in [false, true].repeat(3) {
        let (mut memory, mut target) = (vec![0; LEN], Node::new());
        let (initiator, region) = (Initiator::start(&mut target), target.publish(KEY, &mut memory));
        await_copy(&memory);
        initiator.signal(Signal::KILL);
        let _zombie = (!is_reaped).then_some(initiator);
        let start = Instant::now();
        drop(region);
        assert!(start.elapsed() < Duration::from_secs(60), "only the timeout ended the wait");
        clear(&mut memory);
        assert!(stays_clear(&memory));
    }
}

#[test]
fn a_forked_child_that_closes_everything_leaves_its_parents_regions_open() {
    if !super::rig::is_alone() {
        return;
    }
    let (mut memory, mut a, mut b) = ([0; 8], Node::new(), Node::new());
    let ((link, _), region) = (a.link_to(&mut b), b.publish(KEY, &mut memory));
    // SAFETY: this process runs no other test, whose locks the child could inherit.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        drop((region, b, a));
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(0) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    a.put(link, 0, &[1], Remote::Key { key: KEY, address: 0 });
    assert_eq!(std::hint::black_box(memory)[0], 1);
}

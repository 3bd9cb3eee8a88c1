//! Forking, and what a process can measure of itself.

use std::time::Duration;

use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use rustix::time::{ClockId, clock_gettime};

/// Runs `body` in a new process, which ends with the status that it returns or with its parent.
pub fn fork(body: impl FnOnce() -> i32) -> Pid {
    // SAFETY: the suite forks either from a single thread, or to test that the library allows it.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "fork: {}", std::io::Error::last_os_error());
    Pid::from_raw(child).unwrap_or_else(|| {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        std::process::exit(body())
    })
}

/// The processor time of all this process's threads.
pub fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The processor time of the children that have been waited for, and of theirs.
pub fn processor_time_of_children() -> Duration {
    // SAFETY: the call fills plain data.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let length =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    length(usage.ru_utime) + length(usage.ru_stime)
}

pub fn descriptors() -> Vec<i32> {
    let names = std::fs::read_dir("/proc/self/fd").unwrap();
    names.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// Bytes of memory in use, shared ones included.
pub fn resident() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

pub fn set_env(name: &str, value: &str) {
    // SAFETY: cases set their environment before they open anything, and so have one thread.
    unsafe { std::env::set_var(name, value) }
}

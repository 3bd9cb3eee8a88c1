//! Forking, and what a process can measure of itself.

use std::time::Duration;

use rustix::process::{
    DumpableBehavior, Gid, Pid, Resource, Rlimit, Signal, Uid, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_thread_gid, set_thread_groups,
    set_thread_uid,
};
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

/// Sets the usual `ulimit -n`, for good.
pub fn limit_descriptors() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
}

/// Makes this process, which has one thread, an ordinary user's.
pub fn give_up_root() {
    const NOBODY: u32 = 65534;
    // A user namespace has no other user. Its root is an ordinary one but for the capabilities.
    if set_thread_groups(&[]).is_ok() {
        set_thread_gid(Gid::from_raw(NOBODY)).unwrap();
        set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
    // The change of user has reset both.
    set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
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

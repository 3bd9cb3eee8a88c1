//! What one process of a case can do to another: stop it, kill it, and reset its connections.

use std::os::fd::OwnedFd;

use rustix::net::{connect_unspec, getpeername, ipproto, sockopt};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Signal, getpid, kill_process, pidfd_getfd, pidfd_open,
    test_kill_process,
};

use super::job::Job;

fn numbers_in(pid: Pid, directory: &str) -> Vec<i32> {
    let entries = std::fs::read_dir(format!("/proc/{}/{directory}", pid.as_raw_nonzero())).unwrap();
    entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// Stops a process as a debugger would, and waits until none of its threads runs.
pub fn stop(job: &Job, pid: Pid) {
    kill_process(pid, Signal::STOP).unwrap();
    let is_stopped = |thread: &i32| {
        let status = std::fs::read_to_string(format!("/proc/{thread}/status"));
        status.is_ok_and(|status| status.contains("State:\tT"))
    };
    job.until("stop", || numbers_in(pid, "task").iter().all(is_stopped).then_some(()));
}

pub fn resume(pid: Pid) {
    kill_process(pid, Signal::CONT).unwrap();
}

/// Waits, without calling the library, until another rank has ended.
#[track_caller]
pub fn await_end(job: &Job, pid: Pid) {
    job.until("end of the other process", || test_kill_process(pid).err());
}

pub fn kill(job: &Job, pid: Pid) {
    kill_process(pid, Signal::KILL).unwrap();
    await_end(job, pid);
}

/// Resets each TCP connection of a process, and says how many it had. What they hold is dropped.
pub fn reset_connections(pid: Pid) -> usize {
    let process = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let is_connection = |socket: &OwnedFd| {
        sockopt::socket_protocol(socket) == Ok(Some(ipproto::TCP)) && getpeername(socket).is_ok()
    };
    let copy = |number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok();
    let connections: Vec<_> =
        numbers_in(pid, "fd").into_iter().filter_map(copy).filter(is_connection).collect();
    connections.iter().filter(|socket| connect_unspec(socket).is_ok()).count()
}

/// Has the kernel end each RDMA connection of this process, behind the library's back, and says how
/// many identifiers took the command. The kernel takes none from another process.
pub fn disconnect_rdma() -> usize {
    /// From `rdma/rdma_user_cm.h`.
    const DISCONNECT: u32 = 10;
    /// Identifiers are numbered from zero across the machine, and each belongs to one channel.
    const IDENTIFIERS: u32 = 256;
    let is_channel = |number: &i32| {
        let path = std::fs::read_link(format!("/proc/self/fd/{number}"));
        path.is_ok_and(|path| path.ends_with("rdma_cm"))
    };
    let disconnect = |channel, id: u32| {
        let lengths = [4u16, 0].map(u16::to_ne_bytes).concat();
        let command = [&DISCONNECT.to_ne_bytes()[..], &lengths, &id.to_ne_bytes()].concat();
        // SAFETY: the command is as long as we say.
        unsafe { libc::write(channel, command.as_ptr().cast(), command.len()) > 0 }
    };
    let channels = numbers_in(getpid(), "fd").into_iter().filter(is_channel);
    channels.map(|channel| (0..IDENTIFIERS).filter(|&id| disconnect(channel, id)).count()).sum()
}

//! Finds this host's Weft processes, and asks them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use procfs::process::FDTarget;
use rustix::net::SendFlags;
use socket2::{Domain, Socket, Type};
use weft_inspect::{REQUEST, Record, SocketName};
use weft_runtime::peer_credentials;

use crate::snapshot::{Process, Snapshot, State, VERSION};

/// How long a process may be silent, and how long all of its answer may take.
const SILENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(30);
/// The most bytes of one answer, which is some hundreds for each peer.
const LONGEST: u64 = 256 << 20;
/// Processes that are asked at once.
const AT_ONCE: usize = 128;

/// Where launchers put a process's rank, the nearest to the process first.
const RANKS: [&str; 8] = [
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "RANK",
    "FLUX_TASK_RANK",
    "SLURM_PROCID",
];

/// Those processes, or with none all.
pub fn snapshot(pids: &[i32]) -> Result<Snapshot> {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let mut processes = BTreeMap::<i32, Process>::new();
    for names in Vec::from_iter(listeners()?).chunks(AT_ONCE) {
        let parts: Vec<Process> = std::thread::scope(|scope| {
            let asking: Vec<_> =
                names.iter().map(|&it| scope.spawn(move || ask(it, pids))).collect();
            asking.into_iter().filter_map(|thread| thread.join().ok()?).collect()
        });
        for part in parts {
            // A plug-in answers for itself.
            let process = processes.entry(part.pid).or_insert_with(|| identify(part.pid));
            process.state = process.state.max(part.state);
            process.libraries.extend(part.libraries);
            process.endpoints.extend(part.endpoints);
            process.caches.extend(part.caches);
            process.busy.extend(part.busy);
        }
    }
    let mut processes: Vec<Process> = processes.into_values().collect();
    processes.sort_by_key(|process| (process.rank.is_none(), process.rank));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Ok(Snapshot { version: VERSION, host, time, processes })
}

/// Says why, if a process that was asked for is missing.
pub fn check_found(snapshot: &Snapshot, pids: &[i32]) -> Result<()> {
    let is_missing = |pid: &&i32| snapshot.processes.iter().all(|process| process.pid != **pid);
    let Some(&pid) = pids.iter().find(is_missing) else { return Ok(()) };
    let network = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let Ok(owner) = procfs::process::Process::new(pid).and_then(|process| process.uid()) else {
        bail!("there is no process {pid}")
    };
    if !may_ask(owner) {
        bail!("process {pid} is another user's");
    } else if network(&pid.to_string()).is_some_and(|theirs| Some(theirs) != network("self")) {
        bail!("process {pid} is in another network namespace; try nsenter -t {pid} -n fi_top");
    }
    bail!("process {pid} has no domain of Weft's open, or runs with FI_INSPECT=no")
}

fn may_ask(owner: u32) -> bool {
    let user = rustix::process::geteuid();
    user.is_root() || user.as_raw() == owner
}

/// The responders' sockets, with their inodes. Others' may have any bytes in their names.
fn listeners() -> Result<HashMap<SocketName, u64>> {
    const LISTENS: &str = "00010000";
    let table = std::fs::read("/proc/net/unix").context("cannot read /proc/net/unix")?;
    let listener = |row: &str| {
        let (columns, name) = row.split_once(" @")?;
        let [_, _, _, LISTENS, _, _, inode] = *columns.split_whitespace().collect::<Vec<_>>()
        else {
            return None;
        };
        Some((SocketName::parse(name)?, inode.parse().ok()?))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(listener).collect())
}

/// The user of a process, if it has that socket open.
fn holder(pid: i32, inode: u64) -> Option<u32> {
    let process = procfs::process::Process::new(pid).ok()?;
    let mut descriptors = process.fd().ok()?.flatten();
    descriptors.find(|it| matches!(it.target, FDTarget::Socket(own) if own == inode))?;
    process.uid().ok()
}

fn identify(pid: i32) -> Process {
    let process = procfs::process::Process::new(pid).ok();
    let name = process.as_ref().and_then(|it| it.stat().ok()).map(|stat| stat.comm);
    let environment = process.and_then(|it| it.environ().ok()).unwrap_or_default();
    let rank = |name| environment.get(OsStr::new(name))?.to_str()?.trim().parse().ok();
    let (name, rank) = (name.unwrap_or_default(), RANKS.into_iter().find_map(rank));
    Process { pid, name, rank, ..Process::default() }
}

fn is_stopped(pid: i32) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// What the process behind one socket says. `None` if it has gone, or is none of those wanted.
fn ask((name, inode): (SocketName, u64), pids: &[i32]) -> Option<Process> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).ok()?;
    let connected = socket.connect(&name.address().ok()?);
    // The kernel knows better than the name, and also across namespaces. But the calls that a
    // stopped process has not taken fill its backlog.
    let (pid, owner) = match &connected {
        Ok(()) => peer_credentials(socket.as_fd()).map(|peer| (peer.pid, peer.uid)).ok()?,
        Err(_) => (name.pid, holder(name.pid, inode)?),
    };
    // One that has no id in our namespace goes by its own, negated, which names no other here.
    let pid = if pid == 0 { name.pid.saturating_abs().saturating_neg() } else { pid };
    if !may_ask(owner) || !pids.is_empty() && !pids.contains(&pid) {
        return None;
    }
    let blank = Process { pid, libraries: vec![name.library], ..Process::default() };
    let mut process = blank.clone();
    let outcome = match is_stopped(pid) {
        true => Err(ErrorKind::TimedOut.into()),
        false => connected.and_then(|()| read(&socket, &mut process)),
    };
    match outcome.map_err(|error| error.kind()) {
        Ok(()) => process.settle(),
        Err(_) if is_stopped(pid) => process = Process { state: State::Stopped, ..blank },
        Err(_) if !listeners().ok()?.contains_key(&name) => return None,
        Err(_) => process = Process { state: State::Silent, ..blank },
    }
    Some(process)
}

fn read(socket: &Socket, process: &mut Process) -> io::Result<()> {
    rustix::net::send(socket, REQUEST, SendFlags::NOSIGNAL)?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(SILENCE))?;
    let answer = Until { socket, deadline: Instant::now() + PATIENCE };
    for line in BufReader::new(answer.take(LONGEST)).lines() {
        match line? {
            line if line.is_empty() => {}
            line => match serde_json::from_str(&line)? {
                Record::End => return Ok(()),
                record => process.add(record),
            },
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

/// A socket that may not trickle for ever.
struct Until<'a> {
    socket: &'a Socket,
    deadline: Instant,
}

impl Read for Until<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        match Instant::now() < self.deadline {
            true => self.socket.read(room),
            false => Err(ErrorKind::TimedOut.into()),
        }
    }
}

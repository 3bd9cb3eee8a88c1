//! The longest pause of a polling thread with 10,000 peers on tcp, with and without snapshots.
//!
//! `cargo bench -p weft-top` runs it, on loopback. It needs two cores, and a `ulimit -Hn` of 20,000.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_setaffinity};
use weft::{Address, Buffer, Caps, Endpoint, Peer, Progress, Query};

const PEERS: usize = 10_000;
const SNAPSHOTS: usize = 10;
/// Processes that the peers are spread over.
const HOSTS: usize = 5;

fn query() -> Query {
    let caps = Caps::TAGGED | Caps::DIRECTED_RECV;
    Query::new().provider("tcp").local("127.0.0.1", 0).caps(caps).progress(Progress::MANUAL)
}

fn main() -> Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let limit = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit)?;
    if let Ok(hub) = std::env::var("WEFT_HUB") {
        sched_setaffinity(None, &both_cores())?;
        return be_peers(&hub.parse()?);
    }
    // All but the polling thread share the other core, so that its pauses are the library's.
    pin(1)?;
    let hub = query().open()?;
    let mut start = Command::new(std::env::current_exe()?);
    start.env("WEFT_HUB", hub.address()?.to_string()).stdin(Stdio::piped());
    let hosts = (0..HOSTS).map(|_| start.spawn()).collect::<Result<Vec<_>, _>>()?;
    pin(0)?;
    let mut posted = Vec::new();
    for _ in 0..PEERS {
        let name = hub.recv(Peer::ANY.tag(1), Buffer::zeroed(64)).wait()?.buffer;
        posted.push(hub.recv(hub.insert(&name)?.tag(2), Buffer::zeroed(8)));
    }
    for host in &hosts {
        kill_process(Pid::from_child(host), Signal::STOP)?;
    }
    let end = Instant::now() + Duration::from_secs(1);
    longest_pause(&hub, || Instant::now() > end);

    let (start, mut with) = (Instant::now(), Vec::new());
    for _ in 0..SNAPSHOTS {
        let mut top = Command::new(env!("CARGO_BIN_EXE_fi_top"));
        top.args(["--json", &std::process::id().to_string()]);
        let asking = std::thread::spawn(move || pin(1).and_then(|()| top.output()));
        with.push(longest_pause(&hub, || asking.is_finished()));
        let json = String::from_utf8(asking.join().expect("it does not panic")?.stdout)?;
        ensure!(json.matches("\"state\":\"open\"").count() == PEERS, "a snapshot lacks peers");
    }
    let each = start.elapsed() / SNAPSHOTS as u32;
    let quiet = |_| {
        let end = Instant::now() + each;
        longest_pause(&hub, || Instant::now() > end)
    };
    let mut without: Vec<Duration> = (0..SNAPSHOTS).map(quiet).collect();
    with.sort();
    without.sort();
    println!("a snapshot of {PEERS} peers takes {each:.1?}");
    println!("the longest pause during each: {with:.1?}\nin as long without: {without:.1?}");
    for mut host in hosts {
        host.kill()?;
        host.wait()?;
    }
    Ok(())
}

fn both_cores() -> CpuSet {
    let mut both = CpuSet::new();
    (0..2).for_each(|core| both.set(core));
    both
}

fn pin(core: usize) -> std::io::Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}

fn longest_pause(hub: &Endpoint, is_over: impl Fn() -> bool) -> Duration {
    let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
    while !is_over() {
        hub.progress();
        let now = Instant::now();
        longest = longest.max(now - std::mem::replace(&mut last, now));
    }
    longest
}

fn be_peers(hub: &Address) -> Result<()> {
    let mut peers = Vec::new();
    for _ in 0..PEERS / HOSTS {
        let endpoint = query().open()?;
        let to = endpoint.insert(hub)?.tag(1);
        endpoint.send(to, endpoint.address()?.to_vec()).wait()?;
        peers.push(endpoint);
    }
    std::io::stdin().read_to_end(&mut Vec::new())?;
    std::process::exit(0)
}

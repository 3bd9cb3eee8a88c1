//! The longest pause of a polling thread with 10,000 peers on tcp, with and without snapshots.
//!
//! `cargo bench -p weft-top` runs it, on loopback. It needs 60,000 descriptors.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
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
        return be_peers(&hub.parse()?);
    }
    let hub = query().open()?;
    let mut start = Command::new(std::env::current_exe()?);
    start.env("WEFT_HUB", hub.address()?.to_string()).stdin(Stdio::piped());
    let hosts = (0..HOSTS).map(|_| start.spawn()).collect::<Result<Vec<_>, _>>()?;
    let mut posted = Vec::new();
    for _ in 0..PEERS {
        let name = hub.recv(Peer::ANY.tag(1), Buffer::zeroed(64)).wait()?.buffer;
        posted.push(hub.recv(hub.insert(&name)?.tag(2), Buffer::zeroed(8)));
    }
    std::thread::sleep(Duration::from_secs(2));

    let (start, mut with) = (Instant::now(), Duration::ZERO);
    for _ in 0..SNAPSHOTS {
        let mut top = Command::new(env!("CARGO_BIN_EXE_fi_top"));
        top.args(["--json", &std::process::id().to_string()]);
        let asking = std::thread::spawn(move || top.output());
        with = with.max(longest_pause(&hub, || asking.is_finished()));
        let json = String::from_utf8(asking.join().expect("it does not panic")?.stdout)?;
        ensure!(json.matches("\"state\":\"open\"").count() == PEERS, "a snapshot lacks peers");
    }
    let (each, end) = (start.elapsed() / SNAPSHOTS as u32, Instant::now() + start.elapsed());
    let without = longest_pause(&hub, || Instant::now() > end);
    println!("a snapshot of {PEERS} peers takes {each:.1?}");
    println!(
        "the longest pause is {with:.1?} during {SNAPSHOTS} of them, and {without:.1?} without"
    );
    for mut host in hosts {
        host.kill()?;
        host.wait()?;
    }
    Ok(())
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

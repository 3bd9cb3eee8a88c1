//! Connections between hosts, on a virtual clock. Each keeps its packets in order, and a cut path
//! holds them until it is mended, as TCP would.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_connect::Refusal;

pub const LONGEST_LATENCY: Duration = Duration::from_millis(5);

pub type Host = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub number: u32,
    pub caller: Host,
    pub callee: Host,
}

impl Connection {
    pub fn peer_of(self, host: Host) -> Host {
        if host == self.caller { self.callee } else { self.caller }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packet {
    Open,
    Hello { key: u8, version: u16 },
    Welcome,
    Refused(Refusal),
    NobodyListens,
    HangUp,
    Probe,
    Answer,
}

pub struct Network {
    pub rng: Rng,
    /// The virtual clock.
    pub elapsed: Duration,
    start: Instant,
    connections: u32,
    /// By connection and recipient: the packets, with their times of arrival.
    queues: BTreeMap<(Connection, Host), Vec<(Duration, Packet)>>,
    cut: BTreeSet<(Host, Host)>,
    /// The hosts whose process is stopped. Their packets wait for them.
    pub stopped: BTreeSet<Host>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (queues, cut, stopped) = Default::default();
        let (rng, start) = (Rng::with_seed(seed), Instant::now());
        Self { rng, elapsed: Duration::ZERO, start, connections: 0, queues, cut, stopped }
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed
    }

    pub fn nanos(&self) -> u64 {
        self.elapsed.as_nanos() as u64
    }

    pub fn since_start(&self, time: Instant) -> Duration {
        time - self.start
    }

    pub fn open(&mut self, caller: Host, callee: Host) -> Connection {
        self.connections += 1;
        let connection = Connection { number: self.connections, caller, callee };
        self.send(caller, connection, Packet::Open);
        connection
    }

    pub fn send(&mut self, from: Host, connection: Connection, packet: Packet) {
        let latency = Duration::from_micros(self.rng.u64(1..=LONGEST_LATENCY.as_micros() as u64));
        let queue = self.queues.entry((connection, connection.peer_of(from))).or_default();
        queue.push((self.elapsed + latency, packet));
    }

    pub fn set_cut(&mut self, a: Host, b: Host, is_cut: bool) {
        for path in [(a, b), (b, a)] {
            _ = if is_cut { self.cut.insert(path) } else { self.cut.remove(&path) };
        }
    }

    fn next(&self) -> Option<(Duration, (Connection, Host))> {
        let open =
            self.queues.iter().filter(|((it, _), _)| !self.cut.contains(&(it.caller, it.callee)));
        let open = open.filter(|((_, to), _)| !self.stopped.contains(to));
        open.map(|(&key, queue)| (queue[0].0, key)).min()
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.next().map(|(time, _)| time)
    }

    /// The next packet that has arrived, with its recipient.
    pub fn receive(&mut self) -> Option<(Host, Connection, Packet)> {
        let (_, key) = self.next().filter(|&(time, _)| time <= self.elapsed)?;
        let queue = self.queues.get_mut(&key)?;
        let (_, packet) = queue.remove(0);
        if queue.is_empty() {
            self.queues.remove(&key);
        }
        Some((key.1, key.0, packet))
    }
}

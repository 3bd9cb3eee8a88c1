//! One rank's view of a case: who it is, and a channel to each other rank that bypasses the library.

use std::fmt::Display;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::options::Options;
use crate::targets::Target;

/// The exit status of a case that does not apply.
pub const SKIPPED: i32 = 77;

/// A channel from each rank to each rank: the sending end, and the receiving one.
pub struct Wiring(Vec<Vec<(UnixDatagram, UnixDatagram)>>);

impl Wiring {
    pub fn new(ranks: usize) -> Self {
        let channel =
            |_| UnixDatagram::pair().inspect(|ends| ends.1.set_nonblocking(true).unwrap());
        Self((0..ranks).map(|_| (0..ranks).map(channel).map(Result::unwrap).collect()).collect())
    }
}

pub struct Job<'a> {
    pub rank: usize,
    pub size: usize,
    pub target: Target,
    pub options: Options,
    wiring: &'a Wiring,
}

impl<'a> Job<'a> {
    pub fn new(rank: usize, target: Target, options: Options, wiring: &'a Wiring) -> Self {
        Self { rank, size: wiring.0.len(), target, options, wiring }
    }

    /// The other rank of two.
    pub fn other(&self) -> usize {
        self.rank ^ 1
    }

    pub fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Ends the case as one that does not apply.
    pub fn skip(&self, reason: impl Display) -> ! {
        let line = format!("skipped: {reason}\n");
        eprint!("{line}");
        std::process::exit(SKIPPED)
    }

    /// Skips the case for want of a feature, unless the provider is meant to have them all.
    #[track_caller]
    pub fn lacks(&self, feature: impl Display) -> ! {
        assert!(!self.target.complete, "{feature}");
        self.skip(feature)
    }

    pub fn tell(&self, to: usize, bytes: &[u8]) {
        self.wiring.0[self.rank][to].0.send(bytes).unwrap();
    }

    pub fn try_hear(&self, from: usize) -> Option<Vec<u8>> {
        let channel = &self.wiring.0[from][self.rank].1;

        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::TRUNC;
        let (_, len) = rustix::net::recv(channel, &mut [0u8; 0], flags).ok()?;
        let mut bytes = vec![0; len];
        channel.recv(&mut bytes).ok().map(|_| bytes)
    }

    /// Waits for a rank's word without calling the library.
    #[track_caller]
    pub fn hear(&self, from: usize) -> Vec<u8> {
        self.until("word from another rank", || self.try_hear(from))
    }

    /// Waits for all ranks without calling the library.
    #[track_caller]
    pub fn barrier(&self) {
        self.others().for_each(|rank| self.tell(rank, &[]));
        for rank in self.others() {
            self.hear(rank);
        }
    }

    /// Repeats an attempt, with naps, until it gives something.
    #[track_caller]
    pub fn until<T>(&self, what: impl Display, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = (0..4).find_map(|_| attempt()) {
                return value;
            }
            let waited = start.elapsed();
            assert!(waited < self.options.patience, "still no {what} after {waited:.0?}");
            std::thread::sleep(Duration::from_micros(if waited.as_secs() < 2 { 20 } else { 500 }));
        }
    }

    /// All that the case's processes have logged so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read("/proc/self/fd/2").unwrap()).into_owned()
    }

    /// Ends this rank as a crash would.
    pub fn die(&self) -> ! {
        kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        unreachable!()
    }

    /// Every rank's process id.
    pub fn pids(&self) -> Vec<Pid> {
        (0..self.size).for_each(|rank| self.tell(rank, &std::process::id().to_ne_bytes()));
        let pid = |rank| Pid::from_raw(i32::from_ne_bytes(self.hear(rank).try_into().unwrap()));
        (0..self.size).map(pid).map(Option::unwrap).collect()
    }
}

//! What a seed makes the processes and the network do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_api::{Fabric, Info, Result};
use weft_composite::Bundle;
use weft_transport::{Network, TransportFabric};
use weft_transport_kit::Clock;
use weft_transport_kit::sim::{Conditions, Direct, Simulated, World};

use super::process::{Activity, LONGEST, Process};
use crate::peer::Peer;

pub const EAGER_LIMIT: usize = 4096;
const TICK: Duration = Duration::from_micros(400);
/// Longer than any stop or cut, and than any wait that follows one.
const CALM: Duration = Duration::from_secs(8);

pub struct Job {
    /// Every life of every endpoint, oldest first.
    pub processes: Vec<Process>,
    /// For each message, the process that had its destination's address when it was posted.
    pub addressees: Vec<Option<usize>>,
    /// How often the links between two processes were reset.
    resets: BTreeMap<(usize, usize), usize>,
    /// The pairs of processes of which the first has outlived a predecessor of the second.
    successions: Vec<(usize, usize)>,
    pub confirms: bool,
    pub cuts: usize,
    /// The rail that is cut, between which addresses, and until when.
    cut: Option<(usize, u16, u16, Instant)>,
    rails: Vec<World>,
    fabric: Arc<dyn Fabric>,
    peers: u16,
    rng: Rng,
}

struct Rails(Vec<World>);

impl TransportFabric for Rails {
    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(Bundle(self.0.iter().map(|rail| Arc::new(rail.clone()) as _).collect())))
    }
}

impl Job {
    pub fn run(seed: u64) -> Self {
        let mut job = Self::new(seed);
        (0..job.peers).for_each(|address| job.start(address));
        // Each seed has only some kinds of fault, so that the others' effects are not excused.
        let kinds = [(); 3].map(|()| job.rng.bool());
        for _ in 0..job.rng.usize(10..60) {
            job.step(kinds);
        }
        job.settle();
        job
    }

    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let conditions = Conditions {
            capacity: [3000, 60_000, 1 << 20][rng.usize(..3)],
            cuts: [0.0, 0.0, 0.02][rng.usize(..3)],
            latency: Duration::from_micros([0, 100, 1000][rng.usize(..3)]),
            eager_limit: EAGER_LIMIT,
            direct: [Direct::Never, Direct::Any][rng.usize(..2)],
            settles_crossings: rng.bool(),
            confirms: rng.bool(),
            ..Conditions::default()
        };
        let count = if seed % 3 == 2 { 2 } else { 1 };
        let rails: Vec<_> =
            (0..count).map(|rail| World::new(2 * seed + rail, conditions)).collect();
        // Each world has started at its own instant.
        let start = rails.iter().map(World::now).max().unwrap();
        rails.iter().for_each(|rail| rail.advance(start - rail.now()));
        let fabric = match &rails[..] {
            [only] => weft_engine::cell_fabric::<Simulated>(Arc::new(only.clone())),
            _ => weft_engine::fabric(Arc::new(Rails(rails.clone()))),
        };
        let (processes, addressees, resets, successions, cuts, cut) = Default::default();
        let (confirms, peers) = (conditions.confirms, rng.u16(2..=3));
        Self {
            processes,
            addressees,
            resets,
            successions,
            confirms,
            cuts,
            cut,
            rails,
            fabric,
            peers,
            rng,
        }
    }

    pub fn resets(&self, a: usize, b: usize) -> usize {
        self.resets.get(&(a.min(b), a.max(b))).copied().unwrap_or(0)
    }

    /// Whether a sender may have had a link to an earlier process at a receiver's address.
    pub fn has_outlived_predecessor(&self, sender: usize, receiver: usize) -> bool {
        self.successions.contains(&(sender, receiver))
    }

    fn now(&self) -> Instant {
        self.rails[0].now()
    }

    fn at(&self, address: u16) -> Option<usize> {
        self.processes.iter().position(|it| it.address == address && !it.has_ended())
    }

    fn start(&mut self, address: u16) {
        let new = self.processes.len();
        if self.processes.iter().any(|it| it.address == address) {
            let others: Vec<_> = (0..self.peers).filter_map(|other| self.at(other)).collect();
            self.successions.extend(others.into_iter().map(|other| (other, new)));
        }
        let peer = Peer::open(self.fabric.clone(), address, &Vec::from_iter(0..self.peers));
        self.processes.push(Process::new(peer, address));
    }

    fn step(&mut self, [resets, ends, cuts]: [bool; 3]) {
        let a = self.rng.u16(..self.peers);
        let b = (a + self.rng.u16(1..self.peers)) % self.peers;
        let Some(own) = self.at(a) else { return self.start(a) };
        let (activity, now) = (self.processes[own].activity, self.now());
        let can_call = matches!(activity, Activity::Polling | Activity::Away);
        let span = Duration::from_millis([5, 100, 900][self.rng.usize(..3)]);
        match self.rng.u8(..32) {
            0..10 if can_call => self.send(own, b),
            10..13 if can_call => self.processes[own].keep_posted(self.rng.usize(..20)),
            13..15 if can_call => self.processes[own].activity = Activity::Away,
            15 if can_call => self.processes[own].activity = Activity::Polling,
            16 if can_call => {
                self.processes[own].run(now);
                self.processes[own].activity = Activity::Stopped(now + span);
            }
            17..20 if resets => self.reset(a, b),
            20..22 if ends && can_call => self.processes[own].activity = Activity::Parting,
            22 if ends => {
                (0..self.rails.len())
                    .for_each(|rail| self.rails[rail].kill(self.on_rail(rail, own)));
                self.processes[own].end(Activity::Killed);
            }
            23..26 if cuts && self.rails.len() > 1 && self.cut.is_none() => {
                let (rail, Some(other)) = (self.rng.usize(..2), self.at(b)) else { return };
                let [a, b] = [own, other].map(|process| self.on_rail(rail, process));
                self.rails[rail].stall(a, b);
                (self.cut, self.cuts) = (Some((rail, a, b, now + 3 * span)), self.cuts + 1);
            }
            26 => _ = self.pass(span, 0),
            _ => {
                let ticks = self.rng.u32(1..8);
                self.pass(ticks * TICK, 0);
            }
        }
    }

    /// One message, a few, or more than a link's first credits cover.
    fn send(&mut self, from: usize, to: u16) {
        let (count, len) = match self.rng.u8(..80) {
            0 => (1100, 8),
            1..4 => (80, 4096),
            _ => (self.rng.usize(1..5), [8, 8, 300, 4096, LONGEST][self.rng.usize(..5)]),
        };
        let is_inject = len <= 4096 && self.rng.bool();
        for _ in 0..count {
            if self.processes[from].send(self.addressees.len(), to, len, is_inject) {
                self.addressees.push(self.at(to));
            }
        }
    }

    fn reset(&mut self, a: u16, b: u16) {
        let (Some(a), Some(b)) = (self.at(a), self.at(b)) else { return };
        let rail = self.rng.usize(..self.rails.len());
        self.rails[rail].reset(self.on_rail(rail, a), self.on_rail(rail, b));
        *self.resets.entry((a.min(b), a.max(b))).or_default() += 1;
    }

    /// A process's address on a rail. The second rail numbers its endpoints as they open.
    fn on_rail(&self, rail: usize, process: usize) -> u16 {
        if rail == 0 { self.processes[process].address } else { process as u16 }
    }

    /// Lets time pass, with that many receives kept posted. Says whether anything has happened.
    fn pass(&mut self, span: Duration, receives: usize) -> bool {
        let (end, mut step, mut was_busy) = (self.now() + span, TICK, false);
        while self.now() < end {
            let now = self.now();
            if let Some((rail, a, b, _)) = self.cut.take_if(|cut| cut.3 <= now) {
                self.rails[rail].resume(a, b);
            }
            let written =
                |rails: &[World]| rails.iter().map(|it| it.counts().written).sum::<usize>();
            let (before, mut is_busy) = (written(&self.rails), false);
            for process in &mut self.processes {
                if process.activity == Activity::Polling {
                    process.keep_posted(receives);
                }
                is_busy |= process.run(now);
            }
            is_busy |= written(&self.rails) > before;
            was_busy |= is_busy;
            // The steps grow while nothing happens, but stay short while a process parts.
            let is_parting = self.processes.iter().any(|it| it.activity == Activity::Parting);
            let longest = Duration::from_millis(if is_parting { 20 } else { 200 });
            step = if is_busy { TICK } else { (2 * step).min(longest) };
            self.rails.iter().for_each(|rail| rail.advance(step.min(end - now)));
        }
        was_busy
    }

    /// Partings end while the others still stay away. Then those receive all that is left.
    fn settle(&mut self) {
        let start = self.now();
        while self.processes.iter().any(|it| it.activity == Activity::Parting) {
            assert!(self.now() - start < 2 * CALM, "a parting hangs");
            self.pass(Duration::from_millis(200), 0);
        }
        for process in self.processes.iter_mut().filter(|it| it.activity == Activity::Away) {
            process.activity = Activity::Polling;
        }
        self.pass(CALM, 64);
    }
}

//! Two hosts, a simulated world for each rail between them, and the passing of time.

use std::fmt;
use std::time::{Duration, Instant};

use weft_transport::Transport;
use weft_transport_kit::Clock;
use weft_transport_kit::sim::{Conditions, World, address};

use super::host::{Host, Ledger};
use super::rail::Traits;

pub const SECOND: Duration = Duration::from_secs(1);
/// The longest that a link may stand still after a loss.
pub const FAILOVER: Duration = Duration::from_secs(2);
/// How often hosts poll while anything is under way.
pub const STEP: Duration = Duration::from_millis(10);

pub struct Net {
    pub hosts: [Host; 2],
    pub worlds: Vec<World>,
    pub is_cut: Vec<bool>,
    /// Whether each host's confirmed bytes must have been delivered.
    pub has_parted: [bool; 2],
    pub elapsed: Duration,
    start: Instant,
}

impl Net {
    /// Host 0 has called host 1, and both know the other's rails.
    pub fn new(seed: u64, rails: &[Conditions], traits: Traits, landing: usize) -> Self {
        let world = |(rail, &conditions)| World::new(seed << 4 | rail as u64, conditions);
        let worlds: Vec<_> = rails.iter().enumerate().map(world).collect();
        // Each world has started at its own instant, and a seed must replay.
        let start = worlds.iter().map(World::now).max().unwrap();
        worlds.iter().for_each(|world| world.advance(start - world.now()));
        let mut hosts = [(); 2].map(|()| Host::new(&worlds, traits, landing));
        hosts.iter_mut().for_each(|host| host.upkeep(start));
        hosts[0].transport().connect(&address(1)).unwrap();
        let (is_cut, has_parted) = (vec![false; rails.len()], [false; 2]);
        let mut net = Self { hosts, worlds, is_cut, has_parted, elapsed: Duration::ZERO, start };
        net.run(SECOND / 2);
        assert!(net.hosts.iter().all(|host| host.ledger.is_open));
        net
    }

    /// Has a host send `len` more bytes, in writes of `piece`.
    pub fn send(&mut self, side: usize, len: usize, piece: usize) {
        let host = &mut self.hosts[side];
        (host.wanted, host.piece) = (host.wanted + len, piece);
        host.write();
    }

    /// Lets nothing pass on a rail, without a word to either end.
    pub fn cut(&mut self, rail: usize) {
        self.is_cut[rail] = true;
        self.worlds[rail].stall(0, 1);
    }

    pub fn restore(&mut self, rail: usize) {
        self.is_cut[rail] = false;
        self.worlds[rail].resume(0, 1);
    }

    /// Breaks a rail's links. If it is cut, its ends learn of that when it is restored.
    pub fn reset(&mut self, rail: usize) {
        self.worlds[rail].reset(0, 1);
        if self.is_cut[rail] {
            self.cut(rail);
        }
    }

    pub fn has_delivered_all(&self) -> bool {
        (0..2).all(|side| self.hosts[side].wanted == self.hosts[1 - side].ledger.received)
    }

    pub fn run(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Says whether the condition has come to hold in that time.
    pub fn run_until(&mut self, span: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let (end, mut idle_steps) = (self.elapsed + span, 0);
        while !is_done(self) {
            if self.elapsed == end {
                return false;
            }
            let now = self.start + self.elapsed;
            // Rails that cut deliveries short need many polls for what has arrived.
            while self.hosts[0].step(now) | self.hosts[1].step(now) {
                idle_steps = 0;
            }
            self.check();
            idle_steps = if self.is_quiet() { idle_steps + 1 } else { 0 };
            let due = self.hosts.iter().filter_map(Host::deadline).min();
            let rest = due.map_or(span, |due| due.saturating_duration_since(now));
            let step = if idle_steps > 1 { rest.max(STEP) } else { STEP };
            let step = step.min(end - self.elapsed);
            self.worlds.iter().for_each(|world| world.advance(step));
            self.elapsed += step;
        }
        true
    }

    fn is_quiet(&self) -> bool {
        let is_stopped = self.hosts.iter().any(|host| host.is_stopped);
        let mut worlds = self.worlds.iter().zip(&self.is_cut);
        is_stopped || worlds.all(|(world, &is_cut)| is_cut || world.is_quiet())
    }

    fn check(&self) {
        for side in 0..2 {
            let (ours, theirs) = (&self.hosts[side].ledger, &self.hosts[1 - side].ledger);
            assert!(theirs.received <= ours.sent, "more arrived than was taken");
            if self.has_parted[side] || ours.cause.is_some() {
                assert!(ours.confirmed <= theirs.received, "bytes are confirmed but not delivered");
            }
        }
    }
}

impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {:?}, cut {:?}", self.elapsed, self.is_cut)?;
        self.hosts.iter().try_for_each(|Host { wanted, sleeps, ledger, .. }| {
            let Ledger { sent, confirmed, received, cause, .. } = ledger;
            write!(
                f,
                "\n{wanted} wanted, {sent} sent, {confirmed} confirmed, {received} received"
            )?;
            write!(f, ", sleeps: {sleeps}, end: {cause:?}")
        })
    }
}

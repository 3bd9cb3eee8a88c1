//! Random traffic and faults that leave one rail, and then one of the ways in which a link ends.

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use weft_transport::Transport;
use weft_transport_kit::sim::{Conditions, Direct, Plane};

use super::host::LINK;
use super::mover::{Mover, Way};
use super::net::{FAILOVER, Net, SECOND, STEP};
use super::rail::Traits;

const LONGEST: usize = 100_000;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SEEDS") else { return 0..300 };
    let number = |text: &str| text.trim().parse().expect("WEFT_SEEDS is a number, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

struct Script {
    net: Net,
    /// Present if the rails have a memory plane.
    mover: Option<Mover>,
    /// How many of its transfers have failed, and have succeeded.
    outcomes: [usize; 2],
    rng: Rng,
    traits: Traits,
    /// Whether all writes are short, so that only a fault has further rails dialled.
    stays_short: bool,
    /// When the last thing was done to the network or the hosts.
    last_event: Duration,
    /// How many events may have cost a warning.
    faults: usize,
}

impl Script {
    fn new(seed: u64, plane: Plane) -> Self {
        let mut rng = Rng::with_seed(seed);
        let conditions = |_| Conditions {
            capacity: [40_000, 150_000, 1 << 20][rng.usize(..3)],
            cuts: [0.0, 0.0, 0.1][rng.usize(..3)],
            latency: STEP * rng.u32(..3) / 2,
            plane,
            direct: Direct::Early,
            ..Conditions::default()
        };
        let rails: Vec<_> = (0..2 + seed % 3 / 2).map(conditions).collect();
        let holds = [0, 0, 30_000, 100_000][rng.usize(..4)];
        let traits = Traits { holds, knows_listeners: rng.u8(..3) > 0, ..Traits::default() };
        let mut net = Net::new(seed, &rails, traits, [0, 3000, 70_000][rng.usize(..3)]);
        net.hosts.iter_mut().for_each(|host| host.sleeps = rng.u8(..3) == 0);
        let mover = (plane != Plane::Absent).then(|| Mover::new(&net, LONGEST));
        let (stays_short, last_event) = (rng.bool(), net.elapsed);
        Self { stays_short, last_event, net, mover, outcomes: [0; 2], rng, traits, faults: 0 }
    }

    /// Starts a direct transfer, unless one is under way.
    fn transfer(&mut self) {
        self.check_transfer();
        if let Some(mover) = self.mover.as_mut().filter(|mover| !mover.is_busy()) {
            let way = [Way::Write, Way::Write, Way::Read, Way::Payload][self.rng.usize(..4)];
            let len = self.rng.usize(1..=if self.stays_short { 2000 } else { LONGEST });
            mover.start(&mut self.net, way, len);
        }
    }

    /// Returns whether none is under way any more.
    fn check_transfer(&mut self) -> bool {
        let Some(mover) = &mut self.mover else { return true };
        if let Some(has_succeeded) = mover.finish(&mut self.net) {
            self.outcomes[usize::from(has_succeeded)] += 1;
        }
        !mover.is_busy()
    }

    fn send(&mut self, side: usize) {
        let is_long = !self.stays_short && self.rng.bool();
        let piece = self.rng.usize(if is_long { 17_000..100_000 } else { 1..2000 });
        if !self.net.hosts.iter().any(|host| host.is_stopped) {
            self.transfer();
        }
        self.net.send(side, piece * self.rng.usize(1..4), piece);
        self.last_event = self.net.elapsed;
    }

    /// Cuts, restores or resets a rail.
    fn meddle(&mut self) {
        let rail = self.rng.usize(..self.net.worlds.len());
        let whole = self.net.is_cut.iter().filter(|&&is_cut| !is_cut).count();
        if self.rng.u8(..3) == 0 {
            self.net.reset(rail);
        } else if self.net.is_cut[rail] {
            self.net.restore(rail);
        } else {
            if whole == 1 {
                // The traffic has to move to a rail that has only just returned.
                let other = self.net.is_cut.iter().position(|&is_cut| is_cut).unwrap();
                self.net.restore(other);
            }
            self.net.cut(rail);
        }
        (self.last_event, self.faults) = (self.net.elapsed, self.faults + 1);
    }

    /// Stops a host while the other sends. A link that has lost its last subflow waits for
    /// only so long, so it is at rest first if the stop may outlast that.
    fn stop(&mut self) {
        let (side, is_long) = (self.rng.usize(..2), self.rng.bool());
        if is_long || !self.traits.knows_listeners {
            self.wait(FAILOVER * 2);
        }
        self.faults += usize::from(is_long);
        self.net.hosts[side].is_stopped = true;
        self.send(1 - side);
        self.net.run(STEP * self.rng.u32(..if is_long { 800 } else { 150 }));
        self.net.hosts[side].is_stopped = false;
        self.last_event = self.net.elapsed;
        self.wait(FAILOVER);
    }

    /// Lets time pass, in which the link must stay and catch up.
    #[track_caller]
    fn wait(&mut self, span: Duration) {
        let until_due = (self.last_event + FAILOVER).saturating_sub(self.net.elapsed);
        self.net.run(span.min(until_due));
        if span >= until_due {
            assert!(self.net.has_delivered_all(), "the stream stood still: {}", self.net);
            assert!(self.check_transfer(), "a transfer stood still: {}", self.net);
            for ledger in self.net.hosts.iter().map(|host| &host.ledger) {
                assert_eq!(ledger.confirmed, ledger.sent, "bytes stay unconfirmed");
            }
            self.net.run(span - until_due);
        }
        self.net.hosts.iter().for_each(|host| assert_eq!(host.ledger.cause, None));
    }

    fn play(&mut self) {
        for _ in 0..self.rng.usize(..10) {
            match self.rng.u8(..16) {
                0 => self.stop(),
                1..8 => self.meddle(),
                side => self.send(usize::from(side % 2)),
            }
            let most = [1, 5, 100, 400][self.rng.usize(..4)];
            let span = STEP * self.rng.u32(..most);
            self.wait(span);
        }
        for host in &self.net.hosts {
            assert!(host.warnings() <= self.faults, "a loss was warned of twice");
        }
        let side = self.rng.usize(..2);
        match self.rng.u8(..4) {
            0 => self.wait(FAILOVER),
            1 => self.close(side),
            2 => self.part(side),
            _ => self.die(side),
        }
    }

    /// Bytes are sent, and a rail may fail under them.
    fn last_words(&mut self, side: usize) {
        self.send(side);
        if self.rng.bool() {
            self.meddle();
        }
    }

    fn close(&mut self, side: usize) {
        self.last_words(side);
        let closer = &mut self.net.hosts[side];
        closer.wanted = closer.ledger.sent;
        closer.transport().close(LINK);
        let have_ended = |net: &Net| net.hosts.iter().all(|host| host.ledger.cause.is_some());
        assert!(self.net.run_until(FAILOVER, have_ended), "a close went unnoticed");
        assert!(self.check_transfer(), "a transfer has outlived its link");
        assert_eq!(self.net.hosts[1 - side].ledger.received, self.net.hosts[side].ledger.sent);
    }

    fn part(&mut self, side: usize) {
        let sides = if self.rng.bool() { vec![side] } else { vec![side, 1 - side] };
        self.last_words(side);
        for &side in &sides {
            self.net.hosts[side].transport().part();
            // As for the engine, no earlier figure counts.
            (self.net.hosts[side].ledger.confirmed, self.net.has_parted[side]) = (0, true);
        }
        let is_confirmed = |net: &Net| {
            sides.iter().all(|&side| net.hosts[side].ledger.confirmed == net.hosts[side].wanted)
        };
        assert!(self.net.run_until(FAILOVER, is_confirmed), "parting takes too long: {}", self.net);
        self.net.hosts[side].rails = None;
        self.expect_end(1 - side);
    }

    fn die(&mut self, side: usize) {
        self.wait(FAILOVER);
        self.send(side);
        let (span, is_whole) = (STEP * self.rng.u32(..3), !self.net.is_cut.contains(&true));
        self.net.run(span);
        self.net.hosts[side].kill();
        self.expect_end(1 - side);
        let (dead, survivor) = (&self.net.hosts[side].ledger, &self.net.hosts[1 - side].ledger);
        assert!(!is_whole || survivor.received >= dead.confirmed, "confirmed bytes were lost");
    }

    /// The other host has gone. Word of that may wait for a rail to return.
    fn expect_end(&mut self, side: usize) {
        (0..self.net.worlds.len()).for_each(|rail| self.net.restore(rail));
        let has_ended = |net: &Net| net.hosts[side].ledger.cause.is_some();
        // Word of a reset may come late, and then looks like a rail's loss.
        let is_plain = self.traits.knows_listeners || self.faults == 0;
        let limit = if is_plain { SECOND / 2 } else { FAILOVER };
        assert!(self.net.run_until(limit, has_ended), "the peer's end went unnoticed");
    }
}

/// Gives the time that the run took, the warnings, and the bytes that each rail carried.
fn simulate(seed: u64) -> (Duration, usize, Vec<usize>) {
    let mut script = Script::new(seed, Plane::Absent);
    script.play();
    let Net { hosts, worlds, elapsed, .. } = script.net;
    let warnings = hosts.iter().map(|host| host.warnings()).sum();
    (elapsed, warnings, worlds.iter().map(|world| world.counts().written).collect())
}

#[test]
fn the_stream_outlives_all_rails_but_one() {
    let failed: Vec<_> =
        seeds().filter(|&seed| catch_unwind(|| simulate(seed)).is_err()).take(5).collect();
    assert!(failed.is_empty(), "replay with WEFT_SEEDS set to one of {failed:?}");
}

#[test]
fn direct_transfers_outlive_all_rails_but_one() {
    let (mut failed, mut succeeded) = (0, 0);
    for seed in seeds() {
        let outcomes = catch_unwind(|| {
            let mut script =
                Script::new(seed, [Plane::Ordered, Plane::Unordered][seed as usize % 2]);
            script.play();
            script.outcomes
        });
        let outcomes = outcomes.unwrap_or_else(|_| panic!("replay with WEFT_SEEDS={seed}"));
        (failed, succeeded) = (failed + outcomes[0], succeeded + outcomes[1]);
    }
    // A transfer is left to the stream if it meets a link that has no rail at all just then.
    assert!(failed <= 2 + succeeded / 8, "{failed} failed, and {succeeded} succeeded");
}

#[test]
fn a_seed_replays() {
    let runs = || (0..20).map(simulate).collect::<Vec<_>>();
    let first = runs();
    assert_eq!(first, runs());
    assert!(first.iter().any(|run| run.1 > 0), "no rail was lost");
}

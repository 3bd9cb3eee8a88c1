//! Random traffic while hosts close, exit, are killed, restart, stop and are cut off: what was
//! reported as sent reaches a living receiver, or both sides are told.

use std::collections::BTreeSet;
use std::panic::catch_unwind;

use fastrand::Rng;
use weft_api::{Errno, Flags};
use weft_reliable::{Delivery, Nanos};

use crate::host::{Application, Host, Outcome, Setup, run};
use crate::network::{MILLISECOND, Net, SECOND, Weather};
use crate::traffic::{conditions, scaled, seeds};

const TIMEOUT: Nanos = 4 * SECOND;
const LONGEST: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Lives,
    Parted,
    Killed,
}

/// One process, from its start to its end.
struct Life {
    fate: Fate,
    /// The life before it at its address.
    predecessor: Option<usize>,
    /// These two are the host's, once it has ended.
    outcomes: Vec<Outcome>,
    losses: Flags,
}

/// Its payload is its index, over and over.
#[derive(Debug)]
struct Message {
    from: usize,
    /// The life at its destination when it was posted.
    to: usize,
    len: usize,
    /// An inject has none.
    context: Option<usize>,
}

fn payload(index: usize, len: usize) -> Vec<u8> {
    vec![index as u8; len]
}

struct Cluster {
    rng: Rng,
    net: Net,
    setup: Setup,
    hosts: Vec<Host>,
    /// Each host's present life.
    present: Vec<usize>,
    lives: Vec<Life>,
    messages: Vec<Message>,
    /// Whether anybody was out of reach for so long that a peer may have given it up.
    had_outage: bool,
}

impl Cluster {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (weather, setup) = conditions(&mut rng);
        // Weather alone never lasts as long as the timeout.
        let weather = Weather {
            tells_unreachable: rng.bool(),
            delay: weather.delay.min(MILLISECOND),
            jitter: weather.jitter.min(MILLISECOND),
            loss: weather.loss.min(15),
            not_ready: weather.not_ready.min(15),
            ..weather
        };
        let net = Net::new(rng.fork(), weather);
        let setup = Setup { peer_timeout: Some(TIMEOUT), ..setup };
        let (hosts, present, lives, messages) = Default::default();
        let count = rng.u8(2..=3);
        let mut cluster =
            Self { rng, net, setup, hosts, present, lives, messages, had_outage: false };
        (0..count.into()).for_each(|host| cluster.start(host, None));
        cluster
    }

    fn start(&mut self, host: usize, predecessor: Option<usize>) {
        self.hosts.insert(host, Host::start(&self.net, host as u8, &self.setup));
        self.present.insert(host, self.lives.len());
        let (outcomes, losses) = (Vec::new(), Flags::empty());
        self.lives.push(Life { fate: Fate::Lives, predecessor, outcomes, losses });
    }

    fn remove(&mut self, host: usize, fate: Fate) -> Host {
        let (mut ended, life) = (self.hosts.remove(host), self.present.remove(host));
        let (outcomes, losses) = (std::mem::take(&mut ended.outcomes), ended.losses);
        self.lives[life] = Life { fate, outcomes, losses, ..self.lives[life] };
        ended
    }

    /// Lets up to that much time pass, with the service threads' visits.
    fn run(&mut self, span: Nanos, done: impl Fn(&[Host]) -> bool) -> bool {
        let end = self.net.world().now + span;
        loop {
            let step = end.saturating_sub(self.net.world().now).min(200 * MILLISECOND);
            if run(&self.net, &mut self.hosts, step, &done) || step == 0 {
                return done(&self.hosts);
            }
            self.hosts.iter_mut().for_each(Host::visit);
        }
    }

    /// Either far shorter than the timeout, or longer.
    fn outage(&mut self) {
        let is_long = self.rng.u8(..3) == 0;
        // The simulated device gives up at once.
        self.had_outage |= is_long || self.setup.delivery == Delivery::Unordered;
        let span = if is_long { TIMEOUT + SECOND } else { scaled(&mut self.rng, 27) };
        self.run(span, |_| false);
    }

    fn post(&mut self, from: usize, to: usize, injects: bool) {
        let len = 1 + scaled(&mut self.rng, if injects { 6 } else { 14 }) as usize;
        let (bytes, host) = (payload(self.messages.len(), len), &mut self.hosts[from]);
        host.set_away(false);
        let posted = match injects {
            true => host.inject(to as u8, &bytes).map(|()| None),
            false => host.send(to as u8, bytes, Flags::empty()).map(Some),
        };
        match posted {
            Ok(context) => {
                let (from, to) = (self.present[from], self.present[to]);
                self.messages.push(Message { from, to, len, context });
            }
            Err(error) => assert_eq!(error.errno(), Errno::EAGAIN),
        }
    }

    fn end_and_restart(&mut self, host: usize) {
        let (is_killed, exits) = (self.rng.u8(..3) == 0, self.rng.bool());
        if !is_killed {
            self.hosts[host].set_application(Application::Parting);
            let is_over = |hosts: &[Host]| hosts[host].application == Application::Parted;
            assert!(self.run(4 * TIMEOUT, is_over), "a parting hangs");
        }
        let life = self.present[host];
        let ended = self.remove(host, if is_killed { Fate::Killed } else { Fate::Parted });
        if is_killed || exits {
            ended.kill()
        } else {
            drop(ended)
        }
        let span = scaled(&mut self.rng, 26);
        self.run(span, |_| false);
        self.start(host, Some(life));
    }

    fn step(&mut self) {
        let count = self.hosts.len();
        let (host, other) = (self.rng.usize(..count), self.rng.usize(..count));
        match self.rng.u8(..24) {
            0..2 => self.end_and_restart(host),
            2 => {
                self.hosts[host].set_stopped(true);
                // What it finds in its socket afterwards may be on a link that was given up.
                (0..self.rng.u8(..3)).for_each(|_| self.post_unless_stopped(other, host));
                self.outage();
                self.hosts[host].set_stopped(false);
            }
            3 => {
                let usual = std::mem::replace(&mut self.net.world().weather.loss, 100);
                self.post_unless_stopped(other, host);
                self.outage();
                self.net.world().weather.loss = usual;
            }
            4 => self.hosts[host].set_away(true),
            5..7 => _ = self.hosts[host].receive(other as u8, LONGEST),
            7..13 => {
                let span = scaled(&mut self.rng, 25);
                self.run(span, |_| false);
            }
            _ => self.post_unless_stopped(host, other),
        }
    }

    fn post_unless_stopped(&mut self, from: usize, to: usize) {
        if !self.hosts[from].is_stopped {
            let injects = self.rng.bool();
            self.post(from, to, injects);
        }
    }

    /// Has everybody receive all that can still come, and send once more to everybody.
    fn settle(&mut self) {
        let count = self.hosts.len();
        let pairs = || (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        for (from, to) in pairs() {
            self.hosts[to].set_away(false);
            (0..self.messages.len() + 1)
                .for_each(|_| _ = self.hosts[to].receive(from as u8, LONGEST));
        }
        self.run(2 * TIMEOUT, |_| false);
        let last = self.messages.len();
        pairs().for_each(|(from, to)| self.post(from, to, false));
        self.run(TIMEOUT / 2, |_| false);
        (0..count).for_each(|_| self.remove(0, Fate::Lives).kill());
        for message in &self.messages[last..] {
            assert_eq!(self.outcome(message), Some(true), "in the end {message:?} fails");
        }
    }

    /// Whether a message was reported as sent or as failed, if either.
    fn outcome(&self, message: &Message) -> Option<bool> {
        let Some(context) = message.context else { return Some(true) };
        let outcomes = &self.lives[message.from].outcomes;
        outcomes.iter().find(|it| it.context == context).map(|it| it.result.is_ok())
    }

    fn check(&self) {
        let mut arrived = BTreeSet::new();
        for life in &self.lives {
            let mut receives: Vec<_> = life.outcomes.iter().collect();
            receives.sort_by_key(|it| it.context);
            let mut newest = vec![None; self.lives.len()];
            for bytes in receives.iter().flat_map(|it| &it.result).filter(|it| !it.is_empty()) {
                let (index, message) = (bytes[0] as usize, &self.messages[bytes[0] as usize]);
                assert!(*bytes == payload(index, message.len), "{message:?} was changed");
                assert!(arrived.insert(index), "{message:?} came twice");
                let before = newest[message.from].replace(index);
                assert!(before < Some(index), "{index}: {message:?} came after {before:?}");
            }
        }
        for (index, message) in self.messages.iter().enumerate() {
            let (sender, receiver) = (&self.lives[message.from], &self.lives[message.to]);
            let outcome = self.outcome(message);
            assert!(outcome.is_some() || sender.fate != Fate::Lives, "{message:?} hangs");
            if outcome != Some(true) || receiver.fate != Fate::Lives || arrived.contains(&index) {
                continue;
            }
            let is_excused = match sender.fate {
                // A real device gives a successor another address, and so delivers nothing to it.
                _ if self.setup.delivery == Delivery::Unordered
                    && receiver.predecessor.is_some() =>
                {
                    true
                }
                // A device's completion does not say that the peer still has the link.
                _ if message.context.is_some() && self.setup.delivery == Delivery::Lossy => false,
                Fate::Killed => true,
                // It went to the receiver's predecessor, or the parting gave up with a warning.
                Fate::Parted => receiver.predecessor.is_some() || self.had_outage,
                Fate::Lives => {
                    // An inject that fails itself has never been on a link.
                    let has_failed = sender.losses.contains(Flags::TAGGED);
                    let may_be_unknown = has_failed || receiver.predecessor.is_some();
                    sender.losses.contains(Flags::SEND)
                        && (receiver.losses.contains(Flags::RECV) || may_be_unknown)
                }
            };
            let (told, setup) = ((sender.losses, receiver.losses), &self.setup);
            assert!(
                is_excused,
                "{index}: {message:?} was lost; {:?}, {told:?}, {setup:?}",
                sender.fate
            );
        }
    }
}

fn simulate(seed: u64) {
    let mut cluster = Cluster::new(seed);
    (0..cluster.rng.u8(1..60)).for_each(|_| cluster.step());
    cluster.settle();
    cluster.check();
}

/// In these, the link to the successor breaks before it has answered our claim.
#[test]
fn an_inject_that_went_to_a_predecessor_is_reported() {
    [146, 6275, 9930].into_iter().for_each(simulate);
}

#[test]
fn what_was_reported_as_sent_arrives_or_both_sides_are_told() {
    let outcomes = seeds(12).map(|seed| (seed, catch_unwind(|| simulate(seed))));
    let failed: Vec<_> = outcomes.filter(|(_, it)| it.is_err()).map(|(seed, _)| seed).collect();
    assert!(failed.is_empty(), "replay with WEFT_SEEDS= one of {failed:?}");
}

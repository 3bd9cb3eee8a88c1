//! What a seed makes the peers and the network do. It does not depend on how the engine behaves.

use std::time::Duration;

use fastrand::Rng;
use weft_api::Flags;
use weft_transport_kit::sim::{Conditions, Direct, Plane};

const ROUNDS: usize = 6;
/// The longest message.
pub const LONGEST: usize = 140_000;
/// The lengths of the slots that each peer has in each region. An access covers one slot.
pub const SLOTS: [usize; 5] = [8, 48, 1024, 5000, 40_000];
/// The slots that are short enough for an atomic operation.
const ATOMIC_SLOTS: usize = 4;
/// A message carries its number in this many bytes, or else in its immediate data.
pub const STAMP: usize = 4;

pub struct Script {
    pub peers: u16,
    pub conditions: Conditions,
    /// Each starts and ends with the network at rest.
    pub rounds: Vec<Vec<Step>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Post(Operation),
    Poll(u16),
    /// The service thread attends to a peer whose application is absent.
    Visit(u16),
    Wait(Duration),
    /// Runs until the network is at rest.
    Settle,
    Stall(u16, u16),
    Resume(u16, u16),
    /// Breaks the links between two peers.
    Break(u16, u16),
    /// Closes an endpoint. After a crash, what it has written may be lost too.
    Stop {
        peer: u16,
        crashes: bool,
    },
    Start(u16),
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// The peer that posts it.
    pub by: u16,
    /// Its destination, target or source.
    pub other: u16,
    pub kind: Kind,
    pub len: usize,
    /// Whether its buffer is in several segments, which keeps it off the fast paths.
    pub is_split: bool,
    pub flags: Flags,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Send {
        tag: u64,
    },
    Inject {
        tag: u64,
    },
    /// A tag names its sender, so a tagged receive need not.
    Receive {
        tag: u64,
        ignore: u64,
        is_directed: bool,
    },
    Write {
        slot: usize,
    },
    Read {
        slot: usize,
    },
    /// An atomic operation that writes the slot, and fetches what it held.
    Swap {
        slot: usize,
        is_masked: bool,
    },
    /// Adds `1 << bit` to the word that all peers share. The next bit shows a doubled sum.
    Add {
        bit: u32,
        fetches: bool,
    },
    /// A write with a key that no region has.
    Trespass,
}

impl Operation {
    pub fn is_tagged(&self) -> bool {
        self.flags.contains(Flags::TAGGED)
    }

    /// A receive for whatever one peer has sent to another.
    pub fn sweeper(from: u16, to: u16, tagged: bool) -> Self {
        let kind = Kind::Receive { tag: 0, ignore: u64::MAX, is_directed: true };
        let flags = if tagged { Flags::TAGGED } else { Flags::empty() };
        Self { by: to, other: from, kind, len: LONGEST, is_split: false, flags }
    }
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let conditions = Conditions {
            capacity: pick(&mut rng, &[3000, 60_000, 1 << 20]),
            cuts: pick(&mut rng, &[0.0, 0.1, 0.6]),
            latency: Duration::from_micros(pick(&mut rng, &[0, 100, 1000])),
            eager_limit: pick(&mut rng, &[4096, 16 << 10, 128 << 10]),
            direct: pick(&mut rng, &[Direct::Never, Direct::Any, Direct::Any]),
            plane: [Plane::Absent, Plane::Immediate, Plane::Ordered, Plane::Unordered]
                [seed as usize / 2 % 4],
            mishaps: pick(&mut rng, &[0.0, 0.1]),
            settles_crossings: rng.bool(),
            confirms: seed % 2 == 1,
            ..Conditions::default()
        };
        let peers = rng.u16(3..=5);
        let round = |_| {
            let (rng, eager_limit) = (rng.fork(), conditions.eager_limit);
            Round { rng, peers, eager_limit, steps: Vec::new(), later: Vec::new(), sums: 0 }.write()
        };
        Self { peers, conditions, rounds: (0..ROUNDS).map(round).collect() }
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// One round, while it is being written.
struct Round {
    rng: Rng,
    peers: u16,
    eager_limit: usize,
    steps: Vec<Step>,
    /// Steps that come at some later time.
    later: Vec<Step>,
    sums: u32,
}

impl Round {
    fn write(mut self) -> Vec<Step> {
        // Most traffic is between two peers, so that their operations meet each other.
        let favourite = self.pair();
        let has_faults = self.rng.u8(..3) > 0;
        self.later.extend((0..self.peers).map(Step::Start));
        while self.rng.u8(..8) > 0 && self.take_later() {}
        for _ in 0..self.rng.usize(20..80) {
            let (a, b) = if self.rng.u8(..3) > 0 { favourite } else { self.pair() };
            let (a, b) = if self.rng.u8(..3) > 0 { (a, b) } else { (b, a) };
            match self.rng.u8(..40) {
                0..10 => self.message(a, b),
                10..12 => self.burst(a, b),
                12..20 => self.access(a, b),
                20..27 => _ = self.take_later(),
                27..29 if has_faults => self.fault(a, b),
                29 => {
                    self.steps.push(Step::Stall(a, b));
                    self.later.push(Step::Resume(a, b));
                }
                30 => self.steps.push(Step::Wait(Duration::from_millis(self.rng.u64(..120)))),
                31 if has_faults => self.write_across_a_break(a, b),
                _ => self.run(),
            }
        }
        while self.take_later() {}
        if self.rng.u8(..4) == 0 {
            self.steps.extend([Step::Settle, Step::Stop { peer: favourite.0, crashes: false }]);
        }
        self.steps
    }

    /// Now and then a peer talks to itself.
    fn pair(&mut self) -> (u16, u16) {
        let (a, step) = (self.rng.u16(..self.peers), self.rng.u16(1..self.peers));
        (a, if self.rng.u8(..16) == 0 { a } else { (a + step) % self.peers })
    }

    fn take_later(&mut self) -> bool {
        let index = (!self.later.is_empty()).then(|| self.rng.usize(..self.later.len()));
        index.map(|index| self.steps.push(self.later.remove(index))).is_some()
    }

    fn run(&mut self) {
        let (turns, asleep) = (pick(&mut self.rng, &[1, 3, 20]), self.rng.u16(..2 * self.peers));
        self.poll(turns, Some(asleep));
    }

    fn poll(&mut self, turns: usize, asleep: Option<u16>) {
        for _ in 0..turns {
            self.steps.extend((0..self.peers).filter(|&peer| Some(peer) != asleep).map(Step::Poll));
            self.steps.extend(asleep.filter(|_| self.rng.bool()).map(Step::Visit));
            self.steps.push(Step::Wait(Duration::from_micros(200)));
        }
    }

    /// A write on the next link may arrive before those that the broken one still holds.
    fn write_across_a_break(&mut self, by: u16, other: u16) {
        let write =
            |round: &mut Self| round.post_access(by, other, Kind::Write { slot: 0 }, SLOTS[0]);
        write(self);
        self.poll(20, None);
        (0..3).for_each(|_| write(self));
        self.steps.push(Step::Break(by, other));
        let turns = pick(&mut self.rng, &[2, 8, 16]);
        self.poll(turns, None);
        write(self);
        self.poll(20, None);
    }

    /// A fault with the network at rest has the same effect however the engine's timing is.
    fn fault(&mut self, a: u16, b: u16) {
        let at_rest = self.rng.u8(..3) == 0;
        self.steps.extend(at_rest.then_some(Step::Settle));
        if self.rng.u8(..3) > 0 {
            self.steps.push(Step::Break(a, b));
        } else {
            self.steps.push(Step::Stop { peer: a, crashes: self.rng.bool() });
            let at_once = self.rng.bool();
            if at_once { &mut self.steps } else { &mut self.later }.push(Step::Start(a));
        }
        self.steps.extend(at_rest.then_some(Step::Settle));
    }

    fn some_flags(&mut self, flags: &[Flags], one_in: u8) -> Flags {
        flags.iter().copied().filter(|_| self.rng.u8(..one_in) == 0).collect()
    }

    fn send(&mut self, from: u16, to: u16, len: usize, mut flags: Flags) -> Operation {
        flags.set(Flags::REMOTE_CQ_DATA, len < STAMP || flags.contains(Flags::REMOTE_CQ_DATA));
        let tag = u64::from(from) << 8 | self.rng.u64(..3);
        let tag = if flags.contains(Flags::TAGGED) { tag } else { 0 };
        let is_plain = (flags - Flags::TAGGED - Flags::REMOTE_CQ_DATA).is_empty();
        let injects = is_plain && len <= 4096 && self.rng.bool();
        let kind = if injects { Kind::Inject { tag } } else { Kind::Send { tag } };
        Operation { by: from, other: to, kind, len, is_split: self.rng.u8(..6) == 0, flags }
    }

    fn receive_for(&mut self, send: &Operation, len: usize) -> Operation {
        let (Kind::Send { tag } | Kind::Inject { tag }) = send.kind else { unreachable!() };
        let is_directed = !send.is_tagged() || self.rng.bool();
        let kind = Kind::Receive { tag, ignore: pick(&mut self.rng, &[0, 0, 1, 3]), is_directed };
        let (len, flags) = (len.max(STAMP), send.flags & Flags::TAGGED);
        Operation { by: send.other, other: send.by, kind, len, is_split: false, flags }
    }

    fn message(&mut self, from: u16, to: u16) {
        let limit = self.eager_limit;
        let lens = [0, 1, 8, 8, 32, 41, 256, 257, 4096, limit, limit + 1, 33_000, 33_000, LONGEST];
        let len = pick(&mut self.rng, &lens);
        let mut flags = self.some_flags(&[Flags::TAGGED, Flags::TAGGED, Flags::REMOTE_CQ_DATA], 2);
        flags |= self.some_flags(&[Flags::DELIVERY_COMPLETE], 4);
        flags |= self.some_flags(&[Flags::MATCH_COMPLETE, Flags::FENCE], 16);
        if len <= 4096 {
            flags |= self.some_flags(&[Flags::INJECT], 8);
        }
        let send = self.send(from, to, len, flags);
        let room = pick(&mut self.rng, &[len, len, len, len + 100, LONGEST, len / 2]);
        let receive =
            Operation { is_split: self.rng.u8(..6) == 0, ..self.receive_for(&send, room) };
        let [first, second] = if self.rng.bool() { [send, receive] } else { [receive, send] };
        self.steps.push(Step::Post(first));
        let at_once = self.rng.bool();
        if at_once { &mut self.steps } else { &mut self.later }.push(Step::Post(second));
    }

    /// Short messages of one style, whose receives come first and in order.
    fn burst(&mut self, from: u16, to: u16) {
        let flags = self.some_flags(&[Flags::TAGGED, Flags::TAGGED, Flags::REMOTE_CQ_DATA], 2);
        let len = pick(&mut self.rng, &[0, 8, 8, 32, 100]);
        let sends: Vec<_> =
            (0..self.rng.usize(2..12)).map(|_| self.send(from, to, len, flags)).collect();
        for send in &sends {
            let room = pick(&mut self.rng, &[len, len, len, 200, 200, len.saturating_sub(1)]);
            let receive = self.receive_for(send, room);
            self.steps.push(Step::Post(receive));
        }
        self.steps.extend(sends.into_iter().map(Step::Post));
    }

    fn access(&mut self, by: u16, other: u16) {
        let slot = pick(&mut self.rng, &[0, 0, 1, 1, 2, 3, 4]);
        let (kind, len) = match self.rng.u8(..16) {
            0 => (Kind::Trespass, SLOTS[slot]),
            1..4 if self.sums < 32 => {
                self.sums += 1;
                (Kind::Add { bit: 2 * (self.sums - 1), fetches: self.rng.bool() }, 8)
            }
            4..6 if slot < ATOMIC_SLOTS => {
                (Kind::Swap { slot, is_masked: self.rng.bool() }, SLOTS[slot])
            }
            6..11 => (Kind::Write { slot }, SLOTS[slot]),
            _ => (Kind::Read { slot }, SLOTS[slot]),
        };
        self.post_access(by, other, kind, len);
        // A write right behind a read shows whether its fence holds.
        if kind == (Kind::Read { slot }) && self.rng.u8(..4) == 0 {
            self.post_access(by, other, Kind::Write { slot }, len);
        }
    }

    fn post_access(&mut self, by: u16, other: u16, kind: Kind, len: usize) {
        let mut flags = self.some_flags(&[Flags::FENCE], 16);
        if matches!(kind, Kind::Write { .. }) && len <= 4096 {
            flags |= self.some_flags(&[Flags::INJECT], 6);
        }
        // The engine does not promise that a write stays behind a read.
        let is_read =
            |it: &Operation, slot| (it.by, it.other, it.kind) == (by, other, Kind::Read { slot });
        if let Kind::Write { slot } | Kind::Swap { slot, .. } = kind
            && self.steps.iter().any(|step| matches!(step, Step::Post(it) if is_read(it, slot)))
        {
            flags |= Flags::FENCE;
        }
        let is_split =
            self.rng.u8(..6) == 0 && matches!(kind, Kind::Write { .. } | Kind::Read { .. });
        self.steps.push(Step::Post(Operation { by, other, kind, len, is_split, flags }));
    }
}

//! Carries a script out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use weft_api::{Context, Fabric, MemoryRegion};
use weft_engine::by_hand;
use weft_transport_kit::sim::World;
use weft_transport_kit::{Clock, OVERDUE_POLLS};

use super::memory::Placed;
use super::record::{Outcome, Record, slot_offset};
use super::script::{Kind, Operation, Step};
use crate::peer::Peer;

/// How much time passes in each turn of the peers, while they settle.
const TICK: Duration = Duration::from_micros(100);

/// What has happened between two peers in a round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    /// Nothing that excuses a failure.
    #[default]
    None,
    /// Faults, but only with the network at rest. Each run sees the same.
    AtRest,
    /// Faults with operations under way, whose fate then depends on timing.
    UnderWay,
}

/// All that a round has shown.
pub struct History {
    /// In the order in which they were posted.
    pub records: Vec<Record>,
    /// The peers that got an error without a context: of an inject, or for a gap.
    pub told: Vec<u16>,
    /// Each peer's region at the end. It was all zeros at the start.
    pub regions: Vec<Vec<u8>>,
    /// Whether some peer has been stopped in this round or an earlier one.
    pub has_restarts: bool,
    /// Whether each peer has been stopped during the round.
    pub stopped: Vec<bool>,
    troubles: BTreeMap<(u16, u16), Trouble>,
}

impl History {
    pub fn trouble(&self, a: u16, b: u16) -> Trouble {
        self.troubles.get(&(a.min(b), a.max(b))).copied().unwrap_or_default()
    }

    fn note(&mut self, a: u16, b: u16, trouble: Trouble) {
        self.troubles.insert((a.min(b), a.max(b)), trouble.max(self.trouble(a, b)));
    }
}

pub struct Cluster {
    /// Declared first, so that they close before their memory goes.
    running: Vec<Option<(Peer, Arc<dyn MemoryRegion>)>>,
    lives: Vec<usize>,
    regions: Vec<Placed>,
    history: History,
    world: World,
    fabric: Arc<dyn Fabric>,
    /// The least trouble that every pair is in.
    trouble: Trouble,
    /// The number of the round's first record.
    first: usize,
    /// Since the network was last at rest: whether operations were posted, and the pairs that had
    /// a fault.
    has_posted: bool,
    faults: Vec<(u16, u16)>,
}

impl Cluster {
    pub fn new(peers: u16, world: World, fabric: Arc<dyn Fabric>, trouble: Trouble) -> Self {
        let count = usize::from(peers);
        Self {
            running: (0..count).map(|_| None).collect(),
            lives: vec![0; count],
            regions: (0..count).map(|_| Placed::new(&vec![0; slot_offset(peers, 0)], 0)).collect(),
            history: Self::blank_history(count),
            world,
            fabric,
            trouble,
            first: 0,
            has_posted: false,
            faults: Vec::new(),
        }
    }

    fn blank_history(peers: usize) -> History {
        let (records, told, regions, troubles) = Default::default();
        History {
            records,
            told,
            regions,
            has_restarts: false,
            stopped: vec![false; peers],
            troubles,
        }
    }

    pub fn run_round(&mut self, steps: &[Step]) -> History {
        self.first += 10_000;
        self.pairs().for_each(|(a, b)| self.history.note(a, b, self.trouble));
        steps.iter().for_each(|&step| self.take(step));
        self.sweep();
        self.cancel_receives();
        // Whether such a pair has a link by now depends on timing.
        for (a, b) in self.pairs().filter(|&(a, b)| self.history.trouble(a, b) == Trouble::UnderWay)
        {
            self.world.reset(a, b);
        }
        self.settle();
        self.history.records.iter_mut().for_each(Record::release);
        assert_eq!(self.world.exposed(), 0, "a payload was never revoked");
        for region in &mut self.regions {
            self.history.regions.push(region.to_vec());
            region.fill(0);
        }
        self.history.has_restarts = self.lives.iter().any(|&stops| stops > 0);
        std::mem::replace(&mut self.history, Self::blank_history(self.running.len()))
    }

    fn peers(&self) -> std::ops::Range<u16> {
        0..self.running.len() as u16
    }

    fn pairs(&self) -> impl Iterator<Item = (u16, u16)> + use<> {
        let peers = self.peers();
        peers.clone().flat_map(move |a| (a..peers.end).map(move |b| (a, b)))
    }

    fn peer(&self, peer: u16) -> Option<&Peer> {
        self.running[usize::from(peer)].as_ref().map(|(peer, _)| peer)
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Post(operation) => _ = self.post(operation),
            Step::Poll(peer) => _ = self.poll(peer),
            Step::Visit(peer) => {
                if let Some((peer, _)) =
                    self.running.get(usize::from(peer)).and_then(Option::as_ref)
                {
                    by_hand::visit(&peer.endpoint, self.world.now(), true);
                }
            }
            Step::Wait(span) => self.world.advance(span),
            Step::Settle => self.settle(),
            Step::Stall(a, b) => self.world.stall(a, b),
            Step::Resume(a, b) => self.world.resume(a, b),
            Step::Break(a, b) => {
                self.note_fault(a, b);
                self.world.reset(a, b);
            }
            Step::Stop { peer, crashes } => self.stop(peer, crashes),
            Step::Start(peer) => self.start(peer),
        }
    }

    fn note_fault(&mut self, a: u16, b: u16) {
        // A receive that names its peer fails unless that peer's next call is there first.
        let is_exposed = |Record { operation: it, outcome, .. }: &Record| {
            matches!(
                (it.kind, outcome),
                (Kind::Receive { is_directed: true, .. }, Outcome::Pending)
            ) && [(a, b), (b, a)].contains(&(it.by, it.other))
        };
        if self.history.records.iter().any(is_exposed) {
            self.history.note(a, b, Trouble::UnderWay);
        }
        self.faults.push((a, b));
    }

    fn start(&mut self, number: u16) {
        if self.peer(number).is_none() {
            let peer = Peer::open(self.fabric.clone(), number, &Vec::from_iter(self.peers()));
            let memory = &mut *self.regions[usize::from(number)];
            // SAFETY: see `running`.
            let region = unsafe { peer.expose(&[memory.into()]) };
            self.running[usize::from(number)] = Some((peer, region));
        }
    }

    fn stop(&mut self, peer: u16, crashes: bool) {
        let Some(running) = self.running[usize::from(peer)].take() else { return };
        for other in self.peers() {
            self.note_fault(peer, other);
            if crashes {
                self.world.reset(peer, other);
            }
        }
        drop(running);
        self.history.stopped[usize::from(peer)] = true;
        self.lives[usize::from(peer)] += 1;
        let is_lost = |it: &&mut Record| it.operation.by == peer && it.outcome == Outcome::Pending;
        self.history.records.iter_mut().filter(is_lost).for_each(Record::vanish);
    }

    /// Gives its place among the records, unless its peer is not running.
    fn post(&mut self, operation: Operation) -> Option<usize> {
        let (index, by) = (self.history.records.len(), usize::from(operation.by));
        let (peer, _) = self.running[by].as_ref()?;
        self.history.records.push(Record::new(self.first + index, operation, self.lives[by]));
        // SAFETY: see `running`, and a round ends only when its operations have.
        unsafe { self.history.records[index].post(peer) };
        self.has_posted = true;
        Some(index)
    }

    /// Says whether anything has completed.
    fn poll(&mut self, peer: u16) -> bool {
        self.peer(peer).inspect(|it| by_hand::visit(&it.endpoint, self.world.now(), false));
        let entries = self.peer(peer).map(Peer::read).unwrap_or_default();
        for &entry in &entries {
            if entry.completion.context == Context(0) && entry.error.is_some() {
                self.history.told.push(peer);
                continue;
            }
            let index = entry.completion.context.0.wrapping_sub(self.first);
            let record = self.history.records.get_mut(index).filter(|it| it.operation.by == peer);
            record.unwrap_or_else(|| panic!("{entry:?} is of no operation")).complete(entry);
        }
        !entries.is_empty()
    }

    fn settle(&mut self) {
        let was_busy = std::mem::take(&mut self.has_posted);
        for (a, b) in self.faults.drain(..) {
            self.history.note(a, b, if was_busy { Trouble::UnderWay } else { Trouble::AtRest });
        }
        for (a, b) in self.pairs() {
            self.world.resume(a, b);
            if self.peer(a).is_none() || self.peer(b).is_none() {
                self.history.note(a, b, Trouble::AtRest);
            }
        }
        let (mut idle, mut quiet) = (0, 0);
        for _ in 0..100_000 {
            let written = self.world.counts().written;
            let completed = self.peers().filter(|&peer| self.poll(peer)).count();
            let has_moved = completed > 0 || self.world.counts().written > written;
            idle = if has_moved { 0 } else { idle + 1 };
            quiet = if has_moved || !self.world.is_quiet() { 0 } else { quiet + 1 };
            if quiet > OVERDUE_POLLS {
                return;
            }
            // By then nothing is under way but calls to peers that are not running.
            let next = self.world.next_timer().filter(|_| idle > 100);
            self.world.advance(next.unwrap_or_default().max(TICK));
        }
        panic!("the network never comes to rest");
    }

    /// Receives all messages that are left, which also lets the operations behind them go on.
    fn sweep(&mut self) {
        let is_message =
            |it: &Operation| matches!(it.kind, Kind::Send { .. } | Kind::Inject { .. });
        let messages = self.history.records.iter().map(|it| it.operation).filter(is_message);
        let mut sweepers: BTreeMap<_, Option<usize>> =
            messages.map(|it| ((it.by, it.other, it.is_tagged()), None)).collect();
        loop {
            self.settle();
            for (&(from, to, tagged), newest) in &mut sweepers {
                if newest.is_none_or(|index| self.history.records[index].end().is_some()) {
                    *newest = self.post(Operation::sweeper(from, to, tagged));
                }
            }
            if !self.has_posted {
                return;
            }
        }
    }

    fn cancel_receives(&self) {
        for Record { number, operation, outcome, .. } in &self.history.records {
            if *outcome == Outcome::Pending && matches!(operation.kind, Kind::Receive { .. }) {
                let peer = self.peer(operation.by).expect("its operations would have vanished");
                peer.endpoint.cancel(Context(*number)).unwrap();
            }
        }
    }
}

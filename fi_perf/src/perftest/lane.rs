//! One endpoint's part in a round: when it may post what, and when it has finished.
//!
//! Data is never empty, so an empty message is a *signal*. The receiver of a stream signals each
//! window that it has taken, and the starter of one-sided operations signals their end.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::time::Instant;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use weft::EndpointType;

use super::link::Link;
use super::memory::{pattern, seed, verify};
use super::plan::{Plan, Round, Verb};

const BATCH: usize = 64;

/// How many of each thing a round has, or has had so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct CounterState {
    started: u64,
    completed: u64,
    arrived: u64,
    signals_sent: u64,
    signals_arrived: u64,
}

pub struct Lane<'a> {
    pub link: Link,
    plan: &'a Plan,
    is_client: bool,
    /// Tickets up to the depth are for transmits, the next is for signals, the rest for receives.
    transmit_tickets: VecDeque<usize>,
    receive_tickets: VecDeque<usize>,
    signalling: bool,
    size: usize,
    injects: bool,
    /// How many messages may go unsignalled: all, unless the endpoint would drop them.
    window: u64,
    goal: CounterState,
    done: CounterState,
    unposted: u64,
    seeds_arrived: u64,
    lap: Option<Instant>,
    /// The provider had no room, and no descriptor will say when it has.
    pub is_stalled: bool,
}

impl<'a> Lane<'a> {
    pub fn new(link: Link, plan: &'a Plan, is_client: bool) -> Self {
        Self {
            link,
            plan,
            is_client,
            transmit_tickets: VecDeque::new(),
            receive_tickets: (plan.depth + 1..).take(plan.receive_depth()).collect(),
            signalling: false,
            size: 0,
            injects: false,
            window: 0,
            goal: CounterState::default(),
            done: CounterState::default(),
            unposted: 0,
            seeds_arrived: 0,
            lap: None,
            is_stalled: false,
        }
    }

    fn starts_operations(&self, is_client: bool) -> bool {
        is_client || self.plan.bidirectional || self.plan.test.is_ping_pong()
    }

    /// Gets ready for a round, which the peer may begin as soon as this returns.
    pub fn prepare(&mut self, Round { size, count }: Round) -> Result<()> {
        let (test, info) = (self.plan.test, &self.link.parts.info);
        let [ours, theirs] = [self.is_client, !self.is_client]
            .map(|is_client| if self.starts_operations(is_client) { count } else { 0 });
        let lossy = info.endpoint.kind == EndpointType::DGRAM;
        self.window = if lossy { self.plan.depth as u64 } else { count };
        self.injects = !test.is_one_sided()
            && size <= self.plan.inline.min(info.tx.inject_size)
            && self.link.memory.placement().is_host();
        let (arrived, signals_sent, signals_arrived) = match test {
            _ if test.is_one_sided() => (0, ours.min(1), theirs.min(1)),
            _ if test.is_ping_pong() => (theirs, 0, 0),
            _ => (theirs, theirs.div_ceil(self.window), ours.div_ceil(self.window)),
        };
        self.goal =
            CounterState { started: ours, completed: ours, arrived, signals_sent, signals_arrived };
        (self.size, self.done, self.seeds_arrived) = (size, CounterState::default(), 0);
        self.unposted = arrived + signals_arrived;
        self.transmit_tickets = (0..self.plan.depth).collect();
        for buffer in 0..self.plan.buffers() {
            match test.verb() {
                Verb::Atomic => {
                    self.store(self.source(buffer), &1_u64.to_ne_bytes())?;
                    self.store(self.landing(buffer), &0_u64.to_ne_bytes())?;
                }
                _ if !self.plan.validate => {}
                Verb::Read => {
                    self.store(self.landing(buffer), &pattern(seed(buffer as u64), size))?
                }
                _ => self.store(self.landing(buffer), &vec![0; size])?,
            }
        }
        self.post_receives()
    }

    pub fn is_finished(&self) -> bool {
        self.done == self.goal && !self.signalling
    }

    /// Posts what it may and polls once. Returns whether anything happened.
    #[inline]
    pub fn step(&mut self, laps: &mut Option<Histogram<u64>>) -> Result<bool> {
        let before = self.done;
        self.is_stalled = false;
        // First, since the peer waits for this and not for the rest.
        self.start_operations()?;
        let has_ended = self.lap.is_some() && self.answered() == self.goal.started;
        if let (Some(laps), true) = (laps, has_ended || self.done.started > before.started) {
            let now = Instant::now();
            if let Some(start) = std::mem::replace(&mut self.lap, (!has_ended).then_some(now)) {
                laps.record((now - start).as_nanos() as u64)?;
            }
        }
        self.post_receives()?;
        self.signal()?;
        Ok(self.collect()? || self.done != before)
    }

    /// Whether the last latency has still to be taken.
    pub fn is_timing(&self) -> bool {
        self.lap.is_some()
    }

    fn answered(&self) -> u64 {
        if self.plan.test.is_ping_pong() { self.done.arrived } else { self.done.completed }
    }

    /// Where the operations of a ticket start from.
    fn source(&self, ticket: usize) -> usize {
        if self.plan.validate { ticket * self.plan.stride() } else { 0 }
    }

    /// Where they land, here or at the peer.
    fn landing(&self, ticket: usize) -> usize {
        self.plan.memory() / 2 + self.source(ticket)
    }

    fn store(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: this runs between rounds, or on a buffer whose own ticket is not in flight.
        unsafe { self.link.memory.store(offset, bytes) }
    }

    fn load(&self, offset: usize) -> Result<Vec<u8>> {
        // SAFETY: as above.
        unsafe { self.link.memory.load(offset, self.size) }
    }

    #[inline]
    fn start_operations(&mut self) -> Result<()> {
        let (test, size) = (self.plan.test, self.size);
        let allowed = match test {
            _ if test.is_ping_pong() => self.done.arrived + u64::from(self.is_client),
            _ if test.is_one_sided() => u64::MAX,
            _ => (self.done.signals_arrived + 1) * self.window,
        };
        let limit = allowed.min(self.goal.started).min(self.done.started + self.plan.depth as u64);
        while self.done.started < limit
            && let Some(&ticket) = self.transmit_tickets.front()
        {
            let source = self.source(ticket);
            match test.verb() {
                _ if !self.plan.validate => {}
                Verb::Atomic => {}
                Verb::Read => self.store(source, &vec![0; size])?,
                _ => self.store(source, &pattern(seed(self.done.started), size))?,
            }
            let accepted = match test.verb() {
                Verb::Send | Verb::Tagged if self.injects => self.link.inject(source, size),
                Verb::Send | Verb::Tagged => self.link.send(ticket, source, size),
                Verb::Atomic => self.link.reach(ticket, source, self.landing(0), size),
                Verb::Read | Verb::Write => {
                    self.link.reach(ticket, source, self.landing(ticket), size)
                }
            }?;
            if !accepted {
                self.is_stalled = true;
                break;
            }
            self.done.started += 1;
            if self.injects {
                self.done.completed += 1;
            } else {
                self.transmit_tickets.pop_front();
            }
        }
        Ok(())
    }

    #[inline]
    fn post_receives(&mut self) -> Result<()> {
        let len = if self.plan.test.is_one_sided() { 0 } else { self.size };
        while self.unposted > 0
            && let Some(&ticket) = self.receive_tickets.front()
            && self.link.receive(ticket, self.landing(ticket - self.plan.depth - 1), len)?
        {
            self.receive_tickets.pop_front();
            self.unposted -= 1;
        }
        Ok(())
    }

    #[inline]
    fn signal(&mut self) -> Result<()> {
        let (done, goal) = (&self.done, &self.goal);
        if self.signalling || done.signals_sent == goal.signals_sent {
            return Ok(());
        }
        let is_due = match self.plan.test.is_one_sided() {
            true => done.completed == goal.completed,
            false => done.arrived >= goal.arrived.min((done.signals_sent + 1) * self.window),
        };
        if is_due {
            self.signalling = self.link.send(self.plan.depth, 0, 0)?;
            self.done.signals_sent += u64::from(self.signalling);
            self.is_stalled |= !self.signalling;
        }
        Ok(())
    }

    #[inline]
    fn collect(&mut self) -> Result<bool> {
        let mut room = [MaybeUninit::uninit(); BATCH];
        let completions = self.link.poll(&mut room)?;
        for completion in completions {
            let ticket = self.link.ticket(completion);
            match ticket.checked_sub(self.plan.depth) {
                None => self.completed(ticket)?,
                Some(0) => self.signalling = false,
                Some(place) => {
                    self.arrived(place - 1, completion.len)?;
                    self.receive_tickets.push_back(ticket);
                }
            }
        }
        Ok(!completions.is_empty())
    }

    #[inline]
    fn completed(&mut self, ticket: usize) -> Result<()> {
        if self.plan.validate && self.plan.test.verb() == Verb::Read {
            let found = verify(&self.load(self.source(ticket))?)?;
            ensure!(found == seed(ticket as u64), "validation failed: a read found other data");
        }
        self.done.completed += 1;
        self.transmit_tickets.push_back(ticket);
        Ok(())
    }

    #[inline]
    fn arrived(&mut self, buffer: usize, len: usize) -> Result<()> {
        if len == 0 {
            self.done.signals_arrived += 1;
            return Ok(());
        }
        ensure!(len == self.size, "a message of {} bytes arrived with {len}", self.size);
        if self.plan.validate {
            self.seeds_arrived += u64::from(verify(&self.load(self.landing(buffer))?)?);
            self.store(self.landing(buffer), &vec![0; len])?;
        }
        self.done.arrived += 1;
        Ok(())
    }

    /// Checks what a finished round has left behind.
    pub fn validate(&self, round: Round) -> Result<()> {
        if !self.plan.validate || !self.starts_operations(!self.is_client) {
            return Ok(());
        }
        match self.plan.test.verb() {
            Verb::Send | Verb::Tagged => {
                let expected: u64 = (0..round.count).map(|message| u64::from(seed(message))).sum();
                ensure!(self.seeds_arrived == expected, "validation failed: a message came twice");
            }
            Verb::Write => {
                for buffer in (0..self.plan.depth).take(round.count as usize) {
                    verify(&self.load(self.landing(buffer))?)?;
                }
            }
            Verb::Atomic => ensure!(
                self.load(self.landing(0))? == round.count.to_ne_bytes(),
                "validation failed: {} increments left another sum",
                round.count
            ),
            Verb::Read => {}
        }
        Ok(())
    }
}

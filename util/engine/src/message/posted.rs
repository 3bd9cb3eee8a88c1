//! The receives that are posted to one context.
//!
//! Most programs get their messages in the order in which they posted the receives. So a plain
//! receive only joins a FIFO, and is indexed when something other than its message comes first.
//! Every indexed receive is older than all those in a FIFO.

use std::collections::BTreeSet;
use std::hint::cold_path;
use std::ops::Range;
use std::time::{Duration, Instant};

use slab::Slab;
use weft_api::{Completion, Context, Error, Flags, PeerId, Result, headroom};
use weft_domain::{Fifo, Resources};

use super::matching::{Label, Pattern, PostedIndex};
use crate::ages::Timeline;
use crate::completion::{CompletionRules, Report, Reporter, message_kind};
use crate::memory::{Buffer, Run};

/// `FI_OPT_MIN_MULTI_RECV` until the application sets it.
const DEFAULT_MIN_MULTI_RECV: usize = 64;
/// With this many receives posted, a FIFO grows no more.
const FIFO_LIMIT: usize = 1 << 16;
/// Up to this many receives, one is found for `fi_cancel` by looking at each.
const SEARCHED: usize = 32;
/// How many receives may be posted between two checks that there is memory for them.
const RATION: usize = 1024;
/// What the tables hold for each receive at most, with both indexes and its completion.
const BYTES_PER_RECEIVE: usize = size_of::<Receive>() + 200;

pub struct Receive {
    buffer: Buffer,
    context: Context,
    flags: Flags,
    rules: CompletionRules,
    /// Multi-receive: the bytes given to messages.
    used: usize,
    /// Multi-receive: the messages whose payload is still on its way in.
    filling: u32,
    /// Whether it can still match.
    open: bool,
}

impl Receive {
    #[inline(always)]
    pub fn new(buffer: Buffer, context: Context, flags: Flags, rules: CompletionRules) -> Self {
        Self { buffer, context, flags, rules, used: 0, filling: 0, open: true }
    }

    #[inline(always)]
    pub fn report(&self, reporter: Reporter) -> Report {
        let kind = message_kind(self.flags) | Flags::RECV;
        reporter.under(self.rules).report(self.context, kind, self.flags)
    }

    /// Which index holds it.
    #[inline(always)]
    fn kind(&self) -> usize {
        usize::from(self.flags.contains(Flags::TAGGED))
    }
}

/// A receive of one message into one range of host memory, as it waits in a FIFO.
#[derive(Clone, Copy)]
pub struct PlainReceive {
    pub room: Run,
    pub pattern: Pattern,
    pub context: Context,
    pub flags: Flags,
}

/// What a receive gives to one message.
pub struct Assignment {
    pub buffer: Buffer,
    pub report: Report,
    /// Whether it is a part of a multi-receive buffer: see [`PostedQueue::part_filled`].
    pub is_part: bool,
}

pub struct PostedQueue {
    receives: Slab<Receive>,
    /// The open ones of `receives`: untagged, then tagged.
    indexes: [PostedIndex; 2],
    /// Newer receives that are not in `receives`: untagged, then tagged.
    fifos: [Fifo<PlainReceive>; 2],
    /// The slots of the open ones by their contexts, or nothing. Only a program that cancels pays
    /// for it, from then until none is left.
    by_context: BTreeSet<(usize, u32)>,
    /// How many more may join a FIFO before the next check.
    ration: usize,
    /// The sum of all rations so far.
    rationed: u64,
    /// For how many receives the tables have room, or have had.
    reserved: usize,
    min_multi_recv: usize,
    /// How many had been posted, and how many each index had had.
    timeline: Timeline<(u64, [u64; 2])>,
}

impl Default for PostedQueue {
    fn default() -> Self {
        Self {
            receives: Slab::new(),
            indexes: Default::default(),
            fifos: Default::default(),
            by_context: BTreeSet::new(),
            ration: 0,
            rationed: 0,
            reserved: 0,
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            timeline: Timeline::default(),
        }
    }
}

impl PostedQueue {
    pub fn count(&self) -> usize {
        self.receives.len() + self.fifos.iter().map(|fifo| fifo.items().len()).sum::<usize>()
    }

    /// How many receives have ever been posted.
    pub fn posts(&self) -> u64 {
        self.rationed - self.ration as u64
    }

    /// Dates the receives that are posted now.
    pub fn note_time(&mut self, now: Instant) {
        if self.count() > 0 {
            self.timeline
                .note((self.posts(), self.indexes.each_ref().map(PostedIndex::pushed)), now);
        }
    }

    /// How many places [`waiting`](Self::waiting) has: those of the FIFOs, and then the slots.
    pub fn places(&self) -> usize {
        let slots = if self.receives.is_empty() { 0 } else { self.receives.capacity() };
        self.count() - self.receives.len() + slots
    }

    /// The open receives in those places: whether each is tagged, what it accepts, and its age.
    pub fn waiting(
        &self,
        places: Range<usize>,
        now: Instant,
    ) -> impl Iterator<Item = (bool, Pattern, Duration)> {
        let entry = move |mut place: usize| {
            for (kind, fifo) in self.fifos.iter().map(Fifo::items).enumerate() {
                match fifo.get(place) {
                    Some(it) => {
                        return Some((kind, it.pattern, None, (fifo.len() - place - 1) as u64));
                    }
                    None => place -= fifo.len(),
                }
            }
            let kind = self.receives.get(place).filter(|receive| receive.open)?.kind();
            let (pattern, rank) = self.indexes[kind].entry(place as u32);
            let newer = self.indexes[kind].pushed() - rank - 1;
            Some((kind, pattern, Some(rank), newer + self.fifos[kind].items().len() as u64))
        };
        places.filter_map(entry).map(move |(kind, pattern, rank, newer)| {
            let had_come = |(posts, pushed): (u64, [u64; 2])| {
                posts + newer >= self.posts() || rank.is_some_and(|rank| pushed[kind] > rank)
            };
            (kind == 1, pattern, self.timeline.age(had_come, now))
        })
    }

    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        let plain = self.fifos.iter().flat_map(Fifo::items).map(|receive| receive.room.into());
        self.receives.iter().map(|(_, receive)| receive.buffer).chain(plain)
    }

    /// Whether a message of that kind could find a receive.
    pub fn has_any(&self, tagged: bool) -> bool {
        !self.fifos[usize::from(tagged)].is_empty() || !self.indexes[usize::from(tagged)].is_empty()
    }

    pub fn min_multi_recv(&self) -> usize {
        self.min_multi_recv
    }

    pub fn set_min_multi_recv(&mut self, len: usize) {
        self.min_multi_recv = len;
    }

    /// Makes sure of memory for the next receives, and for what their messages will make of them:
    /// entries in the indexes, and in the queue of `reporter`.
    #[inline(always)]
    pub fn make_room(&mut self, resources: &mut Resources, reporter: Reporter) -> Result<()> {
        if self.ration == 0 { self.renew_ration(resources, reporter) } else { Ok(()) }
    }

    #[cold]
    fn renew_ration(&mut self, resources: &mut Resources, reporter: Reporter) -> Result<()> {
        let outcome = self.reserve(resources, reporter);
        // Without more memory, the places of receives that have ended can still be used.
        self.reserved = self.reserved.max(self.count());
        self.ration =
            if outcome.is_ok() { RATION } else { RATION.min(self.reserved - self.count()) };
        self.rationed += self.ration as u64;
        if self.ration > 0 { Ok(()) } else { outcome }
    }

    fn reserve(&mut self, resources: &mut Resources, reporter: Reporter) -> Result<()> {
        let count = self.count();
        if count < RATION {
            // The spare memory covers one more ration.
            return headroom::charge(count * BYTES_PER_RECEIVE);
        }
        if count + RATION > self.reserved {
            let total = count + RATION + count / 2;
            headroom::charge(total * BYTES_PER_RECEIVE)?;
            self.receives.reserve_exact(total - self.receives.len());
            self.indexes.iter_mut().for_each(|index| index.reserve(total));
            reporter.queue.map_or(Ok(()), |queue| resources[queue].try_reserve(total))?;
            self.reserved = total;
        }
        Ok(())
    }

    /// Adds a receive, and returns its slot.
    #[inline(always)]
    pub fn post(&mut self, receive: Receive, pattern: Pattern) -> u32 {
        self.ration = self.ration.saturating_sub(1);
        self.index_fifos();
        self.index(receive, pattern)
    }

    /// Adds a plain receive to its FIFO, unless that has no room.
    #[inline(always)]
    pub fn post_plain(&mut self, tagged: bool, receive: PlainReceive) -> bool {
        let fifo = &mut self.fifos[usize::from(tagged)];
        let has_room = !fifo.is_full() && self.ration > 0;
        if has_room {
            self.ration -= 1;
            fifo.push(receive);
        }
        has_room
    }

    /// Makes room in a FIFO that is full, if it may grow.
    pub fn widen_fifo(&mut self, tagged: bool) {
        let is_allowed = self.count() < FIFO_LIMIT;
        let fifo = &mut self.fifos[usize::from(tagged)];
        if fifo.is_full() && is_allowed {
            // Without memory for that, the receive is indexed.
            let _ = fifo.try_reserve(fifo.items().len().max(16));
        }
    }

    /// A FIFO, to take receives from its front, and the older receives that come before them.
    #[inline(always)]
    pub fn fifo(&mut self, tagged: bool) -> (&mut Fifo<PlainReceive>, &PostedIndex) {
        (&mut self.fifos[usize::from(tagged)], &self.indexes[usize::from(tagged)])
    }

    #[inline(always)]
    fn index(&mut self, receive: Receive, pattern: Pattern) -> u32 {
        let (kind, context) = (receive.kind(), receive.context);
        let slot = self.receives.insert(receive) as u32;
        if !self.by_context.is_empty() {
            cold_path();
            self.by_context.insert((context.0, slot));
        }
        self.indexes[kind].push(slot, pattern);
        slot
    }

    #[inline]
    fn index_fifos(&mut self) {
        if self.fifos.iter().any(|fifo| !fifo.is_empty()) {
            self.index_all();
        }
    }

    #[inline(never)]
    fn index_all(&mut self) {
        for kind in 0..self.fifos.len() {
            while let Some(&PlainReceive { room, pattern, context, flags }) =
                self.fifos[kind].front()
            {
                self.fifos[kind].discard(1);
                self.index(
                    Receive::new(room.into(), context, flags, CompletionRules::Endpoint),
                    pattern,
                );
            }
        }
    }

    /// The slot of the oldest receive that accepts the label.
    #[inline]
    pub fn first(&mut self, tagged: bool, label: Label) -> Option<u32> {
        self.index_fifos();
        self.indexes[usize::from(tagged)].first(label)
    }

    /// Takes the oldest indexed receive that accepts the label, if it is for one message in host
    /// memory, and has room for `len` bytes.
    #[inline(always)]
    pub fn take_indexed(
        &mut self,
        (tagged, label): (bool, Label),
        len: usize,
        reporter: Reporter,
    ) -> Option<(Run, Report)> {
        let slot = self.indexes[usize::from(tagged)].first(label)?;
        let receive = &self.receives[slot as usize];
        let room = receive.buffer.as_run().filter(|room| len <= room.len())?;
        if receive.flags.contains(Flags::MULTI_RECV) {
            return None;
        }
        let report = receive.report(reporter);
        self.close(slot);
        self.receives.remove(slot as usize);
        Some((room, report))
    }

    /// Whether the receive in that slot can still match.
    pub fn is_open(&self, slot: u32) -> bool {
        self.receives.get(slot as usize).is_some_and(|receive| receive.open)
    }

    /// Gives an open receive, or its next part, to a message of `len` bytes. A partly used
    /// multi-receive buffer that would cut the message short is released instead.
    #[inline]
    pub fn assign(
        &mut self,
        resources: &mut Resources,
        slot: u32,
        len: usize,
        reporter: Reporter,
    ) -> Option<Assignment> {
        let receive = &mut self.receives[slot as usize];
        if receive.used > 0 && len > receive.buffer.len() - receive.used {
            self.withdraw(resources, slot, reporter, None);
            return None;
        }
        let (buffer, report) = (receive.buffer.slice(receive.used, len), receive.report(reporter));
        let is_part = receive.flags.contains(Flags::MULTI_RECV);
        if is_part {
            receive.used += buffer.len();
            receive.filling += 1;
            if receive.buffer.len() - receive.used < self.min_multi_recv.max(1) {
                self.close(slot);
            }
        } else {
            self.close(slot);
            self.receives.remove(slot as usize);
        }
        Some(Assignment { buffer, report, is_part })
    }

    /// A message is whole in its part of a multi-receive buffer. Returns whether that releases it.
    pub fn part_filled(&mut self, slot: u32) -> bool {
        let receive = &mut self.receives[slot as usize];
        receive.filling -= 1;
        let is_released = receive.filling == 0 && !receive.open;
        if is_released {
            self.receives.remove(slot as usize);
        }
        is_released
    }

    /// Stops a receive from matching any more.
    #[inline(always)]
    fn close(&mut self, slot: u32) {
        let receive = &mut self.receives[slot as usize];
        assert!(std::mem::take(&mut receive.open));
        self.indexes[receive.kind()].remove(slot);
        if !self.by_context.is_empty() {
            cold_path();
            self.by_context.remove(&(receive.context.0, slot));
        }
    }

    /// Ends an open receive without a message: with an error, or else by releasing it. A buffer that
    /// is still being filled is released by its last message instead.
    pub fn withdraw(
        &mut self,
        resources: &mut Resources,
        slot: u32,
        reporter: Reporter,
        error: Option<Error>,
    ) {
        self.close(slot);
        if self.receives[slot as usize].filling > 0 {
            return;
        }
        let receive = self.receives.remove(slot as usize);
        let mut report = receive.report(reporter);
        report.kind |= receive.flags & Flags::MULTI_RECV;
        match (error, report.queue) {
            (Some(error), _) => report.fail(resources, error),
            (None, Some(queue)) => {
                let entry = Completion { flags: Flags::MULTI_RECV, ..report.entry() };
                resources[queue].push(entry, PeerId::ANY);
            }
            (None, None) => {}
        }
    }

    /// The slot of an open receive that was posted with that context.
    pub fn find(&mut self, context: Context) -> Option<u32> {
        self.index_fifos();
        let open = self.receives.iter().filter(|(_, receive)| receive.open);
        let mut open = open.map(|(slot, receive)| (receive.context.0, slot as u32));
        if self.by_context.is_empty() {
            if self.receives.len() <= SEARCHED {
                return open.find(|&(own, _)| own == context.0).map(|(_, slot)| slot);
            }
            self.by_context.extend(open);
        }
        self.by_context.range((context.0, 0)..=(context.0, u32::MAX)).next().map(|&(_, slot)| slot)
    }

    /// The slots of the open receives: all of them, or those that name one source.
    pub fn open_slots(&mut self, source: Option<u32>) -> Vec<u32> {
        self.index_fifos();
        if source.is_some() && !self.indexes.iter().any(PostedIndex::names_any_source) {
            return Vec::new();
        }
        let open = self.receives.iter().filter(|(_, receive)| receive.open);
        open.map(|(slot, receive)| (slot as u32, &self.indexes[receive.kind()]))
            .filter(|(slot, index)| source.is_none_or(|source| index.source(*slot) == source))
            .map(|(slot, _)| slot)
            .collect()
    }
}

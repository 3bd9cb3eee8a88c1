//! One link's direct transfers, each cut into stripes.
//!
//! ```text
//!            +--------------- a read fails ----------------+
//!            v                                             |
//! start --> waiting --its rail is up--> under way ---------+--> done
//!            ^                                             |
//!            +---------- in doubt <---- a write fails -----+
//! ```
//!
//! A transfer ends only when no rail has a stripe of it. A write that was on a lost subflow may still
//! be in the network, so it is *in doubt* until the peer says that its end of that subflow is gone.
//! Only then is it made again, or reported. So nothing lands after a later write.
//!
//! A write that one rail has let in and another refuses has had its region closed. It is reported as
//! interrupted, so that it is not streamed into a region that has the key next.

use std::mem;

use hashbrown::HashMap;
use slab::Slab;
use weft_api::{Errno, Error, Result};
use weft_transport::{Intent, LinkId, Local, Path, Remote, Sink, Start, Ticket, Transfer};

use super::grant::Joined;
use super::region::{Buffer, Handles, part_of};
use super::stripe_len;
use crate::rails::frame::SHORTEST_STRIPE;
use crate::rails::mask::RailMask;
use crate::rails::rail_set::RailSet;
use crate::rails::subflow::Place;
use crate::rails::subflows::{Reach, Subflows};

/// The longest write that a target may take for a signal, since it lands all at once. Nobody can
/// tell whether a direct write on a lost rail has landed, and a signal must not land twice.
const LONGEST_SIGNAL: usize = 64;
/// The longest stripe of a read or write. The ends of stripes show that a busy rail is alive.
const LONGEST_STRIPE: usize = 1 << 20;
/// The bits of a rail's ticket that name a stripe.
const KEY_BITS: u32 = 24;

/// Carries out [`weft_transport::RemoteMemory::path`].
pub fn path(rails: &mut RailSet, subflows: &Subflows, intent: Intent) -> Path {
    let primary = subflows.reach().up.first().and_then(|rail| subflows.carrier(rail, None));
    match primary.map(|subflow| subflow.place) {
        Some((rail, id)) if !intent.writes || intent.len > LONGEST_SIGNAL => {
            let key = intent.key.filter(|_| rail == 0 && intent.len <= SHORTEST_STRIPE);
            rails.plane(rail).path(id, Intent { key, ..intent })
        }
        _ => Path::Stream,
    }
}

/// The two kinds of transfer, whose tickets are counted apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Access,
    Payload,
}

/// The peer's memory.
enum Target {
    Key { key: u64, address: u64 },
    Region { grant: Joined, offset: u64 },
    Payload(Joined),
}

impl Target {
    /// `None` if the words for `len` bytes are unsound.
    fn new(remote: Remote<'_>, len: usize) -> Option<Self> {
        Some(match remote {
            Remote::Key { key, address } => Self::Key { key, address },
            Remote::Region { grant, offset } => {
                offset.checked_add(len as u64)?;
                Self::Region { grant: Joined::parse(grant)?, offset }
            }
            Remote::Payload(grant) => Self::Payload(
                Joined::parse(grant)
                    .filter(|it| it.stripe.saturating_mul(it.rails.len()) >= len)?,
            ),
        })
    }

    fn kind(&self) -> Kind {
        if matches!(self, Self::Payload(_)) { Kind::Payload } else { Kind::Access }
    }

    /// The rails that lead to it.
    fn rails(&self) -> RailMask {
        match self {
            Self::Key { .. } => RailMask::only(0),
            Self::Region { grant, .. } | Self::Payload(grant) => grant.rails,
        }
    }

    /// The rails that are not up, but worth waiting for. A peer that offers a payload on one has
    /// sent its hello there.
    fn awaited(&self, reach: Reach) -> RailMask {
        if self.kind() == Kind::Payload { reach.greeting } else { reach.called }
    }

    /// The length of its stripes, when `count` rails share them.
    fn stripe_len(&self, len: usize, count: usize) -> usize {
        match self {
            // Nobody has checked it, and a wrong one must change nothing.
            Self::Key { .. } => len,
            Self::Region { .. } => stripe_len(len, count * len.div_ceil(count * LONGEST_STRIPE)),
            Self::Payload(grant) => grant.stripe,
        }
    }
}

struct Job {
    ticket: Ticket,
    writes: bool,
    local: Buffer,
    target: Target,
    stripe_len: usize,
    /// Its stripes that are not done.
    stripes: usize,
    /// Whether one of them has found no way. The others are then given up.
    has_failed: bool,
    /// Whether a stripe has found the region open.
    has_begun: bool,
    /// Whether one was refused.
    was_refused: bool,
    /// The first failure on any rail, other than `ECANCELED`.
    error: Option<Error>,
}

struct Stripe {
    job: usize,
    offset: usize,
    /// The rail that it is meant for, and all that have yet to turn it down.
    rail: usize,
    rails: RailMask,
}

/// A stripe that a rail has.
struct Posted {
    stripe: Stripe,
    /// Its subflow's.
    place: Place,
    name: u64,
    ticket: Ticket,
}

#[derive(Default)]
pub struct Transfers {
    jobs: Slab<Job>,
    handles: Handles,
    waiting: Vec<Stripe>,
    under_way: Slab<Posted>,
    /// Those of them that are a payload's, which keep the engine's ticket.
    payloads: HashMap<(Place, Ticket), usize>,
    /// With the names of their subflows.
    in_doubt: Vec<(u64, Stripe)>,
    /// Whether the peer was asked about those since the last tick.
    has_asked: bool,
    /// One without an outcome is a write whose region has closed under it.
    ended: Vec<(Kind, Ticket, Option<Result<()>>)>,
    /// The rail that had the last stripe, and how many were posted.
    turn: usize,
    serial: u32,
    is_closed: bool,
}

impl Transfers {
    /// Carries out [`weft_transport::RemoteMemory::start`]. The rails are to be flushed.
    ///
    /// # Safety
    /// The local memory stays valid for the transfer until its end is reported, or the rails are
    /// dropped.
    pub unsafe fn start(
        &mut self,
        (rails, subflows): (&mut RailSet, &Subflows),
        ticket: Ticket,
        Transfer { writes, local, remote, .. }: Transfer<'_>,
    ) -> Start {
        let (len, reach) = (local.segment.len, subflows.reach());
        let Some(target) = Target::new(remote, len).filter(|_| !self.is_closed) else {
            return Start::Declined;
        };
        let (kind, all) = (target.kind(), target.rails());
        let usable = all & (reach.up | target.awaited(reach));
        let Some(first) = (all & reach.up).first().or(usable.first()) else {
            return Start::Declined;
        };
        let stripe_len = target.stripe_len(len, usable.len());
        let job = self.jobs.insert(Job {
            ticket,
            writes: writes && kind == Kind::Access,
            local: self.handles.keep(local),
            target,
            stripe_len,
            // One more keeps it from ending before all have started.
            stripes: len.div_ceil(stripe_len) + 1,
            has_failed: false,
            has_begun: false,
            was_refused: false,
            error: None,
        });
        let mut in_order = all.iter();
        for offset in (0..len).step_by(stripe_len) {
            let rail = match kind {
                Kind::Payload => in_order.next(),
                Kind::Access if len <= SHORTEST_STRIPE => Some(first),
                Kind::Access => self.take_turn(usable),
            };
            let rail = rail.expect("there are enough rails");
            let ways = if kind == Kind::Payload { RailMask::only(rail) } else { all };
            let stripe = Stripe { job, offset, rail, rails: ways };
            self.place((stripe, Some(local)), reach, (rails, subflows));
        }
        let start = match self.jobs[job] {
            Job { stripes: 1, has_failed: true, .. } => Start::Declined,
            Job { stripes: 1, .. } if kind == Kind::Access => Start::Done,
            _ => Start::UnderWay,
        };
        if start == Start::UnderWay {
            self.count_off(job);
        } else {
            self.jobs.remove(job);
        }
        start
    }

    fn take_turn(&mut self, among: RailMask) -> Option<usize> {
        among.after(self.turn).inspect(|&rail| self.turn = rail)
    }

    /// Gives a stripe to its rail or to another, has it wait, or fails its transfer. `whole` is that
    /// transfer's memory, while the engine lends its region.
    fn place(
        &mut self,
        (mut stripe, whole): (Stripe, Option<Local<'_>>),
        reach: Reach,
        (rails, subflows): (&mut RailSet, &Subflows),
    ) {
        while !self.jobs[stripe.job].has_failed {
            let up = stripe.rails & reach.up;
            let coming = stripe.rails & self.jobs[stripe.job].target.awaited(reach);
            if coming.contains(stripe.rail) {
                return self.waiting.push(stripe);
            } else if !up.contains(stripe.rail) {
                match self.take_turn(up).or(coming.first()) {
                    Some(rail) => stripe.rail = rail,
                    None => self.jobs[stripe.job].has_failed = true,
                }
            } else if let Err(declined) = self.post((stripe, whole), (rails, subflows)) {
                stripe = Stripe { rails: declined.rails.without(declined.rail), ..declined };
            } else {
                return;
            }
        }
        self.count_off(stripe.job);
    }

    /// Gives the stripe back if its rail declines it.
    fn post(
        &mut self,
        (stripe, whole): (Stripe, Option<Local<'_>>),
        (rails, subflows): (&mut RailSet, &Subflows),
    ) -> Result<(), Stripe> {
        let (job, rail, key) = (&self.jobs[stripe.job], stripe.rail, self.under_way.vacant_key());
        self.serial = self.serial.wrapping_add(1);
        let (mut ticket, mut tag) = (Ticket(self.serial << KEY_BITS | key as u32), None);
        let part;
        let remote = match job.target {
            Target::Key { key, address } => Remote::Key { key, address },
            Target::Region { ref grant, offset } => {
                part = grant.part(rail);
                Remote::Region { grant: part.bytes(), offset: offset + stripe.offset as u64 }
            }
            Target::Payload(ref grant) => {
                part = grant.part(rail);
                (ticket, tag) = (job.ticket, Some(part.tag));
                Remote::Payload(part.bytes())
            }
        };
        let Some(subflow) = subflows.carrier(rail, tag).filter(|_| key >> KEY_BITS == 0) else {
            return Err(stripe);
        };
        let (place, name, writes) = (subflow.place, subflow.name, job.writes);
        let mut start = |local: Local<'_>| {
            // SAFETY: the promise of `start`, since a transfer ends only after all of its stripes.
            unsafe { rails.start(place, ticket, Transfer { writes, local, remote, more: true }) }
        };
        let range = (stripe.offset, job.stripe_len);
        let start = match whole {
            Some(whole) => start(part_of(whole, rail, range)),
            None => job.local.lend(rail, range, start),
        };
        match start {
            Start::Declined => return Err(stripe),
            Start::Done => self.count_done(stripe.job),
            Start::UnderWay => {
                self.under_way.insert(Posted { stripe, place, name, ticket });
                self.payloads.extend(tag.map(|_| ((place, ticket), key)));
            }
        }
        Ok(())
    }

    fn count_done(&mut self, job: usize) {
        self.jobs[job].has_begun = true;
        self.count_off(job);
    }

    /// One of a transfer's stripes is done, or given up.
    fn count_off(&mut self, job: usize) {
        self.jobs[job].stripes -= 1;
        if self.jobs[job].stripes == 0 {
            let Job { ticket, writes, target, has_failed, has_begun, was_refused, error, .. } =
                self.jobs.remove(job);
            let is_cut_off = writes && has_failed && has_begun && was_refused;
            let no_way = || Errno::ECANCELED.because("no rail can carry it");
            let outcome = if has_failed { Err(error.unwrap_or_else(no_way)) } else { Ok(()) };
            self.ended.push((target.kind(), ticket, (!is_cut_off).then_some(outcome)));
        }
    }

    /// The key among those under way of the stripe that a rail's ticket names.
    fn find(&self, place: Place, (kind, ticket): (Kind, Ticket)) -> Option<usize> {
        let key = match kind {
            Kind::Access => (ticket.0 & !(u32::MAX << KEY_BITS)) as usize,
            Kind::Payload => *self.payloads.get(&(place, ticket))?,
        };
        let posted = self.under_way.get(key)?;
        let is_named = (posted.place, posted.ticket) == (place, ticket)
            && self.jobs[posted.stripe.job].target.kind() == kind;
        is_named.then_some(key)
    }

    /// A rail is about to report the failure of a write's stripe that had found its region.
    pub fn stripe_began(&mut self, place: Place, ticket: Ticket) {
        if let Some(key) = self.find(place, (Kind::Access, ticket)) {
            self.jobs[self.under_way[key].stripe.job].has_begun = true;
        }
    }

    /// A rail has reported the end of a stripe.
    pub fn stripe_ended(
        &mut self,
        place: Place,
        (kind, ticket): (Kind, Ticket),
        outcome: Result<()>,
    ) {
        let Some(key) = self.find(place, (kind, ticket)) else { return };
        if kind == Kind::Payload {
            self.payloads.remove(&(place, ticket));
        }
        let Posted { mut stripe, name, .. } = self.under_way.remove(key);
        let Err(error) = outcome else { return self.count_done(stripe.job) };
        let job = &mut self.jobs[stripe.job];
        job.was_refused |= matches!(error.errno(), Errno::EACCES | Errno::EKEYREJECTED);
        // The rails deregister in turn, and a later one must not store the stripe again.
        job.has_failed |= job.has_begun && error.errno() == Errno::EKEYREJECTED;
        if error.errno() != Errno::ECANCELED {
            job.error.get_or_insert(error);
        }
        stripe.rails = stripe.rails.without(stripe.rail);
        self.take_back(name, stripe);
    }

    /// A rail has ended a subflow, and with it its hold on the memory of stripes.
    pub fn subflow_closed(&mut self, place: Place) {
        let on_it = self.under_way.iter().filter(|(_, it)| it.place == place);
        for key in on_it.map(|(key, _)| key).collect::<Vec<_>>() {
            let Posted { stripe, name, .. } = self.under_way.remove(key);
            self.take_back(name, stripe);
        }
        self.payloads.retain(|&(other, _), _| other != place);
    }

    fn take_back(&mut self, subflow: u64, stripe: Stripe) {
        if self.is_closed {
            self.jobs[stripe.job].has_failed = true;
            self.count_off(stripe.job);
        } else if self.jobs[stripe.job].writes {
            self.in_doubt.push((subflow, stripe));
            self.has_asked = false;
        } else {
            self.waiting.push(stripe);
        }
    }

    /// Lets the writes go on that were in doubt on the subflows with these names.
    pub fn clear_doubts(&mut self, is_cleared: impl Fn(u64) -> bool) {
        let cleared = self.in_doubt.extract_if(.., |&mut (name, _)| is_cleared(name));
        self.waiting.extend(cleared.map(|(_, stripe)| stripe));
    }

    /// Places the stripes that wait, and asks the peer about those in doubt. The rails are to be
    /// flushed.
    #[inline]
    pub fn serve(&mut self, rails: &mut RailSet, subflows: &mut Subflows) {
        if !self.in_doubt.is_empty() {
            // A rail whose link goes on has settled a failed write itself.
            self.clear_doubts(|name| subflows.is_established(name));
            if !mem::replace(&mut self.has_asked, true) {
                let mut names: Vec<_> = self.in_doubt.iter().map(|&(name, _)| name).collect();
                names.sort_unstable();
                names.dedup();
                names.into_iter().for_each(|name| subflows.say_left(name));
            }
        }
        if !self.waiting.is_empty() {
            let reach = subflows.reach();
            for stripe in mem::take(&mut self.waiting) {
                self.place((stripe, None), reach, (rails, subflows));
            }
        }
    }

    /// Gives the subflows that have stripes under way.
    pub fn tick(&mut self) -> Vec<Place> {
        self.has_asked = false;
        let mut places = Vec::new();
        for (_, Posted { place, .. }) in &self.under_way {
            if !places.contains(place) {
                places.push(*place);
            }
        }
        places
    }

    /// Starts no more stripes, and gives up those that no rail has.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.clear_doubts(|_| true);
        mem::take(&mut self.waiting).into_iter().for_each(|stripe| self.take_back(0, stripe));
    }

    /// Whether every transfer has ended.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    #[inline]
    pub fn report(&mut self, link: LinkId, sink: &mut dyn Sink) {
        for (kind, ticket, outcome) in self.ended.drain(..) {
            match (kind, outcome) {
                (Kind::Access, Some(outcome)) => sink.accessed(link, ticket, outcome),
                (Kind::Payload, Some(outcome)) => sink.fetched(link, ticket, outcome),
                (_, None) => sink.interrupted(link, ticket, 0, Errno::EKEYREJECTED.into()),
            }
        }
    }

    /// Gives back the memory of its tables, if they are empty.
    pub fn shrink(&mut self) {
        if self.is_idle() && !self.has_ended() {
            *self = Self { serial: self.serial, is_closed: self.is_closed, ..Self::default() };
        }
    }
}

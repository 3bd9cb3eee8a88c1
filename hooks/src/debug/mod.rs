//! The debug hook: it names the application's mistakes, and changes nothing.
//!
//! A buffer or a context is watched only while the hook can be sure that it is in use: from the
//! post to the completion, where no counter may report the end first.

mod addresses;
mod memory;
mod watchdog;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hashbrown::{DefaultHashBuilder, HashMap};
use weft_api::logging::Level;
use weft_api::settings::{Definition, Setting};
use weft_api::{
    Completion, Descriptor, Error, FabricAttr, Flags, MrMode, PeerId, Registration, Result, Segment,
};

use self::addresses::Addresses;
use self::memory::{Claims, Regions, fingerprint, range};
use self::watchdog::Watchdog;
use crate::ledger::Ledger;
use crate::observer::{Call, Kind, Object, Observer, Post, Purpose};
use crate::{lock, output};

pub const NAME: &str = "ofi_hook_debug";

static STALL: Setting<Duration> = Setting::new(
    "FI_OFI_HOOK_DEBUG_STALL",
    "10",
    "After how many seconds of waiting in vain the debug hook lists what is in flight; 0 for never.",
);

/// How many mistakes of one kind are described, and how many entries of one list.
const DETAIL_LIMIT: usize = 16;

pub fn settings() -> Vec<Definition> {
    vec![STALL.definition()]
}

pub fn start(_: &FabricAttr) -> Result<Box<dyn Observer>> {
    let (state, patience) = (Arc::new(Mutex::new(State::default())), STALL.get());
    let watched = state.clone();
    let look = move || lock(&watched).report_stall(patience);
    let watchdog =
        (!patience.is_zero()).then(|| Watchdog::start(patience / 4, look)).transpose()?;
    Ok(Box::new(Debug { state, hashers: Default::default(), watchdog: Mutex::new(watchdog) }))
}

struct Debug {
    state: Arc<Mutex<State>>,
    hashers: DefaultHashBuilder,
    watchdog: Mutex<Option<Watchdog>>,
}

#[derive(Default)]
struct State {
    open: BTreeSet<Object>,
    posted: Ledger<Watch>,
    addresses: Addresses,
    claims: Claims,
    regions: Regions,
    mistakes: HashMap<&'static str, usize>,
    stall: Option<Stall>,
}

/// What is watched of one operation.
#[derive(Default)]
struct Watch {
    /// Whether nothing but its completion tells the application that it has ended.
    exclusive: bool,
    /// The memory that it reads, and what was there.
    input: Option<(Vec<Segment>, u64)>,
    /// The starts of its claims.
    claimed: Vec<usize>,
}

/// The application has been looking for progress, and has found none.
struct Stall {
    since: Instant,
    call: String,
    reported: bool,
}

impl State {
    fn complain(&mut self, mistake: &'static str, details: fmt::Arguments<'_>) {
        let count = self.mistakes.entry(mistake).or_default();
        *count += 1;
        if *count <= DETAIL_LIMIT {
            output::log(NAME, Level::Warn, "mistake", &format!("{mistake}: {details}"));
        }
    }

    fn check_descriptors(&mut self, post: &Post<'_>) {
        let summary = &post.summary;
        if !post.mr_mode.intersects(MrMode::LOCAL | MrMode::HMEM)
            || summary.flags.contains(Flags::INJECT)
        {
            return;
        }
        for buffers in post.inputs.iter().chain([&post.output]) {
            for (place, segment) in buffers.segments.iter().enumerate().filter(|it| it.1.len > 0) {
                let descriptor = buffers.descriptors.get(place).copied().unwrap_or_default();
                let (mistake, why) = match (descriptor.0, self.regions.covers(descriptor, segment))
                {
                    (_, Some(true)) => continue,
                    (0, _) if !post.mr_mode.contains(MrMode::LOCAL) => continue,
                    (0, _) => ("missing descriptor", "has none, but the domain has FI_MR_LOCAL"),
                    (_, None) => ("wrong descriptor", "has that of no open region"),
                    (_, Some(false)) => ("wrong descriptor", "lies outside its region"),
                };
                let summary = self.addresses.describe(*summary);
                self.complain(mistake, format_args!("{summary}: buffer {:p} {why}", segment.base));
            }
        }
    }

    /// Whether the context is the operation's own. Otherwise the other one is no longer watched,
    /// because a completion may belong to either.
    fn check_context(&mut self, post: &Post<'_>, exclusive: bool) -> bool {
        let (summary, receive) = (&post.summary, post.summary.kind == Kind::Recv);
        let holder = [receive, !receive].into_iter().find_map(|receive| {
            let other = self.posted.newest(summary.context, receive)?;
            other.note.exclusive.then_some(other.summary)
        });
        if let Some(holder) = holder.filter(|_| exclusive && summary.context.0 != 0) {
            let [summary, holder] = [*summary, holder].map(|it| self.addresses.describe(it));
            let details = format_args!("{summary} has the context of {holder}");
            self.complain("context reused in flight", details);
        }
        let Some(other) = self.posted.newest(summary.context, receive) else { return true };
        other.note.input = None;
        self.claims.release(other.note.claimed.drain(..));
        false
    }

    fn claim_output(&mut self, post: &Post<'_>) -> Vec<usize> {
        let (summary, mut claimed) = (post.summary, Vec::new());
        for wanted in post.output.segments.iter().map(range).filter(|range| !range.is_empty()) {
            match self.claims.claim(wanted.clone(), summary) {
                Ok(()) => claimed.push(wanted.start),
                Err(holder) => {
                    let [summary, holder] = [summary, holder].map(|it| self.addresses.describe(it));
                    let (start, end) = (wanted.start, wanted.end);
                    let details =
                        format_args!("{summary} fills {start:#x} to {end:#x}, as does {holder}");
                    self.complain("overlapping receives", details);
                }
            }
        }
        claimed
    }

    fn report_stall(&mut self, patience: Duration) {
        let overdue = |stall: &&mut Stall| !stall.reported && stall.since.elapsed() >= patience;
        let Some(stall) = self.stall.as_mut().filter(overdue) else { return };
        stall.reported = true;
        let mut waiting: Vec<_> = self.posted.iter().collect();
        waiting.sort_by_key(|pending| pending.serial);
        let title = format!(
            "nothing has completed for {patience:?} in {}; operations in flight: {}",
            stall.call,
            waiting.len()
        );
        list("stall", &title, waiting.iter().map(|it| self.addresses.describe(it.summary)));
    }
}

fn list(topic: &str, title: &str, entries: impl ExactSizeIterator<Item: fmt::Display>) {
    let hidden = entries.len().saturating_sub(DETAIL_LIMIT);
    output::log(NAME, Level::Warn, topic, title);
    for entry in entries.take(DETAIL_LIMIT) {
        output::log(NAME, Level::Warn, topic, &format!("  {entry}"));
    }
    if hidden > 0 {
        output::log(NAME, Level::Warn, topic, &format!("  and {hidden} more"));
    }
}

impl Observer for Debug {
    fn opened(&self, object: Object) {
        lock(&self.state).open.insert(object);
    }

    fn closed(&self, object: Object) {
        let state = &mut *lock(&self.state);
        state.open.remove(&object);
        state.regions.remove(object);
        state.addresses.forget(object);
        if object.posts() {
            let abandoned = state.posted.abandon(object);
            state.claims.release(abandoned.into_iter().flat_map(|pending| pending.note.claimed));
            state.stall = None;
        }
    }

    fn registered(&self, region: Object, descriptor: Descriptor, request: &Registration<'_>) {
        lock(&self.state).regions.add(region, descriptor, request.segments);
    }

    fn uses_addresses(&self, user: Object, of: Object) {
        lock(&self.state).addresses.bind(user, of);
    }

    fn inserted(&self, vector: Object, peer: PeerId, address: &dyn Fn() -> String) {
        let address = address();
        lock(&self.state).addresses.insert(vector, peer, address);
    }

    fn post(&self, post: &Post<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let summary = &post.summary;
        let exclusive = post.reported && !post.counted;
        // The buffers of a triggered operation may change until it starts.
        let watched = exclusive && !summary.flags.contains(Flags::TRIGGER);
        let segments: Vec<_> = post.inputs.iter().flat_map(|it| it.segments).copied().collect();
        let input = (watched && !summary.flags.contains(Flags::INJECT) && !segments.is_empty())
            .then(|| fingerprint(&self.hashers, &segments).map(|print| (segments, print)))
            .flatten();

        let mut state = lock(&self.state);
        if post.reported {
            state.posted.make_room(summary)?;
        }
        state.check_descriptors(post);
        let serial = post.reported.then(|| {
            let mut watch = Watch { exclusive, ..Watch::default() };
            if state.check_context(post, exclusive) && watched {
                watch = Watch { exclusive, input, claimed: state.claim_output(post) };
            }
            state.posted.enter(*summary, watch)
        });
        drop(state);

        let outcome = proceed();
        let state = &mut *lock(&self.state);
        if outcome.is_ok() {
            state.stall = None;
        } else if let Some(refused) = serial.and_then(|it| state.posted.withdraw(summary, it)) {
            state.claims.release(refused.note.claimed);
        }
        outcome
    }

    fn call(&self, call: &Call<'_>, proceed: &mut dyn FnMut() -> Result<usize>) -> Result<usize> {
        if call.purpose == Purpose::Control {
            return proceed();
        }
        let describe = || format!("{} on {call}", call.name);
        let begin = || Stall { since: Instant::now(), call: describe(), reported: false };
        lock(&self.state).stall.get_or_insert_with(begin);
        let outcome = proceed();
        if outcome.as_ref().is_ok_and(|&found| found > 0 || call.purpose == Purpose::Wait) {
            lock(&self.state).stall = None;
        }
        outcome
    }

    fn completed(&self, _: Object, completion: &Completion, _: Option<&Error>) {
        let mut state = lock(&self.state);
        let Some(ended) = state.posted.settle(completion) else { return };
        state.claims.release(ended.note.claimed);
        drop(state);
        let Some((segments, before)) = ended.note.input else { return };
        let fate = match fingerprint(&self.hashers, &segments) {
            Some(after) if after == before => return,
            Some(_) => "written",
            None => "unmapped",
        };
        let state = &mut *lock(&self.state);
        let summary = state.addresses.describe(ended.summary);
        let details = format_args!("{summary}: buffer {:p} was {fate}", segments[0].base);
        state.complain("send buffer changed before completion", details);
    }

    fn finish(&self) {
        lock(&self.watchdog).take().into_iter().for_each(Watchdog::stop);
        let state = lock(&self.state);
        if !state.open.is_empty() {
            let title = format!("objects left open at exit: {}", state.open.len());
            list("mistake", &title, state.open.iter());
        }
        for (mistake, count) in state.mistakes.iter().filter(|entry| *entry.1 > DETAIL_LIMIT) {
            output::log(NAME, Level::Warn, "mistake", &format!("{mistake}: {count} times in all"));
        }
    }
}

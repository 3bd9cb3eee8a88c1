//! The fault hook: seeded refusals, delays and failures, for testing an application's error paths.
//!
//! Posts and each queue draw from generators of their own, so the nth post and a queue's nth
//! completion meet the same fate in every run, whatever the timing.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use weft_api::settings::{Definition, Setting};
use weft_api::{
    Completion, CompletionQueue, Errno, FabricAttr, Failure, Flags, PeerId, Result, Waitable,
};

use crate::lock;
use crate::observer::{Observer, Post};

pub const NAME: &str = "ofi_hook_fault";

static SEED: Setting<u64> =
    Setting::new("FI_OFI_HOOK_FAULT_SEED", "1", "Chooses which operations the fault hook hits.");
static AGAIN: Setting<f64> = Setting::new(
    "FI_OFI_HOOK_FAULT_AGAIN",
    "5%",
    "The share of posts that the fault hook refuses with FI_EAGAIN.",
)
.within(0, 1);
static DELAY: Setting<f64> = Setting::new(
    "FI_OFI_HOOK_FAULT_DELAY",
    "5%",
    "The share of completions that the fault hook holds back.",
)
.within(0, 1);
static DELAY_TIME: Setting<Duration> = Setting::new(
    "FI_OFI_HOOK_FAULT_DELAY_TIME",
    "1ms",
    "How long the fault hook holds a completion back.",
);
static ERROR: Setting<f64> = Setting::new(
    "FI_OFI_HOOK_FAULT_ERROR",
    "0",
    "The share of completions that the fault hook turns into FI_EIO.",
)
.within(0, 1);

pub fn settings() -> Vec<Definition> {
    let shares = [&AGAIN, &DELAY, &ERROR].map(Setting::definition);
    [SEED.definition(), DELAY_TIME.definition()].into_iter().chain(shares).collect()
}

pub fn start(_: &FabricAttr) -> Result<Box<dyn Observer>> {
    let mut seeds = Rng::with_seed(SEED.get());
    Ok(Box::new(Fault {
        again: AGAIN.get(),
        odds: Odds { delay: DELAY.get(), delay_time: DELAY_TIME.get(), error: ERROR.get() },
        posts: Mutex::new(seeds.fork()),
        seeds: Mutex::new(seeds),
    }))
}

struct Fault {
    again: f64,
    odds: Odds,
    posts: Mutex<Rng>,
    seeds: Mutex<Rng>,
}

#[derive(Clone, Copy)]
struct Odds {
    delay: f64,
    delay_time: Duration,
    error: f64,
}

impl Observer for Fault {
    fn post(&self, _: &Post<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let refused = lock(&self.posts).f64() < self.again;
        if refused { Err(Errno::EAGAIN.into()) } else { proceed() }
    }

    fn intercept(&self, inner: Arc<dyn CompletionQueue>) -> Arc<dyn CompletionQueue> {
        let backlog = Backlog { entries: VecDeque::new(), rng: lock(&self.seeds).fork() };
        Arc::new(FaultyQueue { inner, odds: self.odds, backlog: Mutex::new(backlog) })
    }
}

/// Keeps the provider's order: what follows a held completion waits behind it.
struct FaultyQueue {
    inner: Arc<dyn CompletionQueue>,
    odds: Odds,
    backlog: Mutex<Backlog>,
}

type Entry = Result<(Completion, PeerId), Failure>;

struct Backlog {
    /// Each with the time from which the application may see it.
    entries: VecDeque<(Instant, Entry)>,
    rng: Rng,
}

impl FaultyQueue {
    /// Takes what the provider has, and decides each completion's fate.
    fn refill(&self, backlog: &mut Backlog) -> Result<()> {
        const BATCH: usize = 16;
        let (mut entries, mut sources) = ([MaybeUninit::uninit(); BATCH], [PeerId::ANY; BATCH]);
        let now = Instant::now();
        let completions = match self.inner.read(&mut entries, &mut sources) {
            Err(error) if error.errno() == Errno::EAVAIL => {
                backlog
                    .entries
                    .extend(self.inner.read_failure().map(|failure| (now, Err(failure))));
                return Ok(());
            }
            outcome => outcome?,
        };
        for (&completion, source) in completions.iter().zip(sources) {
            let (held, failed) = (backlog.rng.f64(), backlog.rng.f64());
            let due = if held < self.odds.delay { now + self.odds.delay_time } else { now };
            // A peer's access is no operation of this application's, which could fail.
            let own = !completion.flags.intersects(Flags::REMOTE_READ | Flags::REMOTE_WRITE);
            let entry = if own && failed < self.odds.error {
                let error = Errno::EIO.because("the fault hook failed this operation");
                Err(Failure::new(completion, error).with_source(source))
            } else {
                Ok((completion, source))
            };
            backlog.entries.push_back((due, entry));
        }
        Ok(())
    }
}

impl Waitable for FaultyQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    /// The descriptor knows nothing of held completions, so the caller must poll for those.
    fn try_wait(&self) -> Result<()> {
        let idle = lock(&self.backlog).entries.is_empty();
        if idle { self.inner.try_wait() } else { Err(Errno::EAGAIN.into()) }
    }
}

impl CompletionQueue for FaultyQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        let mut backlog = lock(&self.backlog);
        self.refill(&mut backlog)?;
        let (now, mut count) = (Instant::now(), 0);
        while let Some((_, entry)) = backlog.entries.front().filter(|(due, _)| *due <= now) {
            match (entry, entries.get_mut(count)) {
                (Err(_), _) if count == 0 => return Err(Errno::EAVAIL.into()),
                (Err(_), _) | (_, None) => break,
                (&Ok((completion, source)), Some(slot)) => {
                    slot.write(completion);
                    sources.get_mut(count).into_iter().for_each(|slot| *slot = source);
                }
            }
            backlog.entries.pop_front();
            count += 1;
        }
        // SAFETY: that many entries were written.
        Ok(unsafe { entries[..count].assume_init_mut() })
    }

    fn read_failure(&self) -> Option<Failure> {
        let mut backlog = lock(&self.backlog);
        match backlog.entries.iter().position(|(_, entry)| entry.is_err()) {
            Some(place) => backlog.entries.remove(place)?.1.err(),
            None => self.inner.read_failure(),
        }
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        let due = lock(&self.backlog).entries.front().map(|entry| entry.0);
        let Some(due) = due else { return self.inner.wait(threshold, timeout) };
        let left = due.saturating_duration_since(Instant::now());
        std::thread::sleep(timeout.map_or(left, |timeout| timeout.min(left)));
        if timeout.is_some_and(|timeout| timeout < left) {
            return Err(Errno::ETIMEDOUT.into());
        }
        Ok(())
    }

    fn signal(&self) -> Result<()> {
        self.inner.signal()
    }
}

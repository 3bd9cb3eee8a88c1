//! A domain's list of its workers, and what other threads can tell of each without its lock.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::lock::{Lock, LockRef};
use crate::progress_policy::ProgressPolicy;
use crate::{State, barrier};

/// What a worker leaves on an object that it uses. Several may have the same.
#[derive(Clone, Copy)]
pub struct Mark(u64);

impl Mark {
    pub(crate) fn of(serial: u64) -> Self {
        Self(1 << (serial % 64))
    }
}

/// The workers that use one of the domain's objects, and perhaps some others. They are visited when
/// it changes, so that they can read it without a lock.
#[derive(Default)]
pub struct Users(AtomicU64);

impl Users {
    /// Adds a worker.
    pub fn add(&self, mark: Mark) {
        self.0.fetch_or(mark.0, Release);
    }

    /// Adds all that another set has.
    pub fn extend(&self, other: &Self) {
        self.0.fetch_or(other.0.load(Acquire), Release);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.load(Acquire) == 0
    }

    fn meets(&self, other: &Self) -> bool {
        self.0.load(Acquire) & other.0.load(Acquire) != 0
    }
}

/// The part of a worker that is outside its lock. None of it changes on the data path.
pub(crate) struct Signs {
    /// How many workers the domain had had before.
    pub serial: u64,
    /// Its own mark, and those of the workers that it has absorbed.
    marks: Users,
    /// The last thread to call.
    caller: AtomicUsize,
    /// Its count of polls when a thread last thought of polling it.
    polls_seen: AtomicU32,
    /// Whether it is among those that the service thread has been woken for.
    pub is_woken: AtomicBool,
    /// Whether the service thread sleeps on its descriptors.
    pub is_watched: AtomicBool,
    /// Whether the service thread has found it busy, so that its next caller is to do the upkeep.
    pub owes_upkeep: AtomicBool,
    /// Only the service thread takes it.
    pub policy: Mutex<ProgressPolicy>,
}

impl Signs {
    pub fn new(serial: u64, policy: ProgressPolicy) -> Self {
        Self {
            serial,
            marks: Users(Mark::of(serial).0.into()),
            caller: AtomicUsize::new(0),
            polls_seen: AtomicU32::new(0),
            is_woken: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            owes_upkeep: AtomicBool::new(false),
            policy: Mutex::new(policy),
        }
    }

    pub fn note_caller(&self) {
        let me = barrier::thread_id();
        if self.caller.load(Relaxed) != me {
            self.caller.store(me, Relaxed);
        }
    }

    /// Whether this thread was its last caller, and the service thread has not taken over.
    pub fn is_left_to_this_thread(&self) -> bool {
        self.caller.load(Relaxed) == barrier::thread_id() && !self.is_watched.load(Relaxed)
    }
}

/// A domain of any provider, whose workers are named by their serials.
pub(crate) trait AnyDomain: Send + Sync {
    /// Drives a worker for the reader of an event queue. Returns false if it has that no more.
    fn poll(&self, serial: u64) -> bool;

    /// Has the service thread visit a worker soon. Returns false if it has that no more.
    fn prompt(&self, serial: u64) -> bool;

    /// A worker has closed.
    fn forget(&self, serial: u64);
}

/// One worker, kept alive.
pub(crate) struct Member<E> {
    pub lock: LockRef<State<E>>,
    pub signs: Arc<Signs>,
}

impl<E> Member<E> {
    /// Whether the application has not polled it since this was last asked.
    pub fn is_neglected(&self) -> bool {
        self.signs.polls_seen.load(Relaxed) == self.note_polls()
    }

    /// Has the polls so far not count for that. Returns their number.
    pub fn note_polls(&self) -> u32 {
        let polls = self.lock.polls();
        self.signs.polls_seen.store(polls, Relaxed);
        polls
    }
}

struct Entry<E> {
    lock: Weak<Lock<State<E>>>,
    signs: Arc<Signs>,
}

impl<E> Entry<E> {
    fn upgrade(&self) -> Option<Member<E>> {
        Some(Member { lock: self.lock.upgrade()?.into(), signs: self.signs.clone() })
    }
}

type Entries<E> = BTreeMap<u64, Entry<E>>;

/// The workers by their serials. No other lock is taken under its own.
pub(crate) struct Roster<E>(Mutex<Entries<E>>);

impl<E> Default for Roster<E> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<E> Roster<E> {
    fn entries(&self) -> MutexGuard<'_, Entries<E>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, lock: &LockRef<State<E>>, signs: Arc<Signs>) {
        self.entries().insert(signs.serial, Entry { lock: lock.downgrade(), signs });
    }

    pub fn remove(&self, serial: u64) {
        self.entries().remove(&serial);
    }

    /// Has one worker stand for another from now on.
    pub fn merge(&self, survivor: &Signs, absorbed: &Signs) {
        let entries = &mut *self.entries();
        survivor.marks.extend(&absorbed.marks);
        entries.remove(&absorbed.serial);
    }

    pub fn serials(&self) -> Vec<u64> {
        self.entries().keys().copied().collect()
    }

    pub fn get(&self, serial: u64) -> Option<Member<E>> {
        self.entries().get(&serial)?.upgrade()
    }

    /// The chosen workers, oldest first.
    pub fn select(&self, chosen: impl Fn(&Signs) -> bool) -> Vec<Member<E>> {
        self.entries().values().filter(|it| chosen(&it.signs)).filter_map(Entry::upgrade).collect()
    }

    /// Those workers, one at a time. One that joins another meanwhile is not missed.
    pub fn users(&self, users: &Users) -> impl Iterator<Item = Member<E>> {
        // It is nearly always one, which needs no list.
        let (mut first, mut others) = (None, Vec::new());
        if !users.is_empty() {
            let entries = self.entries();
            let all = entries.values().filter(|it| it.signs.marks.meets(users));
            let mut all = all.filter_map(Entry::upgrade);
            (first, others) = (all.next(), all.collect());
        }
        first.into_iter().chain(others)
    }

    /// The first chosen worker among the `most` that follow `cursor`, going round. The cursor moves
    /// past those that were looked at.
    pub fn next(
        &self,
        (cursor, most): (&mut u64, usize),
        chosen: impl Fn(&Signs) -> bool,
    ) -> Option<Member<E>> {
        let by_serial = self.0.try_lock().ok()?;
        let round = by_serial.range(*cursor..).chain(by_serial.range(..*cursor)).take(most);
        round
            .inspect(|(serial, _)| *cursor = *serial + 1)
            .find_map(|(_, entry)| chosen(&entry.signs).then(|| entry.upgrade())?)
    }
}

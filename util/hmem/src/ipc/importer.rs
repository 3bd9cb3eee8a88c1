//! The mappings of other processes' allocations.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::process::{Pid, getpid};
use weft_api::{Errno, Error, Result};

use super::{Grant, PeerMemory};
use crate::backend::{Imported, LARGE, Placement};
use crate::errand::Errand;
use crate::runtimes::backend;
use crate::shared::lock;
use crate::sweeper::{self, Sweep};

const ENTRY_LIMIT: usize = 64;
/// Most failures last, as between devices without peer access, but a shortage may pass.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// How often a stale mapping is cleared out of the way, which another thread may still be unmapping.
const FLUSHES: u32 = 4;

/// Those of every importer.
static TABLES: Mutex<Vec<Weak<Table>>> = Mutex::new(Vec::new());

/// A buffer that a peer has granted.
pub struct Source<'a> {
    /// The peer, as the kernel has named it.
    pub owner: Pid,
    /// It is untrusted.
    pub grant: &'a [u8],
    /// Whether the owner has promised to keep the memory after this transfer.
    pub lasts: bool,
    /// Turns false once the owner may have freed the memory. The service thread asks it.
    pub is_live: Box<dyn Fn() -> bool + Send>,
}

pub(super) struct Mapping {
    placement: Placement,
    /// Empty only while being dropped.
    imported: Option<Imported>,
    pub address: usize,
}

impl Mapping {
    fn new(owner: Pid, grant: Grant, placement: Placement) -> Result<Self> {
        let backend = backend(placement.kind)?;
        let import = || backend.import(placement.device, owner, &grant.handle, grant.len as usize);
        let mut imported = import();
        for round in 0..FLUSHES {
            if imported.as_ref().is_err_and(|error| error.errno() == Errno::EALREADY) {
                let tables: Vec<_> = lock(&TABLES).iter().filter_map(Weak::upgrade).collect();
                let is_mapped =
                    |it: &Entry| it.owner == owner && matches!(it.state, State::Mapped(_));
                tables.iter().for_each(|table| drop(table.extract(is_mapped)));
                std::thread::sleep(Duration::from_millis(10) * round);
                imported = import();
            }
        }
        imported.map(|it| Self { placement, address: it.address, imported: Some(it) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Placement { kind, device }, imported) = (self.placement, self.imported.take());
        let unmap = move || {
            // SAFETY: each copy holds the mapping until the copy has ended.
            imported.map_or(Ok(()), |it| unsafe { backend(kind)?.unimport(device, it.address) })
        };
        if let Err(error) = Errand::start(unmap).and_then(|it| it.wait().unwrap_or(Ok(()))) {
            tracing::info!("a peer's device memory stays mapped: {error}");
        }
    }
}

enum State {
    /// A large allocation has been used once, and not kept.
    Seen,
    /// Mapping it has outlasted our patience, and goes on.
    Overdue(Errand<Result<Mapping>>),
    Mapped(Arc<Mapping>),
    Failed(Error, Instant),
}

impl From<Result<Mapping>> for State {
    fn from(outcome: Result<Mapping>) -> Self {
        match outcome {
            Ok(mapping) => Self::Mapped(Arc::new(mapping)),
            Err(error) => Self::Failed(error, Instant::now()),
        }
    }
}

impl State {
    /// What a transfer gets, unless the allocation is to be mapped now.
    fn answer(&self) -> Option<Result<Arc<Mapping>>> {
        match self {
            Self::Seen => None,
            Self::Overdue(_) => Some(Err(overdue())),
            Self::Mapped(mapping) => Some(Ok(mapping.clone())),
            Self::Failed(error, at) => (at.elapsed() < RETRY_AFTER).then(|| Err(error.clone())),
        }
    }
}

fn overdue() -> Error {
    Errno::EAGAIN.because("the runtime is still mapping an allocation of that process")
}

struct Entry {
    owner: Pid,
    grant: Grant,
    placement: Placement,
    state: State,
    is_live: Box<dyn Fn() -> bool + Send>,
}

/// The most recently used entry is last. No runtime is called under the lock.
#[derive(Default)]
struct Table(Mutex<Vec<Entry>>);

impl Table {
    fn new() -> Arc<Self> {
        let (table, mut all) = (Arc::default(), lock(&TABLES));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&table));
        table
    }

    fn extract(&self, choose: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        lock(&self.0).extract_if(.., |entry| choose(entry)).collect()
    }

    /// Drops some entries in the background.
    fn release(&self, choose: impl Fn(&Entry) -> bool) -> Option<Errand<()>> {
        let entries = Some(self.extract(choose)).filter(|entries| !entries.is_empty())?;
        Errand::start(move || drop(entries)).ok()
    }

    fn map(self: &Arc<Self>, mut new: Entry, lasts: bool) -> Result<Arc<Mapping>> {
        let Entry { owner, grant, placement, .. } = new;
        let mut entries = lock(&self.0);
        let mut is_held_up = false;
        for entry in entries.iter_mut().filter(|entry| entry.owner == owner) {
            if let State::Overdue(errand) = &entry.state {
                match errand.poll() {
                    Some(outcome) => entry.state = outcome.into(),
                    None => is_held_up = true,
                }
            }
        }
        let known = entries.iter().rposition(|it| {
            (it.owner, it.placement) == (owner, placement)
                && it.grant.shares_allocation_with(&grant)
        });
        if let Some(place) = known
            && let Some(answer) = entries[place].state.answer()
        {
            entries[place].is_live = new.is_live;
            entries[place..].rotate_left(1);
            return answer;
        }
        if is_held_up {
            return Err(overdue());
        }
        let mut stale: Vec<_> = known.map(|place| entries.remove(place)).into_iter().collect();
        stale.extend(entries.extract_if(.., |it| it.owner == owner && it.grant.excludes(&grant)));
        if entries.len() == ENTRY_LIMIT {
            stale.push(entries.remove(0));
        }
        drop(entries);

        let errand = Errand::start(move || {
            drop(stale);
            Mapping::new(owner, grant, placement)
        })?;
        new.state = errand.wait().map_or(State::Overdue(errand), State::from);
        let answer = new.state.answer().unwrap_or_else(|| Err(overdue()));
        if answer.is_ok() && !lasts && known.is_none() && grant.len >= LARGE as u64 {
            new.state = State::Seen;
        }
        lock(&self.0).push(new);
        sweeper::attend(self);
        answer
    }
}

impl Sweep for Table {
    fn sweep(&self) -> bool {
        self.release(|entry| !(entry.is_live)());
        !lock(&self.0).is_empty()
    }
}

/// Maps other processes' allocations, and keeps the mappings.
#[derive(Default)]
pub struct Importer(Option<Arc<Table>>);

impl Importer {
    /// Makes the first `len` bytes of a peer's buffer reachable from a device. If that takes long,
    /// it fails and goes on in the background.
    pub fn reach(
        &mut self,
        source: Source<'_>,
        len: usize,
        placement: Placement,
    ) -> Result<PeerMemory> {
        let Source { owner, grant, lasts, is_live } = source;
        let grant = Grant::covering(grant, len)?;
        if grant.kind != placement.kind.0 {
            let (theirs, ours) = (weft_api::MemoryKind(grant.kind), placement.kind);
            let reason = format!("{theirs} memory cannot be copied straight to {ours}");
            return Err(Errno::EOPNOTSUPP.because(reason));
        }
        let (base, mapping) = if owner == getpid() {
            (own(&grant, placement)?, None)
        } else {
            let entry = Entry { owner, grant, placement, state: State::Seen, is_live };
            let mapping = self.0.get_or_insert_with(Table::new).map(entry, lasts)?;
            (mapping.address, Some(mapping))
        };
        Ok(PeerMemory { placement, address: base + grant.offset as usize, len, _mapping: mapping })
    }

    /// Lets go of the memory of a process that has left.
    pub fn forget(&mut self, owner: Pid) {
        self.0.as_ref().and_then(|table| table.release(|entry| entry.owner == owner));
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        self.0.as_ref().and_then(|table| table.release(|_| true)?.wait());
    }
}

/// A process cannot import its own allocations, and has no need to.
fn own(grant: &Grant, placement: Placement) -> Result<usize> {
    let own = crate::allocation(placement.kind, grant.base as usize)?;
    let granted = (grant.id, grant.base as usize, grant.len as usize, placement);
    if (own.id, own.base, own.len, own.placement) != granted {
        return Err(Errno::EOPNOTSUPP.because("the granted memory is not on this device"));
    }
    Ok(own.base)
}

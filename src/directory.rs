//! The peers of one address vector, and the endpoints that share it.
//!
//! Each endpoint remembers the entries that it has used, so the data path takes no lock here. Whoever
//! removes a peer therefore visits them all. Locks are taken in this order: `endpoints`, one
//! endpoint's, `table`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_api::{Address, AddressVector, Errno, PeerId, Result};

use crate::Peer;
use crate::driver::{Driver, Leftovers, Stamps, State, stamp};

/// How long an eviction polls before it sleeps between polls, and how long it sleeps.
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct Directory {
    /// Held through each insertion and removal, so that no number is given out again meanwhile.
    endpoints: Mutex<Vec<Weak<Driver>>>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    stamps: Stamps,
    /// The peer that is being removed. It has no stamp, but completions may still name it.
    leaving: Option<(PeerId, Address)>,
}

/// What a removal does about the operations that name the peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Removal {
    IfUnused,
    Eviction,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Directory {
    /// If it has several endpoints, each of them is locking.
    pub(crate) fn join(&self, driver: &Arc<Driver>) {
        let mut endpoints = locked(&self.endpoints);
        endpoints.retain(|known| known.strong_count() > 0);
        endpoints.push(Arc::downgrade(driver));
    }

    pub(crate) fn handle(&self, id: PeerId) -> Option<Peer> {
        locked(&self.table).stamps.handle(id)
    }

    /// The same, or else the peer's address if it is being removed.
    pub(crate) fn identify(&self, id: PeerId) -> Result<Peer, Option<Address>> {
        let Table { stamps, leaving } = &*locked(&self.table);
        stamps.handle(id).ok_or_else(|| leaving.clone().filter(|it| it.0 == id).map(|it| it.1))
    }

    /// The peer of a connected endpoint, which ignores an operation's number.
    pub(crate) fn add_only(&self) -> Result<Peer> {
        locked(&self.table).stamps.set(PeerId(0), stamp())
    }

    /// Makes a peer through one of its endpoints, in whose lock the vector is called.
    pub(crate) fn insert(
        &self,
        driver: &Driver,
        insert: impl FnOnce(&dyn AddressVector) -> Result<PeerId>,
    ) -> Result<Peer> {
        Change::begin(self).enter(driver, |state| {
            let (addresses, stamps) = (state.addresses()?, &mut locked(&self.table).stamps);
            let id = insert(addresses)?;
            match stamps.handle(id) {
                // The vector counts insertions, but one removal must be enough.
                Some(known) => addresses.remove(id).map(|()| known),
                None => stamps.set(id, stamp()).inspect_err(|_| _ = addresses.remove(id)),
            }
        })
    }

    /// The same for forgetting one.
    pub(crate) fn remove(&self, driver: &Driver, peer: Peer, removal: Removal) -> Result<()> {
        let mut change = Change::begin(self);
        let (id, address) = change.enter(driver, |state| {
            let id = state.peers.id(peer)?;
            state.addresses()?.lookup(id).map(|address| (id, address))
        })?;
        self.set_entry(id, 0, Some((id, address.clone())));
        let outcome = change
            .end_uses(id, removal)
            .and_then(|()| change.enter(driver, |state| state.addresses()?.remove(id)))
            .and_then(|()| {
                change.visit(|state| {
                    state.forget_peer(id, &address);
                    Ok(())
                })
            });
        self.set_entry(id, if outcome.is_ok() { 0 } else { peer.stamp }, None);
        outcome
    }

    fn set_entry(&self, id: PeerId, stamp: u32, leaving: Option<(PeerId, Address)>) {
        let table = &mut *locked(&self.table);
        table.stamps.set(id, stamp).expect("it has had an entry");
        table.leaving = leaving;
    }
}

/// One insertion or removal. Its leftovers come after it, since they could start another.
struct Change<'a> {
    /// First, so that it is released before those are finished.
    endpoints: MutexGuard<'a, Vec<Weak<Driver>>>,
    leftovers: AllLeftovers,
}

struct AllLeftovers(Vec<Leftovers>);

impl Drop for AllLeftovers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Leftovers::finish);
    }
}

impl<'a> Change<'a> {
    fn begin(directory: &'a Directory) -> Self {
        Self { endpoints: locked(&directory.endpoints), leftovers: AllLeftovers(Vec::new()) }
    }

    fn enter<R>(&mut self, driver: &Driver, action: impl FnOnce(&mut State) -> R) -> R {
        driver.quietly(&mut self.leftovers.0, action).expect("the caller has a handle on it")
    }

    /// Acts on each endpoint that is open, up to the first error.
    fn visit(&mut self, mut action: impl FnMut(&mut State) -> Result<()>) -> Result<()> {
        let mut drivers = self.endpoints.iter().filter_map(Weak::upgrade);
        drivers.try_for_each(|it| it.quietly(&mut self.leftovers.0, &mut action).unwrap_or(Ok(())))
    }

    /// Leaves no operation that names a peer, and no way to start one.
    fn end_uses(&mut self, id: PeerId, removal: Removal) -> Result<()> {
        let busy = || Errno::EBUSY.because("an operation or a group still names the peer");
        self.visit(|state| {
            state.peers.forget(id);
            let is_member = state.groups.values().any(|group| group.members.contains(&id));
            let is_held = is_member || removal == Removal::IfUnused && !state.let_go_of(id);
            if is_held { Err(busy()) } else { Ok(()) }
        })?;
        let (start, mut is_over) = (Instant::now(), removal == Removal::IfUnused);
        while !is_over {
            // A device may have to give its requests back first.
            if start.elapsed() > PAUSE {
                std::thread::sleep(PAUSE);
            }
            is_over = true;
            self.visit(|state| state.evict(id).map(|has_let_go| is_over &= has_let_go))?;
        }
        Ok(())
    }
}

//! The contents of an address vector, which all the workers that use it share.
//!
//! What the data path asks is read without a lock: whether a number is in use, and its user id.
//! Addresses are looked up under one, which a change holds only for itself. The workers are told of
//! the change afterwards, and before the next begins. An insertion concerns only those that know a peer
//! which the table lacks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crossbeam_utils::CachePadded;
use weft_api::{Address, AvAttr, AvFlags, Errno, PeerId, Result, headroom};

use crate::address_index::AddressIndex;
use crate::address_log::{AddressLog, Record};
use crate::{AddressChange, Mark, Segments, TableId, Users};

/// How many changes to a named vector the workers are told of at a time.
const BATCH: usize = 256;

/// The workers that use a table.
pub(crate) trait Readers {
    fn tell(&self, users: &Users, table: TableId, changes: &[AddressChange]);
}

/// What this process has said of an entry.
#[derive(Default)]
struct Notes {
    user_id: AtomicU64,
    has_user_id: AtomicBool,
    is_behind_firewall: AtomicBool,
}

/// The contents of an address vector.
pub struct AddressTable {
    rx_ctx_bits: u32,
    /// Whether entries without a user id are reported as unknown.
    hides_numbers: bool,
    /// A bit for each number.
    in_use: Segments<AtomicU64>,
    notes: Segments<Notes>,
    id: TableId,
    users: Users,
    /// Those of them that may know a peer which it lacks.
    askers: Users,
    index: CachePadded<RwLock<AddressIndex>>,
    /// Held throughout each change. It has the file of a vector that processes share.
    editing: CachePadded<Mutex<Option<AddressLog>>>,
}

impl AddressTable {
    pub(crate) fn new(id: TableId, attr: &AvAttr, log: Option<AddressLog>) -> Self {
        Self {
            rx_ctx_bits: attr.rx_ctx_bits,
            hides_numbers: attr.flags.contains(AvFlags::AV_USER_ID),
            in_use: Segments::new(),
            notes: Segments::new(),
            id,
            users: Users::default(),
            askers: Users::default(),
            index: CachePadded::default(),
            editing: Mutex::new(log).into(),
        }
    }

    pub(crate) fn id(&self) -> TableId {
        self.id
    }

    pub(crate) fn users(&self) -> &Users {
        &self.users
    }

    fn index(&self) -> RwLockReadGuard<'_, AddressIndex> {
        self.index.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many top bits of a peer's number choose its receive context.
    pub fn rx_ctx_bits(&self) -> u32 {
        self.rx_ctx_bits
    }

    /// The entry that a peer's number names, if it is in use.
    #[inline]
    pub fn entry(&self, peer: PeerId) -> Option<u32> {
        let number = u32::try_from(peer.0 & (u64::MAX >> self.rx_ctx_bits)).ok()?;
        (self.in_use.get(number / 64)?.load(Relaxed) >> (number % 64) & 1 == 1).then_some(number)
    }

    /// The address of an entry, if that is in use.
    pub fn address(&self, number: u32) -> Option<Address> {
        self.index().address(number)
    }

    /// The entry of a canonical address.
    pub fn find(&self, address: &[u8]) -> Option<u32> {
        self.index().find(address)
    }

    /// The same for a worker that is to be told if the address is inserted later.
    pub(crate) fn ask(&self, address: &[u8], mark: Mark) -> Option<u32> {
        let index = self.index();
        index.find(address).or_else(|| {
            self.askers.add(mark);
            None
        })
    }

    /// What completions report as the source of an entry's messages.
    #[inline]
    pub fn source(&self, number: u32) -> PeerId {
        match self.notes.get(number).filter(|notes| notes.has_user_id.load(Acquire)) {
            Some(notes) => PeerId(notes.user_id.load(Relaxed)),
            None if self.hides_numbers => PeerId::ANY,
            None => PeerId(number.into()),
        }
    }

    /// Whether it was inserted with `FI_FIREWALL_ADDR`, and so can only call us.
    pub fn is_behind_firewall(&self, number: u32) -> bool {
        self.notes.get(number).is_some_and(|notes| notes.is_behind_firewall.load(Relaxed))
    }

    /// Waits for the change that is under way. The caller holds no worker's lock.
    pub(crate) fn edit<'a>(&'a self, readers: &'a dyn Readers) -> Editor<'a> {
        let log = self.editing.lock().unwrap_or_else(PoisonError::into_inner);
        Editor { table: self, log, readers }
    }
}

/// The sole right to change a table.
pub(crate) struct Editor<'a> {
    table: &'a AddressTable,
    log: MutexGuard<'a, Option<AddressLog>>,
    readers: &'a dyn Readers,
}

impl Editor<'_> {
    fn index(&self) -> RwLockWriteGuard<'_, AddressIndex> {
        self.table.index.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell(&self, changes: &[AddressChange]) {
        let AddressTable { users, askers, id, .. } = self.table;
        if changes.iter().any(|change| matches!(change, AddressChange::Removed(_))) {
            askers.extend(users);
        }
        self.readers.tell(askers, *id, changes);
    }

    /// Catches up with what other processes did to a named vector, and says whether that was anything.
    pub fn refresh(&mut self) -> Result<bool> {
        let (mut changes, mut has_changed) = (Vec::new(), false);
        loop {
            let more = self.replay_next(&mut changes);
            if !changes.is_empty() && (more != Ok(true) || changes.len() == BATCH) {
                self.tell(&std::mem::take(&mut changes));
                has_changed = true;
            }
            if !more? {
                return Ok(has_changed);
            }
        }
    }

    /// Returns whether there was a record. One that finds no memory is kept, since skipping it
    /// would give later addresses other numbers than they have in other processes.
    fn replay_next(&mut self, changes: &mut Vec<AddressChange>) -> Result<bool> {
        let Some(record) = self.log.as_mut().map_or(Ok(None), AddressLog::take_next)? else {
            return Ok(false);
        };
        match self.apply(&record) {
            Ok(change) => changes.extend(change),
            Err(error) if error.errno() == Errno::ENOMEM => {
                self.log.as_mut().expect("the record came from it").put_back(record);
                return Err(error);
            }
            // Every process refuses it alike.
            Err(_) => {}
        }
        Ok(true)
    }

    fn apply(&self, record: &Record) -> Result<Option<AddressChange>> {
        let mut index = self.index();
        let change = match record {
            Record::Insert(address) => {
                self.table.in_use.make(index.end() / 64)?;
                index.insert(address)?
            }
            Record::Remove(number) => index.remove(*number),
        };
        if let Some(AddressChange::Inserted(number) | AddressChange::Removed(number)) = change {
            let word = self.table.in_use.get(number / 64).expect("room has been made");
            word.store(word.load(Relaxed) ^ 1 << (number % 64), Relaxed);
            if let Some(notes) = self.table.notes.get(number) {
                notes.has_user_id.store(false, Relaxed);
                notes.is_behind_firewall.store(false, Relaxed);
            }
        }
        Ok(change)
    }

    fn record(&mut self, record: &Record) -> Result<()> {
        if let Some(log) = &mut *self.log {
            log.append(record)?;
            self.refresh()?;
        } else if let Some(change) = self.apply(record)? {
            self.tell(&[change]);
        }
        Ok(())
    }

    pub fn insert(&mut self, address: Address) -> Result<u32> {
        if self.log.is_some() {
            // What is in the file cannot be taken back.
            self.refresh()?;
            self.table.in_use.make(self.index().end() / 64)?;
            self.index().make_room(address.len())?;
        }
        self.record(&Record::Insert(address.clone()))?;
        (self.table.find(&address))
            .ok_or_else(|| Errno::EADDRNOTAVAIL.because("another process removed the address"))
    }

    pub fn entry(&mut self, peer: PeerId) -> Result<u32> {
        self.refresh()?;
        self.table.entry(peer).ok_or_else(|| {
            Errno::EINVAL.because(format!("the address vector has no entry {}", peer.0))
        })
    }

    pub fn remove(&mut self, peer: PeerId) -> Result<()> {
        let number = self.entry(peer)?;
        self.record(&Record::Remove(number))
    }

    pub fn set_user_id(&mut self, peer: PeerId, id: PeerId) -> Result<()> {
        let notes = self.table.notes.make(self.entry(peer)?)?;
        notes.user_id.store(id.0, Relaxed);
        notes.has_user_id.store(true, Release);
        Ok(())
    }

    pub fn note_firewall(&mut self, number: u32) -> Result<()> {
        self.table.notes.make(number).map(|notes| notes.is_behind_firewall.store(true, Relaxed))
    }

    pub fn peers(&mut self) -> Result<Vec<PeerId>> {
        self.refresh()?;
        let (index, mut peers) = (self.table.index(), Vec::new());
        headroom::reserve(&mut peers, index.numbers().count())?;
        peers.extend(index.numbers().map(|number| PeerId(number.into())));
        Ok(peers)
    }
}

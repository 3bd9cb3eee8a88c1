//! The device allocations that an endpoint has sent from.
//!
//! A receiver's mapping keeps the memory from the device even after the sender has freed it. So each
//! allocation has a serial number, which stands in the endpoint's segment until the service thread
//! finds it freed. The receiver's service thread then unmaps it.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use weft_api::{MemoryKind, Result, Segment};
use weft_hmem::ipc::{self, Export, GRANT_LEN};
use weft_hmem::sweeper::{self, Sweep};

use super::validity::Serial;
use crate::endpoint_segment::{EXPORTS, EndpointSegment};
use crate::memory::Memory;
use crate::segment::Window;

fn offset(serial: Serial) -> usize {
    8 * (serial % EXPORTS as u64) as usize
}

/// Tells whether a peer still lists an allocation.
pub fn watch(peer: &EndpointSegment, serial: Serial) -> Box<dyn Fn() -> bool + Send> {
    let list = peer.exports.clone();
    Box::new(move || list.load(offset(serial), Relaxed) == serial)
}

pub struct Exports(Mutex<State>);

struct State {
    list: Window<{ 8 * EXPORTS }>,
    by_base: HashMap<usize, (Export, Serial)>,
    last: Serial,
}

impl State {
    fn withdraw(&mut self, choose: impl Fn(&Export, Serial) -> bool) {
        for (_, (_, serial)) in self.by_base.extract_if(|_, it| choose(&it.0, it.1)) {
            self.list.store(offset(serial), 0, Relaxed);
        }
    }
}

impl Exports {
    pub fn new(own: &EndpointSegment) -> Arc<Self> {
        let state = State { list: own.exports.clone(), by_base: HashMap::new(), last: 0 };
        Arc::new(Self(Mutex::new(state)))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A grant of a buffer, and the number of its allocation.
    pub fn grant(
        self: &Arc<Self>,
        kind: MemoryKind,
        buffer: Segment,
    ) -> Result<([u8; GRANT_LEN], Serial)> {
        let allocation = ipc::allocation_of(kind, buffer)?;
        if let Some((export, serial)) = self.lock().by_base.get(&allocation.base)
            && *export.allocation() == allocation
        {
            return Ok((export.grant(buffer), *serial));
        }
        let export = Export::new(allocation)?;
        let (grant, mut state) = (export.grant(buffer), self.lock());
        state.last += 1;
        let new = state.last;
        state.withdraw(|it, old| {
            offset(old) == offset(new) || it.allocation().base == allocation.base
        });
        state.list.store(offset(new), new, Relaxed);
        state.by_base.insert(allocation.base, (export, new));
        drop(state);
        sweeper::attend(self);
        Ok((grant, new))
    }
}

impl Sweep for Exports {
    fn sweep(&self) -> bool {
        // A send must not wait for all these calls to the runtime.
        let mut freed: Vec<_> = self.lock().by_base.values().map(|it| *it.0.allocation()).collect();
        freed.retain(|allocation| !weft_hmem::is_live(allocation));
        let mut state = self.lock();
        state.withdraw(|export, _| freed.contains(export.allocation()));
        !state.by_base.is_empty()
    }
}

//! Registers memory with one domain, under keys that peers cannot guess.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use weft_api::{Domain, Errno, Info, MemoryRegion, MrMode, Registration, Result, Segment};

use crate::Key;

/// How many keys are tried. Only short ones are ever taken.
const ATTEMPTS: usize = 64;

pub(crate) struct Registrar {
    domain: Arc<dyn Domain>,
    virtual_addresses: bool,
    /// Keys are the hashes of a count, so neither an old one nor a neighbour's opens a region.
    hasher: RandomState,
    count: AtomicU64,
    key_mask: u64,
}

impl Registrar {
    pub(crate) fn new(domain: Arc<dyn Domain>, info: &Info) -> Arc<Self> {
        Arc::new(Self {
            domain,
            virtual_addresses: info.domain.mr_mode.contains(MrMode::VIRT_ADDR),
            hasher: RandomState::new(),
            count: AtomicU64::new(0),
            // The top bit stays clear, as all ones is FI_KEY_NOTAVAIL.
            key_mask: u64::MAX >> (65 - 8 * info.domain.mr_key_size.clamp(1, 8)),
        })
    }

    pub(crate) fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// # Safety
    /// As for [`Domain::register`], and the call keeps to the domain's threading level.
    pub(crate) unsafe fn register(
        &self,
        request: Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>> {
        let mut attempts = (0..ATTEMPTS).map(|_| {
            let key = self.hasher.hash_one(self.count.fetch_add(1, Relaxed)) & self.key_mask;
            // SAFETY: the caller's promise.
            unsafe { Arc::clone(&self.domain).register(&request.with_key(key)) }
        });
        let is_taken =
            |outcome: &Result<_>| outcome.as_ref().is_err_and(|it| it.errno() == Errno::ENOKEY);
        let used_up = || Err(Errno::ENOKEY.because("the provider's keys are used up"));
        attempts.find(|outcome| !is_taken(outcome)).unwrap_or_else(used_up)
    }

    /// What peers reach a region with, whose memory that is.
    pub(crate) fn key(&self, region: &dyn MemoryRegion, memory: Segment) -> Key {
        let address = if self.virtual_addresses { memory.base.expose_provenance() } else { 0 };
        Key::new(region.key(), address as u64, memory.len)
    }
}

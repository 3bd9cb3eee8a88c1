//! How the provider gets at a transfer's local memory.

use std::ptr;
use std::sync::Arc;

use weft_api::{Access, MemoryRegion, Segment};
use weft_transport::Local;

use super::Registrar;
use super::bounce::{self, Bounce};
use super::region::Loan;

/// When a write may be injected.
#[derive(Clone, Copy)]
pub struct Inject {
    pub limit: usize,
    /// Whether no other transfer is to leave with it.
    pub is_alone: bool,
}

pub enum Source {
    Unregistered,
    Injected,
    Bounce(Bounce),
    Region(Loan),
    Cached(Arc<dyn MemoryRegion>),
}

impl Source {
    /// Whether its region has closed, which the device reports as it does a peer's refusal.
    pub fn has_closed(&self) -> bool {
        matches!(self, Self::Region(loan) if loan.with_descriptor(drop).is_none())
    }

    /// # Safety
    /// The local memory stays valid for the transfer until the result is dropped.
    #[inline]
    pub unsafe fn choose(
        registrar: &Registrar,
        (local, writes): (&Local<'_>, bool),
        inject: Inject,
    ) -> Option<Self> {
        let (Segment { base, len }, is_host) = (local.segment, local.placement.is_host());
        let access = if writes { Access::WRITE } else { Access::READ };
        if len == 0 || !registrar.reaches(local.placement) {
            return None;
        } else if !registrar.needs_registration(local.placement) {
            return Some(Self::Unregistered);
        } else if let Some(loan) = registrar.region_of(local).and_then(|it| it.lend_for(access)) {
            return Some(Self::Region(loan));
        }
        // An inject rings the doorbell at once, and so would break a batch up.
        let can_inject = writes && is_host && len <= inject.limit;
        if is_host
            && len <= bounce::CAPACITY
            && !(can_inject && inject.is_alone)
            && let Some(slot) = registrar.bounce()
        {
            if writes {
                // SAFETY: the caller's promise, and the slot is ours and long enough.
                unsafe { ptr::copy_nonoverlapping(base, slot.base(), len) };
            }
            return Some(Self::Bounce(slot));
        } else if can_inject {
            return Some(Self::Injected);
        }
        // SAFETY: the caller's promise.
        unsafe { registrar.cached(local, access, false) }.map(|(region, _)| Self::Cached(region))
    }
}

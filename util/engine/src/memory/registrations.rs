//! A domain's registrations with its network, which the application's descriptors lead to.
//!
//! A descriptor holds a number and no pointer, and counts only for memory that its registration
//! covers. So one that is stale, or that the application need not have set, does no harm.

use std::num::NonZeroU32;
use std::sync::Arc;

use slab::Slab;
use weft_api::{Descriptor, Placement, Result, Segment, headroom};
use weft_transport::{Local, Registered};

use super::Buffer;

/// It is the high half of a descriptor. The low half says where the memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegistrationId(NonZeroU32);

impl RegistrationId {
    #[inline(always)]
    pub fn of(descriptor: Descriptor) -> Option<Self> {
        NonZeroU32::new((descriptor.0 >> 32) as u32).map(Self)
    }

    pub fn added_to(self, descriptor: Descriptor) -> Descriptor {
        Descriptor(descriptor.0 | (self.0.get() as usize) << 32)
    }

    fn slot(self) -> usize {
        self.0.get() as usize - 1
    }
}

type Entry = (Segment, Option<Arc<dyn Registered>>);

#[derive(Default)]
pub struct Registrations(Slab<Entry>);

impl Registrations {
    pub fn insert(&mut self, memory: Segment, own: Arc<dyn Registered>) -> Result<RegistrationId> {
        headroom::charge_doubling::<Entry>(self.0.len(), self.0.capacity())?;
        let slot = self.0.insert((memory, Some(own)));
        Ok(RegistrationId(NonZeroU32::MIN.saturating_add(slot as u32)))
    }

    /// Has a descriptor lead to another registration of the same memory, or to none.
    pub fn replace(&mut self, id: RegistrationId, own: Option<Arc<dyn Registered>>) {
        self.0[id.slot()].1 = own;
    }

    pub fn remove(&mut self, id: RegistrationId) {
        self.0.remove(id.slot());
    }

    /// A range of a buffer, as a transport is given it.
    pub fn local(&self, buffer: &Buffer, (segment, placement): (Segment, Placement)) -> Local<'_> {
        let covers = |(memory, _): &&Entry| {
            let offset = segment.base.addr().checked_sub(memory.base.addr());
            offset.is_some_and(|offset| segment.len <= memory.len.saturating_sub(offset))
        };
        let entry = buffer.registrations().filter_map(|id| self.0.get(id.slot())).find(covers);
        Local { segment, placement, region: entry.and_then(|(_, own)| own.as_deref()) }
    }
}

//! A domain's registrations with its network, which the application's descriptors lead to.
//!
//! A descriptor holds a number and no pointer, and counts only for memory that its registration
//! covers. So one that is stale, or that the application need not have set, does no harm.

use std::num::NonZeroU32;
use std::sync::Arc;

use weft_api::{Descriptor, Errno, Placement, Result, Segment};
use weft_transport::{Local, Registered};

use super::{Buffer, Directory, View};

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

    pub fn key(self) -> u64 {
        self.0.get().into()
    }
}

pub struct Registration {
    pub memory: Segment,
    pub own: Option<Arc<dyn Registered>>,
}

impl Registration {
    /// Gives it a number in the domain.
    pub fn add_to(self, all: &Directory<Self>) -> Result<RegistrationId> {
        let next = all.added() as u32;
        let numbers = (1..=u32::MAX).map(|step| next.wrapping_add(step)).filter(|&it| it != 0);
        let number = all.add(numbers.map(u64::from), self)?;
        number
            .and_then(|it| NonZeroU32::new(it as u32))
            .map(RegistrationId)
            .ok_or(Errno::ENOSPC.into())
    }

    fn covers(&self, segment: Segment) -> bool {
        let offset = segment.base.addr().checked_sub(self.memory.base.addr());
        offset.is_some_and(|offset| segment.len <= self.memory.len.saturating_sub(offset))
    }
}

pub type Registrations = View<Registration>;

impl Registrations {
    /// A range of a buffer, as a transport is given it.
    pub fn local(
        &mut self,
        buffer: &Buffer,
        (segment, placement): (Segment, Placement),
    ) -> Local<'_> {
        self.trim();
        let mut keys = buffer.registrations().map(RegistrationId::key);
        let key = keys.find(|&key| self.get(key).is_some_and(|it| it.covers(segment)));
        let region = key.and_then(|key| self.get(key)?.own.as_deref());
        Local { segment, placement, region }
    }
}

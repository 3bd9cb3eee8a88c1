//! What stands between the safe handles and a provider.
//!
//! Each endpoint has a domain to itself, opened for one caller at a time, and the driver owns every
//! object in it. All soundness rests on three rules kept here: calls into the domain never overlap,
//! a buffer stays in its slot for as long as the provider may reach it, and the provider's objects
//! close before any such memory is freed.
//!
//! A [`Driver`] is the lock around a [`State`]. That passes each operation from `Operations`, which
//! records it, through the `Submitter`, which posts it, to `Completions`, which ends it.

mod batch;
mod completions;
mod lock;
mod memory;
mod operations;
mod peers;
mod sleep;
mod slots;
mod state;
mod submitter;
pub(crate) mod wait;
mod work;

pub(crate) use lock::{Driver, Guard};
pub(crate) use memory::{BufferRegistration, Words};
pub(crate) use sleep::{Readiness, block_on};
pub(crate) use slots::SlotId;
pub(crate) use state::{Membership, State};
pub(crate) use work::{ATOMIC_STRIDE, Work};

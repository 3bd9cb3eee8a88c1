//! What stands between the safe handles and a provider.
//!
//! An endpoint has a domain to itself, opened for one caller at a time, or shares one that is thread
//! safe. All soundness rests on three rules kept here: calls into a domain of its own never overlap,
//! a buffer stays in its slot for as long as the provider may reach it, and the provider's objects
//! close before any such memory is freed.
//!
//! A [`Driver`] is the lock around a [`State`]. That passes each operation from `Operations`, which
//! records it, through the `Submitter`, which posts it, to `Completions`, which ends it. `Receives`
//! steps in for those that cannot be posted at once, and for those that are dropped.

mod batches;
mod completions;
mod kept;
mod lock;
mod memory;
mod operations;
mod peers;
mod posting;
mod receives;
mod sleep;
mod slots;
mod state;
mod submitter;
mod unread;
pub(crate) mod wait;
mod work;

pub(crate) use lock::{Driver, Guard};
pub(crate) use memory::{BufferRegistration, Words};
pub(crate) use operations::Leftovers;
pub(crate) use peers::{Stamps, stamp};
pub(crate) use sleep::{Readiness, block_on};
pub(crate) use slots::SlotId;
pub(crate) use state::{Membership, State};
pub(crate) use work::{ATOMIC_STRIDE, Wish, Work};

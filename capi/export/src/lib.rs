//! Our provider traits as libfabric's C objects.
//!
//! Each slot checks its pointers, describes the call in `weft_api`'s types and passes it on. What
//! the C API has beyond the traits is built here, once for every provider: default flags and
//! aliases, completion formats, wait and poll sets, sets of addresses, raw keys, older structure
//! sizes, and the refusal to close an object that is in use.
//!
//! The data path takes no lock, counts no reference and allocates nothing.
//!
//! # Safety
//! An `unsafe fn` here asks what libfabric's manual asks of the C call that it serves: pointers
//! are null or valid for what they describe, and objects are open.

#[macro_use]
mod entry;

mod address_set;
mod address_vector;
mod atomic;
mod base_region;
mod collective;
mod completion_queue;
mod connection;
mod counter;
mod deferred;
mod directory;
mod discovery;
mod domain;
mod efa;
mod endpoint;
mod event_queue;
mod fabric;
mod listener;
mod message;
mod object;
mod option;
mod poll_set;
mod profile;
mod region;
mod report;
mod rma;
mod users;
mod wait;

pub use discovery::getinfo;
pub use entry::{Answer, Status, guard, no_flags, required, required_mut};
pub use fabric::{fabric, set_core_layout};
pub use object::{Kind, Object};

/// What nearly every module needs.
mod prelude {
    pub use std::ffi::{c_char, c_int, c_void};
    pub use std::sync::{Arc, Mutex};

    pub use weft_abi::*;
    pub use weft_api::{self as api, Context, Errno, Flags, PeerId, Result, Shared, headroom};

    pub(crate) use crate::entry::{
        array, lacks, locked, no_flags, no_peer, no_xpu, required, required_mut,
    };
    pub(crate) use crate::object::{Kind, Object};
    pub(crate) use crate::users::Hold;
}

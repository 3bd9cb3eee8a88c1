//! libfabric 2.7's C types, under their C names. The program `weft-headers` writes the headers
//! from the same declarations, so the two cannot drift apart.
//!
//! Where `weft_api` has a type of the same layout, a field or a parameter has that type, and
//! crossing the boundary converts nothing.

#![allow(non_camel_case_types, non_upper_case_globals)]
#![allow(missing_docs, reason = "libfabric's manual describes each field and constant")]

#[macro_use]
pub mod declare;

mod atomic;
mod attributes;
mod cm;
mod collective;
mod domain;
mod efa;
mod endpoint;
mod eq;
mod ext;
mod fabric;
pub mod heap;
pub mod info;
mod nic;
mod peer;
mod profile;
mod provider;
mod refusing;
mod rma;
mod trigger;
mod xpu;

pub use atomic::*;
pub use attributes::*;
pub use cm::*;
pub use collective::*;
pub use domain::*;
pub use efa::*;
pub use endpoint::*;
pub use eq::*;
pub use ext::*;
pub use fabric::*;
pub use peer::*;
pub use profile::*;
pub use provider::*;
pub use refusing::REFUSING;
pub use rma::*;
pub use trigger::*;
pub use xpu::*;

/// The names that declarations may use.
mod prelude {
    pub use std::ffi::{c_char, c_int, c_void};

    pub use libc::{pollfd, pthread_cond_t, pthread_mutex_t};
    pub use weft_api::*;

    pub use crate::*;
}

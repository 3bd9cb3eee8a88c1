//! Endpoints of one domain that have queues, and mostly threads, of their own.

mod idle;
mod joins;
mod shared;
mod traffic;

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    [joins::cases(), shared::cases(), idle::cases()].concat()
}

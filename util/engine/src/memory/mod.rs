//! The application's memory, and the engine's own copies of it.

#[allow(unsafe_code)]
mod buffer;
mod directory;
mod pool;
mod registrations;
#[allow(unsafe_code)]
mod shared;
#[allow(unsafe_code)]
mod staging;

pub use buffer::{Buffer, Run};
pub use directory::{Directory, View};
pub use pool::Pool;
pub use registrations::{Registration, RegistrationId, Registrations};
pub use shared::{RegionMemory, RegionRun, WORDWISE};
pub use staging::{Inflow, Outflow};

/// Splits off at most `len` bytes.
#[inline(always)]
pub fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    let piece;
    (piece, *bytes) = bytes.split_at(len.min(bytes.len()));
    piece
}

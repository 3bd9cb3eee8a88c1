//! The engine and the window protocol on a simulated network with a virtual clock.
//!
//! `WEFT_SEEDS=FIRST..END` chooses the seeds of the random runs; a failure prints its own.

mod acknowledgements;
mod device;
mod endings;
mod faults;
mod host;
mod lives;
mod network;
mod traffic;

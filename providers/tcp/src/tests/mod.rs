//! Transports on real sockets, without the engine.

mod confirmations;
mod connected;
mod faults;
mod resets;
mod rig;
mod streams;

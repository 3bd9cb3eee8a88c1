//! Transports on real sockets, without the engine.

mod connected;
mod faults;
mod rig;
mod streams;

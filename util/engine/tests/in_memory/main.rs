//! The engine on its own: endpoints in one thread, on a simulated network.

mod accesses;
mod leads;
mod links;
mod messages;
mod pair;
mod peer;
mod simulation;

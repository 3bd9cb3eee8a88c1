//! The engine on its own: endpoints in one thread, on a simulated network.

mod absence;
mod accesses;
mod direct;
mod leads;
mod lies;
mod links;
mod losses;
mod messages;
mod pair;
mod peer;
mod pieces;
mod regions;
mod seeds;
mod simulation;
#[cfg(target_arch = "x86_64")]
mod store_counter;

//! The cases, a module for each feature.

mod addresses;
mod atomics;
mod collectives;
mod connections;
mod contexts;
mod counters;
mod crowds;
mod datagrams;
mod device_memory;
mod direct;
mod efficiency;
mod gaps;
mod hooks;
mod host_process;
mod matching;
mod memory_caps;
mod messages;
mod networks;
mod parting;
mod peers;
mod rails;
mod reach;
mod reference;
mod regions;
mod resources;
mod rma;
mod sandboxes;
mod scalable;
mod settings;
mod sleeping;
mod soak;
mod strangers;
mod threads;
mod unmatched;
mod workers;

use crate::harness::options::Options;
use crate::harness::runner::Case;

/// The cases that the command line chooses.
pub fn all(options: &Options) -> Vec<Case> {
    if options.soak.is_some() {
        return soak::cases();
    }
    let modules = [
        messages::cases(),
        matching::cases(),
        unmatched::cases(),
        addresses::cases(),
        rma::cases(),
        regions::cases(),
        direct::cases(),
        atomics::cases(),
        counters::cases(),
        sleeping::cases(),
        contexts::cases(),
        scalable::cases(),
        collectives::cases(),
        connections::cases(),
        datagrams::cases(),
        device_memory::cases(options),
        hooks::cases(options),
        settings::cases(),
        threads::cases(),
        workers::cases(),
        efficiency::cases(),
        peers::cases(),
        parting::cases(),
        gaps::cases(),
        resources::cases(),
        crowds::cases(options),
        memory_caps::cases(),
        host_process::cases(),
        sandboxes::cases(),
        networks::cases(),
        reach::cases(),
        rails::cases(),
        strangers::cases(),
        soak::cases(),
    ];
    modules.into_iter().flatten().filter(|case| options.selects(case.name)).collect()
}

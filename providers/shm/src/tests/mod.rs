mod decoders;
mod links;
mod models;
mod names;
mod processes;
mod queue;
mod regions;
mod rig;
mod shortages;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

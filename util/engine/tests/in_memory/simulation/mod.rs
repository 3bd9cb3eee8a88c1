//! Three to five peers that dial, cross, restart and lose links, while they send messages and
//! access each other's memory.

mod cluster;
mod lies;
mod memory;
mod model;
mod record;
mod script;

use std::sync::Arc;

use weft_api::Fabric;
use weft_transport::TransportFabric;
use weft_transport_kit::sim::{Counts, Simulated, World};

use self::cluster::{Cluster, History, Trouble};
use self::script::Script;
use crate::seeds::for_each_seed;

/// With at least this many seeds, a test checks that it has reached what it is meant to.
const QUICK: u64 = 20;

/// Runs a seed's script, and checks each round against the model.
fn run(
    seed: u64,
    least: Trouble,
    fabric: impl FnOnce(World) -> Arc<dyn Fabric>,
) -> (Vec<History>, Counts) {
    let script = Script::new(seed);
    let world = World::new(seed, script.conditions);
    let mut cluster = Cluster::new(script.peers, world.clone(), fabric(world.clone()), least);
    let rounds = script.rounds.iter().map(|steps| cluster.run_round(steps));
    (rounds.inspect(model::check).collect(), world.counts())
}

fn run_honestly(
    seed: u64,
    fabric: fn(Arc<dyn TransportFabric>) -> Arc<dyn Fabric>,
) -> (Vec<History>, Counts) {
    run(seed, Trouble::None, |world| fabric(Arc::new(world)))
}

#[test]
fn completions_follow_the_model_and_are_the_same_without_fast_paths() {
    let mut reached = [0; 11];
    let is_thorough = for_each_seed(QUICK, |seed| {
        let (fast, counts) = run_honestly(seed, weft_engine::cell_fabric::<Simulated>);
        let (slow, slow_counts) = run_honestly(seed, weft_engine::fabric_without_fast_paths);
        assert_eq!(slow_counts.cells, 0);
        for (fast, slow) in fast.iter().zip(&slow) {
            let (compared, failures) = model::compare(fast, slow);
            let Counts { cells, landed, landed_shared, crossings, setbacks, .. } = counts;
            let (fetched, failed) = (counts.fetched, counts.failed_fetches);
            let news = [
                compared,
                failures,
                cells,
                landed,
                landed_shared,
                crossings,
                setbacks,
                fetched,
                failed,
                counts.accessed,
                counts.failed_accesses,
            ];
            reached.iter_mut().zip(news).for_each(|(sum, new)| *sum += new);
        }
    });
    assert!(!is_thorough || !reached.contains(&0), "something never happened: {reached:?}");
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    let outcomes = |seed| {
        let (rounds, counts) = run_honestly(seed, weft_engine::fabric);
        let records = rounds.into_iter().flat_map(|round| round.records);
        (records.map(|record| record.outcome).collect::<Vec<_>>(), counts.written)
    };
    (0..4).for_each(|seed| assert!(outcomes(seed) == outcomes(seed), "seed {seed}"));
}

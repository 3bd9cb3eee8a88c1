//! Three to five peers that dial, cross, restart and lose links, while they send messages and
//! access each other's memory.
//!
//! `WEFT_SEEDS` is how many seeds to run, as `1000`, or which, as `37..38`.

mod cluster;
mod lies;
mod memory;
mod model;
mod record;
mod script;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use weft_api::Fabric;
use weft_transport::TransportFabric;
use weft_transport_kit::sim::{Counts, Simulated, World};

use self::cluster::{Cluster, History, Trouble};
use self::script::Script;

/// With at least this many seeds, a test checks that it has reached what it is meant to.
const QUICK: u64 = 20;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SEEDS") else { return 0..QUICK };
    let number = |text: &str| text.trim().parse().expect("WEFT_SEEDS is a count, or FIRST..END");
    text.split_once("..").map_or_else(|| 0..number(&text), |(from, to)| number(from)..number(to))
}

/// Says whether there were enough seeds to reach everything.
fn for_each_seed(mut test: impl FnMut(u64)) -> bool {
    let fails = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(seed)));
        outcome.inspect_err(|_| eprintln!("^ with WEFT_SEEDS={seed}..{}", seed + 1)).is_err()
    };
    let failed: Vec<_> = seeds().filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    seeds().count() as u64 >= QUICK
}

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
    let mut reached = [0; 9];
    let is_thorough = for_each_seed(|seed| {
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

//! `WEFT_SEEDS` is how many seeds to run, as `1000`, or which, as `37..38`.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SEEDS") else { return 0..usual };
    let number = |text: &str| text.trim().parse().expect("WEFT_SEEDS is a count, or FIRST..END");
    text.split_once("..").map_or_else(|| 0..number(&text), |(from, to)| number(from)..number(to))
}

/// Says whether there were at least the `usual` number, which is enough to reach everything.
pub fn for_each_seed(usual: u64, mut test: impl FnMut(u64)) -> bool {
    let fails = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(seed)));
        outcome.inspect_err(|_| eprintln!("^ with WEFT_SEEDS={seed}..{}", seed + 1)).is_err()
    };
    let failed: Vec<_> = seeds(usual).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    seeds(usual).count() as u64 >= usual
}

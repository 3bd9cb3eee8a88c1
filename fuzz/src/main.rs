//! A fuzz target for each decoder, all in one program; `WEFT_FUZZ_TARGET` chooses.
//!
//! `make fuzz` builds it around libFuzzer. A plain build replays the inputs in the files that it
//! is given, or with none lists the targets. The tests run each target on seeded random input.

#![cfg_attr(fuzzing, no_main)]

mod addresses;
mod datagrams;
mod frames;
mod settings;

use std::sync::LazyLock;

type Target = fn(&[u8]);

const TARGETS: &[(&str, Target)] = &[
    ("addresses", addresses::run),
    ("composite", weft_composite::fuzz),
    ("datagrams", datagrams::run),
    ("devices", weft_hmem::ipc::fuzz),
    ("efa", weft_efa::fuzz),
    ("frames", frames::run),
    ("inspect", weft_inspect::fuzz),
    ("rxm", weft_rxm::fuzz),
    ("settings", settings::run),
    ("shm", weft_shm::fuzz),
    ("tcp", weft_tcp::fuzz),
    ("vectors", weft_domain::fuzz_address_log),
    ("verbs", weft_verbs::fuzz),
];

static CHOSEN: LazyLock<Option<Target>> = LazyLock::new(|| {
    let name = std::env::var("WEFT_FUZZ_TARGET").ok()?;
    TARGETS.iter().find(|target| target.0.eq_ignore_ascii_case(name.trim())).map(|target| target.1)
});

fn run(input: &[u8]) {
    CHOSEN.expect("WEFT_FUZZ_TARGET names no target")(input);
}

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| run(input));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let files: Vec<_> = std::env::args_os().skip(1).collect();
    if files.is_empty() {
        TARGETS.iter().for_each(|(name, _)| println!("{name}"));
    }
    files.iter().try_for_each(|file| std::fs::read(file).map(|input| run(&input)))
}

#[test]
fn every_target_survives_seeded_input() {
    for (name, target) in TARGETS {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Small bytes make small lengths and known kinds, which get past the first checks.
            let most = [1, 15, 127, 255][rng.usize(..4)];
            let input: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(..=most)).collect();
            let outcome = std::panic::catch_unwind(|| target(&input));
            assert!(outcome.is_ok(), "{name} failed on seed {seed}");
        }
    }
}

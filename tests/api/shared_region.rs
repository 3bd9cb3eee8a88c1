//! A region that its owner uses while the service thread carries out a peer's accesses.
//! Under ThreadSanitizer this fails unless the engine's accesses are atomic too.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Instant;

use weft::Caps;

use crate::{PATIENCE, PROVIDERS, done, pair};

/// Every byte of a round's word is the same, so a torn store shows.
fn word(round: u8) -> u64 {
    u64::from_ne_bytes([round; 8])
}

#[test]
fn a_thread_that_spins_on_a_word_sees_each_write_whole_and_once() {
    for provider in PROVIDERS {
        let [(a, to_b), (b, _)] = pair(provider, Caps::RMA);
        let (a, region) = (a.into_shared(), b.expose(8).unwrap());
        let (key, flag) = (region.key(), &region.words()[0]);
        for round in 1..=100 {
            thread::scope(|scope| {
                scope.spawn(|| done(a.write(to_b, key, vec![round; 8])));
                let start = Instant::now();
                while flag.load(Acquire) == 0 {
                    assert!(start.elapsed() < PATIENCE, "{provider}: the write never lands");
                    thread::yield_now();
                }
                assert_eq!(flag.load(Acquire), word(round), "{provider}");
                flag.store(0, Release);
            });
            assert_eq!(flag.load(Acquire), 0, "{provider}: the write was stored twice");
        }
    }
}

//! The cost of a cache hit among 10,000 entries, as a ratio to a hit among ten, and of hits
//! in two threads at once, as a ratio to those in one.

use std::hint::black_box;
use std::thread;

use rustix::time::{ClockId, clock_gettime};
use weft_memory::{Cache, Limits, Origin, Request};

const HITS: usize = 1_000_000;
const BUFFER: usize = 16 << 10;

fn processor_nanoseconds() -> i64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Nanoseconds for one hit, when every entry is used in turn and in no address order.
fn hit_among(entries: usize, memory: &[u8]) -> f64 {
    let cache = Cache::with_limits(Limits { count: entries, bytes: usize::MAX });
    let request = |index: usize| {
        let start = memory.as_ptr().addr() + index * 7919 % entries * BUFFER;
        Request { range: start..start + BUFFER, rights: 1, origin: Origin::Host }
    };
    let requests: Vec<_> = (0..entries).map(request).collect();
    requests.iter().for_each(|request| _ = cache.get(request, || Ok(0_u64)));
    let started = processor_nanoseconds();
    for request in requests.iter().cycle().take(HITS) {
        _ = black_box(cache.get(request, || Ok(0)));
    }
    let elapsed = processor_nanoseconds() - started;
    assert_eq!(cache.statistics().hits, HITS as u64, "the monitor does not work here");
    elapsed as f64 / HITS as f64
}

/// Nanoseconds for one hit, when each of some threads has a buffer of its own in one cache.
fn hit_in(threads: usize) -> f64 {
    let cache = Cache::with_limits(Limits { count: threads, bytes: usize::MAX });
    let hit = || {
        let buffer = vec![0_u8; BUFFER];
        let start = buffer.as_ptr().addr();
        let request = Request { range: start..start + BUFFER, rights: 1, origin: Origin::Host };
        let started = processor_nanoseconds();
        (0..HITS).for_each(|_| _ = black_box(cache.get(&request, || Ok(0_u64))));
        processor_nanoseconds() - started
    };
    let elapsed: i64 = thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(hit)).collect();
        running.into_iter().map(|thread| thread.join().expect("it does not panic")).sum()
    });
    elapsed as f64 / (threads * HITS) as f64
}

/// Of nine rounds, that with the median ratio.
fn median(round: impl Fn() -> [f64; 2]) -> [f64; 2] {
    let mut rounds: Vec<_> = (0..9).map(|_| round()).collect();
    rounds.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
    rounds[rounds.len() / 2]
}

fn main() {
    let memory = vec![0; 10_000 * BUFFER];
    let [few, many] = median(|| [10, 10_000].map(|entries| hit_among(entries, &memory)));
    println!("hit among 10: {few:.1} ns; among 10,000: {many:.1} ns; ratio {:.2}", many / few);
    let [one, two] = median(|| [1, 2].map(hit_in));
    println!("hit in one thread: {one:.1} ns; in two: {two:.1} ns; ratio {:.2}", two / one);
}

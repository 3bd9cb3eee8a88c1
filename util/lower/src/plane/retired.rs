//! The device's keys of regions that were granted to peers, and have lately closed.
//!
//! A peer's engine uses its grant until it hears of the closing, and by then its application may
//! rightly mean a new region with the same key of its own. If the device had given the old key to
//! memory at the old addresses, that access would land there.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_api::RemoteSegment;

/// How long a peer is given to hear of a closing. Some devices hand out the key that was freed
/// last, so with no end to this a few closings would leave no key to use.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Keys {
    oldest_first: VecDeque<(Instant, u64)>,
    /// All that each key has covered, and how often it is in the queue.
    ranges: HashMap<u64, (Range<u64>, usize)>,
}

#[derive(Default)]
pub struct Retired(Mutex<Keys>);

fn addresses(of: RemoteSegment) -> Range<u64> {
    of.address..of.address + of.len as u64
}

impl Retired {
    fn keys(&self, now: impl FnOnce() -> Instant) -> MutexGuard<'_, Keys> {
        let mut keys = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !keys.oldest_first.is_empty() {
            let now = now();
            while let Some((_, key)) = keys.oldest_first.pop_front_if(|(at, _)| *at + MEMORY < now)
            {
                let forget = |_: &_, (range, count)| (count > 1).then(|| (range, count - 1));
                keys.ranges.entry(key).and_replace_entry_with(forget);
            }
        }
        keys
    }

    pub fn add(&self, region: RemoteSegment, now: Instant) {
        let (mut keys, Range { start, end }) = (self.keys(|| now), addresses(region));
        keys.oldest_first.push_back((now, region.key));
        let (range, count) = keys.ranges.entry(region.key).or_insert((start..end, 0));
        (*range, *count) = (start.min(range.start)..end.max(range.end), *count + 1);
    }

    /// Whether a grant of a closed region could reach this registration.
    pub fn reaches(&self, registration: RemoteSegment, now: impl FnOnce() -> Instant) -> bool {
        let (keys, new) = (self.keys(now), addresses(registration));
        let old = keys.ranges.get(&registration.key);
        old.is_some_and(|(old, _)| old.start < new.end && new.start < old.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_avoided_at_its_old_addresses_until_its_last_closing_is_old() {
        let (retired, start) = (Retired::default(), Instant::now());
        let at = |key, address| RemoteSegment { key, address, len: 100 };
        retired.add(at(7, 1000), start);
        retired.add(at(8, 1000), start);
        retired.add(at(7, 1100), start + MEMORY / 2);
        let reaches = |key, address, after| retired.reaches(at(key, address), || start + after);
        let near = [900, 901, 1199, 1200].map(|address| reaches(7, address, MEMORY));
        assert_eq!(near, [false, true, true, false]);
        assert_eq!([7, 8, 9].map(|key| reaches(key, 1050, MEMORY * 5 / 4)), [true, false, false]);
        assert!(!reaches(7, 1050, 2 * MEMORY));
    }
}

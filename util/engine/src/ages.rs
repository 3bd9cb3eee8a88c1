//! How long things have waited, without a clock on the data path.
//!
//! The service thread notes now and then how far some counts have come. What had its number by then
//! is at least that old.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

/// The most notes that a timeline keeps.
const NOTES: usize = 32;

/// What some rising counts were at some past times, the more thinly the longer ago.
#[derive(Default)]
pub struct Timeline<T>(Box<ArrayVec<(Instant, T), NOTES>>);

impl<T: Copy + PartialEq> Timeline<T> {
    pub fn note(&mut self, counts: T, now: Instant) {
        if self.0.last().is_some_and(|&(_, last)| last == counts) {
            return;
        }
        if self.0.len() == NOTES {
            // What a dropped note dated is dated by the next, so drop the one where that errs least.
            let error = |at: &usize| {
                let (then, next) = (self.0[*at - 1].0, self.0[*at + 1].0);
                (next - then).div_duration_f64(now - then)
            };
            let least = (1..NOTES - 1).min_by(|a, b| error(a).total_cmp(&error(b)));
            self.0.remove(least.unwrap_or(0));
        }
        self.0.push((now, counts));
    }

    /// The time since the first note at which something had happened.
    pub fn age(&self, had_happened: impl Fn(T) -> bool, now: Instant) -> Duration {
        let first = self.0.iter().find(|&&(_, counts)| had_happened(counts));
        first.map_or(Duration::ZERO, |&(then, _)| now - then)
    }
}

/// For each of some queues, the number of its oldest entry, if it has any.
pub type Fronts = [Option<u64>; QUEUES];
const QUEUES: usize = 6;

/// Since when the same entries have been at the fronts of their queues.
#[derive(Default)]
pub struct Standstill([Option<(u64, Instant)>; QUEUES]);

impl Standstill {
    pub fn note(&mut self, fronts: Fronts, now: Instant) {
        for (known, front) in self.0.iter_mut().zip(fronts) {
            *known = front.map(|front| known.filter(|it| it.0 == front).unwrap_or((front, now)));
        }
    }

    /// The age of the oldest.
    pub fn age(&self, fronts: Fronts, now: Instant) -> Duration {
        let pairs = self.0.iter().zip(fronts);
        let same = pairs.filter_map(|(known, front)| known.filter(|it| Some(it.0) == front));
        same.map(|(_, since)| now - since).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_notes_dates_anything_to_a_half_and_never_too_early() {
        let (start, mut timeline) = (Instant::now(), Timeline::default());
        let day = 86_400;
        (0..day).for_each(|second| timeline.note(second, start + Duration::from_secs(second)));
        for age in [1, 2, 5, 60, 600, 3_600, 40_000, day] {
            let found = timeline.age(|count| count >= day - age, start + Duration::from_secs(day));
            assert!((age / 2..=age).contains(&found.as_secs()), "{found:?} for {age} s");
        }
    }

    #[test]
    fn a_queue_that_moves_does_not_hide_one_that_stands() {
        let (start, mut standstill) = (Instant::now(), Standstill::default());
        let at = |second| start + Duration::from_secs(second);
        (0..9).for_each(|n| standstill.note([Some(7), Some(n), None, None, None, None], at(n)));
        assert_eq!(standstill.age([Some(7), Some(9), None, None, None, None], at(9)).as_secs(), 9);
        assert_eq!(standstill.age([Some(8), Some(8), None, None, None, None], at(9)).as_secs(), 1);
    }
}

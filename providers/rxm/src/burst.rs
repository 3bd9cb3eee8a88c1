//! Telling a burst of writes, which may share frames, from a lone one, which must leave at once.

use std::time::{Duration, Instant};

/// How many writes in a row go at once. Those that follow share frames, which saves credits.
const PROMPT_WRITES: u32 = 4;
/// The most writes that are gathered without a flush.
const LONGEST_BURST: u32 = 4096;
/// A pause between writes that ends a burst.
const PAUSE: Duration = Duration::from_micros(2);

/// Where a write stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// It is among the first of its burst.
    Early,
    /// It may be gathered.
    Within,
    /// It comes after the end, which the caller must carry out.
    Beyond,
}

/// Writes that follow each other with neither a poll nor a pause.
#[derive(Default)]
pub struct Burst {
    number: u64,
    writes: u32,
    last_write: Option<Instant>,
}

impl Burst {
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    #[inline]
    pub fn count_write(&mut self) -> Position {
        self.writes += 1;
        if self.writes < PROMPT_WRITES {
            return Position::Early;
        }
        let now = Instant::now();
        match self.last_write.replace(now) {
            None => Position::Early,
            Some(last) if now < last + PAUSE && self.writes < LONGEST_BURST => Position::Within,
            Some(_) => Position::Beyond,
        }
    }

    #[inline]
    pub fn end(&mut self) {
        *self = Self { number: self.number + 1, ..Self::default() };
    }
}

//! How long to wait before polling a ring after writing to its peer.
//!
//! A line that is being polled moves between the cores twice: the writer takes it from the poller,
//! and the poller takes it back. If the first look comes just after the answer was written, it moves
//! once. So where answers come promptly, the first poll after a write waits for about as long as
//! they take. Everywhere else the wait falls to nothing. Near cores do not wait, since their
//! transfers cost less than the error of the guess.

#![forbid(unsafe_code)]

/// Waits are in turns of an empty loop, which take about a cycle.
const LONGEST_WAIT: u32 = 2000;
/// A look that comes too early costs a whole transfer, and a late one only its delay. So the wait
/// shrinks in small steps and grows in large ones.
const EARLIER: u32 = 2;
const LATER: u32 = 16;
/// An answer that takes more looks than this is not prompt, and is not worth waiting for.
const PROMPT_LOOKS: u32 = 24;

#[derive(Default)]
pub struct Turnaround {
    wait: u32,
    /// Whether a short record has been written since the last look.
    wrote: bool,
    /// The looks since that write, or zero once it has been answered.
    looks: u32,
}

impl Turnaround {
    #[inline(always)]
    pub fn note_write(&mut self) {
        self.wrote = true;
    }

    /// Waits if this is the first look since a write, and says whether it did.
    #[inline(always)]
    pub fn before_look(&mut self) -> bool {
        if !self.wrote {
            self.looks = self.looks.saturating_add(u32::from(self.looks > 0));
            return false;
        }
        if self.looks > 0 {
            self.wait /= 2;
        }
        (self.wrote, self.looks) = (false, 1);
        (0..self.wait as usize).for_each(|turn| _ = std::hint::black_box(turn));
        self.wait > 0
    }

    #[inline(always)]
    pub fn note_answer(&mut self) {
        self.wait = match std::mem::take(&mut self.looks) {
            0 => return,
            1 => self.wait.saturating_sub(EARLIER),
            2..=PROMPT_LOOKS => LONGEST_WAIT.min(self.wait + LATER),
            _ => self.wait / 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait after many exchanges whose answers take that many turns; a look takes 60.
    fn settle(turnaround: &mut Turnaround, delay: Option<u32>) -> u32 {
        for _ in 0..1000 {
            turnaround.note_write();
            turnaround.before_look();
            let Some(delay) = delay else { continue };
            (0..delay.saturating_sub(turnaround.wait).div_ceil(60))
                .for_each(|_| _ = turnaround.before_look());
            turnaround.note_answer();
        }
        turnaround.wait
    }

    #[test]
    fn the_wait_follows_prompt_answers_and_vanishes_without_them() {
        let mut turnaround = Turnaround::default();
        for other in [Some(0), Some(20_000), None] {
            assert!(settle(&mut turnaround, Some(700)).abs_diff(700) <= LATER);
            assert_eq!(settle(&mut turnaround, other), 0);
        }
    }
}

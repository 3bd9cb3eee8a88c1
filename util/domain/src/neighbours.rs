//! A thread that waits on one worker may be waiting for another of its own, which it does not poll:
//! for a receive on one endpoint, say, of what it has sent from a second. So now and then it drives
//! those *neighbours* too. Workers that other threads use are left alone.

/// How many polls in a row must find nothing before a neighbour is looked for: just after one
/// needed it, and at most.
const PATIENCE: [u16; 2] = [32, 4096];

/// When a worker's thread next looks for a neighbour, and where.
pub struct Neighbours {
    polls_left: u16,
    patience: u16,
    /// A place in the roster.
    pub cursor: u64,
}

impl Default for Neighbours {
    fn default() -> Self {
        Self { polls_left: PATIENCE[0], patience: PATIENCE[0], cursor: 0 }
    }
}

impl Neighbours {
    /// Counts a poll. Returns whether it is time to look.
    #[inline(always)]
    pub fn count_poll(&mut self, has_found_something: bool) -> bool {
        self.polls_left = if has_found_something { self.patience } else { self.polls_left - 1 };
        self.polls_left == 0
    }

    pub fn looked(&mut self, was_needed: bool) {
        self.patience = if was_needed { PATIENCE[0] } else { PATIENCE[1].min(2 * self.patience) };
        self.polls_left = self.patience;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_grow_rare_until_one_is_needed_and_never_interrupt_traffic() {
        let mut neighbours = Neighbours::default();
        let mut gap = |was_needed| {
            assert!((0..10_000).all(|poll| !neighbours.count_poll(poll % 20 == 0 || poll == 9999)));
            let gap = (1..).find(|_| neighbours.count_poll(false)).unwrap();
            neighbours.looked(was_needed);
            gap
        };
        let gaps: Vec<u32> = (0..11).map(|look| gap(look == 9)).collect();
        assert_eq!(gaps, [32, 64, 128, 256, 512, 1024, 2048, 4096, 4096, 4096, 32]);
    }
}

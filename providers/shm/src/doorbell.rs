//! How peers tell an endpoint which of its unpolled links have records.
//!
//! Each link has a bit, and each group of bits has one in a summary word, so a poll reads one word
//! however many links there are. The summary also says whether the owner sleeps. All changes are
//! read-modify-writes, so of a ringer and a sleeper one always sees the other.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::memory::{LINE, Memory, ones};

const SUMMARY: usize = 0;
const BITS: usize = LINE;
const ASLEEP: u64 = 1 << 63;
const GROUPS: usize = 63;
const GROUP_WORDS: usize = 4;

/// How many links one doorbell tells apart.
pub const LINK_LIMIT: usize = GROUPS * GROUP_WORDS * 64;

/// The bytes that a doorbell takes.
pub const FOOTPRINT: usize = BITS + LINK_LIMIT / 8;

#[derive(Clone)]
pub struct Doorbell<M>(pub M);

impl<M: Memory> Doorbell<M> {
    /// Marks a link, after its records were pushed. Returns whether the owner must be woken.
    pub fn ring(&self, link: usize) -> bool {
        let (word, bit) = (link / 64, 1 << (link % 64));
        // If the bit was set, this same peer has set the summary, and the owner has yet to answer.
        self.0.fetch_or(BITS + 8 * word, bit, AcqRel) & bit == 0
            && self.0.fetch_or(SUMMARY, 1 << (word / GROUP_WORDS), AcqRel) & ASLEEP != 0
    }

    /// Whether [`answer`](Self::answer) has anything to do.
    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.load(SUMMARY, Relaxed) != 0
    }

    /// Takes the marks, and says that the owner is awake.
    pub fn answer(&self, mut marked: impl FnMut(usize)) {
        for group in ones(self.0.swap(SUMMARY, 0, AcqRel) & !ASLEEP) {
            for word in group * GROUP_WORDS..(group + 1) * GROUP_WORDS {
                if self.0.load(BITS + 8 * word, Relaxed) != 0 {
                    ones(self.0.swap(BITS + 8 * word, 0, AcqRel))
                        .for_each(|bit| marked(64 * word + bit));
                }
            }
        }
    }

    /// Says that the owner sleeps. Returns false if a mark waits already.
    pub fn fall_asleep(&self) -> bool {
        self.0.fetch_or(SUMMARY, ASLEEP, AcqRel) & !ASLEEP == 0
    }
}

//! Whether a peer is polling, and so would serve an access through the ring sooner than the kernel.
//!
//! A look at its heartbeat takes a line from its cache. So a peer that has just answered is not
//! looked at, and one whose heart has been slow is not waited for.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::endpoint_segment::EndpointSegment;

/// For how long after an access a peer counts as polling if it has answered: this much, and a little
/// for each line written since, up to a limit. By then the kernel would have been no faster.
const PROMPT: Duration = Duration::from_micros(5);
const PROMPT_PER_LINE: Duration = Duration::from_micros(1);
const PROMPT_LINES: u64 = 100;
/// A peer that polls less often than this is slower than the kernel.
const SLOWEST_BEAT: Duration = Duration::from_micros(4);
/// The same for a peer in this process, which this very thread may poll in turn with us.
const SLOWEST_BEAT_AT_HOME: Duration = Duration::from_micros(500);
/// One beat may be a lone poll.
const BEATS_TO_SEE: usize = 2;

pub struct Presence {
    is_at_home: bool,
    /// The heartbeat at the last look, and the time of that.
    seen: (u64, Instant),
    /// When an access last took the ring of a quiet link, and how many lines it had had by then.
    streamed: Option<(Instant, u64)>,
}

impl Presence {
    pub fn new(peer: &EndpointSegment, is_at_home: bool) -> Self {
        Self { is_at_home, seen: (peer.heartbeat(), Instant::now()), streamed: None }
    }

    /// Judges a peer that has answered every access. `written` counts the lines of our ring.
    pub fn is_polling(
        &mut self,
        (peer, own): (&EndpointSegment, &EndpointSegment),
        written: u64,
        now: Instant,
    ) -> bool {
        let was_prompt = self.streamed.is_some_and(|(then, before)| {
            now - then < PROMPT + PROMPT_PER_LINE * (written - before).min(PROMPT_LINES) as u32
        });
        let is_polling = was_prompt || self.look(peer, own, now);
        self.streamed = is_polling.then_some((now, written));
        is_polling
    }

    /// The time of the last look at the heartbeat, which for an absent peer was just now.
    pub fn last_look(&self) -> Instant {
        self.seen.1
    }

    fn look(&mut self, peer: &EndpointSegment, own: &EndpointSegment, now: Instant) -> bool {
        let (before, then) = std::mem::replace(&mut self.seen, (peer.heartbeat(), now));
        let beats = self.seen.0.wrapping_sub(before).min(u32::MAX.into()) as u32;
        if self.is_at_home {
            return now - then < SLOWEST_BEAT_AT_HOME * beats;
        }
        now - then < SLOWEST_BEAT * beats && peer.is_seen_to_beat(BEATS_TO_SEE, own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts after each of some pauses, in which the peer beats so many times.
    fn verdicts<const N: usize>(is_at_home: bool, steps: [(u64, usize); N]) -> [bool; N] {
        let [(own, _), (peer, _)] = [(); 2].map(|()| EndpointSegment::create().unwrap());
        let (mut presence, mut written) = (Presence::new(&peer, is_at_home), 0);
        let mut now = presence.seen.1;
        steps.map(|(microseconds, beats)| {
            (0..beats).for_each(|_| peer.beat());
            (now, written) = (now + Duration::from_micros(microseconds), written + 1);
            presence.is_polling((&peer, &own), written, now)
        })
    }

    #[test]
    fn a_peer_is_absent_unless_it_is_seen_to_poll_right_now() {
        assert_eq!(verdicts(false, [(2, 0), (1000, 1), (2, 1), (100, 5000)]), [false; 4]);
    }

    #[test]
    fn a_prompt_answer_spares_the_look_and_a_late_one_does_not() {
        let steps = [(100, 3), (1, 0), (5, 0), (1000, 1), (1, 0), (1, 1)];
        assert_eq!(verdicts(true, steps), [true, true, true, false, false, true]);
    }
}

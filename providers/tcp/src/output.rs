//! A link's output in this process: what waits for the kernel, and before that what can be sent
//! again over a new connection.
//!
//! Short writes are copied here to be sent, so keeping them costs no further copy. They fill two
//! buffers in turn. A long write is not kept, and what came before it is then of no use.

use std::mem;

use weft_api::headroom;
use weft_transport::SharedBytes;

/// A longer write is not worth copying.
pub const LONGEST_COPIED: usize = 16 << 10;

/// Positions count the link's bytes from its first.
#[derive(Debug, Default)]
pub struct Output {
    /// The sent bytes that come just before `newer`.
    older: Vec<u8>,
    /// Sent bytes up to `cursor`, and held ones from there.
    newer: Vec<u8>,
    cursor: usize,
    /// The position of `cursor`.
    sent: u64,
    /// How many sent bytes fill a buffer.
    keep: usize,
}

impl Output {
    /// One that keeps at least the last `keep` bytes of a run of short writes.
    pub fn new(keep: usize) -> Self {
        Self { keep, ..Self::default() }
    }

    /// What has yet to be given to the kernel.
    #[inline]
    pub fn held(&self) -> &[u8] {
        &self.newer[self.cursor..]
    }

    /// The position up to which the kernel has been given bytes.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// The earliest position from which it can send again.
    pub fn oldest(&self) -> u64 {
        self.sent - (self.older.len() + self.cursor) as u64
    }

    pub fn has_memory(&self) -> bool {
        self.older.capacity() + self.newer.capacity() > 0
    }

    /// Holds bytes for a later send. Returns false if there is no memory for them.
    #[inline]
    pub fn hold(&mut self, head: &[u8], body: SharedBytes<'_>) -> bool {
        let has_room = headroom::reserve(&mut self.newer, head.len() + body.len()).is_ok();
        if has_room {
            self.newer.extend_from_slice(head);
            body.append_to(&mut self.newer);
        }
        has_room
    }

    /// The kernel has taken `len` bytes of what was held, `head` and `body`, in that order.
    #[inline]
    pub fn advance(&mut self, len: usize, head: &[u8], body: SharedBytes<'_>) {
        let held = self.held().len();
        self.sent += len as u64;
        let is_kept = len <= held || {
            let (from_head, is_short) =
                (head.len().min(len - held), head.len() + body.len() <= LONGEST_COPIED);
            self.keep > 0
                && is_short
                && self.hold(&head[..from_head], body.take(len - held - from_head))
        };
        if !is_kept {
            self.older.clear();
            self.newer.clear();
            self.cursor = 0;
            return;
        }
        self.cursor += len;
        if self.cursor >= self.keep {
            self.turn();
        }
    }

    /// Drops the older buffer's bytes, and goes on in its memory.
    fn turn(&mut self) {
        let cursor = mem::take(&mut self.cursor);
        self.older.clear();
        if self.keep == 0 || headroom::reserve(&mut self.older, self.newer.len() - cursor).is_err()
        {
            self.newer.drain(..cursor);
            return;
        }
        self.older.extend_from_slice(&self.newer[cursor..]);
        self.newer.truncate(cursor);
        mem::swap(&mut self.older, &mut self.newer);
    }

    /// Holds again all that was sent from a position on. Returns false if that is not possible.
    pub fn rewind(&mut self, position: u64) -> bool {
        if !(self.oldest()..=self.sent).contains(&position) {
            return false;
        }
        let back = (self.sent - position) as usize;
        if back > self.cursor {
            if headroom::reserve(&mut self.older, self.newer.len()).is_err() {
                return false;
            }
            self.cursor += self.older.len();
            self.older.append(&mut self.newer);
            mem::swap(&mut self.older, &mut self.newer);
        }
        (self.cursor, self.sent) = (self.cursor - back, position);
        true
    }

    /// Gives up all bytes, and their memory.
    pub fn release(&mut self) {
        *self = Self { sent: self.sent, ..Self::new(self.keep) };
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn nothing() -> SharedBytes<'static> {
        (&[][..]).into()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_holds_the_stream_from_wherever_it_was_rewound_to(
            keep in prop::sample::select(&[0, 1, 100][..]),
            steps in vec((0..4, 0..150usize, 0..200usize), 1..60),
        ) {
            let stream: Vec<u8> = (0..9000u32).map(|n| (n * n % 251) as u8).collect();
            let (mut output, mut taken, mut floor) = (Output::new(keep), 0, 0);
            for (step, len, part) in steps {
                let (head, body) = stream[taken..][..len].split_at(len.min(16));
                let (held, sent) = (output.held().len(), output.sent());
                match step {
                    0 => {
                        prop_assert!(output.hold(head, body.into()));
                        taken += len;
                    }
                    1 => output.advance(part.min(held), &[], nothing()),
                    2 => {
                        let part = part.min(held + len);
                        output.advance(part, head, body.into());
                        taken += part.saturating_sub(held);
                    }
                    _ => {
                        let position = sent.saturating_sub(part as u64);
                        let is_kept = position >= output.oldest();
                        prop_assert_eq!(output.rewind(position), is_kept);
                    }
                }
                floor = output.sent().saturating_sub(keep as u64).max(floor);
                prop_assert!(output.oldest() <= floor, "too little is kept");
                prop_assert_eq!(output.held(), &stream[output.sent() as usize..taken]);
            }
        }
    }

    #[test]
    fn memory_is_bounded_and_given_back() {
        let mut output = Output::new(1000);
        (0..1000).for_each(|_| output.advance(100, &[7; 100], nothing()));
        assert!((1000..2000).contains(&(output.sent() - output.oldest())));
        assert!(output.older.capacity() + output.newer.capacity() <= 4000);
        output.release();
        assert!(!output.has_memory() && !output.rewind(99_999) && output.rewind(100_000));
    }

    #[test]
    fn nothing_before_the_end_of_a_long_write_can_be_sent_again() {
        let (mut output, long) = (Output::new(1 << 20), vec![0; LONGEST_COPIED + 1]);
        output.advance(5, b"short", nothing());
        output.advance(10, &[], long[..].into());
        output.advance(5, b"after", nothing());
        assert!(!output.rewind(14) && !output.rewind(21));
        assert!(output.rewind(15) && output.held() == b"after");
    }
}

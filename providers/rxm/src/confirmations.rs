//! How far a connection's stream has got: taken, posted, sent, acknowledged.
//!
//! Bytes are *sent* once the sends below that carry them have completed. They then outlive the
//! process, in its kernel or at the peer. They are *acknowledged* once the peer has returned their
//! frame's credit, or has answered a later *query*: an empty frame with `FI_TRANSMIT_COMPLETE`.
//! Frames with bytes never carry that flag, which costs a message back on tcp.

use std::collections::VecDeque;

/// A posted frame with bytes.
struct Sending {
    /// `None` once it has completed, while an earlier one has not.
    slot: Option<usize>,
    end: u64,
}

/// Positions are counted in bytes from the start of the stream.
#[derive(Default)]
pub struct Confirmations {
    taken: u64,
    posted: u64,
    sent: u64,
    acknowledged: u64,
    sending: VecDeque<Sending>,
    /// The end of each frame whose credit is with the peer.
    uncredited: VecDeque<u64>,
    /// The slot of the query under way, and what was sent before it.
    query: Option<(usize, u64)>,
    /// Whether a send below completes only when the peer has acknowledged it.
    sent_is_acknowledged: bool,
    /// Whether only acknowledged bytes are confirmed.
    is_parting: bool,
    /// How far the engine takes the stream to be confirmed. `None` if it must be told anew.
    reported: Option<u64>,
}

impl Confirmations {
    pub fn new(window: usize, sent_is_acknowledged: bool) -> Self {
        let (sending, uncredited) =
            (VecDeque::with_capacity(window), VecDeque::with_capacity(window));
        Self { sending, uncredited, sent_is_acknowledged, ..Self::default() }
    }

    /// The link opens. What was taken so far is the greeting, and none of the engine's bytes.
    pub fn open(&mut self) {
        (self.acknowledged, self.reported) = (self.taken, Some(self.taken));
    }

    #[inline]
    pub fn note_taken(&mut self, len: usize) {
        self.taken += len as u64;
    }

    /// A frame that has spent a credit is posted, with `len` bytes of the stream.
    #[inline]
    pub fn note_posted(&mut self, slot: usize, len: usize) {
        self.posted += len as u64;
        self.uncredited.push_back(self.posted);
        if len > 0 {
            self.sending.push_back(Sending { slot: Some(slot), end: self.posted });
        } else if self.has_use_for_query() {
            self.query = Some((slot, self.sent));
        }
    }

    /// A send has succeeded. Sends complete in any order, and a long one may be overtaken.
    #[inline]
    pub fn note_completed(&mut self, slot: usize) {
        if let Some(frame) = self.sending.iter_mut().find(|frame| frame.slot == Some(slot)) {
            frame.slot = None;
        } else if let Some((_, end)) = self.query.take_if(|(query, _)| *query == slot) {
            self.acknowledged = self.acknowledged.max(end);
        }
        while let Some(&Sending { slot: None, end }) = self.sending.front() {
            self.sending.pop_front();
            self.sent = end;
        }
        if self.sent_is_acknowledged {
            self.acknowledged = self.acknowledged.max(self.sent);
        }
    }

    /// The peer has returned credits, so at least that many more frames have reached it.
    #[inline]
    pub fn note_credits(&mut self, count: u16) {
        let count = self.uncredited.len().min(count.into());
        if let Some(end) = self.uncredited.drain(..count).next_back() {
            self.acknowledged = self.acknowledged.max(end);
        }
    }

    /// Whether the next empty frame that spends a credit is to be a query.
    #[inline]
    pub fn has_use_for_query(&self) -> bool {
        self.query.is_none() && self.acknowledged < self.sent
    }

    /// Whether the last bytes wait for nothing but a query.
    #[inline]
    pub fn needs_query(&self) -> bool {
        self.is_parting && self.sent == self.taken && self.has_use_for_query()
    }

    /// From now on only acknowledged bytes are confirmed.
    pub fn part(&mut self) {
        (self.is_parting, self.reported) = (true, None);
    }

    /// Whether all bytes would outlive the process.
    pub fn are_all_sent(&self) -> bool {
        self.sent.max(self.acknowledged) == self.taken
    }

    pub fn unacknowledged(&self) -> usize {
        (self.taken - self.acknowledged) as usize
    }

    #[inline]
    fn confirmed(&self) -> u64 {
        if self.is_parting { self.acknowledged } else { self.sent.max(self.acknowledged) }
    }

    /// Whether [`take_change`](Self::take_change) has something to tell.
    #[inline]
    pub fn has_change(&self) -> bool {
        Some(self.confirmed()) != self.reported
    }

    /// How many bytes are unconfirmed, unless the engine knows that.
    #[inline]
    pub fn take_change(&mut self) -> Option<usize> {
        self.has_change().then(|| {
            self.reported = Some(self.confirmed());
            (self.taken - self.confirmed()) as usize
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has posted 10, 20 and 30 bytes, from slots 0, 1 and 2.
    fn three_frames(sent_is_acknowledged: bool) -> Confirmations {
        let mut stream = Confirmations::new(8, sent_is_acknowledged);
        stream.open();
        stream.note_taken(60);
        (0..3).for_each(|slot| stream.note_posted(slot, 10 * (slot + 1)));
        stream
    }

    #[test]
    fn a_send_that_overtakes_another_confirms_nothing() {
        let mut stream = three_frames(false);
        let figures = [1, 0, 2].map(|slot| {
            stream.note_completed(slot);
            stream.take_change()
        });
        assert_eq!((figures, stream.unacknowledged()), ([None, Some(30), Some(0)], 60));
    }

    #[test]
    fn parting_waits_for_credits_or_a_query() {
        let mut stream = three_frames(false);
        (0..3).for_each(|slot| stream.note_completed(slot));
        assert_eq!((stream.take_change(), stream.needs_query()), (Some(0), false));
        stream.part();
        stream.note_credits(1);
        assert_eq!((stream.take_change(), stream.needs_query()), (Some(50), true));
        stream.note_posted(0, 0);
        assert_eq!((stream.take_change(), stream.needs_query()), (None, false));
        stream.note_completed(0);
        assert_eq!(stream.take_change(), Some(0));
    }

    #[test]
    fn where_the_device_acknowledges_no_query_is_needed() {
        let mut stream = three_frames(true);
        stream.part();
        (0..3).for_each(|slot| stream.note_completed(slot));
        assert_eq!((stream.take_change(), stream.needs_query()), (Some(0), false));
    }
}

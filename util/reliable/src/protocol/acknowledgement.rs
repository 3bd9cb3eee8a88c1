//! When a report is asked for, and when one leaves alone.
//!
//! A send completes on its acknowledgement, so that must come soon. But a report that leaves alone
//! costs both sides a datagram, and a reply would carry it for nothing. Neither side knows what its
//! application will do next, so each goes by what it did last.

use super::round_trip::ACK_DELAY;
use super::{MICROSECOND, Nanos};

/// How long a report that is awaited waits for a reply, on a link where replies have been coming.
const REPLY_WAIT: Nanos = 25 * MICROSECOND;

/// The least silence that is a pause in a stream of packets.
const LEAST_PAUSE: Nanos = 8 * MICROSECOND;

/// About what a report that leaves alone costs.
const REPORT_COST: Nanos = 4 * MICROSECOND;

/// The most replies in a row that it takes to be waited for again.
const LONGEST_TRIAL: u64 = 1024;

/// Rounds of writes that nobody waited for, after which the next is taken to be such a one too. An
/// announcement, or a credit between two sends, must not change the guess.
const UNAWAITED_ROUNDS: u8 = 4;

/// The sender's side: which packets say that their acknowledgement is awaited.
///
/// A lone write leaves before the engine can be asked. After a wrong guess, an empty packet says it.
#[derive(Debug, Default)]
pub struct AckRequests {
    /// The peer has been told that the bytes before this offset are awaited.
    requested: u64,
    /// Writes since the engine was last asked.
    writes: u32,
    /// Whether the last round had several. Then the first of the next has no need to ask.
    was_burst: bool,
    unawaited_rounds: u8,
}

impl AckRequests {
    pub fn count_write(&mut self) {
        self.writes = self.writes.saturating_add(1);
    }

    /// Whether there have been writes since the engine was last asked.
    pub fn has_writes(&self) -> bool {
        self.writes > 0
    }

    /// The engine has said whether it waits for this round of writes.
    pub fn end_round(&mut self, is_awaited: bool) {
        self.was_burst = std::mem::take(&mut self.writes) > 1;
        self.unawaited_rounds =
            if is_awaited { 0 } else { self.unawaited_rounds.saturating_add(1) };
    }

    /// Whether the engine has said that it waits for all that was written.
    pub fn is_awaited(&self) -> bool {
        self.unawaited_rounds == 0 && self.writes == 0
    }

    /// Whether it waits for the bytes that were written, or is likely to.
    pub fn is_likely_awaited(&self) -> bool {
        self.is_awaited() || (self.writes > 0 && self.unawaited_rounds < UNAWAITED_ROUNDS)
    }

    /// Whether more writes are likely to follow one that leaves at once.
    pub fn expects_burst(&self) -> bool {
        self.was_burst
    }

    pub fn requested(&self) -> u64 {
        self.requested
    }

    pub fn note_request(&mut self, offset: u64) {
        self.requested = offset;
    }
}

/// The receiver's side: when the next report must leave.
///
/// An application that leaves the library instead of replying keeps its peer waiting until the
/// service thread steps in. So a reply is waited for only after a run of them, and the run must be
/// longer after each wait that cost more than the run had saved.
#[derive(Debug)]
pub struct AckTimer {
    due: Option<Nanos>,
    /// When a stream of requests will have paused. Unlike `due`, this moves later.
    pause_due: Option<Nanos>,
    last_request: Nanos,
    /// When bytes arrived whose acknowledgement is awaited, until a reply follows.
    unanswered: Option<Nanos>,
    /// Whether their report is being held back for that reply.
    is_waiting: bool,
    /// Replies in a row, and how many it takes to wait for the next.
    run: u64,
    trial: u64,
}

impl Default for AckTimer {
    fn default() -> Self {
        Self {
            due: None,
            pause_due: None,
            last_request: 0,
            unanswered: None,
            is_waiting: false,
            run: 0,
            trial: 1,
        }
    }
}

impl AckTimer {
    pub fn due(&self) -> Option<Nanos> {
        self.due.into_iter().chain(self.pause_due).min()
    }

    pub fn send_by(&mut self, time: Nanos) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// The peer waits for a report. Unless `may_reply`, none will come with data.
    pub fn on_request(&mut self, now: Nanos, may_reply: bool) {
        self.last_request = now;
        if !self.is_waiting {
            if self.unanswered.is_some() || !may_reply {
                self.run = 0;
            }
            self.unanswered = may_reply.then_some(now);
            self.is_waiting = self.run >= self.trial;
        }
        self.send_by(if self.is_waiting && may_reply { now + REPLY_WAIT } else { now });
    }

    /// The peer waits for a report, but is still sending.
    pub fn on_streamed_request(&mut self, now: Nanos) {
        let gap = now - std::mem::replace(&mut self.last_request, now);
        self.pause_due = Some(now + (2 * gap).clamp(LEAST_PAUSE, REPLY_WAIT));
    }

    /// A report has left, with data or alone.
    #[inline]
    pub fn on_sent(&mut self, now: Nanos, with_data: bool) {
        (self.due, self.pause_due) = (None, None);
        let Some(since) = self.unanswered else { return };
        let (waited, was_waiting) = (now - since, std::mem::take(&mut self.is_waiting));
        if with_data && waited < ACK_DELAY {
            (self.unanswered, self.run) = (None, self.run + 1);
        } else if was_waiting && waited >= REPLY_WAIT {
            let has_paid = self.run.saturating_mul(REPORT_COST) >= waited;
            self.trial = if has_paid { 1 } else { (2 * self.run).min(LONGEST_TRIAL) };
            (self.unanswered, self.run) = (None, 0);
        }
    }
}

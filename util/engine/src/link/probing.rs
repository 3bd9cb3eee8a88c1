//! When a direct access needs a *probe*: an empty read, whose answer shows that the peer has read
//! all that is ahead of it on the stream. Messages get no answer of their own.

use std::mem::{replace, take};
use std::ops::Range;

#[derive(Default)]
pub struct Probing {
    /// The messages that had been posted when the last access was told to probe.
    covered: u64,
    /// Whether a fence has been posted since the last access that may go directly.
    follows_fence: bool,
    /// The numbers of the requests that each need one, since one before them was cancelled.
    in_doubt: Range<u64>,
    is_due: bool,
    /// Whether one has left since the last direct access started.
    is_under_way: bool,
}

impl Probing {
    pub(super) fn fence_posted(&mut self) {
        self.follows_fence = true;
    }

    /// An access that may go directly is posted after that many messages, which it does or does not
    /// `keep_behind`. Says whether a probe is [due](Self::make_due) when its turn has come.
    pub(super) fn access_posted(&mut self, messages: u64, keeps_behind: bool) -> bool {
        (take(&mut self.follows_fence) || keeps_behind)
            && replace(&mut self.covered, messages) != messages
    }

    /// Whether such an access would need one, or might.
    pub(super) fn would_probe(&self, messages: u64, keeps_behind: bool) -> bool {
        self.is_due || (self.follows_fence || keeps_behind) && self.covered != messages
    }

    /// A request was cancelled, when that many had been accepted. It may have been the one to probe
    /// for those behind it, and the count of messages tells nothing.
    pub(super) fn request_cancelled(&mut self, accepted: u64) {
        (self.covered, self.follows_fence, self.in_doubt) = (u64::MAX, true, 0..accepted + 1);
    }

    /// The access with this number is first in the queue, and may have been told to probe.
    pub(super) fn turn_has_come(&mut self, number: u64, was_told: bool) {
        self.is_due |= was_told || self.in_doubt.contains(&number);
        self.in_doubt.start = number + 1;
    }

    pub fn make_due(&mut self) {
        self.is_due = true;
    }

    /// Whether one is due. The caller then sends it.
    pub fn take_due(&mut self) -> bool {
        self.is_under_way |= self.is_due;
        take(&mut self.is_due)
    }

    #[inline(always)]
    pub(super) fn is_under_way(&self) -> bool {
        self.is_under_way
    }

    pub(super) fn access_started(&mut self) {
        self.is_under_way = false;
    }
}

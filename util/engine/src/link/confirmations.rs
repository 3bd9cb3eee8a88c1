//! The sends that a link's transport has taken, until their bytes would outlive this process.
//!
//! Places in the stream are counted in bytes from its start.

use std::collections::VecDeque;

use weft_domain::Resources;

use super::turns::StandIn;
use crate::completion::Report;

#[derive(Default)]
pub struct Confirmations {
    /// Whether the transport makes any. If not, bytes are confirmed when they are taken.
    are_made: bool,
    written: u64,
    confirmed: u64,
    /// The end of the last frame that the application takes as sent.
    reported: u64,
    /// Oldest first.
    sends: VecDeque<Unconfirmed>,
}

struct Unconfirmed {
    end: u64,
    report: Report,
    len: usize,
}

impl Confirmations {
    #[inline(always)]
    pub fn are_made(&self) -> bool {
        self.are_made
    }

    /// How many sends wait.
    #[inline(always)]
    pub fn sends(&self) -> usize {
        self.sends.len()
    }

    #[inline(always)]
    pub fn count_written(&mut self, len: usize) {
        self.written += len as u64;
    }

    /// Where the oldest send that waits ends.
    pub(super) fn front(&self) -> Option<u64> {
        self.sends.front().map(|send| send.end)
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn confirmed(&self) -> u64 {
        if self.are_made { self.confirmed } else { self.written }
    }

    /// The frame just written is an inject's, which the application already takes as sent.
    #[inline(always)]
    pub fn inject_written(&mut self) {
        self.reported = self.written;
    }

    /// The frame just written ends a send, which completes now or when it is confirmed.
    #[inline(always)]
    pub fn send_written(&mut self, resources: &mut Resources, report: Report, len: usize) {
        if !self.are_made {
            report.succeed(resources, len);
        } else if report.shows_success() {
            self.sends.push_back(Unconfirmed { end: self.written, report, len });
        } else {
            self.inject_written();
        }
    }

    /// The frame just written ends a send that cannot be reported yet.
    pub(super) fn stand_in(&mut self) -> StandIn {
        let end = self.written;
        let stand_in = Unconfirmed { end, report: Report::default(), len: 0 };
        self.sends.extend(self.are_made.then_some(stand_in));
        StandIn::Unconfirmed(end)
    }

    /// The report and length of the unconfirmed send that ends there.
    pub(super) fn find(&mut self, end: u64) -> Option<(&mut Report, &mut usize)> {
        let place = self.sends.binary_search_by_key(&end, |send| send.end).ok()?;
        self.sends.get_mut(place).map(|send| (&mut send.report, &mut send.len))
    }

    /// The transport says that all but the last `len` bytes are confirmed.
    #[inline]
    pub fn update(&mut self, resources: &mut Resources, len: usize) {
        (self.are_made, self.confirmed) = (true, self.written.saturating_sub(len as u64));
        while let Some(send) = self.sends.pop_front_if(|send| send.end <= self.confirmed) {
            self.reported = self.reported.max(send.end);
            send.report.succeed(resources, send.len);
        }
    }

    /// The transport is about to give a new figure, if any bytes are unconfirmed.
    pub fn forget_figure(&mut self) {
        self.confirmed = self.written;
    }

    /// How many unconfirmed bytes the application takes as sent, at most.
    pub fn reported_at_risk(&self) -> u64 {
        self.reported.saturating_sub(self.confirmed())
    }

    /// Takes out the oldest send, when the link has closed.
    pub fn take_oldest(&mut self) -> Option<Report> {
        self.sends.pop_front().map(|send| send.report)
    }

    pub(super) fn reports_mut(&mut self) -> impl Iterator<Item = &mut Report> {
        self.sends.iter_mut().map(|send| &mut send.report)
    }
}

//! Our requests on one link that have been written, and wait for their answers.

use std::collections::VecDeque;

use weft_api::{Errno, Flags};
use weft_domain::Resources;

use super::replies::COPIED_READ;
use super::request::FETCHING_ATOMIC;
use super::turns::StandIn;
use super::{Awaited, ResultRoom};
use crate::completion::{Report, TxId};
use crate::memory::Buffer;
use crate::wire::{Violation, refusal};

#[derive(Default)]
pub struct Answers {
    /// Oldest first.
    awaited: VecDeque<Awaited>,
    /// How many there have been.
    added: u64,
    /// How many at the end of those are not accesses.
    after_last_access: usize,
    /// The reads whose results come in pieces, each with the bytes that pieces have covered.
    deferred: VecDeque<(Awaited, usize)>,
}

/// Where a result, or a piece of one, goes.
pub struct ResultPlace {
    pub buffer: Buffer,
    /// The context whose operation it is.
    pub tx: TxId,
    /// Whether it ends the oldest unanswered request.
    pub is_answer: bool,
}

impl Answers {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.awaited.len() + self.deferred.len()
    }

    /// How many have ended, if any is left.
    pub(super) fn front(&self) -> Option<u64> {
        (self.count() > 0).then(|| self.added - self.count() as u64)
    }

    /// Whether the peer may have yet to carry out an access.
    #[inline(always)]
    pub fn awaits_access(&self) -> bool {
        self.awaited.len() > self.after_last_access || !self.deferred.is_empty()
    }

    /// Whether the peer may have yet to copy a result, which an atomic would overtake. The reads
    /// before the last fetching atomic have ended, since that has waited for them.
    pub(super) fn awaits_long_read(&self) -> bool {
        let newest = self.awaited.iter().rev();
        let mut recent = newest.take_while(|it| !it.report.kind.contains(FETCHING_ATOMIC));
        !self.deferred.is_empty()
            || recent.any(|it| it.report.kind.contains(Flags::READ) && it.len > COPIED_READ)
    }

    /// How many are to change the peer's memory.
    pub(super) fn writes(&self) -> usize {
        let changes = |it: &&Awaited| it.report.kind.intersects(Flags::WRITE | Flags::ATOMIC);
        self.awaited.iter().filter(changes).count()
    }

    #[inline(always)]
    pub fn await_access(&mut self, awaited: Awaited) {
        self.awaited.push_back(awaited);
        self.added += 1;
        self.after_last_access = 0;
    }

    /// Adds a message or a notice, which no direct access need wait for.
    pub(super) fn await_other(&mut self, awaited: Awaited) {
        self.awaited.push_back(awaited);
        self.added += 1;
        self.after_last_access = self.awaited.len().min(self.after_last_access + 1);
    }

    /// Adds a send that cannot be reported yet.
    pub(super) fn stand_in(&mut self, send: &Awaited) -> StandIn {
        self.await_other(send.for_late_failure());
        StandIn::Unanswered(self.added - 1)
    }

    /// The report and length of the unanswered request with that number.
    pub(super) fn find(&mut self, number: u64) -> Option<(&mut Report, &mut usize)> {
        let place = self.awaited.len().checked_sub((self.added - number) as usize)?;
        self.awaited.get_mut(place).map(|it| (&mut it.report, &mut it.len))
    }

    /// Completes the oldest request with its whole result, if that has one range of host memory to
    /// go to, of just that length. Says whether it did.
    #[inline(always)]
    pub fn complete_with(&mut self, resources: &mut Resources, result: &[u8]) -> bool {
        match self.awaited.front() {
            Some(Awaited { result: ResultRoom::Run(room), .. }) if room.len() == result.len() => {
                room.fill(result);
                self.arrived(resources, 1, None).is_ok()
            }
            _ => false,
        }
    }

    /// Completes the oldest `count` requests.
    #[inline]
    pub fn arrived(
        &mut self,
        resources: &mut Resources,
        count: usize,
        error: Option<Errno>,
    ) -> Result<(), Violation> {
        for _ in 0..count {
            finish(self.awaited.pop_front().ok_or("an answer to no request")?, resources, error);
        }
        Ok(())
    }

    /// The head of a whole result of `len` bytes has arrived, and `bytes` follow. If they hold all
    /// of it, this completes its request. Otherwise it says where the result goes.
    #[inline(always)]
    pub fn reply_arrived(
        &mut self,
        resources: &mut Resources,
        len: usize,
        bytes: &mut &[u8],
    ) -> Result<Option<ResultPlace>, Violation> {
        if let Some((result, rest)) = bytes.split_at_checked(len)
            && self.complete_with(resources, result)
        {
            *bytes = rest;
            return Ok(None);
        }
        let oldest = self.awaited.front().ok_or("a reply to no request")?;
        let (buffer, tx) = (oldest.result.buffer(), oldest.report.tx);
        if buffer.len() != len {
            return Err("a reply that fits no request");
        }
        Ok(Some(ResultPlace { buffer, tx, is_answer: true }))
    }

    /// The result of the oldest request will come in pieces.
    pub fn defer(&mut self) -> Result<(), Violation> {
        self.deferred.push_back((self.awaited.pop_front().ok_or("an answer to no request")?, 0));
        Ok(())
    }

    /// Says where the next `len` bytes for the oldest deferred read go.
    pub fn piece_arrived(&mut self, len: usize) -> Result<ResultPlace, Violation> {
        let (read, covered) = self.deferred.front_mut().ok_or("a result for no read")?;
        let room = read.result.buffer();
        if len > room.len() - *covered {
            return Err("a result longer than its read");
        }
        let buffer = room.slice(*covered, len);
        *covered += len;
        Ok(ResultPlace { buffer, tx: read.report.tx, is_answer: false })
    }

    /// Completes the oldest deferred read.
    pub fn result_ended(
        &mut self,
        resources: &mut Resources,
        error: Option<Errno>,
    ) -> Result<(), Violation> {
        let is_over = |(read, covered): &mut (Awaited, usize)| {
            error.is_some() || *covered == read.result.buffer().len()
        };
        let (read, _) = self.deferred.pop_front_if(is_over).ok_or("the end of no whole result")?;
        finish(read, resources, error);
        Ok(())
    }

    /// Takes out the oldest, when the link has closed.
    pub fn take_oldest(&mut self) -> Option<Awaited> {
        self.deferred.pop_front().map(|(read, _)| read).or_else(|| self.awaited.pop_front())
    }

    /// Lets go of the reports and the results of a context's requests.
    pub(super) fn disown(&mut self, tx: TxId) {
        self.all_mut().filter(|it| it.report.tx == tx).for_each(Awaited::disown);
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut Awaited> {
        self.awaited.iter_mut().chain(self.deferred.iter_mut().map(|(read, _)| read))
    }
}

#[inline(always)]
fn finish(Awaited { report, len, .. }: Awaited, resources: &mut Resources, error: Option<Errno>) {
    report.finish(resources, len, error.map_or(Ok(()), |errno| Err(refusal(errno))));
}

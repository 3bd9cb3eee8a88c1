//! Ending operations: by a completion, a failure, an event or the caller's wish.

use std::mem::replace;

use weft_api::{Caps, Completion, EndpointType, Errno, Error, Event, Failure, PeerId};

use super::batch::BATCH;
use super::slots::{Phase, Role, Slot, SlotId, Taker};
use super::state::State;

impl State {
    /// The completion of an operation that has succeeded, whose slot the caller now releases.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: SlotId) -> Option<Completion> {
        let slot = &mut self.slots[id];
        let completion = match self.batch.is_next(id) {
            true => self.batch.pop()?,
            false if slot.phase == Phase::Succeeded => slot.completion,
            false => return None,
        };
        slot.phase = Phase::Succeeded;
        Some(completion)
    }

    /// Whether the slot's operation has ended, after at most so many looks at the queue.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, id: SlotId, polls: u32) -> bool {
        if self.batch.is_next(id) {
            return true;
        }
        self.end_batch();
        if self.slots[id].phase == Phase::Expecting {
            self.read_events();
        }
        for _ in 0..polls {
            if self.slots[id].has_ended() || self.read_up_to(Some(id)) {
                return true;
            }
        }
        self.slots[id].has_ended()
    }

    /// As [`advance_to`](Self::advance_to), for a caller that never sleeps and so would never
    /// notice the end of a connection.
    pub(crate) fn poll_once(&mut self, id: SlotId) -> bool {
        let done = self.advance_to(id, 1);
        if !done && self.polls.is_due() {
            self.read_events();
        }
        done
    }

    /// Drives the provider, and ends the operations that it has completed.
    pub(crate) fn advance(&mut self) {
        self.end_batch();
        self.read_up_to(None);
    }

    /// Looks at the queue once. If what comes first is `wanted`, it keeps the batch and says so.
    #[inline(always)]
    fn read_up_to(&mut self, wanted: Option<SlotId>) -> bool {
        let mut is_kept = false;
        if self.parts.info.caps.contains(Caps::SOURCE) {
            self.read_with_sources();
        } else if self.fill_batch(&mut []) {
            is_kept = wanted.is_some_and(|id| self.batch.is_next(id)) && self.sleepers == 0;
            if !is_kept {
                self.end_batch();
            }
        }
        if !self.backlog.is_empty() {
            self.retry();
        }
        is_kept
    }

    #[inline(never)]
    fn read_with_sources(&mut self) {
        let mut sources = [PeerId::ANY; BATCH];
        self.fill_batch(&mut sources);
        for source in sources {
            let Some(completion) = self.batch.pop() else { return };
            self.succeed(completion, source);
        }
    }

    #[inline(always)]
    fn fill_batch(&mut self, sources: &mut [PeerId]) -> bool {
        self.batch.fill(&*self.queue, sources).unwrap_or_else(|_| {
            self.read_failure();
            false
        })
    }

    /// Hands what is left of the batch to its slots.
    #[inline(always)]
    pub(super) fn end_batch(&mut self) {
        while let Some(completion) = self.batch.pop() {
            self.succeed(completion, PeerId::ANY);
        }
    }

    #[inline(always)]
    fn succeed(&mut self, completion: Completion, source: PeerId) {
        let Some((id, slot)) = self.completed(&completion) else { return };
        (slot.completion, slot.source) = (completion, source);
        if slot.end(Phase::Succeeded) {
            self.announce_end(id);
        }
    }

    #[inline(always)]
    fn completed(&mut self, completion: &Completion) -> Option<(SlotId, &mut Slot)> {
        // SAFETY: every context on this queue came from these slots.
        let id = unsafe { SlotId::of_context(completion.context) }?;
        let slot = &mut self.slots[id];
        assert!(slot.phase == Phase::Posted, "the provider completed an operation twice");
        Some((id, slot))
    }

    #[cold]
    fn read_failure(&mut self) {
        let Some(Failure { completion, error, overflow, .. }) = self.parts.queue.read_failure()
        else {
            return;
        };
        let Some((id, slot)) = self.completed(&completion) else { return };
        if slot.role == Role::Receive {
            slot.buffer.set_received(completion.len);
        }
        let error = match error.errno() {
            Errno::ETRUNC => Errno::ETRUNC.because(format!(
                "a message of {} bytes does not fit a buffer of {}",
                completion.len.saturating_add(overflow),
                self.slots[id].buffer.capacity(),
            )),
            Errno::ECANCELED if self.parts.info.endpoint.kind == EndpointType::MSG => {
                // A provider flushes a broken connection's operations before or after it says so.
                self.read_events();
                if self.ended {
                    Errno::ECONNRESET.because("the connection has ended")
                } else {
                    error
                }
            }
            _ => error,
        };
        self.fail(id, error);
    }

    /// Ends the slots that wait for a connection or a group, and notices a connection's end.
    #[cold]
    pub(crate) fn read_events(&mut self) {
        let Some(events) = self.parts.events.clone() else { return };
        loop {
            let (token, outcome) = match events.read(false) {
                Ok(None) => return,
                Ok(Some(Event::Connected { source, data })) => (source, Ok(data)),
                Ok(Some(Event::Joined { source })) => (source, Ok(Vec::new())),
                Ok(Some(Event::Shutdown { source })) => {
                    self.hang_up();
                    (source, Err((Errno::ECONNRESET.into(), Vec::new())))
                }
                Ok(Some(_)) => continue,
                Err(_) => match events.read_failure(false) {
                    Some(failure) => (failure.source, Err((failure.error, failure.data))),
                    None => return,
                },
            };
            let Some(id) = self.slots.expecting(token) else { continue };
            let (error, data) =
                outcome.map_or_else(|(e, data)| (Some(e), data), |data| (None, data));
            (self.slots[id].error, self.slots[id].buffer) = (error, data.into());
            self.end(id);
        }
    }

    /// Takes note that the connection has ended, so that no operation waits for ever.
    pub(crate) fn hang_up(&mut self) {
        (self.ended, self.direct) = (true, Caps::empty());
        // What arrived before the end still finds its receive.
        self.advance();
        let posted = self.slots.in_flight().filter(|(_, slot)| slot.phase == Phase::Posted);
        for id in posted.map(|(id, _)| id).collect::<Vec<_>>() {
            self.cancel(id);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, id: SlotId, error: Error) {
        self.slots[id].error = Some(error);
        self.end(id);
    }

    fn end(&mut self, id: SlotId) {
        let slot = &mut self.slots[id];
        if slot.end(if slot.error.is_some() { Phase::Failed } else { Phase::Succeeded }) {
            self.announce_end(id);
        }
    }

    #[cold]
    fn announce_end(&mut self, id: SlotId) {
        self.unsubscribe(id);
        if let Taker::Nobody = replace(&mut self.slots[id].taker, Taker::Handle) {
            self.discard(id);
        }
    }

    fn discard(&mut self, id: SlotId) {
        self.slots[id].error = None;
        self.slots.release(id);
    }

    /// Ends the operation with `ECANCELED` if it has not started.
    pub(crate) fn cancel(&mut self, id: SlotId) {
        match self.slots[id].phase {
            // If it is too late, the operation ends by itself.
            Phase::Posted => drop(self.parts.endpoint.cancel(id.context())),
            Phase::Queued => {
                let key = self.lane(id);
                // There is no lane if a provider panicked while the backlog was being posted.
                if let Some(lane) = self.backlog.get_mut(&key) {
                    lane.iter().position(|entry| entry.0 == id).map(|place| lane.remove(place));
                    if lane.is_empty() {
                        self.backlog.remove(&key);
                    }
                }
                self.fail(id, Errno::ECANCELED.into());
            }
            _ => {}
        }
    }

    /// Lets go of an operation whose outcome nobody will take.
    pub(crate) fn abandon(&mut self, id: SlotId) {
        self.end_batch();
        if self.slots[id].has_ended() {
            return self.discard(id);
        }
        self.unsubscribe(id);
        self.slots[id].taker = Taker::Nobody;
        if self.slots[id].role == Role::Receive {
            self.cancel(id);
        }
    }
}

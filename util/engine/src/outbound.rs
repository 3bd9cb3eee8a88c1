//! A request's life on its link: queued, written, answered.
//!
//! Frames never interleave. When one ends, replies go first, then payloads that the peer has
//! asked for, then new requests in the order in which they were posted.

use weft_api::{Context, Errno, Error, Result};

use crate::announce::Verdict;
use crate::answers::Awaited;
use crate::credit::Amount;
use crate::device::Outflow;
use crate::link::{Link, Phase};
use crate::memory::Buffer;
use crate::port::{Errand, Scope, Station};
use crate::replies::Next;
use crate::report::Report;
use crate::wire::{Envelope, Frame, Head, Violation};
use crate::{LinkId, Ticket, Transport};

/// What stands in for the rest of a read whose region has closed.
static PADDING: [u8; 4096] = [0; 4096];

pub struct Request {
    pub link: LinkId,
    pub report: Report,
    /// The length to report.
    pub len: usize,
    /// The frame to write: a head, then `payload_len` bytes of the payload.
    pub head: Head,
    pub payload_len: usize,
    pub written: usize,
    pub payload: Buffer,
    /// If not empty, this is the payload instead.
    pub copy: Vec<u8>,
    /// Where a reply goes.
    pub result: Buffer,
    pub stage: Stage,
    /// The credit that it has spent.
    pub cost: Amount,
    /// Whether the peer answers its last frame.
    pub answered: bool,
    pub order: Order,
    pub exposed: bool,
    /// Whether the application takes it as sent, while we still hold its payload.
    pub unsent_inject: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// A short message that waits for byte credits. Those behind it wait too, since credit that
    /// they held could never come back.
    Unfunded(Envelope),
    /// The frame is an announcement.
    Announcing,
    /// The peer has yet to say whether it has a receive.
    Announced,
    /// It had none, and will fetch the payload when it has.
    Unmatched,
    /// Its verdict has come, and waits for the end of the lead.
    Decided(Verdict),
    /// The frame is the payload that the peer asked for.
    Fetched,
    /// The frame is its only one.
    Whole,
}

/// What a request waits for, beyond its turn on the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Turn,
    /// The payloads of earlier messages that have a receive, which an access must not overtake.
    AfterPayloads,
    /// The end of all earlier requests.
    Fence,
}

impl Station {
    /// Whether something that the application takes as sent cannot leave until a peer has spoken.
    pub fn has_stranded_inject(&self, transport: &dyn Transport) -> bool {
        let held_back = |id: &LinkId| {
            let link = &self.links[*id];
            link.queued.front().is_some_and(|&slot| self.requests[slot as usize].is_held_back(link))
        };
        self.unsent_injects > 0
            && (transport.awaits_input()
                || self.busy.iter().any(held_back)
                || self
                    .requests
                    .iter()
                    .any(|(_, request)| request.unsent_inject && request.awaits_fetch()))
    }
}

impl Request {
    /// Whether it must wait, though no queued request is ahead of it.
    #[inline]
    fn is_held_back(&self, link: &Link) -> bool {
        if matches!(self.stage, Stage::Unfunded(_))
            && link.credit.bytes < self.len
            && !link.peer_is_full
        {
            return true;
        }
        match self.order {
            Order::Turn => false,
            Order::AfterPayloads => link.undecided > 0,
            Order::Fence => link.requests > link.queued.len(),
        }
    }

    /// Spends the credit that it has waited for, or else becomes an announcement.
    fn fund(&mut self, link: &mut Link, slot: u32) {
        let Stage::Unfunded(envelope) = self.stage else { return };
        link.unfunded -= 1;
        if let Some(left) = link.credit.bytes.checked_sub(self.len) {
            (link.credit.bytes, self.cost.bytes, self.stage) = (left, self.len, Stage::Whole);
        } else {
            self.head = Frame::Announce { envelope, send: slot, grant: &[], lead: 0 }.encode();
            (self.stage, self.payload_len) = (Stage::Announcing, 0);
        }
    }

    pub fn awaits_fetch(&self) -> bool {
        matches!(self.stage, Stage::Announced | Stage::Unmatched)
    }

    /// Writes what the link takes of the frame, and says whether that was all of it.
    #[inline]
    fn write(
        &mut self,
        transport: &mut dyn Transport,
        outflow: &mut Outflow,
        more: bool,
        held: &mut bool,
    ) -> bool {
        if !self.payload.is_host() {
            return self.write_from_device(transport, outflow, more, held);
        }
        let total = self.head.len() + self.payload_len;
        while self.written < total {
            let head = self.head.get(self.written..).unwrap_or_default();
            let offset = self.written.saturating_sub(self.head.len());
            let run =
                if self.copy.is_empty() { self.payload.run(offset) } else { &self.copy[offset..] };
            let body = &run[..run.len().min(self.payload_len - offset)];
            let offered = head.len() + body.len();
            let written =
                transport.write(self.link, head, body, more || self.written + offered < total);
            self.written += written.taken;
            *held |= written.held;
            if written.taken < offered {
                return false;
            }
        }
        true
    }

    /// The head goes alone, so that nothing is read for a frame that may yet be overtaken.
    #[cold]
    fn write_from_device(
        &mut self,
        transport: &mut dyn Transport,
        outflow: &mut Outflow,
        more: bool,
        held: &mut bool,
    ) -> bool {
        let total = self.head.len() + self.payload_len;
        while self.written < total {
            let head = self.head.get(self.written..).unwrap_or_default();
            let offset = self.written.saturating_sub(self.head.len());
            let rest = self.payload.slice(offset, self.payload_len - offset);
            let body = if head.is_empty() { outflow.run(&rest) } else { Some(&[][..]) };
            let Some(body) = body else { return false };
            let offered = head.len() + body.len();
            let written =
                transport.write(self.link, head, body, more || self.written + offered < total);
            self.written += written.taken;
            *held |= written.held;
            if written.taken < offered {
                return false;
            }
        }
        outflow.end();
        true
    }
}

impl Scope<'_> {
    /// Starts a request, or queues it. With `borrowed`, its payload is gone when this returns.
    /// Returns whether output is left for a later call.
    #[inline]
    pub fn submit(
        &mut self,
        transport: &mut dyn Transport,
        mut request: Request,
        borrowed: bool,
        more: bool,
    ) -> bool {
        request.head.pad_for(request.payload.address(), request.payload_len);
        let id = request.link;
        let link = &mut self.station.links[id];
        let clear = link.phase == Phase::Idle && !request.is_held_back(link);
        link.requests += 1;
        link.unanswered += usize::from(request.answered);
        link.unfunded += usize::from(matches!(request.stage, Stage::Unfunded(_)));
        link.credit.subtract(request.cost);
        let slot = self.station.requests.insert(request) as u32;
        let request = &mut self.station.requests[slot as usize];

        let mut held = false;
        let written = clear && request.write(transport, &mut link.outflow, more, &mut held);
        if borrowed && !(written && request.stage == Stage::Whole) {
            if request.copy.is_empty() {
                request.copy = self.common.pool.take(request.payload.len());
                request.payload.append_to(&mut request.copy);
            }
            request.payload = Buffer::default();
            request.unsent_inject = true;
            link.copied += request.copy.len();
            self.station.unsent_injects += 1;
        }
        if written {
            self.frame_written(slot);
        } else {
            if request.written > 0 {
                link.writing = Some(slot);
            } else {
                link.queued.push_back(slot);
            }
            self.station.mark_busy(id);
        }
        held || !written || self.station.unsent_injects > 0
    }

    #[inline]
    fn frame_written(&mut self, slot: u32) {
        let request = &mut self.station.requests[slot as usize];
        match request.stage {
            Stage::Announcing => {
                request.stage = Stage::Announced;
                self.station.links[request.link].undecided += 1;
            }
            Stage::Unmatched => {}
            Stage::Decided(verdict) => self.carry_out(slot, verdict),
            _ if request.answered => {
                self.station.links[request.link].awaiting.push_back(Awaited::Request(slot));
                self.drop_copy(slot);
            }
            _ => self.finish_request(slot, Ok(())),
        }
    }

    #[inline]
    fn drop_copy(&mut self, slot: u32) {
        let request = &mut self.station.requests[slot as usize];
        if std::mem::take(&mut request.unsent_inject) {
            self.station.unsent_injects -= 1;
            self.station.links[request.link].copied -= request.copy.len();
        }
        self.common.pool.give(std::mem::take(&mut request.copy));
    }

    #[inline]
    pub fn finish_request(&mut self, slot: u32, outcome: Result<()>) {
        self.drop_copy(slot);
        let Request { link, report, len, answered, exposed, stage, .. } =
            self.station.requests.remove(slot as usize);
        let link = &mut self.station.links[link];
        link.requests -= 1;
        link.unanswered -= usize::from(answered);
        link.unfunded -= usize::from(matches!(stage, Stage::Unfunded(_)));
        if exposed {
            self.station.errands.push(Errand::Revoke(Ticket(slot)));
        }
        report.finish(self.resources, len, outcome);
    }

    /// Carries out the errands and writes to the busy links. Returns whether any bytes left.
    #[inline(never)]
    pub fn write_out(&mut self, transport: &mut dyn Transport) -> bool {
        let mut moved = false;
        let mut index = 0;
        self.run_errands(transport);
        while let Some(&id) = self.station.busy.get(index) {
            if self.pump(transport, id, &mut moved) {
                self.station.links[id].phase = Phase::Idle;
                self.station.busy.swap_remove(index);
            } else if let Some(cause) = self.station.links[id].outflow.failure() {
                // Half a frame has left, and the rest cannot follow.
                self.station.abandon(id, cause);
            } else {
                index += 1;
            }
        }
        self.run_errands(transport);
        if moved && transport.flush() || self.station.has_output() {
            self.resources.output_held();
        }
        moved
    }

    fn run_errands(&mut self, transport: &mut dyn Transport) {
        let mut errands = std::mem::take(&mut self.station.errands);
        for errand in errands.drain(..) {
            match errand {
                Errand::Close(id) => transport.close(id),
                Errand::Revoke(ticket) => transport.revoke(ticket),
                Errand::Fetch(slot) => self.start_direct_transfer(transport, slot),
            }
        }
        errands.append(&mut self.station.errands);
        self.station.errands = errands;
    }

    /// Writes until the link is full or must wait. Returns whether nothing is left.
    fn pump(&mut self, transport: &mut dyn Transport, id: LinkId, moved: &mut bool) -> bool {
        loop {
            let link = &mut self.station.links[id];
            if let Some(slot) = link.writing {
                let request = &mut self.station.requests[slot as usize];
                let before = request.written;
                let whole = request.write(transport, &mut link.outflow, true, &mut false);
                *moved |= request.written > before;
                if !whole {
                    // One that has not started can still be cancelled, and overtaken by replies.
                    if request.written == 0 && request.stage != Stage::Fetched {
                        link.writing = None;
                        link.queued.push_front(slot);
                    }
                    return false;
                }
                link.writing = None;
                self.frame_written(slot);
            } else if !link.replies.is_empty() {
                if !self.write_reply(transport, id, moved) {
                    return false;
                }
            } else if let Some(slot) = link.fetched.pop_front() {
                link.writing = Some(slot);
            } else if let Some(&slot) = link.queued.front() {
                let request = &mut self.station.requests[slot as usize];
                if request.is_held_back(link) {
                    return false;
                }
                request.fund(link, slot);
                link.writing = link.queued.pop_front();
            } else {
                return true;
            }
        }
    }

    /// Writes the next run of replies, and says whether the link took all of it.
    fn write_reply(&mut self, transport: &mut dyn Transport, id: LinkId, moved: &mut bool) -> bool {
        let Link { replies, outflow, .. } = &mut self.station.links[id];
        let (offered, taken) = match replies.next() {
            Next::Nothing => return true,
            Next::Bytes(bytes) => {
                let sizes = (bytes.len(), transport.write(id, &[], bytes, true).taken);
                replies.advance(sizes.1);
                sizes
            }
            Next::Read(read) => {
                let window =
                    self.common.regions.window(&read.span, read.sent).filter(|_| !read.revoked);
                read.revoked = window.is_none();
                let padding = &PADDING[..PADDING.len().min(read.len - read.sent)];
                let run = window.as_ref().map_or(Some(padding), |window| outflow.run(window));
                let Some(run) = run else { return false };
                let sizes = (run.len(), transport.write(id, &[], run, true).taken);
                read.sent += sizes.1;
                if read.sent == read.len {
                    outflow.end();
                }
                if read.sent == read.len
                    && let Some(read) = replies.finish_read().filter(|read| !read.revoked)
                {
                    read.counters.count(self.resources, false, read.len);
                    self.common.regions.count(&read.span, self.resources, false);
                }
                sizes
            }
        };
        *moved |= taken > 0;
        taken == offered
    }

    pub fn credit_arrived(
        &mut self,
        id: LinkId,
        amount: Amount,
        full: bool,
    ) -> Result<(), Violation> {
        let Link { credit, peer_is_full, .. } = &mut self.station.links[id];
        credit.add(amount);
        *peer_is_full = full;
        if Amount::WINDOW.covers(*credit) { Ok(()) } else { Err("more credit than it owed") }
    }

    /// Fails a closed link's requests, oldest first.
    pub fn fail_requests(&mut self, id: LinkId, cause: &Error) {
        let link = &mut self.station.links[id];
        link.outflow.end();
        let awaiting = std::mem::take(&mut link.awaiting);
        let writing = link.writing.take();
        let started: Vec<u32> = writing.into_iter().chain(link.fetched.drain(..)).collect();
        let queued = std::mem::take(&mut link.queued);
        let mut announced = Vec::new();
        if link.requests > awaiting.len() + started.len() + queued.len() {
            let requests = self.station.requests.iter();
            let waiting =
                requests.filter(|(_, request)| request.link == id && request.awaits_fetch());
            announced
                .extend(waiting.map(|(slot, _)| slot as u32).filter(|&slot| Some(slot) != writing));
        }
        let later = started.into_iter().chain(queued).map(Awaited::Request);
        for request in announced.into_iter().map(Awaited::Request).chain(awaiting).chain(later) {
            self.finish_awaited(id, request, Err(cause.clone()));
        }
    }

    /// Cancels a request that has not started.
    pub fn cancel_request(&mut self, context: Context) -> bool {
        let station = &mut *self.station;
        let mut named =
            station.requests.iter().filter(|(_, request)| request.report.context == context);
        let found = named.find_map(|(slot, request)| {
            let link = &mut station.links[request.link];
            let place = link.queued.iter().position(|&queued| queued as usize == slot)?;
            link.credit.add(request.cost);
            link.queued.remove(place)
        });
        found.inspect(|&slot| self.finish_request(slot, Err(Errno::ECANCELED.into()))).is_some()
    }
}

//! A byte stream over one connected endpoint: frames and their credits.
//!
//! A frame is sent only into a receive that the peer is known to have posted. It spends its credit
//! when its first byte is taken, so whatever was taken can leave without another word from the peer.

use std::collections::VecDeque;

use weft_api::{Endpoint, Errno, Error, Flags, PeerId, Result};
use weft_connect::peer_left;
use weft_lower::{Completed, LowerEndpoint, Transmitted};
use weft_transport::{LinkId, SharedBytes, Sink};
use zerocopy::IntoBytes;

use crate::confirmations::Confirmations;
use crate::direct::{Read, Reads};
use crate::lower::Limits;
use crate::wire::{HEADER_LEN, Header, Terms, violation};

/// A frame that is being filled, or waits to be posted.
#[derive(Clone, Copy)]
struct Frame {
    slot: usize,
    len: usize,
    /// The credits that it has spent.
    cost: u16,
    /// The length up to which it may still grow.
    limit: usize,
}

pub struct Connection {
    /// First, so that the endpoint closes before the reads let go of their memory.
    slots: LowerEndpoint,
    reads: Reads,
    /// Why it cannot go on.
    fault: Option<Error>,
    /// Whether a frame has come or gone since the last probe was due.
    used: bool,

    window: u16,
    /// Receives in the order of posting, which is the order of the stream.
    posted: VecDeque<usize>,
    /// The slots of frames that wait to be delivered. Each holds one of the peer's credits.
    arrived: VecDeque<usize>,
    /// Credits that the peer has yet to get back.
    owed: u16,

    credits: u16,
    peer_window: u16,
    longest_frame: usize,
    /// Frames yet to be posted. The last may still grow.
    outgoing: VecDeque<Frame>,
    pub confirmations: Confirmations,
}

impl Connection {
    /// Posts the receives. Nothing can be sent until [`agree`](Self::agree).
    pub fn new(slots: LowerEndpoint, limits: Limits) -> Self {
        let Limits { window, slots: layout, sent_is_acknowledged } = limits;
        let mut connection = Self {
            slots,
            reads: Reads::new(layout.reads),
            fault: None,
            used: false,
            window,
            posted: VecDeque::with_capacity(layout.receives),
            arrived: VecDeque::with_capacity(layout.receives),
            owed: 0,
            credits: 0,
            peer_window: 0,
            longest_frame: layout.capacity,
            outgoing: VecDeque::with_capacity(layout.sends),
            confirmations: Confirmations::new(window.into(), sent_is_acknowledged),
        };
        connection.post_receives();
        connection
    }

    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.slots.transmits.endpoint()
    }

    /// Takes the peer's window and frame size.
    pub fn agree(&mut self, theirs: &Terms) {
        (self.credits, self.peer_window) = (theirs.window(), theirs.window());
        self.longest_frame = self.longest_frame.min(theirs.frame_len());
    }

    #[inline]
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    /// Keeps the first cause.
    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.fault.get_or_insert(cause);
    }

    /// Fails with a cause that says more than that of the cancelled receives, which may come first.
    pub fn replace_fault(&mut self, cause: Error) {
        self.fault = Some(cause);
    }

    /// Closes the endpoint after a fault. Its last completions may yet be in the queue.
    pub fn disconnect(&mut self) {
        debug_assert!(self.fault.is_some(), "a sound connection was disconnected");
        self.outgoing.clear();
        self.slots.close();
    }

    pub fn is_disconnected(&self) -> bool {
        self.endpoint().is_err()
    }

    #[inline]
    fn post_receives(&mut self) {
        if let Err(error) = self.slots.receives.post(|slot| self.posted.push_back(slot)) {
            self.fail(error.during("posting a receive"));
        }
    }

    /// An operation has ended below.
    #[inline]
    pub fn complete(&mut self, completed: Completed) {
        let report = match self.slots.receives.complete(completed) {
            Ok((slot, report)) => {
                if report.failure().is_some() {
                    // Nothing after a gap may be delivered.
                    let gap = self.posted.iter().position(|&other| other == slot);
                    self.posted.truncate(gap.unwrap_or(usize::MAX));
                } else if let Err(error) = self.collect() {
                    self.posted.clear();
                    self.fail(error);
                }
                report
            }
            Err(completed) => match self.slots.transmits.complete(completed) {
                Ok((Transmitted::Read(number), report)) => {
                    return self.reads.complete(number, report.outcome());
                }
                Ok((Transmitted::Send(slot), report)) => {
                    if report.failure().is_none() {
                        self.confirmations.note_completed(slot);
                    }
                    report
                }
                Err(completed) => completed.into_report(),
            },
        };
        match report.outcome() {
            Ok(()) => {}
            Err(error) if error.errno() == Errno::ECANCELED => self.fail(peer_left()),
            Err(error) => self.fail(error),
        }
    }

    /// Takes the credits of the frames whose turn has come, and queues those that carry bytes.
    #[inline]
    fn collect(&mut self) -> Result<()> {
        while let Some(&slot) = self.posted.front()
            && let Some(frame) = self.slots.receives.received(slot)
        {
            self.posted.pop_front();
            self.used = true;
            let (header, rest) = Header::decode(frame)?;
            let (returned, cost) = (header.credits.get(), header.cost.get());
            self.credits = (self.credits.checked_add(returned))
                .filter(|&credits| credits <= self.peer_window)
                .ok_or_else(|| violation("more credits than it owed"))?;
            if returned > 0 {
                self.confirmations.note_credits(returned);
            }
            // Otherwise a peer could keep us reading for ever.
            if (cost, returned) == (0, 0) || self.held() + usize::from(cost) > self.window.into() {
                return Err(violation("a frame that it had no credit for"));
            }
            if rest.is_empty() { self.recycle(slot, cost) } else { self.arrived.push_back(slot) }
        }
        Ok(())
    }

    /// How many of the peer's credits are with us.
    #[inline]
    fn held(&self) -> usize {
        usize::from(self.owed) + self.arrived.len()
    }

    #[inline]
    fn recycle(&mut self, slot: usize, cost: u16) {
        self.slots.receives.recycle(slot);
        // After a fault, a new receive could be filled with what follows a gap.
        if self.fault.is_none() {
            self.post_receives();
            self.owed += cost;
        }
    }

    /// Lends the bytes of the next frame.
    #[inline]
    pub fn take_input<T>(&mut self, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let slot = self.arrived.pop_front()?;
        let result = consume(&self.slots.receives.received(slot)?[HEADER_LEN..]);
        self.recycle(slot, 1);
        Some(result)
    }

    pub fn discard_input(&mut self) {
        while self.take_input(|_| ()).is_some() {}
    }

    /// Whether bytes or finished reads wait for [`deliver`](Self::deliver).
    #[inline]
    pub fn has_deliveries(&self) -> bool {
        !self.arrived.is_empty() || self.reads.has_finished()
    }

    #[inline]
    pub fn deliver(&mut self, id: LinkId, sink: &mut dyn Sink) {
        while self.take_input(|bytes| sink.receive(id, bytes)).is_some() {}
        for (ticket, outcome) in self.reads.take_finished() {
            sink.fetched(id, ticket, outcome);
        }
    }

    /// Copies as much as there are credits and buffers for, and says how much that was.
    #[inline]
    pub fn append(&mut self, bytes: SharedBytes<'_>) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() {
            let Some(frame) = self.outgoing.back_mut().filter(|frame| frame.len < frame.limit)
            else {
                // The last credit is kept for a probe.
                if self.credits > 1 && self.begin_frame(1) {
                    continue;
                }
                break;
            };
            let room = &mut self.slots.transmits.buffer(frame.slot, frame.limit)[frame.len..];
            let len = rest.copy_to(room);
            (frame.len, rest) = (frame.len + len, rest.skip(len));
        }
        let taken = bytes.len() - rest.len();
        self.confirmations.note_taken(taken);
        taken
    }

    #[inline]
    fn begin_frame(&mut self, cost: u16) -> bool {
        if self.credits < cost || self.fault.is_some() {
            return false;
        }
        let Some(slot) = self.slots.transmits.claim() else { return false };
        self.credits -= cost;
        let limit = if cost > 0 { self.longest_frame } else { HEADER_LEN };
        self.outgoing.push_back(Frame { slot, len: HEADER_LEN, cost, limit });
        true
    }

    /// Sends a greeting, in a frame of its own.
    pub fn send_greeting(&mut self, greeting: &[u8]) {
        self.append(greeting.into());
        if let Some(frame) = self.outgoing.back_mut() {
            frame.limit = frame.len;
        }
        self.transmit();
    }

    #[inline]
    pub fn has_whole_frame(&self) -> bool {
        self.outgoing.len() > 1
    }

    /// Sends an empty frame on an idle connection: RDMA notices a lost peer only when it sends.
    pub fn probe(&mut self) {
        if !std::mem::take(&mut self.used) {
            self.begin_frame(1);
        }
    }

    /// Begins a last frame, whose credits tell the peer what has arrived here.
    pub fn acknowledge(&mut self) {
        if self.owed > 0 && self.outgoing.is_empty() {
            self.begin_frame(1);
        }
    }

    /// Posts what waits: frames, a query, credits that have become urgent, and reads.
    #[inline]
    pub fn transmit(&mut self) {
        if self.confirmations.needs_query() && self.outgoing.is_empty() {
            self.begin_frame(1);
        }
        let frees_probe = self.owed > 0 && self.held() == self.window.into();
        if self.outgoing.is_empty() && (self.owed >= self.window.div_ceil(2) || frees_probe) {
            self.begin_frame(0);
        }
        while let Some(&frame) = self.outgoing.front()
            && self.post_frame(frame)
        {
            self.outgoing.pop_front();
            (self.owed, self.used) = (0, true);
        }
        self.post_reads();
    }

    #[inline]
    fn post_frame(&mut self, frame: Frame) -> bool {
        let header = Header { credits: self.owed.into(), cost: frame.cost.into() };
        let slots = &mut self.slots.transmits;
        slots.buffer(frame.slot, HEADER_LEN).copy_from_slice(header.as_bytes());
        let mut flags = if self.outgoing.len() > 1 { Flags::MORE } else { Flags::empty() };
        let (spends, len) = (frame.cost > 0, frame.len - HEADER_LEN);
        if len == 0 && spends && self.confirmations.has_use_for_query() {
            flags |= Flags::TRANSMIT_COMPLETE;
        }
        let outcome = slots.post(frame.slot, frame.len, PeerId::ANY, flags);
        if outcome.is_ok() && spends {
            self.confirmations.note_posted(frame.slot, len);
        }
        self.was_accepted(outcome)
    }

    #[inline]
    fn was_accepted(&mut self, outcome: Result<()>) -> bool {
        match outcome {
            Ok(()) => return true,
            Err(error) if error.errno() == Errno::EAGAIN => {}
            Err(error) if error.errno() == Errno::ENOTCONN => self.fail(peer_left()),
            Err(error) => self.fail(error),
        }
        false
    }

    pub fn start_read(&mut self, read: Read) {
        self.reads.push(read);
        self.post_reads();
    }

    #[inline]
    fn post_reads(&mut self) {
        // SAFETY: `abort_reads` checks that the endpoint is closed, and `slots` is dropped first.
        let outcome = unsafe { self.reads.post(&mut self.slots.transmits) };
        self.was_accepted(outcome);
    }

    pub fn is_reading(&self) -> bool {
        self.reads.are_under_way()
    }

    /// Fails the reads that a disconnected connection has left.
    pub fn abort_reads(&mut self) {
        assert!(self.is_disconnected(), "the device could still write to their buffers");
        self.reads.abort();
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether all that was taken has left, or never will.
    pub fn is_drained(&self) -> bool {
        self.fault.is_some() || self.confirmations.are_all_sent()
    }

    /// Whether the peer has acknowledged all that was taken, and no send is left.
    pub fn is_settled(&self) -> bool {
        self.confirmations.unacknowledged() == 0 && self.slots.transmits.is_idle()
    }
}

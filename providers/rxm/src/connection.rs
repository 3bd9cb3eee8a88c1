//! A byte stream over one connected endpoint: frames, credits and RMA reads.
//!
//! A frame is sent only into a receive that the peer is known to have posted. It spends its credit
//! when its first byte is taken, so whatever was taken can leave without another word from the peer.

use std::collections::VecDeque;
use std::sync::Arc;

use weft_api::{
    Buffers, Descriptor, Endpoint, Errno, Error, Flags, MemoryRegion, Message, PeerId,
    RemoteSegment, Result, Rma, Segment,
};
use weft_transport::Ticket;
use zerocopy::IntoBytes;

use crate::lower::Shape;
use crate::slots::Slots;
use crate::wire::{HEADER_LEN, Header, Terms, violation};

#[derive(Clone, Copy)]
struct Frame {
    slot: usize,
    len: usize,
    /// The credits that it has spent.
    cost: u16,
    /// The length up to which it may still grow.
    limit: usize,
}

/// A direct transfer.
pub struct Read {
    pub ticket: Ticket,
    pub into: Segment,
    pub region: Option<Arc<dyn MemoryRegion>>,
    pub from: RemoteSegment,
}

pub struct Connection {
    /// First, so that it lets go of all memory before that is freed. `None` once it is severed.
    endpoint: Option<Arc<dyn Endpoint>>,
    slots: Slots,
    shape: Shape,
    /// Why it cannot go on.
    pub fault: Option<Error>,
    /// Whether a frame has come or gone since the last look for signs of life.
    used: bool,

    /// Receives in the order of posting, which is the order of the stream.
    posted: VecDeque<usize>,
    /// For each receive that has completed ahead of its turn, the length.
    lengths: Box<[Option<usize>]>,
    arrived: VecDeque<Frame>,
    owed: u16,

    credits: u16,
    peer_window: u16,
    longest_frame: usize,
    free: Vec<usize>,
    /// Frames yet to be posted. The last may still grow.
    outgoing: VecDeque<Frame>,

    waiting_reads: VecDeque<Read>,
    reads: Box<[Option<Read>]>,
    pub finished_reads: Vec<(Ticket, Result<()>)>,
}

impl Connection {
    /// Posts the receives. Nothing can be sent until [`agree`](Self::agree).
    pub fn new(endpoint: Arc<dyn Endpoint>, slots: Slots, shape: Shape) -> Self {
        let mut connection = Self {
            endpoint: Some(endpoint),
            slots,
            shape,
            fault: None,
            used: false,
            posted: VecDeque::with_capacity(shape.receives),
            lengths: vec![None; shape.receives].into(),
            arrived: VecDeque::with_capacity(shape.receives),
            owed: 0,
            credits: 0,
            peer_window: 0,
            longest_frame: 0,
            free: (shape.receives..shape.receives + shape.sends).rev().collect(),
            outgoing: VecDeque::with_capacity(shape.sends),
            waiting_reads: VecDeque::new(),
            reads: (0..shape.reads).map(|_| None).collect(),
            finished_reads: Vec::new(),
        };
        (0..shape.receives).for_each(|slot| connection.post_receive(slot));
        connection
    }

    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.endpoint.as_deref().ok_or(Errno::ENOTCONN.into())
    }

    pub fn agree(&mut self, theirs: &Terms) {
        (self.credits, self.peer_window) = (theirs.window(), theirs.window());
        self.longest_frame = theirs.frame_len().min(self.shape.frame_len);
    }

    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.fault.get_or_insert(cause);
    }

    /// Closes the endpoint. Its last completions may yet be in the queue.
    pub fn sever(&mut self) {
        self.outgoing.clear();
        self.endpoint = None;
    }

    pub fn is_severed(&self) -> bool {
        self.endpoint.is_none()
    }

    /// Fails the reads that a severed connection has left.
    pub fn abort_reads(&mut self) {
        let left =
            self.reads.iter_mut().filter_map(Option::take).chain(self.waiting_reads.drain(..));
        self.finished_reads.extend(left.map(|read| (read.ticket, Err(Errno::ECANCELED.into()))));
    }

    #[inline]
    fn post_receive(&mut self, slot: usize) {
        let Some(endpoint) = &self.endpoint else { return };
        let segments = [self.slots.segment(slot, self.shape.frame_len)];
        let buffers = Buffers { segments: &segments, descriptors: &[self.slots.descriptor] };
        let message = Message::new(buffers, PeerId::ANY, self.slots.context(slot));
        // SAFETY: the slot is left alone until it completes, and outlives the endpoint.
        match unsafe { endpoint.recv(&Message { flags: Flags::COMPLETION, ..message }) } {
            Ok(()) => self.posted.push_back(slot),
            Err(error) => self.fail(error.during("posting a receive")),
        }
    }

    /// An operation has ended below; for a receive, with this many bytes.
    #[inline]
    pub fn completed(&mut self, slot: usize, outcome: Result<usize>) {
        let Shape { receives, sends, .. } = self.shape;
        if let Some(read) = slot.checked_sub(receives + sends) {
            let ticket = self.reads[read].take().map(|read| read.ticket);
            return self.finished_reads.extend(ticket.map(|ticket| (ticket, outcome.map(drop))));
        }
        match outcome {
            Ok(len) if slot < receives => {
                self.lengths[slot] = Some(len.min(self.shape.frame_len));
                if let Err(error) = self.collect() {
                    // Nothing after a gap may be delivered.
                    self.posted.clear();
                    self.fail(error);
                }
            }
            Ok(_) => self.free.push(slot),
            Err(error) if error.errno() == Errno::ECANCELED => self.fail(Errno::ECONNRESET.into()),
            Err(error) => self.fail(error),
        }
    }

    /// Takes the credits of the frames whose turn has come, and queues those that carry more.
    #[inline]
    fn collect(&mut self) -> Result<()> {
        while let Some(&slot) = self.posted.front()
            && let Some(len) = self.lengths[slot].take()
        {
            self.posted.pop_front();
            self.used = true;
            // SAFETY: its receive has completed.
            let (header, rest) = Header::decode(unsafe { self.slots.bytes(slot, len) })?;
            let credits = self.credits.checked_add(header.credits.get());
            self.credits = credits
                .filter(|&credits| credits <= self.peer_window)
                .ok_or_else(|| violation("more credits than it owed"))?;
            let is_empty = rest.is_empty();
            // Otherwise a peer could keep us reading for ever.
            if (header.cost.get(), header.credits.get()) == (0, 0)
                || self.held() + usize::from(header.cost.get()) > self.shape.window.into()
            {
                return Err(violation("a frame that it had no credit for"));
            }
            let frame = Frame { slot, len, cost: header.cost.get(), limit: len };
            if is_empty { self.recycle(frame) } else { self.arrived.push_back(frame) }
        }
        Ok(())
    }

    /// How many of the peer's credits are with us.
    #[inline]
    fn held(&self) -> usize {
        usize::from(self.owed) + self.arrived.len()
    }

    #[inline]
    fn recycle(&mut self, frame: Frame) {
        self.post_receive(frame.slot);
        self.owed += frame.cost;
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// Lends the bytes of the next frame.
    #[inline]
    pub fn take_input<T>(&mut self, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let frame = self.arrived.pop_front()?;
        // SAFETY: its receive has completed, and is posted again only below.
        let result = consume(&unsafe { self.slots.bytes(frame.slot, frame.len) }[HEADER_LEN..]);
        self.recycle(frame);
        Some(result)
    }

    /// Copies as much as there are credits and buffers for, and says how much that was.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> usize {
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
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(frame.limit - frame.len));
            // SAFETY: an outgoing frame has not been posted.
            let buffer = unsafe { self.slots.bytes(frame.slot, frame.len + piece.len()) };
            buffer[frame.len..].copy_from_slice(piece);
            frame.len += piece.len();
        }
        bytes.len() - rest.len()
    }

    #[inline]
    fn begin_frame(&mut self, cost: u16) -> bool {
        if self.credits < cost || self.fault.is_some() {
            return false;
        }
        let Some(slot) = self.free.pop() else { return false };
        self.credits -= cost;
        let limit = if cost > 0 { self.longest_frame } else { HEADER_LEN };
        self.outgoing.push_back(Frame { slot, len: HEADER_LEN, cost, limit });
        true
    }

    /// Has the next bytes start a new frame.
    pub fn seal(&mut self) {
        if let Some(frame) = self.outgoing.back_mut() {
            frame.limit = frame.len;
        }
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

    /// Posts what waits: frames, credits that have become urgent, and reads.
    #[inline]
    pub fn pump(&mut self) {
        let window = self.shape.window;
        let frees_probe = self.owed > 0 && self.held() == window.into();
        if self.outgoing.is_empty() && (self.owed >= window.div_ceil(2) || frees_probe) {
            self.begin_frame(0);
        }
        while let Some(&frame) = self.outgoing.front()
            && self.post_frame(frame)
        {
            self.outgoing.pop_front();
            (self.owed, self.used) = (0, true);
        }
        if !self.waiting_reads.is_empty() {
            self.post_reads();
        }
    }

    #[inline]
    fn post_frame(&mut self, frame: Frame) -> bool {
        let Some(endpoint) = &self.endpoint else { return false };
        let header = Header { credits: self.owed.into(), cost: frame.cost.into() };
        // SAFETY: an outgoing frame has not been posted.
        unsafe { self.slots.bytes(frame.slot, HEADER_LEN) }.copy_from_slice(header.as_bytes());
        let segments = [self.slots.segment(frame.slot, frame.len)];
        let buffers = Buffers { segments: &segments, descriptors: &[self.slots.descriptor] };
        let mut message = Message::new(buffers, PeerId::ANY, self.slots.context(frame.slot));
        message.flags = Flags::COMPLETION;
        message.flags.set(Flags::MORE, self.outgoing.len() > 1);
        // SAFETY: the slot is left alone until it completes, and outlives the endpoint.
        let outcome = unsafe { endpoint.send(&message) };
        self.was_accepted(outcome)
    }

    #[inline]
    fn was_accepted(&mut self, outcome: Result<()>) -> bool {
        match outcome {
            Ok(()) => return true,
            Err(error) if error.errno() == Errno::EAGAIN => {}
            Err(error) if error.errno() == Errno::ENOTCONN => self.fail(Errno::ECONNRESET.into()),
            Err(error) => self.fail(error),
        }
        false
    }

    /// # Safety
    /// The memory stays writable until the read is among the finished ones, or this is dropped.
    pub unsafe fn start_read(&mut self, read: Read) {
        self.waiting_reads.push_back(read);
        self.post_reads();
    }

    fn post_reads(&mut self) {
        while let Some(read) = self.waiting_reads.front()
            && let Some(index) = self.reads.iter().position(Option::is_none)
            && let Some(endpoint) = &self.endpoint
        {
            let descriptor =
                read.region.as_ref().map_or(Descriptor(0), |region| region.descriptor());
            let rma = Rma {
                buffers: Buffers { segments: &[read.into], descriptors: &[descriptor] },
                peer: PeerId::ANY,
                remote: &[read.from],
                data: 0,
                context: self.slots.context(self.shape.receives + self.shape.sends + index),
                flags: Flags::COMPLETION,
            };
            // SAFETY: the promise of `start_read`; the region is kept until the read ends.
            let outcome = unsafe { endpoint.read(&rma) };
            if !self.was_accepted(outcome) {
                return;
            }
            self.reads[index] = self.waiting_reads.pop_front();
        }
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether all that was taken has left, or never will.
    pub fn is_drained(&self) -> bool {
        self.fault.is_some() || self.free.len() == self.shape.sends
    }
}

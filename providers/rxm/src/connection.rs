//! A byte stream over one connected endpoint: frames and their credits.
//!
//! A frame is sent only with a credit from the peer. It spends that when its first byte is taken, so
//! whatever was taken can leave without another word from the peer.

use std::collections::VecDeque;

use weft_api::{Endpoint, Errno, Error, Flags, Info, PeerId, Result, Token};
use weft_connect::peer_left;
use weft_lower::{BareEndpoint, Returned};
use weft_transport::{LinkId, SharedBytes, Sink};
use zerocopy::IntoBytes;

use crate::buffers::Buffers;
use crate::confirmations::Confirmations;
use crate::lower::Lower;
use crate::wire::{HEADER_LEN, Header, Label, Terms, violation};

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

/// It has slots of the endpoint's [`Buffers`], which every call must be given, until it is
/// [released](Self::release).
pub struct Connection {
    /// `None` once it is disconnected.
    endpoint: Option<BareEndpoint>,
    /// Why it cannot go on.
    fault: Option<Error>,
    /// Whether a frame has come or gone since the last probe was due.
    used: bool,

    label: Label,
    window: u16,
    /// The slots that it receives into, unless they come from the shared context.
    receives: Vec<usize>,
    /// Receives in the order of the stream: of their posting, or of their taking from that context.
    posted: VecDeque<usize>,
    /// Whether the stream has a gap, after which nothing may be delivered.
    has_gap: bool,
    /// The slots of frames that wait to be delivered. Each holds one of the peer's credits.
    arrived: VecDeque<usize>,
    /// Credits that the peer has yet to get back.
    owed: u16,

    peer_label: Label,
    credits: u16,
    peer_window: u16,
    longest_frame: usize,
    /// The slot that it can always send from, and whether that is in use.
    kept: (usize, bool),
    borrowed: Vec<usize>,
    /// Frames yet to be posted. The last may still grow.
    outgoing: VecDeque<Frame>,
    pub confirmations: Confirmations,
}

impl Connection {
    /// Opens an endpoint, and posts its receives. Nothing can be sent until [`agree`](Self::agree).
    pub fn open(
        (info, token): (Info, Token),
        ours: &Terms,
        lower: &Lower,
        buffers: &mut Buffers,
    ) -> Result<Self> {
        let (window, limits) = (ours.window(), lower.limits());
        let endpoint = lower.endpoint(info, token, buffers.queues(window))?;
        let (kept, receives) = buffers.join(window)?;
        let mut connection = Self {
            endpoint: Some(endpoint),
            fault: None,
            used: false,
            label: ours.label(),
            window,
            posted: VecDeque::with_capacity(receives.len()),
            receives,
            has_gap: false,
            arrived: VecDeque::with_capacity(window.into()),
            owed: 0,
            peer_label: Label::default(),
            credits: 0,
            peer_window: 0,
            longest_frame: limits.capacity,
            kept: (kept, false),
            borrowed: Vec::with_capacity(limits.sends),
            outgoing: VecDeque::with_capacity(limits.sends),
            confirmations: Confirmations::new(window.into(), limits.is_infiniband),
        };
        for index in 0..connection.receives.len() {
            connection.post_receive(connection.receives[index], buffers);
        }
        Ok(connection)
    }

    /// Gives its slots back, and returns its fault.
    ///
    /// # Safety
    /// Its last completions have left the queue since it was [disconnected](Self::disconnect).
    pub unsafe fn release(mut self, buffers: &mut Buffers) -> Option<Error> {
        assert!(self.is_disconnected(), "the device could still reach its slots");
        self.discard_input(buffers);
        let own = self.receives.into_iter().chain([self.kept.0]);
        // SAFETY: the caller's promise.
        unsafe { buffers.leave(self.window, own, &self.borrowed) };
        self.fault
    }

    #[inline]
    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.endpoint.as_deref().ok_or_else(|| Errno::ENOTCONN.into())
    }

    /// Takes the peer's window and frame size.
    pub fn agree(&mut self, theirs: &Terms) {
        (self.credits, self.peer_window) = (theirs.window(), theirs.window());
        self.longest_frame = self.longest_frame.min(theirs.frame_len());
        self.peer_label = theirs.label();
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

    /// Keeps the endpoint's closing from waiting for the peer, where the provider can.
    pub fn evict(&self) {
        self.endpoint.iter().for_each(|it| _ = it.evict(PeerId::ANY));
    }

    /// Closes the endpoint after a fault. Its last completions may yet be in the queue.
    pub fn disconnect(&mut self) {
        debug_assert!(self.fault.is_some(), "a sound connection was disconnected");
        self.outgoing.clear();
        self.endpoint = None;
    }

    pub fn is_disconnected(&self) -> bool {
        self.endpoint.is_none()
    }

    #[inline]
    fn post_receive(&mut self, slot: usize, buffers: &mut Buffers) {
        let user = self.label.link().0;
        // SAFETY: connections are closed before their buffers are dropped.
        match self.endpoint().and_then(|it| unsafe { buffers.pool.receive(slot, it, user) }) {
            Ok(()) => self.posted.push_back(slot),
            Err(error) => self.fail(error.during("posting a receive")),
        }
    }

    /// One of its own sends or receives has ended below.
    #[inline]
    pub fn complete(&mut self, returned: Returned, buffers: &mut Buffers) {
        let Returned { slot, is_receive, report, .. } = returned;
        let outcome = report.outcome();
        match (is_receive, outcome.is_ok()) {
            (true, true) => self.collect(buffers),
            (true, false) => {
                let gap = self.posted.iter().position(|&other| other == slot);
                self.posted.truncate(gap.unwrap_or(usize::MAX));
            }
            (false, is_sent) => {
                if is_sent {
                    self.confirmations.note_completed(slot);
                }
                self.free_send_slot(slot, buffers);
            }
        }
        match outcome {
            Ok(()) => {}
            Err(error) if error.errno() == Errno::ECANCELED => self.fail(peer_left()),
            Err(error) => self.fail(error),
        }
    }

    /// Takes a frame from the shared context, if it bears this connection's label.
    #[inline]
    pub fn accept_shared(&mut self, slot: usize, label: Label, buffers: &mut Buffers) -> bool {
        let is_ours = label == self.label && !self.has_gap;
        if is_ours {
            self.posted.push_back(slot);
            self.collect(buffers);
        }
        is_ours
    }

    /// Takes the credits of the frames whose turn has come, and queues those that carry bytes.
    #[inline]
    fn collect(&mut self, buffers: &mut Buffers) {
        while let Some(&slot) = self.posted.front()
            && let Some(frame) = buffers.pool.received(slot)
        {
            self.posted.pop_front();
            self.used = true;
            match self.take_credits(frame) {
                Ok(_) if frame.len() > HEADER_LEN => self.arrived.push_back(slot),
                Ok(cost) => self.recycle(slot, cost, buffers),
                Err(error) => {
                    self.fail(error);
                    self.posted.clear();
                    self.has_gap = true;
                    self.recycle(slot, 0, buffers);
                }
            }
        }
    }

    /// Returns what the frame has spent.
    #[inline]
    fn take_credits(&mut self, frame: &[u8]) -> Result<u16> {
        let (header, _) = Header::decode(frame)?;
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
        Ok(cost)
    }

    /// How many of the peer's credits are with us.
    #[inline]
    fn held(&self) -> usize {
        usize::from(self.owed) + self.arrived.len()
    }

    #[inline]
    fn recycle(&mut self, slot: usize, cost: u16, buffers: &mut Buffers) {
        if self.receives.is_empty() {
            buffers.recycle_shared(slot);
        } else if self.fault.is_none() {
            // After a fault, a new receive could be filled with what follows a gap.
            self.post_receive(slot, buffers);
        }
        if self.fault.is_none() {
            self.owed += cost;
        }
    }

    /// Lends the bytes of the next frame.
    #[inline]
    pub fn take_input<T>(
        &mut self,
        buffers: &mut Buffers,
        consume: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let slot = self.arrived.pop_front()?;
        let result = consume(&buffers.pool.received(slot)?[HEADER_LEN..]);
        self.recycle(slot, 1, buffers);
        Some(result)
    }

    pub fn discard_input(&mut self, buffers: &mut Buffers) {
        while self.take_input(buffers, |_| ()).is_some() {}
    }

    /// Whether bytes wait for [`deliver`](Self::deliver).
    #[inline]
    pub fn has_deliveries(&self) -> bool {
        !self.arrived.is_empty()
    }

    #[inline]
    pub fn deliver(&mut self, id: LinkId, sink: &mut dyn Sink, buffers: &mut Buffers) {
        while self.take_input(buffers, |bytes| sink.receive(id, bytes)).is_some() {}
    }

    /// Copies as much as there are credits and buffers for, and says how much that was.
    #[inline]
    pub fn append(&mut self, bytes: SharedBytes<'_>, buffers: &mut Buffers) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() {
            let Some(frame) = self.outgoing.back_mut().filter(|frame| frame.len < frame.limit)
            else {
                // The last credit is kept for a probe.
                if self.credits > 1 && self.begin_frame(1, buffers) {
                    continue;
                }
                break;
            };
            let room = &mut buffers.pool.buffer(frame.slot, frame.limit)[frame.len..];
            let len = rest.copy_to(room);
            (frame.len, rest) = (frame.len + len, rest.skip(len));
        }
        let taken = bytes.len() - rest.len();
        self.confirmations.note_taken(taken);
        taken
    }

    /// If there is none, a send of its own is under way, whose end will free one.
    #[inline]
    fn claim_send_slot(&mut self, buffers: &mut Buffers) -> Option<usize> {
        if !std::mem::replace(&mut self.kept.1, true) {
            return Some(self.kept.0);
        }
        buffers.borrow(self.borrowed.len()).inspect(|&slot| self.borrowed.push(slot))
    }

    #[inline]
    fn free_send_slot(&mut self, slot: usize, buffers: &mut Buffers) {
        match self.borrowed.iter().position(|&other| other == slot) {
            Some(index) => buffers.give_back(self.borrowed.swap_remove(index)),
            None => self.kept.1 = false,
        }
    }

    #[inline]
    fn begin_frame(&mut self, cost: u16, buffers: &mut Buffers) -> bool {
        if self.credits < cost || self.fault.is_some() {
            return false;
        }
        let Some(slot) = self.claim_send_slot(buffers) else { return false };
        self.credits -= cost;
        let limit = if cost > 0 { self.longest_frame } else { HEADER_LEN };
        self.outgoing.push_back(Frame { slot, len: HEADER_LEN, cost, limit });
        true
    }

    /// Sends a greeting, in a frame of its own.
    pub fn send_greeting(&mut self, greeting: &[u8], buffers: &mut Buffers) {
        self.append(greeting.into(), buffers);
        if let Some(frame) = self.outgoing.back_mut() {
            frame.limit = frame.len;
        }
        self.transmit(buffers);
    }

    #[inline]
    pub fn has_whole_frame(&self) -> bool {
        self.outgoing.len() > 1
    }

    /// Sends an empty frame on an idle connection: RDMA notices a lost peer only when it sends.
    pub fn probe(&mut self, buffers: &mut Buffers) {
        if !std::mem::take(&mut self.used) {
            self.begin_frame(1, buffers);
        }
    }

    /// Begins a last frame, whose credits tell the peer what has arrived here.
    pub fn acknowledge(&mut self, buffers: &mut Buffers) {
        if self.owed > 0 && self.outgoing.is_empty() {
            self.begin_frame(1, buffers);
        }
    }

    /// Posts what waits: frames, a query, and credits that have become urgent.
    #[inline]
    pub fn transmit(&mut self, buffers: &mut Buffers) {
        if self.confirmations.needs_query() && self.outgoing.is_empty() {
            self.begin_frame(1, buffers);
        }
        let frees_probe = self.owed > 0 && self.held() == usize::from(self.window);
        if self.outgoing.is_empty() && (self.owed >= self.window.div_ceil(2) || frees_probe) {
            self.begin_frame(0, buffers);
        }
        self.post_frames(0, buffers);
    }

    /// Posts the frames that are full. The provider below may hold them until the last follows.
    #[inline]
    pub fn transmit_whole(&mut self, buffers: &mut Buffers) {
        self.post_frames(1, buffers);
    }

    #[inline]
    fn post_frames(&mut self, kept: usize, buffers: &mut Buffers) {
        while self.outgoing.len() > kept && self.post_frame(self.outgoing[0], buffers) {
            self.outgoing.pop_front();
            (self.owed, self.used) = (0, true);
        }
    }

    #[inline]
    fn post_frame(&mut self, frame: Frame, buffers: &mut Buffers) -> bool {
        let header =
            Header { credits: self.owed.into(), cost: frame.cost.into(), label: self.peer_label };
        buffers.pool.buffer(frame.slot, HEADER_LEN).copy_from_slice(header.as_bytes());
        let mut flags = if self.outgoing.len() > 1 { Flags::MORE } else { Flags::empty() };
        let (spends, len) = (frame.cost > 0, frame.len - HEADER_LEN);
        if len == 0 && spends && self.confirmations.has_use_for_query() {
            flags |= Flags::TRANSMIT_COMPLETE;
        }
        let (bytes, user) = ((frame.slot, frame.len), self.label.link().0);
        // SAFETY: connections are closed before their buffers are dropped.
        let outcome =
            self.endpoint().and_then(|it| unsafe { buffers.pool.send(bytes, it, flags, user) });
        if outcome.is_ok() && spends {
            self.confirmations.note_posted(frame.slot, len);
        }
        match outcome {
            Ok(()) => return true,
            Err(error) if error.errno() == Errno::EAGAIN => {}
            Err(error) if error.errno() == Errno::ENOTCONN => self.fail(peer_left()),
            Err(error) => self.fail(error),
        }
        false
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
        self.confirmations.unacknowledged() == 0 && !self.kept.1 && self.borrowed.is_empty()
    }
}

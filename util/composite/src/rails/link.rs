//! What the engine sees as a link: its subflows, and each direction's sequence numbers and credit.

use std::mem;

use weft_api::{Errno, Error, Result};

use super::frame::{BODY_LIMIT, HEADER, Hello, malformed};

/// The most bytes of data frames that may be undelivered, and so the most that wait for their turn.
const WINDOW: usize = 8 << 20;

#[derive(Default)]
pub struct StripedLink {
    /// What the peer's further subflows must show: random bits above the link's number.
    token: u64,
    /// The peer's hello, until our further subflows are dialled.
    hello: Option<Hello>,
    /// The main one first. There are none once it is aborted.
    subflows: Vec<usize>,
    /// The subflows that take stripes, and which of them had the last.
    usable: Vec<usize>,
    turn: usize,
    /// Why nothing more can be written.
    broken: Option<Error>,

    next_out: u32,
    /// Bytes sent for which no credit has come back.
    in_flight: usize,

    next_in: u32,
    /// Bytes delivered for which the peer has had no credit.
    owed: usize,
    /// Bytes in the reorder queues of its subflows.
    reordered: usize,
}

impl StripedLink {
    pub fn new(token: u64, main: usize) -> Self {
        Self { token, subflows: vec![main], usable: vec![main], ..Self::default() }
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Whether a subflow that shows this token may join.
    pub fn admits(&self, token: u64) -> bool {
        self.token == token && !self.is_broken()
    }

    pub fn subflows(&self) -> &[usize] {
        &self.subflows
    }

    pub fn main(&self) -> usize {
        self.subflows[0]
    }

    pub fn add_subflow(&mut self, subflow: usize) {
        self.subflows.push(subflow);
    }

    /// Drops a subflow that never took stripes.
    pub fn remove_subflow(&mut self, subflow: usize) {
        assert!(!self.is_usable(subflow), "stripes may have been lost with it");
        self.subflows.retain(|&other| other != subflow);
    }

    pub fn set_hello(&mut self, hello: Hello) {
        self.hello = Some(hello);
    }

    pub fn take_hello(&mut self) -> Option<Hello> {
        self.hello.take()
    }

    pub fn is_usable(&self, subflow: usize) -> bool {
        self.usable.contains(&subflow)
    }

    /// The peer has taken a subflow in.
    pub fn make_usable(&mut self, subflow: usize) {
        self.usable.push(subflow);
    }

    pub fn usable_count(&self) -> usize {
        self.usable.len()
    }

    /// The subflow whose turn it is to take a stripe.
    pub fn next_subflow(&mut self) -> usize {
        self.turn = (self.turn + 1) % self.usable.len();
        self.usable[self.turn]
    }

    /// Stops sending. Gives the first cause.
    pub fn stop(&mut self, cause: Error) -> Error {
        self.broken.get_or_insert(cause).clone()
    }

    /// Stops sending, and gives up its subflows.
    pub fn abort(&mut self, cause: Error) -> Vec<usize> {
        self.stop(cause);
        mem::take(&mut self.subflows)
    }

    /// The number of the next data frame, if there is credit for one of this length.
    pub fn next_frame(&self, len: usize) -> Option<u32> {
        (self.in_flight + HEADER + len <= WINDOW).then_some(self.next_out)
    }

    pub fn frame_sent(&mut self, len: usize) {
        self.next_out = self.next_out.wrapping_add(1);
        self.in_flight += HEADER + len;
    }

    pub fn lacks_credit(&self) -> bool {
        self.next_frame(BODY_LIMIT).is_none()
    }

    pub fn credit_arrived(&mut self, bytes: u32) -> Result<()> {
        self.in_flight = self.in_flight.checked_sub(bytes as usize).ok_or_else(malformed)?;
        Ok(())
    }

    /// The number of the data frame whose turn it is.
    pub fn expected(&self) -> u32 {
        self.next_in
    }

    /// Counts bytes for a reorder queue, whose frames' headers come to `header_bytes`.
    pub fn count_reordered(&mut self, len: usize, header_bytes: usize) -> Result<()> {
        self.reordered += len;
        if self.reordered + header_bytes > WINDOW {
            return Err(Errno::EPROTO.because("the peer sent more than its credit"));
        }
        Ok(())
    }

    /// Counts bytes of the expected frame as delivered.
    pub fn delivered(&mut self, len: usize, ends_frame: bool) {
        self.owed += len;
        if ends_frame {
            self.next_in = self.next_in.wrapping_add(1);
            self.owed += HEADER;
        }
    }

    /// The same for bytes out of a reorder queue.
    pub fn delivered_reordered(&mut self, len: usize, ends_frame: bool) {
        self.reordered -= len;
        self.delivered(len, ends_frame);
    }

    /// The credit to send now, if enough is owed.
    pub fn take_credit(&mut self) -> Option<u32> {
        (self.owed >= WINDOW / 16).then(|| mem::take(&mut self.owed) as u32)
    }
}

//! Datagrams read from a socket in batches, and handed out one by one.

use crate::socket::{self, Arrival, SLOT_BYTES, SLOTS, Socket};

pub struct ReceiveBatch {
    /// Only the pages that datagrams reach become resident.
    memory: Vec<u8>,
    arrivals: [Arrival; SLOTS],
    filled: usize,
    /// The slot, and the offset in it, of the next datagram.
    next: (usize, usize),
}

impl ReceiveBatch {
    pub fn new() -> Self {
        let memory = vec![0; SLOTS * SLOT_BYTES];
        Self { memory, arrivals: Default::default(), filled: 0, next: (0, 0) }
    }

    pub fn is_empty(&self) -> bool {
        self.next.0 == self.filled
    }

    /// Reads from the socket, unless datagrams are left.
    pub fn refill(&mut self, socket: &Socket) {
        if self.is_empty() {
            // After silence a datagram is likely alone, and asking for a second would delay it.
            let slots = if self.filled == 0 { 1 } else { SLOTS };
            self.filled = socket::receive(socket, &mut self.memory, &mut self.arrivals[..slots]);
            self.next = (0, 0);
        }
    }

    /// The next datagram, and its source.
    pub fn pop(&mut self) -> Option<(&[u8], &[u8])> {
        let (slot, start) = self.next;
        let arrival = self.arrivals[..self.filled].get(slot)?;
        let end = arrival.len.min(start + arrival.stride);
        self.next = if end == arrival.len { (slot + 1, 0) } else { (slot, end) };
        Some((&self.memory[slot * SLOT_BYTES..][start..end], arrival.source()))
    }
}

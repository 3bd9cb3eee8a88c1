//! Sends marked `FI_MORE`, gathered into a train that one system call carries.

use std::io::{self, ErrorKind, IoSlice};

use socket2::SockAddr;
use weft_api::{Context, Flags};

use crate::socket::{self, Socket};

/// The kernel's limits on one train: `UDP_MAX_SEGMENTS` at its lowest, and one IPv6 payload.
const MOST_DATAGRAMS: usize = 64;
const MOST_BYTES: usize = u16::MAX as usize - 48;

/// A send that has yet to be reported.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub context: Context,
    pub flags: Flags,
    pub len: usize,
}

#[derive(Default)]
pub struct Outbox {
    train: Vec<u8>,
    /// All have one length, but the last may be shorter.
    sends: Vec<Waiting>,
    to: Option<SockAddr>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    /// Whether a datagram this long can lead a train.
    pub fn can_lead(len: usize) -> bool {
        (1..=MOST_BYTES / 2).contains(&len)
    }

    /// Whether a datagram can join the train that waits.
    pub fn can_join(&self, to: &SockAddr, len: usize) -> bool {
        let (Some(first), Some(last)) = (self.sends.first(), self.sends.last()) else {
            return false;
        };
        last.len == first.len
            && (1..=first.len).contains(&len)
            && self.sends.len() < MOST_DATAGRAMS
            && self.train.len() + len <= MOST_BYTES
            && self.to.as_ref() == Some(to)
    }

    pub fn push(&mut self, to: &SockAddr, parts: &[IoSlice<'_>], send: Waiting) {
        if self.is_empty() {
            self.to = Some(to.clone());
        }
        parts.iter().for_each(|part| self.train.extend_from_slice(part));
        self.sends.push(send);
    }

    /// Sends as much as the socket has room for, and reports each send.
    pub fn flush(&mut self, socket: &Socket, mut report: impl FnMut(Waiting, io::Result<()>)) {
        let (Some(to), Some(first)) = (&self.to, self.sends.first()) else { return };
        let is_full = |outcome: &io::Result<()>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let whole = socket::send_train(socket, to, &self.train, first.len as u16);
        if is_full(&whole) {
            return;
        }
        let (mut count, mut bytes) = (0, 0);
        for &send in &self.sends {
            // Some routes cannot segment; and a real failure belongs to each datagram.
            let alone =
                || socket::send(socket, to, &[IoSlice::new(&self.train[bytes..][..send.len])]);
            let outcome = if whole.is_ok() { Ok(()) } else { alone() };
            if is_full(&outcome) {
                break;
            }
            report(send, outcome);
            (count, bytes) = (count + 1, bytes + send.len);
        }
        self.sends.drain(..count);
        self.train.drain(..bytes);
    }
}

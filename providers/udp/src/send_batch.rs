//! Sends marked `FI_MORE`, gathered into a batch that one system call carries (UDP GSO).

use std::io::{self, ErrorKind, IoSlice};

use socket2::SockAddr;
use weft_api::{Context, Flags};

use crate::socket::{self, Socket};

/// The kernel's limits on one batch: `UDP_MAX_SEGMENTS` at its lowest, and one IPv6 payload.
const MAX_DATAGRAMS: usize = 64;
const MAX_BYTES: usize = u16::MAX as usize - 48;

/// A send that has yet to be reported.
#[derive(Clone, Copy)]
pub struct PendingSend {
    pub context: Context,
    pub flags: Flags,
    pub len: usize,
}

#[derive(Default)]
pub struct SendBatch {
    bytes: Vec<u8>,
    /// All have one length, but the last may be shorter.
    sends: Vec<PendingSend>,
    to: Option<SockAddr>,
}

impl SendBatch {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    /// Whether a datagram this long can start a batch.
    pub fn can_start(len: usize) -> bool {
        (1..=MAX_BYTES / 2).contains(&len)
    }

    /// Whether a datagram can join the batch that waits.
    pub fn can_join(&self, to: &SockAddr, len: usize) -> bool {
        let (Some(first), Some(last)) = (self.sends.first(), self.sends.last()) else {
            return false;
        };
        last.len == first.len
            && (1..=first.len).contains(&len)
            && self.sends.len() < MAX_DATAGRAMS
            && self.bytes.len() + len <= MAX_BYTES
            && self.to.as_ref() == Some(to)
    }

    pub fn push(&mut self, to: &SockAddr, parts: &[IoSlice<'_>], send: PendingSend) {
        if self.is_empty() {
            self.to = Some(to.clone());
        }
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.sends.push(send);
    }

    /// Sends as much as the socket has room for, and reports each send.
    pub fn flush(&mut self, socket: &Socket, mut report: impl FnMut(PendingSend, io::Result<()>)) {
        let (Some(to), Some(first)) = (&self.to, self.sends.first()) else { return };
        let is_full = |outcome: &io::Result<()>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let whole = socket::send_segmented(socket, to, &self.bytes, first.len as u16);
        if is_full(&whole) {
            return;
        }
        let (mut count, mut offset) = (0, 0);
        for &send in &self.sends {
            // After a failure each datagram is sent alone: some routes cannot segment, and
            // each send needs an outcome of its own.
            let alone =
                || socket::send(socket, to, &[IoSlice::new(&self.bytes[offset..][..send.len])]);
            let outcome = if whole.is_ok() { Ok(()) } else { alone() };
            if is_full(&outcome) {
                break;
            }
            report(send, outcome);
            (count, offset) = (count + 1, offset + send.len);
        }
        self.sends.drain(..count);
        self.bytes.drain(..offset);
    }
}

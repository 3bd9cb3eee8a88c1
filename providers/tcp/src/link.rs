//! One open connection: its socket, and the output that waits for it.

use std::net::{Shutdown, SocketAddr};

use rustix::event::epoll::EventFlags;
use weft_api::{Error, Result};
use weft_connect::{Liveness, Policy, STOPPED_ANSWERING};
use weft_transport::{LinkId, SharedBytes, Sink};

use crate::keepalive::silence;
use crate::poller::Poller;
use crate::socket::Socket;

/// How much the first read asks for. It is little, since payload that it takes is copied twice.
const FIRST_READ: usize = (8 << 10) + 256;
/// How much is read beyond a long payload: only a head, since another is likely to follow.
const NEXT_HEAD: usize = 256;
/// A shorter payload is cheaper to copy than to give a system call of its own.
const SHORTEST_LANDING: usize = 4 << 10;
const READS_PER_TURN: usize = 8;

#[derive(Debug)]
pub struct Link {
    socket: Socket,
    peer: SocketAddr,
    /// Bytes taken but not yet given to the kernel. It has no memory while it is empty.
    held: Vec<u8>,
    /// How many bytes the kernel has been given.
    sent: u64,
    /// What was unacknowledged when it failed.
    lost: usize,
    /// The last burst in which it sent.
    burst: u64,
    /// Whether the last send was cut short, so that another would be in vain.
    full: bool,
    /// Whether the kernel keeps back a packet that is not full.
    corked: bool,
    /// The events for which progress watches it.
    interest: EventFlags,
    liveness: Liveness,
    /// Why it sends no more. It ends once its input is read.
    fault: Option<Error>,
}

impl Link {
    pub fn new(socket: Socket, peer: SocketAddr) -> Self {
        Self {
            socket,
            peer,
            held: Vec::new(),
            sent: 0,
            lost: 0,
            burst: 0,
            full: false,
            corked: false,
            interest: EventFlags::empty(),
            liveness: Liveness::default(),
            fault: None,
        }
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    #[inline]
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.full
    }

    /// There may be room again, so the next send is tried.
    #[inline]
    pub fn clear_full(&mut self) {
        self.full = false;
    }

    #[inline]
    pub fn is_corked(&self) -> bool {
        self.corked
    }

    #[inline]
    pub fn sent_in(&self, burst: u64) -> bool {
        self.burst == burst
    }

    #[inline]
    pub fn note_burst(&mut self, burst: u64) {
        self.burst = burst;
    }

    #[inline]
    pub fn held_len(&self) -> usize {
        self.held.len()
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Keeps bytes for a later send, in a buffer from `spare` if it has none.
    #[inline]
    pub fn hold(&mut self, head: &[u8], body: SharedBytes<'_>, spare: impl FnOnce() -> Vec<u8>) {
        if self.held.capacity() == 0 {
            self.held = spare();
        }
        self.held.extend_from_slice(head);
        body.append_to(&mut self.held);
    }

    /// Gives up its buffer, if it has one with nothing in it.
    #[inline]
    pub fn take_empty_buffer(&mut self) -> Option<Vec<u8>> {
        (self.held.is_empty() && self.held.capacity() > 0).then(|| std::mem::take(&mut self.held))
    }

    /// Starts or stops being watched for these events.
    #[inline]
    pub fn set_interest(&mut self, poller: &Poller, id: LinkId, events: EventFlags, wanted: bool) {
        let interest = if wanted { self.interest | events } else { self.interest - events };
        match poller.change(&self.socket, id, self.interest, interest) {
            Ok(()) => self.interest = interest,
            // This shuts the socket, so upkeep sees a hang-up and ends the link.
            Err(error) => self.fail(error.during("watching a socket")),
        }
    }

    /// Sends what is held and then `head` and `body`. Returns how much of those two went.
    #[inline]
    pub fn send(&mut self, head: &[u8], body: SharedBytes<'_>) -> usize {
        let held = self.held.len();
        let sent =
            self.socket.send([self.held[..].into(), head.into(), body]).unwrap_or_else(|error| {
                self.fail(error);
                0
            });
        self.full = sent < held + head.len() + body.len() && self.fault.is_none();
        self.sent += sent as u64;
        self.held.drain(..sent.min(held));
        sent.saturating_sub(held)
    }

    #[inline]
    pub fn send_held(&mut self) {
        self.send(&[], SharedBytes::from(&[][..]));
    }

    #[inline]
    pub fn set_corked(&mut self, corked: bool) {
        if std::mem::replace(&mut self.corked, corked) != corked {
            // Fails only in a forked child, which has no socket.
            let _ = self.socket.control().set_tcp_cork(corked);
        }
    }

    /// Stops sending, and makes the socket report its end after what has arrived.
    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.lost = self.unacknowledged();
        self.fault.get_or_insert(cause);
        self.held = Vec::new();
        self.socket.shut(Shutdown::Both);
    }

    /// Delivers what has arrived, and says whether there was any. An error ends the link.
    #[inline]
    pub fn deliver(&self, id: LinkId, scratch: &mut [u8], sink: &mut dyn Sink) -> Result<bool> {
        let mut window = FIRST_READ;
        for turn in 0..READS_PER_TURN {
            let landing =
                sink.shared_landing(id).filter(|landing| landing.len() >= SHORTEST_LANDING);
            let (room, len) = match landing {
                Some(landing) => {
                    window = if landing.len() > 2 * FIRST_READ { NEXT_HEAD } else { FIRST_READ };
                    (landing.len(), self.socket.receive_both(landing, &mut scratch[..window])?)
                }
                None => (0, self.socket.receive(&mut scratch[..window])?),
            };
            if len == 0 {
                return Ok(turn > 0);
            }
            if room > 0 {
                sink.landed(id, len.min(room));
            }
            if len > room {
                sink.receive(id, &scratch[..len - room]);
            }
            if len < room + window || sink.prefers_pause() {
                break;
            }
            window = scratch.len();
        }
        Ok(true)
    }

    /// Warns if the peer has fallen silent, and fails if it has been so for too long.
    pub fn check_liveness(&mut self, policy: Policy) {
        let Some(silence) = silence(&self.socket).filter(|_| self.fault.is_none()) else {
            return self.liveness.heard();
        };
        if let Err(verdict) = self.liveness.review(policy, self.peer, silence, STOPPED_ANSWERING) {
            // Stale bytes must not arrive once the path is mended.
            self.socket.reset_on_close();
            self.fail(verdict);
        }
    }

    /// How many of the bytes taken have yet to leave this host.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.outstanding(Socket::unsent)
    }

    /// How many of them the peer's kernel has yet to acknowledge.
    pub fn unacknowledged(&self) -> usize {
        self.outstanding(Socket::unacknowledged)
    }

    #[inline]
    fn outstanding(&self, in_kernel: impl FnOnce(&Socket) -> usize) -> usize {
        if self.fault.is_some() {
            return self.lost;
        }
        // The kernel counts the greetings too.
        self.held.len() + (in_kernel(&self.socket) as u64).min(self.sent) as usize
    }

    /// Whether the peer's kernel has all that was taken, or never will.
    pub fn is_drained(&self) -> bool {
        self.fault.is_some()
            || (self.held.is_empty() && self.socket.unacknowledged() == 0)
            || !self.socket.is_established()
    }
}

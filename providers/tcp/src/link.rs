//! One open connection: its socket, and the output that waits for it.

use std::net::{Shutdown, SocketAddr};

use rustix::event::epoll::EventFlags;
use weft_api::{Error, Result};
use weft_connect::{Liveness, Policy, STOPPED_ANSWERING};
use weft_transport::{LinkId, SharedBytes, Sink};

use crate::keepalive::silence;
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
    pub socket: Socket,
    pub peer: SocketAddr,
    /// Bytes taken but not yet given to the kernel. It has no memory while it is empty.
    pub held: Vec<u8>,
    /// The last burst in which it sent.
    pub burst: u64,
    /// Whether the last send was cut short, so that another would be in vain.
    pub full: bool,
    /// Whether the kernel keeps back a packet that is not full.
    pub corked: bool,
    /// The events for which progress watches it.
    pub interest: EventFlags,
    liveness: Liveness,
    /// Why it sends no more. It ends once its input is read.
    pub fault: Option<Error>,
}

impl Link {
    pub fn new(socket: Socket, peer: SocketAddr) -> Self {
        Self {
            socket,
            peer,
            held: Vec::new(),
            burst: 0,
            full: false,
            corked: false,
            interest: EventFlags::empty(),
            liveness: Liveness::default(),
            fault: None,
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

    /// Whether the peer's kernel has all that was taken, or never will.
    pub fn is_drained(&self) -> bool {
        self.fault.is_some()
            || (self.held.is_empty() && self.socket.unacknowledged() == 0)
            || !self.socket.is_established()
    }
}

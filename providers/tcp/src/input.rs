//! A link's input: how it is read from the socket, and how much of it there has been.

use std::mem;

use weft_api::{Errno, Result, headroom};
use weft_transport::{LinkId, Sink};

use crate::socket::Socket;

/// How much the first read asks for. It is little, since payload that it takes is copied twice.
const FIRST_READ: usize = (8 << 10) + 256;
/// How much is read after a long payload: only a head.
const NEXT_HEAD: usize = 256;
/// A shorter payload is cheaper to copy than to give a system call of its own.
const SHORTEST_LANDING: usize = 4 << 10;
const READS_PER_TURN: usize = 8;
/// More than a socket's buffer holds, so that only reset after reset with no poll comes to it.
const SALVAGE_LIMIT: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct Input {
    received: u64,
    /// Whether the last payload was long. The next is then likely to be long too.
    expects_long: bool,
    /// What was left on connections that were reset, and has yet to be delivered.
    salvaged: Vec<u8>,
}

impl Input {
    /// How many bytes have been taken from the link's connections.
    pub fn received(&self) -> u64 {
        self.received
    }

    #[inline]
    pub fn has_salvaged(&self) -> bool {
        !self.salvaged.is_empty()
    }

    /// Takes what is left on a connection that is given up. The peer has been told that it arrived.
    pub fn salvage(&mut self, socket: &Socket) -> Result<()> {
        let mut room = vec![0; 16 << 10];
        while let Ok(len @ 1..) = socket.receive(&mut room) {
            if self.salvaged.len() >= SALVAGE_LIMIT {
                return Err(Errno::ENOBUFS.because("it was reset with too much input unread"));
            }
            headroom::reserve(&mut self.salvaged, len)?;
            self.salvaged.extend_from_slice(&room[..len]);
            self.received += len as u64;
        }
        Ok(())
    }

    /// Says whether there was any.
    pub fn deliver_salvaged(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        let bytes = mem::take(&mut self.salvaged);
        if !bytes.is_empty() {
            sink.receive(id, &bytes);
        }
        !bytes.is_empty()
    }

    #[inline]
    fn window(&self) -> usize {
        if self.expects_long { NEXT_HEAD } else { FIRST_READ }
    }

    /// Delivers what the socket has, and says whether there was any.
    #[inline]
    pub fn deliver(
        &mut self,
        socket: &Socket,
        id: LinkId,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
    ) -> Result<bool> {
        let mut window = self.window();
        for turn in 0..READS_PER_TURN {
            let shortest = if self.expects_long { 1 } else { SHORTEST_LANDING };
            let landing = sink.shared_landing(id).filter(|landing| landing.len() >= shortest);
            let (room, len) = match landing {
                Some(landing) => {
                    self.expects_long |= landing.len() > 2 * FIRST_READ;
                    window = self.window();
                    (landing.len(), socket.receive_both(landing, &mut scratch[..window])?)
                }
                None => (0, socket.receive(&mut scratch[..window])?),
            };
            if len == 0 {
                return Ok(turn > 0);
            }
            self.received += len as u64;
            self.expects_long &= room > 0;
            if room > 0 {
                sink.landed(id, len.min(room));
            }
            if len > room {
                sink.receive(id, &scratch[..len - room]);
            }
            // The rest of a payload is on its way, and may have come during the copy.
            if (room..room + window).contains(&len) || sink.prefers_pause() {
                break;
            }
            window = scratch.len();
        }
        Ok(true)
    }
}

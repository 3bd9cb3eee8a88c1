//! One open link: its channel, its socket, and how it ends.

use std::hint::cold_path;

use weft_api::{Errno, Error};
use weft_connect::{closed_here, peer_left};
use weft_transport::{LinkId, SharedBytes, Sink};

use crate::channel::Channel;
use crate::name::Name;
use crate::regions::{Pass, PeerRegions};
use crate::ring::{Header, Malformed};
use crate::socket::Socket;

/// What the handshake has told of the other end.
pub struct Peer {
    pub name: Name,
    /// Zero if it is in another namespace.
    pub process: libc::pid_t,
    /// The link's number in its doorbell.
    pub doorbell_bit: usize,
}

/// Why a link is ending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// What the peer wrote before is still delivered.
    PeerLeft,
    Closed,
    /// The peer wrote a malformed record.
    Malformed,
}

impl From<End> for Error {
    fn from(end: End) -> Self {
        match end {
            End::PeerLeft => peer_left(),
            End::Closed => closed_here(),
            End::Malformed => Errno::EPROTO.because("it wrote a malformed record"),
        }
    }
}

pub struct Link {
    channel: Channel,
    end: Option<End>,
    /// Whether anything has been delivered since this was last asked.
    had_input: bool,
    /// Whether a read of one of the peer's payloads has failed.
    is_unreadable: bool,
    /// The peer's regions, and its right to ours.
    regions: Box<PeerRegions>,
    pass: Pass,
    peer: Peer,
    socket: Socket,
}

impl Link {
    pub fn new(
        peer: Peer,
        channel: Channel,
        regions: Box<PeerRegions>,
        pass: Pass,
        socket: Socket,
    ) -> Self {
        let (had_input, is_unreadable) = (false, false);
        Self { channel, end: None, had_input, is_unreadable, regions, pass, peer, socket }
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    #[inline(always)]
    pub fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    /// The peer's regions, with the channel that is the other way to them.
    #[inline(always)]
    pub fn regions(&mut self) -> (&mut PeerRegions, &mut Channel) {
        (&mut self.regions, &mut self.channel)
    }

    #[inline(always)]
    pub fn end(&self) -> Option<End> {
        self.end
    }

    /// Stops writing, and the peer's copies. Any other cause replaces the peer's leaving, since it
    /// also stops delivery.
    pub fn begin_ending(&mut self, end: End) {
        self.pass.end();
        if self.end.is_none() || end != End::PeerLeft {
            self.end = Some(end);
        }
    }

    /// Writes all of a frame as a record of one line, or nothing.
    #[inline(always)]
    pub fn write_cell(&mut self, head: &[u8], body: SharedBytes<'_>) -> bool {
        self.end.is_none() && self.channel.write_short(head, body)
    }

    /// Makes sure that the peer notices the records just written.
    #[inline(always)]
    pub fn notify_peer(&self) {
        if !self.channel.is_polled_by_peer() {
            self.ring_doorbell();
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_doorbell(&self) {
        if self.channel.peer_segment().doorbell.ring(self.peer.doorbell_bit) {
            self.socket.wake_peer();
        }
    }

    /// The next record, if there is one that may still be delivered.
    #[inline(always)]
    pub fn next_record(&self) -> Option<Header> {
        self.channel.peek().filter(|_| matches!(self.end, None | Some(End::PeerLeft)))
    }

    /// Delivers records from `first` on. With `may_pause` it stops when the sink would rather.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        first: Header,
        to: (&mut dyn Sink, LinkId),
        may_pause: bool,
    ) -> Result<(), Malformed> {
        self.channel.read(first, to, may_pause)?;
        self.had_input = true;
        if self.channel.take_wakeup_request() {
            cold_path();
            self.socket.wake_peer();
        }
        Ok(())
    }

    /// Whether anything has been delivered since the last call.
    pub fn take_had_input(&mut self) -> bool {
        std::mem::take(&mut self.had_input)
    }

    /// The peer's process, unless its memory is known to be out of reach.
    pub fn readable_process(&self) -> Option<libc::pid_t> {
        Some(self.peer.process).filter(|&process| process != 0 && !self.is_unreadable)
    }

    /// A read of the peer's memory has failed, so no other is tried.
    pub fn mark_unreadable(&mut self) {
        self.is_unreadable = true;
    }
}

//! One open link: its present connection, and how far it can be used.

use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use weft_api::{Error, Result};
use weft_connect::{Liveness, Policy, STOPPED_ANSWERING, is_hangup, peer_left};
use weft_transport::{LinkId, SharedBytes, Sink};

use crate::input::Input;
use crate::keepalive::silence;
use crate::output::Output;
use crate::poller::Poller;
use crate::resume::{Lineage, Recall, is_reset};
use crate::socket::Socket;

#[derive(Debug)]
enum Phase {
    Open,
    /// A send has met a reset. The kernel reports that once, and from then on a plain end.
    Reset,
    /// It waits for a new connection, and the old one is no longer read.
    Suspended,
    /// It sends no more, and ends once its socket is read.
    Failed(Error),
    /// It gets no new connection, and ends once what was salvaged is delivered.
    Abandoned(Error),
}

#[derive(Debug)]
pub struct Link {
    socket: Socket,
    peer: SocketAddr,
    phase: Phase,
    input: Input,
    output: Output,
    /// `None` if it cannot be resumed.
    lineage: Option<Lineage>,
    /// The position in the output at which the socket began.
    base: u64,
    /// What was unacknowledged when the socket was given up.
    stranded: usize,
    /// The position in the output at the last check for idleness.
    last_checked: u64,
    /// The last burst in which it sent.
    burst: u64,
    /// Whether the last send was cut short, so that another would be in vain.
    full: bool,
    /// Whether the kernel keeps back a packet that is not full.
    corked: bool,
    /// The events for which progress watches it.
    interest: EventFlags,
    liveness: Liveness,
}

/// The cause to give for an error of an open connection.
fn explained(error: Error) -> Error {
    if is_hangup(&error) { peer_left() } else { error }
}

impl Link {
    /// With a lineage, it keeps `keep` bytes to send again.
    pub fn new(socket: Socket, peer: SocketAddr, lineage: Option<Lineage>, keep: usize) -> Self {
        Self {
            socket,
            peer,
            phase: Phase::Open,
            input: Input::default(),
            output: Output::new(lineage.map_or(0, |_| keep)),
            lineage,
            base: 0,
            stranded: 0,
            last_checked: 0,
            burst: 0,
            full: false,
            corked: false,
            interest: EventFlags::empty(),
            liveness: Liveness::default(),
        }
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub fn lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref()
    }

    pub fn input(&self) -> &Input {
        &self.input
    }

    /// Whether it takes writes.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Why it is about to end, if it is.
    pub fn fault(&self) -> Option<&Error> {
        match &self.phase {
            Phase::Failed(cause) | Phase::Abandoned(cause) => Some(cause),
            _ => None,
        }
    }

    /// The cause of its end, if `error` is what ends it.
    pub fn cause(&self, error: Error) -> Error {
        match self.phase {
            Phase::Suspended => error,
            _ => self.fault().cloned().unwrap_or_else(|| explained(error)),
        }
    }

    #[inline]
    fn is_detached(&self) -> bool {
        matches!(self.phase, Phase::Suspended | Phase::Abandoned(_))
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
        self.output.held().len()
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.held_len() > 0
    }

    /// Keeps bytes for a later send. Returns false if there is no memory for them.
    #[inline]
    pub fn hold(&mut self, head: &[u8], body: SharedBytes<'_>) -> bool {
        self.output.hold(head, body)
    }

    /// Starts or stops being watched for these events.
    #[inline]
    pub fn set_interest(&mut self, poller: &Poller, id: LinkId, events: EventFlags, wanted: bool) {
        if self.is_detached() {
            return;
        }
        let interest = if wanted { self.interest | events } else { self.interest - events };
        match poller.change(&self.socket, id, self.interest, interest) {
            Ok(()) => self.interest = interest,
            // This shuts the socket, so upkeep sees a hang-up and ends the link.
            Err(error) => self.fail(error.during("watching a socket")),
        }
    }

    /// Starts or stops being watched for input and for a hang-up.
    pub fn set_watched(&mut self, poller: &Poller, id: LinkId, is_watched: bool) {
        self.set_interest(poller, id, EventFlags::IN, is_watched);
        if !is_watched {
            poller.upkeep.forget(&self.socket);
        } else if !self.is_detached()
            && let Err(error) = poller.watch_hangup(&self.socket, id)
        {
            self.fail(error.during("watching a socket"));
        }
    }

    /// Sends what is held and then `head` and `body`. Returns how much of those two went.
    #[inline]
    pub fn send(&mut self, head: &[u8], body: SharedBytes<'_>) -> usize {
        let held = self.held_len();
        let outcome = match self.phase {
            Phase::Open => self.socket.send([self.output.held().into(), head.into(), body]),
            _ => Ok(0),
        };
        let sent = outcome.unwrap_or_else(|error| {
            match self.survives(&error) {
                true => self.phase = Phase::Reset,
                false => self.fail(explained(error)),
            }
            0
        });
        self.full = sent < held + head.len() + body.len() && self.fault().is_none();
        self.output.advance(sent, head, body);
        sent.saturating_sub(held)
    }

    #[inline]
    pub fn send_held(&mut self) {
        self.send(&[], SharedBytes::from(&[][..]));
    }

    #[inline]
    pub fn set_corked(&mut self, corked: bool) {
        if mem::replace(&mut self.corked, corked) != corked {
            // Fails only in a forked child, which has no socket.
            let _ = self.socket.control().set_tcp_cork(corked);
        }
    }

    /// Delivers what has arrived, and says whether there was any. An error ends the connection.
    #[inline]
    pub fn deliver(&mut self, id: LinkId, scratch: &mut [u8], sink: &mut dyn Sink) -> Result<bool> {
        if !self.is_detached() && !self.input.has_salvaged() {
            return self.input.deliver(&self.socket, id, scratch, sink);
        }
        let had_input = self.input.deliver_salvaged(id, sink);
        match &self.phase {
            Phase::Abandoned(cause) => Err(cause.clone()),
            _ => Ok(had_input),
        }
    }

    /// Acts on an event that says that the peer has hung up. An error ends the connection.
    pub fn check_hangup(&mut self) -> Result<()> {
        // The event may be that of an earlier connection.
        if self.is_detached() || self.socket.is_established() {
            return Ok(());
        }
        let error = self.socket.take_error();
        if self.survives(&error) || !(self.input.has_salvaged() || self.socket.has_input()) {
            return Err(error);
        }
        // A peer stops reading when it hangs up, so anything written from now on would be lost.
        self.fail(explained(error));
        Ok(())
    }

    /// Whether the link may go on over a new connection after this error of its socket.
    pub fn survives(&self, error: &Error) -> bool {
        match self.phase {
            Phase::Open => self.lineage.is_some() && is_reset(error),
            Phase::Reset => true,
            _ => false,
        }
    }

    /// Stops sending, and makes the socket report its end after what has arrived.
    #[cold]
    fn fail(&mut self, cause: Error) {
        if self.fault().is_none() {
            self.stop(Phase::Failed(cause));
        }
    }

    fn stop(&mut self, phase: Phase) {
        self.stranded = self.unacknowledged();
        self.phase = phase;
        self.output.release();
        self.socket.shut(Shutdown::Both);
    }

    /// Gives up the connection, unless it has done so already, and says how to get another. After
    /// an error the link has to be abandoned.
    pub fn suspend(&mut self, poller: &Poller) -> Result<Recall> {
        let lineage = self.lineage.expect("only a link with a lineage is suspended");
        if matches!(self.phase, Phase::Open | Phase::Reset) {
            self.stranded = self.unacknowledged();
            self.phase = Phase::Suspended;
            poller.forget(&self.socket);
            self.interest = EventFlags::empty();
            self.input.salvage(&self.socket)?;
        }
        Ok(lineage.recall(self.input.received(), self.output.oldest(), Instant::now()))
    }

    /// The peer has received that much. Returns whether the rest can be sent again.
    pub fn rewind(&mut self, received: u64) -> bool {
        assert!(matches!(self.phase, Phase::Suspended), "only a suspended link is rewound");
        let lacking = self.output.sent().saturating_sub(received);
        self.stranded = self.held_len() + lacking as usize;
        self.output.rewind(received)
    }

    /// Goes on over a new connection, from where it was rewound to.
    pub fn resume(&mut self, socket: Socket, generation: u64) {
        // The kernel would otherwise go on trying to end the old one in good order.
        mem::replace(&mut self.socket, socket).reset_on_close();
        self.lineage.iter_mut().for_each(|lineage| lineage.resumed(generation));
        (self.phase, self.base, self.corked) = (Phase::Open, self.output.sent(), false);
        self.liveness.heard();
    }

    /// A suspended link gets no new connection.
    pub fn abandon(&mut self, cause: Error) {
        self.stop(Phase::Abandoned(cause));
    }

    /// Warns if the peer has fallen silent, and fails if it has been so for too long.
    pub fn check_liveness(&mut self, policy: Policy) {
        let Some(silence) = silence(&self.socket).filter(|_| self.is_open()) else {
            return self.liveness.heard();
        };
        if let Err(verdict) = self.liveness.review(policy, self.peer, silence, STOPPED_ANSWERING) {
            // Stale bytes must not arrive once the path is mended.
            self.socket.reset_on_close();
            self.fail(verdict);
        }
    }

    /// Gives the output's memory back if nothing was sent since the last call, and all has arrived.
    pub fn release_if_idle(&mut self) {
        let is_idle =
            mem::replace(&mut self.last_checked, self.output.sent()) == self.output.sent();
        if is_idle && self.is_open() && self.output.has_memory() && self.unacknowledged() == 0 {
            self.output.release();
        }
    }

    #[cfg(test)]
    pub fn has_memory(&self) -> bool {
        self.output.has_memory()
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
        if !matches!(self.phase, Phase::Open | Phase::Reset) {
            return self.stranded;
        }
        // The kernel counts the greetings too.
        let ours = self.output.sent() - self.base;
        self.held_len() + (in_kernel(&self.socket) as u64).min(ours) as usize
    }

    /// Whether the peer's kernel has all that was taken, or never will.
    pub fn is_drained(&self) -> bool {
        self.fault().is_some()
            || self.unacknowledged() == 0
            || (self.lineage.is_none() && !self.socket.is_established())
    }
}

//! The end of a link's RMA connection that reads and writes. A remote access error ends such a
//! connection at both ends, so it is apart from the link's stream, and is made again on demand.
//!
//! ```text
//! Idle --dial--> Dialling --> Ready
//!  ^                '-----------+--> Lost --disconnect, abort--> Idle
//! ```
//!
//! A connection that is lost with writes in doubt ends the link, so that they fail and are not
//! streamed. On iWARP a refusal looks the same. There it first dials again, to ask the target
//! whether their region has closed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_api::{Address, Error, PeerId, Token};
use weft_auth::Side;
use weft_connect::Refusal;
use weft_lower::{BareEndpoint, Completed, Destination, Registrar, Transfers};
use weft_transport::{LinkId, Sink, Start, Ticket, Transfer};
use zerocopy::{FromBytes, IntoBytes};

use crate::handshake::{Identity, Secret, are_same};
use crate::lower::{Lower, Queues};
use crate::wire::{Entry, Pass};

/// Marks the owner of a transfer's completion, whose other bits are its link's number.
pub const TRANSFER_OWNER: u32 = 1 << 31;

/// Bounds on how long transfers take the stream, after a connection could not be made.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(256);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Dialling,
    Ready,
    Lost,
}

pub struct Initiator {
    /// First, so that it is closed before the transfers let go of their memory.
    endpoint: Option<BareEndpoint>,
    transfers: Transfers,
    link: LinkId,
    stage: Stage,
    /// The endpoint's name in events.
    token: Token,
    attempt: u64,
    /// Whether the target has been asked about the writes in doubt.
    has_asked: bool,
    /// The end and the length of the last pause, if no attempt has succeeded since.
    pause: Option<(Instant, Duration)>,
}

impl Initiator {
    pub fn new(link: LinkId, registrar: Arc<Registrar>, lower: &Lower) -> Self {
        let (pipeline, owner) = (lower.limits().transfers, TRANSFER_OWNER | link.0);
        let transfers = Transfers::new(registrar, pipeline, owner);
        let (stage, token) = (Stage::Idle, Token(0));
        Self {
            endpoint: None,
            transfers,
            link,
            stage,
            token,
            attempt: 0,
            has_asked: false,
            pause: None,
        }
    }

    pub fn has(&self, token: Token) -> bool {
        self.endpoint.is_some() && self.token == token
    }

    /// Whether transfers are to take the stream for now.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pause.is_some_and(|(end, _)| Instant::now() < end)
    }

    /// Queues a transfer, and posts it unless more follow.
    ///
    /// # Safety
    /// The local memory stays valid until the transfer's end is reported, or this is dropped.
    #[inline]
    pub unsafe fn start(&mut self, ticket: Ticket, transfer: Transfer<'_>) -> Start {
        if self.is_paused() {
            return Start::Declined;
        }
        let to = Destination { link: self.link, peer: PeerId::ANY };
        // SAFETY: the caller's promise.
        let start = unsafe { self.transfers.start(to, ticket, transfer, None) };
        if !transfer.more {
            self.post();
        }
        start
    }

    #[inline]
    pub fn post(&mut self) {
        if let (Stage::Ready, Some(endpoint)) = (self.stage, &self.endpoint) {
            // SAFETY: `abort` checks that the endpoint is closed, and it is dropped first.
            unsafe { self.transfers.post(&**endpoint) };
        }
    }

    #[inline]
    pub fn needs_dial(&self) -> bool {
        self.stage == Stage::Idle && (!self.transfers.is_idle() || self.has_asked)
    }

    /// Whether the connection has yet to be made, or to be seen to work.
    pub fn is_dialling(&self) -> bool {
        self.stage == Stage::Dialling || self.stage == Stage::Ready && self.transfers.is_greeting()
    }

    pub fn dial(
        &mut self,
        peer: &Address,
        token: Token,
        secret: Secret,
        lower: &Lower,
        me: &Identity,
    ) {
        assert!(self.needs_dial());
        (self.stage, self.token, self.attempt) = (Stage::Dialling, token, self.attempt + 1);
        let seal = me.seal_pass(Side::Caller, secret, self.attempt);
        let doubted = self.transfers.doubt().map_or(0, |doubt| doubt.key);
        let pass = Pass::new(secret.theirs.label().link(), self.attempt, doubted, seal);
        let transmits = lower.limits().transfers.depth;
        let queues = Queues { transmits, receives: 1, shared: None };
        let endpoint = lower.endpoint(lower.info_for_call(peer), token, queues);
        match endpoint.and_then(|it| it.connect(peer, pass.as_bytes()).map(|()| it)) {
            Ok(endpoint) => self.endpoint = Some(endpoint),
            Err(error) => self.fail(&error),
        }
    }

    /// The target has accepted, with `data`.
    pub fn connected(&mut self, data: &[u8], secret: Secret, lower: &Lower, me: &Identity) {
        if self.stage == Stage::Dialling {
            let seal = me.seal_pass(Side::Callee, secret, self.attempt);
            let entry =
                Entry::read_from_prefix(data).ok().filter(|(it, _)| are_same(seal, it.seal));
            match entry {
                Some((entry, _)) => self.enter(entry, lower),
                None => self.fail(&Refusal::WrongKey.into()),
            }
        }
    }

    fn enter(&mut self, entry: Entry, lower: &Lower) {
        if self.has_asked && entry.has_closed == 0 {
            return self.give_up();
        } else if std::mem::take(&mut self.has_asked) {
            self.transfers.dismiss_doubts();
        }
        if lower.limits().is_iwarp {
            self.transfers.greet();
        }
        (self.stage, self.pause) = (Stage::Ready, None);
    }

    /// The connection has ended, or could not be made.
    pub fn fail(&mut self, cause: &Error) {
        if self.is_dialling() {
            let pause = self.pause.map_or(SHORTEST_PAUSE, |(_, last)| LONGEST_PAUSE.min(2 * last));
            tracing::info!("no RMA connection, so transfers are copied for {pause:?}: {cause}");
            self.pause = Some((Instant::now() + pause, pause));
        }
        self.give_up();
    }

    /// Posts no more, and has the connection closed.
    pub fn give_up(&mut self) {
        if self.stage != Stage::Idle || !self.transfers.is_idle() {
            self.stage = Stage::Lost;
        }
    }

    #[inline]
    pub fn complete(&mut self, completed: Completed) {
        _ = self.transfers.complete(completed);
    }

    #[inline]
    pub fn is_due_to_disconnect(&self) -> bool {
        self.stage == Stage::Lost
            || self.transfers.has_stopped()
            || self.transfers.doubt().is_some() && !self.has_asked
    }

    /// Keeps the endpoint's closing from waiting for the peer, where the provider can.
    pub fn evict(&self) {
        self.endpoint.iter().for_each(|it| _ = it.evict(PeerId::ANY));
    }

    /// Closes the endpoint. Its last completions may yet be in the queue.
    pub fn disconnect(&mut self) {
        (self.endpoint, self.stage) = (None, Stage::Lost);
    }

    /// Fails the transfers that are left, once the queue is empty.
    pub fn abort(&mut self) {
        assert!(self.endpoint.is_none(), "the device could still reach their buffers");
        self.transfers.abort();
        self.stage = Stage::Idle;
    }

    /// After an abort, gives what the link is to end with if writes are in doubt. If it `may_ask`
    /// and has yet to, it needs to dial instead.
    pub fn settle_doubts(&mut self, may_ask: bool) -> Option<Error> {
        self.has_asked = may_ask && !self.has_asked && self.transfers.doubt().is_some();
        if self.has_asked {
            return None;
        }
        std::iter::from_fn(|| self.transfers.take_doubt()).last().map(|oldest| oldest.verdict())
    }

    /// Whether it could post more than the provider has taken.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.stage == Stage::Ready && self.transfers.can_post()
    }

    /// Whether it has work that no completion or event will announce.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.transfers.has_ended() || self.is_due_to_disconnect() || self.has_output()
    }

    /// Posts what waits and reports what has ended, but for payloads without `deliver`. Says
    /// whether it has more to do.
    #[inline]
    pub fn serve(&mut self, sink: &mut dyn Sink, deliver: bool) -> bool {
        self.post();
        self.transfers.report(sink, deliver);
        self.has_news()
    }
}

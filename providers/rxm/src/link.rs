//! One link, from its first attempt to its end.
//!
//! ```text
//! caller:  Paused <-> Requested --> Greeting -----------+
//!                                                       +--> Ready --> Open --> Closing
//! callee:             Accepted ---> Greeting --> Held --+
//!                                      '--> Refused
//! ```
//!
//! A connection may fail at any stage. A caller that has not opened then pauses and tries again.
//! The RMA connections come and go while the link is open, and end with it.

use std::time::{Duration, Instant};

use weft_api::{Address, Errno, Error, EventFailure, Info, Result, Token};
use weft_auth::Proof;
use weft_connect::{Policy, Redial, Refusal, Stopwatch, closed_here};
use weft_transport::{LinkId, Sink};
use zerocopy::IntoBytes;

use crate::buffers::Buffers;
use crate::connection::Connection;
use crate::handshake::{Identity, Secret, Transcript};
use crate::initiator::Initiator;
use crate::lower::Lower;
use crate::target::Target;
use crate::wire::{Pass, Terms};

/// Bounds on the time between polls for a greeting, which does not wake the service thread.
pub const SHORTEST_POLL: Duration = Duration::from_micros(500);
const LONGEST_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// There is no connection.
    Paused,
    /// We have sent a request with these terms.
    Requested(Terms),
    /// We have accepted a request, and the connection below is being made.
    Accepted(Transcript),
    /// The peer's first frame is awaited.
    Greeting(Transcript),
    /// The caller has proved itself, and waits for this welcome.
    Held(Proof),
    /// The caller has failed its handshake. After a wrong key the connection stays, to tell it.
    Refused,
    /// The handshake is over, and the engine has yet to hear of it.
    Ready,
    Open,
    /// The engine has closed it, and the peer has yet to acknowledge its output.
    Closing(Stopwatch),
}

/// What is left after [`Link::serve_in_transition`].
pub enum Status {
    /// Nothing, until an event, a completion or a timer.
    Idle,
    /// Work for the next pass.
    Busy,
    /// The link is over, with this cause.
    Ended(Error),
}

pub struct Link {
    connection: Option<Connection>,
    /// From the first transfer on.
    initiator: Option<Box<Initiator>>,
    target: Target,
    /// From when both sides' terms are known, while the connection lasts.
    secret: Option<Secret>,
    stage: Stage,
    /// Its connection's name in events, which no other attempt or link shares.
    token: Token,
    /// A callee learns it in the handshake; until then it is where the request came from.
    peer: Address,
    /// Present if this side called.
    redial: Option<Redial>,
    /// When the present attempt, or the closing, began.
    since: Instant,
    /// Why it ends for good, whatever becomes of its connection.
    verdict: Option<Error>,
}

impl Link {
    /// A link that has yet to [`dial`](Self::dial), or without `redial` to [`accept`](Self::accept).
    pub fn new(peer: Address, redial: Option<Redial>) -> Self {
        let (stage, token, since) = (Stage::Paused, Token(0), Instant::now());
        let (connection, initiator, target, secret) = Default::default();
        Self {
            connection,
            initiator,
            target,
            secret,
            stage,
            token,
            peer,
            redial,
            since,
            verdict: None,
        }
    }

    pub fn peer(&self) -> &Address {
        &self.peer
    }

    pub fn token(&self) -> Token {
        self.token
    }

    fn has_opened(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Closing(_))
    }

    /// Whether it is our call, and an attempt is under way.
    pub fn is_calling(&self) -> bool {
        self.redial.is_some() && self.connection.is_some() && !self.has_opened()
    }

    /// Whether the engine must hear of its end.
    pub fn is_known_to_engine(&self) -> bool {
        self.redial.is_some() || self.has_opened()
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.stage, Stage::Refused)
    }

    /// Its connection, at any stage.
    #[inline]
    pub fn connection(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut()
    }

    /// Its connection, while the engine may use it.
    #[inline]
    pub fn open_connection(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut().filter(|_| matches!(self.stage, Stage::Open))
    }

    #[inline]
    pub fn initiator(&mut self) -> Option<&mut Initiator> {
        self.initiator.as_deref_mut()
    }

    /// Its initiator, while transfers may start.
    #[inline]
    pub fn open_initiator(&mut self, id: LinkId, lower: &Lower) -> Option<&mut Initiator> {
        self.open_connection().filter(|it| it.fault().is_none())?;
        let registrar = lower.registrar()?;
        Some(
            self.initiator
                .get_or_insert_with(|| Initiator::new(id, registrar.clone(), lower).into()),
        )
    }

    /// Calls the peer's target, for the transfers that wait.
    pub fn dial_target(&mut self, token: Token, lower: &Lower, me: &Identity) {
        if let (Some(initiator), Some(secret)) = (&mut self.initiator, self.secret) {
            initiator.dial(&self.peer, token, secret, lower, me);
        }
    }

    /// Accepts a request for the peer's RMA connection. It may overtake the callee's greeting.
    pub fn admit_initiator(
        &mut self,
        request: (Info, Pass),
        token: Token,
        lower: &Lower,
        me: &Identity,
    ) -> Result<()> {
        let is_due = match self.stage {
            Stage::Greeting(_) => self.redial.is_some(),
            Stage::Ready | Stage::Open => true,
            _ => false,
        };
        let secret = self.secret.filter(|_| is_due).ok_or(Errno::ENOTCONN)?;
        self.target.admit(request, token, secret, (lower, me))
    }

    /// One of its RMA connections is ready. A target has sent `data` along.
    pub fn rma_connected(&mut self, token: Token, data: &[u8], lower: &Lower, me: &Identity) {
        let initiator = self.initiator.as_mut().filter(|it| it.has(token));
        if let (Some(initiator), Some(secret)) = (initiator, self.secret) {
            initiator.connected(data, secret, lower, me);
        }
    }

    /// One of its RMA connections has ended, or could not be made.
    pub fn rma_failed(&mut self, token: Token, cause: &Error) {
        if self.target.has(token) {
            self.target.close();
        } else if let Some(initiator) = self.initiator.as_mut().filter(|it| it.has(token)) {
            initiator.fail(cause);
        }
    }

    /// Its initiator has aborted. Ends the link if writes are left in doubt, or says that it is to
    /// [ask the target](Self::dial_target) first.
    pub fn settle_doubts(&mut self, lower: &Lower) -> bool {
        let may_ask = lower.limits().is_iwarp && self.secret.is_some();
        let Some(initiator) = self.initiator() else { return false };
        let (verdict, dials) = (initiator.settle_doubts(may_ask), initiator.needs_dial());
        if let (Some(cause), Some(connection)) = (verdict, self.open_connection()) {
            connection.fail(cause);
        }
        dials
    }

    /// Ends access to memory, in both directions.
    fn end_rma(&mut self) {
        self.secret = None;
        self.target.close();
        self.initiator.iter_mut().for_each(|it| it.give_up());
    }

    pub fn is_drained(&self) -> bool {
        self.connection.as_ref().is_none_or(Connection::is_drained)
    }

    /// Whether it has work that no completion or event will announce.
    pub fn has_news(&self) -> bool {
        !matches!(self.stage, Stage::Open)
            || self.connection.as_ref().is_none_or(|it| it.has_deliveries() || it.fault().is_some())
            || self.initiator.as_ref().is_some_and(|it| it.has_news())
    }

    /// Whether the engine has yet to hear of a confirmation.
    pub fn has_confirmation(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.confirmations.has_change())
    }

    fn start(
        &mut self,
        (info, token): (Info, Token),
        ours: &Terms,
        lower: &Lower,
        buffers: &mut Buffers,
    ) -> Result<()> {
        assert!(self.connection.is_none(), "a link got a second connection");
        (self.token, self.since) = (token, Instant::now());
        self.connection = Some(Connection::open((info, token), ours, lower, buffers)?);
        Ok(())
    }

    /// Starts an attempt to call the peer.
    pub fn dial(
        &mut self,
        id: LinkId,
        token: Token,
        (lower, me): (&Lower, &Identity),
        buffers: &mut Buffers,
    ) {
        let call = (lower.info_for_call(&self.peer), token);
        let ours = me.terms(buffers.room(), id);
        let ours = match ours.and_then(|it| self.start(call, &it, lower, buffers).map(|()| it)) {
            Ok(ours) => ours,
            Err(error) => return self.attempt_failed(error, me),
        };
        self.stage = Stage::Requested(ours);
        if let Some(connection) = self.connection.as_mut().filter(|it| it.fault().is_none()) {
            let hello = me.hello(ours, None);
            let sent =
                connection.endpoint().and_then(|it| it.connect(&self.peer, hello.as_bytes()));
            sent.unwrap_or_else(|error| connection.fail(error));
        }
    }

    /// Accepts the request in an info. After an error the link has no connection.
    pub fn accept(
        &mut self,
        request: (Info, Token),
        terms: Transcript,
        (lower, me): (&Lower, &Identity),
        buffers: &mut Buffers,
    ) -> Result<()> {
        self.start(request, &terms.callee, lower, buffers)?;
        self.stage = Stage::Accepted(terms);
        self.secret = Some(Secret { ours: terms.callee, theirs: terms.caller });
        if let Some(connection) = self.connection.as_mut().filter(|it| it.fault().is_none()) {
            connection.agree(&terms.caller);
            let hello = me.hello(terms.callee, Some(&terms.caller));
            let sent = connection.endpoint().and_then(|it| it.accept(hello.as_bytes()));
            sent.unwrap_or_else(|error| connection.fail(error));
        }
        Ok(())
    }

    fn attempt_failed(&mut self, error: Error, me: &Identity) {
        let redial = self.redial.as_mut().expect("only a caller makes attempts");
        self.stage = Stage::Paused;
        self.verdict = redial.attempt_failed(me.display(&self.peer), error, Instant::now()).err();
    }

    /// The connection below is ready. A callee has sent its terms along as `data`.
    pub fn connected(&mut self, data: &[u8], me: &Identity, buffers: &mut Buffers) {
        let Some(connection) = &mut self.connection else { return };
        match self.stage {
            Stage::Accepted(terms) => self.stage = Stage::Greeting(terms),
            Stage::Requested(caller) => match me.read_hello(data, Some(&caller)) {
                Ok(callee) => {
                    let terms = Transcript { caller, callee };
                    connection.agree(&callee);
                    connection.send_greeting(&me.caller_greeting(&terms), buffers);
                    self.secret = Some(Secret { ours: caller, theirs: callee });
                    self.stage = Stage::Greeting(terms);
                }
                Err(refusal) => connection.replace_fault(refusal.into()),
            },
            _ => {}
        }
    }

    /// The connection below could not be made, or has broken.
    pub fn failed(&mut self, EventFailure { error, data, .. }: EventFailure, me: &Identity) {
        // A rejection by rxm carries terms, and they show what is amiss.
        let has_terms = error.errno() == Errno::ECONNREFUSED && data.iter().any(|&byte| byte != 0);
        let cause = match has_terms.then(|| me.read_rejection(&data)) {
            Some(Ok(())) => takes_no_callers(),
            Some(Err(refusal)) => refusal.into(),
            None => error,
        };
        if let Some(connection) = &mut self.connection {
            connection.replace_fault(cause);
        }
    }

    /// Fails its present connection.
    pub fn fail(&mut self, cause: Error) {
        if let Some(connection) = &mut self.connection {
            connection.fail(cause);
        }
    }

    /// Ends it, without another attempt.
    fn end(&mut self, cause: Error) {
        self.fail(cause.clone());
        self.verdict.get_or_insert(cause);
    }

    /// Reads the peer's first frame, if it has come. Says whether a caller has proved itself, and
    /// now waits for its [`welcome`](Self::welcome). An error says that one was turned away.
    pub fn read_greeting(&mut self, me: &Identity, buffers: &mut Buffers) -> Result<bool, Refusal> {
        let (Stage::Greeting(terms), Some(connection)) = (self.stage, &mut self.connection) else {
            return Ok(false);
        };
        let Some(greeting) = connection.take_input(buffers, <[u8]>::to_vec) else {
            return Ok(false);
        };
        if self.redial.is_some() {
            match me.check_callee(&terms, &greeting) {
                Ok(()) => self.stage = Stage::Ready,
                Err(refusal) => self.end_attempts(refusal, me),
            }
            return Ok(false);
        }
        let checked = me.check_caller(&terms, &greeting, &self.peer);
        let (peer, proof) = checked.inspect_err(|&refusal| {
            match refusal {
                // A proof that cannot be right tells the caller that the keys differ.
                Refusal::WrongKey => connection.send_greeting(&Proof::default(), buffers),
                _ => connection.fail(refusal.into()),
            }
            self.stage = Stage::Refused;
        })?;
        (self.peer, self.stage) = (peer, Stage::Held(proof));
        Ok(true)
    }

    /// Lets a held caller in, or hangs up so that it calls again.
    pub fn welcome(&mut self, admits: bool, buffers: &mut Buffers) {
        let (Stage::Held(proof), Some(connection)) = (self.stage, &mut self.connection) else {
            return;
        };
        if !admits {
            connection.fail(Errno::ECONNRESET.because("this endpoint takes no callers for now"));
        } else if connection.fault().is_none() {
            connection.send_greeting(&proof, buffers);
            self.stage = Stage::Ready;
        }
    }

    fn end_attempts(&mut self, refusal: Refusal, me: &Identity) {
        self.attempt_failed(refusal.into(), me);
        self.fail(refusal.into());
    }

    /// Opens it if its handshake is over, and says whether it did.
    pub fn try_open(&mut self) -> bool {
        let opens = matches!(self.stage, Stage::Ready) && self.verdict.is_none();
        if opens {
            self.stage = Stage::Open;
            self.connection.iter_mut().for_each(|it| it.confirmations.open());
        }
        opens
    }

    /// From now on its bytes are confirmed only by the peer.
    pub fn part(&mut self) {
        self.connection.iter_mut().for_each(|it| it.confirmations.part());
    }

    /// The engine has closed it.
    pub fn close(&mut self, buffers: &mut Buffers) {
        self.end_rma();
        match (self.stage, &mut self.connection) {
            (Stage::Open, Some(connection)) => {
                connection.discard_input(buffers);
                connection.acknowledge(buffers);
                connection.confirmations.part();
                self.since = Instant::now();
                self.stage = Stage::Closing(Stopwatch::start(LONGEST_POLL, self.since));
            }
            (Stage::Closing(_), _) => {}
            _ => self.end(closed_here()),
        }
    }

    /// The engine has given its peer up.
    pub fn abort(&mut self, buffers: &mut Buffers) {
        self.initiator.iter().for_each(|it| it.evict());
        self.target.evict();
        self.close(buffers);
        self.connection.iter().for_each(Connection::evict);
        self.end(closed_here());
    }

    /// Lets a closing link's output leave. Says whether its connection is now to be disconnected.
    pub fn is_due_to_disconnect(&mut self, buffers: &mut Buffers) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        if matches!(self.stage, Stage::Closing(_)) {
            connection.discard_input(buffers);
            connection.transmit(buffers);
            if connection.is_settled() {
                connection.fail(closed_here());
            }
        }
        connection.fault().is_some() && !connection.is_disconnected()
    }

    /// Closes its connection, and has the initiator's follow.
    pub fn disconnect(&mut self) {
        self.connection.iter_mut().for_each(Connection::disconnect);
        self.end_rma();
    }

    /// Serves a link that is open and sound, and says whether it has more to do. Without
    /// `deliver`, input and fetched payloads stay.
    #[inline]
    pub fn serve(
        &mut self,
        id: LinkId,
        (sink, deliver): (&mut dyn Sink, bool),
        buffers: &mut Buffers,
    ) -> Option<bool> {
        if self.initiator.as_ref().is_some_and(|it| it.is_due_to_disconnect()) {
            return None;
        }
        let connection = self.open_connection().filter(|it| it.fault().is_none())?;
        if deliver {
            connection.deliver(id, sink, buffers);
        }
        connection.transmit(buffers);
        if let Some(len) = connection.confirmations.take_change() {
            sink.unconfirmed(id, len);
        }
        let has_more =
            connection.has_deliveries() || connection.has_output() || connection.fault().is_some();
        Some(has_more | self.initiator().is_some_and(|it| it.serve(sink, deliver)))
    }

    /// Serves any other. A connection is dropped only here, and only once it is disconnected.
    ///
    /// # Safety
    /// The queue has been emptied since it was last disconnected.
    pub unsafe fn serve_in_transition(
        &mut self,
        id: LinkId,
        (sink, deliver): (&mut dyn Sink, bool),
        me: &Identity,
        buffers: &mut Buffers,
    ) -> Status {
        let busy_if = |is_busy| if is_busy { Status::Busy } else { Status::Idle };
        if let Some(has_more) = self.serve(id, (sink, deliver), buffers) {
            return busy_if(has_more);
        }
        let has_opened = self.has_opened();
        let has_transfers = self.initiator().is_some_and(|it| it.serve(sink, deliver));
        if let Some(connection) = &mut self.connection {
            if !connection.is_disconnected() {
                connection.transmit(buffers);
                return busy_if(connection.fault().is_some() || has_transfers);
            } else if has_transfers {
                return Status::Busy;
            }
            if !matches!(self.stage, Stage::Open) {
                connection.discard_input(buffers);
            }
            if has_opened && connection.has_deliveries() {
                if !deliver {
                    return Status::Busy;
                }
                connection.deliver(id, sink, buffers);
            }
            if has_opened {
                sink.unconfirmed(id, connection.confirmations.unacknowledged());
            }
        }
        // SAFETY: the caller's promise.
        let fault = self.connection.take().and_then(|it| unsafe { it.release(buffers) });
        match (self.verdict.take(), fault) {
            (None, Some(fault)) if self.redial.is_some() && !has_opened => {
                self.attempt_failed(fault, me);
                self.verdict.take()
            }
            (verdict, fault) => verdict.or(fault),
        }
        .map_or(Status::Idle, Status::Ended)
    }

    /// Warns or gives up as is due, and says whether to [`dial`](Self::dial) again.
    pub fn review(&mut self, now: Instant, me: &Identity, policy: Policy) -> bool {
        match (&mut self.stage, &mut self.redial) {
            _ if self.verdict.is_some() => {}
            (Stage::Closing(waited), _) => {
                if policy.timeout.is_exhausted_by(waited.read(now)) {
                    let left =
                        self.connection.as_ref().map_or(0, |it| it.confirmations.unacknowledged());
                    let cause =
                        policy.timeout.verdict(format!("it has not acknowledged {left} bytes"));
                    self.end(policy.give_up(me.display(&self.peer), cause));
                }
            }
            (Stage::Ready | Stage::Open, _) | (_, None) => {}
            (_, Some(redial)) => match redial.review(me.display(&self.peer), now) {
                Ok(dials) => return dials,
                Err(error) => self.end(error),
            },
        }
        false
    }

    /// When a link that is opening or closing is next to be reviewed.
    pub fn next_review(&self, now: Instant) -> Option<Instant> {
        let age = now.saturating_duration_since(self.since);
        let poll = now + (age / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
        let redial = self.redial.as_ref().filter(|_| !self.has_opened()).and_then(Redial::deadline);
        // Each review visits all such links, so those that are due close together share one.
        let redial = redial.map(|due| due.max(now + SHORTEST_POLL));
        self.connection.as_ref().map(|_| poll).into_iter().chain(redial).min()
    }

    /// Why the last attempt to connect has failed.
    pub fn setback(&self) -> Option<&Error> {
        self.redial.as_ref()?.setback()
    }
}

/// What a caller is told by a peer that rejects it although their terms agree.
fn takes_no_callers() -> Error {
    Errno::ECONNREFUSED.because("it takes no more callers for now")
}

//! One link: its connection, and the handshake that opens it.
//!
//! ```text
//! request: terms ->    <- accept or reject: terms    proof, address ->    <- proof, with a key
//! ```
//!
//! The caller proves itself first, so a stranger gets nothing to guess the key from.

use std::sync::Arc;
use std::time::Instant;

use weft_api::{Address, Addressing, Errno, Error, EventFailure, Info, Result, Token};
use weft_auth::{Exchange, Key, Proof, Side};
use weft_connect::{PeerTimeout, Redial};
use weft_transport::LinkId;
use zerocopy::IntoBytes;

use crate::connection::Connection;
use crate::lower::Lower;
use crate::slots::Slots;
use crate::wire::{Terms, violation};

/// What all of an endpoint's links share.
pub struct Local {
    pub lower: Lower,
    pub address: Address,
    pub addressing: Arc<dyn Addressing>,
    pub key: Option<Key>,
    pub patience: PeerTimeout,
}

impl Local {
    pub fn terms(&self) -> Result<Terms> {
        let shape = self.lower.shape;
        Ok(Terms::new(shape.frame_len, shape.window, self.key.is_some(), weft_auth::challenge()?))
    }

    pub fn read_terms(&self, bytes: &[u8]) -> Result<Terms> {
        Terms::decode(bytes, self.key.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The connection below is being made, or a caller rests between attempts.
    Connecting,
    /// The peer's first frame is awaited.
    Greeting,
    /// The caller has failed to prove itself. It is left time to learn that.
    Refused,
    /// The handshake is over, and the engine has yet to hear of it.
    Ready,
    Open,
    /// The engine has closed it, and its output has yet to leave.
    Closing,
}

pub struct Link {
    pub connection: Option<Connection>,
    pub stage: Stage,
    /// Its name in events, which no other attempt or link shares.
    pub token: Token,
    /// A callee learns it in the handshake; until then it is where the request came from.
    pub peer: Address,
    /// Present if this side called.
    pub redial: Option<Redial>,
    /// When the present attempt, or the closing, began.
    pub since: Instant,
    /// Why it ends for good, whatever becomes of its connection.
    pub verdict: Option<Error>,
    /// Whether it is on the transport's list of links to attend to.
    pub listed: bool,
    /// The last burst in which it sent.
    pub burst: u64,
    /// The terms that both proofs vouch for.
    ours: Vec<u8>,
    theirs: Vec<u8>,
}

impl Link {
    pub fn new(peer: Address, redial: Option<Redial>) -> Self {
        Self {
            connection: None,
            stage: Stage::Connecting,
            token: Token(0),
            peer,
            redial,
            since: Instant::now(),
            verdict: None,
            listed: false,
            burst: 0,
            ours: Vec::new(),
            theirs: Vec::new(),
        }
    }

    /// Makes a request, or with the caller's terms accepts the one in `info`.
    pub fn start(
        &mut self,
        id: LinkId,
        info: Info,
        theirs: Option<Terms>,
        me: &Local,
    ) -> Result<()> {
        (self.stage, self.since) = (Stage::Connecting, Instant::now());
        self.ours = me.terms()?.as_bytes().to_vec();
        let slots = Slots::new(&me.lower, id)?;
        let endpoint = me.lower.endpoint(info, self.token)?;
        let connection = self.connection.insert(Connection::new(endpoint, slots, me.lower.shape));
        let outcome = match theirs {
            _ if connection.fault.is_some() => Ok(()),
            None => connection.endpoint()?.connect(&self.peer, &self.ours),
            Some(theirs) => {
                connection.agree(&theirs);
                self.theirs = theirs.as_bytes().to_vec();
                connection.endpoint()?.accept(&self.ours)
            }
        };
        outcome.unwrap_or_else(|error| connection.fail(error));
        Ok(())
    }

    pub fn fail(&mut self, cause: Error) {
        if let Some(connection) = &mut self.connection {
            connection.fail(cause);
        }
    }

    /// The connection below is ready.
    pub fn connected(&mut self, data: &[u8], me: &Local) -> Result<()> {
        if self.stage != Stage::Connecting {
            return Ok(());
        }
        self.stage = Stage::Greeting;
        if self.redial.is_none() {
            return Ok(());
        }
        let theirs = me.read_terms(data)?;
        self.theirs = theirs.as_bytes().to_vec();
        let proof = self.with_exchange(&me.address, |exchange| {
            me.key.as_ref().map(|key| key.prove(Side::Caller, exchange))
        });
        if let Some(connection) = &mut self.connection {
            connection.agree(&theirs);
        }
        self.say(&[&proof.unwrap_or_default()[..], &me.address].concat());
        if me.key.is_none() {
            self.stage = Stage::Ready;
        }
        Ok(())
    }

    /// The connection below could not be made, or has broken.
    pub fn failed(&mut self, EventFailure { error, data, .. }: EventFailure, me: &Local) {
        // A rejection by rxm carries terms, and they show what is amiss.
        let terms = data.iter().any(|&byte| byte != 0).then(|| me.read_terms(&data));
        let rejected = error.errno() == Errno::ECONNREFUSED;
        let cause = terms.filter(|_| rejected).and_then(Result::err).unwrap_or(error);
        self.blame(cause);
    }

    /// Fails with a cause that says more than the cancelled receives, which may have come first.
    pub fn blame(&mut self, cause: Error) {
        if let Some(connection) = &mut self.connection {
            connection.fault = Some(cause);
        }
    }

    /// Reads the peer's first frame, if it has come.
    pub fn greet(&mut self, me: &Local) -> Result<()> {
        let frame =
            self.connection.as_mut().and_then(|connection| connection.take_input(<[u8]>::to_vec));
        let Some(frame) = frame else { return Ok(()) };
        let (proof, address) =
            frame.split_first_chunk().ok_or_else(|| violation("a malformed greeting"))?;
        self.stage = match self.redial {
            Some(_) if self.accepts(Side::Callee, proof, &me.address, me) => Stage::Ready,
            Some(_) => return Err(other_key()),
            None if self.accepts(Side::Caller, proof, address, me) => {
                self.peer = self.with_our_scope(me.addressing.canonical(address)?);
                if let Some(key) = &me.key {
                    self.say(
                        &self.with_exchange(address, |exchange| key.prove(Side::Callee, exchange)),
                    );
                }
                Stage::Ready
            }
            None => {
                self.say(&Proof::default());
                Stage::Refused
            }
        };
        Ok(())
    }

    /// A link-local address means something only with the number that this host gives the link.
    fn with_our_scope(&self, claimed: Address) -> Address {
        use std::net::SocketAddr::V6;
        match (claimed.to_socket(), self.peer.to_socket()) {
            (Some(V6(mut peer)), Some(V6(from))) if peer.ip().is_unicast_link_local() => {
                peer.set_scope_id(from.scope_id());
                V6(peer).into()
            }
            _ => claimed,
        }
    }

    fn accepts(&self, side: Side, proof: &Proof, callers_address: &[u8], me: &Local) -> bool {
        me.key.as_ref().is_none_or(|key| {
            self.with_exchange(callers_address, |exchange| key.accepts(side, exchange, proof))
        })
    }

    fn with_exchange<T>(
        &self,
        callers_address: &[u8],
        action: impl FnOnce(&Exchange<'_>) -> T,
    ) -> T {
        let (caller, callee) = match self.redial {
            Some(_) => (&self.ours, &self.theirs),
            None => (&self.theirs, &self.ours),
        };
        action(&Exchange { protocol: "rxm", caller: &[caller, callers_address].concat(), callee })
    }

    /// Sends a greeting, in a frame of its own.
    fn say(&mut self, greeting: &[u8]) {
        if let Some(connection) = &mut self.connection {
            connection.append(greeting);
            connection.seal();
            connection.pump();
        }
    }
}

pub fn other_key() -> Error {
    Errno::EKEYREJECTED.because("the two sides hold different keys")
}

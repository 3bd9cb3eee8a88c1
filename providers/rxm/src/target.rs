//! The end of a link's RMA connection at which the peer's reads and writes arrive. The provider
//! below serves them, so there is nothing to do but admit the peer and close.

use weft_api::{Errno, Info, PeerId, Result, Token};
use weft_auth::Side;
use weft_lower::BareEndpoint;
use zerocopy::IntoBytes;

use crate::handshake::{Identity, Secret, are_same};
use crate::lower::{Lower, Queues};
use crate::wire::{Entry, Pass};

#[derive(Default)]
pub struct Target {
    /// With its name in events.
    connection: Option<(BareEndpoint, Token)>,
    last_attempt: u64,
}

impl Target {
    pub fn has(&self, token: Token) -> bool {
        self.connection.as_ref().is_some_and(|(_, own)| *own == token)
    }

    /// Accepts the request in `info`, in place of any earlier connection.
    pub fn admit(
        &mut self,
        (info, pass): (Info, Pass),
        token: Token,
        secret: Secret,
        (lower, me): (&Lower, &Identity),
    ) -> Result<()> {
        let attempt = pass.attempt.get();
        let seal = |side| me.seal_pass(side, secret.reversed(), attempt);
        let is_genuine = are_same(seal(Side::Caller), pass.seal) && attempt > self.last_attempt;
        let Some(registrar) = lower.registrar().filter(|_| is_genuine) else {
            return Err(Errno::EKEYREJECTED.because("its pass is not for this link, or was used"));
        };
        // Nothing of the old connection may land after what the new one brings.
        (self.connection, self.last_attempt) = (None, attempt);
        let has_closed = registrar.has_closed(pass.doubted.get()).into();
        let entry = Entry { seal: seal(Side::Callee), has_closed };
        let queues = Queues { transmits: 1, receives: 1, shared: None };
        let endpoint = lower.endpoint(info, token, queues)?;
        endpoint.accept(entry.as_bytes())?;
        self.connection = Some((endpoint, token));
        Ok(())
    }

    /// Keeps the endpoint's closing from waiting for the peer, where the provider can.
    pub fn evict(&self) {
        self.connection.iter().for_each(|(it, _)| _ = it.evict(PeerId::ANY));
    }

    /// Ends the peer's access, also to payloads that cannot be revoked.
    pub fn close(&mut self) {
        self.connection = None;
    }
}

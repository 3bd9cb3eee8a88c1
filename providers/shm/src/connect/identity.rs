//! What an endpoint shows in a handshake, and what it demands of its peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use weft_api::Result;
use weft_connect::{PeerTimeout, Policy, Provider};

use super::hello::{Hello, KeyDigest};
use super::listener::Namespace;
use crate::link::Peer;
use crate::name::Name;
use crate::regions::Host;
use crate::socket::Socket;

pub struct Identity {
    name: Name,
    namespace: Namespace,
    key: KeyDigest,
    timeout: PeerTimeout,
    host: Arc<Host>,
    /// The file of the endpoint's own segment.
    segment: OwnedFd,
}

impl Identity {
    pub fn new(
        name: Name,
        namespace: Namespace,
        (key, timeout): (KeyDigest, PeerTimeout),
        host: Arc<Host>,
        segment: OwnedFd,
    ) -> Self {
        Self { name, namespace, key, timeout, host, segment }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn policy(&self) -> Policy {
        Policy { provider: Provider::Shm, timeout: self.timeout }
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// Sends our hello, our segment and our table. A caller also sends the link's `rings`.
    pub fn send_hello(
        &self,
        socket: &Socket,
        link: usize,
        rings: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let hello = Hello::new(link, self.name.clone(), self.key);
        let files: Vec<_> =
            [self.segment.as_fd(), self.host.regions().file()].into_iter().chain(rings).collect();
        socket.send(&hello.encode(), &files)
    }

    /// Sends a hello without memory, from which a caller can tell why it is refused.
    pub fn send_refusal(&self, socket: &Socket) {
        // Closing with unread input would reset the connection, and hide the answer.
        socket.discard();
        let hello = Hello::new(0, self.name.clone(), self.key.concealed());
        let _ = socket.send(&hello.encode(), &[]);
    }

    /// Checks the peer's hello, if it has come, and leaves it in the socket.
    pub fn peek_hello(&self, socket: &Socket) -> Result<Option<(Peer, Vec<OwnedFd>)>> {
        let Some(message) = socket.peek()? else { return Ok(None) };
        let hello = Hello::decode(&message.bytes)?;
        self.key.check(hello.key)?;
        let process = hello.sender(socket.identify()?);
        let Hello { name, doorbell_bit, .. } = hello;
        Ok(Some((Peer { name, process, doorbell_bit }, message.files)))
    }
}

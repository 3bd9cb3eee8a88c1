//! A socket during its handshake.

use weft_api::{Errno, Error, Result};
use weft_connect::is_hangup;

use crate::socket::Socket;
use crate::wire::{Decoded, Greeting};

#[derive(Debug)]
pub struct HandshakeSocket {
    socket: Socket,
    /// The start of the next greeting.
    partial: Vec<u8>,
}

impl From<Socket> for HandshakeSocket {
    fn from(socket: Socket) -> Self {
        Self { socket, partial: Vec::new() }
    }
}

impl HandshakeSocket {
    pub fn inner(&self) -> &Socket {
        &self.socket
    }

    pub fn into_inner(self) -> Socket {
        self.socket
    }

    /// Fails with `EAGAIN` while the socket is connecting. A greeting always fits its buffer.
    pub fn send(&self, greeting: &Greeting) -> Result<()> {
        let bytes = greeting.encode();
        match self.socket.send([&bytes[..], &[], &[]].map(Into::into)).map_err(as_reset)? {
            0 => Err(Errno::EAGAIN.into()),
            sent if sent == bytes.len() => Ok(()),
            _ => Err(Errno::ENOBUFS.because("the kernel is short of socket memory")),
        }
    }

    /// The next greeting, once it is whole. What follows it stays in the socket.
    pub fn receive(&mut self) -> Result<Option<Greeting>> {
        loop {
            match Greeting::decode(&self.partial)? {
                Decoded::Whole(greeting) => {
                    self.partial.clear();
                    return Ok(Some(greeting));
                }
                Decoded::Missing(count) => {
                    let mut more = vec![0; count];
                    match self.socket.receive(&mut more).map_err(as_reset)? {
                        0 => return Ok(None),
                        len => self.partial.extend_from_slice(&more[..len]),
                    }
                }
            }
        }
    }
}

/// In a handshake it makes no difference how the peer hung up.
fn as_reset(error: Error) -> Error {
    if is_hangup(&error) { Errno::ECONNRESET.into() } else { error }
}

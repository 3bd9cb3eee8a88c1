//! A socket during its handshake.

use weft_api::{Errno, Result};

use crate::socket::Socket;
use crate::wire::{Decoded, Greeting};

#[derive(Debug)]
pub struct Line {
    pub socket: Socket,
    heard: Vec<u8>,
}

impl Line {
    pub fn new(socket: Socket) -> Self {
        Self { socket, heard: Vec::new() }
    }

    /// `EAGAIN` while the socket is still connecting. Greetings are far smaller than its buffer.
    pub fn say(&self, greeting: &Greeting) -> Result<()> {
        let bytes = greeting.encode();
        match self.socket.send([&bytes, &[], &[]])? {
            0 => Err(Errno::EAGAIN.into()),
            sent if sent == bytes.len() => Ok(()),
            _ => Err(Errno::ENOBUFS.because("the kernel is short of socket memory")),
        }
    }

    /// The next greeting, once it is whole. What follows it stays in the socket.
    pub fn hear(&mut self) -> Result<Option<Greeting>> {
        loop {
            match Greeting::decode(&self.heard)? {
                Decoded::Whole(greeting) => {
                    self.heard.clear();
                    return Ok(Some(greeting));
                }
                Decoded::Missing(count) => {
                    let mut more = vec![0; count];
                    match self.socket.receive(&mut more, &mut [])? {
                        0 => return Ok(None),
                        len => self.heard.extend_from_slice(&more[..len]),
                    }
                }
            }
        }
    }
}

//! The socket beside a link. It carries the hellos with their segments, then only wake-up calls.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno as Os;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use weft_api::{Errno, Error, Result};
use weft_runtime::CloseOnFork;

use crate::connect::hello;

/// The most segments that come with a hello.
const FILE_LIMIT: usize = 3;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(FILE_LIMIT + 1));

pub struct Socket(CloseOnFork);

/// What came over a socket, with the files of its segments.
pub struct Message {
    pub bytes: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

impl Socket {
    pub fn new() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
            .map(Self::from)
            .map_err(|error| Error::from(error).during("opening a socket"))
    }

    /// The peer's process id, which is zero in a foreign namespace. Another user is refused.
    pub fn identify(&self) -> Result<libc::pid_t> {
        let peer = weft_runtime::peer_credentials(self.as_fd())?;
        let user = rustix::process::geteuid().as_raw();
        if peer.uid != user {
            return Err(Errno::EACCES.because(format!("it runs as user {}, not {user}", peer.uid)));
        }
        Ok(peer.pid)
    }

    pub fn send(&self, message: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        match net::sendmsg(self, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL) {
            Err(error @ Os::TOOMANYREFS) => Err(Error::from(error).errno().because(
                "this user's processes have yet to read more descriptors than `ulimit -n`; some may be stopped",
            )),
            sent => Ok(sent.map(drop)?),
        }
    }

    /// Copies the next message, if there is one. It stays until it is [discarded](Self::discard),
    /// so that a shortage of descriptors or memory loses nothing.
    pub fn peek(&self) -> Result<Option<Message>> {
        let (mut message, mut space) =
            ([0; hello::LIMIT + 1], [MaybeUninit::uninit(); CONTROL_LEN]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let mut ends = 0;
        let peeked = loop {
            match net::recvmsg(self, &mut [IoSliceMut::new(&mut message)], &mut control, flags) {
                Ok(peeked) if peeked.bytes > 0 => break peeked,
                // The kernel looks for a message and then for the end, and both can come in between.
                Ok(_) if ends == 0 => ends += 1,
                Ok(_) => return Err(Errno::ECONNRESET.into()),
                Err(Os::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        };
        let mut files = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                files.extend(rights);
            }
        }
        if peeked.flags.contains(ReturnFlags::CTRUNC) && files.len() <= FILE_LIMIT {
            return Err(Error::from(Errno::EMFILE).during("receiving a peer's shared memory"));
        }
        Ok(Some(Message { bytes: message[..peeked.bytes].to_vec(), files }))
    }

    /// Drops the next message.
    pub fn discard(&self) {
        let _ = net::recv(self, &mut [0; 1], RecvFlags::empty());
    }

    /// Makes the peer's descriptor readable. If the socket is full or closed, it is already.
    #[cold]
    pub fn wake_peer(&self) {
        let _ = net::send(self, &[0], SendFlags::NOSIGNAL);
    }

    /// Whether the peer has closed its end, or will write nothing more.
    pub fn has_hung_up(&self) -> bool {
        let mut asked = [PollFd::new(self, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut asked, Some(&Timespec::default()))) == Ok(1)
    }

    /// Tells the peer that nothing more will be written.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Write);
    }
}

impl From<OwnedFd> for Socket {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Non-blocking TCP sockets that raise no signal and outlive neither `exec` nor their owner.

use std::io;
use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use libc::c_int;
use rustix::io::Errno as Code;
use rustix::net::{self, RecvFlags, SocketFlags};
use socket2::{Domain, SockRef, Type};
use weft_api::{Errno, Error, Result};
use weft_runtime::CloseOnFork;
use weft_transport::{SharedBytes, SharedLanding};

/// The kernel's `TCP_ESTABLISHED`, as `tcpi_state` reports it.
const ESTABLISHED: u8 = 1;

#[derive(Debug)]
pub struct Socket(CloseOnFork);

impl Socket {
    /// A socket of that address's family.
    pub fn new(like: SocketAddr) -> Result<Self> {
        let socket =
            socket2::Socket::new(Domain::for_address(like), Type::STREAM.nonblocking(), None);
        Ok(Self(OwnedFd::from(socket.map_err(explained)?).into()))
    }

    /// A socket at an address, which may be that of a server that has just ended.
    pub fn bound(address: SocketAddr) -> Result<Self> {
        let socket = Self::new(address)?;
        socket.control().set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.control().set_only_v6(true)?;
        }
        if address.ip().is_loopback() {
            socket.stay_on_this_host();
        }
        let bound = socket.control().bind(&address.into()).map_err(Error::from);
        bound.map_err(|error| error.during(format_args!("binding to {address}")))?;
        Ok(socket)
    }

    /// Nothing congests within a host, and BBR's pacing, a timer for each burst, halves the rate
    /// there. Once BBR has begun, its pacing stays, so this must come before the connection.
    pub fn stay_on_this_host(&self) {
        // Every kernel has Reno, for every user. Only a route that locks its algorithm refuses it.
        let _ = self.control().set_tcp_congestion(b"reno");
    }

    /// The next connection and where it comes from, if one waits.
    pub fn accept(&self) -> Result<Option<(Self, SocketAddr)>> {
        match net::acceptfrom_with(self, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok((fd, from)) => {
                let socket = Self(fd.into());
                Ok(from.and_then(|from| from.try_into().ok()).map(|from| (socket, from)))
            }
            Err(Code::AGAIN | Code::CONNABORTED) => Ok(None),
            Err(error) => Err(explained(error.into())),
        }
    }

    /// Starts to connect; the first send or receive tells how it went.
    pub fn start_connecting(&self, peer: SocketAddr) -> Result<()> {
        match net::connect(self, &peer) {
            Ok(()) | Err(Code::INPROGRESS) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn control(&self) -> SockRef<'_> {
        self.into()
    }

    fn raw(&self) -> c_int {
        self.as_fd().as_raw_fd()
    }

    pub fn shut(&self, direction: Shutdown) {
        // Fails only if there is no connection any more.
        let _ = self.control().shutdown(direction);
    }

    /// Has closing discard what is unsent, and leave no trace in the kernel.
    pub fn reset_on_close(&self) {
        // Fails only in a forked child, which has no socket.
        let _ = self.control().set_linger(Some(Duration::ZERO));
    }

    pub fn listen(&self, backlog: i32) -> Result<()> {
        let address = self.local()?;
        let listening = self.control().listen(backlog).map_err(Error::from);
        listening.map_err(|error| error.during(format_args!("listening at {address}")))
    }

    pub fn local(&self) -> Result<SocketAddr> {
        Ok(net::getsockname(self)?.try_into()?)
    }

    /// Sends what there is room for, which may be nothing.
    #[inline]
    pub fn send(&self, parts: [SharedBytes<'_>; 3]) -> Result<usize> {
        let (fd, flags) = (self.raw(), libc::MSG_NOSIGNAL);
        // SAFETY: the kernel only reads the parts, and only during the call.
        let sent = outcome(unsafe {
            match (parts, parts.map(SharedBytes::is_empty)) {
                ([only, ..], [_, true, true]) | ([_, only, _], [true, _, true]) => {
                    libc::send(fd, only.as_ptr().cast(), only.len(), flags)
                }
                _ => {
                    let mut parts = parts.map(|part| iovec(part.as_ptr().cast_mut(), part.len()));
                    libc::sendmsg(fd, &message(&mut parts), flags)
                }
            }
        });
        match sent {
            Err(Code::AGAIN | Code::NOBUFS | Code::NOMEM) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Fills `room` with what has arrived, which may be nothing. The end of the stream is
    /// `EPIPE`, which is also what a send gets once the peer has closed.
    #[inline]
    pub fn receive(&self, room: &mut [u8]) -> Result<usize> {
        arrival(net::recv(self, room, RecvFlags::empty()).map(|(_, len)| len))
    }

    /// The same, but fills `landing` before `room`.
    #[inline]
    pub fn receive_both(&self, mut landing: SharedLanding<'_>, room: &mut [u8]) -> Result<usize> {
        let mut parts =
            [iovec(landing.as_mut_ptr(), landing.len()), iovec(room.as_mut_ptr(), room.len())];
        // SAFETY: both parts are writable, and the kernel uses them only during the call.
        arrival(outcome(unsafe { libc::recvmsg(self.raw(), &mut message(&mut parts), 0) }))
    }

    /// Whether anything has arrived, without taking it.
    pub fn has_input(&self) -> bool {
        matches!(net::recv(self, &mut [0; 1], RecvFlags::PEEK), Ok((_, 1..)))
    }

    /// Why a connection is no longer established. Only the first to ask learns of a reset.
    pub fn take_error(&self) -> Error {
        match self.control().take_error() {
            Ok(None) => Code::PIPE.into(),
            Ok(Some(error)) | Err(error) => error.into(),
        }
    }

    /// How many bytes the peer's kernel has yet to acknowledge; an end of stream counts as one.
    /// A reset leaves the figure as it was, and a local disconnect adds a window to it.
    pub fn unacknowledged(&self) -> usize {
        let mut count: c_int = 0;
        // SAFETY: `SIOCOUTQ`, which is `TIOCOUTQ`, writes one int.
        unsafe { libc::ioctl(self.raw(), libc::TIOCOUTQ, &mut count) };
        count as usize
    }

    /// How many of those the kernel has yet to send for the first time.
    #[inline]
    pub fn unsent(&self) -> usize {
        let mut count: c_int = 0;
        // SAFETY: `SIOCOUTQNSD` writes one int.
        unsafe { libc::ioctl(self.raw(), libc::SIOCOUTQNSD as _, &mut count) };
        count as usize
    }

    /// The kernel's view of the connection; all zeros if it has none.
    pub fn statistics(&self) -> libc::tcp_info {
        let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: the structure is plain numbers, and the kernel writes at most `len` bytes.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let to = (&raw mut info).cast();
            libc::getsockopt(self.raw(), libc::IPPROTO_TCP, libc::TCP_INFO, to, &mut len);
            info
        }
    }

    pub fn is_established(&self) -> bool {
        self.statistics().tcpi_state == ESTABLISHED
    }

    /// Sets an option that `socket2` lacks.
    pub fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (from, len) = ((&raw const value).cast(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the kernel reads one int.
        match unsafe { libc::setsockopt(self.raw(), level, name, from, len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[inline]
fn iovec(base: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: base.cast(), iov_len: len }
}

/// rustix takes only slices, which memory that another thread may be using cannot be.
#[inline]
fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros are a message with no address, parts or control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

/// What a system call that has just returned this count means.
#[inline]
fn outcome(count: isize) -> Result<usize, Code> {
    let code = || Code::from_io_error(&io::Error::last_os_error()).unwrap_or(Code::IO);
    usize::try_from(count).map_err(|_| code())
}

#[inline]
fn arrival(outcome: Result<usize, Code>) -> Result<usize> {
    match outcome {
        Ok(0) => Err(Code::PIPE.into()),
        Err(Code::AGAIN) => Ok(0),
        outcome => Ok(outcome?),
    }
}

/// Gives the usual failure to make a descriptor its remedy.
pub fn explained(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Errno::EMFILE
            .because("out of file descriptors; each peer takes one, so raise ulimit -n"),
        _ => error.into(),
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A child between `vfork` and `exec` still holds it, so closing alone would not end it.
        self.shut(Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_accepted_on_loopback_is_not_paced() {
        let listener = Socket::bound("127.0.0.1:0".parse().unwrap()).unwrap();
        listener.listen(1).unwrap();
        let _caller = std::net::TcpStream::connect(listener.local().unwrap()).unwrap();
        let (accepted, _) =
            std::iter::repeat_with(|| listener.accept().unwrap()).flatten().next().unwrap();
        assert!(accepted.control().tcp_congestion().unwrap().starts_with(b"reno\0"));
    }
}

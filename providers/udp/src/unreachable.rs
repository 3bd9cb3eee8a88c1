//! A socket's error queue, where the kernel puts what ICMP says of datagrams that it sent.
//!
//! With `IP_RECVERR` each ICMP error also fails the socket's next call, whichever peer that is for.
//! So the queue is read only after a call has failed, which costs the data path nothing. It must be
//! read then: until it is empty it takes from the receive buffer, and `poll` reports the socket.

use std::io;
use std::mem;
use std::os::fd::{AsFd, AsRawFd};

use weft_api::Segment;

use crate::socket::{Control, Socket};

/// How much of a datagram is reported: what the domain's `max_err_data` allows.
const QUOTE_LIMIT: usize = size_of::<libc::sockaddr_in6>();

/// The most errors that one call reads, so that a flood of them cannot keep it.
const BATCH: usize = 64;

/// The value of an `IP_RECVERR` or `IPV6_RECVERR` control message.
#[repr(C)]
struct ExtendedError {
    error: libc::sock_extended_err,
    offender: libc::sockaddr_in6,
}

/// Reads the error queue, and gives the start of each datagram that found nobody at its port.
#[cold]
pub fn drain(socket: &Socket, mut each: impl FnMut(&[u8])) {
    let mut quote = [0; QUOTE_LIMIT];
    for _ in 0..BATCH {
        match next_error(socket, &mut quote) {
            // Both families give this number to "port unreachable" alone.
            Ok((libc::ECONNREFUSED, len)) => each(&quote[..len]),
            Ok(_) => {}
            Err(_) => return socket.note_errors_read(),
        }
    }
}

/// The next error's number, and the length of its quote.
fn next_error(socket: &Socket, quote: &mut [u8]) -> io::Result<(i32, usize)> {
    let mut iovec = Segment::from(quote);
    // SAFETY: zero is valid for each of these C structures.
    let (mut message, mut control): (libc::msghdr, Control<ExtendedError>) =
        unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = ((&raw mut iovec).cast(), 1);
    message.msg_controllen = size_of_val(&control) as _;
    message.msg_control = (&raw mut control).cast();
    // SAFETY: the message points to memory that is writable for the lengths given. A segment is
    // laid out as an iovec.
    let len =
        unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) };
    let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
    Ok((control.value.error.ee_errno as i32, len))
}

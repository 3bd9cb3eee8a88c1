//! The system calls: a socket's options, and datagrams in and out with the kernel's offloads.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::c_int;
use socket2::{Domain, MsgHdr, SockAddr, SockRef, Type};
use weft_api::{Error, Result, Segment, ip};
use weft_runtime::CloseOnFork;

/// Asked for each way; the kernel grants at most `net.core.rmem_max` and `wmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

/// Holds any datagram, and any run of them that the kernel has joined (UDP GRO).
pub const SLOT_BYTES: usize = 1 << 16;

/// The most slots that one call fills.
pub const SLOTS: usize = 8;

/// Tries of a send that may have failed only because an ICMP error was pending.
const SEND_TRIES: usize = 3;

pub struct Socket {
    /// A forked child neither keeps the port in use nor speaks in its parent's name.
    fd: CloseOnFork,
    /// Whether the kernel joins and cuts datagrams. One that cannot would send a batch as one.
    has_offloads: bool,
    /// Whether it has an error queue.
    queues_errors: bool,
    /// Whether a call has failed since that was last found empty.
    has_failed: Cell<bool>,
}

impl Socket {
    /// The calls that `socket2` wraps.
    pub fn calls(&self) -> SockRef<'_> {
        SockRef::from(self)
    }

    #[inline]
    pub fn has_offloads(&self) -> bool {
        self.has_offloads
    }

    /// "Probe" also ignores what ICMP has claimed of the path, as RFC 8899 asks.
    pub fn forbid_fragments(&self, forbids: bool) -> io::Result<()> {
        let socket = self.calls();
        if socket.local_addr()?.is_ipv4() {
            let mode = if forbids { libc::IP_PMTUDISC_PROBE } else { libc::IP_PMTUDISC_WANT };
            return set(&socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, mode);
        }
        let mode = if forbids { libc::IPV6_PMTUDISC_PROBE } else { libc::IPV6_PMTUDISC_WANT };
        set(&socket, libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, mode)?;
        set(&socket, libc::SOL_IPV6, libc::IPV6_DONTFRAG, forbids.into())
    }

    /// Gives it an [error queue](crate::unreachable), or takes that away.
    pub fn queue_errors(&mut self, wanted: bool) -> io::Result<()> {
        let (level, name) = match self.calls().local_addr()?.is_ipv4() {
            true => (libc::SOL_IP, libc::IP_RECVERR),
            false => (libc::SOL_IPV6, libc::IPV6_RECVERR),
        };
        set(&self.calls(), level, name, wanted.into())?;
        self.queues_errors = wanted;
        Ok(())
    }

    /// Whether its error queue is worth reading.
    #[inline]
    pub fn may_have_errors(&self) -> bool {
        self.has_failed.get()
    }

    pub fn note_errors_read(&self) {
        self.has_failed.set(false);
    }

    /// Returns whether the error may be about an earlier datagram, and not about this call.
    fn note_failure(&self, error: &io::Error) -> bool {
        let is_queued = self.queues_errors && error.kind() != ErrorKind::WouldBlock;
        self.has_failed.set(self.has_failed.get() || is_queued);
        is_queued
    }

    /// Makes a send's outcome what it would be without an error queue.
    #[inline]
    fn send_with(&self, mut send: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        let mut tries = 0;
        loop {
            let Err(error) = send() else { return Ok(()) };
            tries += 1;
            if self.queues_errors && error.raw_os_error() == Some(libc::ENOBUFS) {
                // The interface's queue has dropped it, which is a loss like any other.
                return Ok(());
            }
            if !self.note_failure(&error) || tries == SEND_TRIES {
                return Err(error);
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A bound socket that never blocks. With `shared`, others may bind there too.
pub fn bind(address: SocketAddr, shared: bool) -> Result<Socket> {
    let open = || {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_recv_buffer_size(BUFFER_BYTES)?;
        socket.set_send_buffer_size(BUFFER_BYTES)?;
        socket.set_reuse_address(shared)?;
        let has_offloads = set(&socket, libc::SOL_UDP, libc::UDP_GRO, 1).is_ok();
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        let fd = OwnedFd::from(socket).into();
        io::Result::Ok(Socket {
            fd,
            has_offloads,
            queues_errors: false,
            has_failed: Cell::new(false),
        })
    };
    open().map_err(|error| Error::from(error).during(format_args!("opening UDP port {address}")))
}

fn set(socket: &socket2::Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (pointer, len) = ((&raw const value).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the value is readable for that length.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The index of the interface that has this address; zero leaves the choice to the kernel.
pub fn interface_index(address: IpAddr) -> u32 {
    ip::interface_of(address).map_or(0, |interface| interface.index)
}

/// A control message that holds one small value.
#[repr(C)]
pub struct Control<T> {
    header: libc::cmsghdr,
    pub value: T,
}

/// Sends one datagram.
pub fn send(socket: &Socket, to: &SockAddr, parts: &[IoSlice<'_>]) -> io::Result<()> {
    let message = MsgHdr::new().with_addr(to).with_buffers(parts);
    socket.send_with(|| socket.calls().sendmsg(&message, 0).map(drop))
}

/// Sends `bytes` as datagrams of `stride` bytes, but for a shorter last one.
pub fn send_segmented(socket: &Socket, to: &SockAddr, bytes: &[u8], stride: u16) -> io::Result<()> {
    let mut iovec = Segment::from(bytes);
    // SAFETY: zero is valid for each of these C structures, and the kernel only reads what the
    // message points to. A segment is laid out as an iovec.
    socket.send_with(|| unsafe {
        let mut control = Control { header: mem::zeroed(), value: stride };
        control.header.cmsg_len = libc::CMSG_LEN(size_of::<u16>() as u32) as _;
        (control.header.cmsg_level, control.header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        (message.msg_iov, message.msg_iovlen) = ((&raw mut iovec).cast(), 1);
        message.msg_controllen = control.header.cmsg_len;
        message.msg_control = (&raw mut control).cast();
        let sent = libc::sendmsg(socket.as_fd().as_raw_fd(), &message, 0);
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    })
}

/// What arrived in one slot: datagrams of `stride` bytes from one source, the last maybe shorter.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub len: usize,
    pub stride: usize,
    name: [u8; size_of::<libc::sockaddr_in6>()],
    name_len: usize,
}

impl Arrival {
    /// The kernel zeroes padding and the flow label, so this is the canonical address.
    pub fn source(&self) -> &[u8] {
        &self.name[..self.name_len]
    }
}

/// Fills one slot of `memory` for each of `arrivals`, as far as datagrams wait. Returns how many.
pub fn receive(socket: &Socket, memory: &mut [u8], arrivals: &mut [Arrival]) -> usize {
    // SAFETY: zero is valid for each of these C structures.
    let (mut messages, mut controls): ([libc::mmsghdr; SLOTS], [Control<c_int>; SLOTS]) =
        unsafe { mem::zeroed() };
    let mut iovecs = [Segment::default(); SLOTS];
    let mut count = 0;
    let slots = memory.chunks_exact_mut(SLOT_BYTES).zip(&mut *arrivals);
    let parts = messages.iter_mut().zip(&mut controls).zip(&mut iovecs);
    for ((slot, arrival), ((message, control), iovec)) in slots.zip(parts) {
        *iovec = slot.into();
        let message = &mut message.msg_hdr;
        message.msg_namelen = arrival.name.len() as libc::socklen_t;
        message.msg_name = arrival.name.as_mut_ptr().cast();
        (message.msg_iov, message.msg_iovlen) = ((&raw mut *iovec).cast(), 1);
        message.msg_controllen = size_of_val(control) as _;
        message.msg_control = (&raw mut *control).cast();
        count += 1;
    }
    let no_timeout = std::ptr::null_mut();
    // SAFETY: the first `count` messages point to memory that is writable for the lengths given.
    let filled = unsafe {
        libc::recvmmsg(socket.as_fd().as_raw_fd(), messages.as_mut_ptr(), count, 0, no_timeout)
    };
    let filled = usize::try_from(filled).unwrap_or_else(|_| {
        socket.note_failure(&io::Error::last_os_error());
        0
    });
    for ((arrival, message), control) in arrivals[..filled].iter_mut().zip(&messages).zip(&controls)
    {
        arrival.len = message.msg_len as usize;
        arrival.name_len = message.msg_hdr.msg_namelen as usize;
        let joined = control.header.cmsg_type == libc::UDP_GRO && control.value > 0;
        arrival.stride = if joined { control.value as usize } else { arrival.len };
    }
    filled
}

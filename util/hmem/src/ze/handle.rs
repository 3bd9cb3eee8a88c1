//! Intel's IPC handles, which start with a descriptor of the exporter's.
//!
//! An *opaque* handle also names the exporter, and the driver fetches the descriptor itself. With a
//! *plain* one that is left to us. `pidfd_getfd` needs the right to trace the exporter, which sibling
//! processes often lack. So the exporter also lends the descriptor over a socket, to whoever shows
//! the token that it has put in the handle's spare end.

#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};
use weft_api::{Errno, Result};
use weft_runtime::CloseOnFork;
use weft_runtime::service::{self, Task, TaskHandle};
use zerocopy::{FromBytes, IntoBytes};

use crate::backend::{Allocation, IpcHandle};
use crate::exit;
use crate::shared::lock;

const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(1));
/// How long an exporter that is stopped is waited for.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Requests that are answered in one turn of the service thread.
const BATCH: usize = 64;

type Token = [u8; 8];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Layout {
    descriptor: RawFd,
    /// Places the allocation within what the descriptor names.
    _place: [u8; 12],
    /// A plain handle has its kind of memory here, which is zero for a device's, and nothing after it.
    exporter: i32,
    _rest: [u8; 28],
    /// These two are ours, and only in a plain handle.
    socket: Token,
    token: Token,
}

/// A peer's handle as this process's driver must be given it, and the descriptor that it then names.
pub fn adopt(owner: Pid, handle: &IpcHandle) -> Result<(IpcHandle, Option<OwnedFd>)> {
    let mut layout: Layout = zerocopy::transmute!(*handle);
    match layout.exporter {
        0 => {}
        exporter if exporter == owner.as_raw_pid() => return Ok((*handle, None)),
        // The driver would take a descriptor from a stranger.
        _ => {
            return Err(
                Errno::EOPNOTSUPP.because("the exporter is in another process id namespace")
            );
        }
    }
    let descriptor = pidfd_open(owner, PidfdFlags::empty())
        .and_then(|process| pidfd_getfd(process, layout.descriptor, PidfdGetfdFlags::empty()))
        .or_else(|_| {
            borrow(&layout).map_err(|error| error.during("asking for a peer's dma-buf"))
        })?;
    (layout.descriptor, layout.socket, layout.token) = (descriptor.as_raw_fd(), [0; _], [0; _]);
    Ok((zerocopy::transmute!(layout), Some(descriptor)))
}

fn random() -> Result<Token> {
    let mut token = Token::default();
    getrandom(&mut token, GetRandomFlags::empty())?;
    Ok(token)
}

fn address(name: Token) -> Result<SocketAddrUnix> {
    let name = format!("weft-ze-{:016x}", u64::from_ne_bytes(name));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn bound_socket(name: Token) -> Result<CloseOnFork> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &address(name)?)?;
    Ok(socket.into())
}

fn borrow(layout: &Layout) -> Result<OwnedFd> {
    let socket = bound_socket(random()?)?;
    for direction in [Timeout::Send, Timeout::Recv] {
        set_socket_timeout(&socket, direction, Some(TIMEOUT))?;
    }
    net::connect(&socket, &address(layout.socket)?)?;
    net::send(&socket, &layout.token, SendFlags::NOSIGNAL)?;
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let lent = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    lent.ok_or_else(|| Errno::ENOENT.because("it has freed the memory"))
}

/// The exporter's side. Its socket opens with the first plain handle.
#[derive(Default)]
pub struct Lender(OnceLock<Result<(Arc<Desk>, TaskHandle)>>);

impl Lender {
    /// The handle to give to peers.
    pub fn offer(&self, allocation: &Allocation, handle: IpcHandle) -> IpcHandle {
        let mut layout: Layout = zerocopy::transmute!(handle);
        if layout.exporter == 0
            && let (Ok((desk, _)), Ok(token)) = (self.0.get_or_init(Desk::open), random())
        {
            lock(&desk.offers).insert(allocation.base, (token, *allocation, layout.descriptor));
            (layout.socket, layout.token) = (desk.name, token);
        }
        zerocopy::transmute!(layout)
    }
}

struct Desk {
    name: Token,
    socket: CloseOnFork,
    /// What was last exported at each base address. The descriptors are the driver's.
    offers: Mutex<HashMap<usize, (Token, Allocation, RawFd)>>,
}

impl Desk {
    fn open() -> Result<(Arc<Self>, TaskHandle)> {
        let name = random()?;
        let desk = Arc::new(Self { name, socket: bound_socket(name)?, offers: Mutex::default() });
        let task = service::register(Arc::downgrade(&desk) as Weak<dyn Task>)?;
        task.watch(desk.socket.as_fd())?;
        Ok((desk, task))
    }

    fn copy_of(&self, token: Token) -> Option<OwnedFd> {
        let (_, allocation, number) = *lock(&self.offers).values().find(|it| it.0 == token)?;
        let _delay = exit::delay()?;
        // The driver closes it when the memory is freed, and the number may then be another file's.
        super::duplicate(number).ok().filter(|_| crate::is_live(&allocation))
    }
}

impl Task for Desk {
    fn run(&self, _: Instant, _prompted: bool) -> Option<Instant> {
        for _ in 0..BATCH {
            let mut token = Token::default();
            let (_, _, asker) =
                net::recvfrom(&self.socket, &mut token, RecvFlags::DONTWAIT).ok()?;
            let (Some(asker), copy) = (asker, self.copy_of(token)) else { continue };
            let (file, mut space) =
                (copy.as_ref().map(AsFd::as_fd), [MaybeUninit::uninit(); CONTROL_LEN]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            // An asker that has gone needs no answer.
            _ = net::sendmsg_addr(&self.socket, &asker, &[IoSlice::new(&[0])], &mut control, flags);
        }
        None
    }
}

//! Where endpoints meet: a Unix socket for each, with an abstract name or in a directory.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use rustix::io::Errno as Os;
use rustix::net::{self, SocketAddrUnix, SocketFlags};
use weft_api::{Errno, Error, Result};

use crate::name::Name;
use crate::socket::Socket;

/// The kernel lowers it to `net.core.somaxconn`. A caller that finds it full tries again.
const BACKLOG: i32 = 4096;

/// Where the names of endpoints' sockets are looked up.
#[derive(Clone)]
pub enum Namespace {
    /// The network namespace's abstract names.
    Abstract,
    Directory(PathBuf),
}

impl Namespace {
    fn path(&self, name: &Name) -> Option<PathBuf> {
        let Self::Directory(directory) = self else { return None };
        let file = name.as_str().replace('%', "%25").replace('/', "%2f");
        Some(directory.join(format!("weft-shm.{file}")))
    }

    fn socket_address(&self, name: &Name) -> Result<SocketAddrUnix> {
        match self.path(name) {
            None => Ok(SocketAddrUnix::new_abstract_name(
                format!("weft-shm.{}", name.as_str()).as_bytes(),
            )?),
            Some(path) => SocketAddrUnix::new(&path).map_err(|_| {
                Errno::EINVAL
                    .because(format!("{path:?} is too long for a socket; shorten FI_SHM_DIR"))
            }),
        }
    }

    /// Connects to an endpoint, or gives `None` if nobody takes calls under that name now.
    pub fn connect(&self, name: &Name) -> Result<Option<Socket>> {
        let socket = Socket::new()?;
        match net::connect(&socket, &self.socket_address(name)?) {
            Ok(()) => Ok(Some(socket)),
            Err(Os::CONNREFUSED | Os::NOENT | Os::AGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

pub struct Listener {
    socket: Socket,
    /// The socket's file, and the process that is to remove it.
    file: Option<(PathBuf, u32)>,
}

impl Listener {
    pub fn open(namespace: &Namespace, name: &Name) -> Result<Self> {
        let (socket, address, path) =
            (Socket::new()?, namespace.socket_address(name)?, namespace.path(name));
        let mut bound = net::bind(&socket, &address);
        // A killed endpoint leaves its file behind.
        if let (Err(Os::ADDRINUSE), Some(path)) = (bound, &path)
            && net::connect(Socket::new()?, &address) == Err(Os::CONNREFUSED)
        {
            bound = rustix::fs::unlink(path).and_then(|()| net::bind(&socket, &address));
        }
        bound.and_then(|()| net::listen(&socket, BACKLOG)).map_err(|error| {
            let place = path.as_ref().map(|path| format!(" at {path:?}")).unwrap_or_default();
            Error::from(error).during(format_args!("listening as {name}{place}"))
        })?;
        Ok(Self { socket, file: path.map(|path| (path, std::process::id())) })
    }

    pub fn accept(&self) -> Result<Option<Socket>> {
        match net::accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => Ok(Some(socket.into())),
            Err(Os::AGAIN) => Ok(None),
            Err(error) => Err(Error::from(error).during("accepting a peer")),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, owner)) = &self.file
            && *owner == std::process::id()
        {
            let _ = rustix::fs::unlink(path);
        }
    }
}

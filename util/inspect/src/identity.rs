//! How a reader tells whose an endpoint is, even if that process cannot answer.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::record::Hex;

/// The bits of an incarnation that count its library's endpoints.
const COUNT_BITS: u32 = 20;
const PREFIX: &str = "weft-inspect.";

/// A random number for one copy of the library in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Library(Hex);

impl Library {
    /// This one. A forked child gets its own.
    pub(crate) fn own() -> Self {
        // The low bits hold the process's id, so that this needs no lock which a fork could strand.
        static KNOWN: AtomicU64 = AtomicU64::new(0);
        let process = u64::from(std::process::id()) % (1 << COUNT_BITS);
        let is_ours = |known: u64| known != 0 && known % (1 << COUNT_BITS) == process;
        let fresh =
            || RandomState::new().hash_one((process, Instant::now())) << COUNT_BITS | process;
        _ = KNOWN.fetch_update(Relaxed, Relaxed, |known| (!is_ours(known)).then(fresh));
        Self(Hex(KNOWN.load(Relaxed) >> COUNT_BITS))
    }
}

/// Tells an endpoint from all others, also from earlier ones at its address. Its peers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation(pub Hex);

impl Incarnation {
    /// For an endpoint that is being opened.
    pub fn next() -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(1);
        let count = OPENED.fetch_add(1, Relaxed) % (1 << COUNT_BITS);
        Self(Hex(Library::own().0.0 << COUNT_BITS | count))
    }

    /// The library that has opened it.
    pub fn library(self) -> Library {
        Library(Hex(self.0.0 >> COUNT_BITS))
    }
}

/// The abstract name of a responder's socket. Anyone can take any name, so it proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SocketName {
    /// The effective user, in the process's own namespace.
    pub user: u32,
    /// The same for the process.
    pub pid: i32,
    /// Whose it is.
    pub library: Library,
    /// How many sockets that has had before, of which the last may still be closing.
    pub serial: u64,
}

impl SocketName {
    pub(crate) fn next() -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let serial = OPENED.fetch_add(1, Relaxed);
        let (user, pid) = (rustix::process::geteuid(), rustix::process::getpid());
        Self { user: user.as_raw(), pid: pid.as_raw_pid(), library: Library::own(), serial }
    }

    /// The name that this text is, if it is one.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.strip_prefix(PREFIX)?.splitn(4, '.');
        let (user, pid) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let library = Library(Hex(u64::from_str_radix(fields.next()?, 16).ok()?));
        Some(Self { user, pid, library, serial: fields.next()?.parse().ok()? })
    }

    /// The socket's address.
    pub fn address(self) -> std::io::Result<socket2::SockAddr> {
        socket2::SockAddr::unix(format!("\0{self}"))
    }
}

impl fmt::Display for SocketName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}.{}.{:x}.{}", self.user, self.pid, self.library.0.0, self.serial)
    }
}

#[test]
fn an_incarnation_leads_to_its_socket() {
    let (first, second) = (Incarnation::next(), Incarnation::next());
    let name = SocketName::parse(&SocketName::next().to_string()).unwrap();
    assert_ne!(first, second);
    assert_eq!([first.library(), second.library()], [name.library; 2]);
}

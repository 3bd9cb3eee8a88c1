//! How a reader tells whose an endpoint is, even if that process cannot answer.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use weft_runtime::PerProcess;

use crate::record::Hex;

/// The bits of an incarnation that count its library's endpoints.
const COUNT_BITS: u32 = 22;
const PREFIX: &str = "weft-inspect.";

/// A random number for one copy of the library in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Library(Hex);

/// This library, and how many endpoints it has opened.
struct Own(Library, AtomicU64);

impl Default for Own {
    fn default() -> Self {
        // A forked child has its parent's keys.
        let number = RandomState::new().hash_one((std::process::id(), Instant::now()));
        Self(Library(Hex(number >> COUNT_BITS)), AtomicU64::new(1))
    }
}

static OWN: PerProcess<Own> = PerProcess::new();

/// Tells an endpoint from all others, also from earlier ones at its address. Its peers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation(pub Hex);

impl Incarnation {
    /// For an endpoint that is being opened.
    pub fn next() -> Self {
        let Own(Library(Hex(library)), opened) = OWN.get();
        // A count that overflows its bits still makes new numbers, though not of this library.
        Self(Hex((library << COUNT_BITS).wrapping_add(opened.fetch_add(1, Relaxed))))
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
        Self { user: user.as_raw(), pid: pid.as_raw_pid(), library: OWN.get().0, serial }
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

//! Error codes, and errors that say why.

use std::num::NonZeroI32;
use std::{fmt, io};

/// The result of a fabric call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A positive libfabric error code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(NonZeroI32);

macro_rules! codes {
    ($($name:ident = $value:expr, $meaning:literal;)*) => {
        impl Errno {
            $(
                #[doc = concat!($meaning, ".")]
                pub const $name: Self = Self(NonZeroI32::new($value).unwrap());
            )*

            /// Every code that libfabric names, with that name and its meaning.
            #[doc(hidden)]
            pub const ALL: &[(Self, &str, &str)] =
                &[$((Self::$name, concat!("FI_", stringify!($name)), $meaning)),*];
        }
    };
}

codes! {
    EPERM = libc::EPERM, "The operation is not permitted";
    ENOENT = libc::ENOENT, "No such entry";
    EINTR = libc::EINTR, "Interrupted";
    EIO = libc::EIO, "Input or output failed";
    E2BIG = libc::E2BIG, "Too many arguments";
    EBADF = libc::EBADF, "Bad descriptor";
    EAGAIN = libc::EAGAIN, "No room or nothing ready; try again";
    ENOMEM = libc::ENOMEM, "Out of memory";
    EACCES = libc::EACCES, "Access denied";
    EFAULT = libc::EFAULT, "Bad memory address";
    EBUSY = libc::EBUSY, "Still in use";
    ENODEV = libc::ENODEV, "No such device";
    EINVAL = libc::EINVAL, "Invalid argument";
    EMFILE = libc::EMFILE, "Out of descriptors";
    ENOSPC = libc::ENOSPC, "No space left";
    ENOSYS = libc::ENOSYS, "Not implemented";
    ENOMSG = libc::ENOMSG, "No matching message";
    ENODATA = libc::ENODATA, "Nothing matches the query";
    EPROTO = libc::EPROTO, "The peer broke the protocol";
    EOVERFLOW = libc::EOVERFLOW, "The value is too large";
    EMSGSIZE = libc::EMSGSIZE, "The message is too long";
    ENOPROTOOPT = libc::ENOPROTOOPT, "Unknown option";
    EOPNOTSUPP = libc::EOPNOTSUPP, "Not supported";
    EADDRINUSE = libc::EADDRINUSE, "The address is in use";
    EADDRNOTAVAIL = libc::EADDRNOTAVAIL, "The address is not available";
    ENETDOWN = libc::ENETDOWN, "The network is down";
    ENETUNREACH = libc::ENETUNREACH, "The network is unreachable";
    ECONNABORTED = libc::ECONNABORTED, "The connection was aborted";
    ECONNRESET = libc::ECONNRESET, "The peer closed the connection or died";
    ENOBUFS = libc::ENOBUFS, "Out of buffers";
    EISCONN = libc::EISCONN, "Already connected";
    ENOTCONN = libc::ENOTCONN, "Not connected";
    ESHUTDOWN = libc::ESHUTDOWN, "Already shut down";
    ETIMEDOUT = libc::ETIMEDOUT, "Timed out";
    ECONNREFUSED = libc::ECONNREFUSED, "The peer refused the connection";
    EHOSTDOWN = libc::EHOSTDOWN, "The host is down";
    EHOSTUNREACH = libc::EHOSTUNREACH, "The host is unreachable";
    EALREADY = libc::EALREADY, "Already under way";
    EINPROGRESS = libc::EINPROGRESS, "Now under way";
    EREMOTEIO = libc::EREMOTEIO, "The operation failed at the peer";
    ECANCELED = libc::ECANCELED, "Cancelled";
    EKEYREJECTED = libc::EKEYREJECTED, "The key was rejected";
    EOTHER = 256, "Unspecified error";
    ETOOSMALL = 257, "The buffer is too small";
    EOPBADSTATE = 258, "Not allowed in the object's present state";
    EAVAIL = 259, "An error entry waits to be read";
    EBADFLAGS = 260, "Unsupported flags";
    ENOEQ = 261, "No event queue is bound";
    EDOMAIN = 262, "The object belongs to another domain";
    ENOCQ = 263, "No completion queue is bound";
    ECRC = 264, "Checksum mismatch";
    ETRUNC = 265, "The message was truncated";
    ENOKEY = 266, "The key is not available";
    ENOAV = 267, "No address vector is bound";
    EOVERRUN = 268, "The queue overran";
    ENORX = 269, "The receiver has no buffer";
    ENOMR = 270, "Out of memory registrations";
    EFIREWALLADDR = 271, "The peer is behind a firewall";
}

impl Errno {
    /// The code for a C value of either sign. Zero, which is no error, gives `EOTHER`.
    pub fn from_raw(code: i32) -> Self {
        NonZeroI32::new(code.saturating_abs()).map_or(Self::EOTHER, Self)
    }

    /// The positive C value.
    pub const fn raw(self) -> i32 {
        self.0.get()
    }

    /// An error with this code and a sentence that names the cause.
    #[cold]
    pub fn because(self, reason: impl Into<String>) -> Error {
        Error { errno: self, reason: Some(Box::new(Reason(reason.into()))) }
    }

    fn entry(self) -> Option<&'static (Self, &'static str, &'static str)> {
        Self::ALL.iter().find(|entry| entry.0 == self)
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "errno {}", self.0),
        }
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some((_, _, meaning)) => f.write_str(meaning),
            None => io::Error::from_raw_os_error(self.raw()).fmt(f),
        }
    }
}

/// A code and, where there is more to say, its cause. A bare code allocates nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: Errno,
    reason: Option<Box<Reason>>,
}

/// Boxed so that a `Result<()>` fits two registers.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Reason(String);

impl Error {
    /// The error's code.
    #[inline]
    pub fn errno(&self) -> Errno {
        self.errno
    }

    /// The cause, if one was given.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_ref().map(|reason| reason.0.as_str())
    }

    /// The same error, with what was being done put before its cause.
    #[cold]
    pub fn during(self, action: impl fmt::Display) -> Self {
        match self.reason() {
            Some(reason) => self.errno.because(format!("{action}: {reason}")),
            None => self.errno.because(format!("{action}: {}", self.errno)),
        }
    }
}

impl From<Errno> for Error {
    #[inline]
    fn from(errno: Errno) -> Self {
        Self { errno, reason: None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(code) => Errno::from_raw(code).into(),
            None => Errno::EIO.because(error.to_string()),
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        Errno::from_raw(error.raw_os_error()).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason() {
            Some(reason) => write!(f, "{reason} ({:?})", self.errno),
            None => write!(f, "{} ({:?})", self.errno, self.errno),
        }
    }
}

impl std::error::Error for Error {}

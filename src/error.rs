//! The one error type of the safe API.

use std::{fmt, io};

use crate::{Buffer, Errno};

/// The result of a call or an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong and why. An operation that fails hands its buffer back here.
pub struct Error(Box<Parts>);

struct Parts {
    cause: weft_api::Error,
    buffers: Vec<Buffer>,
}

impl Error {
    #[cold]
    pub(crate) fn new(cause: weft_api::Error, buffer: Option<Buffer>) -> Self {
        Self::with_buffers(cause, buffer.into_iter().collect())
    }

    #[cold]
    pub(crate) fn with_buffers(cause: weft_api::Error, buffers: Vec<Buffer>) -> Self {
        Self(Box::new(Parts { cause, buffers }))
    }

    /// libfabric's code for the error.
    pub fn errno(&self) -> Errno {
        self.0.cause.errno()
    }

    /// The buffer of the operation that failed. After [`Errno::ETRUNC`] it holds the start of
    /// the message. While memory is short and 256 operations that failed for that have not been
    /// waited for, further ones give their buffers up.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.0.buffers.into_iter().next()
    }

    /// The same for all the buffers of a batch or a lease, in their order.
    pub fn into_buffers(self) -> Vec<Buffer> {
        self.0.buffers
    }
}

impl From<weft_api::Error> for Error {
    fn from(cause: weft_api::Error) -> Self {
        Self::new(cause, None)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        weft_api::Error::from(error).into()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno().raw()).kind(), error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.cause.fmt(f)
    }
}

/// The same as `Display`, since this is what a failing `main` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

//! What queues report.

use crate::{Context, Errno, Error, Flags, Info, PeerId};

/// A finished operation, laid out as `struct fi_cq_tagged_entry`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    /// The operation's context.
    pub context: Context,
    /// The kind of operation, and which fields below are set.
    pub flags: Flags,
    /// Bytes received.
    pub len: usize,
    /// The address at which the received bytes start.
    pub buffer: usize,
    /// Immediate data.
    pub data: u64,
    /// The message's tag.
    pub tag: u64,
}

/// An operation that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The operation, and as much of it as happened.
    pub completion: Completion,
    /// Why it failed.
    pub error: Error,
    /// Bytes of a truncated message that did not fit.
    pub overflow: usize,
    /// The peer, if known.
    pub source: PeerId,
    /// The provider's own code, or zero.
    pub provider_errno: i32,
    /// The unknown sender's address under `Caps::SOURCE_ERR`, or a foreign provider's data.
    pub data: Vec<u8>,
}

impl Failure {
    /// A failure with nothing more to report.
    #[doc(hidden)]
    pub fn new(completion: Completion, error: impl Into<Error>) -> Self {
        Self {
            completion,
            error: error.into(),
            overflow: 0,
            source: PeerId::ANY,
            provider_errno: 0,
            data: Vec::new(),
        }
    }

    /// The same for an operation that the application has tried to cancel. If its peer was lost,
    /// it counts as cancelled: Mercury waits for ever after any other error.
    #[doc(hidden)]
    pub fn after_cancel(mut self) -> Self {
        const LOST: [Errno; 9] = [
            Errno::ECONNABORTED,
            Errno::ECONNREFUSED,
            Errno::ECONNRESET,
            Errno::EHOSTDOWN,
            Errno::EHOSTUNREACH,
            Errno::ENETDOWN,
            Errno::ENETUNREACH,
            Errno::ENOTCONN,
            Errno::ETIMEDOUT,
        ];
        if LOST.contains(&self.error.errno()) {
            self.error = Errno::ECANCELED.because(self.error.to_string());
        }
        self
    }

    #[doc(hidden)]
    pub fn with_source(self, source: PeerId) -> Self {
        Self { source, ..self }
    }

    #[doc(hidden)]
    pub fn with_overflow(self, overflow: usize) -> Self {
        Self { overflow, ..self }
    }

    #[doc(hidden)]
    pub fn with_provider_errno(self, provider_errno: i32) -> Self {
        Self { provider_errno, ..self }
    }

    #[doc(hidden)]
    pub fn with_data(self, data: Vec<u8>) -> Self {
        Self { data, ..self }
    }
}

/// The caller's name for an object, handed back in the object's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Token(pub usize);

/// Something that happened off the data path.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A peer asks to connect.
    Request {
        /// The listener.
        source: Token,
        /// Describes the endpoint to open; its handle is the request.
        info: Box<Info>,
        /// What the peer sent along.
        data: Vec<u8>,
    },
    /// A connection is ready.
    Connected {
        /// The endpoint.
        source: Token,
        /// What the accepting peer sent along.
        data: Vec<u8>,
    },
    /// The peer ended a connection.
    Shutdown {
        /// The endpoint.
        source: Token,
    },
    /// A multicast or collective group is ready.
    Joined {
        /// The group.
        source: Token,
    },
    /// An entry that the application wrote, or one that only a foreign provider knows.
    Other {
        /// The C event number.
        kind: u32,
        /// The entry.
        bytes: Vec<u8>,
    },
}

/// A connection or a join that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventFailure {
    /// The object.
    pub source: Token,
    /// Why it failed.
    pub error: Error,
    /// What a rejecting peer sent along.
    pub data: Vec<u8>,
}

impl EventFailure {
    #[doc(hidden)]
    pub fn new(source: Token, error: Error, data: Vec<u8>) -> Self {
        Self { source, error, data }
    }
}

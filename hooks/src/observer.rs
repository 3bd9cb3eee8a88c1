//! What a hook sees of the calls on one fabric.

use std::fmt;
use std::sync::Arc;

use weft_api::{
    Buffers, Completion, CompletionQueue, Context, Descriptor, Error, Flags, MrMode, PeerId,
    Registration, Result,
};

/// The part of a hook that differs from the others. Any thread may call it.
pub trait Observer: Send + Sync + 'static {
    fn opened(&self, _object: Object) {}

    /// The provider has let go of the object, and of its operations' buffers.
    fn closed(&self, _object: Object) {}

    fn registered(&self, _region: Object, _descriptor: Descriptor, _request: &Registration<'_>) {}

    /// An endpoint names peers as an address vector does, or a context as its endpoint does.
    fn uses_addresses(&self, _user: Object, _of: Object) {}

    fn inserted(&self, _vector: Object, _peer: PeerId, _address: &dyn Fn() -> String) {}

    /// Surrounds a call that posts an operation. Another thread may read its completion before
    /// `proceed` returns.
    fn post(&self, _post: &Post<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        proceed()
    }

    /// Surrounds any other call. `proceed` counts what a poll found.
    fn call(&self, _call: &Call<'_>, proceed: &mut dyn FnMut() -> Result<usize>) -> Result<usize> {
        proceed()
    }

    /// The application is about to get a completion.
    fn completed(&self, _queue: Object, _completion: &Completion, _error: Option<&Error>) {}

    /// The queue that the application reads in place of the provider's.
    fn intercept(&self, queue: Arc<dyn CompletionQueue>) -> Arc<dyn CompletionQueue> {
        queue
    }

    /// Called once: when the fabric and all its objects have closed, or else at exit.
    fn finish(&self) {}
}

/// An object, numbered in the order of opening within its fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Object {
    pub number: u64,
    pub class: &'static str,
}

impl Object {
    /// Whether operations can be posted to it.
    pub fn posts(self) -> bool {
        self.class.ends_with("endpoint") || self.class.ends_with("context")
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.class, self.number)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Control,
    /// Looks for progress, and usually finds none.
    Poll,
    /// Sleeps until there is progress.
    Wait,
    /// Prepares for a sleep that no hook sees.
    Arm,
}

/// A call that posts no operation.
pub struct Call<'a> {
    pub object: Object,
    pub name: &'static str,
    pub purpose: Purpose,
    pub arguments: fmt::Arguments<'a>,
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.arguments.as_str() {
            Some("") => write!(f, "{}", self.object),
            _ => write!(f, "{}, {}", self.object, self.arguments),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Recv,
    Read,
    Write,
    Atomic,
    Collective,
}

/// What is worth keeping of an operation once its call has returned.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub endpoint: Object,
    pub kind: Kind,
    pub peer: PeerId,
    pub tag: u64,
    pub ignore: u64,
    pub context: Context,
    pub flags: Flags,
    pub len: usize,
}

impl Summary {
    /// The name of the C function's family, without `fi_`.
    pub fn name(&self) -> &'static str {
        let (tagged, silent) =
            (self.flags.contains(Flags::TAGGED), self.flags.contains(Flags::SILENT));
        match self.kind {
            Kind::Send if tagged && silent => "tinject",
            Kind::Send if tagged => "tsend",
            Kind::Send if silent => "inject",
            Kind::Send => "send",
            Kind::Recv if self.flags.contains(Flags::PEEK) => "peek",
            Kind::Recv if tagged => "trecv",
            Kind::Recv => "recv",
            Kind::Read => "read",
            Kind::Write if silent => "inject_write",
            Kind::Write => "write",
            Kind::Atomic if silent => "inject_atomic",
            Kind::Atomic => "atomic",
            Kind::Collective => "collective",
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, None)
    }
}

impl Summary {
    /// Writes it with its peer's address, if that is known.
    pub fn write(&self, f: &mut fmt::Formatter<'_>, address: Option<&str>) -> fmt::Result {
        let direction = if matches!(self.kind, Kind::Recv | Kind::Read) { "from" } else { "to" };
        write!(f, "{} of {} bytes {direction} ", self.name(), self.len)?;
        match self.peer {
            PeerId::ANY if self.kind == Kind::Recv => f.write_str("any peer")?,
            PeerId::ANY => f.write_str("the connected peer")?,
            PeerId(peer) => write!(f, "peer {peer}")?,
        }
        address.map_or(Ok(()), |address| write!(f, " at {}", address.escape_debug()))?;
        if self.flags.contains(Flags::TAGGED) {
            write!(f, ", tag {:#x}", self.tag)?;
            if self.ignore != 0 {
                write!(f, " ignoring {:#x}", self.ignore)?;
            }
        }
        write!(f, ", context {:#x}, on {}", self.context.0, self.endpoint)
    }
}

/// An operation that is being posted.
pub struct Post<'a> {
    pub summary: Summary,
    /// Local memory that the provider reads.
    pub inputs: [Buffers<'a>; 2],
    /// Local memory that the provider writes.
    pub output: Buffers<'a>,
    /// Whether success will show in a completion queue.
    pub reported: bool,
    /// Whether a counter may tell the application first.
    pub counted: bool,
    /// What the domain needs of registration.
    pub mr_mode: MrMode,
}

//! The objects that a provider opens, as traits.
//!
//! An object closes when its last `Arc` goes, and keeps alive whatever it was opened on or bound
//! to. A provider recognises its own objects with [`downcast`]. What a provider lacks answers
//! `ENOSYS`, which is each optional method's default.

use std::any::Any;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::{
    Access, Address, AddressFormat, Atomic, AtomicClass, AtomicOp, AvFlags, AvType, Bind, Buffers,
    Collective, CollectiveOp, Completion, Context, CounterEvents, Datatype, Deferred, Descriptor,
    EndpointOption, Errno, Event, EventFailure, Failure, Flags, Info, MemoryKind, Message, PeerId,
    Registration, RemoteSegment, Result, Rma, RxAttr, Segment, Token, TxAttr, WaitObject,
};

fn lacks<T>(feature: &str) -> Result<T> {
    Err(Errno::ENOSYS.because(format!("this object does not offer {feature}")))
}

/// The provider's own type behind a trait object.
pub fn downcast<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Errno::EINVAL.because("the object belongs to another provider"))
}

/// A network, as one provider reaches it.
pub trait Fabric: Any + Send + Sync {
    /// Opens a domain.
    ///
    /// # Safety
    /// Calls on the domain and its objects must keep to `info.domain.threading`.
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>>;

    /// Opens an event queue.
    fn event_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn EventQueue>>;

    /// Opens a listener for connections.
    fn passive_endpoint(
        self: Arc<Self>,
        _info: &Info,
        _token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        lacks("passive endpoints")
    }
}

/// How to open a completion or event queue.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct QueueAttr {
    /// The least number of entries; zero leaves it to the provider.
    pub size: usize,
    /// `NONE`, `UNSPEC` or `FD`.
    pub wait: WaitObject,
}

impl QueueAttr {
    /// A queue with room for `size` entries.
    pub const fn new(size: usize, wait: WaitObject) -> Self {
        Self { size, wait }
    }
}

/// How to open an address vector.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AvAttr {
    /// How entries are numbered.
    pub kind: AvType,
    /// How many top bits of a [`PeerId`] choose the peer's receive context.
    pub rx_ctx_bits: u32,
    /// How many entries to expect.
    pub count: usize,
    /// The name under which processes share it.
    pub name: Option<String>,
    /// Options.
    pub flags: AvFlags,
}

impl AvAttr {
    /// A private vector of this kind, without options.
    pub fn new(kind: AvType) -> Self {
        Self { kind, ..Self::default() }
    }
}

/// The application's own way to copy device memory: `FI_SET_OPS_HMEM_OVERRIDE`.
pub trait DeviceCopy: Send + Sync {
    /// Fills `to` from the start of `from`.
    ///
    /// # Safety
    /// `from` must be readable memory of that device, at least as long as `to`.
    unsafe fn copy_from(
        &self,
        to: &mut [u8],
        kind: MemoryKind,
        device: u64,
        from: Segment,
    ) -> Result<()>;

    /// Copies `from` to the start of `to`.
    ///
    /// # Safety
    /// `to` must be writable memory of that device, at least as long as `from`.
    unsafe fn copy_to(&self, kind: MemoryKind, device: u64, to: Segment, from: &[u8])
    -> Result<()>;
}

/// One interface of a fabric, and the owner of everything that moves data.
pub trait Domain: Any + Send + Sync {
    /// Opens an endpoint.
    fn endpoint(self: Arc<Self>, info: &Info, token: Token) -> Result<Arc<dyn Endpoint>>;

    /// Opens a completion queue.
    fn completion_queue(self: Arc<Self>, attr: &QueueAttr) -> Result<Arc<dyn CompletionQueue>>;

    /// Opens an address vector.
    fn address_vector(self: Arc<Self>, attr: &AvAttr) -> Result<Arc<dyn AddressVector>>;

    /// Registers memory.
    ///
    /// # Safety
    /// Whatever part of the memory is reached, by peers too, must stay valid for that access
    /// until the region is dropped.
    unsafe fn register(
        self: Arc<Self>,
        request: &Registration<'_>,
    ) -> Result<Arc<dyn MemoryRegion>>;

    /// Opens a counter.
    fn counter(
        self: Arc<Self>,
        _events: CounterEvents,
        _wait: WaitObject,
    ) -> Result<Arc<dyn Counter>> {
        lacks("counters")
    }

    /// Opens an endpoint that transfers through [`Endpoint::tx_context`] and [`Endpoint::rx_context`].
    fn scalable_endpoint(
        self: Arc<Self>,
        _info: &Info,
        _token: Token,
    ) -> Result<Arc<dyn Endpoint>> {
        lacks("scalable endpoints")
    }

    /// Opens a transmit context for several endpoints to bind.
    fn shared_tx(self: Arc<Self>, _attr: &TxAttr) -> Result<Arc<dyn Endpoint>> {
        lacks("shared transmit contexts")
    }

    /// Opens a receive context for several endpoints to bind.
    fn shared_rx(self: Arc<Self>, _attr: &RxAttr) -> Result<Arc<dyn Endpoint>> {
        lacks("shared receive contexts")
    }

    /// The most elements in one such atomic operation, or `EOPNOTSUPP`.
    fn atomic_limit(
        &self,
        _class: AtomicClass,
        _datatype: Datatype,
        _op: AtomicOp,
    ) -> Result<usize> {
        Err(Errno::EOPNOTSUPP.into())
    }

    /// The most elements and the most members in one such collective operation.
    fn collective_limits(
        &self,
        _kind: CollectiveOp,
        _datatype: Datatype,
        _op: AtomicOp,
    ) -> Result<(usize, usize)> {
        lacks("collectives")
    }

    /// Queues work until a counter reaches a threshold.
    ///
    /// # Safety
    /// As for posting the operation itself.
    unsafe fn defer(&self, _deferred: &Deferred<'_>) -> Result<()> {
        lacks("deferred work")
    }

    /// Withdraws deferred work that has not started.
    fn cancel_deferred(&self, _id: Context) -> Result<()> {
        lacks("deferred work")
    }

    /// Withdraws all deferred work, or that which waits for one counter.
    fn flush_deferred(&self, _trigger: Option<&Arc<dyn Counter>>) -> Result<()> {
        lacks("deferred work")
    }

    /// Replaces the copies to and from device memory.
    fn override_device_copy(&self, _copy: Arc<dyn DeviceCopy>) -> Result<()> {
        lacks("device memory")
    }

    /// Whether regions can have a [`Window`]. Only the first call may be slow.
    #[doc(hidden)]
    fn has_windows(&self) -> bool {
        false
    }

    /// Has the device copy from one of the domain's regions, which peers may read, into another,
    /// and waits for that. An empty copy finds out whether it can.
    ///
    /// # Safety
    /// `into` is writable, and as long as `from`.
    #[doc(hidden)]
    unsafe fn read_own(&self, _into: (Segment, Descriptor), _from: RemoteSegment) -> Result<()> {
        Err(Errno::EOPNOTSUPP.because("this provider has no device that copies"))
    }
}

/// Something to bind to an endpoint or a region.
#[derive(Clone)]
#[non_exhaustive]
pub enum Resource {
    /// An address vector.
    AddressVector(Arc<dyn AddressVector>),
    /// A completion queue.
    CompletionQueue(Arc<dyn CompletionQueue>),
    /// A counter.
    Counter(Arc<dyn Counter>),
    /// An event queue.
    EventQueue(Arc<dyn EventQueue>),
    /// A shared context, for an endpoint; or an endpoint, for a region.
    Endpoint(Arc<dyn Endpoint>),
}

/// An endpoint, or one of its contexts.
///
/// A call that posts an operation either accepts it, and it then completes exactly once, or
/// returns an error (`EAGAIN` when there is no room) and has no effect. Dropping the endpoint
/// ends all access to the buffers of its operations.
///
/// # Safety of the posting calls
/// The buffers must be valid for the access, and untouched by others where that would race,
/// until the operation completes or the endpoint is dropped; under `Flags::INJECT`, what is sent
/// only until the call returns. Descriptors must come from live regions of this domain.
pub trait Endpoint: Any + Send + Sync {
    /// Attaches a resource, before the endpoint is enabled.
    fn bind(&self, resource: Resource, flags: Bind) -> Result<()>;

    /// Makes the endpoint ready for transfers.
    fn enable(&self) -> Result<()>;

    /// The address at which peers reach it.
    fn address(&self) -> Result<Address>;

    /// Chooses that address, before the endpoint is enabled.
    fn set_address(&self, _address: &[u8]) -> Result<()> {
        lacks("a choice of address")
    }

    /// Reads an option. An unknown one gives `ENOPROTOOPT`.
    fn option(&self, _option: EndpointOption) -> Result<usize> {
        Err(Errno::ENOPROTOOPT.into())
    }

    /// Sets an option. An unknown one gives `ENOPROTOOPT`, a value that cannot be met `EOPNOTSUPP`.
    fn set_option(&self, _option: EndpointOption, _value: usize) -> Result<()> {
        Err(Errno::ENOPROTOOPT.into())
    }

    /// Fails the operation with `ECANCELED` if it has not started; `ENOENT` if there is none.
    fn cancel(&self, context: Context) -> Result<()>;

    /// Gives a peer up without waiting for it. What has not left is discarded, and its operations
    /// fail in the next reads of the queue. A connection ignores `peer`.
    #[doc(hidden)]
    fn evict(&self, _peer: PeerId) -> Result<()> {
        lacks("eviction")
    }

    /// The receives that have matched a message whose payload is still coming, each with that one's
    /// sender and tag. Any may be left out.
    #[doc(hidden)]
    fn incoming(&self) -> Vec<(Context, Address, u64)> {
        Vec::new()
    }

    /// Its counts, with the envelopes of up to so many unexpected messages.
    #[doc(hidden)]
    fn census(&self, _envelopes: usize) -> Result<crate::insight::Census> {
        lacks("a profile")
    }

    /// How its operations travel, by size and kind of memory.
    #[doc(hidden)]
    fn data_paths(&self) -> Result<Vec<crate::insight::DataPath>> {
        lacks("a choice of protocols")
    }

    /// How many more transmit operations, and how many more receives, can be posted.
    fn room(&self) -> Result<(usize, usize)> {
        lacks("queue levels")
    }

    /// Posts a send.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn send(&self, message: &Message<'_>) -> Result<()>;

    /// Sends a short message that has no completion. Of `flags`, only `TAGGED`, `REMOTE_CQ_DATA`
    /// and `MORE` may be set.
    fn inject(
        &self,
        payload: &[u8],
        peer: PeerId,
        tag: u64,
        data: u64,
        flags: Flags,
    ) -> Result<()> {
        let segments = [payload.into()];
        let plain = Message::new(Buffers::new(&segments), peer, Context(0));
        let flags = flags | Flags::INJECT | Flags::SILENT;
        // SAFETY: an injected payload is only read, and only during the call.
        unsafe { self.send(&Message { tag, data, flags, ..plain }) }
    }

    /// Posts a receive, or peeks at, claims or discards a message.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn recv(&self, message: &Message<'_>) -> Result<()>;

    /// Posts a read.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn read(&self, _rma: &Rma<'_>) -> Result<()> {
        lacks("RMA")
    }

    /// Posts a write.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn write(&self, _rma: &Rma<'_>) -> Result<()> {
        lacks("RMA")
    }

    /// Posts an atomic operation.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn atomic(&self, _atomic: &Atomic<'_>) -> Result<()> {
        lacks("atomics")
    }

    /// Posts this member's part of a collective operation.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn collective(&self, _collective: &Collective<'_>) -> Result<()> {
        lacks("collectives")
    }

    /// Asks a listener for a connection, enabling the endpoint if need be.
    fn connect(&self, _address: &[u8], _data: &[u8]) -> Result<()> {
        lacks("connections")
    }

    /// Accepts the request that the endpoint was opened from, enabling it if need be.
    fn accept(&self, _data: &[u8]) -> Result<()> {
        lacks("connections")
    }

    /// Ends the connection.
    fn shutdown(&self) -> Result<()> {
        lacks("connections")
    }

    /// The connected peer's address.
    fn peer_address(&self) -> Result<Address> {
        lacks("connections")
    }

    /// Joins a multicast group. `Event::Joined` follows.
    fn join_multicast(
        self: Arc<Self>,
        _address: &[u8],
        _flags: Flags,
        _token: Token,
    ) -> Result<Arc<dyn Group>> {
        lacks("multicast")
    }

    /// Joins a collective group, whose members all give the same list. `Event::Joined` follows.
    fn join_collective(
        self: Arc<Self>,
        _members: &[PeerId],
        _token: Token,
    ) -> Result<Arc<dyn Group>> {
        lacks("collectives")
    }

    /// Opens a transmit context of a scalable endpoint.
    fn tx_context(
        self: Arc<Self>,
        _index: usize,
        _attr: Option<&TxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        lacks("transmit contexts")
    }

    /// Opens a receive context of a scalable endpoint.
    fn rx_context(
        self: Arc<Self>,
        _index: usize,
        _attr: Option<&RxAttr>,
    ) -> Result<Arc<dyn Endpoint>> {
        lacks("receive contexts")
    }
}

/// Membership of a multicast or collective group.
pub trait Group: Any + Send + Sync {
    /// The destination to give in the group's operations.
    fn address(&self) -> PeerId;
}

/// A peer's request to connect. Dropping it unanswered rejects it.
pub trait ConnectionRequest: Any + Send + Sync {}

/// A listener for connections.
pub trait PassiveEndpoint: Any + Send + Sync {
    /// Chooses the queue that gets requests.
    fn bind(&self, queue: Arc<dyn EventQueue>) -> Result<()>;

    /// Starts to listen.
    fn listen(&self) -> Result<()>;

    /// Sets how many requests may wait.
    fn set_backlog(&self, backlog: usize) -> Result<()>;

    /// Turns a request down.
    fn reject(&self, request: Arc<dyn ConnectionRequest>, data: &[u8]) -> Result<()>;

    /// The address that it listens on.
    fn address(&self) -> Result<Address>;

    /// Chooses that address, before it listens.
    fn set_address(&self, address: &[u8]) -> Result<()>;

    /// Reads an option. An unknown one gives `ENOPROTOOPT`.
    fn option(&self, option: EndpointOption) -> Result<usize>;
}

/// Something that a caller can sleep on with `poll` or `epoll`.
pub trait Waitable: Any + Send + Sync {
    /// A descriptor that stays the same for the object's life.
    fn descriptor(&self) -> Result<BorrowedFd<'_>>;

    /// `EAGAIN` if there is something to read. Otherwise the descriptor becomes readable once
    /// there may be.
    fn try_wait(&self) -> Result<()>;
}

/// A queue of finished operations. Reading it drives its domain.
pub trait CompletionQueue: Waitable {
    /// Fills the start of `entries`, and as much of `sources` as it has room for; an empty queue
    /// gives an empty slice. `EAVAIL` says that a failure is next.
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]>;

    /// Takes the oldest failure.
    fn read_failure(&self) -> Option<Failure>;

    /// Sleeps until there is a failure or `threshold` entries. `ETIMEDOUT` after the timeout,
    /// `ECANCELED` after [`signal`](Self::signal), `EINTR` after a signal handler has run. Another
    /// thread may still read them first.
    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()>;

    /// Wakes a thread that waits, or else the next one to wait. Any thread may call it.
    fn signal(&self) -> Result<()>;
}

/// Counts of finished and of failed operations. Reading it drives its domain.
pub trait Counter: Waitable {
    /// The successes.
    fn read(&self) -> u64;

    /// The failures.
    fn read_errors(&self) -> u64;

    /// Adds to the successes.
    fn add(&self, value: u64) -> Result<()>;

    /// Sets the successes.
    fn set(&self, value: u64) -> Result<()>;

    /// Adds to the failures.
    fn add_errors(&self, value: u64) -> Result<()>;

    /// Sets the failures.
    fn set_errors(&self, value: u64) -> Result<()>;

    /// Sleeps until the successes reach `threshold`. `EAVAIL` if the failures change first,
    /// `ETIMEDOUT` after the timeout.
    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()>;
}

/// A queue of connection and group events.
pub trait EventQueue: Waitable {
    /// Takes the oldest event, or with `peek` leaves it. `EAVAIL` says that a failure is next.
    fn read(&self, peek: bool) -> Result<Option<Event>>;

    /// Takes the oldest failure, or with `peek` leaves it.
    fn read_failure(&self, peek: bool) -> Option<EventFailure>;

    /// Appends the application's own event.
    fn write(&self, kind: u32, bytes: &[u8]) -> Result<()>;

    /// Sleeps until there is an event or a failure. `ETIMEDOUT` after the timeout, `EINTR` after a
    /// signal handler has run.
    fn wait(&self, timeout: Option<Duration>) -> Result<()>;
}

/// A table of peers' addresses.
pub trait AddressVector: Any + Send + Sync {
    /// How addresses are written.
    fn format(&self) -> AddressFormat;

    /// The length of every address, or `None` where a socket family or a zero byte gives it.
    fn address_len(&self) -> Option<usize>;

    /// Adds an address. One that is already there keeps its number, and needs one more removal.
    fn insert(&self, address: &[u8], flags: AvFlags) -> Result<PeerId>;

    /// Adds the address of a node and a service.
    fn insert_service(
        &self,
        node: Option<&str>,
        service: Option<&str>,
        flags: AvFlags,
    ) -> Result<PeerId>;

    /// Removes an address; its number may be given out again.
    fn remove(&self, peer: PeerId) -> Result<()>;

    /// The address behind a number.
    fn lookup(&self, peer: PeerId) -> Result<Address>;

    /// The numbers in use, in rising order.
    fn peers(&self) -> Result<Vec<PeerId>> {
        lacks("a list of its entries")
    }

    /// Chooses what completions report as this peer's number.
    fn set_user_id(&self, _peer: PeerId, _id: PeerId) -> Result<()> {
        lacks("user ids")
    }

    /// An address as text.
    fn display(&self, address: &[u8]) -> String;
}

/// Registered memory. Dropping it ends all remote access.
pub trait MemoryRegion: Any + Send + Sync {
    /// What peers give to reach it.
    fn key(&self) -> u64;

    /// What local operations give to use it.
    fn descriptor(&self) -> Descriptor;

    /// Attaches a counter of remote accesses, or the one endpoint that serves the region.
    fn bind(&self, _resource: Resource, _flags: Bind) -> Result<()> {
        lacks("binding")
    }

    /// Opens the region to peers, where the registration mode asks for that step.
    fn enable(&self) -> Result<()> {
        Ok(())
    }

    /// Reports that the pages behind these ranges have changed.
    fn refresh(&self, _segments: &[Segment]) -> Result<()> {
        lacks("refreshing")
    }

    /// Lets peers access one part of a region that was registered `with_windows`, from before the
    /// call returns. It needs no remote right, and takes no registration or system call.
    ///
    /// Some memory has no windows even so, such as a read-only mapping or a dma-buf. A failure
    /// harms nothing else, so the caller can go on to register that part with a remote right.
    #[doc(hidden)]
    fn window(self: Arc<Self>, _part: Segment, _access: Access) -> Result<Window> {
        lacks("memory windows")
    }

    /// Ends a window.
    ///
    /// # Safety
    /// This region has made a [`Window`] with that number, which is being dropped.
    #[doc(hidden)]
    unsafe fn close_window(&self, _number: usize) {}
}

/// Peers' right to access a part of a region, at the addresses that the region itself would have.
/// It keeps the region open. Dropping it ends the right before that returns, also for an access that
/// has begun.
#[doc(hidden)]
pub struct Window {
    region: Arc<dyn MemoryRegion>,
    key: u64,
    number: usize,
}

impl Window {
    /// # Safety
    /// The region has bound a window that it knows by this number, and nothing else closes that.
    pub unsafe fn new(region: Arc<dyn MemoryRegion>, key: u64, number: usize) -> Self {
        Self { region, key, number }
    }

    /// What peers give to reach it.
    pub fn key(&self) -> u64 {
        self.key
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`.
        unsafe { self.region.close_window(self.number) };
    }
}

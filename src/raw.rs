//! The unsafe layer: the objects that providers implement, one to one with libfabric's.
//!
//! It reaches what the safe API leaves out: counters, triggers, scalable endpoints, shared queues,
//! multi-receive buffers, peeking and segment lists. Start from [`registry`], or
//! set up safely and then call [`Endpoint::into_raw`](crate::Endpoint::into_raw).
//!
//! The traits here are for calling. Apart from [`DeviceCopy`] only Weft implements them, and it
//! may add methods. A new network is added through [`provider`](crate::provider).

use std::sync::Arc;

pub use weft_api::{
    Access, Address, AddressFormat, AddressVector, Answer, Atomic, AtomicClass, AtomicOp, AuthKey,
    AvAttr, AvFlags, AvType, Bind, Buffers, Caps, Collective, CollectiveOp, Completion,
    CompletionQueue, ConnectionRequest, Context, Counter, CounterEvents, Datatype, Deferred,
    Descriptor, DeviceCopy, DmaBuf, Domain, DomainAttr, Endpoint, EndpointAttr, EndpointOption,
    EndpointType, Errno, Error, Event, EventFailure, EventQueue, Fabric, FabricAttr, Failure,
    Flags, Group, Handle, Info, LinkState, MemoryKind, MemoryRegion, Message, Mode, MrFlags,
    MrMode, Nic, Operation, Order, PassiveEndpoint, PciAddress, PeerId, Progress, Protocol, Query,
    QueryFlags, QueueAttr, Refusal, Registration, Registry, RemoteSegment, Resource,
    ResourceManagement, Result, Rma, RxAttr, SHARED_CONTEXT, Segment, Threading, Token, TxAttr,
    Version, WaitObject, Waitable, Work,
};

pub use crate::builtin::registry;

/// Memory on a GPU, without linking to its vendor's runtime.
pub mod device {
    pub use weft_hmem::{DeviceBuffer, Placement, read, write};
}

/// An enabled endpoint, and what it is bound to.
#[non_exhaustive]
pub struct Parts {
    /// The endpoint.
    pub endpoint: Arc<dyn Endpoint>,
    /// The queue of both its directions.
    pub queue: Arc<dyn CompletionQueue>,
    /// Its event queue, if it is connected or has collectives.
    pub events: Option<Arc<dyn EventQueue>>,
    /// Its table of peers, unless it is connected. They are numbered in order of insertion.
    pub addresses: Option<Arc<dyn AddressVector>>,
    /// Its domain.
    pub domain: Arc<dyn Domain>,
    /// Its fabric.
    pub fabric: Arc<dyn Fabric>,
    /// What they were opened with.
    pub info: Info,
}

/// The API version to query with so that every provider answers. A vendor's plug-in ignores
/// queries newer than the libfabric that it was built for.
pub fn common_version() -> Version {
    /// The first with registration modes as bits.
    const OLDEST: Version = Version::new(1, 5);
    let versions = registry().providers().map(|provider| provider.api_version());
    versions.filter(|&version| version >= OLDEST).fold(Version::API, Version::min)
}

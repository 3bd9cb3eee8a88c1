//! Messages, remote memory access, atomics and collectives over shared memory, TCP and RDMA.
//!
//! A [`Query`] finds a provider and opens an [`Endpoint`]. Each call that moves data starts an
//! [`Operation`], which owns its [`Buffer`] until it ends. Block on it, poll it or await it.
//!
//! ```no_run
//! use weft::{Buffer, Peer, Query};
//!
//! let endpoint = Query::new().provider("shm").open()?;
//! let myself = endpoint.insert(&endpoint.address()?)?;
//!
//! let receive = endpoint.recv(Peer::ANY.tag(7), Buffer::zeroed(64));
//! endpoint.send(myself.tag(7), "hello").wait()?;
//! assert_eq!(&*receive.wait()?.buffer, b"hello");
//! # Ok::<(), weft::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Send and receive | [`Endpoint::send`], [`Endpoint::inject`], [`Endpoint::recv`], [`Peer::tag`] |
//! | Serve whoever calls | [`Endpoint::messages`], [`Endpoint::evict`] |
//! | Move pages without a copy | [`Pool`], [`Lease`], [`Batch`] |
//! | Reach a peer's memory | [`Endpoint::expose`], [`Endpoint::read`], [`Endpoint::write`] |
//! | Update it atomically | [`Endpoint::fetch_update`], [`Endpoint::compare_swap`] |
//! | Work as a group | [`Endpoint::join`], [`Endpoint::allreduce`], [`Endpoint::barrier`] |
//! | Connect | [`Query::listen`], [`Query::connect`] |
//! | Use several threads or tasks | [`Domain`], [`Handle`], [`Endpoint::into_shared`] |
//! | Do anything else that libfabric can | [`raw`] |
//! | Add a transport | [`provider`] |
//!
//! Any handle may be dropped or forgotten at any time, and in any order, without undefined
//! behaviour. Each provider and hook is a Cargo feature; all are on by default.

mod batch;
mod buffer;
mod builtin;
mod collective;
mod connection;
mod directory;
mod domain;
mod driver;
mod element;
mod endpoint;
mod error;
mod handle;
#[doc(hidden)]
pub mod internal;
mod key;
mod lease;
mod messages;
mod offer;
mod operation;
mod peer;
mod pool;
pub mod provider;
mod query;
pub mod raw;
mod region;
mod registrar;
mod rma;
mod threading;

pub use batch::Batch;
pub use buffer::Buffer;
pub use collective::Group;
pub use connection::{Connecting, Connection, Listener, Request};
pub use domain::Domain;
pub use element::Element;
pub use endpoint::{Endpoint, Received};
pub use error::{Error, Result};
pub use handle::{Handle, OwnedOperation};
pub use key::Key;
pub use lease::{Lease, Rights};
pub use messages::Messages;
pub use offer::Offer;
pub use operation::{Operation, Outcome};
pub use peer::{Envelope, Peer};
pub use pool::Pool;
pub use query::Query;
pub use region::Region;
pub use threading::{Local, Shared};
pub use weft_api::{
    Address, AddressFormat, AtomicOp, Caps, EndpointType, Errno, Info, MemoryKind, Placement,
    Progress,
};

//! What the verbs and efa providers share: ports, registration, work queues, and the whole of a
//! datagram domain.

mod datagram;
mod dialect;
mod endpoint;
mod events;
mod loopback;
mod paths;
mod port;
mod queues;
mod region;
mod window;

pub use datagram::DatagramDomain;
pub use dialect::{Destination, Dialect, Tuning};
pub use endpoint::{EndpointBase, QueueOwner, cannot_cancel};
pub use port::{Port, ports};
pub use queues::{
    Limits, Notice, OpenDevice, PairId, Queues, Request, SEGMENT_LIMIT, Service, SharedId,
};
pub use region::{Policy, Registrar, any_on_device};

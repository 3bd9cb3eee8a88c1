//! What the author of a transport needs.
//!
//! A [`Provider`] describes a network, and a [`Transport`] moves its bytes, in order and without
//! loss. Weft's engine turns them into endpoints with tagged messages, RMA, atomics, counters and
//! collectives. The vocabulary that these traits use is in [`raw`](crate::raw).
//!
//! The engine alone holds the application's buffers, so a provider needs no `unsafe`.

use std::sync::Arc;

use weft_api::{EndpointType, Info, Query, Result};

pub use weft_api::settings::{Definition, Setting};
pub use weft_api::{Addressing, OpaqueAddressing, SocketAddressing};
pub use weft_connect::Redial;
pub use weft_engine::Plane;
pub use weft_runtime::CloseOnFork;
pub use weft_transport::{
    GRANT_LIMIT, Intent, LinkId, Local, Network, Path, RegionSegment, Registered, Remote,
    RemoteMemory, SharedBytes, SharedLanding, Sink, Start, Ticket, Transfer, Transport,
    WIRE_VERSION, Written,
};

#[doc(inline)]
pub use crate::__export_provider as export_provider;

/// A kind of network, which applications select by its name.
pub trait Provider: Send + Sync + 'static {
    /// The name that `FI_PROVIDER` and `fi_info` know it by.
    fn name(&self) -> &str;

    /// The most that it can offer for the query's node, service and addresses, best first, each
    /// starting from [`offer`]. Discovery then fits them to the hints.
    ///
    /// If there is nothing, the error says why, and `fi_info --why` prints that.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>>;

    /// Opens what the endpoints of one domain share. `info` is one of its offers, fitted.
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>>;

    /// The [`Setting`]s that it reads, for `fi_info --env`.
    fn settings(&self) -> Vec<Definition> {
        Vec::new()
    }
}

/// All that the engine offers on a reliable, unconnected endpoint. A provider adds the names of its
/// fabric and domain, its address format, and `LOCAL_COMM` or `REMOTE_COMM`.
pub fn offer() -> Info {
    weft_engine::offer(EndpointType::RDM)
}

/// Adds a provider to this process without a plug-in. Call it before the first query.
pub fn register(provider: impl Provider) -> crate::Result<()> {
    // SAFETY: its objects are the engine's.
    unsafe { crate::internal::register(crate::internal::on_engine(provider)) }
}

/// Makes this `cdylib` the plug-in of one [`Provider`]. Its file name must end in `fi.so`.
///
/// The argument is evaluated when the library is first loaded.
#[doc(hidden)]
#[macro_export]
macro_rules! __export_provider {
    ($provider:expr) => {
        $crate::internal::export_provider!($crate::internal::on_engine($provider));
    };
}

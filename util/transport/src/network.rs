//! What a provider opens before a transport: its fabric and its domain.

use std::sync::Arc;

use weft_api::{Access, Addressing, DeviceCopy, Errno, Info, PassiveEndpoint, Result, Token};

use crate::{RegionSegment, Registered, Transport};

/// A provider's fabric, as far as the engine needs one.
pub trait TransportFabric: Send + Sync + 'static {
    /// Opens what the endpoints of one domain share.
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>>;

    /// Opens a listener for `FI_EP_MSG` connections.
    fn passive_endpoint(&self, _info: &Info, _token: Token) -> Result<Arc<dyn PassiveEndpoint>> {
        Err(Errno::ENOSYS.because("this provider has no connected endpoints"))
    }
}

/// A provider's domain, as far as the engine needs one.
pub trait Network: Send + Sync + 'static {
    /// How its addresses are written.
    fn addressing(&self) -> Arc<dyn Addressing>;

    /// Opens one endpoint's transport at `info.src_addr`, or from `info.handle`.
    /// `info.endpoint.auth_key` already falls back on the domain's.
    fn open(&self, info: &Info) -> Result<Box<dyn Transport>>;

    /// Registers a region of the application's for [direct transfers](crate::RemoteMemory), with
    /// no remote access beyond `access` and the reading of long messages. `None` leaves the region
    /// to the stream. This call and the drop of its result may overlap any other.
    ///
    /// Unless the domain has `FI_MR_ALLOCATED`, the range need not be mapped, and its pages may
    /// change. So only then may it be pinned.
    ///
    /// # Safety
    /// Whatever part of the memory is reached stays valid for that access until the result is dropped.
    unsafe fn register(
        &self,
        _memory: RegionSegment,
        _access: Access,
    ) -> Option<Box<dyn Registered>> {
        None
    }

    /// Copies to and from the device memory of registered regions that call no runtime. From now
    /// on nor does anything else of the network's, but for registration.
    #[doc(hidden)]
    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        Err(Errno::EOPNOTSUPP.because("this provider reaches device memory through its runtime"))
    }

    /// Whether the service thread attends to the domain. A simulation says no, to stay repeatable.
    #[doc(hidden)]
    fn wants_service_thread(&self) -> bool {
        true
    }
}

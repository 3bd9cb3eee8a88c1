//! An enabled endpoint, before and after it has slots.
//!
//! Whoever holds the endpoint also holds the slots' memory, and lets go of the endpoint first. So
//! the provider never has a pointer to freed memory.

use std::ops::Deref;
use std::sync::Arc;

use weft_api::{Endpoint, Errno, Resource, Result};

use crate::arena::Arena;
use crate::{Layout, LowerDomain, ReceiveSlots, TransmitSlots};

/// An enabled endpoint without slots. Dropping it closes it.
pub struct BareEndpoint(Arc<dyn Endpoint>);

impl BareEndpoint {
    pub(crate) fn new(endpoint: Arc<dyn Endpoint>) -> Self {
        Self(endpoint)
    }

    pub(crate) fn resource(&self) -> Resource {
        Resource::Endpoint(self.0.clone())
    }

    /// Gives it slots, none of them posted. `owner` is what [`Completed::owner`] will say of them.
    ///
    /// [`Completed::owner`]: crate::Completed::owner
    pub fn with_slots(
        self,
        domain: &LowerDomain,
        layout: Layout,
        owner: u32,
    ) -> Result<LowerEndpoint> {
        let arena = Arc::new(Arena::new(domain, Some(&self.0), layout, owner)?);
        let share = || Share { endpoint: Some(self.0.clone()), arena: arena.clone() };
        let (receives, transmits) = (ReceiveSlots::new(share()), TransmitSlots::new(share()));
        Ok(LowerEndpoint { receives, transmits })
    }
}

impl Deref for BareEndpoint {
    type Target = dyn Endpoint;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// An endpoint with its slots, in two halves, so that one can send while the other lends bytes.
pub struct LowerEndpoint {
    /// The slots that it receives into.
    pub receives: ReceiveSlots,
    /// The slots that it sends from.
    pub transmits: TransmitSlots,
}

impl LowerEndpoint {
    /// Closes the endpoint, and keeps what has arrived. Its last completions may yet be queued.
    /// Under `FI_MR_ENDPOINT` the slots' region holds the endpoint open until this is dropped.
    pub fn close(&mut self) {
        self.receives.release_endpoint();
        self.transmits.release_endpoint();
    }
}

/// One half's hold on the endpoint and on the memory.
pub(crate) struct Share {
    /// First, so that it is dropped before the memory. `None` once it is closed.
    endpoint: Option<Arc<dyn Endpoint>>,
    pub arena: Arc<Arena>,
}

impl Share {
    #[inline]
    pub fn endpoint(&self) -> Result<&dyn Endpoint> {
        self.endpoint.as_deref().ok_or_else(|| Errno::ENOTCONN.into())
    }

    pub fn release_endpoint(&mut self) {
        self.endpoint = None;
    }
}

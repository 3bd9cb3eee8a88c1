//! An endpoint of the provider below a layer, with its registered slots: what ofi_rxm, ofi_rxd,
//! efa and the adapter for plug-ins send and receive through.
//!
//! A *slot* is a buffer and the `fi_context2` that names its operation. While an operation is under
//! way both belong to the provider. Each slot's state is tracked here, so that layers reach the
//! bytes without `unsafe`. The provider's demands (`FI_MR_LOCAL`, `FI_MR_ENDPOINT`,
//! `FI_MSG_PREFIX`, `FI_CONTEXT2`) are met here too.
//!
//! Where that provider has RMA, a layer builds its memory plane from a [`Registrar`] for each
//! domain, and [`Exposed`] and [`Transfers`] for its endpoints.

mod arena;
mod contexts;
mod domain;
mod endpoint;
mod plane;
mod pool;
mod queue;
mod receive;
mod transmit;

use std::sync::Arc;

use weft_api::{AddressFormat, Addressing, Info, OpaqueAddressing, Result, ip};

pub use arena::Layout;
pub use domain::{Bindings, LowerDomain};
pub use endpoint::{BareEndpoint, LowerEndpoint};
pub use plane::{Destination, Doubt, Exposed, Pipeline, Registrar, Transfers};
pub use pool::{Returned, SlotPool};
pub use queue::{Completed, Fault, LowerQueue, Report};
pub use receive::{Filled, Loan, ReceiveSlots};
pub use transmit::TransmitSlots;

/// How the addresses of this offer are written. `len` is asked only if they are not socket addresses.
pub fn addressing(
    offer: &Info,
    len: impl FnOnce() -> Result<usize>,
) -> Result<Arc<dyn Addressing>> {
    use AddressFormat as F;
    Ok(match offer.addr_format {
        F::SOCKADDR | F::SOCKADDR_IN | F::SOCKADDR_IN6 | F::SOCKADDR_IP => {
            Arc::new(ip::ScopedAddressing::new(offer))
        }
        format => Arc::new(OpaqueAddressing { format, len: len()? }),
    })
}

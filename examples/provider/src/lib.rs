//! The provider `unix`: processes of one user on one host, over Unix stream sockets.
//!
//! This file describes the provider, and `transport.rs` moves its bytes. Weft's engine does the rest.

mod transport;

use std::sync::Arc;

use weft::provider::{self, Addressing, Network, OpaqueAddressing, Provider, Transport};
use weft::raw::{AddressFormat, Caps, Errno, Info, Query, Result};

provider::export_provider!(Unix);

const ADDRESSING: OpaqueAddressing = OpaqueAddressing { format: AddressFormat::UNSPEC, len: 16 };

struct Unix;

impl Provider for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        if query.node.is_some() || query.service.is_some() {
            return Err(Errno::ENODATA.because("its addresses have no node and service"));
        }
        let mut offer = provider::offer();
        offer.caps |= Caps::LOCAL_COMM;
        offer.fabric.name = Some("unix".into());
        offer.domain.name = Some("unix".into());
        Ok(vec![offer])
    }

    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(Unix))
    }
}

impl Network for Unix {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(ADDRESSING)
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        if !info.endpoint.auth_key.0.is_empty() {
            return Err(Errno::EINVAL.because("unix admits peers by their user, not by a key"));
        }
        Ok(Box::new(transport::Sockets::open(info.src_addr.clone())?))
    }
}

//! An endpoint's options about device memory.

use weft_api::{Errno, MemoryKind, Result};

use super::endpoint::EndpointHandle;

const P2P_ENABLED: usize = 0;
const P2P_REQUIRED: usize = 1;
const P2P_PREFERRED: usize = 2;
const P2P_DISABLED: usize = 3;

impl EndpointHandle {
    pub(super) fn peer_to_peer(&self) -> Result<usize> {
        let port = self.port()?;
        let allowed = self.core.lock().endpoints.ports[port].station.peer_to_peer;
        Ok(if allowed { P2P_ENABLED } else { P2P_DISABLED })
    }

    pub(super) fn set_peer_to_peer(&self, choice: usize) -> Result<()> {
        let wanted = match choice {
            P2P_ENABLED | P2P_PREFERRED => true,
            P2P_DISABLED => false,
            P2P_REQUIRED => {
                let reason = "short messages and RMA always pass through host memory";
                return Err(Errno::EOPNOTSUPP.because(reason));
            }
            _ => {
                return Err(
                    Errno::EINVAL.because(format!("FI_OPT_FI_HMEM_P2P has no value {choice}"))
                );
            }
        };
        let (port, allowed) = (self.port()?, wanted && weft_hmem::peer_to_peer_allowed());
        self.core.lock().endpoints.ports[port].station.peer_to_peer = allowed;
        Ok(())
    }

    pub(super) fn permit_cuda(&self, permitted: bool) -> Result<()> {
        // Without FI_HMEM no call is made, and the library is not even loaded.
        if self.domain.devices.is_none() {
            return Ok(());
        }
        let unavailable =
            |error: weft_api::Error| Errno::EINVAL.because(error.reason().unwrap_or_default());
        weft_hmem::supports(MemoryKind::CUDA).map_err(unavailable)?;
        match permitted {
            true => Ok(()),
            false => {
                Err(Errno::EOPNOTSUPP.because("this provider reaches CUDA memory by calling CUDA"))
            }
        }
    }
}

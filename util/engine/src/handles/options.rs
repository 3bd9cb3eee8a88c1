//! The options of an endpoint or context.

use weft_api::layer_options::{PEER_TIMEOUT, REPORT_STRANGERS};
use weft_api::{EndpointOption, Errno, MemoryKind, Result};

use super::setup::Setup;
use crate::device::Copier;
use crate::limits::{ATOMIC, INJECT, MESSAGE};
use crate::offer::QUEUE_SIZE;

const P2P_ENABLED: usize = 0;
const P2P_REQUIRED: usize = 1;
const P2P_PREFERRED: usize = 2;
const P2P_DISABLED: usize = 3;

pub fn get(setup: &Setup, option: EndpointOption) -> Result<usize> {
    match (option, size_limit(option)) {
        (EndpointOption::MIN_MULTI_RECV, _) => setup
            .with_rx(|context| context.posted.min_multi_recv())
            .ok_or(Errno::ENOPROTOOPT.into()),
        (EndpointOption::CM_DATA_SIZE, _) => {
            setup.with_endpoint(|endpoint| endpoint.transport().connection_data_limit())
        }
        (EndpointOption::TX_SIZE | EndpointOption::RX_SIZE, _) => Ok(QUEUE_SIZE),
        (EndpointOption::FI_HMEM_P2P, _) => setup.with_endpoint(|endpoint| {
            if endpoint.state.rendezvous.transfers.peer_to_peer() {
                P2P_ENABLED
            } else {
                P2P_DISABLED
            }
        }),
        (EndpointOption::CUDA_API_PERMITTED, _) => {
            Ok(setup.domain().devices.as_ref().is_some_and(|it| !it.avoid_runtimes()).into())
        }
        (PEER_TIMEOUT, _) => setup.with_endpoint(|endpoint| {
            endpoint.state.peer_timeout.unwrap_or_default().as_millis() as usize
        }),
        (_, Some(limit)) => Ok(limit),
        (_, None) => (setup.with_endpoint(|endpoint| endpoint.transport().option(option)))
            .unwrap_or(Err(Errno::ENOPROTOOPT.into())),
    }
}

pub fn set(setup: &Setup, option: EndpointOption, value: usize) -> Result<()> {
    match (option, size_limit(option)) {
        (EndpointOption::MIN_MULTI_RECV, _) => (setup
            .with_rx(|context| context.posted.set_min_multi_recv(value)))
        .ok_or(Errno::ENOPROTOOPT.into()),
        (EndpointOption::FI_HMEM_P2P, _) => set_peer_to_peer(setup, value),
        (EndpointOption::CUDA_API_PERMITTED, _) => permit_cuda(setup, value != 0),
        (EndpointOption::SHARED_MEMORY_PERMITTED, _) if value == 0 => renounce(setup, option),
        (REPORT_STRANGERS, _) => setup.with_endpoint(|it| it.state.rx.report_strangers()),
        // A lower limit is the application's promise, which we need not hold it to.
        (_, Some(limit)) if value <= limit => Ok(()),
        (_, Some(limit)) => Err(Errno::EINVAL.because(format!("{option} is at most {limit}"))),
        (_, None) => setup.family().or(Err(Errno::ENOPROTOOPT))?.set_option(option, value),
    }
}

fn size_limit(option: EndpointOption) -> Option<usize> {
    use EndpointOption as O;
    match option {
        O::MAX_MSG_SIZE | O::MAX_TAGGED_SIZE | O::MAX_RMA_SIZE => Some(MESSAGE),
        O::MAX_ATOMIC_SIZE => Some(ATOMIC),
        O::INJECT_MSG_SIZE | O::INJECT_TAGGED_SIZE | O::INJECT_RMA_SIZE | O::INJECT_ATOMIC_SIZE => {
            Some(INJECT)
        }
        _ => None,
    }
}

fn set_peer_to_peer(setup: &Setup, choice: usize) -> Result<()> {
    let wanted = match choice {
        P2P_ENABLED | P2P_PREFERRED => true,
        P2P_DISABLED => false,
        P2P_REQUIRED => {
            let reason = "short messages always pass through host memory";
            return Err(Errno::EOPNOTSUPP.because(reason));
        }
        _ => {
            return Err(Errno::EINVAL.because(format!("FI_OPT_FI_HMEM_P2P has no value {choice}")));
        }
    };
    let allowed = wanted && weft_hmem::peer_to_peer_allowed();
    for member in setup.family()?.members() {
        member.with(|endpoint| endpoint.state.rendezvous.transfers.allow_peer_to_peer(allowed));
    }
    Ok(())
}

/// Switches off something that may take a transport's shared memory with it, and so its descriptors.
fn renounce(setup: &Setup, option: EndpointOption) -> Result<()> {
    let is_too_late = setup.with_endpoint(|endpoint| {
        endpoint.state.is_enabled()
            && endpoint.transport().option(EndpointOption::SHARED_MEMORY_PERMITTED) == Ok(1)
    });
    if is_too_late == Ok(true) {
        return Err(Errno::EOPBADSTATE.because(format!("{option} must be set before fi_enable")));
    }
    setup.family().or(Err(Errno::ENOPROTOOPT))?.set_option(option, 0)
}

fn permit_cuda(setup: &Setup, permitted: bool) -> Result<()> {
    // Without FI_HMEM no call is made, and the library is not even loaded.
    let Some(devices) = &setup.domain().devices else { return Ok(()) };
    let unavailable =
        |error: weft_api::Error| Errno::EINVAL.because(error.reason().unwrap_or_default());
    weft_hmem::supports(MemoryKind::CUDA).map_err(unavailable)?;
    if permitted {
        return Ok(());
    } else if !devices.described {
        let reason = "without FI_MR_HMEM only CUDA can say where a buffer lives";
        return Err(Errno::EOPNOTSUPP.because(reason));
    }
    let copy = setup.domain().network.device_copy()?;
    // A transport may have ways of its own to give up.
    match renounce(setup, EndpointOption::CUDA_API_PERMITTED) {
        Err(error) if error.errno() != Errno::ENOPROTOOPT => return Err(error),
        _ => devices.override_copies(Copier::Adapter(copy)),
    }
    Ok(())
}

//! The `FI_OPT_EFA_*` options.

use weft_api::{
    Access, Caps, EndpointOption, EndpointType, Errno, Info, Mode, ResourceManagement, Result,
};
use weft_ibverbs::sys::{IBV_WR_RDMA_WRITE, IBV_WR_SEND};
use weft_rdma::{Dialect, Tuning};

use crate::adapter::Adapter;

const FIRST: u32 = (0xEFA_u32 << 16).wrapping_neg();
pub const RNR_RETRY: EndpointOption = EndpointOption(FIRST);
pub const EMULATED_READ: EndpointOption = EndpointOption(FIRST + 1);
pub const EMULATED_WRITE: EndpointOption = EndpointOption(FIRST + 2);
const EMULATED_ATOMICS: EndpointOption = EndpointOption(FIRST + 3);
pub const USE_DEVICE_RDMA: EndpointOption = EndpointOption(FIRST + 4);
const SENDRECV_IN_ORDER_ALIGNED_128_BYTES: EndpointOption = EndpointOption(FIRST + 5);
const WRITE_IN_ORDER_ALIGNED_128_BYTES: EndpointOption = EndpointOption(FIRST + 6);
const HOMOGENEOUS_PEERS: EndpointOption = EndpointOption(FIRST + 7);
const USE_UNSOLICITED_WRITE_RECV: EndpointOption = EndpointOption(FIRST + 8);

/// The count of retries that has no end.
pub const FOR_EVER: u8 = 7;
/// The count where the application, not the provider, is to see that receives are posted.
const FEW: u8 = 3;
const TC_LOW_LATENCY: u32 = 0x201;

/// What a bare queue pair has before any option is set.
pub fn tuning(adapter: &Adapter, info: &Info) -> Tuning {
    let is_reliable = info.endpoint.kind == EndpointType::RDM;
    let is_managed = is_reliable && info.domain.resource_mgmt != ResourceManagement::DISABLED;
    let class = if info.tx.tclass != 0 { info.tx.tclass } else { info.domain.tclass };
    Tuning {
        retries: if is_managed { FOR_EVER } else { FEW },
        is_unsolicited: is_reliable && adapter.has_unsolicited_writes() && !posts_for_writes(info),
        wants_low_latency: class == TC_LOW_LATENCY,
    }
}

fn posts_for_writes(info: &Info) -> bool {
    (info.mode | info.rx.mode).contains(Mode::RX_CQ_DATA)
}

/// Answers for a bare queue pair.
pub fn of_pair(adapter: &Adapter, tuning: &Tuning, option: EndpointOption) -> Result<usize> {
    Ok(match option {
        RNR_RETRY if adapter.retries() => tuning.retries.into(),
        RNR_RETRY => FOR_EVER.into(),
        EMULATED_READ | EMULATED_WRITE | EMULATED_ATOMICS => 0,
        USE_DEVICE_RDMA => adapter.rma().contains(Access::READ).into(),
        SENDRECV_IN_ORDER_ALIGNED_128_BYTES => adapter.keeps_lines_in_order(IBV_WR_SEND)?.into(),
        WRITE_IN_ORDER_ALIGNED_128_BYTES => adapter.keeps_lines_in_order(IBV_WR_RDMA_WRITE)?.into(),
        USE_UNSOLICITED_WRITE_RECV => tuning.is_unsolicited.into(),
        _ => return Err(Errno::ENOPROTOOPT.into()),
    })
}

pub fn set_of_pair(
    adapter: &Adapter,
    (info, tuning): (&Info, &mut Tuning),
    option: EndpointOption,
    wanted: usize,
) -> Result<()> {
    let refusal = match option {
        HOMOGENEOUS_PEERS => return Ok(()),
        SENDRECV_IN_ORDER_ALIGNED_128_BYTES | WRITE_IN_ORDER_ALIGNED_128_BYTES if wanted == 0 => {
            return Ok(());
        }
        _ if of_pair(adapter, tuning, option)? == wanted => return Ok(()),
        RNR_RETRY if wanted > FOR_EVER.into() => {
            return Err(Errno::EINVAL.because(format!("retries go up to {FOR_EVER}, not {wanted}")));
        }
        RNR_RETRY if adapter.retries() => {
            tuning.retries = wanted as u8;
            return Ok(());
        }
        RNR_RETRY => "this device retries for ever",
        USE_UNSOLICITED_WRITE_RECV if wanted != 0 && !adapter.has_unsolicited_writes() => {
            "the device has no unsolicited writes, or FI_EFA_USE_UNSOLICITED_WRITE_RECV is off"
        }
        USE_UNSOLICITED_WRITE_RECV
            if wanted == 0 && info.caps.contains(Caps::RMA) && !posts_for_writes(info) =>
        {
            "immediate data would then take a receive, which needs the mode FI_RX_CQ_DATA"
        }
        USE_UNSOLICITED_WRITE_RECV => {
            tuning.is_unsolicited = wanted != 0;
            return Ok(());
        }
        SENDRECV_IN_ORDER_ALIGNED_128_BYTES | WRITE_IN_ORDER_ALIGNED_128_BYTES => {
            "this device places bytes in no particular order"
        }
        _ => "this endpoint does what the device does, and nothing else",
    };
    Err(Errno::EOPNOTSUPP.because(refusal))
}

/// The value of an option that the fabric `efa` cannot change, and why not.
fn fixed(option: EndpointOption) -> Result<(usize, &'static str)> {
    match option {
        RNR_RETRY => {
            Ok((FOR_EVER.into(), "a message is always resent until its receiver is ready"))
        }
        EMULATED_ATOMICS => Ok((1, "the target's processor carries out atomics")),
        SENDRECV_IN_ORDER_ALIGNED_128_BYTES | WRITE_IN_ORDER_ALIGNED_128_BYTES => {
            Ok((0, "bytes are placed in no particular order before their completion"))
        }
        USE_UNSOLICITED_WRITE_RECV => {
            Ok((0, "immediate data takes one of the provider's receives"))
        }
        _ => Err(Errno::ENOPROTOOPT.into()),
    }
}

pub fn get(option: EndpointOption) -> Result<usize> {
    Ok(fixed(option)?.0)
}

pub fn set(option: EndpointOption, wanted: usize) -> Result<()> {
    // A promise of the application's that nothing here depends on.
    if option == HOMOGENEOUS_PEERS {
        return Ok(());
    }
    let (value, reason) = fixed(option)?;
    if wanted == value { Ok(()) } else { Err(Errno::EOPNOTSUPP.because(reason)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_clients_ask_is_answered_and_nothing_is_promised_falsely() {
        assert_eq!(RNR_RETRY.0 as i32, -(0xEFA << 16));
        assert_eq!((set(RNR_RETRY, 7), set(USE_UNSOLICITED_WRITE_RECV, 0)), (Ok(()), Ok(())));
        assert_eq!(get(EMULATED_ATOMICS), Ok(1));
        assert_eq!(
            set(WRITE_IN_ORDER_ALIGNED_128_BYTES, 1).unwrap_err().errno(),
            Errno::EOPNOTSUPP
        );
        assert_eq!(get(EndpointOption(FIRST + 9)).unwrap_err().errno(), Errno::ENOPROTOOPT);
    }
}

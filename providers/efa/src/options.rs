//! The `FI_OPT_EFA_*` options of a reliable endpoint.

use weft_api::{EndpointOption, Errno, Result};

const FIRST: u32 = (0xEFA_u32 << 16).wrapping_neg();
const RNR_RETRY: EndpointOption = EndpointOption(FIRST);
pub const EMULATED_READ: EndpointOption = EndpointOption(FIRST + 1);
pub const EMULATED_WRITE: EndpointOption = EndpointOption(FIRST + 2);
const EMULATED_ATOMICS: EndpointOption = EndpointOption(FIRST + 3);
pub const USE_DEVICE_RDMA: EndpointOption = EndpointOption(FIRST + 4);
const SENDRECV_IN_ORDER_ALIGNED_128_BYTES: EndpointOption = EndpointOption(FIRST + 5);
const WRITE_IN_ORDER_ALIGNED_128_BYTES: EndpointOption = EndpointOption(FIRST + 6);
const HOMOGENEOUS_PEERS: EndpointOption = EndpointOption(FIRST + 7);
const USE_UNSOLICITED_WRITE_RECV: EndpointOption = EndpointOption(FIRST + 8);

/// The value of an option that cannot be changed, and why not.
fn fixed(option: EndpointOption) -> Result<(usize, &'static str)> {
    const FOR_EVER: usize = 7;
    match option {
        RNR_RETRY => Ok((FOR_EVER, "a message is always resent until its receiver is ready")),
        EMULATED_ATOMICS => Ok((1, "the target's processor carries out atomics")),
        SENDRECV_IN_ORDER_ALIGNED_128_BYTES | WRITE_IN_ORDER_ALIGNED_128_BYTES => {
            Ok((0, "bytes are placed in no particular order before their completion"))
        }
        USE_UNSOLICITED_WRITE_RECV => Ok((0, "immediate data follows its write as a message")),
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

//! Endpoint options that one part of Weft uses on an endpoint below it, once that is enabled.
//!
//! Their numbers are in the range that libfabric leaves to providers, so one that does not know
//! them answers `ENOPROTOOPT`.

use crate::EndpointOption;

const FIRST: u32 = (0x7EF7_u32 << 16).wrapping_neg();

/// If not zero, a datagram that found nobody at its port is reported where receives are: as a
/// failure with `ECONNREFUSED` and no context, whose data is the start of that datagram. It may
/// overtake datagrams that arrived earlier, and anyone can forge it.
pub const REPORT_UNREACHABLE: EndpointOption = EndpointOption(FIRST);

/// If zero, an arrival need not make a queue's descriptor readable, which saves it some time.
pub const WAKE_ON_ARRIVAL: EndpointOption = EndpointOption(FIRST + 1);

/// If not zero, a datagram that is too long for its path is lost, and never fragmented.
pub const NEVER_FRAGMENT: EndpointOption = EndpointOption(FIRST + 2);

/// Setting it does what `FI_SOURCE` with `FI_SOURCE_ERR` would have.
pub const REPORT_STRANGERS: EndpointOption = EndpointOption(FIRST + 3);

/// The milliseconds for which a peer may be unreachable, or zero for ever. It can only be read.
pub const PEER_TIMEOUT: EndpointOption = EndpointOption(FIRST + 4);

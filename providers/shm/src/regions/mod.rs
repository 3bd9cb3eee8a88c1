//! Reads and writes that the initiator carries out alone, with the kernel's cross-memory attach
//! or a device's copy engine.
//!
//! A domain publishes its regions in a table that its peers map. An initiator checks its access
//! against that, and copies in pieces. It shows each piece in its link's slot, where a target that
//! closes the region can call it off or wait for its end.
//!
//! | Type | Side | Owns |
//! |---|---|---|
//! | `Regions` | Target | A domain's table, its `Canary`, and the `Visitors` of each endpoint |
//! | `Visitors` | Target | The slots of an endpoint's links, and the marks that say which are in use |
//! | `Host`, `Pass` | Target | An endpoint's place among those, and a link's |
//! | `PeerRegions` | Initiator | One link's view of its peer's table, and its slot |
//! | `DeviceRegions` | Initiator | That link's mappings of the peer's device memory |
//! | `Presence` | Initiator | Whether that peer is polling |
//! | `Accesses` | Initiator | An endpoint's copies that take several polls |

mod accesses;
mod canary;
mod device;
mod domain;
mod host;
mod peer;
mod presence;
mod process;
pub mod slot;
pub mod table;
pub mod visitors;

pub use accesses::{Accesses, PIECE};
pub use domain::Regions;
pub use host::{Host, Pass};
pub use peer::PeerRegions;

//! The memory plane over any provider that has RMA. Each module uses only those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | `transfers` | Queues reads and writes, cuts them into pieces, and posts those in batches |
//! | `job` | One of those, and how a piece of it is posted |
//! | `in_flight` | Which accesses may be on a connection together |
//! | `sightings` | Whether a refused write is older than the closing of its region |
//! | `source` | Chooses how the provider gets at a transfer's local memory |
//! | `exposed` | Lets a peer read the payload of one long message |
//! | `registrar` | Registers the application's regions, and finds a registration for any buffer |
//! | `device_copy` | Copies to and from device memory by the adapter |
//! | `index`, `region`, `bounce` | Regions by address; one as the device has it; slots for short buffers that have none |
//! | `wire`, `retired`, `open_keys` | Keys and grants; the device's keys that peers may still hold; those in use |

mod bounce;
mod device_copy;
mod exposed;
mod in_flight;
mod index;
mod job;
mod open_keys;
mod region;
mod registrar;
mod retired;
mod sightings;
mod source;
mod transfers;
mod wire;

pub use exposed::Exposed;
pub use job::Destination;
pub use registrar::Registrar;
pub use transfers::{Doubt, Pipeline, Transfers};

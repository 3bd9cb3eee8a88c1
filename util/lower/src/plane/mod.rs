//! The memory plane over any provider that has RMA. Each module uses only those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | `transfers` | Queues reads and writes, cuts them into pieces, and posts those in batches |
//! | `exposed` | Lets a peer read the payload of one long message |
//! | `registrar` | Registers the application's regions, and finds a registration for any buffer |
//! | `region`, `bounce` | A region as the device has it; slots for short buffers that have none |
//! | `wire`, `retired` | Keys and grants; the device's keys that peers may still hold |

mod bounce;
mod exposed;
mod region;
mod registrar;
mod retired;
mod transfers;
mod wire;

pub use exposed::Exposed;
pub use registrar::Registrar;
pub use transfers::{Destination, Pipeline, Transfers};

//! libibverbs, librdmacm, libefa and libmlx5, each loaded on first need, as objects that own their
//! parents and are destroyed when dropped.

pub mod cm;
mod completion;
mod device;
pub mod efa;
mod library;
mod memory;
mod mlx5;
mod pair;
pub mod sys;

pub use completion::{CompletionChannel, CompletionQueue, describe_status};
pub use device::{AsyncEvent, Context, Device, devices};
pub use library::prepare_for_fork;
pub use memory::{AddressHandle, MemoryWindow, ProtectionDomain, Region};
pub use pair::{PairAttr, QueuePair, Refusal, SharedReceiveQueue};

//! The settings of device memory.

use weft_api::settings::{Definition, Setting};

pub static RUNTIMES: Setting<Vec<String>> = Setting::new(
    "FI_HMEM",
    "cuda,rocr,ze",
    "The device runtimes to load once FI_HMEM is asked for. With system alone, none is.",
);

pub static DISABLE_P2P: Setting<bool> = Setting::new(
    "FI_HMEM_DISABLE_P2P",
    "no",
    "Whether device memory always passes through the host, never straight to a device or a NIC.",
);

pub static CUDA_USE_GDRCOPY: Setting<bool> = Setting::new(
    "FI_HMEM_CUDA_USE_GDRCOPY",
    "yes",
    "Whether short copies to and from CUDA memory use GDRCopy, where it is installed.",
);

/// The settings, for a provider to list among its own.
pub fn settings() -> Vec<Definition> {
    vec![RUNTIMES.definition(), DISABLE_P2P.definition(), CUDA_USE_GDRCOPY.definition()]
}

/// Whether the user allows other devices to reach device memory.
pub fn peer_to_peer_allowed() -> bool {
    !DISABLE_P2P.get()
}

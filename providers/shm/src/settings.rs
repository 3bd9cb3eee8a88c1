//! The provider's settings.

use std::path::PathBuf;

use weft_api::settings::{Definition, Setting};

pub static DIRECTORY: Setting<Option<PathBuf>> = Setting::new(
    "FI_SHM_DIR",
    "",
    "A directory for the sockets at which endpoints meet, for containers that share no network \
     namespace. Without it the sockets have abstract names.",
);

pub static DISABLE_CMA: Setting<bool> = Setting::new(
    "FI_SHM_DISABLE_CMA",
    "no",
    "Never call process_vm_readv or process_vm_writev, nor let peers reach this process's memory \
     with them.",
);

pub static YIELD: Setting<bool> = Setting::new(
    "FI_SHM_YIELD",
    "yes",
    "Offer the core to other threads while polls find nothing.",
);

pub fn definitions() -> Vec<Definition> {
    vec![DIRECTORY.definition(), DISABLE_CMA.definition(), YIELD.definition()]
}

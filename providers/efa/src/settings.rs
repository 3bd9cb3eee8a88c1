//! The `FI_EFA_*` settings.

use weft_api::settings::{Definition, Setting};

pub static IFACE: Setting<Vec<String>> =
    Setting::new("FI_EFA_IFACE", "all", "The names of the EFA devices to use, or all.");

pub static TX_SIZE: Setting<usize> =
    Setting::new("FI_EFA_TX_SIZE", "512", "The depth of each queue pair's send queue.")
        .within(1, 1 << 24);

pub static RX_SIZE: Setting<usize> =
    Setting::new("FI_EFA_RX_SIZE", "1024", "The depth of each queue pair's receive queue.")
        .within(1, 1 << 24);

pub static USE_DEVICE_RDMA: Setting<bool> = Setting::new(
    "FI_EFA_USE_DEVICE_RDMA",
    "yes",
    "Whether the device carries out reads, writes and long messages, where it can.",
);

pub fn definitions() -> Vec<Definition> {
    let own = [
        IFACE.definition(),
        TX_SIZE.definition(),
        RX_SIZE.definition(),
        USE_DEVICE_RDMA.definition(),
    ];
    let shared = weft_reliable::settings().into_iter().chain(weft_memory::settings::definitions());
    own.into_iter().chain(shared).chain(weft_hmem::settings()).collect()
}

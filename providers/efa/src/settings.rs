//! The `FI_EFA_*` settings.

use weft_api::settings::{Definition, Setting};

pub static IFACE: Setting<Vec<String>> =
    Setting::new("FI_EFA_IFACE", "all", "The names of the EFA devices to use, or all.");

pub static TX_SIZE: Setting<usize> =
    Setting::new("FI_EFA_TX_SIZE", "1024", "The depth of each queue pair's send queue.")
        .within(1, 1 << 24);

pub static RX_SIZE: Setting<usize> = Setting::new(
    "FI_EFA_RX_SIZE",
    "8192",
    "The depth of each queue pair's receive queue. Unless it is set, the fabric efa uses 2048.",
)
.within(1, 1 << 24);

pub static USE_DEVICE_RDMA: Setting<bool> = Setting::new(
    "FI_EFA_USE_DEVICE_RDMA",
    "yes",
    "Whether the device carries out reads, writes and long messages, where it can.",
);

pub static USE_UNSOLICITED_WRITE_RECV: Setting<bool> = Setting::new(
    "FI_EFA_USE_UNSOLICITED_WRITE_RECV",
    "yes",
    "Whether on efa-direct a write's immediate data arrives without a receive, where it can.",
);

pub static ENABLE_SHM_TRANSFER: Setting<bool> = Setting::new(
    "FI_EFA_ENABLE_SHM_TRANSFER",
    "yes",
    "Whether the fabric efa reaches peers on this host through shared memory.",
);

pub static FORK_SAFE: Setting<bool> = Setting::new(
    "FI_EFA_FORK_SAFE",
    "no",
    "Whether registered pages are kept from forked children, as needed before Linux 5.13.",
);

pub fn definitions() -> Vec<Definition> {
    let own = [
        IFACE.definition(),
        TX_SIZE.definition(),
        RX_SIZE.definition(),
        USE_DEVICE_RDMA.definition(),
        USE_UNSOLICITED_WRITE_RECV.definition(),
        ENABLE_SHM_TRANSFER.definition(),
        FORK_SAFE.definition(),
    ];
    let shared = weft_reliable::settings().into_iter().chain(weft_memory::settings::definitions());
    own.into_iter().chain(shared).chain(weft_hmem::settings()).collect()
}

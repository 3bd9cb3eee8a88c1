//! The `FI_VERBS_*` settings.

use weft_api::settings::{Definition, Setting};

macro_rules! settings {
    ($($name:ident: $type:ty = $default:literal $(within $range:expr)?, $help:literal;)*) => {
        $(pub static $name: Setting<$type> =
            Setting::new(concat!("FI_VERBS_", stringify!($name)), $default, $help)
                $(.within(*$range.start(), *$range.end()))?;)*

        pub fn definitions() -> Vec<Definition> {
            let own = [$($name.definition()),*].into_iter();
            own.chain(weft_memory::settings::definitions()).chain(weft_hmem::settings()).collect()
        }
    };
}

settings! {
    DEVICE_NAME: Vec<String> = "", "The RDMA devices to use, by name or by the start of a name.";
    IFACE: Vec<String> = "",
        "The interfaces for connections, by name, address or subnet. After a leading ^, those not to use.";
    GID_IDX: Option<u32> = "" within 0..=255,
        "The GID that datagram endpoints use; if unset, the one that reaches furthest.";
    TX_SIZE: usize = "384" within 1..=1 << 24, "How many transmit operations an endpoint can have outstanding.";
    RX_SIZE: usize = "384" within 1..=1 << 24, "How many receives an endpoint can have posted.";
    TX_IOV_LIMIT: usize = "4" within 1..=16, "The most segments in a transmit operation.";
    RX_IOV_LIMIT: usize = "4" within 1..=16, "The most segments in a receive.";
    INLINE_SIZE: usize = "256" within 0..=4096,
        "The most bytes that a request carries in itself, and so can inject; 0 for the device's most.";
    MIN_RNR_TIMER: u32 = "12" within 0..=31,
        "How long a peer waits when no receive is posted, as InfiniBand codes it: 12 is 0.64 ms.";
    SERVICE_LEVEL: Option<u32> = "" within 0..=15,
        "The service level of all traffic; if unset, the one that the network chooses.";
    USE_DMABUF: bool = "yes", "Whether device memory is registered as a dma-buf where it can be.";
    USE_ODP: bool = "no", "Whether memory is paged on demand, not pinned, where the device can do that.";
    RELAXED_ORDERING: bool = "no",
        "Whether the device may reorder its writes to memory, which is faster on some processors.";
}

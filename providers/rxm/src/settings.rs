//! rxm's settings, under libfabric's names.

use weft_api::settings::{Definition, Setting};

pub static BUFFER_SIZE: Setting<usize> = Setting::new(
    "FI_OFI_RXM_BUFFER_SIZE",
    "8k",
    "The bytes in each buffer; longer messages are cut into pieces.",
)
.within(256, 1 << 20);

pub static WINDOW: Setting<u16> = Setting::new(
    "FI_OFI_RXM_MSG_RX_SIZE",
    "32",
    "How many buffers a peer may fill before it hears from this side.",
)
.within(2, 4096);

pub static SAR_LIMIT: Setting<usize> = Setting::new(
    "FI_OFI_RXM_SAR_LIMIT",
    "128k",
    "The longest message that goes through the buffers; the receiver reads longer ones by RMA.",
);

pub fn definitions() -> Vec<Definition> {
    vec![
        BUFFER_SIZE.definition(),
        WINDOW.definition(),
        SAR_LIMIT.definition(),
        weft_auth::KEY_FILE.definition(),
    ]
}

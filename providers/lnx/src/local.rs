//! The name of the local endpoint that goes with a network address, and back.

use std::sync::Arc;

use weft_api::{Address, Addressing, Result};
use weft_composite::Member;

#[derive(Clone)]
pub struct LocalNames {
    /// Two providers may have the same address on one host, as TCP and UDP ports do.
    prefix: String,
    addressing: Arc<dyn Addressing>,
}

impl LocalNames {
    pub fn new(networks: &[Member], addressing: Arc<dyn Addressing>) -> Self {
        let provider = networks.first().and_then(|main| main.provider.as_deref()).unwrap_or("");
        Self { prefix: format!("fi_ns://lnx.{provider}."), addressing }
    }

    pub fn name_for(&self, address: &[u8]) -> Result<Address> {
        let digits: String = address.iter().map(|byte| format!("{byte:02x}")).collect();
        self.addressing.canonical(format!("{}{digits}\0", self.prefix).as_bytes())
    }

    pub fn address_behind(&self, name: &[u8]) -> Option<Vec<u8>> {
        let digits = name.strip_prefix(self.prefix.as_bytes())?.strip_suffix(b"\0")?;
        digits
            .chunks(2)
            .map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok())
            .collect()
    }
}

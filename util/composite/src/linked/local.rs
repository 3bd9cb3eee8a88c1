//! The name of the local endpoint that goes with a network address, and back.

use std::sync::Arc;

use weft_api::{Address, Addressing, Result};

#[derive(Clone)]
pub struct LocalNames {
    prefix: String,
    addressing: Arc<dyn Addressing>,
}

impl LocalNames {
    pub fn new(family: &str, addressing: Arc<dyn Addressing>) -> Self {
        Self { prefix: format!("fi_ns://{family}."), addressing }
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

//! `FI_ADDR_EFA` addresses.

use std::net::Ipv6Addr;

use weft_api::{Address, Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An endpoint's address, with numbers in the host's byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name {
    pub gid: [u8; 16],
    pub pair: u16,
    padding: u16,
    /// The pair's queue key. It is random, so a new pair with an old number has a new address.
    pub key: u32,
    reserved: u64,
}

impl Name {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(gid: [u8; 16], pair: u16, key: u32) -> Self {
        Self { gid, pair, key, ..Self::default() }
    }

    pub fn read(address: &[u8]) -> Result<Self> {
        let short = |_| {
            Errno::EINVAL.because(format!(
                "an FI_ADDR_EFA address has {} bytes, not {}",
                Self::LEN,
                address.len()
            ))
        };
        let (Self { gid, pair, key, .. }, _) = Self::read_from_prefix(address).map_err(short)?;
        Ok(Self::new(gid, pair, key))
    }
}

impl From<Name> for Address {
    fn from(name: Name) -> Self {
        name.as_bytes().into()
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "fi_addr_efa://[{}]:{}:{}", Ipv6Addr::from(self.gid), self.pair, self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_efas_layout_whatever_its_padding() {
        let mut bytes = [0xAA; 32];
        bytes[..16].copy_from_slice(&"fe80::7".parse::<Ipv6Addr>().unwrap().octets());
        bytes[16..18].copy_from_slice(&5_u16.to_ne_bytes());
        bytes[20..24].copy_from_slice(&77_u32.to_ne_bytes());
        let name = Name::read(&bytes).unwrap();
        assert_eq!(name.to_string(), "fi_addr_efa://[fe80::7]:5:77");
        assert!(!Address::from(name).contains(&0xAA));
        assert_eq!(Name::read(&bytes[1..]).unwrap_err().errno(), Errno::EINVAL);
    }
}

//! What an address vector must know about a provider's addresses.

use std::net::SocketAddr;

use crate::{Address, AddressFormat, Errno, Result, ip};

/// A way of writing addresses.
pub trait Addressing: Send + Sync + 'static {
    /// The format that the domain reports.
    fn format(&self) -> AddressFormat;

    /// The length of every address, or `None` where a socket family or a zero byte gives it.
    fn address_len(&self) -> Option<usize>;

    /// Checks an address and gives the one spelling that equal addresses share.
    fn canonical(&self, address: &[u8]) -> Result<Address>;

    /// The address of a node and a service.
    fn resolve(&self, _node: Option<&str>, _service: Option<&str>) -> Result<Address> {
        Err(Errno::ENOSYS.because("this provider's addresses have no node and service"))
    }

    /// An address as text.
    fn display(&self, address: &[u8]) -> String {
        address.iter().fold("fi_addr://".to_owned(), |text, byte| format!("{text}{byte:02x}"))
    }
}

/// IP socket addresses, in the given format.
#[derive(Clone, Copy, Debug)]
pub struct SocketAddressing(pub AddressFormat);

impl SocketAddressing {
    fn admits(self, socket: &SocketAddr) -> bool {
        match self.0 {
            AddressFormat::SOCKADDR_IN => socket.is_ipv4(),
            AddressFormat::SOCKADDR_IN6 => socket.is_ipv6(),
            _ => true,
        }
    }
}

impl Addressing for SocketAddressing {
    fn format(&self) -> AddressFormat {
        self.0
    }

    fn address_len(&self) -> Option<usize> {
        None
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        match Address::parse_socket(address) {
            Some(socket) if socket.ip().is_unspecified() => {
                Err(Errno::EADDRNOTAVAIL.because(format!("{socket} names no host")))
            }
            Some(socket) if self.admits(&socket) => Ok(socket.into()),
            _ => Err(Errno::EADDRNOTAVAIL.because(format!("the address is not a {}", self.0))),
        }
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        let found = ip::resolve(node, service, self.0, false).map_err(|error| {
            Errno::EADDRNOTAVAIL.because(error.reason().unwrap_or_default().to_owned())
        })?;
        Ok(found[0].into())
    }

    fn display(&self, address: &[u8]) -> String {
        match Address::parse_socket(address) {
            Some(SocketAddr::V4(socket)) => format!("fi_sockaddr_in://{socket}"),
            Some(SocketAddr::V6(socket)) => {
                format!("fi_sockaddr_in6://[{}]:{}", socket.ip(), socket.port())
            }
            None => "fi_sockaddr://unknown".to_owned(),
        }
    }
}

/// Addresses of one length, which are equal when their bytes are.
#[derive(Clone, Copy, Debug)]
pub struct OpaqueAddressing {
    /// The format that the domain reports.
    pub format: AddressFormat,
    /// The length of every address.
    pub len: usize,
}

impl Addressing for OpaqueAddressing {
    fn format(&self) -> AddressFormat {
        self.format
    }

    fn address_len(&self) -> Option<usize> {
        Some(self.len)
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        address.get(..self.len).map(Address::from).ok_or_else(|| {
            Errno::EINVAL.because(format!(
                "an address has {} bytes, not {}",
                self.len,
                address.len()
            ))
        })
    }
}

//! Addresses, as bytes and as text.

use weft_api::{Address, AddressFormat, Addressing, OpaqueAddressing, SocketAddressing, ip, text};

pub fn run(input: &[u8]) {
    for &(format, _) in AddressFormat::ALL {
        text::address(format, input);
    }
    if let Some(socket) = Address::parse_socket(input) {
        assert_eq!(Address::from(socket).to_socket(), Some(socket));
    }
    check(&SocketAddressing(AddressFormat::SOCKADDR), input);
    check(&OpaqueAddressing { format: AddressFormat::IB_UD, len: 32 }, input);

    // Numeric, so that no name server is asked.
    let text = String::from_utf8_lossy(input);
    let (node, service) = text.split_once('|').unwrap_or((&text, ""));
    if let Ok(found) = ip::resolve(Some(node), Some(service), AddressFormat::SOCKADDR_IN, true) {
        assert!(!found.is_empty() && found.iter().all(|socket| socket.is_ipv4()));
    }
}

/// Any bytes can be shown, and a canonical address is its own canonical form.
pub fn check(addressing: &dyn Addressing, address: &[u8]) {
    addressing.display(address);
    if let Ok(canonical) = addressing.canonical(address) {
        assert_eq!(addressing.canonical(&canonical), Ok(canonical));
    }
}

//! Choosing an endpoint's own address.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use weft_api::settings::Setting;
use weft_api::{AddressFormat, Errno, Info, Result};

use crate::socket::Socket;

pub static PORT_LOW: Setting<u16> = Setting::new(
    "FI_TCP_PORT_LOW_RANGE",
    "0",
    "The lowest port for listeners that ask for none; 0 for no bound.",
);

pub static PORT_HIGH: Setting<u16> = Setting::new(
    "FI_TCP_PORT_HIGH_RANGE",
    "0",
    "The highest port for listeners that ask for none; 0 for no bound.",
);

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The address that an offer asks for, or else a wildcard of the family that it implies.
pub fn source_of(info: &Info) -> Result<SocketAddr> {
    if let Some(address) = info.src_addr.as_ref().filter(|address| !address.is_empty()) {
        return address.to_socket().ok_or_else(|| {
            Errno::EINVAL.because("src_addr is neither a sockaddr_in nor a sockaddr_in6")
        });
    }
    let peer = info.dest_addr.as_ref().and_then(|address| address.to_socket());
    let ipv6 = peer.map_or(info.addr_format == AddressFormat::SOCKADDR_IN6, |peer| peer.is_ipv6());
    Ok(if ipv6 { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() })
}

/// A socket for a listener, within the range of ports that a firewall leaves open.
pub fn bind_listener(mut address: SocketAddr) -> Result<Socket> {
    let (low, high) = match (address.port(), PORT_LOW.get(), PORT_HIGH.get()) {
        (1.., ..) | (_, 0, 0) => return Socket::bound(address),
        (_, 0, high) => (FIRST_UNPRIVILEGED_PORT, high),
        (_, low, 0) => (low, u16::MAX),
        (_, low, high) => (low, high),
    };
    for port in low..=high {
        address.set_port(port);
        // With `SO_REUSEADDR` only listening shows that nobody else has the port.
        match Socket::bound(address).and_then(|socket| socket.listen(0).map(|()| socket)) {
            Err(error) if error.errno() == Errno::EADDRINUSE => {}
            outcome => return outcome,
        }
    }
    Err(Errno::EADDRINUSE.because(format!(
        "no port is free from {low} to {high} ({} and {})",
        PORT_LOW.name(),
        PORT_HIGH.name()
    )))
}

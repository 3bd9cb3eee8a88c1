//! From a node and a service to socket addresses.

use std::net::{IpAddr, SocketAddr};

use dns_lookup::AddrInfoHints;

use crate::{AddressFormat, Errno, Result};

pub(super) fn is_ip(format: AddressFormat) -> bool {
    use AddressFormat as F;
    matches!(format, F::UNSPEC | F::SOCKADDR | F::SOCKADDR_IP | F::SOCKADDR_IN | F::SOCKADDR_IN6)
}

pub(super) fn admits(format: AddressFormat, ip: IpAddr) -> bool {
    match format {
        AddressFormat::SOCKADDR_IN => ip.is_ipv4(),
        AddressFormat::SOCKADDR_IN6 => ip.is_ipv6(),
        _ => true,
    }
}

/// The node and the service in a string such as `fi_sockaddr_in6://[::1]:7471?qos=3`.
fn split_uri(uri: &str) -> Result<(&str, &str)> {
    let (scheme, rest) = uri.split_once("://").unwrap_or_default();
    if !AddressFormat::from_name(scheme).is_some_and(is_ip) {
        return Err(Errno::ENODATA.because(format!("{uri:?} is not an IP address")));
    }
    let place = rest.split(['/', '?']).next().unwrap_or_default();
    Ok(match place.rsplit_once(':') {
        Some((node, service)) if !service.contains(']') => (node, service),
        _ => (place, ""),
    })
}

/// A peer's addresses in that format, IPv4 first. No node means this host, and no service port 0.
/// The node may also be an address string, as `fi_av_straddr` writes them.
pub fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    format: AddressFormat,
    numeric: bool,
) -> Result<Vec<SocketAddr>> {
    lookup(node, service, format, numeric, false)
}

/// As [`resolve`]; with `passive`, no node means every interface.
pub(super) fn lookup(
    node: Option<&str>,
    service: Option<&str>,
    format: AddressFormat,
    numeric: bool,
    passive: bool,
) -> Result<Vec<SocketAddr>> {
    let (mut node, mut service) = (node.unwrap_or("").trim(), service.unwrap_or("").trim());
    if node.contains("://") {
        let (host, port) = split_uri(node)?;
        (node, service) = (host, if port.is_empty() { service } else { port });
    }
    let node = node.trim_start_matches('[').trim_end_matches(']');
    let service = if service.is_empty() { "0" } else { service };
    let unknown = |cause: &dyn std::fmt::Display| {
        Errno::ENODATA.because(format!("cannot resolve {node:?}, service {service:?}: {cause}"))
    };
    let port = service.parse::<u16>();
    // The C library would take a larger number modulo 65,536.
    if port.is_err() && service.parse::<f64>().is_ok() {
        return Err(unknown(&"ports run from 0 to 65535"));
    }
    let mut found: Vec<SocketAddr> = match (node.parse::<IpAddr>(), port) {
        (Ok(ip), Ok(port)) => vec![(ip, port).into()],
        _ => {
            let flag = |wanted: bool, flag: i32| if wanted { flag } else { 0 };
            let hints = AddrInfoHints {
                flags: flag(numeric, libc::AI_NUMERICHOST) | flag(passive, libc::AI_PASSIVE),
                socktype: libc::SOCK_STREAM,
                ..AddrInfoHints::default()
            };
            let host = Some(node).filter(|node| !node.is_empty());
            dns_lookup::getaddrinfo(host, Some(service), Some(hints))
                .map_err(|error| unknown(&std::io::Error::from(error)))?
                .filter_map(|entry| Some(entry.ok()?.sockaddr))
                .collect()
        }
    };
    found.retain(|socket| admits(format, socket.ip()));
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    if found.is_empty() { Err(unknown(&format_args!("it has no {format}"))) } else { Ok(found) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn first(node: &str, service: Option<&str>) -> Result<SocketAddr> {
        resolve(Some(node), service, AddressFormat::UNSPEC, true).map(|found| found[0])
    }

    #[test]
    fn bad_ports_names_and_families_are_refused() {
        assert!(first("::1", Some("65536")).unwrap_err().to_string().contains("0 to 65535"));
        assert!(first("localhost", None).is_err());
        assert!(first("fi_shm://name", None).is_err());
        assert!(resolve(Some("::1"), None, AddressFormat::SOCKADDR_IN, true).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_spelling_gives_the_same_address(ip: IpAddr, port: u16) {
            let socket = SocketAddr::new(ip, port);
            prop_assert_eq!(first(&format!(" {ip}\n"), Some(&format!("{port} "))), Ok(socket));
            prop_assert_eq!(first(&format!("FI_SOCKADDR://{socket}?qos=3"), None), Ok(socket));
        }
    }
}

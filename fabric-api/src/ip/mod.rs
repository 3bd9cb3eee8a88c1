//! What IP providers share: the host's interfaces, name resolution, and offers made from both.

mod interface;
mod resolve;
mod scope;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

pub use interface::{Interface, interface_of, interfaces, select};
pub use resolve::resolve;
#[doc(hidden)]
pub use scope::{ScopedAddressing, scoped_for};

use crate::settings::Setting;
use crate::{Address, AddressFormat, Errno, Info, Query, QueryFlags, Result};

/// How the kernel would reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address that packets would come from.
    pub source: IpAddr,
    /// The longest IP packet, headers included, that is known to fit the path.
    pub mtu: usize,
}

fn wildcard_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// Asks the kernel's routing table. No packet is sent.
pub fn route(peer: SocketAddr) -> Result<Route> {
    use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
    let socket = UdpSocket::bind((wildcard_like(peer.ip()), 0))?;
    socket.connect(peer)?;
    let mtu = if peer.is_ipv4() { ip_mtu(&socket) } else { ipv6_mtu(&socket) }?;
    Ok(Route { source: socket.local_addr()?.ip(), mtu: mtu as usize })
}

/// Refuses an address of that format at which no endpoint could ever take a call.
#[doc(hidden)]
pub fn check_callee(format: AddressFormat, address: &[u8]) -> Result<()> {
    let is_ip = format != AddressFormat::UNSPEC && resolve::is_ip(format);
    let Some(callee) = Address::parse_socket(address).filter(|_| is_ip) else { return Ok(()) };
    let fault = match callee.ip() {
        _ if callee.port() == 0 => "names no port",
        ip if ip.is_multicast() || ip == Ipv4Addr::BROADCAST => "names no single host",
        _ => return Ok(()),
    };
    Err(Errno::EADDRNOTAVAIL.because(format!("{callee} {fault}")))
}

/// The address to tell peers for a bound socket: for a wildcard, the best interface's.
pub fn advertised(bound: SocketAddr) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    let interfaces = interfaces().unwrap_or_default();
    let best = interfaces.iter().find(|interface| interface.ip.is_ipv4() == bound.is_ipv4());
    best.map_or(bound, |interface| interface.socket(bound.port()))
}

/// The addresses that a query gives for one side: by node and service, or else in its hints.
fn side(query: &Query<'_>, named: bool, hinted: Option<&Address>) -> Result<Vec<SocketAddr>> {
    let format = query.hints.map(|hints| hints.addr_format).unwrap_or_default();
    if named && (query.node.is_some() || query.service.is_some()) {
        let numeric = query.flags.contains(QueryFlags::NUMERICHOST);
        let source = query.flags.contains(QueryFlags::SOURCE);
        return resolve::lookup(query.node, query.service, format, numeric, source);
    }
    let Some(hinted) = hinted.filter(|address| !address.is_empty()) else { return Ok(Vec::new()) };
    match hinted.to_socket().filter(|socket| resolve::admits(format, socket.ip())) {
        Some(socket) => Ok(vec![socket]),
        None => Err(Errno::ENODATA.because("an address in the hints is not one of its format")),
    }
}

/// The interfaces that could serve a source and a destination, each with the address to bind.
fn bindings(
    allowed: &[Interface],
    narrowed: bool,
    source: Option<SocketAddr>,
    peer: Option<SocketAddr>,
) -> Vec<(Interface, SocketAddr)> {
    if let Some(source) = source.filter(|source| !source.ip().is_unspecified()) {
        // An address that the application spelled out overrides the user's choice of interfaces.
        let bound = |owner: Interface| match scope::link_local(source) {
            Some(_) => (owner.clone(), owner.socket(source.port())),
            None => (owner, source),
        };
        // Several interfaces may have one link-local address.
        let exact = allowed.iter().find(|each| each.socket(source.port()) == source).cloned();
        return exact.or_else(|| interface_of(source.ip())).map(bound).into_iter().collect();
    }
    let family = source.or(peer).map(|socket| socket.is_ipv4());
    let mut usable: Vec<&Interface> = allowed.iter().collect();
    usable.retain(|interface| family.is_none_or(|ipv4| interface.ip.is_ipv4() == ipv4));
    if peer.and_then(scope::link_local).is_some() {
        usable.retain(|interface| scope::link_local(interface.socket(0)).is_some());
    }
    let routed = peer.and_then(|peer| route(peer).ok());
    if let Some(routed) = usable.iter().find(|each| Some(each.ip) == routed.map(|r| r.source)) {
        usable = vec![routed];
    }
    match (source, usable.first()) {
        // A server that gave only a port listens everywhere, unless it was told where.
        (Some(wildcard), Some(&best)) if !narrowed && peer.is_none() => {
            vec![(best.clone(), wildcard)]
        }
        _ => {
            let port = source.map_or(0, |source| source.port());
            usable.into_iter().map(|each| (each.clone(), each.socket(port))).collect()
        }
    }
}

/// An IP provider's offers: each template on each interface that the query and the provider's
/// `FI_*_IFACE` setting allow, best first, with addresses, names and `nic` filled in.
pub fn offers(
    templates: &[Info],
    query: &Query<'_>,
    choice: &Setting<Vec<String>>,
) -> Result<Vec<Info>> {
    let hints = query.hints;
    let format = hints.map(|hints| hints.addr_format).unwrap_or_default();
    if !resolve::is_ip(format) {
        return Err(Errno::ENODATA.because(format!("its addresses are IP addresses, not {format}")));
    }
    if query.flags.contains(QueryFlags::RESCAN) {
        interface::forget();
    }
    let chosen = choice.get();
    let mut allowed = select(&chosen).map_err(|error| {
        let error = error.during(choice.name());
        if error.errno() == Errno::ENODATA {
            crate::settings::warn_once(choice.name(), error.reason().unwrap_or_default());
        }
        error
    })?;
    allowed.retain(|interface| resolve::admits(format, interface.ip));
    let domain = hints.and_then(|hints| hints.domain.name.as_deref());
    let domain = domain.filter(|&name| allowed.iter().any(|interface| interface.name == name));
    allowed.retain(|interface| domain.is_none_or(|name| interface.name == name));

    let names_source = query.flags.contains(QueryFlags::SOURCE);
    let sources = side(query, names_source, hints.and_then(|hints| hints.src_addr.as_ref()))?;
    let peers = side(query, !names_source, hints.and_then(|hints| hints.dest_addr.as_ref()))?;
    let or_none = |all: &[SocketAddr]| match all {
        [] => vec![None],
        _ => all.iter().copied().map(Some).collect(),
    };
    let mut places = Vec::new();
    for source in or_none(&sources) {
        for peer in or_none(&peers) {
            if source.zip(peer).is_none_or(|(source, peer)| source.is_ipv4() == peer.is_ipv4()) {
                let narrowed = domain.is_some() || !chosen.is_empty();
                let found = bindings(&allowed, narrowed, source, peer).into_iter();
                places.extend(found.map(|(interface, source)| {
                    let scoped = |peer| scoped_for(Some(source), peer).unwrap_or(peer);
                    (interface, source, peer.map(scoped))
                }));
            }
        }
    }
    if places.is_empty() {
        return Err(Errno::ENODATA.because(match (sources.first(), peers.first()) {
            (Some(source), Some(peer)) => format!("no interface leads from {source} to {peer}"),
            (Some(source), None) => format!("no interface has the address {}", source.ip()),
            (None, Some(peer)) => format!("no interface leads to {peer}"),
            (None, None) => format!("no interface has an address of format {format}"),
        }));
    }
    let on_each_place = |template: &Info| {
        let place = |(interface, source, peer): &(Interface, SocketAddr, Option<SocketAddr>)| {
            let mut info = template.clone();
            info.addr_format = match source {
                SocketAddr::V4(_) => AddressFormat::SOCKADDR_IN,
                SocketAddr::V6(_) => AddressFormat::SOCKADDR_IN6,
            };
            info.src_addr = Some((*source).into());
            info.dest_addr = peer.map(Address::from);
            info.fabric.name = Some(interface.subnet());
            info.domain.name = Some(interface.name.clone());
            info.nic = Some(interface.nic.clone());
            info
        };
        places.iter().map(place).collect::<Vec<_>>()
    };
    Ok(templates.iter().flat_map(on_each_place).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    static ANY: Setting<Vec<String>> = Setting::new("FI_PROBE_IFACE", "", "");
    static LOOPBACK: Setting<Vec<String>> = Setting::new("FI_PROBE_IFACE", "127.0.0.0/8", "");

    fn addresses(query: Query<'_>, choice: &Setting<Vec<String>>) -> (String, Option<String>) {
        let offer = offers(&[Info::default()], &query, choice).unwrap().remove(0);
        let text = |address: Address| address.to_socket().unwrap().to_string();
        (offer.src_addr.map(text).unwrap(), offer.dest_addr.map(text))
    }

    #[test]
    fn a_node_is_the_peer_unless_the_flag_says_source() {
        let query = Query { node: Some("127.0.0.2"), service: Some("77"), ..Query::default() };
        assert_eq!(addresses(query, &ANY), ("127.0.0.1:0".into(), Some("127.0.0.2:77".into())));
        let query = Query { flags: QueryFlags::SOURCE, ..query };
        assert_eq!(addresses(query, &ANY), ("127.0.0.2:77".into(), None));
    }

    #[test]
    fn a_bare_port_listens_everywhere_unless_interfaces_are_chosen() {
        let query = Query { service: Some("77"), flags: QueryFlags::SOURCE, ..Query::default() };
        assert_eq!(addresses(query, &ANY).0, "0.0.0.0:77");
        assert_eq!(addresses(query, &LOOPBACK).0, "127.0.0.1:77");
    }

    #[test]
    fn a_source_of_another_host_is_refused_by_name() {
        let query =
            Query { node: Some("203.0.113.9"), flags: QueryFlags::SOURCE, ..Query::default() };
        let error = offers(&[Info::default()], &query, &ANY).unwrap_err();
        assert_eq!(error.reason(), Some("no interface has the address 203.0.113.9"));
    }
}

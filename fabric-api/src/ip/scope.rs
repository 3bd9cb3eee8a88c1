//! Link-local addresses, whose scope is an interface number that means something on one host only.

use std::net::{SocketAddr, SocketAddrV6};

use super::{Interface, interface_of, interfaces};
use crate::{Address, AddressFormat, Addressing, Errno, Info, Result, SocketAddressing};

pub(super) fn link_local(socket: SocketAddr) -> Option<SocketAddrV6> {
    match socket {
        SocketAddr::V6(socket) if socket.ip().is_unicast_link_local() => Some(socket),
        _ => None,
    }
}

/// A peer's address as a socket that is bound to `own` must write it.
pub fn scoped_for(own: Option<SocketAddr>, peer: SocketAddr) -> Result<SocketAddr> {
    let Some(mut peer) = link_local(peer) else { return Ok(peer) };
    if own.and_then(link_local).is_none_or(|own| own.scope_id() != peer.scope_id()) {
        let home = own.and_then(|own| interface_of(own.ip())).map(|interface| interface.index);
        let scope = choose_scope(&interfaces()?, (own, home), peer).ok_or_else(|| {
            let reason = format!("{peer} is link-local, and its scope names no such link here");
            Errno::EADDRNOTAVAIL.because(reason)
        })?;
        peer.set_scope_id(scope);
    }
    Ok(peer.into())
}

/// `home` is the interface that has the address `own`.
fn choose_scope(
    all: &[Interface],
    (own, home): (Option<SocketAddr>, Option<u32>),
    peer: SocketAddrV6,
) -> Option<u32> {
    let ours: Vec<_> = all.iter().filter_map(|interface| link_local(interface.socket(0))).collect();
    let is_link = |scope: &u32| ours.iter().any(|each| each.scope_id() == *scope);
    let given = peer.scope_id();
    if ours.iter().any(|each| (each.ip(), each.scope_id()) == (peer.ip(), given)) {
        return Some(given);
    }
    // A socket with a link-local address is tied to that link.
    let tied = own.and_then(link_local).map(|own| own.scope_id());
    let first = ours.first().map(SocketAddrV6::scope_id);
    let only = first.filter(|&first| ours.iter().all(|each| each.scope_id() == first));
    [tied, Some(given), home, only].into_iter().flatten().find(is_link)
}

/// IP socket addresses in a domain of this offer. Link-local ones get the scope of this host.
#[derive(Clone, Copy, Debug)]
pub struct ScopedAddressing {
    sockets: SocketAddressing,
    own: Option<SocketAddr>,
}

impl ScopedAddressing {
    /// For a domain that is opened from this offer.
    pub fn new(offer: &Info) -> Self {
        let own = offer.src_addr.as_ref().and_then(Address::to_socket);
        Self { sockets: SocketAddressing(offer.addr_format), own }
    }

    fn scoped(&self, address: Address) -> Result<Address> {
        match address.to_socket().and_then(link_local) {
            Some(peer) => Ok(scoped_for(self.own, peer.into())?.into()),
            None => Ok(address),
        }
    }
}

impl Addressing for ScopedAddressing {
    fn format(&self) -> AddressFormat {
        self.sockets.format()
    }

    fn address_len(&self) -> Option<usize> {
        None
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        self.scoped(self.sockets.canonical(address)?)
    }

    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        self.scoped(self.sockets.resolve(node, service)?)
    }

    fn display(&self, address: &[u8]) -> String {
        self.sockets.display(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_is_kept_only_where_it_can_be_this_hosts() {
        let all = [(2, "fe80::2"), (2, "fd00::2"), (3, "fe80::3"), (4, "10.0.0.4")];
        let all = all.map(|(index, ip)| Interface {
            name: format!("eth{index}"),
            index,
            ip: ip.parse().unwrap(),
            prefix: 64,
            nic: Default::default(),
        });
        let scope = |all: &[Interface], own: &str, home, peer: &str| {
            choose_scope(all, (own.parse().ok(), home), peer.parse().unwrap())
        };
        for given in [0, 3, 4, 77] {
            let peer = format!("[fe80::9%{given}]:1");
            assert_eq!(scope(&all, "[fe80::2%2]:0", Some(2), &peer), Some(2));
            let kept = (given == 3).then_some(3);
            assert_eq!(scope(&all, "[fd00::2]:0", Some(2), &peer), kept.or(Some(2)));
            assert_eq!(scope(&all, "[::]:0", None, &peer), kept);
            assert_eq!(scope(&all[..2], "[::]:0", None, &peer), Some(2));
        }
        assert_eq!(scope(&all, "[fe80::2%2]:0", Some(2), "[fe80::3%3]:1"), Some(3));
    }
}

//! The host's interface addresses, ranked by how likely another host is to reach them.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use if_addrs::IfAddr;

use crate::topology::pci_address;
use crate::{Errno, Error, LinkState, Nic, Result};

/// One address of one network interface.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The kernel's number for it.
    pub index: u32,
    /// The address.
    pub ip: IpAddr,
    /// The bits of the address that name its subnet.
    pub prefix: u8,
    /// The device, with its MTU.
    pub nic: Nic,
}

fn network(ip: IpAddr, prefix: u8) -> IpAddr {
    let host_bits = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    match ip {
        IpAddr::V4(ip) => Ipv4Addr::from(ip.to_bits() & !((host_bits >> 96) as u32)).into(),
        IpAddr::V6(ip) => Ipv6Addr::from(ip.to_bits() & !host_bits).into(),
    }
}

impl Interface {
    /// The socket address of a port on it.
    pub fn socket(&self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.index).into()
            }
            ip => (ip, port).into(),
        }
    }

    /// Its subnet, which is the name of its fabric.
    pub fn subnet(&self) -> String {
        match self.ip {
            IpAddr::V4(ip) if ip.is_loopback() => format!("{ip}/32"),
            ip => format!("{}/{}", network(ip, self.prefix), self.prefix),
        }
    }

    /// The kernel lists an IPv6 address also while it checks that no other host has it, which needs a
    /// carrier, and after it has found one that does.
    fn can_be_bound(&self) -> bool {
        let is_refused = |error: std::io::Error| error.raw_os_error() == Some(libc::EADDRNOTAVAIL);
        self.ip.is_ipv4()
            || self.ip.is_loopback()
            || !UdpSocket::bind(self.socket(0)).is_err_and(is_refused)
    }

    /// Whether a name, a name's start with `*`, an address or a subnet means this interface.
    fn answers_to(&self, item: &str) -> bool {
        let (address, prefix) = item.split_once('/').unwrap_or((item, "128"));
        if let (Ok(ip), Ok(prefix)) = (address.trim().parse(), prefix.trim().parse()) {
            return network(ip, prefix) == network(self.ip, prefix);
        }
        let (name, item) = (self.name.to_ascii_lowercase(), item.to_ascii_lowercase());
        item.strip_suffix('*').map_or(name == item, |start| name.starts_with(start))
    }
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Routed,
    Subnet,
    /// Hosts that route for themselves keep their one address on `lo`. Others keep an address
    /// there that several hosts share, so any port's own is better.
    RoutableOnLoopback,
    BridgeOrTunnel,
    Loopback,
    /// Such an address means nothing without this host's interface number.
    LinkLocal,
    Down,
}

fn reach(raw: &if_addrs::Interface, has_gateway: bool) -> Reach {
    const TUNNELS: &[&str] = &["tun", "tap", "wg", "tailscale", "zt", "flannel", "vxlan", "sit"];
    const BRIDGES: &[&str] =
        &["docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "cali", "cilium", "kube-"];
    let named = |starts: &[&str]| starts.iter().any(|start| raw.name.starts_with(start));
    match () {
        () if !raw.is_oper_up() => Reach::Down,
        () if raw.is_link_local() => Reach::LinkLocal,
        () if raw.is_loopback() => Reach::Loopback,
        () if raw.name == "lo" || raw.name.starts_with("lo:") => Reach::RoutableOnLoopback,
        () if raw.is_p2p() || named(TUNNELS) => Reach::BridgeOrTunnel,
        () if has_gateway => Reach::Routed,
        () if named(BRIDGES)
            || Path::new("/sys/class/net").join(&raw.name).join("bridge").exists() =>
        {
            Reach::BridgeOrTunnel
        }
        () => Reach::Subnet,
    }
}

/// The interfaces that have a default route or a gateway, from the tables in proc_net(5).
fn with_gateway() -> Vec<String> {
    let is_zero = |hex: &str| hex.bytes().all(|digit| digit == b'0');
    let mut names = Vec::new();
    for (table, name, prefix, gateway) in [("route", 0, 7, 2), ("ipv6_route", 9, 1, 4)] {
        let text = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        for row in text.lines() {
            let row: Vec<&str> = row.split_whitespace().collect();
            if row.len() > 9 && (is_zero(row[prefix]) || !is_zero(row[gateway])) {
                names.push(row[name].to_owned());
            }
        }
    }
    names
}

/// Asked of the kernel, since `/sys` may show another network namespace.
fn mtu(name: &str) -> Option<usize> {
    let socket = UnixDatagram::unbound().ok()?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (slot, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 } };
    // SAFETY: SIOCGIFMTU takes an `ifreq` with a terminated name and sets `ifru_mtu`; netdevice(7).
    unsafe {
        (libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) == 0)
            .then_some(request.ifr_ifru.ifru_mtu as usize)
    }
}

fn nic(raw: &if_addrs::Interface) -> Nic {
    let mut nic = Nic {
        name: Some(raw.name.clone()),
        mtu: mtu(&raw.name).unwrap_or(0),
        state: if raw.is_oper_up() { LinkState::UP } else { LinkState::DOWN },
        ..Nic::default()
    };
    if raw.is_loopback() {
        return nic;
    }
    let home = Path::new("/sys/class/net").join(&raw.name);
    let read = |file: &str| Some(fs::read_to_string(home.join(file)).ok()?.trim().to_owned());
    let linked =
        |file: &str| Some(fs::read_link(home.join(file)).ok()?.file_name()?.to_str()?.to_owned());
    nic.address = read("address");
    nic.speed = read("speed").and_then(|mega| mega.parse::<u32>().ok()).unwrap_or(0) as usize;
    nic.speed *= 1_000_000;
    nic.network_type = match read("type").and_then(|number| number.parse().ok()) {
        Some(libc::ARPHRD_ETHER) => Some("Ethernet".to_owned()),
        Some(libc::ARPHRD_INFINIBAND) => Some("InfiniBand".to_owned()),
        _ => None,
    };
    if let Some(device) = linked("device") {
        nic.pci = pci_address(&device);
        nic.driver = linked("device/driver");
        nic.device_id = read("device/device");
        nic.vendor_id = read("device/vendor");
    }
    nic
}

fn rank(listed: &[if_addrs::Interface]) -> Vec<Interface> {
    let gateways = if listed.iter().all(|raw| raw.is_loopback()) { vec![] } else { with_gateway() };
    let mut ranked: Vec<(Reach, Interface)> = Vec::new();
    for raw in listed {
        let sibling = ranked.iter().find(|(_, known)| known.name == raw.name);
        let interface = Interface {
            name: raw.name.clone(),
            index: raw.index.unwrap_or(0),
            ip: raw.ip(),
            prefix: match &raw.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            },
            nic: sibling.map_or_else(|| nic(raw), |(_, known)| known.nic.clone()),
        };
        ranked.push((reach(raw, gateways.contains(&raw.name)), interface));
    }
    ranked.sort_by_key(|(reach, each)| (*reach, each.ip.is_ipv6(), Reverse(each.nic.speed)));
    ranked.into_iter().map(|(_, interface)| interface).collect()
}

/// The last list of addresses, and what was made of it: reading `/sys` is the slow part.
static RANKED: Mutex<(Vec<if_addrs::Interface>, Vec<Interface>)> =
    Mutex::new((Vec::new(), Vec::new()));

pub(super) fn forget() {
    *RANKED.lock().unwrap_or_else(PoisonError::into_inner) = Default::default();
}

/// Every usable address of this host: routed interfaces first, then other subnets, then routable addresses
/// on `lo`, then container bridges and tunnels, then loopback.
/// Among equals IPv4 comes first, and then the faster link.
pub fn interfaces() -> Result<Vec<Interface>> {
    let listed = if_addrs::get_if_addrs()
        .map_err(|error| Error::from(error).during("listing the network interfaces"))?;
    let mut last = RANKED.lock().unwrap_or_else(PoisonError::into_inner);
    if last.0 != listed {
        let ranked = rank(&listed);
        *last = (listed, ranked);
    }
    Ok(last.1.iter().filter(|interface| interface.can_be_bound()).cloned().collect())
}

/// The interface that has this address.
pub fn interface_of(ip: IpAddr) -> Option<Interface> {
    let all = interfaces().ok()?;
    let exact = all.iter().find(|interface| interface.ip == ip);
    // All of 127.0.0.0/8 is this host.
    let loopback = || all.iter().find(|each| each.ip.is_ipv4() && each.ip.is_loopback());
    exact.or_else(|| loopback().filter(|_| ip.is_ipv4() && ip.is_loopback())).cloned()
}

fn choose(all: &[Interface], items: &[String]) -> Vec<Interface> {
    let excludes = items.first().is_none_or(|first| first.starts_with('^'));
    let place = |interface: &Interface| {
        items.iter().position(|item| interface.answers_to(item.trim_start_matches('^').trim()))
    };
    let mut chosen = all.to_vec();
    chosen.retain(|interface| place(interface).is_some() != excludes);
    chosen.sort_by_key(place);
    chosen
}

/// The interfaces that a list of names, addresses and subnets chooses, in the list's order. After
/// a leading `^` it chooses the others, and an empty list chooses all.
pub fn select(items: &[String]) -> Result<Vec<Interface>> {
    let all = interfaces()?;
    let chosen = choose(&all, items);
    if chosen.is_empty() && !items.is_empty() {
        let present: Vec<_> = all.iter().map(|each| format!("{} {}", each.name, each.ip)).collect();
        let reason = format!("{:?} leaves none of: {}", items.join(","), present.join(", "));
        return Err(Errno::ENODATA.because(reason));
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(list: &str) -> Vec<String> {
        let all = [("eth0", "10.1.2.3"), ("ib0", "10.9.0.1"), ("ib1", "fd00::7")];
        let all = all.map(|(name, ip)| Interface {
            name: name.into(),
            index: 1,
            ip: ip.parse().unwrap(),
            prefix: 24,
            nic: Nic::default(),
        });
        let items: Vec<String> = list.split_terminator(',').map(str::to_owned).collect();
        choose(&all, &items).into_iter().map(|interface| interface.name).collect()
    }

    #[test]
    fn lists_take_names_addresses_and_subnets_in_their_own_order() {
        assert_eq!(chosen(""), ["eth0", "ib0", "ib1"]);
        assert_eq!(chosen("IB0,eth0"), ["ib0", "eth0"]);
        assert_eq!(chosen("10.9.0.0/16,fd00::/8"), ["ib0", "ib1"]);
        assert_eq!(chosen("10.1.2.3"), ["eth0"]);
        assert_eq!(chosen("^ib*"), ["eth0"]);
        assert!(chosen("eth").is_empty());
    }

    #[test]
    fn a_routable_address_on_lo_comes_after_ports_and_before_bridges() {
        let listed = if_addrs::get_if_addrs().unwrap();
        let loopback = listed.iter().find(|raw| raw.ip() == Ipv4Addr::LOCALHOST).unwrap();
        let best_first = [
            ("port7", "192.0.2.1"),
            ("lo", "198.51.100.1"),
            ("docker7", "172.17.0.1"),
            ("lo", "127.0.0.1"),
        ];
        let reaches = best_first.map(|(name, ip)| {
            let mut raw = loopback.clone();
            let IfAddr::V4(address) = &mut raw.addr else { unreachable!() };
            (raw.name, address.ip) = (name.into(), ip.parse().unwrap());
            reach(&raw, false)
        });
        assert!(reaches.is_sorted_by(|better, worse| better < worse), "{reaches:?}");
    }

    #[test]
    fn loopback_is_found_with_its_mtu() {
        let loopback = interface_of("127.3.2.1".parse().unwrap()).unwrap();
        assert_eq!((loopback.name.as_str(), loopback.subnet().as_str()), ("lo", "127.0.0.1/32"));
        assert!(loopback.nic.mtu >= 1280);
    }
}

//! Unreliable datagrams, with libfabric's addresses and queue key.

use std::net::Ipv6Addr;
use std::sync::Arc;

use weft_api::{Address, AddressFormat, Addressing, Domain, Errno, Info, Result};
use weft_ibverbs::sys::*;
use weft_ibverbs::{PairAttr, QueuePair};
use weft_rdma::{DatagramDomain, Destination, Dialect, Limits, Port, Service, Tuning};

use crate::{device, settings};

/// What follows the device's name in the name of its datagram domain.
pub const SUFFIX: &str = "-dgram";

const QUEUE_KEY: u32 = 0x1111_1111;
const ADDRESS_LEN: usize = 32;
const HOP_LIMIT: u8 = 64;

/// An `FI_ADDR_IB_UD` address. Its numbers are in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    pub gid: ibv_gid,
    pair: u32,
    lid: u16,
    partition: u16,
    service_level: u8,
}

impl Name {
    pub fn of(port: &Port, gid: ibv_gid, pair: u32) -> Self {
        let service_level =
            settings::SERVICE_LEVEL.get().map_or(port.attr.sm_sl, |level| level as u8);
        Self { gid, pair, lid: port.attr.lid, partition: port.partition, service_level }
    }

    pub fn read(address: &[u8]) -> Result<Self> {
        let short = || {
            Errno::EINVAL.because(format!(
                "an FI_ADDR_IB_UD address has {ADDRESS_LEN} bytes, not {}",
                address.len()
            ))
        };
        address.first_chunk().map(Self::from_bytes).ok_or_else(short)
    }

    fn from_bytes(bytes: &[u8; ADDRESS_LEN]) -> Self {
        let half = |at: usize| u16::from_ne_bytes([bytes[at], bytes[at + 1]]);
        Self {
            gid: ibv_gid { raw: std::array::from_fn(|at| bytes[at]) },
            pair: u32::from_ne_bytes([bytes[16], bytes[17], bytes[18], bytes[19]]),
            lid: half(20),
            partition: half(22),
            service_level: bytes[26],
        }
    }
}

impl From<Name> for Address {
    fn from(name: Name) -> Self {
        let mut bytes = vec![0; ADDRESS_LEN];
        bytes[..16].copy_from_slice(&name.gid.raw);
        bytes[16..20].copy_from_slice(&name.pair.to_ne_bytes());
        bytes[20..22].copy_from_slice(&name.lid.to_ne_bytes());
        bytes[22..24].copy_from_slice(&name.partition.to_ne_bytes());
        bytes[26] = name.service_level;
        bytes.into()
    }
}

struct Unreliable {
    port: Port,
    source: ibv_gid_entry,
    limits: Limits,
    traffic_class: u8,
}

pub fn domain(name: &str, info: &Info) -> Result<Arc<dyn Domain>> {
    let wanted = info.src_addr.as_deref().map(Name::read).transpose()?;
    let index = settings::GID_IDX.get();
    let ports = device::ports_of(name)?;
    let mut sources =
        ports.iter().flat_map(|port| port.gids.iter().map(move |&entry| (port, entry)));
    let (port, source) = sources
        .find(|(_, entry)| {
            wanted.is_none_or(|name| name.gid == entry.gid)
                && index.is_none_or(|index| index == entry.gid_index)
        })
        .ok_or_else(|| {
            Errno::EADDRNOTAVAIL.because(format!("{name} has no GID that fits the source address"))
        })?;
    let limits = device::limits(port, Service::Datagram)?;
    let traffic_class = device::type_of_service(info).unwrap_or(0);
    let dialect = Arc::new(Unreliable { port: port.clone(), source, limits, traffic_class });
    Ok(DatagramDomain::open(port, dialect, device::policy(port, Service::Datagram, false), info)?)
}

impl Addressing for Unreliable {
    fn format(&self) -> AddressFormat {
        AddressFormat::IB_UD
    }

    fn address_len(&self) -> Option<usize> {
        Some(ADDRESS_LEN)
    }

    fn canonical(&self, address: &[u8]) -> Result<Address> {
        match Name::read(address)? {
            name if name.gid == ibv_gid::default() || name.pair == 0 || name.pair >> 24 != 0 => {
                Err(Errno::EADDRNOTAVAIL
                    .because(format!("{} names no endpoint", self.display(address))))
            }
            name => Ok(name.into()),
        }
    }

    fn display(&self, address: &[u8]) -> String {
        let Ok(Name { gid, pair, lid, partition, service_level }) = Name::read(address) else {
            return "fi_addr_ib_ud://unknown".to_owned();
        };
        format!(
            "fi_addr_ib_ud://{}:{pair:x}/{lid:x}/{partition:x}/{service_level:x}",
            Ipv6Addr::from(gid.raw)
        )
    }
}

impl Dialect for Unreliable {
    fn service(&self) -> Service {
        Service::Datagram
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn open(&self, attr: PairAttr, _tuning: Tuning) -> Result<(QueuePair, Address)> {
        let pair = QueuePair::new(attr, IBV_QPT_UD)?;
        pair.ready_for_datagrams(self.port.number, QUEUE_KEY, None)?;
        let address = Name::of(&self.port, self.source.gid, pair.number()).into();
        Ok((pair, address))
    }

    fn destination(&self, address: &[u8]) -> Result<Destination> {
        let peer = Name::read(address)?;
        // A RoCE packet's two ends must be of one IP family.
        let like_peer = |entry: &&ibv_gid_entry| {
            Port::ip_of(entry.gid).is_ipv4() == Port::ip_of(peer.gid).is_ipv4()
        };
        let source = [&self.source]
            .into_iter()
            .chain(&self.port.gids)
            .find(like_peer)
            .unwrap_or(&self.source);
        let grh = ibv_global_route {
            dgid: peer.gid,
            flow_label: 0,
            sgid_index: source.gid_index as u8,
            hop_limit: HOP_LIMIT,
            traffic_class: self.traffic_class,
        };
        // Within an InfiniBand subnet the LID is enough, and saves each packet a header.
        let is_global =
            self.port.is_ethernet() || peer.lid == 0 || peer.gid.raw[..8] != source.gid.raw[..8];
        let path = ibv_ah_attr {
            grh,
            dlid: peer.lid,
            sl: settings::SERVICE_LEVEL.get().map_or(peer.service_level, |level| level as u8),
            is_global: is_global.into(),
            port_num: self.port.number,
            ..Default::default()
        };
        Ok(Destination { path, pair: peer.pair, key: QUEUE_KEY })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_differ_in_padding_and_service_are_equal() {
        let mut bytes: Vec<u8> = (1..=32).collect();
        let name = Name::read(&bytes).unwrap();
        assert!(Name::read(&bytes[1..]).is_err());
        bytes[24..26].fill(0);
        bytes[27..].fill(0);
        assert_eq!(Address::from(name).to_vec(), bytes);
    }
}

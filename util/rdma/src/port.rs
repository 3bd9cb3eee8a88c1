//! The active ports of this host, looked up once, and what every offer says about one.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError};

use weft_api::{Caps, Errno, Info, LinkState, MrMode, Nic, PciAddress, Progress, Result};
use weft_ibverbs::sys::*;
use weft_ibverbs::{Context, Device, ProtectionDomain};

/// An active port of an RDMA device.
#[derive(Clone)]
pub struct Port {
    /// The device.
    pub device: Device,
    /// The port's number on it.
    pub number: u8,
    /// The device's limits.
    pub limits: ibv_device_attr,
    /// What the device can page on demand.
    pub paging: ibv_odp_caps,
    /// The port's state.
    pub attr: ibv_port_attr,
    /// Its global identifiers, the best for datagrams first.
    pub gids: Vec<ibv_gid_entry>,
    /// Its first partition key.
    pub partition: u16,
    /// Whether the device can register a dma-buf.
    pub takes_dmabufs: bool,
}

/// The active ports, at least one. They are looked up again only on `rescan`.
pub fn ports(rescan: bool) -> Result<Arc<[Port]>> {
    static KNOWN: Mutex<Option<Arc<[Port]>>> = Mutex::new(None);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(ports) = known.as_ref().filter(|_| !rescan) {
        return Ok(ports.clone());
    }
    let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
    for device in weft_ibverbs::devices()? {
        match active_ports(&device) {
            Ok(active) if active.is_empty() => {
                obstacles.push(format!("{} has no active port", device.name))
            }
            Ok(active) => ports.extend(active),
            Err(error) => obstacles.push(error.to_string()),
        }
    }
    if ports.is_empty() {
        return Err(Errno::ENODATA.because(obstacles.join("; ")));
    }
    obstacles.iter().for_each(|obstacle| tracing::info!("{obstacle}"));
    Ok(known.insert(ports.into()).clone())
}

fn active_ports(device: &Device) -> Result<Vec<Port>> {
    let context = Context::open(&device.name)?;
    let ibv_device_attr_ex { orig_attr: limits, odp_caps: paging, .. } = context.attributes()?;
    let numbered = (1..=limits.phys_port_cnt).map(|number| Ok((number, context.port(number)?)));
    let mut all: Vec<_> = numbered.collect::<Result<_>>()?;
    let mut gids = context.gids(all.iter().map(|(_, attr)| attr.gid_tbl_len as usize).sum())?;
    gids.sort_by_key(reach);
    all.retain(|(_, attr)| attr.state == IBV_PORT_ACTIVE);
    let takes_dmabufs = ProtectionDomain::new(&context)?.takes_dmabufs();
    let describe = |(number, attr): (u8, ibv_port_attr)| Port {
        device: device.clone(),
        number,
        limits,
        paging,
        attr,
        gids: gids.iter().filter(|entry| entry.port_num == u32::from(number)).copied().collect(),
        // iWARP has no partitions.
        partition: context.partition_key(number).unwrap_or(u16::MAX),
        takes_dmabufs,
    };
    Ok(all.into_iter().map(describe).collect())
}

/// Orders GIDs by how far they reach: RoCE v2 is routed, unless its address is link-local.
fn reach(entry: &ibv_gid_entry) -> (u8, u32) {
    let rank = match Port::ip_of(entry.gid) {
        _ if entry.gid_type != IBV_GID_TYPE_ROCE_V2 => 3,
        IpAddr::V4(_) => 0,
        IpAddr::V6(ip) => 1 + u8::from(ip.is_unicast_link_local()),
    };
    (rank, entry.gid_index)
}

fn pci_address(text: &str) -> Option<PciAddress> {
    let mut parts = text.split([':', '.']);
    let domain = u16::from_str_radix(parts.next()?, 16).ok()?;
    let mut next = || u8::from_str_radix(parts.next()?, 16).ok();
    Some(PciAddress { domain, bus: next()?, device: next()?, function: next()? })
}

impl Port {
    /// The IP address that a RoCE GID stands for.
    pub fn ip_of(gid: ibv_gid) -> IpAddr {
        Ipv6Addr::from(gid.raw).to_canonical()
    }

    /// Whether the link is Ethernet.
    pub fn is_ethernet(&self) -> bool {
        self.attr.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    /// Whether it speaks iWARP.
    pub fn is_iwarp(&self) -> bool {
        self.device.transport == IBV_TRANSPORT_IWARP
    }

    /// Whether it is the kernel's Soft-RoCE.
    pub fn is_soft_roce(&self) -> bool {
        self.limits.vendor_id == 0xff_ffff
    }

    /// Whether it is the kernel's software iWARP.
    pub fn is_siw(&self) -> bool {
        self.limits.vendor_id == 0x62_6d74
    }

    /// The longest datagram.
    pub fn mtu(&self) -> usize {
        128 << self.attr.active_mtu.min(8)
    }

    /// The path from this port to itself.
    pub(crate) fn path_to_itself(&self) -> ibv_ah_attr {
        let ibv_gid_entry { gid, gid_index, .. } = self.gids.first().copied().unwrap_or_default();
        let (sgid_index, hop_limit) = (gid_index as u8, 1);
        ibv_ah_attr {
            grh: ibv_global_route { dgid: gid, sgid_index, hop_limit, ..Default::default() },
            dlid: self.attr.lid,
            // RoCE and some virtual ports need the header, and all others allow it.
            is_global: 1,
            port_num: self.number,
            ..Default::default()
        }
    }

    /// Whether the device can reach device memory, through a dma-buf or a peer-memory driver.
    pub fn reaches_device_memory(&self) -> bool {
        let drivers = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"];
        let loaded = |name| fs::exists(format!("/sys/module/{name}")).unwrap_or(false);
        self.takes_dmabufs
            || drivers.into_iter().any(loaded)
            || fs::read_dir("/sys/kernel/mm/memory_peers")
                .is_ok_and(|mut peers| peers.next().is_some())
    }

    fn nic(&self) -> Nic {
        let home = &self.device.path;
        let read = |file: &str| Some(fs::read_to_string(home.join(file)).ok()?.trim().to_owned());
        let linked =
            |file| Some(fs::read_link(home.join(file)).ok()?.file_name()?.to_str()?.to_owned());
        // The kernel writes "100 Gb/sec (4X EDR)".
        let rate = read(&format!("ports/{}/rate", self.number));
        let gigabits = rate.and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
        let mut nic = Nic::default();
        nic.name = Some(self.device.name.clone());
        nic.device_id = Some(format!("{:#06x}", self.limits.vendor_part_id));
        nic.device_version = Some(self.limits.hw_ver.to_string());
        nic.vendor_id = Some(format!("{:#06x}", self.limits.vendor_id));
        nic.driver = linked("device/driver");
        nic.firmware = read("fw_ver");
        nic.pci = linked("device").and_then(|place| pci_address(&place));
        nic.address = self.gids.first().map(|entry| Ipv6Addr::from(entry.gid.raw).to_string());
        nic.mtu = self.mtu();
        nic.speed = (gigabits.unwrap_or(0.0) * 1e9) as usize;
        nic.state = LinkState::UP;
        nic.network_type = read(&format!("ports/{}/link_layer", self.number));
        nic
    }

    /// The part of an offer that is the same for every kind of endpoint on a queue pair.
    pub fn offer(&self) -> Info {
        let mut info = Info::default();
        info.caps = Caps::MSG | Caps::SEND | Caps::RECV | Caps::LOCAL_COMM | Caps::REMOTE_COMM;
        info.endpoint.protocol_version = 1;
        info.nic = Some(self.nic());
        let domain = &mut info.domain;
        domain.progress = Progress::AUTO;
        domain.mr_mode = MrMode::LOCAL | MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY;
        (domain.mr_key_size, domain.mr_iov_limit, domain.cq_data_size) = (4, 1, 4);
        let pairs = self.limits.max_qp as usize;
        (domain.ep_cnt, domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (pairs, pairs, pairs);
        (domain.cq_cnt, domain.cntr_cnt, domain.mr_cnt) =
            (pairs, pairs, self.limits.max_mr as usize);
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
        (domain.max_cntr_value, domain.max_err_cntr_value) = (u64::MAX, u64::MAX);
        info
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routed_gids_come_first() {
        let table = [
            ("fe80::1", 1),
            ("fe80::1", 2),
            ("::ffff:10.0.0.1", 1),
            ("::ffff:10.0.0.1", 2),
            ("fd00::1", 2),
        ];
        let entry = |(gid_index, (ip, gid_type)): (u32, (&str, u32))| {
            let gid = ibv_gid { raw: ip.parse::<Ipv6Addr>().unwrap().octets() };
            ibv_gid_entry { gid, gid_index, gid_type, ..Default::default() }
        };
        let mut gids: Vec<_> = (0..).zip(table).map(entry).collect();
        gids.sort_by_key(reach);
        assert_eq!(gids.iter().map(|entry| entry.gid_index).collect::<Vec<_>>(), [3, 4, 1, 0, 2]);
    }

    #[test]
    fn only_a_pci_device_has_a_pci_address() {
        let address = PciAddress { domain: 0, bus: 0xaf, device: 0x1f, function: 1 };
        assert_eq!(pci_address("0000:af:1f.1"), Some(address));
        assert_eq!(pci_address("virtio3"), None);
    }
}

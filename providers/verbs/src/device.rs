//! The ports that this provider may use, and what each can do for it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use weft_api::ip::Interface;
use weft_api::{Errno, Result};
use weft_ibverbs::sys::*;
use weft_ibverbs::{Context, PairAttr, ProtectionDomain, QueuePair, cm};
use weft_rdma::{Limits, Policy, Port, Service};

use crate::settings;

/// The active ports that the user allows.
pub fn ports(rescan: bool) -> Result<Vec<Port>> {
    let chosen = settings::DEVICE_NAME.get();
    let named = |name: &str| {
        chosen
            .iter()
            .any(|start| name.to_ascii_lowercase().starts_with(&start.to_ascii_lowercase()))
    };
    let all = weft_rdma::ports(rescan)?;
    let mut usable = all.to_vec();
    usable.retain(|port| matches!(port.device.transport, IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP));
    usable.retain(|port| chosen.is_empty() || named(&port.device.name));
    if usable.is_empty() {
        let present: Vec<_> = all.iter().map(|port| port.device.name.as_str()).collect();
        let present = present.join(", ");
        return Err(Errno::ENODATA.because(match chosen.is_empty() {
            true => format!("none of {present} is an InfiniBand, RoCE or iWARP device"),
            false => {
                format!("FI_VERBS_DEVICE_NAME={:?} leaves none of: {present}", chosen.join(","))
            }
        }));
    }
    Ok(usable)
}

/// The ports of one device, or of the first if no name is given.
pub fn ports_of(name: &str) -> Result<Vec<Port>> {
    let mut ports = ports(false)?;
    let name = if name.is_empty() { ports[0].device.name.clone() } else { name.to_owned() };
    ports.retain(|port| port.device.name.eq_ignore_ascii_case(&name));
    match ports.is_empty() {
        true => Err(Errno::ENODEV.because(format!("there is no usable RDMA device {name:?}"))),
        false => Ok(ports),
    }
}

/// The port behind an interface's address. Only the kernel knows, for IPoIB, bonds and VLANs alike.
pub fn port_behind<'a>(
    ports: &'a [Port],
    channel: &Arc<cm::Channel>,
    address: SocketAddr,
) -> Option<&'a Port> {
    let (trial, mut address) = (cm::Id::new(channel, 0).ok()?, address);
    address.set_port(0);
    trial.bind(address).ok()?;
    let (device, number) = trial.port()?;
    ports.iter().find(|port| port.device.name == device.name && port.number == number)
}

/// The allowed interfaces that other hosts could connect to, best first, each with its port.
pub fn interfaces<'a>(
    ports: &'a [Port],
    channel: &Arc<cm::Channel>,
) -> Result<Vec<(Interface, &'a Port)>> {
    let mut all = weft_api::ip::select(&settings::IFACE.get())?;
    all.retain(|interface| !is_link_local(interface.socket(0)));
    let with_port = |interface: Interface| {
        port_behind(ports, channel, interface.socket(0)).map(|port| (interface, port))
    };
    Ok(all.into_iter().filter_map(with_port).collect())
}

pub fn is_link_local(socket: SocketAddr) -> bool {
    matches!(socket, SocketAddr::V6(socket) if socket.ip().is_unicast_link_local())
}

/// The most that an endpoint on a port can have.
pub fn limits(port: &Port, service: Service) -> Result<Limits> {
    type Key = (String, Service, usize);
    static TRIED: Mutex<Vec<(Key, usize)>> = Mutex::new(Vec::new());
    let mut limits = Limits::of_port(port, service);
    if service == Service::Connected {
        // iWARP reads into one segment only.
        limits.send_segments = limits.send_segments.min(port.limits.max_sge_rd.max(1) as usize);
    }
    let key = (port.device.name.clone(), service, settings::INLINE_SIZE.get());
    let mut tried = TRIED.lock().unwrap_or_else(PoisonError::into_inner);
    limits.inline = match tried.iter().find(|(known, _)| *known == key) {
        Some(&(_, inline)) => inline,
        None => {
            let inline = find_inline_limit(port, service, if key.2 == 0 { 4096 } else { key.2 })?;
            tried.push((key, inline));
            inline
        }
    };
    Ok(limits)
}

/// Devices do not say how much they can inline, so pairs are opened until one fits.
fn find_inline_limit(port: &Port, service: Service, wanted: usize) -> Result<usize> {
    let attr = PairAttr::minimal(&ProtectionDomain::new(&Context::open(&port.device.name)?)?)?;
    let kind = if service == Service::Connected { IBV_QPT_RC } else { IBV_QPT_UD };
    let open = |inline: usize| {
        let cap = ibv_qp_cap { max_inline_data: inline as u32, ..attr.cap };
        QueuePair::new(PairAttr { cap, ..attr.clone() }, kind)
    };
    // Some drivers refuse too much, and others grant less.
    if let Ok(pair) = open(wanted) {
        return Ok(wanted.min(pair.attr().cap.max_inline_data as usize));
    }
    open(0)?;
    Ok((1..wanted).collect::<Vec<_>>().partition_point(|&inline| open(inline).is_ok()))
}

pub fn has_atomics(port: &Port) -> bool {
    port.limits.atomic_cap != IBV_ATOMIC_NONE
}

/// How a domain registers memory.
pub fn policy(port: &Port, service: Service, atomics: bool) -> Policy {
    let messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
    let (offered, needed) = match service {
        Service::Connected => {
            (port.paging.rc_odp_caps, messages | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE)
        }
        _ => (port.paging.ud_odp_caps, messages),
    };
    let pages = port.paging.general_caps & IBV_ODP_SUPPORT != 0 && offered & needed == needed;
    let on_demand = settings::USE_ODP.get();
    if on_demand && !pages {
        tracing::warn!(
            "FI_VERBS_USE_ODP has no effect: {} cannot page on demand",
            port.device.name
        );
    }
    Policy {
        atomics: atomics && has_atomics(port),
        reads_arrive_as_writes: port.is_iwarp(),
        on_demand: on_demand && pages,
        relaxed_ordering: settings::RELAXED_ORDERING.get(),
        dmabuf: port.takes_dmabufs && settings::USE_DMABUF.get(),
    }
}

/// The IP type of service for a traffic class that is a DSCP value or one of libfabric's labels.
pub fn type_of_service(info: &weft_api::Info) -> Option<u8> {
    const DSCP: u32 = 0x100;
    const LABEL: u32 = 0x200;
    // Best effort, low latency, dedicated access, bulk data, scavenger and network control, with
    // RFC 4594's default, low-latency, telephony, high-throughput, low-priority and control codes.
    const CODES: [u8; 6] = [0, 18, 46, 10, 8, 48];
    let class = if info.tx.tclass != 0 { info.tx.tclass } else { info.domain.tclass };
    let code = if class & DSCP != 0 {
        class as u8
    } else {
        *CODES.get(class.checked_sub(LABEL)? as usize)?
    };
    Some(code << 2)
}

//! Discovery: a connected offer for each IP address of a port, and a datagram offer for each port.

use std::net::SocketAddr;

use weft_api::{
    Address, AddressFormat, Caps, EndpointType, Errno, Info, Mode, MrMode, Order, Protocol, Query,
    QueryFlags, ResourceManagement, Result, ip,
};
use weft_ibverbs::cm;
use weft_rdma::{Port, Service};

use crate::{datagram, device, settings};

pub fn all(query: &Query<'_>) -> Result<Vec<Info>> {
    let kind = query.hints.map(|hints| hints.endpoint.kind).unwrap_or_default();
    if kind == EndpointType::RDM {
        return Err(
            Errno::ENODATA.because("its FI_EP_RDM endpoints are verbs;ofi_rxm and verbs;ofi_rxd")
        );
    }
    let ports = device::ports(query.flags.contains(QueryFlags::RESCAN))?;
    match kind {
        EndpointType::MSG => connected(&ports, query),
        EndpointType::DGRAM => datagrams(&ports, query),
        _ => match (connected(&ports, query), datagrams(&ports, query)) {
            (Err(error), Err(_)) => Err(error),
            (first, second) => Ok([first, second].into_iter().flatten().flatten().collect()),
        },
    }
}

/// libfabric's name for the network of a port.
pub fn fabric_name(port: &Port) -> String {
    let first = port.gids.iter().min_by_key(|entry| entry.gid_index);
    match first.map_or(0, |entry| u128::from_be_bytes(entry.gid.raw) >> 64) {
        _ if port.is_iwarp() => "Ethernet-iWARP".to_owned(),
        subnet => format!("IB-{subnet:#x}"),
    }
}

/// Leaves out the ports that cannot open a queue pair, unless that is all of them.
fn usable(offers: Vec<Result<Info>>) -> Result<Vec<Info>> {
    if offers.iter().all(Result::is_err) {
        return offers.into_iter().collect();
    }
    let logged =
        |offer: Result<Info>| offer.inspect_err(|error| tracing::warn!("left out {error}"));
    Ok(offers.into_iter().flat_map(logged).collect())
}

fn common(port: &Port, service: Service, hints: &Info) -> Result<Info> {
    let mut info = port.offer();
    info.fabric.name = Some(fabric_name(port));
    // Every entry of a queue costs memory, so it is deeper than usual only when asked to be.
    info.tx.size = hints.tx.size.max(settings::TX_SIZE.get());
    info.rx.size = hints.rx.size.max(settings::RX_SIZE.get());
    info.tx.iov_limit = hints.tx.iov_limit.max(settings::TX_IOV_LIMIT.get());
    info.rx.iov_limit = hints.rx.iov_limit.max(settings::RX_IOV_LIMIT.get());
    info.tx.inject_size = usize::MAX;
    if hints.caps.contains(Caps::HMEM)
        && port.reaches_device_memory()
        && weft_hmem::peer_to_peer_allowed()
        && weft_hmem::available().is_ok()
    {
        info.caps |= Caps::HMEM;
        info.domain.mr_mode |= MrMode::HMEM;
        // An injected buffer comes without a descriptor to say where it lives.
        info.tx.inject_size = 0;
    }
    let limits = device::limits(port, service).map_err(|error| error.during(&port.device.name))?;
    limits.within(&info).describe(&mut info);
    Ok(info)
}

fn connected_on(port: &Port, hints: Option<&Info>) -> Result<Info> {
    let mut info = common(port, Service::Connected, hints.unwrap_or(&Info::default()))?;
    let iwarp = port.is_iwarp();
    info.caps |=
        Caps::RMA | Caps::READ | Caps::WRITE | Caps::REMOTE_READ | Caps::REMOTE_WRITE | Caps::FENCE;
    info.caps.set(Caps::ATOMIC, device::has_atomics(port));
    info.endpoint.kind = EndpointType::MSG;
    info.endpoint.protocol = if iwarp { Protocol::IWARP } else { Protocol::RDMA_CM_IB_RC };
    info.domain.name = Some(port.device.name.clone());
    info.domain.max_ep_srx_ctx = if port.limits.max_srq > 0 { info.domain.ep_cnt } else { 0 };
    info.tx.rma_iov_limit = 1;
    if iwarp {
        // A send that finds no receive ends the connection.
        info.domain.resource_mgmt = ResourceManagement::DISABLED;
    }

    // No operation is ordered after a read, whose response the peer may still be gathering.
    let mut order = Order::RAR | Order::RAW | Order::RAS | Order::WAS | Order::SAW | Order::SAS;
    order |= Order::RMA_RAR | Order::RMA_RAW;
    info.endpoint.max_order_raw_size = info.endpoint.max_msg_size;
    if !settings::RELAXED_ORDERING.get() {
        order |= Order::WAW | Order::RMA_WAW;
        info.endpoint.max_order_waw_size = info.endpoint.max_msg_size;
    }
    (info.tx.msg_order, info.rx.msg_order) = (order, order);

    // A write with immediate data uses up a receive, so it is only for those who expect that.
    let writes = hints.is_none_or(|hints| hints.caps.is_empty() || hints.caps.contains(Caps::RMA));
    let expected =
        hints.is_none_or(|hints| (hints.mode | hints.rx.mode).contains(Mode::RX_CQ_DATA));
    if iwarp || (writes && !expected) {
        info.domain.cq_data_size = 0;
    } else if writes {
        info.rx.mode = Mode::RX_CQ_DATA;
        info.mode = hints.map_or(Mode::RX_CQ_DATA, |hints| hints.mode & Mode::RX_CQ_DATA);
    }
    Ok(info)
}

fn connected(ports: &[Port], query: &Query<'_>) -> Result<Vec<Info>> {
    if query.hints.is_some_and(|hints| hints.addr_format == AddressFormat::SOCKADDR_IB) {
        return Err(Errno::ENODATA.because(
            "it has no FI_SOCKADDR_IB: use the port's IP address (IPoIB), or else verbs;ofi_rxd",
        ));
    }
    let places = ip::offers(&[Info::default()], query, &settings::IFACE)?;
    let channel = cm::Channel::new()?;
    let (mut offers, mut passed_over) = (Vec::new(), Vec::new());
    for place in &places {
        let Some(source) = place.src_addr.as_ref().and_then(Address::to_socket) else { continue };
        let mut behind: Vec<&Port> = Vec::new();
        if source.ip().is_unspecified() {
            let mut all = device::interfaces(ports, &channel)?;
            all.retain(|(interface, _)| interface.ip.is_ipv4() == source.is_ipv4());
            behind.extend(all.into_iter().map(|(_, port)| port));
            behind.dedup_by_key(|port| &port.device);
        } else if places.len() == 1 || !device::is_link_local(source) {
            behind.extend(device::port_behind(ports, &channel, source));
        }
        passed_over.push(source.ip().to_string());
        for port in behind {
            offers.push(connected_on(port, query.hints).map(|mut info| {
                info.addr_format = place.addr_format;
                (info.src_addr, info.dest_addr) = (place.src_addr.clone(), place.dest_addr.clone());
                info
            }));
        }
    }
    if offers.is_empty() {
        let passed_over = passed_over.join(", ");
        return Err(Errno::ENODATA.because(format!(
            "connections need the IP address of an RDMA port, not {passed_over}"
        )));
    }
    usable(offers)
}

fn datagrams(ports: &[Port], query: &Query<'_>) -> Result<Vec<Info>> {
    let blank = Info::default();
    let hints = query.hints.unwrap_or(&blank);
    if query.node.is_some() && !query.flags.contains(QueryFlags::SOURCE) {
        return Err(Errno::ENODATA
            .because("a datagram peer has no node name; its address comes from fi_getname"));
    }
    let numeric = query.flags.contains(QueryFlags::NUMERICHOST);
    let named: Option<Vec<SocketAddr>> = query
        .node
        .map(|node| ip::resolve(Some(node), None, AddressFormat::UNSPEC, numeric))
        .transpose()?;
    let read = |address: &Address| {
        datagram::Name::read(address).map_err(|error| Errno::ENODATA.because(error.to_string()))
    };
    let source = hints.src_addr.as_ref().map(read).transpose()?;
    hints.dest_addr.as_ref().map(read).transpose()?;

    let mut offers = Vec::new();
    for port in ports.iter().filter(|port| !port.is_iwarp()) {
        let index = settings::GID_IDX.get();
        let Some(entry) = port.gids.iter().find(|entry| {
            let is_named = |named: &Vec<SocketAddr>| {
                named.iter().any(|socket| socket.ip() == Port::ip_of(entry.gid))
            };
            index.is_none_or(|index| entry.gid_index == index)
                && source.is_none_or(|source| source.gid == entry.gid)
                && (!port.is_ethernet() || named.as_ref().is_none_or(is_named))
        }) else {
            continue;
        };
        offers.push(common(port, Service::Datagram, hints).map(|mut info| {
            (info.endpoint.kind, info.endpoint.protocol) = (EndpointType::DGRAM, Protocol::IB_UD);
            info.domain.name = Some(format!("{}{}", port.device.name, datagram::SUFFIX));
            info.addr_format = AddressFormat::IB_UD;
            info.src_addr = Some(datagram::Name::of(port, entry.gid, 0).into());
            info.dest_addr.clone_from(&hints.dest_addr);
            info
        }));
    }
    if offers.is_empty() {
        return Err(Errno::ENODATA.because(
            "no InfiniBand or RoCE port has a GID that fits the source and FI_VERBS_GID_IDX",
        ));
    }
    usable(offers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_fails_hides_no_other() {
        let broken = || Err(Errno::EIO.because("mlx5_1"));
        assert_eq!(usable(vec![broken(), Ok(Info::default()), broken()]).unwrap().len(), 1);
        assert!(usable(vec![broken()]).unwrap_err().to_string().contains("mlx5_1"));
    }
}

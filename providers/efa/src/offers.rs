//! Discovery: a reliable and a datagram offer for each adapter.

use weft_api::{
    AddressFormat, Caps, EndpointType, Errno, Info, Progress, Protocol, Query, QueryFlags, Result,
};
use weft_engine::Plane;
use weft_rdma::Dialect;

use crate::adapter::Adapter;
use crate::address::Name;
use crate::settings;

pub fn all(query: &Query<'_>) -> Result<Vec<Info>> {
    let mut adapters = Adapter::all(query.flags.contains(QueryFlags::RESCAN))?;
    if query.node.is_some() && !query.flags.contains(QueryFlags::SOURCE) {
        return Err(Errno::ENODATA
            .because("an EFA peer has no node name; its address comes from fi_getname"));
    }
    let blank = Info::default();
    let hints = query.hints.unwrap_or(&blank);
    let read = |address: &[u8]| {
        Name::read(address).map_err(|error| Errno::ENODATA.because(error.to_string()))
    };
    hints.dest_addr.as_deref().map(read).transpose()?;
    if let Some(source) = hints.src_addr.as_deref().map(read).transpose()? {
        adapters.retain(|adapter| adapter.gid() == source.gid);
        if adapters.is_empty() {
            return Err(Errno::ENODATA.because(format!("no device has the address {source}")));
        }
    }
    let reliable = adapters.iter().map(|adapter| reliable(adapter, query));
    let mut offers: Vec<_> =
        reliable.chain(adapters.iter().map(|adapter| datagrams(adapter, hints))).collect();
    offers.iter_mut().for_each(|offer| offer.dest_addr.clone_from(&hints.dest_addr));
    Ok(offers)
}

fn place(mut info: Info, adapter: &Adapter, suffix: &str) -> Info {
    info.addr_format = AddressFormat::EFA;
    info.src_addr = Some(Name::new(adapter.gid(), 0, 0).into());
    info.endpoint.protocol = Protocol::EFA;
    info.domain.name = Some(format!("{}-{suffix}", adapter.port.device.name));
    info.fabric.name = Some("efa".to_owned());
    info
}

fn reliable(adapter: &Adapter, query: &Query<'_>) -> Info {
    let mut info = weft_engine::offer(EndpointType::RDM);
    info.caps |= Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    info.domain.progress = Progress::MANUAL;
    info.nic = adapter.port.offer().nic;
    Plane { pins: true, keeps_order: false }.fit(&mut info, query);
    place(info, adapter, "rdm")
}

pub fn datagrams(adapter: &Adapter, hints: &Info) -> Info {
    let mut info = adapter.port.offer();
    info.endpoint.kind = EndpointType::DGRAM;
    info.tx.size = hints.tx.size.max(settings::TX_SIZE.get());
    info.rx.size = hints.rx.size.max(settings::RX_SIZE.get());
    (info.tx.iov_limit, info.rx.iov_limit, info.tx.inject_size) =
        (usize::MAX, usize::MAX, usize::MAX);
    adapter.limits().within(&info).describe(&mut info);
    place(info, adapter, "dgrm")
}

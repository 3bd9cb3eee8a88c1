//! Discovery: the engine, the bare device and datagrams, for each adapter.

use std::sync::Arc;

use weft_api::{
    Access, AddressFormat, Caps, EndpointType, Errno, Info, Mode, MrMode, Progress, Protocol,
    Query, QueryFlags, ResourceManagement, Result,
};
use weft_engine::Plane;
use weft_rdma::Dialect;

use crate::adapter::Adapter;
use crate::address::Name;
use crate::settings;

/// The fabric whose endpoints are bare queue pairs.
pub const DIRECT: &str = "efa-direct";

/// The receives that the engine keeps posted. Each pins a buffer of the MTU.
const ENGINE_RECEIVES: usize = 2048;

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
    let reliable = adapters.iter().map(|adapter| reliable(adapter, query)).collect();
    let reliable = weft_engine::with_device_memory(reliable, query)?;
    let direct = adapters.iter().map(|adapter| direct(adapter, hints)).collect();
    // The bare device is the faster, but a program that sends long messages would fail on it. Those
    // that move device memory are written for libfabric's order.
    let has_short_messages =
        |it: &Arc<Adapter>| (1..=it.limits().message).contains(&hints.endpoint.max_msg_size);
    let prefers_direct = hints.caps.contains(Caps::HMEM) || adapters.iter().all(has_short_messages);
    let mut offers: Vec<Info> =
        if prefers_direct { [direct, reliable] } else { [reliable, direct] }.concat();
    offers.extend(adapters.iter().map(|adapter| datagrams(adapter, hints)));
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

fn bare(adapter: &Adapter, kind: EndpointType, hints: &Info, suffix: &str) -> Info {
    let mut info = adapter.port.offer();
    info.endpoint.kind = kind;
    info.tx.size = hints.tx.size.max(settings::TX_SIZE.get());
    info.rx.size = hints.rx.size.max(settings::RX_SIZE.get());
    (info.tx.iov_limit, info.rx.iov_limit, info.tx.inject_size) =
        (usize::MAX, usize::MAX, usize::MAX);
    adapter.limits().within(&info).describe(&mut info);
    place(info, adapter, suffix)
}

fn datagrams(adapter: &Adapter, hints: &Info) -> Info {
    bare(adapter, EndpointType::DGRAM, hints, "dgrm")
}

/// The queue pair under an endpoint of the fabric `efa`.
pub fn below_the_engine(adapter: &Adapter, upper: &Info) -> Info {
    let mut info = bare(adapter, EndpointType::RDM, &Info::default(), "rdm");
    info.fabric.name = Some(DIRECT.to_owned());
    // Immediate data then waits for a receive, and cannot overrun the completion queue.
    info.mode = Mode::RX_CQ_DATA;
    // A device that waited for ever for a stopped peer could not be made to give a request back.
    info.domain.resource_mgmt = ResourceManagement::DISABLED;
    info.rx.size = info.rx.size.min(settings::RX_SIZE.given().unwrap_or(ENGINE_RECEIVES));
    info.tx.tclass = upper.tx.tclass.max(upper.domain.tclass);
    info
}

fn direct(adapter: &Adapter, hints: &Info) -> Info {
    let asked = hints.caps | hints.tx.caps | hints.rx.caps;
    let mut info = bare(adapter, EndpointType::RDM, hints, "rdm");
    info.fabric.name = Some(DIRECT.to_owned());
    info.caps |= Caps::SOURCE;
    // Nothing needs the room, but clients choose between the fabrics by this mode.
    info.mode = Mode::CONTEXT2;
    let wants_rma = asked.is_empty() || asked.contains(Caps::RMA);
    if wants_rma
        && adapter.rma().contains(Access::READ | Access::WRITE)
        && settings::USE_DEVICE_RDMA.get()
    {
        info.caps |= Caps::RMA | Caps::READ | Caps::WRITE | Caps::REMOTE_READ | Caps::REMOTE_WRITE;
        (info.tx.rma_iov_limit, info.endpoint.max_msg_size) = (1, adapter.limits().rma);
        if !adapter.has_unsolicited_writes() || hints.mode.contains(Mode::RX_CQ_DATA) {
            info.mode |= Mode::RX_CQ_DATA;
        }
    }
    (info.tx.mode, info.rx.mode) = (Mode::CONTEXT2, info.mode);
    if asked.contains(Caps::HMEM) && adapter.reaches_device_memory() {
        info.caps |= Caps::HMEM;
        info.domain.mr_mode |= MrMode::HMEM;
        // An injected buffer comes without a descriptor to say where it lives.
        info.tx.inject_size = 0;
    }
    info
}

//! Puts the RDMA devices that are near the process first.

use std::sync::LazyLock;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::topology::Topology;
use crate::{AddressFormat, Info, settings};

/// The host, and the nodes that the process is bound to. It is read once, and of the main thread,
/// so that every query gets the same order: NCCL's threads move while they open devices.
static BINDING: LazyLock<Option<(Topology, Vec<u32>)>> = LazyLock::new(|| {
    let (topology, allowed) = (Topology::of_host(), sched_getaffinity(Some(getpid())).ok()?);
    let nodes = topology.binding(|it| it < CpuSet::MAX_CPU && allowed.is_set(it))?;
    Some((topology, nodes))
});

/// Ranks the offers of verbs, efa and their layers by the distance of their devices from this process.
pub fn rank(offers: &mut [Info]) {
    if offers.iter().filter(|offer| core_of(offer).is_some()).count() > 1
        && let Some((topology, nodes)) = &*BINDING
    {
        let iface = settings::all().into_iter().find(|it| it.name == "FI_VERBS_IFACE");
        rank_for(offers, (topology, nodes), iface.and_then(|it| it.value()).as_deref());
    }
}

/// An offer changes places only with others of its kind, so the first stays on the same network, and
/// ranks on different sockets still reach each other. Those that are equally near keep their order.
pub(crate) fn rank_for(
    offers: &mut [Info],
    (topology, nodes): (&Topology, &[u32]),
    verbs_iface: Option<&str>,
) {
    // A list of interfaces is the user's own order.
    let is_ordered =
        verbs_iface.is_some_and(|list| list.contains(',') && !list.trim().starts_with('^'));
    let distance = |(place, offer): (usize, &Info)| {
        core_of(offer).filter(|&core| core != "verbs" || !is_ordered)?;
        Some((place, topology.distance_from(nodes, offer.nic.as_ref()?.pci?)?))
    };
    let mut left: Vec<_> = offers.iter().enumerate().filter_map(distance).collect();
    while let Some(&(first, _)) = left.first() {
        let is_alike = |it: &mut (usize, u32)| kind(&offers[it.0]) == kind(&offers[first]);
        let places: Vec<_> = left.extract_if(.., is_alike).collect();
        let mut ranked: Vec<_> =
            places.iter().map(|&(at, far)| (far, std::mem::take(&mut offers[at]))).collect();
        ranked.sort_by_key(|it| it.0);
        places.iter().zip(ranked).for_each(|(place, (_, offer))| offers[place.0] = offer);
    }
}

fn core_of(offer: &Info) -> Option<&str> {
    let core = offer.fabric.prov_name.as_deref()?.split(';').next()?;
    matches!(core, "verbs" | "efa").then_some(core)
}

fn kind(offer: &Info) -> impl PartialEq {
    let Info { fabric, endpoint, addr_format, .. } = offer;
    let link = offer.nic.as_ref().map(|nic| (&nic.network_type, nic.speed, nic.state));
    let is_link_local = match (*addr_format, offer.src_addr.as_deref()) {
        (AddressFormat::SOCKADDR_IN, Some(address)) => address.get(4..6) == Some(&[169, 254]),
        (AddressFormat::SOCKADDR_IN6, Some(address)) => address.get(8..10) == Some(&[0xfe, 0x80]),
        _ => false,
    };
    (&fabric.prov_name, &fabric.name, endpoint.kind, addr_format, link, is_link_local)
}

use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;
use crate::discovery::locality::rank_for;
use crate::{EndpointType, Info, Nic};

const NIC: (&str, &str) = ("0x1d0f", "0x020000");

fn at(bus: u8) -> PciAddress {
    PciAddress { bus, ..PciAddress::default() }
}

fn write(home: &Path, files: &[(&str, &str)]) {
    fs::create_dir_all(home).unwrap();
    files.iter().for_each(|(name, text)| fs::write(home.join(name), format!("{text}\n")).unwrap());
}

fn plug(root: &Path, bridges: &str, bus: u8, (vendor, class): (&str, &str), node: i32) {
    let home = format!("devices/{bridges}/{}", at(bus));
    write(
        &root.join(&home),
        &[("vendor", vendor), ("class", class), ("numa_node", &node.to_string())],
    );
    symlink(format!("../../../{home}"), root.join(format!("bus/pci/devices/{}", at(bus)))).unwrap();
}

fn gpu_bus(gpu: u8) -> u8 {
    0x14 + 0x10 * gpu
}

fn nic_buses(gpu: u8) -> [u8; 2] {
    [gpu_bus(gpu) + 1, gpu_bus(gpu) + 2]
}

/// Two sockets, which are nodes 0 and 8, and a node of memory alone. Each GPU has a switch with
/// two NICs, and each two switches a host bridge. The board has a display and a NIC of no known node.
fn eight_gpus() -> (TempDir, Topology) {
    let directory = TempDir::new().unwrap();
    let root = directory.path();
    write(&root.join("bus/pci/devices"), &[]);
    write(&root.join("devices/system/node"), &[("online", "0,8,10")]);
    for (node, cpulist, distance) in
        [(0, "0-47,96-143", "10 21 14"), (8, "48-95,144-191", "21 10 24"), (10, "", "14 24 10")]
    {
        let home = root.join(format!("devices/system/node/node{node}"));
        write(&home, &[("cpulist", cpulist), ("distance", distance)]);
    }
    for gpu in 0..8 {
        let (host, node) = (0x10 + 0x20 * (gpu / 2), i32::from(gpu / 4 * 8));
        let switch =
            format!("pci0000:{host:02x}/0000:{host:02x}:0{}.0/{}", gpu % 2, at(gpu_bus(gpu) - 2));
        let port = |number: u8| format!("{switch}/0000:{:02x}:0{number}.0", gpu_bus(gpu) - 1);
        plug(root, &port(0), gpu_bus(gpu), ("0x10de", "0x030200"), node);
        (1..)
            .zip(nic_buses(gpu))
            .for_each(|(number, bus)| plug(root, &port(number), bus, NIC, node));
    }
    plug(root, "pci0000:00/0000:00:01.0", 1, ("0x1a03", "0x030000"), 0);
    plug(root, "pci0000:00/0000:00:02.0", 2, ("0x10de", "0x068000"), 0);
    plug(root, "pci0000:00/0000:00:03.0", 3, NIC, -1);
    let topology = Topology::read(root);
    (directory, topology)
}

fn offer(provider: &str, fabric: &str, kind: EndpointType, bus: u8) -> Info {
    let mut offer = Info::default();
    (offer.fabric.prov_name, offer.fabric.name) = (Some(provider.into()), Some(fabric.into()));
    offer.endpoint.kind = kind;
    offer.nic = Some(Nic { pci: Some(at(bus)), ..Nic::default() });
    offer
}

fn buses(offers: &[Info]) -> Vec<u8> {
    offers.iter().map(|offer| offer.nic.as_ref().unwrap().pci.unwrap().bus).collect()
}

#[test]
fn each_gpu_is_nearest_to_the_nics_on_its_switch() {
    let (_directory, host) = eight_gpus();
    let expected =
        |gpu| Gpu { pci: at(gpu_bus(gpu)), vendor: "NVIDIA", node: Some(u32::from(gpu / 4 * 8)) };
    assert_eq!(host.gpus(), (0..8).map(expected).collect::<Vec<_>>());
    let nics: Vec<_> =
        (0..8).flat_map(nic_buses).chain([3, 0xff]).map(|bus| (bus, at(bus))).collect();
    for gpu in 0..8 {
        let nearest = host.nearest(at(gpu_bus(gpu)), &nics);
        assert_eq!(nearest, Some((Distance::Switch(2), nic_buses(gpu).into())));
    }
    let distances = [1, 2, 4].map(|gpu| nic_buses(gpu)[0]).into_iter().chain([3]);
    let distances: Vec<_> =
        distances.filter_map(|bus| host.distance(at(gpu_bus(0)), at(bus))).collect();
    assert_eq!(
        distances,
        [Distance::HostBridge, Distance::Node, Distance::Interconnect(21), Distance::Unknown]
    );
    assert!(distances.is_sorted());
}

#[test]
fn a_process_is_bound_unless_it_may_run_on_every_socket() {
    let (directory, host) = eight_gpus();
    assert_eq!(host.binding(|cpu| cpu == 100), Some(vec![0]));
    assert_eq!(host.binding(|cpu| (48..96).contains(&cpu) || cpu == 191), Some(vec![8]));
    assert_eq!(host.binding(|cpu| cpu == 47 || cpu == 48), None);
    assert_eq!(host.binding(|_| true), None);
    let bare = Topology::read(directory.path().join("nothing"));
    assert_eq!((bare.binding(|cpu| cpu == 0), bare.gpus()), (None, Vec::new()));
}

#[test]
fn a_sockets_devices_come_first_in_their_plain_order_for_each_kind_of_offer() {
    let (_directory, host) = eight_gpus();
    let plain: Vec<_> = (0..8).flat_map(nic_buses).collect();
    let swapped = [&plain[8..], &plain[..8]].concat();
    let kinds = [
        ("efa", EndpointType::RDM),
        ("efa", EndpointType::DGRAM),
        ("verbs;ofi_rxm", EndpointType::RDM),
        ("tcp", EndpointType::RDM),
    ];
    let all = |(name, kind)| plain.iter().map(move |&bus| offer(name, "one", kind, bus));
    let before: Vec<_> = kinds.into_iter().flat_map(all).collect();
    let mut offers = before.clone();
    rank_for(&mut offers, (&host, &[0]), None);
    assert!(offers == before);
    rank_for(&mut offers, (&host, &[8]), Some("^docker0,lo"));
    assert_eq!(buses(&offers), [&swapped[..], &swapped, &swapped, &plain].concat());
    let name = |offer: &Info| (offer.fabric.prov_name.clone(), offer.endpoint.kind);
    assert!(offers.iter().map(name).eq(before.iter().map(name)));

    let mut offers = before;
    rank_for(&mut offers, (&host, &[8]), Some("ib0,ib7"));
    assert_eq!(buses(&offers), [&swapped[..], &swapped, &plain, &plain].concat());
}

#[test]
fn a_near_device_passes_none_of_another_network_or_of_no_known_node() {
    let (_directory, host) = eight_gpus();
    let ([far, _], [near, slow], [elsewhere, _]) = (nic_buses(0), nic_buses(7), nic_buses(6));
    let mut offers = [("one", 3), ("one", far), ("two", elsewhere), ("one", slow), ("one", near)]
        .map(|(fabric, bus)| offer("verbs", fabric, EndpointType::MSG, bus));
    offers[3].nic.as_mut().unwrap().speed = 1;
    rank_for(&mut offers, (&host, &[8]), None);
    assert_eq!(buses(&offers), [3, near, elsewhere, slow, far]);
}

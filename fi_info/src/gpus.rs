//! `fi_info --gpus`: the network devices that are nearest to each GPU.

use serde_json::json;
use weft::raw::{Info, PciAddress};
use weft_api::topology::{Gpu, Topology};

/// Each core provider, best first, with the names and places of its devices.
type Devices<'a> = Vec<(&'a str, Vec<(&'a str, PciAddress)>)>;

fn devices<'a>(offers: impl Iterator<Item = &'a Info>) -> Devices<'a> {
    let device = |offer: &'a Info| {
        let (core, nic) =
            (offer.fabric.prov_name.as_deref()?.split(';').next()?, offer.nic.as_ref()?);
        Some((core, (nic.name.as_deref()?, nic.pci?)))
    };
    let mut all = Devices::new();
    for (core, device) in offers.filter_map(device) {
        match all.iter_mut().find(|(known, _)| *known == core) {
            Some((_, devices)) if devices.contains(&device) => {}
            Some((_, devices)) => devices.push(device),
            None => all.push((core, vec![device])),
        }
    }
    all
}

pub fn describe<'a>(
    host: &Topology,
    offers: impl Iterator<Item = &'a Info>,
    as_json: bool,
) -> String {
    let (gpus, devices) = (host.gpus(), devices(offers));
    let nearest = |&Gpu { pci, .. }: &Gpu| {
        devices.iter().filter_map(move |(core, devices)| Some((core, host.nearest(pci, devices)?)))
    };
    if as_json {
        let object = |gpu: &Gpu| {
            let nearest = nearest(gpu).map(|(core, (distance, names))| {
                json!({ "provider": core, "devices": names, "distance": distance.to_string() })
            });
            let (pci, nearest) = (gpu.pci.to_string(), nearest.collect::<Vec<_>>());
            json!({ "pci": pci, "vendor": gpu.vendor, "numa_node": gpu.node, "nearest": nearest })
        };
        return format!("{:#}\n", json!({ "gpus": gpus.iter().map(object).collect::<Vec<_>>() }));
    }
    if gpus.is_empty() {
        return "# There is no NVIDIA, AMD or Intel GPU on the PCI bus.\n".into();
    }
    let block = |gpu: &Gpu| {
        let node = gpu.node.map_or("unknown".into(), |node| node.to_string());
        let lines = nearest(gpu).map(|(core, (distance, names))| {
            format!("    {core}: {} ({distance})\n", names.join(", "))
        });
        format!(
            "gpu: {}\n    vendor: {}\n    numa_node: {node}\n{}",
            gpu.pci,
            gpu.vendor,
            lines.collect::<String>()
        )
    };
    gpus.iter().map(block).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use weft::raw::Nic;

    use super::*;

    #[test]
    fn each_provider_names_its_nearest_devices_once() {
        let root = tempfile::tempdir().unwrap();
        let (root, at) = (root.path(), |bus| PciAddress { bus, ..PciAddress::default() });
        assert!(describe(&Topology::read(root), [].iter(), false).starts_with("# There is no"));
        fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
        for (port, bus, class) in
            [(1, 0x1a, "0x120000"), (1, 2, "0x020000"), (1, 3, "0x020000"), (2, 4, "0x020000")]
        {
            let home = root.join(format!("devices/pci0000:00/0000:00:0{port}.0/{}", at(bus)));
            fs::create_dir_all(&home).unwrap();
            for (file, text) in [("vendor", "0x1002\n"), ("class", class), ("numa_node", "1\n")] {
                fs::write(home.join(file), text).unwrap();
            }
            std::os::unix::fs::symlink(home, root.join(format!("bus/pci/devices/{}", at(bus))))
                .unwrap();
        }
        let offers = [("verbs", 2), ("verbs", 3), ("verbs", 4), ("verbs;ofi_rxm", 2), ("tcp", 4)]
            .map(|(name, bus)| {
                let (mut offer, mut nic) = (Info::default(), Nic::default());
                (nic.name, nic.pci) = (Some(format!("nic{bus}")), Some(at(bus)));
                (offer.fabric.prov_name, offer.nic) = (Some(name.into()), Some(nic));
                offer
            });
        let [text, object] =
            [false, true].map(|it| describe(&Topology::read(root), offers.iter(), it));
        assert_eq!(
            text,
            "gpu: 0000:1a:00.0\n    vendor: AMD\n    numa_node: 1\n    \
             verbs: nic2, nic3 (same PCI switch)\n    tcp: nic4 (same host bridge)\n"
        );
        let object: serde_json::Value = serde_json::from_str(&object).unwrap();
        assert_eq!(object["gpus"][0]["nearest"][0]["devices"], json!(["nic2", "nic3"]));
    }
}

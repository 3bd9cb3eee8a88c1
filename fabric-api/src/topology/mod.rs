//! Where PCI devices sit, and how far that is from each other and from some processors.
//!
//! All of it is read from sysfs. A device's directory there lies under those of its bridges.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::PciAddress;

/// One host's sysfs.
pub struct Topology {
    root: PathBuf,
    /// By number. Numbers may have gaps.
    nodes: BTreeMap<u32, Node>,
}

/// A NUMA node.
struct Node {
    processors: Vec<usize>,
    /// To each node in the order of their numbers. Its own is 10.
    distances: Vec<u32>,
}

/// A graphics or compute device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Where it sits on the bus.
    pub pci: PciAddress,
    /// Its maker.
    pub vendor: &'static str,
    /// Its NUMA node, if the firmware tells.
    pub node: Option<u32>,
}

/// What lies between two devices, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// Only PCI switches, with that many bridges on the way.
    Switch(usize),
    /// One host bridge.
    HostBridge,
    /// The host bridges of one NUMA node.
    Node,
    /// The link between two NUMA nodes, of that distance.
    Interconnect(u32),
    /// Host bridges whose nodes are not known.
    Unknown,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch(_) => "same PCI switch",
            Self::HostBridge => "same host bridge",
            Self::Node => "same NUMA node",
            Self::Interconnect(_) => "another NUMA node",
            Self::Unknown => "another host bridge",
        })
    }
}

impl Topology {
    /// `root` is where sysfs is mounted. What it lacks counts as unknown.
    pub fn read(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        let node = |home: PathBuf| {
            let number = home.file_name()?.to_str()?.strip_prefix("node")?.parse().ok()?;
            let processors = processors(&text(&home.join("cpulist"))?);
            let distances = text(&home.join("distance"))?;
            let distances = distances.split(' ').map_while(|word| word.parse().ok()).collect();
            Some((number, Node { processors, distances }))
        };
        let nodes = entries(&root.join("devices/system/node")).filter_map(node).collect();
        Self { root, nodes }
    }

    /// This host's.
    pub fn of_host() -> Self {
        Self::read("/sys")
    }

    fn home(&self, device: PciAddress) -> PathBuf {
        self.root.join(format!("bus/pci/devices/{device}"))
    }

    /// The kernel writes -1 for a device of no known node.
    fn node_of(&self, device: PciAddress) -> Option<u32> {
        text(&self.home(device).join("numa_node"))?.parse().ok()
    }

    fn between_nodes(&self, from: u32, to: u32) -> Option<u32> {
        let place = self.nodes.keys().position(|&node| node == to)?;
        self.nodes.get(&from)?.distances.get(place).copied()
    }

    /// The host bridge above a device, each bridge below that, and the device.
    fn lineage(&self, device: PciAddress) -> Option<Vec<String>> {
        let (home, root) = (self.home(device).canonicalize().ok()?, self.root.canonicalize().ok()?);
        let names =
            home.strip_prefix(root).ok()?.iter().map(|name| name.to_string_lossy().into_owned());
        Some(names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect())
    }

    /// The nodes that some processors confine a process to, unless they let it run on all.
    pub fn binding(&self, allowed: impl Fn(usize) -> bool) -> Option<Vec<u32>> {
        let populated = || self.nodes.iter().filter(|(_, node)| !node.processors.is_empty());
        let usable = populated().filter(|(_, node)| node.processors.iter().any(|&it| allowed(it)));
        let nodes: Vec<_> = usable.map(|(&number, _)| number).collect();
        (1..populated().count()).contains(&nodes.len()).then_some(nodes)
    }

    /// The NUMA distance to a device from the nearest of some nodes.
    pub fn distance_from(&self, nodes: &[u32], device: PciAddress) -> Option<u32> {
        let to = self.node_of(device)?;
        nodes.iter().filter_map(|&from| self.between_nodes(from, to)).min()
    }

    /// What lies between two devices, if both are on the bus.
    pub fn distance(&self, from: PciAddress, to: PciAddress) -> Option<Distance> {
        let (ours, theirs) = (self.lineage(from)?, self.lineage(to)?);
        let shared = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        Some(match (shared, self.node_of(from).zip(self.node_of(to))) {
            // They are under one root port.
            (2.., _) => {
                Distance::Switch((ours.len() + theirs.len() - 2 * shared).saturating_sub(2))
            }
            // A virtual machine may hang the devices of all its nodes under one host bridge.
            (_, Some((from, to))) if from != to => {
                Distance::Interconnect(self.between_nodes(from, to).unwrap_or(u32::MAX))
            }
            (1, _) => Distance::HostBridge,
            (_, Some(_)) => Distance::Node,
            (_, None) => Distance::Unknown,
        })
    }

    /// Those of some devices that are nearest to another, and how near.
    pub fn nearest<T: Clone>(
        &self,
        to: PciAddress,
        devices: &[(T, PciAddress)],
    ) -> Option<(Distance, Vec<T>)> {
        let distances: Vec<_> = devices.iter().map(|device| self.distance(to, device.1)).collect();
        let least = *distances.iter().flatten().min()?;
        let nearest = devices.iter().zip(distances).filter(|(_, it)| *it == Some(least));
        Some((least, nearest.map(|(device, _)| device.0.clone()).collect()))
    }

    /// The GPUs of the vendors whose memory `FI_HMEM` reaches, in the order of the bus.
    pub fn gpus(&self) -> Vec<Gpu> {
        let gpu = |home: PathBuf| {
            let (vendor, class) = (text(&home.join("vendor"))?, text(&home.join("class"))?);
            // Class 3 is display controllers. AMD's largest are of class 0x12, the accelerators.
            let vendor = match (&*vendor, class.get(..4)?) {
                ("0x10de", "0x03") => "NVIDIA",
                ("0x1002", "0x03" | "0x12") => "AMD",
                ("0x8086", "0x03") => "Intel",
                _ => return None,
            };
            let pci = pci_address(home.file_name()?.to_str()?)?;
            Some(Gpu { pci, vendor, node: self.node_of(pci) })
        };
        let mut homes: Vec<_> = entries(&self.root.join("bus/pci/devices")).collect();
        homes.sort();
        homes.into_iter().filter_map(gpu).collect()
    }
}

fn text(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Reads a list such as `0-3,8`.
fn processors(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// Reads the kernel's name for a PCI device, such as `0000:af:00.1`.
pub fn pci_address(text: &str) -> Option<PciAddress> {
    let [domain, bus, device, function] = text.split([':', '.']).collect::<Vec<_>>()[..] else {
        return None;
    };
    let byte = |hex| u8::from_str_radix(hex, 16).ok();
    let domain = u16::from_str_radix(domain, 16).ok()?;
    Some(PciAddress { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

//! The providers that the suite runs on.

use weft_api::EndpointType;

use crate::harness::options::Options;

/// One kind of endpoint of one provider.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub provider: &'static str,
    pub kind: EndpointType,
    /// Settings that it needs.
    pub env: &'static [(&'static str, &'static str)],
    /// Whether it must offer every feature, so that a missing one fails a case instead of skipping it.
    pub complete: bool,
}

const fn full(provider: &'static str) -> Target {
    Target { provider, kind: EndpointType::RDM, env: &[], complete: true }
}

const fn plain(provider: &'static str, kind: EndpointType) -> Target {
    Target { provider, kind, env: &[], complete: false }
}

/// Those that run on any host. Others are named on the command line.
pub const ALL: &[Target] = &[
    full("shm"),
    full("tcp"),
    plain("tcp", EndpointType::MSG),
    full("tcp;ofi_rxm"),
    plain("udp", EndpointType::DGRAM),
    full("udp;ofi_rxd"),
    full("lnx"),
    Target { env: &[("FI_OFI_MRAIL_ADDR", "127.0.0.1,127.0.0.2")], ..full("ofi_mrail") },
];

impl Target {
    /// Whether it reads and writes a peer's memory without that peer's processor.
    pub fn spares_the_target(&self) -> bool {
        ["shm", "lnx", "verbs;ofi_rxm", "efa"].contains(&self.provider)
    }

    /// Whether an address that nobody has stays so, since the device makes each one anew.
    pub fn knows_vacant_addresses(&self) -> bool {
        self.provider == "efa"
    }

    /// The name that selects it: `tcp`, `tcp/msg`.
    pub fn name(&self) -> String {
        match self.kind {
            EndpointType::MSG => format!("{}/msg", self.provider),
            EndpointType::DGRAM => format!("{}/dgram", self.provider),
            _ => self.provider.to_owned(),
        }
    }
}

pub fn chosen(options: &Options) -> Vec<Target> {
    let named = |name: &String| {
        let (provider, kind) = name.split_once('/').unwrap_or((name, "rdm"));
        let kind = EndpointType::from_name(kind).expect("an endpoint type is rdm, msg or dgram");
        let other =
            Target { complete: options.complete, ..plain(provider.to_owned().leak(), kind) };
        ALL.iter().copied().find(|target| target.name() == other.name()).unwrap_or(other)
    };
    if options.providers.is_empty() {
        ALL.to_vec()
    } else {
        options.providers.iter().map(named).collect()
    }
}

//! The tcp provider: `FI_EP_RDM` and `FI_EP_MSG` endpoints, with one TCP connection for each link.
//!
//! | Type | Owns |
//! |---|---|
//! | `Tcp` | The types below, and the order in which a poll visits them |
//! | `Connector` | Connections in their handshake: each `Call`, and the `Acceptor` with its callers |
//! | `Links` | Each open `Link`, the epoll sets, and the reports that the engine has yet to get |
//! | `Link` | Its socket, its `Input` and `Output`, and its `Lineage` from one connection to the next |
//! | `Outbox` | When held output goes to the kernel |
//! | `Confirmations` | When the kernel is asked what it has sent |
//! | `Alarm` | The timer that wakes a sleeper |
//! | `Linger` | Closed links whose output has yet to arrive |
//!
//! `wire`, `handshake` and `resume` decide who gets in, without I/O. The timers and errors of a
//! link's life are those of `weft_connect`.

mod acceptor;
mod alarm;
mod binding;
mod call;
mod confirmations;
mod connector;
mod handshake;
mod handshake_socket;
mod input;
mod keepalive;
mod linger;
mod link;
mod links;
mod network;
mod outbox;
mod output;
mod passive;
mod poller;
mod resume;
mod socket;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

use std::sync::Arc;

use weft_api::settings::{Definition, Setting};
use weft_api::{
    Caps, EndpointType, Fabric, FabricAttr, Info, Lookup, Progress, Protocol, Provider, Query,
    Result, ip,
};

pub use handshake::fuzz;
use network::TcpFabric;

static IFACE: Setting<Vec<String>> = Setting::new(
    "FI_TCP_IFACE",
    "",
    "The interfaces to offer, by name or subnet, best first. After a leading ^, those not to offer.",
);

static FIREWALL_ADDR: Setting<bool> = Setting::new(
    "FI_TCP_FIREWALL_ADDR",
    "no",
    "What FI_OPT_FIREWALL_ADDR says, by which a program tells its peers that they cannot call it.",
);

static NODELAY: Setting<bool> = Setting::new(
    "FI_TCP_NODELAY",
    "no",
    "Whether each send without FI_MORE goes to the kernel at once, even where gathering them pays.",
);

/// The provider `tcp`.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(TcpProvider)
}

struct TcpProvider;

impl Provider for TcpProvider {
    fn name(&self) -> &str {
        "tcp"
    }

    fn settings(&self) -> Vec<Definition> {
        vec![
            IFACE.definition(),
            FIREWALL_ADDR.definition(),
            NODELAY.definition(),
            binding::PORT_LOW.definition(),
            binding::PORT_HIGH.definition(),
            weft_auth::KEY_FILE.definition(),
        ]
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let rdm = template(EndpointType::RDM, Protocol::XNET);
        let offers =
            ip::offers(&[rdm, template(EndpointType::MSG, Protocol::SOCK_TCP)], query, &IFACE)?;
        weft_engine::with_device_memory(offers, query)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(weft_engine::fabric(Arc::new(TcpFabric)))
    }
}

fn template(kind: EndpointType, protocol: Protocol) -> Info {
    let mut info = weft_engine::offer(kind);
    // Loopback gets `REMOTE_COMM` too: Open MPI asks for it even on a host with nothing else.
    let reach = Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    info.caps |= reach;
    info.domain.caps |= reach;
    info.domain.progress = Progress::AUTO;
    info.endpoint.protocol = protocol;
    info
}

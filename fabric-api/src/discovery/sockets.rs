//! tcp under the name `sockets`, with the protocol constant and the setting that go with that name.

use std::sync::Arc;

use crate::settings::Setting;
use crate::{
    Address, Errno, Info, Lookup, Protocol, Provider, Query, QueryFlags, Result, ip, settings,
};

pub(super) static IFACE: Setting<Vec<String>> = Setting::new(
    "FI_SOCKETS_IFACE",
    "",
    "Which of tcp's interfaces to offer under the name sockets, written as for FI_TCP_IFACE.",
);

pub(super) fn offers(
    tcp: &dyn Provider,
    query: &Query<'_>,
    below: &Arc<dyn Lookup>,
) -> Result<Vec<Info>> {
    let mut hints = query.hints.cloned();
    // Mercury asks for this protocol on an endpoint that tcp gives another.
    let protocol = hints.as_mut().map(|hints| &mut hints.endpoint.protocol);
    let renamed = protocol.filter(|asked| **asked == Protocol::SOCK_TCP).map(std::mem::take);
    let ask = |hints: Option<&Info>| tcp.offers(&Query { hints, ..*query }, below);
    let chosen = IFACE.get();
    let mut offers = match chosen.is_empty() || spells_out_source(query) {
        true => ask(hints.as_ref())?,
        false => on_interfaces(&chosen, hints.unwrap_or_default(), ask)?,
    };
    if let Some(protocol) = renamed {
        offers.iter_mut().for_each(|offer| offer.endpoint.protocol = protocol);
    }
    Ok(offers)
}

fn source_ip(info: &Info) -> Option<std::net::IpAddr> {
    Some(info.src_addr.as_ref().and_then(Address::to_socket)?.ip())
}

/// Such an address overrides the user's choice of interfaces.
fn spells_out_source(query: &Query<'_>) -> bool {
    (query.flags.contains(QueryFlags::SOURCE) && query.node.is_some())
        || query.hints.and_then(source_ip).is_some_and(|ip| !ip.is_unspecified())
}

/// tcp may be a plug-in, so it is told of each interface by the name of its domain.
fn on_interfaces(
    chosen: &[String],
    mut hints: Info,
    ask: impl Fn(Option<&Info>) -> Result<Vec<Info>>,
) -> Result<Vec<Info>> {
    let interfaces = ip::select(chosen).map_err(|error| {
        let error = error.during(IFACE.name());
        if error.errno() == Errno::ENODATA {
            settings::warn_once(IFACE.name(), error.reason().unwrap_or_default());
        }
        error
    })?;
    let domain = hints.domain.name.take();
    let mut offers = Vec::new();
    for interface in interfaces {
        if domain.as_ref().is_none_or(|name| name.trim().eq_ignore_ascii_case(&interface.name)) {
            hints.domain.name = Some(interface.name);
            let found = ask(Some(&hints)).unwrap_or_default();
            offers.extend(found.into_iter().filter(|it| source_ip(it) == Some(interface.ip)));
        }
    }
    if offers.is_empty() {
        return Err(Errno::ENODATA.because("tcp offers nothing on what FI_SOCKETS_IFACE chooses"));
    }
    Ok(offers)
}

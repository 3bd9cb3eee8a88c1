//! rxm's transport without the engine.

use std::time::{Duration, Instant};

use weft_api::*;
use weft_connect::{PeerTimeout, USUAL_LATENESS};
use weft_transport::{GRANT_LIMIT, LinkId, Ticket, Transport};
use weft_transport_kit::{Contract, Node, is_readable, pattern};

use super::node::{offer, registry, until};

/// Other tests do not use this host, so the port of a dropped endpoint stays free.
fn open(lower: &str, key: &str, host: u8, address: Option<&Address>) -> Box<dyn Transport> {
    let mut info = offer(&format!("{lower};ofi_rxm"), EndpointType::RDM);
    info.endpoint.auth_key = AuthKey(key.into());
    let any_port = std::net::SocketAddr::from(([127, 0, 45, host], 0)).into();
    info.src_addr = Some(address.cloned().unwrap_or(any_port));
    let fabric = weft_engine::transport_fabric_of(registry().fabric(&info.fabric).unwrap());
    fabric.unwrap().network(&info).unwrap().open(&info).unwrap()
}

fn check(lower: &str, key: &str, host: u8) {
    Contract::new(|| open(lower, key, host, None))
        .reopening(|address| open(lower, key, host, Some(address)))
        .with_admission()
        .with_direct_transfers()
        .check();
}

#[test]
fn the_contract_holds_over_tcp() {
    check("tcp", "", 1);
}

#[test]
fn the_contract_holds_with_a_key_and_the_demands_of_rdma() {
    check("strict", "key", 2);
}

/// A caller with its link, and the callee.
fn pair(lower: &str, host: u8) -> (Node, LinkId, Node) {
    let [mut caller, mut callee] = [(); 2].map(|()| Node::new(open(lower, "", host, None)));
    let link = caller.connect(&callee.transport.address());
    until(|| {
        [&mut caller, &mut callee].into_iter().for_each(|node| node.upkeep(Instant::now()));
        caller.record.link(link).is_open()
    });
    (caller, link, callee)
}

#[test]
fn bytes_in_the_kernel_are_confirmed_until_parting_asks_for_the_peer() {
    let (mut caller, link, mut callee) = pair("tcp", 3);
    let figure = |node: &mut Node| {
        node.progress();
        node.record.link(link).unconfirmed
    };
    caller.write(link, 0, 100);
    assert!(!caller.transport.arm() || is_readable(caller.transport.descriptor()));
    until(|| figure(&mut caller) == Some(0));
    caller.transport.part();
    assert_eq!(figure(&mut caller), Some(100));
    until(|| {
        callee.upkeep(Instant::now());
        figure(&mut caller) == Some(0)
    });
}

#[test]
fn a_closed_link_waits_for_a_stopped_peer_until_the_timeout_and_tells_what_is_left() {
    let (mut caller, link, _callee) = pair("strict", 4);
    super::strict::PEERS_ARE_STOPPED.set(true);
    caller.write(link, 0, 100);
    caller.close(link);
    let (start, mut waited) = (Instant::now(), Duration::ZERO);
    let timeout = PeerTimeout::configured().0.unwrap();
    while caller.cause(link).is_none() {
        assert!(waited < 2 * timeout);
        waited += USUAL_LATENESS;
        caller.upkeep(start + waited);
    }
    assert_eq!(caller.record.link(link).unconfirmed, Some(100));
    assert!(waited >= timeout, "{waited:?}");
    assert_eq!(caller.cause(link).unwrap().errno(), Errno::EHOSTUNREACH);
}

#[test]
fn revoking_a_payload_cuts_a_link_that_is_closing() {
    let (mut caller, link, mut callee) = pair("strict", 5);
    super::strict::PEERS_ARE_STOPPED.set(true);
    let payload = (pattern(0, 1 << 20).into(), Placement::HOST);
    // SAFETY: the memory is never freed.
    unsafe { caller.transport.expose(link, Ticket(0), payload, &mut [0; GRANT_LIMIT]) }.unwrap();
    caller.write(link, 0, 100);
    caller.close(link);
    caller.transport.revoke(Ticket(0));
    until(|| {
        callee.progress();
        callee.record.links()[0].closed.is_some()
    });
}

#[test]
fn a_devices_keys_cannot_be_revoked() {
    for (lower, can_revoke) in [("strict", false), ("tcp", true)] {
        let (caller, link, _callee) = pair(lower, 5);
        assert_eq!(caller.transport.can_revoke(link), can_revoke, "{lower}");
    }
}

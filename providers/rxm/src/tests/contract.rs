//! rxm's transport without the engine.

use std::time::{Duration, Instant};

use weft_api::*;
use weft_connect::{PeerTimeout, USUAL_LATENESS};
use weft_transport::{LinkId, Network, Transport};
use weft_transport_kit::{Contract, Node, is_readable};

use super::node::{connect, network, until};

/// Other tests do not use this host, so the port of a dropped endpoint stays free.
fn open(
    network: &dyn Network,
    mut info: Info,
    host: u8,
    at: Option<&Address>,
) -> Box<dyn Transport> {
    let any_port = std::net::SocketAddr::from(([127, 0, 45, host], 0)).into();
    info.src_addr = Some(at.cloned().unwrap_or(any_port));
    network.open(&info).unwrap()
}

fn check(lower: &str, mode: MrMode, key: &str, host: u8) {
    let (network, mut info) = network(lower, mode);
    info.endpoint.auth_key = AuthKey(key.into());
    Contract::new(|| open(&*network, info.clone(), host, None))
        .reopening(|address| open(&*network, info.clone(), host, Some(address)))
        .with_admission()
        .with_direct_transfers()
        .with_regions(&*network)
        .check();
}

#[test]
fn the_contract_holds_over_tcp() {
    check("tcp", MrMode::empty(), "", 1);
}

#[test]
fn the_contract_holds_with_a_key_and_the_demands_of_rdma() {
    check("strict", MrMode::ALLOCATED, "key", 2);
}

#[test]
fn the_contract_holds_on_a_likeness_of_infiniband() {
    check("ib", MrMode::BASIC, "", 5);
}

#[test]
fn the_contract_holds_on_a_likeness_of_iwarp() {
    check("iwarp", MrMode::BASIC, "", 6);
}

/// A caller with its link, and the callee.
fn pair(lower: &str, host: u8) -> (Node, LinkId, Node) {
    let [mut caller, mut callee] = [(); 2].map(|()| {
        let (network, info) = network(lower, MrMode::empty());
        Node::new(open(&*network, info, host, None))
    });
    let link = connect(&mut caller, &mut callee);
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
    let timeout = PeerTimeout::of(&Default::default()).0.unwrap();
    while caller.cause(link).is_none() {
        assert!(waited < 2 * timeout);
        waited += USUAL_LATENESS;
        caller.upkeep(start + waited);
    }
    assert_eq!(caller.record.link(link).unconfirmed, Some(100));
    assert!(waited >= timeout, "{waited:?}");
    assert_eq!(caller.cause(link).unwrap().errno(), Errno::EHOSTUNREACH);
}

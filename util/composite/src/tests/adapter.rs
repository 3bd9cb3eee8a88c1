//! The adapter, over shm's endpoints as if they were a foreign provider's.

use std::time::{Duration, Instant};

use weft_api::{Errno, Info, Query, Registry};
use weft_transport::Network;

use super::Node;
use crate::adapter::Adapted;

fn open(address: Option<&[u8]>) -> Node {
    let mut builder = Registry::builder();
    builder.provider(weft_shm::provider());
    let registry = builder.build();
    let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
    offer.src_addr = address.map(Into::into);
    let network = Adapted::new(registry.fabric(&offer.fabric).unwrap(), &offer).unwrap();
    Node::new(network.open(&offer).unwrap())
}

#[track_caller]
fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(10), "it never happened");
    }
}

fn connect(caller: &mut Node, callee: &mut Node) {
    caller.transport.connect(&callee.transport.address()).unwrap();
    eventually(|| {
        caller.poll();
        callee.transport.upkeep(Instant::now(), &mut callee.log);
        caller.log.opened.len() > caller.log.closed.len()
    });
}

#[test]
fn bytes_arrive_in_order_both_ways_and_before_the_close() {
    let (mut a, mut b) = (open(None), open(None));
    connect(&mut a, &mut b);
    assert_eq!(b.log.opened[0].1, *a.transport.address());
    for len in [0, 1, 5000, 16_300, 16_384, 1_000_000, 1_000_000, 1_000_000] {
        for node in [&mut a, &mut b] {
            node.write(24, len);
            node.poll();
        }
    }
    eventually(|| {
        a.poll();
        b.poll();
        a.log.received.len() == b.sent.len()
    });
    a.write(0, 100_000);
    a.transport.close(a.log.opened[0].0);
    eventually(|| {
        a.poll();
        b.poll();
        b.log.closed.len() == 1
    });
    assert!(a.sent.len() > 500_000 && a.sent == b.log.received && b.sent == a.log.received);
}

#[test]
fn a_restarted_peer_ends_the_old_link_and_takes_a_new_one() {
    let (mut a, mut b) = (open(None), open(None));
    connect(&mut a, &mut b);
    let address = b.transport.address();
    drop(b);
    let mut b = open(Some(&address));
    eventually(|| {
        if a.log.closed.is_empty() {
            a.write(8, 8);
        }
        a.poll();
        b.poll();
        !a.log.closed.is_empty()
    });
    assert_eq!(a.log.closed[0].errno(), Errno::ECONNRESET);
    connect(&mut a, &mut b);
    assert!(b.log.received.is_empty());
}

#[test]
fn the_contract_holds() {
    weft_transport_kit::Contract::new(|| open(None).transport)
        .reopening(|address| open(Some(address)).transport)
        .check();
}

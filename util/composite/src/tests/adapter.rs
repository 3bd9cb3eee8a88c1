//! The adapter, over shm's endpoints as if they were a foreign provider's.

use std::time::{Duration, Instant};

use weft_api::{Caps, Errno, Info, MrMode, Query, Registry, Threading};
use weft_transport::{LinkId, Network};
use weft_transport_kit::{Contract, Node};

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

fn connect(caller: &mut Node, callee: &mut Node) -> LinkId {
    let link = caller.connect(&callee.transport.address());
    eventually(|| {
        caller.progress();
        callee.upkeep(Instant::now());
        caller.record.link(link).is_open()
    });
    link
}

#[test]
fn a_restarted_peer_resets_the_old_link_and_takes_a_new_one() {
    let (mut a, mut b) = (open(None), open(None));
    let link = connect(&mut a, &mut b);
    let address = b.transport.address();
    drop(b);
    let mut b = open(Some(&address));
    eventually(|| {
        a.write(link, 8, 8);
        a.progress();
        b.progress();
        a.cause(link).is_some()
    });
    assert_eq!(a.cause(link).unwrap().errno(), Errno::ECONNRESET);
    connect(&mut a, &mut b);
    assert!(b.record.links().iter().all(|link| link.bytes.is_empty()));
}

#[test]
fn the_contract_holds() {
    Contract::new(|| open(None).transport)
        .reopening(|address| open(Some(address)).transport)
        .with_admission()
        .check();
}

#[test]
fn the_contract_holds_with_a_memory_plane() {
    // The second mode is that of a device, whose keys and addresses are its own.
    for mode in [MrMode::empty(), MrMode::PROV_KEY | MrMode::VIRT_ADDR | MrMode::ALLOCATED] {
        let mut builder = Registry::builder();
        builder.provider(weft_shm::provider());
        let registry = builder.build();
        let mut offer: Info = registry.offers(&Query::default()).unwrap().swap_remove(0);
        assert!(offer.caps.contains(Caps::RMA) && Adapted::can_use_rma(&offer));
        (offer.domain.threading, offer.domain.mr_mode) = (Threading::SAFE, mode);
        let fabric = registry.fabric(&offer.fabric).unwrap();
        let network = Adapted::with_plane(fabric, &offer, &offer).unwrap();
        let contract = Contract::new(|| network.open(&offer).unwrap());
        contract.with_direct_transfers().with_regions(&network).check();
    }
}

//! Many peers on one endpoint's buffers.

use std::collections::HashSet;
use std::os::fd::AsRawFd;
use std::time::Instant;

use weft_api::MrMode;
use weft_transport::LinkId;
use weft_transport_kit::{Node, is_readable};

use super::device::count;
use super::node::{connect, network, until};
use super::strict::SENDS_ARE_STUCK;

const DEVICES: [&str; 2] = ["ib", "iwarp"];

fn open(lower: &str) -> Node {
    let (network, info) = network(lower, MrMode::empty());
    Node::new(network.open(&info).unwrap())
}

/// Peers with their links to the hub, and the hub's to them. Another thread counts what they pin.
fn gather(lower: &str, hub: &mut Node, peers: usize) -> Vec<(Node, LinkId, LinkId)> {
    let meet = |_| {
        let mut peer = std::thread::scope(|scope| scope.spawn(|| open(lower)).join().unwrap());
        let link = connect(&mut peer, hub);
        (peer, link, hub.record.links().last().unwrap().id)
    };
    (0..peers).map(meet).collect()
}

#[test]
fn each_further_peer_pins_little() {
    for (lower, most) in [("ib", 20 << 10), ("iwarp", 64 << 10)] {
        let mut hub = open(lower);
        let _first = gather(lower, &mut hub, 1);
        let before = count(|it| &it.pinned);
        let _others = gather(lower, &mut hub, 48);
        let each = (count(|it| &it.pinned) - before) / 48;
        assert!(each > 0 && each <= most, "{lower}: {each}");
    }
}

#[test]
fn each_of_many_endpoints_of_a_domain_is_woken_on_a_descriptor_of_its_own() {
    let (network, info) = network("tcp", MrMode::empty());
    let mut hub = Node::new(network.open(&info).unwrap());
    let mut sleepers: Vec<_> = (0..16).map(|_| Node::new(network.open(&info).unwrap())).collect();
    let descriptors = sleepers.iter().map(|node| node.transport.descriptor().as_raw_fd());
    assert_eq!(descriptors.collect::<HashSet<_>>().len(), sleepers.len());
    let links: Vec<_> = sleepers.iter_mut().map(|sleeper| connect(&mut hub, sleeper)).collect();
    for (sleeper, link) in sleepers.iter_mut().zip(links) {
        until(|| {
            sleeper.progress();
            sleeper.transport.arm()
        });
        hub.write(link, 0, 100);
        hub.transport.flush();
        until(|| is_readable(sleeper.transport.descriptor()));
        until(|| {
            sleeper.progress();
            sleeper.received(sleeper.record.links()[0].id) == 100
        });
    }
}

#[test]
fn a_burst_arrives_while_its_sender_computes() {
    for lower in ["tcp", "ib"] {
        let (mut hub, mut peer) = (open(lower), open(lower));
        let link = connect(&mut hub, &mut peer);
        (0..12).for_each(|_| assert_eq!(hub.write(link, 16, 8), 24));
        until(|| {
            peer.progress();
            peer.received(peer.record.links()[0].id) == 12 * 24
        });
    }
}

#[test]
fn peers_that_come_and_go_pin_no_more() {
    for lower in DEVICES {
        let (mut hub, mut pinned) = (open(lower), Vec::new());
        for _ in 0..4 {
            for (mut peer, link, back) in gather(lower, &mut hub, 12) {
                peer.write(link, 0, 50_000);
                hub.write(back, 0, 50_000);
            }
            until(|| {
                hub.progress();
                hub.upkeep(Instant::now());
                hub.record.links().iter().all(|link| link.closed.is_some())
            });
            pinned.push(count(|it| &it.pinned));
        }
        assert_eq!(pinned, [pinned[0]; 4], "{lower}");
    }
}

#[test]
fn a_crowd_that_sends_and_receives_at_once_loses_nothing() {
    const LEN: usize = 600_000;
    for lower in DEVICES {
        let mut hub = open(lower);
        let mut peers = gather(lower, &mut hub, 12);
        let mut written = vec![[0; 2]; peers.len()];
        until(|| {
            let mut are_done = true;
            for ((peer, link, back), [up, down]) in peers.iter_mut().zip(&mut written) {
                *up += peer.write(*link, 0, LEN - *up);
                *down += hub.write(*back, 0, LEN - *down);
                peer.progress();
                are_done &= (hub.received(*back), peer.received(*link)) == (LEN, LEN);
            }
            hub.progress();
            are_done
        });
        assert!(
            peers.iter().all(|(peer, link, back)| peer.is_intact(*link) && hub.is_intact(*back))
        );
    }
}

#[test]
fn stopped_peers_that_hold_all_they_can_starve_no_other() {
    const LEN: usize = 300_000;
    for lower in DEVICES {
        let mut hub = open(lower);
        let mut peers = gather(lower, &mut hub, 40);
        let (mut peer, link, back) = peers.pop().unwrap();
        SENDS_ARE_STUCK.set(true);
        peers.iter().for_each(|&(.., back)| assert!(hub.write(back, 0, LEN) < LEN));
        hub.transport.flush();
        SENDS_ARE_STUCK.set(false);
        let mut written = 0;
        until(|| {
            written += hub.write(back, 0, LEN - written);
            [&mut hub, &mut peer].into_iter().for_each(Node::progress);
            peer.received(link) == LEN
        });
        assert!(peer.is_intact(link));
    }
}

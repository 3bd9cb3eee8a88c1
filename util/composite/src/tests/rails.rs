//! Striping over rails that run at any speeds.

use std::sync::Arc;

use proptest::prelude::*;
use weft_api::{Errno, Info};
use weft_transport::Network;

use super::Node;
use super::wires::Rail;
use crate::rails::Bundle;

const FAST: usize = 1 << 20;

struct Pair {
    nodes: [Node; 2],
    rails: [Rail; 3],
}

impl Pair {
    fn connected() -> Self {
        let rails = [(); 3].map(|()| Rail::default());
        let bundle = Bundle(rails.iter().map(|rail| Arc::new(rail.clone()) as _).collect());
        let nodes = [(); 2].map(|()| Node::new(bundle.open(&Info::default()).unwrap()));
        let mut pair = Self { nodes, rails };
        pair.nodes[0].transport.connect(&[1]).unwrap();
        pair.run([FAST; 3], 3);
        pair
    }

    /// Both ends have dialled all rails.
    fn bonded() -> Self {
        let mut pair = Self::connected();
        pair.nodes.iter_mut().for_each(|node| _ = node.write(0, 20_000));
        pair.run([FAST; 3], 5);
        pair
    }

    fn run(&mut self, paces: [usize; 3], rounds: usize) {
        self.rails.iter().zip(paces).for_each(|(rail, pace)| rail.0.lock().unwrap().pace = pace);
        (0..rounds).for_each(|_| self.nodes.iter_mut().for_each(Node::poll));
    }
}

proptest! {
    #![proptest_config(super::seeded(40))]

    #[test]
    fn each_direction_is_a_byte_queue(steps in prop::collection::vec(
        (0..2usize, 0..200usize, 0..20u32, prop::array::uniform3(prop_oneof![0..12usize, 0..200_000usize])),
        0..40,
    )) {
        let mut pair = Pair::connected();
        for (side, head, scale, paces) in steps {
            pair.nodes[side].write(head, 1 << scale);
            pair.run(paces, 1);
        }
        pair.run([FAST; 3], 10);
        let [a, b] = &pair.nodes;
        prop_assert!(a.sent == b.log.received && b.sent == a.log.received);
        prop_assert!(a.transport.drained() && a.log.closed.is_empty() && b.log.closed.is_empty());
    }
}

#[test]
fn long_writes_are_shared_out_evenly() {
    let mut pair = Pair::bonded();
    while pair.nodes[0].sent.len() < 20 << 20 {
        pair.nodes[0].write(16, 250_000);
        pair.run([FAST; 3], 1);
    }
    assert!(pair.rails.iter().all(|rail| rail.0.lock().unwrap().carried > 6 << 20));
}

#[test]
fn a_stalled_rail_stops_the_sender_at_the_window() {
    let mut pair = Pair::bonded();
    for _ in 0..100 {
        pair.nodes[0].write(0, 500_000);
        pair.run([FAST, FAST, 0], 1);
    }
    assert!((7 << 20..9 << 20).contains(&pair.nodes[0].sent.len()));
    pair.run([FAST; 3], 5);
    assert!(pair.nodes[0].sent == pair.nodes[1].log.received);
    assert!(pair.nodes[0].write(0, 500_000) > 0);
}

#[test]
fn a_close_comes_after_the_stripes_of_the_slowest_rail() {
    let mut pair = Pair::bonded();
    let [sender, _] = &mut pair.nodes;
    sender.write(0, 1_000_000);
    sender.transport.close(sender.log.opened[0].0);
    pair.run([FAST, FAST, 1000], 20);
    assert!(pair.nodes[1].log.closed.is_empty());
    pair.run([FAST; 3], 5);
    assert!(pair.nodes[0].sent == pair.nodes[1].log.received);
    assert!(pair.nodes.iter().all(|node| node.log.closed.len() == 1 && node.transport.drained()));
}

#[test]
fn a_reset_of_any_rail_ends_the_link_at_both_ends_with_no_wrong_byte() {
    for rail in 0..3 {
        let mut pair = Pair::bonded();
        pair.nodes.iter_mut().for_each(|node| _ = node.write(0, 1_000_000));
        pair.rails[rail].0.lock().unwrap().reset();
        pair.run([FAST; 3], 10);
        let [a, b] = &pair.nodes;
        assert_eq!((a.log.closed.len(), b.log.closed.len()), (1, 1));
        assert!(a.sent.starts_with(&b.log.received) && b.sent.starts_with(&a.log.received));
    }
}

#[test]
fn a_peer_of_another_protocol_is_refused() {
    let mut pair = Pair::connected();
    pair.rails[0].0.lock().unwrap().links[0][0].incoming.extend([1; 16]);
    pair.run([FAST; 3], 1);
    assert_eq!(pair.nodes[0].log.closed[0].errno(), Errno::EPROTO);
}

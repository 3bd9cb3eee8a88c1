//! Striping over rails that run at any speeds.

use std::sync::Arc;

use proptest::prelude::*;
use weft_api::{Errno, Info};
use weft_transport::{LinkId, Network};
use weft_transport_kit::sim::{Conditions, World, address};
use weft_transport_kit::{Landings, Node};

use crate::rails::Bundle;

const FAST: usize = 1 << 20;
/// The one link, at both ends.
const LINK: LinkId = LinkId(0);

struct Pair {
    nodes: [Node; 2],
    rails: [World; 3],
}

impl Pair {
    fn connected() -> Self {
        let conditions = Conditions { capacity: 150_000, ..Conditions::default() };
        let rails = [0, 1, 2].map(|seed| World::new(seed, conditions));
        let bundle = Bundle(rails.iter().map(|rail| Arc::new(rail.clone()) as _).collect());
        let mut nodes = [(); 2].map(|()| Node::new(bundle.open(&Info::default()).unwrap()));
        nodes.iter_mut().for_each(|node| node.record.landings = Landings::Plain(50_000));
        nodes[0].connect(&address(1));
        let mut pair = Self { nodes, rails };
        pair.run([FAST; 3], 4);
        pair
    }

    /// Both ends have dialled all rails.
    fn bonded() -> Self {
        let mut pair = Self::connected();
        pair.nodes.iter_mut().for_each(|node| _ = node.write(LINK, 0, 20_000));
        pair.run([FAST; 3], 5);
        pair
    }

    /// Each pace is the most bytes that one poll delivers on a rail.
    fn run(&mut self, paces: [usize; 3], rounds: usize) {
        self.rails.iter().zip(paces).for_each(|(rail, pace)| rail.set(|it| it.pace = pace));
        (0..rounds).for_each(|_| self.nodes.iter_mut().for_each(Node::progress));
    }

    fn has_delivered_all(&self) -> bool {
        let [a, b] = &self.nodes;
        [(a, b), (b, a)]
            .iter()
            .all(|(from, to)| from.sent(LINK) == to.received(LINK) && to.is_intact(LINK))
    }

    fn closed_ends(&self) -> [bool; 2] {
        self.nodes.each_ref().map(|node| node.cause(LINK).is_some())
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
            pair.nodes[side].write(LINK, head, 1 << scale);
            pair.run(paces, 1);
        }
        pair.run([FAST; 3], 10);
        prop_assert!(pair.has_delivered_all() && pair.nodes[0].transport.drained());
        prop_assert_eq!(pair.closed_ends(), [false; 2]);
    }
}

#[test]
fn long_writes_are_shared_out_evenly() {
    let mut pair = Pair::bonded();
    while pair.nodes[0].sent(LINK) < 20 << 20 {
        pair.nodes[0].write(LINK, 16, 250_000);
        pair.run([FAST; 3], 1);
    }
    assert!(pair.rails.iter().all(|rail| rail.counts().written > 6 << 20));
}

#[test]
fn a_stalled_rail_stops_the_sender_at_the_window() {
    let mut pair = Pair::bonded();
    for _ in 0..100 {
        pair.nodes[0].write(LINK, 0, 500_000);
        pair.run([FAST, FAST, 0], 1);
    }
    assert!((7 << 20..9 << 20).contains(&pair.nodes[0].sent(LINK)));
    pair.run([FAST; 3], 5);
    assert!(pair.has_delivered_all());
    assert!(pair.nodes[0].write(LINK, 0, 500_000) > 0);
}

#[test]
fn a_close_comes_after_the_stripes_of_the_slowest_rail() {
    let mut pair = Pair::bonded();
    pair.nodes[0].write(LINK, 0, 1_000_000);
    pair.nodes[0].close(LINK);
    pair.run([FAST, FAST, 1000], 20);
    assert!(pair.nodes[1].cause(LINK).is_none());
    pair.run([FAST; 3], 5);
    assert!(pair.has_delivered_all() && pair.nodes.iter().all(|node| node.transport.drained()));
    assert_eq!(pair.closed_ends(), [true; 2]);
}

#[test]
fn a_reset_of_any_rail_loses_nothing() {
    for rail in 0..3 {
        let mut pair = Pair::bonded();
        pair.nodes.iter_mut().for_each(|node| _ = node.write(LINK, 0, 1_000_000));
        pair.rails[rail].reset(0, 1);
        pair.run([FAST; 3], 10);
        assert!(pair.has_delivered_all());
        assert_eq!(pair.closed_ends(), [false; 2]);
    }
}

#[test]
fn a_peer_of_another_protocol_is_refused() {
    let mut pair = Pair::connected();
    pair.rails[0].inject(1, LINK, &[1; 16]);
    pair.run([FAST; 3], 1);
    assert_eq!(pair.nodes[0].cause(LINK).unwrap().errno(), Errno::EPROTO);
}

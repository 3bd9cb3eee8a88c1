//! The simulated transport: the contract, and what a test can do to its network.

use std::time::Duration;

use weft_api::{Errno, Info};
use weft_transport::{LinkId, Network};
use weft_transport_kit::sim::{Conditions, Direct, PEER_TIMEOUT, Plane, World, address};
use weft_transport_kit::{Clock, Contract, Node};

fn rough(direct: Direct) -> Conditions {
    let latency = Duration::from_micros(300);
    Conditions { capacity: 200_000, cuts: 0.3, latency, direct, ..Conditions::default() }
}

fn contract(world: &World) -> Contract<'_> {
    Contract::new(|| world.open(&Info::default()).unwrap())
        .reopening(|at| {
            let mut info = Info::default();
            info.src_addr = Some(at.clone());
            world.open(&info).unwrap()
        })
        .with_clock(world.clone())
        .with_direct_transfers()
        .with_admission()
}

#[test]
fn the_contract_holds_on_a_calm_network() {
    let conditions = Conditions { direct: Direct::Early, ..Conditions::default() };
    contract(&World::new(0, conditions)).check();
}

#[test]
fn the_contract_holds_on_a_rough_network() {
    for (seed, direct) in [(1, Direct::Any), (2, Direct::Late)] {
        let conditions =
            Conditions { settles_crossings: seed == 1, confirms: seed == 2, ..rough(direct) };
        contract(&World::new(seed, conditions)).check();
    }
}

#[test]
fn the_contract_holds_for_each_kind_of_plane() {
    for plane in [Plane::Immediate, Plane::Ordered, Plane::Unordered] {
        let world = World::new(3, Conditions { plane, ..rough(Direct::Late) });
        contract(&world).with_regions(&world).check();
    }
}

fn node(world: &World) -> Node {
    Node::new(Box::new(world.transport(None).unwrap()))
}

fn settle(world: &World, nodes: &mut [Node]) {
    for _ in 0..100_000 {
        if world.is_quiet() {
            return;
        }
        nodes.iter_mut().for_each(Node::progress);
        world.wait();
    }
    panic!("the world never came to rest");
}

/// How many bytes each side has written, and has received, when their link breaks.
fn break_a_link(seed: u64, stalls: bool) -> [(usize, usize); 2] {
    let (world, link) = (World::new(seed, rough(Direct::Never)), LinkId(0));
    let mut nodes = [node(&world), node(&world)];
    nodes[0].connect(&address(1));
    settle(&world, &mut nodes);
    if stalls {
        world.stall(0, 1);
    }
    for _ in 0..5 {
        nodes.iter_mut().for_each(|node| _ = node.write(link, 16, 5000));
        nodes.iter_mut().for_each(Node::progress);
    }
    world.reset(0, 1);
    settle(&world, &mut nodes);
    nodes.map(|node| {
        assert_eq!(node.cause(link).unwrap().errno(), Errno::ECONNRESET);
        assert!(node.is_intact(link));
        (node.sent(link), node.received(link))
    })
}

#[test]
fn a_break_loses_the_end_of_what_was_under_way_as_the_seed_decides() {
    let [(sent, _), (_, received)] = break_a_link(1, false);
    assert!(0 < received && received < sent);
    assert_eq!(break_a_link(1, false), break_a_link(1, false));
    assert_ne!(break_a_link(1, false), break_a_link(2, false));
    assert!(break_a_link(1, true).iter().all(|&(sent, received)| sent > 0 && received == 0));
}

#[test]
fn a_call_to_nobody_is_given_up_by_the_virtual_clock() {
    let world = World::new(0, Conditions::default());
    let (mut caller, start) = (node(&world), world.now());
    let call = caller.connect(&address(9));
    while let Some(wait) = world.next_timer() {
        world.advance(wait);
        caller.progress();
    }
    assert_eq!(caller.cause(call).unwrap().errno(), Errno::EHOSTUNREACH);
    assert_eq!(world.now() - start, PEER_TIMEOUT);
}

//! Callers that are hung up on, turned away or crossed.

use std::time::Instant;

use weft_api::{EndpointType, Errno, Info, MrMode, Result};
use weft_connect::{HANDSHAKE_TIMEOUT, USUAL_LATENESS};
use weft_transport::Transport;
use weft_transport_kit::Node;

use super::node::{offer, registry, until};
use crate::handshake::Identity;
use crate::lower::{Lower, Shared};
use crate::transport::Rxm;

fn open_lower(info: Info) -> Result<Lower> {
    let fabric = registry().fabric(&info.fabric).unwrap();
    Lower::open(&Shared::open(fabric, info, &Info::default())?, &Info::default())
}

fn open() -> Node<Rxm> {
    let info = offer("tcp", EndpointType::MSG);
    let addressing = weft_lower::addressing(&info, || unreachable!()).unwrap();
    let lower = open_lower(info).unwrap();
    let identity = Identity::new(lower.listener().address().unwrap(), addressing, None);
    Node::new(Box::new(Rxm::new(lower, identity)))
}

fn upkeep(nodes: [&mut Node<Rxm>; 2]) {
    nodes.into_iter().for_each(|node| node.upkeep(Instant::now()));
}

/// Takes a call as far as the caller's greeting, which the callee has yet to read.
fn greet(caller: &mut Node<Rxm>, callee: &mut Node<Rxm>) {
    caller.connect(&callee.transport.address());
    until(|| {
        callee.upkeep(Instant::now());
        callee.transport.deadline().is_some()
    });
    (0..20).for_each(|_| caller.upkeep(Instant::now()));
    assert_eq!(caller.record.opened_links().len(), 0);
}

fn assert_one_link_opens(caller: &mut Node<Rxm>, callee: &mut Node<Rxm>) {
    until(|| {
        upkeep([caller, callee]);
        caller.record.opened_links().len() > 0
    });
    for node in [caller, callee] {
        assert!(matches!(node.record.links(), [link] if link.is_open()));
    }
}

#[test]
fn a_caller_that_has_greeted_is_still_held_back() {
    let (mut caller, mut callee) = (open(), open());
    greet(&mut caller, &mut callee);
    callee.transport.admit_callers(false);
    (0..200).for_each(|_| upkeep([&mut caller, &mut callee]));
    assert!(caller.record.opened_links().len() == 0 && callee.record.links().is_empty());
    callee.transport.admit_callers(true);
    assert_one_link_opens(&mut caller, &mut callee);
}

#[test]
fn a_caller_that_is_too_slow_opens_nothing_and_calls_again() {
    let (mut caller, mut callee) = (open(), open());
    caller.connect(&callee.transport.address());
    until(|| {
        callee.upkeep(Instant::now());
        callee.transport.deadline().is_some()
    });
    let start = Instant::now();
    let steps = (1..).map(|step| step * USUAL_LATENESS);
    steps.take_while(|&it| it < 2 * HANDSHAKE_TIMEOUT).for_each(|it| callee.upkeep(start + it));
    // Its timers are now set by the later time.
    until(|| {
        caller.upkeep(Instant::now());
        callee.upkeep(start + 2 * HANDSHAKE_TIMEOUT);
        caller.record.opened_links().len() > 0
    });
    assert_one_link_opens(&mut caller, &mut callee);
}

#[test]
fn peers_that_call_each_other_at_once_open_the_same_link_first() {
    let mut nodes = [open(), open()];
    nodes.sort_by_key(|node| node.transport.address().to_vec());
    let [lower, higher] = &mut nodes;
    let call = lower.connect(&higher.transport.address());
    higher.connect(&lower.transport.address());
    until(|| {
        upkeep([lower, higher]);
        [&lower, &higher].iter().all(|node| node.record.opened_links().len() == 2)
    });
    let firsts = [&lower, &higher].map(|node| node.record.opened_links().next().unwrap().id);
    assert_eq!(firsts[0], call);
    lower.write(call, 0, 8);
    until(|| {
        [&mut *lower, &mut *higher].into_iter().for_each(Node::progress);
        higher.received(firsts[1]) == 8
    });
}

#[test]
fn a_provider_whose_regions_hold_endpoints_open_is_refused() {
    let mut info = offer("tcp", EndpointType::MSG);
    info.domain.mr_mode |= MrMode::ENDPOINT;
    let error = open_lower(info).err().unwrap();
    assert!(error.errno() == Errno::EINVAL && error.to_string().contains("FI_MR_ENDPOINT"));
}

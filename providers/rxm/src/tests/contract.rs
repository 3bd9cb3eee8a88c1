//! rxm's transport without the engine.

use std::time::{Duration, Instant};

use weft_api::*;
use weft_transport::Transport;
use weft_transport_kit::{Contract, Node};
use zerocopy::IntoBytes;

use super::node::{offer, registry, until};
use crate::wire::Terms;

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

#[test]
fn a_slow_caller_that_was_hung_up_on_calls_again() {
    let info = offer("tcp", EndpointType::MSG);
    let fabric = registry().fabric(&info.fabric).unwrap();
    let events = fabric.clone().event_queue(&QueueAttr::default()).unwrap();
    let listener = fabric.clone().passive_endpoint(&info, Token(0)).unwrap();
    listener.bind(events.clone()).and_then(|()| listener.listen()).unwrap();
    let next_event = |meanwhile: &mut dyn FnMut()| {
        let mut event = None;
        until(|| {
            meanwhile();
            event = events.read(false).unwrap();
            event.is_some()
        });
        event.unwrap()
    };
    let mut caller = Node::new(open("tcp", "", 3, None));
    let call = caller.connect(&listener.address().unwrap());
    let Event::Request { info, .. } = next_event(&mut || ()) else { panic!("no request") };

    // SAFETY: it stays with this thread.
    let domain = unsafe { fabric.domain(&info) }.unwrap();
    let queue = domain.clone().completion_queue(&QueueAttr::default()).unwrap();
    let endpoint = domain.endpoint(&info, Token(1)).unwrap();
    endpoint.bind(Resource::EventQueue(events.clone()), Bind::empty()).unwrap();
    endpoint.bind(Resource::CompletionQueue(queue), Bind::SEND | Bind::RECV).unwrap();
    endpoint.enable().unwrap();
    endpoint.accept(Terms::new(4096, 8, false, [0; 16]).as_bytes()).unwrap();
    assert!(matches!(next_event(&mut || ()), Event::Connected { .. }));
    drop(endpoint);
    // Long enough for the service thread to see both the answer and the hang-up.
    std::thread::sleep(Duration::from_millis(500));

    let event = next_event(&mut || {
        caller.upkeep(Instant::now());
        assert_eq!((&caller.record.link(call).peer, caller.cause(call)), (&None, None));
    });
    assert!(matches!(event, Event::Request { .. }));
}

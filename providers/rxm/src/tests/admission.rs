//! Callers at the end of their time, with the connector driven by hand.

use std::sync::Arc;
use std::time::Instant;

use weft_api::{EndpointType, Errno, MrMode};
use weft_connect::HANDSHAKE_TIMEOUT;
use weft_transport_kit::{Node, Recorder, pattern};

use super::node::{offer, registry, until};
use crate::connector::Connector;
use crate::handshake::Identity;
use crate::links::Links;
use crate::lower::Lower;
use crate::transport::Rxm;

fn open() -> (Lower, Identity) {
    let info = offer("tcp", EndpointType::MSG);
    let addressing = weft_lower::addressing(info.addr_format, || unreachable!()).unwrap();
    let lower = Lower::open(&registry().fabric(&info.fabric).unwrap(), info).unwrap();
    let identity =
        Identity::new(lower.listener().address().unwrap(), addressing, None, lower.limits());
    (lower, identity)
}

#[test]
fn a_caller_whose_greeting_lies_unread_at_the_timeout_keeps_its_link_and_its_bytes() {
    let (lower, identity) = open();
    let mut caller = Node::new(Box::new(Rxm::new(lower, identity)));
    let (lower, identity) = open();
    let lower = Arc::new(lower);
    let mut callee = Connector::new(lower.clone(), identity);
    let (mut links, mut record) = (Links::default(), Recorder::default());

    let call = caller.connect(callee.address());
    until(|| {
        callee.read_events(&mut links);
        caller.progress();
        caller.record.link(call).is_open()
    });
    assert_eq!(caller.write(call, 0, 100), 100);
    until(|| !lower.completions().arm());

    callee.run_timers(&mut links, Instant::now() + HANDSHAKE_TIMEOUT);
    until(|| {
        links.serve_active(|links, id| callee.serve(links, id, &mut record, true));
        links.read_completions(lower.completions());
        record.links().first().is_some_and(|link| link.bytes == pattern(0, 100))
    });
    assert!(record.links()[0].is_open());
}

#[test]
fn a_provider_whose_regions_hold_endpoints_open_is_refused() {
    let mut info = offer("tcp", EndpointType::MSG);
    info.domain.mr_mode |= MrMode::ENDPOINT;
    let error = Lower::open(&registry().fabric(&info.fabric).unwrap(), info).err().unwrap();
    assert!(error.errno() == Errno::EINVAL && error.to_string().contains("FI_MR_ENDPOINT"));
}

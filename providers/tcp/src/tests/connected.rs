use std::sync::Arc;

use weft_api::{EndpointType, Errno, Event, EventQueue, Handle, Info, PassiveEndpoint, Token};
use weft_connect::PeerTimeout;
use weft_domain::Events;
use weft_transport::Transport;

use super::rig::*;
use crate::passive::Passive;

fn connected(key: &str) -> Info {
    info(EndpointType::MSG, "127.0.0.1:0", key)
}

fn listener(key: &str) -> (Passive, Arc<Events>) {
    let (passive, events) =
        (Passive::new(&connected(key), Token(7)).unwrap(), Events::new().unwrap());
    passive.bind(events.clone()).unwrap();
    passive.listen().unwrap();
    (passive, events)
}

fn ask(passive: &Passive, events: &Events, key: &str, data: &[u8]) -> (Peer, Info, Vec<u8>) {
    let mut client = Peer::open(&connected(key), 10_000);
    client.tcp.request(&passive.address().unwrap(), data).unwrap();
    until(|| client.poll().closed.is_empty() && events.read(true).unwrap().is_some());
    let Ok(Some(Event::Request { source: Token(7), info, data })) = events.read(false) else {
        panic!()
    };
    (client, *info, data)
}

#[test]
fn a_request_is_accepted_with_data_both_ways_and_shut_down() {
    let (passive, events) = listener("key");
    let (mut client, request, data) = ask(&passive, &events, "key", &[5; 300]);
    assert_eq!(data, [5; 256]);
    assert_eq!(request.dest_addr, Some(client.tcp.address()));

    let mut server = Peer::open(&request, 10_000);
    let link = server.tcp.accept(b"yes").unwrap();
    until(|| !server.poll().opened.is_empty());
    server.tcp.write(link, b"last words", &[], true);
    server.tcp.close(link);
    until(|| !client.poll().closed.is_empty() & !server.poll().closed.is_empty());
    let (link, _, data) = &client.record.opened[0];
    assert_eq!((&data[..], &client.record.input[link][..]), (&b"yes"[..], &b"last words"[..]));
}

#[test]
fn a_request_is_rejected_by_a_call_or_by_being_dropped() {
    let (passive, events) = listener("");
    let (mut client, request, _) = ask(&passive, &events, "", &[]);
    let Some(Handle::Request(handle)) = request.handle else { panic!() };
    passive.reject(handle, b"no").unwrap();
    until(|| client.poll().rejected == [b"no"]);

    let (mut client, ..) = ask(&passive, &events, "", &[]);
    until(|| client.poll().rejected == [b""]);
}

#[test]
fn an_endpoint_with_a_key_does_not_take_an_unproved_request() {
    let (passive, events) = listener("");
    let (_client, mut request, _) = ask(&passive, &events, "", &[]);
    request.endpoint.auth_key.0 = b"key".to_vec();
    let refused = crate::network::open(&request, PeerTimeout(None)).err().unwrap();
    assert_eq!(refused.errno(), Errno::EKEYREJECTED);
}

#[test]
fn a_request_to_nobody_or_to_an_unconnected_endpoint_fails_at_once() {
    let (deaf, mut unconnected) = (Passive::new(&connected(""), Token(0)).unwrap(), Peer::new());
    for (address, errno) in
        [(deaf.address().unwrap(), Errno::ECONNREFUSED), (unconnected.tcp.address(), Errno::EPROTO)]
    {
        let mut client = Peer::open(&connected(""), 3_600_000);
        client.tcp.request(&address, &[]).unwrap();
        until(|| unconnected.poll().opened.is_empty() && !client.poll().closed.is_empty());
        assert_eq!(client.record.closed[0].errno(), errno);
    }
}

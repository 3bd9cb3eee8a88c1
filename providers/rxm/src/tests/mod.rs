//! rxm through the engine, over tcp and over strict wrappers of it.

mod admission;
mod contract;
mod device;
mod node;
mod pair;
mod plane;
mod sharing;
mod strict;

use std::time::Duration;

use node::{Node, pattern, registry, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weft_api::{Caps, Errno, Event, Info, MrMode, Query, QueueAttr, Token};

const LOWERS: [&str; 4] = ["tcp", "strict", "ib", "iwarp"];

#[test]
fn peers_that_connect_at_once_exchange_every_size() {
    let sizes =
        [0, 1, 8, 8000, 8224, 8225, 8300, 70_000, 128 << 10, (128 << 10) + 1, 1 << 20, 3 << 20];
    for lower in LOWERS {
        let mut nodes = [(); 2].map(|()| Node::open(lower, "key", None));
        let peers = [nodes[0].meet(&nodes[1].address()), nodes[1].meet(&nodes[0].address())];
        // The second round finds the links open, so its long messages can be read directly.
        for _ in 0..2 {
            for (node, peer) in nodes.iter_mut().zip(peers) {
                sizes.iter().for_each(|&size| node.send(peer, pattern(size)));
                sizes.iter().for_each(|&size| node.receive(size));
            }
            until(|| nodes.each_mut().map(Node::is_done) == [true; 2]);
            for node in &mut nodes {
                assert!(node.take_received() == sizes.map(pattern), "{lower}");
            }
        }
    }
    assert!(device::count(|it| &it.read_bytes) >= 3 * (8 << 20));
}

#[test]
fn each_of_128_endpoints_of_a_domain_wakes_its_sleeper() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut nodes = Node::open_many("tcp", 128);
    for (len, [sender, receiver]) in (1..).zip(nodes.as_chunks_mut().0) {
        let peer = sender.meet(&receiver.address());
        receiver.receive(len);
        sender.send(peer, pattern(len));
        receiver.queue.wait(1, Some(Duration::from_secs(20))).unwrap();
        until(|| sender.is_done() & receiver.is_done());
        assert_eq!(receiver.take_received(), [pattern(len)]);
    }
}

#[test]
fn a_flood_waits_for_an_absent_receiver_and_arrives_in_order() {
    for lower in LOWERS {
        let (mut sender, mut receiver) = (Node::open(lower, "", None), Node::open(lower, "", None));
        let peer = sender.meet(&receiver.address());
        let is_taken = |message: &Vec<u8>| {
            sender.is_done();
            sender.try_send(peer, message.clone()).map_err(|error| error.errno())
                != Err(Errno::EAGAIN)
        };
        let messages: Vec<_> =
            (0..3000).map(|number| pattern(number % 700)).take_while(is_taken).collect();
        assert!(messages.len() >= 100, "{lower}: {}", messages.len());
        messages.iter().for_each(|message| receiver.receive(message.len()));
        until(|| sender.is_done() & receiver.is_done());
        assert!(receiver.take_received() == messages, "{lower}");
    }
}

#[test]
fn only_over_a_device_do_offers_keep_the_modes_that_spare_the_target() {
    let wanted = MrMode::ALLOCATED | MrMode::VIRT_ADDR | MrMode::PROV_KEY;
    for (lower, expected) in [("ib", wanted), ("tcp", MrMode::empty())] {
        let mut hints = Info::default();
        (hints.caps, hints.domain.mr_mode) = (Caps::MSG | Caps::RMA, wanted | MrMode::LOCAL);
        hints.fabric.prov_name = Some(format!("{lower};ofi_rxm"));
        let offers = registry().offers(&Query { hints: Some(&hints), ..Query::default() });
        assert_eq!(offers.unwrap()[0].domain.mr_mode, expected, "{lower}");
    }
}

#[test]
fn a_sleeper_is_woken_by_a_first_message() {
    let (mut sender, mut receiver) =
        (Node::open("tcp", "key", None), Node::open("tcp", "key", None));
    let peer = sender.meet(&receiver.address());
    receiver.receive(8);
    std::thread::scope(|scope| {
        scope.spawn(|| receiver.queue.wait(1, Some(Duration::from_secs(20))).unwrap());
        std::thread::sleep(Duration::from_millis(50));
        // The sender makes no further call.
        sender.send(peer, pattern(8));
    });
    assert!(receiver.is_done() && receiver.take_received() == [pattern(8)]);
}

#[test]
fn a_server_is_reached_when_it_starts_late_and_when_it_restarts() {
    // No other test uses this address, so its port stays free.
    let address = Node::open("tcp", "", Some("127.0.44.1:0".parse().unwrap())).address();
    let mut client = Node::open("tcp", "", None);
    let peer = client.meet(&address);
    for _ in 0..2 {
        client.send(peer, pattern(100));
        std::thread::sleep(Duration::from_millis(30));
        assert!(!client.is_done());
        let mut server = Node::open("tcp", "", address.to_socket());
        server.receive(100);
        until(|| client.is_done() & server.is_done());
        assert_eq!(server.take_received(), [pattern(100)]);

        client.send(peer, pattern(1 << 20));
        drop(server);
        until(|| client.is_done());
        assert_eq!(client.failures.pop().unwrap().errno(), Errno::ECONNRESET);
    }
}

#[test]
fn only_peers_with_the_same_key_get_in() {
    for (ours, theirs, reason) in
        [("key", "kez", "different"), ("", "key", "only one"), ("key", "", "only one")]
    {
        let (mut caller, mut callee) =
            (Node::open("tcp", ours, None), Node::open("tcp", theirs, None));
        let peer = caller.meet(&callee.address());
        caller.send(peer, pattern(8));
        callee.receive(8);
        until(|| !callee.is_done() && caller.is_done());
        let error = caller.failures.pop().unwrap();
        assert!(
            error.errno() == Errno::EKEYREJECTED && error.to_string().contains(reason),
            "{error}"
        );
    }
}

#[test]
fn a_listener_of_another_protocol_is_named_as_such() {
    let info = node::offer("tcp", weft_api::EndpointType::MSG);
    let fabric = registry().fabric(&info.fabric).unwrap();
    let events = fabric.clone().event_queue(&QueueAttr::default()).unwrap();
    let listener = fabric.passive_endpoint(&info, Token(0)).unwrap();
    listener.bind(events.clone()).and_then(|()| listener.listen()).unwrap();

    let mut caller = Node::open("tcp", "", None);
    let peer = caller.meet(&listener.address().unwrap());
    caller.send(peer, pattern(8));
    until(|| {
        if let Ok(Some(Event::Request { info, .. })) = events.read(false)
            && let Some(weft_api::Handle::Request(request)) = info.handle
        {
            listener.reject(request, &[1, 2]).unwrap();
        }
        caller.is_done()
    });
    assert!(caller.failures[0].to_string().contains("libfabric"), "{}", caller.failures[0]);
}

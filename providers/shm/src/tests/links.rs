//! Transports talking to each other, driven step by step.

use std::os::fd::AsFd;
use std::time::Duration;

use weft_api::{Address, AuthKey, Errno, Info, Placement};
use weft_connect::PeerTimeout;
use weft_transport::{GRANT_LIMIT, Local, Network, Remote, RemoteMemory, Start, Ticket, Transport};
use weft_transport_kit::Contract;

use super::rig::{Node, domain, eventually, fresh_name, noise};
use crate::connect::hello::{Hello, KeyDigest};
use crate::connect::listener::{Listener, Namespace};
use crate::provider::Domain;
use crate::regions::Regions;

const MIB: usize = 1 << 20;

#[test]
fn it_keeps_the_contract_of_a_transport() {
    let (domain, info) = (Domain(domain()), Info::default());
    let at = |address: &Address| {
        let mut info = info.clone();
        info.src_addr = Some(address.clone());
        domain.open(&info).unwrap()
    };
    Contract::new(|| domain.open(&info).unwrap())
        .reopening(at)
        .with_regions(&domain)
        .with_admission()
        .check();
}

#[test]
fn bytes_of_every_size_arrive_in_order_both_ways() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (ab, ba) = a.link_to(&mut b);
    assert_eq!(a.log.opened[0].1, *b.transport.address());
    assert_eq!(b.log.opened[0].1, *a.transport.address());
    let mut sent = Vec::new();
    for len in [1, 55, 56, 57, 1080, 1081, 4096, 16 << 10, 100_000, MIB] {
        sent.extend_from_slice(noise(len));
        let (mut there, mut back) = (0, 0);
        eventually(|| {
            there += a.write(ab, &noise(len)[there..]);
            back += b.write(ba, &noise(len)[back..]);
            a.poll();
            b.poll();
            (there, back) == (len, len)
        });
    }
    assert!(a.log.received[&ab] == sent && b.log.received[&ba] == sent);
}

#[test]
fn a_burst_to_a_peer_that_is_not_running_goes_on_past_the_ring() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let ((ab, ba), bytes) = (a.link_to(&mut b), noise(2000 * 24));
    for (round, frames) in [2000, 200, 1000].into_iter().enumerate() {
        let taken = bytes.chunks(24).take(frames).take_while(|frame| a.write(ab, frame) == 24);
        let taken = taken.count();
        assert_eq!(taken, frames.min(187 + (32 << 10) / 24));
        b.poll_until(|log| log.received.get(&ba).is_some_and(|it| it.len() == 24 * taken));
        assert!(b.log.received.insert(ba, Vec::new()).unwrap() == bytes[..24 * taken]);
        assert_eq!(b.write(ba, &[0]), 1);
        a.poll_until(|log| log.received.get(&ab).is_some_and(|it| it.len() > round));
    }
}

#[test]
fn peers_that_never_read_cannot_stop_another() {
    let mut hub = Node::new();
    let mut stalled: Vec<_> = (0..10).map(|_| Node::new()).collect();
    for peer in &mut stalled {
        let (link, _) = hub.link_to(peer);
        assert!(hub.write(link, noise(MIB)) < MIB);
    }
    let mut peer = Node::new();
    let ((link, back), mut taken) = (hub.link_to(&mut peer), 0);
    eventually(|| {
        taken += hub.write(link, &noise(MIB)[taken..]);
        peer.poll();
        taken == MIB
    });
    assert!(peer.log.received[&back] == noise(MIB));
}

#[test]
fn more_peers_than_are_polled_are_all_heard_before_and_after_a_pause() {
    let mut hub = Node::new();
    let mut peers: Vec<_> = (0..70).map(|_| Node::new()).collect();
    let links: Vec<_> = peers.iter_mut().map(|peer| peer.link_to(&mut hub)).collect();
    for round in 1..=12 {
        for (peer, (link, _)) in peers.iter_mut().zip(&links) {
            assert_eq!(peer.write(*link, &[0]), 1);
        }
        hub.poll();
        assert!(hub.log.received.values().all(|bytes| bytes.len() == round));
        for _ in 0..round / 9 * 3 {
            std::thread::sleep(Duration::from_millis(2));
            (0..256).for_each(|_| hub.poll());
        }
    }
}

#[test]
fn what_was_written_outlives_its_writer_and_comes_before_the_end() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (ab, ba) = a.link_to(&mut b);
    assert_eq!(a.write(ab, noise(100_000)), 100_000);
    drop(a);
    b.upkeep();
    assert!(b.log.closed.is_empty() && b.log.received[&ba].is_empty());
    b.poll_until(|log| !log.closed.is_empty());
    assert!(b.log.received[&ba] == noise(100_000));
    assert_eq!(b.log.closed[0].1.errno(), Errno::ECONNRESET);
}

#[test]
fn what_a_callee_wrote_and_left_reaches_a_caller_that_has_yet_to_read_its_hello() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let ab = a.transport.connect(&b.transport.address()).unwrap();
    b.upkeep();
    let (ba, bytes) = (b.log.opened[0].0, noise(MIB));
    // This fills the link's part of the pool, and then its ring.
    let mut taken = b.write(ba, &bytes[..900_000]);
    while b.write(ba, &bytes[taken..][..8]) == 8 {
        taken += 8;
    }
    drop(b);
    a.poll_until(|log| !log.closed.is_empty());
    assert!(taken > 500_000 && a.log.received[&ab] == bytes[..taken]);
}

#[test]
fn a_closed_link_keeps_its_chunks_until_they_are_read() {
    let (mut a, mut b, mut c) = (Node::new(), Node::new(), Node::new());
    let ((ab, ba), (ac, _)) = (a.link_to(&mut b), a.link_to(&mut c));
    a.write(ab, noise(100_000));
    a.transport.close(ab);
    a.poll();
    assert_eq!(a.log.closed[0].0, ab);
    a.write(ac, &[0; 200_000]);
    b.poll_until(|log| !log.closed.is_empty());
    assert!(b.log.received[&ba] == noise(100_000));
    eventually(|| {
        a.upkeep();
        a.transport.connect(&fresh_name().address()).unwrap() == ab
    });
}

#[test]
fn a_late_server_is_reached_and_so_is_its_successor() {
    let (mut client, name) = (Node::new(), fresh_name());
    for round in 1..=2 {
        client.transport.connect(&name.address()).unwrap();
        client.upkeep();
        assert!(client.transport.deadline().is_some());
        let mut server = Node::at(name.clone(), Namespace::Abstract);
        eventually(|| {
            client.upkeep();
            server.upkeep();
            client.log.opened.len() == round
        });
        drop(server);
        client.poll_until(|log| log.closed.len() == round);
    }
}

#[test]
fn an_absent_peer_times_out_by_name() {
    let timeout = PeerTimeout(Some(Duration::from_millis(20)));
    let (mut client, name) = (Node::on(Regions::new(true, timeout).unwrap()), fresh_name());
    client.transport.connect(&name.address()).unwrap();
    client.poll_until(|log| !log.closed.is_empty());
    let cause = &client.log.closed[0].1;
    assert_eq!(cause.errno(), Errno::EHOSTUNREACH);
    assert!(cause.to_string().contains(name.as_str()));
}

#[test]
fn a_sleeper_is_woken_by_bytes_by_room_and_by_a_hang_up() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (ab, _) = a.link_to(&mut b);
    for _ in 0..10 {
        a.write(ab, b"has the link polled");
        b.poll();
    }
    b.fall_asleep();
    a.write(ab, b"wakes");
    assert!(b.is_readable() && !b.transport.arm());

    assert!(a.write(ab, noise(MIB)) < MIB);
    a.fall_asleep();
    b.poll();
    assert!(a.is_readable());

    a.fall_asleep();
    drop(b);
    eventually(|| a.is_readable());
}

#[test]
fn strangers_are_turned_away_and_disturb_nobody() {
    let name = fresh_name();
    let (mut server, mut client) = (Node::at(name.clone(), Namespace::Abstract), Node::new());
    let hello = Hello::new(0, fresh_name(), KeyDigest::default()).encode();
    let unsealed = rustix::fs::memfd_create("", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let files = [unsealed.as_fd(); 3];
    let _silent = Namespace::Abstract.connect(&name).unwrap().unwrap();
    for (message, files) in [(&b"junk"[..], &[][..]), (&hello, &[]), (&hello, &files)] {
        let stranger = Namespace::Abstract.connect(&name).unwrap().unwrap();
        stranger.send(message, files).unwrap();
        eventually(|| {
            server.upkeep();
            stranger.has_hung_up()
        });
    }
    client.link_to(&mut server);
    assert_eq!((server.log.opened.len(), server.log.closed.len()), (1, 0));
}

#[test]
fn a_callee_of_another_version_is_refused_by_name() {
    let (name, mut client) = (fresh_name(), Node::new());
    let listener = Listener::open(&Namespace::Abstract, &name).unwrap();
    client.transport.connect(&name.address()).unwrap();
    let mut hello = Hello::new(0, name, KeyDigest::default()).encode();
    hello[8..12].copy_from_slice(&[1u16.to_ne_bytes(); 2].concat());
    let socket = listener.accept().unwrap().unwrap();
    socket.send(&hello, &[]).unwrap();
    client.poll_until(|log| !log.closed.is_empty());
    let cause = &client.log.closed[0].1;
    assert!(
        cause.errno() == Errno::EPROTO
            && cause.to_string().contains("wire version 1.1, and this side 3.2"),
        "{cause}"
    );
}

#[test]
fn only_peers_with_the_same_key_get_in() {
    let node = |key: &str| {
        let key = KeyDigest::of(&AuthKey(key.into())).unwrap();
        Node::open(fresh_name(), Namespace::Abstract, key, domain()).unwrap()
    };
    node("key").link_to(&mut node("key"));
    for (ours, theirs, reason) in
        [("key", "kez", "different"), ("", "key", "only one"), ("key", "", "only one")]
    {
        let (mut client, mut server) = (node(ours), node(theirs));
        client.transport.connect(&server.transport.address()).unwrap();
        server.upkeep();
        client.poll_until(|log| !log.closed.is_empty());
        let cause = &client.log.closed[0].1;
        assert!(
            cause.errno() == Errno::EKEYREJECTED && cause.to_string().contains(reason),
            "{cause}"
        );
        assert!(server.log.opened.is_empty());
    }
}

#[test]
fn a_directory_serves_as_the_namespace_and_is_left_empty() {
    let directory = std::env::temp_dir().join(format!("weft-test-{}", std::process::id()));
    std::fs::create_dir(&directory).unwrap();
    let (namespace, name) =
        (Namespace::Directory(directory.clone()), crate::name::Name::parse(b"../a").unwrap());
    // As a killed endpoint leaves it.
    drop(std::os::unix::net::UnixListener::bind(directory.join("weft-shm...%2fa")).unwrap());
    let mut server = Node::at(name.clone(), namespace.clone());
    let taken = Node::open(name, namespace.clone(), KeyDigest::default(), domain()).err().unwrap();
    assert_eq!(taken.errno(), Errno::EADDRINUSE);
    Node::at(fresh_name(), namespace).link_to(&mut server);
    drop(server);
    std::fs::remove_dir(directory).unwrap();
}

#[test]
fn a_busy_senders_payload_is_read_only_while_it_is_exposed() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (ab, ba) = a.link_to(&mut b);
    let (mut grant, mut into) = ([0; GRANT_LIMIT], vec![0; MIB]);
    let payload = Local { segment: noise(MIB).into(), placement: Placement::HOST, region: None };
    // SAFETY: the payload is never freed.
    let len = unsafe { a.transport.offer(ab, Ticket(3), payload, &mut grant) }.unwrap();
    assert_eq!(b.get(ba, 0, &mut into, Remote::Payload(&grant[..len - 1])), Start::Declined);
    assert_eq!(b.put(ba, 0, &into, Remote::Payload(&grant[..len])), Start::Declined);
    if b.get(ba, 1, &mut into, Remote::Payload(&grant[..len])) == Start::Declined {
        return eprintln!("skipped: process_vm_readv is denied here");
    }
    a.transport.revoke(Ticket(3));
    assert_eq!(b.get(ba, 2, &mut into, Remote::Payload(&grant[..len])), Start::Declined);
    b.poll();
    assert_eq!(b.log.fetched, [Ticket(1)]);
    assert!(into == noise(MIB));
    // SAFETY: as above.
    let len = unsafe { a.transport.offer(ab, Ticket(4), payload, &mut grant) }.unwrap();
    assert_eq!(b.get(ba, 3, &mut into, Remote::Payload(&grant[..len])), Start::UnderWay);
}

#[test]
fn a_long_payload_is_read_a_piece_in_each_poll_and_no_further_once_its_link_closes() {
    let (long, mut into, mut short) = (vec![1; 5 * MIB], vec![0; 5 * MIB], vec![0; MIB]);
    let (mut a, mut b) = (Node::new(), Node::new());
    let (ab, ba) = a.link_to(&mut b);
    for (ticket, into) in (0..).zip([&mut into, &mut short]) {
        let (segment, mut grant) = (long[..into.len()].into(), [0; GRANT_LIMIT]);
        let payload = Local { segment, placement: Placement::HOST, region: None };
        // SAFETY: the payload outlives the endpoints.
        let len = unsafe { a.transport.offer(ab, Ticket(ticket), payload, &mut grant) }.unwrap();
        if b.get(ba, ticket, into, Remote::Payload(&grant[..len])) == Start::Declined {
            return eprintln!("skipped: process_vm_readv is denied here");
        }
    }
    b.poll();
    assert!(b.log.fetched == [Ticket(1)] && into[2 * MIB - 1..=2 * MIB] == [1, 0]);
    b.transport.close(ba);
    b.poll();
    assert!(b.log.failed_fetches == [Ticket(0)] && b.log.closed.len() == 1 && into[2 * MIB] == 0);
}

#[test]
fn endpoints_that_call_each_other_at_once_open_the_same_link_first() {
    for order in 0..16 {
        let mut nodes = [Node::new(), Node::new()];
        let addresses = nodes.each_ref().map(|node| node.transport.address());
        let calls = [0, 1].map(|side| nodes[side].transport.connect(&addresses[1 - side]).unwrap());
        (0..4).for_each(|turn| nodes[order >> turn & 1].upkeep());
        eventually(|| {
            nodes.iter_mut().for_each(Node::upkeep);
            nodes.iter().all(|node| node.log.opened.len() == 2)
        });
        let own_first = [0, 1].map(|side| nodes[side].log.opened[0].0 == calls[side]);
        assert_ne!(own_first[0], own_first[1], "in order {order}");
    }
}

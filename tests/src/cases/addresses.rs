//! Address vectors, and how completions name their source.

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(numbers_follow_insertion, Unconnected, ranks: 3),
        case!(a_removed_number_goes_to_another_peer, Rdm, ranks: 3),
        case!(an_unknown_sender_is_named_once_inserted, Rdm),
        case!(an_unknown_sender_is_an_error_with_its_address, Unconnected),
        case!(completions_carry_user_ids, Rdm),
        case!(a_named_vector_is_shared, Rdm),
        case!(a_peer_behind_a_firewall_is_not_called, Rdm),
        case!(padding_does_not_count, Unconnected),
        case!(a_service_is_reached_by_name, Rdm),
    ]
}

fn numbers_follow_insertion(job: &Job) {
    let node = job.open(Caps::MSG);
    let addresses = node.swap(&node.address());
    assert!(addresses[0].len() <= 64, "MPICH has room for 64 bytes");
    assert_eq!(node.peers, [0, 1, 2].map(PeerId));
    for (address, &peer) in addresses.iter().zip(&node.peers) {
        assert_eq!(node.vector().lookup(peer).unwrap()[..], address[..]);
        assert_eq!(node.insert(address), peer, "a second insertion");
        assert!(node.vector().display(address).contains("://"));
    }
    assert_ne!(node.vector().display(&addresses[0]), node.vector().display(&addresses[1]));
    node.vector().remove(node.peers[1]).unwrap();
    assert!(node.vector().lookup(node.peers[1]).is_ok(), "it was inserted twice");
    node.vector().remove(node.peers[1]).unwrap();
    refusal(node.vector().lookup(node.peers[1]));
    refusal(node.vector().remove(PeerId(99)));
    refusal(node.vector().insert(&[], AvFlags::empty()));
}

fn a_removed_number_goes_to_another_peer(job: &Job) {
    let mut node = job.alone(Caps::TAGGED | Caps::SOURCE);
    node.lingers = true;
    let addresses = node.swap(&node.address());
    if job.rank == 0 {
        for rank in [1, 2, 1] {
            let peer = node.insert(&addresses[rank]);
            node.with(peer).tag(0).give(rank, 100);
            assert_eq!(node.any().tag(1).get(rank, 100).1, peer);
            node.vector().remove(peer).unwrap();
            assert_ne!(refusal(node.with(peer).tag(0).try_inject(&[])), Errno::EAGAIN);
        }
    } else {
        let hub = node.insert(&addresses[0]);
        for _ in job.rank..3 {
            node.any().tag(0).get(job.rank, 100);
            node.with(hub).tag(1).give(job.rank, 100);
        }
    }
}

fn an_unknown_sender_is_named_once_inserted(job: &Job) {
    let mut node = job.alone(Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV);
    node.lingers = true;
    let address = node.swap(&node.address()).remove(job.other());
    if job.rank == 0 {
        let peer = node.with(node.insert(&address));
        for tag in [1, 0] {
            peer.tag(tag).inject(&pattern(tag as usize, 8));
        }
        node.get(2, 8);
    } else {
        assert_eq!(node.any().tag(0).get(0, 8).1, PeerId::ANY);
        let peer = node.insert(&address);
        assert_eq!(node.with(peer).tag(1).get(1, 8).1, peer);
        node.with(peer).tag(2).give(2, 8);
    }
}

fn an_unknown_sender_is_an_error_with_its_address(job: &Job) {
    let mut node = job.alone(Caps::MSG | Caps::SOURCE | Caps::SOURCE_ERR);
    node.lingers = true;
    let buffer = node.buffer(100);
    let receive = node.any().recv(&buffer);
    let address = node.swap(&node.address()).remove(job.other());
    if job.rank == 0 {
        let peer = node.insert(&address);
        node.with(peer).give(1, 100);
        assert_eq!(node.outcome(receive).unwrap().1, peer);
        buffer.holds(2);
    } else {
        let failure = node.failed(receive);
        assert_eq!((failure.error.errno(), failure.completion.len), (Errno::EADDRNOTAVAIL, 100));
        assert_eq!(failure.data, address);
        buffer.holds(1);
        node.with(node.insert(&failure.data)).give(2, 100);
    }
}

fn completions_carry_user_ids(job: &Job) {
    let wish = Wish::new(Caps::TAGGED | Caps::SOURCE | Caps::AV_USER_ID);
    let node = job.open(wish.with(|wish| wish.vector.flags = AvFlags::AV_USER_ID));
    for id in [PeerId::ANY, PeerId(0xABCD_0000_1234)] {
        if id != PeerId::ANY {
            node.vector().set_user_id(node.peers[job.other()], id).unwrap();
        }
        node.barrier();
        node.to(job.other()).tag(0).inject(&pattern(0, 8));
        assert_eq!(node.any().tag(0).get(0, 8).1, id);
    }
}

fn a_named_vector_is_shared(job: &Job) {
    if job.rank == 1 {
        job.hear(0);
    }
    let mut node = job.alone(Wish::new(Caps::TAGGED | Caps::SHARED_AV).with(|wish| {
        (wish.vector.name, wish.vector.count) = (Some("ranks".into()), 2);
        wish.vector.flags.set(AvFlags::READ, job.rank == 1);
    }));
    if job.rank == 0 {
        job.tell(1, &[]);
    }
    let addresses = node.swap(&node.address());
    match job.rank {
        0 => addresses.iter().for_each(|address| _ = node.insert(address)),
        _ => _ = refusal(node.vector().insert(&addresses[0], AvFlags::empty())),
    }
    node.barrier();
    (node.peers, node.lingers) = (vec![PeerId(0), PeerId(1)], true);
    assert_eq!(node.vector().lookup(PeerId(1)).unwrap()[..], addresses[1][..]);
    node.greet(job.other());
}

fn a_peer_behind_a_firewall_is_not_called(job: &Job) {
    let node = job.alone(Caps::TAGGED);
    let theirs = node.swap(&node.address()).remove(job.other());
    if job.rank == 0 {
        let client = node.with(node.vector().insert(&theirs, AvFlags::FIREWALL_ADDR).unwrap());
        assert_eq!(refusal(client.tag(0).try_inject(&[])), Errno::EFIREWALLADDR);
        job.tell(1, &[]);
        node.get(0, 8);
        client.tag(1).give(1, 8);
    } else {
        job.hear(0);
        node.with(node.insert(&theirs)).tag(0).give(0, 8);
        node.get(1, 8);
    }
    node.barrier();
}

fn padding_does_not_count(job: &Job) {
    let mut node = job.alone(Caps::MSG | Caps::SOURCE);
    node.lingers = true;
    let clean = node.swap(&node.address()).remove(job.other());
    let mut padded = clean.clone();
    match node.info.addr_format {
        AddressFormat::SOCKADDR_IN => padded[8..].fill(0xA5),
        AddressFormat::STR => padded.extend(b"\0junk"),
        _ => padded.extend([0xA5; 8]),
    }
    let peer = node.insert(&padded);
    assert_eq!(node.insert(&clean), peer);
    let buffer = node.buffer(8);
    let receive = node.any().recv(&buffer);
    node.barrier();
    node.with(peer).give(0, 8);
    assert_eq!(node.outcome(receive).unwrap().1, peer);
}

fn a_service_is_reached_by_name(job: &Job) {
    let wish = Wish::new(Caps::TAGGED);
    let plain = job.offer(&wish);
    let host = match plain.addr_format {
        AddressFormat::STR => None,
        AddressFormat::SOCKADDR_IN => {
            plain.src_addr.unwrap().to_socket().map(|s| s.ip().to_string())
        }
        format => job.skip(format_args!("addresses of {format} have no node and service")),
    };
    let flags = if job.rank == 0 { QueryFlags::SOURCE } else { QueryFlags::empty() };
    let query = Query { node: host.as_deref(), service: Some("7471"), flags, ..Query::default() };
    let mut node = job.build(&wish, job.discover(&wish, query).unwrap(), None).unwrap();
    node.lingers = true;
    node.barrier();
    if job.rank == 0 {
        node.get(1, 8);
    } else {
        let server = node.insert(node.info.dest_addr.as_ref().unwrap());
        let by_name = node.vector().insert_service(host.as_deref(), Some("7471"), AvFlags::empty());
        assert_eq!(by_name, Ok(server));
        node.with(server).tag(1).give(1, 8);
    }
}

use weft_api::{EndpointType, Errno};
use weft_transport::Transport;
use weft_transport_kit::Contract;

use super::rig::*;

#[test]
fn it_keeps_the_contract_of_a_transport() {
    // Another test could take a port between two of its uses.
    if !is_isolated() {
        return;
    }
    Contract::new(|| Box::new(Peer::new().tcp))
        .reopening(|address| Box::new(Peer::at(&address.to_socket().unwrap().to_string()).tcp))
        .with_admission()
        .check();
}

#[test]
fn writes_of_every_size_arrive_in_order_over_both_families() {
    if !is_isolated() {
        return;
    }
    for (address, landing) in [("127.0.0.1:0", 0), ("[::1]:0", 50_000)] {
        let (mut a, mut b) = (Peer::at(address), Peer::at(address));
        b.record.landing = vec![0; landing];
        let (out, into) = a.join(&mut b);
        assert_eq!((a.record.opened[0].1, b.record.opened[0].1), (b.address(), a.address()));

        let bytes = pattern(24 << 20);
        let sizes = [1, 8, 8, 1024, 1025, 9000, 16 << 10, 17_000, 3, 70_000, 7, 5 << 20];
        let mut rest = &bytes[..];
        for (turn, size) in sizes.into_iter().cycle().enumerate() {
            let piece = &rest[..size.min(rest.len())];
            let (head, body) = piece.split_at(piece.len().min(turn % 3 * 16));
            let taken = a.tcp.write(out, head, body, turn % 5 == 0).taken;
            rest = &rest[taken..];
            if rest.is_empty() {
                break;
            } else if taken < piece.len() {
                _ = (a.poll(), b.poll());
            }
        }
        until(|| a.poll().closed.is_empty() && b.poll().input[&into].len() == bytes.len());
        assert!(b.record.input[&into] == bytes);
        assert_eq!(b.record.landed > bytes.len() / 2, landing > 0);
    }
}

#[test]
fn peers_that_call_each_other_at_once_open_the_same_connection_first() {
    for order in 0..16 {
        let mut peers = [Peer::new(), Peer::new()];
        let addresses = peers.each_ref().map(Peer::address);
        let calls = [0, 1].map(|side| peers[side].connect(addresses[1 - side]));
        (0..4).for_each(|turn| _ = peers[order >> turn & 1].poll());
        until(|| peers.each_mut().map(|peer| peer.poll().opened.len()) == [2, 2]);
        let own_first = [0, 1].map(|side| peers[side].record.opened[0].0 == calls[side]);
        assert_ne!(own_first[0], own_first[1], "in order {order}");
    }
}

#[test]
fn a_caller_gets_in_though_our_call_to_it_is_never_answered() {
    let mut ours = Peer::new();
    let deaf = std::net::TcpListener::bind("127.0.0.2:0").unwrap();
    let mut hidden = Peer::behind(deaf.local_addr().unwrap());
    let call = ours.connect(hidden.address());
    let (_, link) = hidden.join(&mut ours);
    assert_ne!(link, call);
    assert_eq!(ours.record.opened[0].1, hidden.address());
}

#[test]
fn the_first_write_goes_at_once_and_what_is_held_goes_in_one_piece() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    assert!(!a.tcp.write(out, b"first", &[], false).held);
    until(|| b.poll().input[&into] == b"first");

    assert!(a.tcp.write(out, b"a", b"b", true).held);
    assert!(!a.tcp.drained());
    a.upkeep();
    until(|| b.poll().input[&into] == b"firstab");
    assert_eq!(b.record.receives, 2);
    until(|| a.tcp.drained());
}

#[test]
fn a_first_burst_is_not_left_behind() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    assert!((0..64).all(|_| !a.tcp.write(out, b"halo", &[], false).held));
    until(|| b.poll().input[&into].len() == 64 * 4);
}

#[test]
fn a_burst_of_long_writes_is_corked_only_until_it_ends() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    let (body, mut sent) = (pattern(20_000), 0);
    let is_corked = |a: &mut Peer| a.socket(out).control().tcp_cork().unwrap();
    // A writer that loses its core between two writes makes no burst.
    until(|| {
        a.poll();
        until(|| b.poll().input[&into].len() == sent);
        a.tcp.outbox().expect_stream();
        let writes = [(); 2].map(|()| a.tcp.write(out, &[], &body, false));
        sent += writes[0].taken + writes[1].taken;
        is_corked(&mut a) && writes[1].held
    });
    a.upkeep();
    assert!(!is_corked(&mut a));
    until(|| b.poll().input[&into].len() == sent);
}

#[test]
fn a_busy_polled_link_hides_neither_other_links_nor_itself_from_a_sleeper() {
    let (mut hub, mut busy, mut quiet) = (Peer::new(), Peer::new(), Peer::new());
    let (busy_out, busy_in) = busy.join(&mut hub);
    let (quiet_out, quiet_in) = quiet.join(&mut hub);
    let mut chatter = |hub: &mut Peer, count| {
        for _ in 0..count {
            let before = hub.record.input[&busy_in].len();
            busy.tcp.write(busy_out, b"x", &[], false);
            until(|| busy.poll().closed.is_empty() && hub.poll().input[&busy_in].len() > before);
        }
    };
    chatter(&mut hub, 20);
    quiet.tcp.write(quiet_out, b"y", &[], false);
    until(|| hub.poll().input[&quiet_in] == b"y");

    chatter(&mut hub, 20);
    assert!(hub.tcp.arm() && !is_readable(hub.tcp.descriptor()));
    busy.tcp.write(busy_out, b"z", &[], false);
    until(|| is_readable(hub.tcp.descriptor()));
    assert!(!is_readable(hub.tcp.upkeep_descriptor().unwrap()));
}

#[test]
fn upkeep_learns_of_the_end_of_a_link_that_was_busy_polled() {
    let (mut hub, mut busy) = (Peer::new(), Peer::new());
    let (out, into) = busy.join(&mut hub);
    for count in 1..=20 {
        busy.tcp.write(out, b"x", &[], false);
        until(|| busy.poll().closed.is_empty() && hub.poll().input[&into].len() == count);
    }
    hub.upkeep();
    drop(busy);
    until(|| is_readable(hub.tcp.upkeep_descriptor().unwrap()));
}

#[test]
fn room_wakes_a_sleeper_even_after_an_upkeep() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    let written = a.fill(out);
    assert!(a.tcp.arm() && !is_readable(a.tcp.descriptor()));
    until(|| a.upkeep().closed.is_empty() && b.poll().input[&into].len() == written.len());
    assert!(is_readable(a.tcp.descriptor()));
    a.poll();
    assert!(!is_readable(a.tcp.descriptor()));
}

#[test]
fn closing_with_unread_input_and_a_full_socket_loses_nothing() {
    let (mut a, mut b) = (Peer::new(), Peer::new());
    let (out, into) = a.join(&mut b);
    let written = a.fill(out);
    b.tcp.write(into, b"never read", &[], false);
    drop(a);
    b.tcp.write(into, b"nor this", &[], false);
    until(|| !b.poll().closed.is_empty());
    assert!(b.record.input[&into] == written);
}

#[test]
fn only_peers_with_the_same_key_get_in() {
    let peer = |key| Peer::open(&info(EndpointType::RDM, "127.0.0.1:0", key), 10_000);
    peer("key").join(&mut peer("key"));
    for (ours, theirs, reason) in
        [("key", "kez", "different"), ("", "key", "only one"), ("key", "", "only one")]
    {
        let (mut a, mut b) = (peer(ours), peer(theirs));
        a.connect(b.address());
        until(|| b.poll().opened.is_empty() && !a.poll().closed.is_empty());
        let error = &a.record.closed[0];
        assert!(
            error.errno() == Errno::EKEYREJECTED && error.to_string().contains(reason),
            "{error}"
        );
    }
}

#[test]
fn listeners_keep_to_the_port_range() {
    if !is_isolated() {
        return;
    }
    // SAFETY: the process's other thread only waits for this one.
    unsafe {
        std::env::set_var("FI_TCP_PORT_LOW_RANGE", " 7000");
        std::env::set_var("FI_TCP_PORT_HIGH_RANGE", "7001\n");
    }
    let [mut a, mut b] = [(); 2].map(|()| Peer::new());
    assert_eq!([a.address().port(), b.address().port()], [7000, 7001]);
    a.join(&mut b);
    let third = crate::binding::bind_listener("127.0.0.1:0".parse().unwrap());
    assert!(third.unwrap_err().to_string().contains("no port is free from 7000 to 7001"));
}

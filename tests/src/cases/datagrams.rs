//! What only unreliable endpoints have: a longest message, and multicast.

use std::net::SocketAddr;

use crate::harness::hosts;
use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(the_longest_message_and_no_more, Dgram),
        case!(each_of_many_endpoints_on_one_queue_receives, Dgram),
        case!(a_narrower_path_carries_the_longest_message, Dgram, hosts: true, only: Some("udp")),
        case!(multicast_reaches_a_member, Dgram, hosts: true),
    ]
}

fn the_longest_message_and_no_more(job: &Job) {
    let node = job.open(Caps::MSG);
    let most = node.info.endpoint.max_msg_size;
    let (out, back) = (node.payload(1, most + 1), node.buffer(most));
    assert_eq!(refusal(node.to(job.other()).try_send(&out)), Errno::EMSGSIZE);
    let receive = node.any().recv(&back);
    node.barrier();
    node.done(node.to(job.other()).send(out.part(0..most)));
    assert_eq!(node.done(receive).len, most);
    back.holds(1);
}

fn each_of_many_endpoints_on_one_queue_receives(job: &Job) {
    let node = job.alone(Caps::MSG);
    let endpoints = [(); 8].map(|()| node.sibling(&node.info, &[]));
    let buffers = [(); 8].map(|()| node.buffer(100));
    let receives: Vec<_> =
        (0..8).map(|at| node.any().via(&endpoints[at]).recv(&buffers[at])).collect();
    for (at, receive) in receives.into_iter().enumerate().rev() {
        let (peer, out) = (node.insert(&endpoints[at].address().unwrap()), node.payload(at, 100));
        node.all_done([
            node.with(peer).via(&endpoints[7 - at]).flags(Flags::MORE).send(&out),
            receive,
        ]);
        buffers[at].holds(at);
    }
}

/// The route says what a router's report would.
fn a_narrower_path_carries_the_longest_message(job: &Job) {
    hosts::become_host(job.rank);
    hosts::run(&format!("ip route add 10.9.0.{} dev eth0 mtu 1300", job.other() + 1));
    hosts::run(&format!(
        "nsenter -t {} -n ip link set port{}-0 mtu 1300",
        std::os::unix::process::parent_id(),
        job.rank
    ));
    let node = job.open(Caps::MSG);
    let most = node.info.endpoint.max_msg_size;
    assert_eq!(most, 1472);
    let buffers = [0, 1, 2].map(|seed| node.payload(seed, most));
    for (seed, flags) in [Flags::MORE, Flags::empty(), Flags::empty()].into_iter().enumerate() {
        match job.rank {
            0 => node.forget(node.to(1).flags(flags | Flags::SILENT).send(&buffers[seed])),
            _ => _ = node.any().get(seed, most),
        }
    }
}

fn multicast_reaches_a_member(job: &Job) {
    hosts::become_host(job.rank);
    hosts::run("ip route add 224.0.0.0/4 dev eth0");
    let node = job.open(Caps::MSG | Caps::MULTICAST);
    let address = Address::from("239.1.2.3:7471".parse::<SocketAddr>().unwrap());
    let role = [Flags::SEND, Flags::RECV][job.rank];
    let group = node.endpoint.clone().join_multicast(&address, role, Token(5)).unwrap();
    assert_eq!(node.event(), Ok(Event::Joined { source: Token(5) }));
    if job.rank == 0 {
        // A datagram may be lost while the switch learns of the member.
        node.until("word of its arrival", || {
            node.with(group.address()).flags(Flags::MULTICAST).give(1, 100);
            std::thread::sleep(millis(5));
            job.try_hear(1)
        });
    } else {
        node.any().get(1, 100);
        job.tell(0, &[]);
    }
}

//! Addresses that cannot be used as they stand: not yet valid, link-local, or nobody's.

use std::net::SocketAddr;

use crate::harness::hosts::{become_host, run};
use crate::harness::prelude::*;
use crate::harness::process::set_env;

const SHM: Option<&str> = Some("shm");

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_offer_can_be_opened, All, ranks: 1, hosts: true, except: SHM),
        case!(a_routable_address_on_lo_is_found, All, hosts: true, except: SHM),
        case!(link_local_peers_meet, All, hosts: true, except: SHM),
        case!(link_local_members_form_a_group, Rdm, ranks: 3, hosts: true, except: SHM),
        case!(link_local_contexts_meet, Rdm, hosts: true, except: SHM),
        case!(a_hopeless_address_fails_at_once, Rdm, ranks: 1, hosts: true, except: SHM),
    ]
}

fn need_ipv6_hosts(job: &Job) {
    if job.options.device_hosts {
        job.skip("it needs interfaces of its own");
    } else if !std::path::Path::new("/proc/net/if_inet6").exists() {
        job.skip("the kernel has no IPv6");
    }
}

/// Another interface, which leads nowhere.
fn add_link(name: &str, has_carrier: bool) {
    run(&format!("ip link add name {name} up type veth peer name {name}-end"));
    if has_carrier {
        run(&format!("ip link set {name}-end up"));
    }
}

fn offers(job: &Job, query: Query<'_>) -> Vec<Info> {
    let mut hints = Wish::new(Caps::MSG).hints;
    (hints.fabric.prov_name, hints.endpoint.kind) =
        (Some(job.target.provider.into()), job.target.kind);
    weft::raw::registry().offers(&Query { hints: Some(&hints), ..query }).unwrap()
}

/// Without a carrier an IPv6 address stays tentative, and a new one is for a second or two.
fn every_offer_can_be_opened(job: &Job) {
    need_ipv6_hosts(job);
    add_link("dark0", false);
    add_link("lit0", true);
    for address in [
        "fd00:1::1/64 dev dark0",
        "10.1.0.1/24 dev dark0",
        "fd00:2::1/64 dev lit0",
        "fe80::2/64 dev lit0 nodad",
    ] {
        run(&format!("ip address add {address}"));
    }
    set_env("FI_OFI_MRAIL_ADDR", "dark0,lit0");
    let mut all = offers(job, Query::default());
    if job.target.provider != "ofi_mrail" {
        let unscoped =
            Query { node: Some("fe80::2"), flags: QueryFlags::SOURCE, ..Query::default() };
        all.extend(offers(job, unscoped));
    }
    for info in all {
        let source = info.src_addr.as_ref().and_then(Address::to_socket);
        let opened = match job.target.kind {
            EndpointType::MSG => {
                let fabric = weft::raw::registry().fabric(&info.fabric).unwrap();
                fabric.passive_endpoint(&info, Token(0)).map(drop)
            }
            _ => job.build(&Wish::new(Caps::MSG), info, None).map(drop),
        };
        assert_eq!(opened, Ok(()), "{source:?}");
    }
}

/// The ports have no address of their own.
fn a_routable_address_on_lo_is_found(job: &Job) {
    need_ipv6_hosts(job);
    become_host(job.rank);
    let ip = |rank: usize| format!("10.8.0.{}", rank + 1);
    run("ip -4 address flush dev eth0");
    run(&format!("ip address add {}/32 dev lo", ip(job.rank)));
    run(&format!("ip route add {} dev eth0", ip(job.other())));
    set_env("FI_OFI_MRAIL_ADDR", &ip(job.rank));
    let node = job.open(Caps::MSG);
    assert_eq!(Address::parse_socket(&node.address()).unwrap().ip().to_string(), ip(job.rank));
    node.greet(job.other());
}

/// Each host has another number for `eth0`, and that of an earlier host names another of its links.
fn become_link_local_host(job: &Job) {
    need_ipv6_hosts(job);
    become_host(job.rank);
    run("ip -4 address flush dev eth0");
    if job.rank > 0 {
        // The link moves to a new number, and another takes its old one.
        run("ip link set eth0 down");
        run("ip link set eth0 name port0 up");
        run(&format!("ip link add link port0 name eth0 index {} up type macvlan", 100 + job.rank));
        run("ip address add fe80::bad/64 dev port0 nodad");
    }
    let ip = |rail: usize| format!("fe80::7:{rail}:{}", job.rank + 1);
    (0..2).for_each(|rail| run(&format!("ip address add {}/64 dev eth0 nodad", ip(rail))));
    set_env("FI_OFI_MRAIL_ADDR", &format!("{},{}", ip(0), ip(1)));
    for setting in ["FI_TCP_IFACE", "FI_UDP_IFACE"] {
        set_env(setting, "fe80::7:0:0/96");
    }
}

/// Each rank inserts the other's address as that gave it. The lower speaks first, and then the higher.
fn link_local_peers_meet(job: &Job) {
    become_link_local_host(job);
    let caps =
        if job.target.kind == EndpointType::MSG { Caps::MSG } else { Caps::MSG | Caps::SOURCE };
    for caller in 0..2 {
        let node = job.open(caps);
        for (from, len) in [caller, 1 - caller]
            .into_iter()
            .flat_map(|from| node.few_sizes().into_iter().map(move |len| (from, len)))
        {
            let (out, back) = (node.payload(len, len), node.buffer(len));
            if job.rank == from {
                node.done(node.to(job.other()).send(&out));
            } else {
                assert_eq!(node.outcome(node.any().recv(&back)).unwrap().1, node.peers[from]);
                back.holds(len);
            }
        }
    }
}

fn link_local_members_form_a_group(job: &Job) {
    become_link_local_host(job);
    super::collectives::every_operation(job);
}

fn link_local_contexts_meet(job: &Job) {
    become_link_local_host(job);
    super::scalable::each_context_has_a_thread(job);
}

fn a_hopeless_address_fails_at_once(job: &Job) {
    need_ipv6_hosts(job);
    become_host(0);
    let hopeless = |own: &str, peer: &str| {
        let own = Address::from(own.parse::<SocketAddr>().unwrap());
        let query = Query {
            node: Some(&own.to_socket().unwrap().ip().to_string()),
            flags: QueryFlags::SOURCE,
            ..Query::default()
        };
        set_env("FI_OFI_MRAIL_ADDR", query.node.unwrap());
        let wish = Wish::new(Caps::MSG);
        let node = job.build(&wish, job.discover(&wish, query).unwrap(), None).unwrap();
        let address = Address::from(peer.parse::<SocketAddr>().unwrap());
        let buffer = node.buffer(8);
        println!("from {own:?} to {peer}");
        let posted = node
            .vector()
            .insert(&address, AvFlags::empty())
            .and_then(|peer| node.with(peer).try_send(&buffer));
        // Far sooner than FI_PEER_TIMEOUT, which is longer than the patience.
        posted.into_iter().for_each(|send| _ = node.failed(send));
    };
    hopeless("10.9.0.1:0", "10.9.0.2:0");
    hopeless("10.9.0.1:0", "224.0.0.9:7");
    hopeless("10.9.0.1:0", "255.255.255.255:7");
    run("ip -6 address flush dev eth0");
    run("ip address add fd00::1/64 dev eth0 nodad");
    hopeless("[fd00::1]:0", "[fe80::2%77]:7");
}

//! Real interfaces: their ranking, links that are cut, and a client behind NAT.

use super::peers::give_up_quickly;
use crate::harness::hosts::{become_host, join_host, plug, run};
use crate::harness::prelude::*;
use crate::harness::process::set_env;

const SHM: Option<&str> = Some("shm");

pub fn cases() -> Vec<Case> {
    vec![
        case!(routed_interfaces_rank_first, Rdm, ranks: 1, hosts: true, only: Some("tcp")),
        case!(ipv6_carries_messages, All, hosts: true, except: SHM),
        case!(a_short_cut_loses_nothing, Rdm, hosts: true, except: SHM, waits: true),
        case!(a_long_cut_fails_and_mends, Rdm, hosts: true, except: SHM, waits: true),
        case!(a_client_behind_nat_gets_its_reply, Rdm, hosts: true, except: SHM),
        case!(a_reply_does_not_wait_for_a_hopeless_call, Rdm, hosts: true, except: SHM),
        case!(a_client_that_vanished_is_answered_anew, Rdm, ranks: 3, hosts: true, mortal: true, except: SHM),
    ]
}

fn routed_interfaces_rank_first(job: &Job) {
    for (name, address) in
        [("docker0", "172.17.0.1"), ("wg0", "10.3.0.1"), ("ib0", "10.2.0.1"), ("eth0", "10.1.0.1")]
    {
        run(&format!("ip link add name {name} type veth peer name {name}-end"));
        run(&format!("ip address add {address}/24 dev {name}"));
        run(&format!("ip link set {name} up"));
        run(&format!("ip link set {name}-end up"));
    }
    run("ip route add default via 10.1.0.254");
    let domains = || {
        let mut hints = Info::default();
        (hints.addr_format, hints.endpoint.kind) = (AddressFormat::SOCKADDR_IN, EndpointType::MSG);
        hints.fabric.prov_name = Some(job.target.provider.into());
        let offers =
            weft::raw::registry().offers(&Query { hints: Some(&hints), ..Query::default() });
        offers.unwrap().into_iter().map(|offer| offer.domain.name.unwrap()).collect::<Vec<_>>()
    };
    job.until("carrier on each link", || domains().ends_with(&["lo".into()]).then_some(()));
    assert_eq!(domains(), ["eth0", "ib0", "docker0", "wg0", "lo"]);
    set_env("FI_TCP_IFACE", " 10.2.0.0/16 , ETH0\r\n");
    assert_eq!(domains(), ["ib0", "eth0"]);
}

fn ipv6_carries_messages(job: &Job) {
    if !std::path::Path::new("/proc/net/if_inet6").exists() {
        job.skip("the kernel has no IPv6");
    }
    become_host(job.rank);
    if job.options.device_hosts {
        set_env("FI_VERBS_IFACE", &format!("fd00::{}/128", job.rank + 1));
    } else {
        for rail in 0..2 {
            run(&format!("ip address add fd00:{rail}::{}/64 dev eth0 nodad", job.rank + 1));
        }
    }
    set_env("FI_OFI_MRAIL_ADDR", &format!("fd00:0::{0},fd00:1::{0}", job.rank + 1));
    for setting in ["FI_TCP_IFACE", "FI_UDP_IFACE"] {
        set_env(setting, "fd00::/16");
    }
    let wish = Wish::new(Caps::MSG);
    if let Err(error) = job.discover(&wish, Query::default()) {
        job.skip(error);
    }
    let node = job.open(wish);
    for len in node.few_sizes() {
        let (out, back) = (node.payload(len, len), node.buffer(len));
        let receive = node.any().recv(&back);
        node.barrier();
        node.all_done([node.to(job.other()).send(&out), receive]);
        back.holds(len);
    }
}

fn a_short_cut_loses_nothing(job: &Job) {
    become_host(job.rank);
    let node = job.open(Caps::TAGGED);
    node.greet(job.other());
    let lengths = super::messages::mixed_lengths(&node, 60);
    if job.rank == 1 {
        return lengths
            .into_iter()
            .enumerate()
            .for_each(|(seed, len)| _ = node.any().tag(0).get(seed, len));
    }
    let buffers: Vec<_> =
        lengths.iter().enumerate().map(|(seed, &len)| node.payload(seed, len)).collect();
    let sends: Vec<_> = buffers.iter().map(|buffer| node.to(1).tag(0).send(buffer)).collect();
    plug(0, false);
    node.linger(millis(300));
    plug(0, true);
    node.all_done(sends);
}

/// One operation is in flight at the cut, and another has arrived and waits for its answer.
fn a_long_cut_fails_and_mends(job: &Job) {
    give_up_quickly(job);
    become_host(job.rank);
    let mut node = job.open(Caps::TAGGED);
    node.greet(job.other());
    if job.rank == 1 {
        node.hear(0);
        node.get(2, 8);
        return node.end_with_losses();
    }
    let buffer = node.payload(2, 8);
    for in_flight in [false, true] {
        let reach =
            || node.outcome(node.to(1).tag(2).flags(Flags::DELIVERY_COMPLETE).send(&buffer)).ok();
        job.until("way through", reach);
        let waiting = node.to(1).tag(1).flags(Flags::MATCH_COMPLETE).send(&buffer);
        node.linger(millis(50));
        plug(0, false);
        let cut =
            in_flight.then(|| node.to(1).tag(1).flags(Flags::DELIVERY_COMPLETE).send(&buffer));
        cut.into_iter().chain([waiting]).for_each(|send| _ = node.failed(send));
        plug(0, true);
    }
    job.tell(1, &[]);
    // The send that was cut is missing, and a probe may have found that by now.
    node.end_with_losses();
}

/// Rank 1's own addresses mean nothing to rank 0, which sees others in its packets.
fn hide_behind_nat(job: &Job) {
    if job.options.device_hosts {
        job.skip("RoCE cannot pass NAT, since its checksum covers the IP addresses");
    }
    become_host(job.rank);
    if job.rank == 1 {
        for rail in 0..2 {
            run(&format!("ip address add 10.7.{rail}.1/24 dev eth0"));
        }
        let rules = "table ip nat { chain out { type nat hook postrouting priority 100; \
                     ip saddr 10.7.0.0/16 oif eth0 snat to 10.9.0.2; }; }";
        if !std::process::Command::new("nft")
            .arg(rules)
            .status()
            .is_ok_and(|status| status.success())
        {
            job.skip("nft cannot set up NAT here");
        }
        set_env("FI_OFI_MRAIL_ADDR", "10.7.0.1,10.7.1.1");
        for setting in ["FI_TCP_IFACE", "FI_UDP_IFACE"] {
            set_env(setting, "10.7.0.0/16");
        }
    }
}

fn a_client_behind_nat_gets_its_reply(job: &Job) {
    hide_behind_nat(job);
    let node = job.open(Caps::TAGGED);
    for len in node.few_sizes() {
        if job.rank == 1 {
            node.give(0, 1, len);
            node.get(2, len);
        } else {
            node.get(1, len);
            node.give(1, 2, len);
        }
    }
}

/// The server speaks first, towards a router that swallows its calls.
fn a_reply_does_not_wait_for_a_hopeless_call(job: &Job) {
    hide_behind_nat(job);
    let node = job.open(Caps::TAGGED);
    if job.rank == 1 {
        node.hear(0);
        node.give(0, 1, 8);
        return node.get(2, 8);
    }
    run("ip route add 10.7.0.0/16 via 10.9.0.254");
    let buffer = node.payload(2, 8);
    let early = node.to(1).tag(2).send(&buffer);
    job.tell(1, &[]);
    node.get(1, 8);
    node.done(early);
}

/// Rank 1 dies while its host is unplugged, so no word of that gets out. Rank 2 takes its address.
fn a_client_that_vanished_is_answered_anew(job: &Job) {
    if job.rank < 2 {
        become_host(job.rank);
    }
    let pids = job.pids();
    if job.rank == 0 {
        let node = job.alone(Caps::TAGGED);
        job.others().for_each(|rank| job.tell(rank, &node.address()));
        let client = node.with(node.insert(&job.hear(1)));
        for rank in job.others() {
            node.get(rank, 8);
            client.tag(rank as u64).inject(&pattern(rank, 8));
        }
        node.hear(2);
        return;
    }
    let mut wish = Wish::new(Caps::TAGGED);
    if job.rank == 2 {
        join_host(1, pids[1]);
        job.tell(1, &[]);
        wish.address = Some(job.hear(1));
    }
    let node = job.until("free address", || job.build(&wish, job.offer(&wish), None).ok());
    match job.rank {
        1 => job.tell(0, &node.address()),
        _ => plug(1, true),
    }
    node.with(node.insert(&job.hear(0))).tag(job.rank as u64).give(job.rank, 8);
    node.get(job.rank, 8);
    if job.rank == 1 {
        node.hear(2);
        plug(1, false);
        job.tell(2, &node.address());
        job.die();
    }
    job.tell(0, &[]);
}

//! Hosts that two links join, each of which fails in turn.

use std::process::Command;

use crate::harness::buffer::Window;
use crate::harness::hosts::{become_host_with_two_links, bytes_sent, plug_link, run};
use crate::harness::prelude::*;
use crate::harness::process::set_env;

pub fn cases() -> Vec<Case> {
    let for_provider = |name| {
        [
            case!(a_stream_outlives_each_link_in_turn, Rdm, hosts: true, only: Some(name)),
            case!(a_stream_outlives_resets_of_all_connections, Rdm, hosts: true, only: Some(name)),
            case!(last_words_reach_an_absent_peer_by_the_other_link, Rdm, hosts: true, only: Some(name)),
        ]
    };
    ["ofi_mrail", "lnx"].into_iter().flat_map(for_provider).collect()
}

fn open<'a>(job: &'a Job) -> Node<'a> {
    become_host_with_two_links(job.rank);
    set_env("FI_LNX_PROV_LINKS", "shm+tcp:eth0,eth1");
    job.open(Caps::TAGGED | Caps::RMA)
}

/// Checked messages of all lengths, a write and a read, in both directions. Rank 0 does
/// `meanwhile` while its own are under way.
fn round(node: &Node, window: &Window, seed: usize, meanwhile: impl FnOnce()) {
    let (peer, len) = (node.job.other(), window.buffer.len);
    let lengths = super::messages::mixed_lengths(node, 20 + seed % 8).into_iter().chain([MIB]);
    let pairs: Vec<_> = (seed..)
        .zip(lengths)
        .map(|(seed, len)| (node.payload(seed, len), node.buffer(len)))
        .collect();
    let (source, result) = (node.payload(seed, len), node.buffer(len));
    let remote = [window.of[peer].at(0, len)];
    let mut ops: Vec<_> = pairs.iter().map(|(_, back)| node.any().tag(0).recv(back)).collect();
    ops.extend(pairs.iter().map(|(out, _)| node.to(peer).tag(0).send(out)));
    ops.push(node.to(peer).flags(Flags::DELIVERY_COMPLETE).write(&source, &remote));
    if node.job.rank == 0 {
        meanwhile();
    }
    node.all_done(ops);
    node.done(node.to(peer).read(&result, &remote));
    result.holds(seed);
    (seed..).zip(&pairs).for_each(|(seed, (_, back))| back.holds(seed));
    node.barrier();
}

/// The first link is cut without a word, and then the second one's interface goes down.
fn a_stream_outlives_each_link_in_turn(job: &Job) {
    let node = open(job);
    let window = node.window(node.buffer(300_000));
    let mut seeds = 0..;
    let mut round = |meanwhile: &dyn Fn()| round(&node, &window, seeds.next().unwrap(), meanwhile);
    for link in 0..2 {
        let switch = |is_up| match link {
            0 => plug_link(0, 0, is_up),
            _ => run(if is_up { "ip link set eth1 up" } else { "ip link set eth1 down" }),
        };
        round(&|| switch(false));
        round(&|| ());
        round(&|| switch(true));
        let before = bytes_sent(link);
        job.until("data on the restored link", || {
            node.linger(millis(100));
            round(&|| ());
            let carries = bytes_sent(link) > before + MIB / 4;
            node.swap(&[carries.into()]).iter().all(|it| it[0] == 1).then_some(())
        });
    }
    for link in 0..2 {
        let own = format!("rail {link} (fi_sockaddr_in://10.9.{link}.{}:", job.rank + 1);
        let is_warning = |line: &&str| line.contains(&own) && line.contains("goes on without it");
        assert_eq!(job.log().lines().filter(is_warning).count(), 1, "{}", job.log());
    }
}

/// A cut keeps more under way than tcp could send again by itself. The first time, only the main
/// rail is connected.
fn a_stream_outlives_resets_of_all_connections(job: &Job) {
    let node = open(job);
    let window = node.window(node.buffer(300_000));
    node.greet(job.other());
    let switch = |is_up| (0..2).for_each(|link| plug_link(0, link, is_up));
    for seed in 0..2 {
        if job.rank == 0 {
            switch(false);
        }
        node.barrier();
        round(&node, &window, seed, || {
            node.linger(millis(50));
            let killed = Command::new("ss").args(["-HKt", "state", "established"]).output();
            if killed.unwrap().stdout.is_empty() {
                job.skip("the kernel cannot reset connections for `ss -K`");
            }
            switch(true);
        });
    }
    assert!(job.log().contains("goes on without it"), "no rail was lost");
}

/// The link has carried only short messages, and is idle when its rail is cut.
fn last_words_reach_an_absent_peer_by_the_other_link(job: &Job) {
    const COUNT: usize = 100;
    let mut node = open(job);
    node.greet(job.other());
    node.lingers = false;
    if job.rank == 1 {
        job.hear(0);
        return (0..COUNT).for_each(|seed| _ = node.any().tag(1).get(seed, 32));
    }
    node.linger(millis(300));
    plug_link(0, 0, false);
    (0..COUNT).for_each(|seed| node.to(1).tag(1).inject(&pattern(seed, 32)));
    drop(node);
    job.tell(1, &[]);
}

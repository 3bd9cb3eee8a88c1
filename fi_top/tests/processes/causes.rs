//! Each cause that `--why` names.

use std::net::SocketAddr;

use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::actor::Actor;
use crate::{eventually, fi_top, has_line, pair};

const WHY: &[&str] = &["--why"];

pub fn a_receive_names_the_tags_that_came_instead() {
    for provider in ["shm", "tcp"] {
        let [a, mut b] = pair(provider, &[]);
        assert_eq!(
            fi_top(&["--why", "--older-than", "30"], &[&a, &b]).unwrap(),
            "Nothing has waited for 30 s or more.\n"
        );
        b.tell("recv 7");
        b.tell("recv-any 6");
        eventually(
            WHY,
            &[&a, &b],
            &[
                "rank 1 has waited * s for tag 7 from rank 0, which has sent tag 8 instead.",
                "rank 1 has waited * s for tag 6 from any peer; it has been sent tag 8 instead.",
            ],
        );
        eventually(
            WHY,
            &[&b],
            &["for tag 7 from *, which has sent tag 8 instead, and is in none of these snapshots."],
        );
    }
}

pub fn a_long_send_names_the_receives_that_are_posted() {
    // With room in its budget, the receiver would fetch the message.
    let [mut a, mut b] = pair("tcp", &[("FI_UNEXPECTED_MEMORY", "1m")]);
    a.tell("send 5 2000000");
    let waits = "rank 0 has waited * s to send 1 message with tag 5 to rank 1, which has posted";
    eventually(WHY, &[&a, &b], &[&format!("{waits} no receive for it.")]);
    b.tell("recv 4");
    eventually(WHY, &[&a, &b], &[&format!("{waits} receives only for tag 4.")]);
}

pub fn a_stopped_peer_is_named_by_those_that_wait_for_it() {
    let [mut a, mut b] = pair("tcp", &[("FI_UNEXPECTED_MEMORY", "1m")]);
    b.tell("send 9 2000000");
    eventually(&["-d0"], &[&a], &["unexpected*tag 9"]);
    b.signal(libc::SIGSTOP);
    a.tell("recv 7");
    a.tell("recv-long 9 2000000");
    let stopped = format!("rank 1 (*, pid {} on *) is stopped.", b.pid());
    eventually(
        WHY,
        &[&a, &b],
        &[
            &stopped,
            "rank 0 has waited * s for tag 7 from rank 1, which is stopped.",
            "rank 0 has waited * s for the rest of 1 message from rank 1, which is stopped.",
        ],
    );
    a.tell("send 1 8");
    eventually(
        WHY,
        &[&a, &b],
        &["rank 0 has waited * s for the end of 1 operation with rank 1, which is stopped."],
    );
    // More calls than its backlog holds.
    (0..140).for_each(|_| assert!(has_line(&fi_top(WHY, &[&b]).unwrap(), &stopped)));
    b.signal(libc::SIGCONT);
    a.tell("finish");
    eventually(&["-d0"], &[&b], &["active*tcp"]);
}

pub fn a_peer_that_is_away_is_named_with_its_time() {
    let [mut a, mut b] = pair("shm", &[]);
    b.tell("away");
    a.tell("recv 7");
    let text = eventually(
        &["--why", "--older-than", "2"],
        &[&a, &b],
        &[
            "rank 1 (*) has not called the library for * s.",
            "rank 0 has waited * s for tag 7 from rank 1, which has not called the library for * s.",
        ],
    );
    assert!(!has_line(&text, "rank 0 (*) has not called"), "{text}");
}

pub fn a_sender_is_held_back_by_the_budget() {
    let [mut a, b] = pair("shm", &[("FI_UNEXPECTED_MEMORY", "1m")]);
    a.tell("flood");
    let held = "rank 0 is held back by rank 1, which has spent its budget, FI_UNEXPECTED_MEMORY, on * unexpected messages.";
    eventually(WHY, &[&a, &b], &[held]);
    eventually(
        WHY,
        &[&a],
        &["rank 0 is held back by *, which has given no credit for more messages"],
    );
}

pub fn an_address_does_not_answer() {
    let deaf = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    deaf.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let socket = deaf.local_addr().unwrap().as_socket().unwrap();
    let mut a = Actor::start("tcp", 0, &[]);
    a.tell(&format!("peer {}", weft::Address::from(socket)));
    a.tell("send 1 8");
    let line =
        format!("rank 0 has waited * s to connect to {socket}, which does not answer: *refused");
    eventually(WHY, &[&a], &[&line]);
}

pub fn a_cycle_is_found_across_files() {
    let mut ring = [0, 1, 2].map(|rank| Actor::start("tcp", rank, &[]));
    for rank in 0..3 {
        let next = ring[(rank + 1) % 3].address.clone();
        ring[rank].tell(&format!("peer {next}"));
        ring[rank].tell("recv 1");
    }
    let cycle = "A cycle: rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0.";
    eventually(WHY, &ring.each_ref(), &[cycle]);
    let directory = tempfile::tempdir().unwrap();
    let snapshots = ring.each_ref().map(|actor| fi_top(&["--json"], &[actor]).unwrap());
    let files = ["one", "two"].map(|name| directory.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&files[0], &snapshots[0]).unwrap();
    // As an editor might save two hosts' output.
    std::fs::write(&files[1], format!("\u{feff}{}", snapshots[1..].concat().replace('\n', "\r\n")))
        .unwrap();
    drop(ring);
    assert!(has_line(&fi_top(&["--why", &files[0], &files[1]], &[]).unwrap(), cycle));
    assert!(!fi_top(&["--why", &files[1]], &[]).unwrap().contains("cycle"));
}

pub fn a_process_that_is_stuck_in_a_call_or_silent_is_reported() {
    let [mut a, mut b] = pair("shm", &[]);
    a.tell("stick");
    b.tell("exhaust");
    eventually(
        WHY,
        &[&a, &b],
        &["rank 0 (*) is stuck in a call to shm.", "rank 1 (*) does not answer fi_top."],
    );
}

pub fn an_old_receive_keeps_its_age_among_new_ones() {
    let [mut a, mut b] = pair("shm", &[]);
    let start = std::time::Instant::now();
    b.tell("recv 7");
    let age = |b: &Actor, tag: &str| {
        let snapshot: Value = serde_json::from_str(&fi_top(&["--json"], &[b]).unwrap()).unwrap();
        let receives = snapshot["processes"][0]["endpoints"][0]["receives"].as_array().unwrap();
        receives.iter().find(|it| it["tag"] == tag).unwrap()["oldest_seconds"].as_f64().unwrap()
    };
    while age(&b, "0x7") < 2.0 {
        assert!(start.elapsed().as_secs() < 40);
        b.tell("recv 1");
        a.tell("send 1 8");
        a.tell("finish");
    }
    let young = std::time::Instant::now();
    b.tell("recv 6");
    assert!(age(&b, "0x7") <= start.elapsed().as_secs_f64());
    assert!(age(&b, "0x6") <= young.elapsed().as_secs_f64());
}

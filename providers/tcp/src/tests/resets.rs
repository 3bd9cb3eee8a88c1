use std::net::TcpListener;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use weft_api::{EndpointType, Errno};
use weft_transport::{LinkId, Transport};

use super::rig::*;

/// A link's caller and callee, and their numbers for it.
fn pair(key: &str) -> ([Peer; 2], [LinkId; 2]) {
    let [mut a, mut b] =
        [(); 2].map(|()| Peer::open(&info(EndpointType::RDM, "127.0.0.1:0", key), 10_000));
    let links = a.join(&mut b).into();
    ([a, b], links)
}

/// Polls both sides until each has received these bytes, on the one link that it has ever had.
#[track_caller]
fn expect(peers: &mut [Peer; 2], links: [LinkId; 2], input: [&[u8]; 2]) {
    until(|| {
        [0, 1].map(|side| {
            let record = peers[side].poll();
            assert!(record.closed.is_empty() && record.opened.len() == 1, "{:?}", record.closed);
            record.input[&links[side]].len() >= input[side].len()
        }) == [true; 2]
    });
    assert!([0, 1].iter().all(|&side| peers[side].record.input[&links[side]] == input[side]));
}

/// The established connections of this process, in a handshake or not.
fn connections() -> Vec<BorrowedFd<'static>> {
    // SAFETY: the only thread that closes descriptors is this one, after it has used them.
    let all = (3..64 as RawFd).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let is_tcp =
        |fd: &BorrowedFd<'_>| socket2::SockRef::from(fd).peer_addr().is_ok_and(|it| it.is_ipv4());
    all.filter(is_tcp).collect()
}

#[test]
fn resets_at_any_point_lose_and_double_nothing() {
    if !is_isolated() {
        return;
    }
    let stream = pattern(120_000);
    for seed in 0..12 {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut below = |limit: usize| random.next_u32() as usize % limit;
        let ((mut peers, links), mut sent) = (pair(["", "key"][usize::from(seed % 2)]), [0; 2]);
        peers[0].record.landing = vec![0; 5000];
        // Eight hang-ups in a row end a call.
        let (mut resets, mut parts_at) = (7, 100 + below(200));
        while sent != [stream.len(); 2] {
            let side = below(2);
            let peer = &mut peers[side];
            parts_at = parts_at.wrapping_sub(1);
            match below(20) {
                _ if parts_at == 0 => peer.tcp.part(),
                // Most fall into the handshake that follows the last.
                0 | 1 if resets > 0 && (connections().len() != 2 || below(4) == 0) => {
                    let open = connections();
                    if let Some(socket) = open.get(below(4)) {
                        rustix::net::connect_unspec(socket).unwrap();
                        resets -= 1;
                    }
                }
                0..=4 => _ = peer.upkeep(),
                5..=8 => peer.tcp.progress(&mut peer.record),
                _ => {
                    let longest = [30, 30, 1500, 16_000][below(4)];
                    let len = (1 + below(longest)).min(stream.len() - sent[side]);
                    let (head, body) = stream[sent[side]..][..len].split_at(len.min(16));
                    sent[side] += peer.tcp.write(links[side], head, body, below(2) == 0).taken;
                }
            }
            assert!(peer.record.closed.is_empty(), "seed {seed}: {:?}", peer.record.closed);
        }
        expect(&mut peers, links, [&stream; 2]);
    }
}

#[test]
fn absent_applications_resume_and_keep_what_was_unread() {
    for side in [0, 1] {
        let (mut peers, links) = pair("key");
        // Too long to be sent again, so it has to be saved from the old connection.
        let long = pattern(40_000);
        assert_eq!(peers[side].tcp.write(links[side], &[], &long, false).taken, long.len());
        peers[1 - side].tcp.write(links[1 - side], b"discarded unread", &[], false);
        until(|| peers[side].socket(links[side]).unacknowledged() == 0);
        peers[1 - side].upkeep();
        assert!(peers[1 - side].tcp.arm());
        reset(&mut peers[side], links[side]);
        until(|| {
            peers.iter_mut().for_each(|peer| _ = peer.upkeep());
            peers[side].tcp.write(links[side], b"!", &[], false).taken == 1
        });
        assert!(peers.iter().all(|peer| peer.record.receives == 0));
        assert!(is_readable(peers[1 - side].tcp.descriptor()) && !peers[1 - side].tcp.arm());
        let whole = [&long[..], b"!"].concat();
        let mut input = [&b"discarded unread"[..], &whole];
        input.rotate_left(side);
        expect(&mut peers, links, input);
    }
}

#[test]
fn a_side_that_missed_the_reset_is_told_and_needs_no_admission() {
    for side in [0, 1] {
        let (mut peers, links) = pair("");
        peers[side].tcp.admit_callers(false);
        deafen(&mut peers[1 - side], links[1 - side]);
        _ = [0, 1].map(|side| peers[side].tcp.write(links[side], b"again", &[], false));
        reset(&mut peers[side], links[side]);
        expect(&mut peers, links, [b"again"; 2]);
    }
    let (mut peers, links) = pair("");
    peers.iter_mut().for_each(|peer| peer.tcp.admit_callers(false));
    peers[0].tcp.write(links[0], b"again", &[], false);
    reset(&mut peers[1], links[1]);
    expect(&mut peers, links, [b"", b"again"]);
}

#[test]
fn a_gap_ends_the_link_on_both_sides_with_an_exact_figure() {
    for side in [0, 1] {
        let (mut peers, links) = pair("");
        peers[side].tcp.write(links[side], b"arrives", &[], false);
        until(|| !peers[1 - side].poll().input[&links[1 - side]].is_empty());
        assert_eq!(peers[side].tcp.write(links[side], &[], &[0; 20_000], false).taken, 20_000);
        reset(&mut peers[1 - side], links[1 - side]);
        until(|| peers.each_mut().map(|peer| peer.upkeep().closed.len()) == [1, 1]);
        for error in peers.iter().map(|peer| &peer.record.closed[0]) {
            assert!(error.errno() == Errno::ECONNRESET && error.to_string().contains("sent again"));
        }
        assert_eq!(peers[side].record.figures.last(), Some(&20_000));
    }
}

#[test]
fn parting_waits_for_what_a_reset_has_stranded() {
    let (mut peers, links) = pair("");
    deafen(&mut peers[1], links[1]);
    peers[0].tcp.write(links[0], b"goodbye", &[], false);
    peers[0].tcp.part();
    reset(&mut peers[0], links[0]);
    for_a_while(5, || assert!(peers[0].poll().figures.ends_with(&[7]) && !peers[0].tcp.drained()));
    until(|| peers[1].upkeep().closed.is_empty() && peers[0].poll().figures.ends_with(&[0]));
    let [a, mut b] = peers;
    drop(a);
    until(|| !b.poll().closed.is_empty());
    assert_eq!(b.record.input[&links[1]], b"goodbye");
}

#[test]
fn a_peer_that_died_restarted_or_closed_the_link_is_noticed_at_once() {
    if !is_isolated() {
        return;
    }
    for (side, fate) in [0, 1].into_iter().flat_map(|side| [0, 1, 2].map(|fate| (side, fate))) {
        let (mut peers, mut links) = pair("");
        peers.rotate_left(side);
        links.rotate_left(side);
        let [mut ours, mut theirs] = peers;
        theirs.tcp.write(links[1], b"last words", &[], false);
        reset(&mut theirs, links[1]);
        theirs.tcp.close(links[1]);
        let (address, start) = (theirs.address().to_string(), Instant::now());
        let mut theirs =
            (fate == 0).then_some(theirs).or_else(|| (fate == 1).then(|| Peer::at(&address)));
        for_a_while(5, || _ = (ours.upkeep(), theirs.as_mut().map(Peer::upkeep)));
        assert!(ours.record.closed.is_empty(), "it ended with input undelivered");
        until(|| (theirs.as_mut().map(Peer::upkeep), !ours.poll().closed.is_empty()).1);
        assert!(start.elapsed() < Duration::from_secs(5), "it waited for a timeout");
        assert_eq!(ours.record.closed[0].errno(), Errno::ECONNRESET);
        assert_eq!(ours.record.input[&links[0]], b"last words");
    }
}

#[test]
fn a_caller_behind_nat_resumes_and_is_not_awaited_for_ever() {
    let silent = TcpListener::bind("127.0.0.2:0").unwrap();
    let refusing = crate::socket::Socket::bound("127.0.0.2:0".parse().unwrap()).unwrap();
    for address in [silent.local_addr().unwrap(), refusing.local().unwrap()] {
        let (mut hidden, mut server) = (
            Peer::behind(address),
            Peer::open(&info(EndpointType::RDM, "127.0.0.1:0", ""), 120_000),
        );
        let links: [LinkId; 2] = hidden.join(&mut server).into();
        server.tcp.write(links[1], b"reply", &[], false);
        reset(&mut hidden, links[0]);
        for_a_while(10, || assert!(server.poll().closed.is_empty()));
        let mut peers = [hidden, server];
        expect(&mut peers, links, [b"reply", b""]);

        let [mut hidden, mut server] = peers;
        reset(&mut hidden, links[0]);
        drop(hidden);
        assert!(server.poll().closed.is_empty());
        // One long step would look like a stop of this process.
        for step in 1..=50 {
            server
                .tcp
                .upkeep(Instant::now() + step * Duration::from_millis(200), &mut server.record);
        }
        assert_eq!(server.record.closed[0].errno(), Errno::ECONNRESET);
    }
}

#[test]
fn an_idle_link_gives_its_memory_back_and_still_resumes() {
    let (mut peers, links) = pair("");
    peers[0].tcp.write(links[0], b"before", &[], false);
    expect(&mut peers, links, [b"", b"before"]);
    let [a, _] = &mut peers;
    until(|| a.tcp.drained());
    for (seconds, has_memory) in [(2, true), (4, false)] {
        a.tcp.upkeep(Instant::now() + Duration::from_secs(seconds), &mut a.record);
        assert_eq!(a.tcp.link(links[0]).unwrap().has_memory(), has_memory);
    }
    reset(a, links[0]);
    a.tcp.write(links[0], b" and after", &[], false);
    expect(&mut peers, links, [b"", b"before and after"]);
}

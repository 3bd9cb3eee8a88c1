//! Clauses on how links begin and end. The recorder checks the order of all reports meanwhile.

use std::collections::HashSet;
use std::os::fd::AsRawFd;

use weft_transport::LinkId;

use super::bench::{Bench, End};
use crate::Node;

pub fn each_end_learns_the_others_address(bench: &Bench<'_>) {
    let identity = |node: &Node| {
        let transport = &node.transport;
        let upkeep = transport.upkeep_descriptor().map(|fd| fd.as_raw_fd());
        (transport.address(), transport.descriptor().as_raw_fd(), upkeep)
    };
    let (mut a, mut b) = (bench.open(), bench.open());
    let before = (identity(&a), identity(&b));
    assert_ne!(a.transport.address(), b.transport.address());
    assert_ne!(a.transport.is_listening(&b.transport.address()), Some(false));
    let (ours, theirs) = bench.join(&mut a, &mut b);
    assert_eq!(a.record.link(ours).peer, Some(b.transport.address()));
    assert_eq!(b.record.link(theirs).peer, Some(a.transport.address()));
    assert_eq!((a.record.links().len(), b.record.links().len()), (1, 1));
    assert_eq!((identity(&a), identity(&b)), before, "an address or a descriptor changed");
}

pub fn an_endpoint_can_call_itself(bench: &Bench<'_>) {
    let mut node = bench.open();
    let address = node.transport.address();
    let link = node.connect(&address);
    bench.until("the link opens", || {
        bench.poll(&mut node);
        node.record.link(link).is_open()
    });
    let mut end = End { node, link };
    // The bytes may come back on the same link or on a second one.
    let mut arrival = None;
    bench.until("the bytes come back", || {
        end.write_up_to(100_000);
        bench.poll(&mut end.node);
        arrival =
            end.node.record.opened_links().find(|it| it.bytes.len() >= 100_000).map(|it| it.id);
        arrival.is_some()
    });
    end.link = arrival.expect("they came");
    end.assert_received(100_000);
    assert!(end.node.record.opened_links().all(|link| link.peer.as_ref() == Some(&address)));
}

pub fn links_to_several_peers_stay_apart(bench: &Bench<'_>) {
    let mut hub = bench.open();
    let mut spokes: Vec<(LinkId, End)> = Vec::new();
    for index in 0..4 {
        let mut node = bench.open();
        let (ours, link) = if index % 2 == 0 {
            bench.join(&mut hub, &mut node)
        } else {
            let (theirs, ours) = bench.join(&mut node, &mut hub);
            (ours, theirs)
        };
        spokes.push((ours, End { node, link }));
    }
    let len = |index: usize| 30_000 + 1001 * index;
    bench.until("each has its bytes", || {
        bench.poll(&mut hub);
        let mut all_done = true;
        for (index, (ours, spoke)) in spokes.iter_mut().enumerate() {
            if hub.sent(*ours) < len(index) {
                hub.write(*ours, 0, len(index) - hub.sent(*ours));
            }
            spoke.write_up_to(2 * len(index));
            bench.poll(&mut spoke.node);
            all_done &= spoke.received() >= len(index) && hub.received(*ours) >= 2 * len(index);
        }
        all_done
    });
    for (index, (ours, spoke)) in spokes.iter().enumerate() {
        spoke.assert_received(len(index));
        assert!(hub.received(*ours) == 2 * len(index) && hub.is_intact(*ours));
        assert_eq!(hub.record.link(*ours).peer, Some(spoke.node.transport.address()));
    }
}

pub fn link_numbers_are_used_again(bench: &Bench<'_>) {
    const ROUNDS: usize = 12;
    let (mut a, mut b) = bench.pair();
    for round in 0..ROUNDS {
        bench.exchange(&mut a, &mut b, 100 + round);
        let closer = if round % 2 == 0 { &mut a } else { &mut b };
        closer.node.close(closer.link);
        bench.run("both ends close", (&mut a, &mut b), |a, b| a.has_closed() && b.has_closed());
        (a.link, b.link) = bench.join(&mut a.node, &mut b.node);
    }
    for end in [a, b] {
        let numbers: HashSet<_> = end.node.record.links().iter().map(|link| link.id).collect();
        assert!(numbers.len() < ROUNDS, "the numbers only grow: {numbers:?}");
    }
}

pub fn crossing_calls_leave_a_link_each_way(bench: &Bench<'_>) {
    for head_start in 0..4 {
        let mut nodes = [bench.open(), bench.open()];
        let addresses = nodes.each_ref().map(|node| node.transport.address());
        let calls = [0, 1].map(|side| nodes[side].connect(&addresses[1 - side]));
        (0..head_start).for_each(|_| bench.poll(&mut nodes[head_start % 2]));
        bench.until("both calls are settled", || {
            nodes.iter_mut().for_each(|node| bench.poll(node));
            nodes.iter().zip(calls).all(|(node, call)| {
                let call = node.record.link(call);
                (call.peer.is_some() || call.closed.is_some())
                    && node.record.opened_links().len() > 0
            })
        });
        // The engine sends on the link that opened first.
        let mut ends = nodes.map(|node| {
            let link = node.record.opened_links().next().expect("one has opened").id;
            End { node, link }
        });
        let total =
            |end: &End| end.node.record.links().iter().map(|it| it.bytes.len()).sum::<usize>();
        let [a, b] = &mut ends;
        bench.run("bytes have gone both ways", (a, b), |a, b| {
            a.write_up_to(20_000);
            b.write_up_to(20_000);
            total(a) >= 20_000 && total(b) >= 20_000
        });
        for end in ends {
            assert_eq!(total(&end), 20_000);
            assert!(end.node.record.links().iter().all(|link| end.node.is_intact(link.id)));
        }
    }
}

pub fn a_call_can_be_closed_before_it_opens(bench: &Bench<'_>) {
    let (mut a, mut b) = (bench.open(), bench.open());
    let call = a.connect(&b.transport.address());
    a.close(call);
    bench.until("the call closes", || {
        bench.poll(&mut a);
        bench.poll(&mut b);
        a.cause(call).is_some()
    });
    bench.for_a_while(|| [&mut a, &mut b].into_iter().for_each(|node| bench.poll(node)));
    let (ours, theirs) = bench.join(&mut a, &mut b);
    bench.exchange(&mut End { node: a, link: ours }, &mut End { node: b, link: theirs }, 100);
}

/// Some transports learn that a peer is gone only by sending to it.
fn write_until_closed(bench: &Bench<'_>, end: &mut End, mut meanwhile: impl FnMut()) {
    bench.until("the link closes", || {
        end.node.write(end.link, 8, 0);
        bench.poll(&mut end.node);
        meanwhile();
        end.has_closed()
    });
}

pub fn a_dropped_peer_ends_its_links(bench: &Bench<'_>) {
    for caller_stays in [true, false] {
        let (mut a, mut b) = bench.pair();
        bench.exchange(&mut a, &mut b, 100);
        let (mut stays, leaves) = if caller_stays { (a, b) } else { (b, a) };
        drop(leaves);
        write_until_closed(bench, &mut stays, || ());
        bench.for_a_while(|| bench.poll(&mut stays.node));
        stays.assert_received(100);
    }
}

pub fn a_late_starter_is_reached(bench: &Bench<'_>) {
    let Some(reopen) = bench.reopener() else { return };
    let mut a = bench.open();
    let address = bench.open().transport.address();
    assert_ne!(a.transport.is_listening(&address), Some(true));
    let call = a.connect(&address);
    bench.for_a_while(|| bench.poll(&mut a));
    assert!(a.record.link(call).peer.is_none(), "a link opened to nobody");
    let mut b = reopen(&address);
    bench.until("the link opens at both ends", || {
        bench.poll(&mut a);
        bench.poll(&mut b);
        assert_eq!(a.cause(call), None, "the call was given up");
        a.record.link(call).is_open() && b.record.opened_links().len() > 0
    });
    let link = b.record.links()[0].id;
    bench.exchange(&mut End { node: a, link: call }, &mut End { node: b, link }, 100);
}

pub fn a_restarted_peer_gets_a_new_link(bench: &Bench<'_>) {
    let Some(reopen) = bench.reopener() else { return };
    let (mut a, mut b) = bench.pair();
    bench.exchange(&mut a, &mut b, 100);
    let address = b.node.transport.address();
    drop(b);
    let mut node = reopen(&address);
    write_until_closed(bench, &mut a, || bench.poll(&mut node));
    let heard = node.record.links().iter().any(|link| !link.bytes.is_empty());
    assert!(!heard, "bytes for one incarnation reached the next");
    let (ours, link) = bench.join(&mut a.node, &mut node);
    a.link = ours;
    bench.exchange(&mut a, &mut End { node, link }, 100);
}

pub fn callers_wait_until_they_are_admitted(bench: &Bench<'_>) {
    if !bench.demands_admission() {
        return bench.skip("the transport is not said to hold callers back");
    }
    let (mut a, mut b, mut c) = (bench.open(), bench.open(), bench.open());
    b.transport.admit_callers(false);
    let link = a.connect(&b.transport.address());
    bench.for_a_while(|| [&mut a, &mut b].into_iter().for_each(|node| bench.poll(node)));
    assert!(b.record.links().is_empty(), "a caller was admitted");
    assert!(a.record.link(link).peer.is_none(), "the link opened at its caller");
    assert_eq!(a.cause(link), None, "the call failed");
    bench.join(&mut b, &mut c);

    b.transport.admit_callers(true);
    bench.until("the caller is admitted", || {
        [&mut a, &mut b].into_iter().for_each(|node| bench.poll(node));
        a.record.link(link).is_open() && b.record.opened_links().len() == 2
    });
}

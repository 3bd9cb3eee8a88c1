//! Clauses on the bytes of a link.

use weft_transport::{LinkId, Transport, Written};

use super::bench::{Bench, End};
use crate::Landings;

/// The lengths of heads and of bodies. Their counts have no common factor, so all pairs occur.
const HEADS: [usize; 5] = [16, 24, 0, 1, 200];
const BODIES: [usize; 14] = [0, 8, 1, 32, 41, 255, 1400, 4096, 8, 8192, 16_385, 0, 65_536, 300_000];

type Write = fn(&mut dyn Transport, LinkId, &[u8], &[u8], bool) -> Written;

const PLAIN: Write = |transport, link, head, body, more| transport.write(link, head, body, more);

/// Both ends write frames of all sizes, some in bursts, and go on wherever a write was cut short.
fn stream(bench: &Bench<'_>, a: &mut End, b: &mut End, frames: usize, write: Write) {
    // For each end: the next frame, and how much of it has been taken.
    let mut places = [(0, 0), (3, 0)];
    bench.run("all frames have arrived", (a, b), |a, b| {
        for (end, (frame, taken)) in [&mut *a, &mut *b].into_iter().zip(&mut places) {
            let mut more = false;
            while *frame < frames {
                let (head, body) = (HEADS[*frame % HEADS.len()], BODIES[*frame % BODIES.len()]);
                let (link, left) = (end.link, head + body - *taken);
                let head = head.saturating_sub(*taken);
                more = *frame % 3 != 0;
                let call = |to: &mut _, head: &_, body: &_| write(to, link, head, body, more);
                let now_taken = end.node.write_with(link, head, left - head, call).taken;
                if now_taken < left {
                    *taken += now_taken;
                    break;
                }
                (*frame, *taken) = (*frame + 1, 0);
            }
            if more {
                end.node.transport.flush();
            }
        }
        places.iter().all(|&(frame, _)| frame >= frames)
            && a.received() >= b.sent()
            && b.received() >= a.sent()
    });
    a.assert_received(b.sent());
    b.assert_received(a.sent());
}

pub fn bytes_arrive_in_order_both_ways(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    stream(bench, &mut a, &mut b, 2 * HEADS.len() * BODIES.len(), PLAIN);
}

pub fn shared_bodies_arrive(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    let shared: Write = |to, link, head, body, more| to.write_shared(link, head, body.into(), more);
    stream(bench, &mut a, &mut b, HEADS.len() * BODIES.len(), shared);
}

pub fn landings_and_pauses_change_nothing(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    for (ours, theirs, pauses) in [
        (Landings::Plain(1 << 20), Landings::Shared(1 << 20), false),
        (Landings::Shared(3001), Landings::Plain(3001), false),
        (Landings::Never, Landings::Plain(70_000), true),
    ] {
        (a.node.record.landings, b.node.record.landings) = (ours, theirs);
        (a.node.record.pauses, b.node.record.pauses) = (pauses, pauses);
        stream(bench, &mut a, &mut b, 2 * BODIES.len(), PLAIN);
    }
    (a.node.record.landings, b.node.record.landings) = (Landings::Plain(1), Landings::Shared(1));
    bench.exchange(&mut a, &mut b, 300);
}

pub fn a_receiver_that_does_not_read_stops_its_sender(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    bench.fill(&mut a);
    assert!(a.sent() > 0, "an open link took nothing");
    bench.exchange(&mut a, &mut b, 200_000);
}

pub fn upkeep_accepts_and_sends_but_delivers_no_bytes(bench: &Bench<'_>) {
    let (mut a, mut b) = (bench.open(), bench.open());
    let link = a.connect(&b.transport.address());
    bench.until("an absent application's link opens", || {
        bench.poll(&mut a);
        b.upkeep(bench.now());
        a.record.link(link).is_open()
    });
    let mut a = End { node: a, link };
    bench.until("a burst is taken", || {
        (0..10).for_each(|_| _ = a.node.write(link, 16, 8));
        a.node.upkeep(bench.now());
        b.upkeep(bench.now());
        a.sent() > 0
    });
    // The recorder panics if bytes come now.
    bench.for_a_while(|| [&mut a.node, &mut b].into_iter().for_each(|it| it.upkeep(bench.now())));
    bench.until("the bytes arrive with no poll by their sender", || {
        a.node.upkeep(bench.now());
        bench.poll(&mut b);
        b.record.links().first().is_some_and(|link| link.bytes.len() >= a.sent())
    });
    End { link: b.record.links()[0].id, node: b }.assert_received(a.sent());
}

pub fn a_close_comes_after_the_bytes_before_it(bench: &Bench<'_>) {
    for (is_full, caller_closes) in [(false, true), (false, false), (true, true)] {
        let (a, b) = bench.pair();
        let (mut closer, mut reader) = if caller_closes { (a, b) } else { (b, a) };
        bench.run("bytes are taken", (&mut closer, &mut reader), |it, _| it.write_up_to(1000));
        if is_full {
            bench.fill(&mut closer);
        }
        closer.node.close(closer.link);
        // Upkeep cannot deliver the bytes, so it must not report the end either.
        bench.for_a_while(|| {
            bench.poll(&mut closer.node);
            reader.node.upkeep(bench.now());
        });
        let ends = (&mut closer, &mut reader);
        bench.run("both ends close", ends, |a, b| a.has_closed() && b.has_closed());
        reader.assert_received(closer.sent());
        // The recorder panics at any report after `closed`.
        bench.for_a_while(|| {
            [&mut closer, &mut reader].into_iter().for_each(|it| bench.poll(&mut it.node))
        });
    }
}

pub fn nothing_is_received_after_close(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    bench.exchange(&mut a, &mut b, 100);
    bench.for_a_while(|| {
        b.write_up_to(5000);
        bench.poll(&mut b.node);
    });
    a.node.close(a.link);
    bench.run("both ends close", (&mut a, &mut b), |a, b| a.has_closed() && b.has_closed());
    a.assert_received(100);
}

pub fn drained_bytes_need_no_sender(bench: &Bench<'_>) {
    for is_dropped in [false, true] {
        let (mut a, mut b) = bench.pair();
        bench.run("bytes are taken", (&mut a, &mut b), |a, _| a.write_up_to(3000));
        bench.until("the sender is drained", || {
            a.node.transport.drained() || {
                bench.poll(&mut a.node);
                b.node.upkeep(bench.now());
                false
            }
        });
        let _sender = (!is_dropped).then_some(a);
        bench.until("the bytes arrive", || {
            bench.poll(&mut b.node);
            b.received() >= 3000 || b.has_closed()
        });
        b.assert_received(3000);
    }
}

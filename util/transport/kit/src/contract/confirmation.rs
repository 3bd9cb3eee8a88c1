//! Clauses on which bytes would outlive their sender.

use super::bench::Bench;

pub fn confirmed_bytes_need_no_sender(bench: &Bench<'_>) {
    for is_full in [false, true] {
        let (mut a, mut b) = bench.pair();
        bench.run("bytes are taken", (&mut a, &mut b), |a, _| a.write_up_to(100));
        bench.until("the first bytes are confirmed", || {
            bench.poll(&mut a.node);
            b.node.upkeep(bench.now());
            a.confirmed() == 100
        });
        if is_full {
            bench.fill(&mut a);
        }
        (0..50).for_each(|_| _ = a.node.write(a.link, 16, 8));
        // The sender is never called again.
        bench.until("the confirmed bytes arrive", || {
            bench.poll(&mut b.node);
            b.received() >= a.confirmed()
        });
        assert!(b.node.is_intact(b.link), "bytes were changed or reordered");
    }
}

pub fn parting_confirms_what_the_peer_has_taken_in(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    bench.fill(&mut a);
    a.node.transport.part();
    bench.run("all bytes are confirmed", (&mut a, &mut b), |a, _| a.confirmed() == a.sent());
    let sent = a.sent();
    drop(a);
    bench.until("the link ends", || {
        bench.poll(&mut b.node);
        b.has_closed()
    });
    b.assert_received(sent);
}

pub fn bytes_that_arrived_are_confirmed_before_the_end(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    bench.run("bytes are taken", (&mut a, &mut b), |a, _| a.write_up_to(3000));
    // The sender is called only as far as its bytes need that.
    bench.until("the bytes arrive", || {
        a.node.transport.flush();
        bench.poll(&mut b.node);
        b.received() == 3000 || {
            a.node.upkeep_if_due(bench.now());
            false
        }
    });
    b.node.close(b.link);
    bench.run("both ends close", (&mut a, &mut b), |a, b| a.has_closed() && b.has_closed());
    assert_eq!(a.confirmed(), 3000, "bytes that arrived are given as lost");
}

//! Clauses on `arm` and the descriptor.

use super::bench::{Bench, End};
use crate::{Node, is_readable};

/// An application that blocks: it polls only when `arm` or the descriptor tells it to.
#[derive(Default)]
struct Sleeper {
    is_armed: bool,
}

impl Sleeper {
    /// Says whether it polled.
    fn step(&mut self, bench: &Bench<'_>, node: &mut Node) -> bool {
        let mut has_work = self.is_armed && is_readable(node.transport.descriptor());
        // The engine arms again after an upkeep.
        if !has_work && (node.upkeep_if_due(bench.now()) || !self.is_armed) {
            self.is_armed = node.transport.arm();
            has_work = !self.is_armed;
        }
        if has_work {
            node.progress();
            self.is_armed = false;
        }
        has_work
    }

    /// Steps until it has had nothing to wake for several times in a row.
    #[track_caller]
    fn fall_asleep(&mut self, bench: &Bench<'_>, node: &mut Node, mut meanwhile: impl FnMut()) {
        let mut quiet = 0;
        bench.until("the endpoint can sleep", || {
            meanwhile();
            quiet = if self.step(bench, node) { 0 } else { quiet + 1 };
            quiet == 5
        });
    }
}

pub fn an_idle_transport_lets_its_owner_sleep(bench: &Bench<'_>) {
    Sleeper::default().fall_asleep(bench, &mut bench.open(), || ());
    let (mut a, mut b) = bench.pair();
    bench.exchange(&mut a, &mut b, 100_000);
    Sleeper::default().fall_asleep(bench, &mut a.node, || bench.poll(&mut b.node));
}

pub fn calls_bytes_and_closes_wake_a_sleeper(bench: &Bench<'_>) {
    let (mut a, mut b, mut sleeper) = (bench.open(), bench.open(), Sleeper::default());
    sleeper.fall_asleep(bench, &mut b, || ());
    let link = a.connect(&b.transport.address());
    bench.until("a call wakes the sleeper", || {
        bench.poll(&mut a);
        sleeper.step(bench, &mut b);
        a.record.link(link).is_open() && b.record.opened_links().len() > 0
    });
    let (mut a, mut b) = (End { node: a, link }, End { link: b.record.links()[0].id, node: b });
    for total in [1, 100, 200_000, 200_001] {
        sleeper.fall_asleep(bench, &mut b.node, || bench.poll(&mut a.node));
        bench.until("bytes wake the sleeper", || {
            a.write_up_to(total);
            bench.poll(&mut a.node);
            sleeper.step(bench, &mut b.node);
            b.received() >= total
        });
        b.assert_received(total);
    }
    sleeper.fall_asleep(bench, &mut b.node, || bench.poll(&mut a.node));
    a.node.close(a.link);
    bench.until("a close wakes the sleeper", || {
        bench.poll(&mut a.node);
        sleeper.step(bench, &mut b.node);
        b.has_closed()
    });
}

pub fn room_wakes_a_sleeper(bench: &Bench<'_>) {
    let (mut a, mut b) = bench.pair();
    bench.fill(&mut a);
    let (total, mut sleeper) = (a.sent() + (1 << 20), Sleeper::default());
    a.write_up_to(total);
    sleeper.fall_asleep(bench, &mut a.node, || ());
    let mut has_woken = true;
    bench.until("room wakes the sleeper", || {
        // The engine writes after a poll, and goes on until a write is cut short.
        while has_woken && a.sent() < total && a.write_up_to(total) {
            sleeper.is_armed = false;
        }
        sleeper.is_armed &= !has_woken;
        has_woken = sleeper.step(bench, &mut a.node);
        bench.poll(&mut b.node);
        b.received() >= total
    });
    b.assert_received(total);
}

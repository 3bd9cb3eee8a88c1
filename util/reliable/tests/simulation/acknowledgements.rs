//! What the usual patterns of traffic cost, in datagrams and in time, since each send completes on
//! its acknowledgement.

use weft_api::Flags;
use weft_reliable::Nanos;

use crate::host::{Host, Setup, run, start};
use crate::network::{DELAY, MICROSECOND, MILLISECOND, Net, SECOND, calm};

const ROUND_TRIP: Nanos = 2 * DELAY;

struct Pair {
    net: Net,
    hosts: Vec<Host>,
}

impl Pair {
    /// Two hosts with a link that is at rest.
    fn new() -> Self {
        let net = calm();
        let hosts = start(&net, 2, &Setup { datagram: 8972, window: 1 << 20, ..Setup::default() });
        let mut pair = Self { net, hosts };
        pair.send(0, 1, 20_000);
        pair.finish(&[0, 1]);
        run(&pair.net, &mut pair.hosts, MILLISECOND, |_| false);
        pair
    }

    /// Posts sends, and their receives.
    fn send(&mut self, from: u8, count: usize, len: usize) {
        for _ in 0..count {
            self.hosts[1 - from as usize].receive(from, len);
            self.hosts[from as usize].send(1 - from, vec![1; len], Flags::empty()).unwrap();
        }
    }

    /// Runs until these hosts have nothing outstanding.
    fn finish(&mut self, which: &[usize]) {
        let done = |hosts: &[Host]| which.iter().all(|&host| hosts[host].pending() == 0);
        assert!(run(&self.net, &mut self.hosts, SECOND, done));
    }

    fn ping_pong(&mut self) {
        for from in [0, 1] {
            self.send(from, 1, 8);
            self.finish(&[1 - from as usize]);
        }
    }

    /// The datagrams and whole microseconds that this takes.
    fn cost(&mut self, action: impl FnOnce(&mut Self)) -> (usize, Nanos) {
        let begun = self.net.world().now;
        self.net.world().tap = Some(Vec::new());
        action(self);
        let world = &mut *self.net.world();
        (world.tap.take().unwrap().len(), (world.now - begun) / MICROSECOND * MICROSECOND)
    }

    /// The cost of each round after the first few, which must all be the same.
    fn steady_cost(&mut self, round: impl Fn(&mut Self)) -> (usize, Nanos) {
        (0..5).for_each(|_| round(self));
        let costs: Vec<_> = (0..10).map(|_| self.cost(&round)).collect();
        assert!(costs.iter().all(|cost| *cost == costs[0]), "{costs:?}");
        costs[0]
    }
}

fn send_and_wait(pair: &mut Pair) {
    pair.send(0, 1, 8);
    pair.finish(&[0]);
}

#[test]
fn a_lone_send_completes_in_a_round_trip() {
    let mut pair = Pair::new();
    assert_eq!(pair.cost(send_and_wait).1, ROUND_TRIP);
    assert_eq!(pair.steady_cost(send_and_wait), (2, ROUND_TRIP));
}

#[test]
fn a_reply_carries_the_acknowledgement() {
    assert_eq!(Pair::new().steady_cost(Pair::ping_pong), (2, ROUND_TRIP));
}

#[test]
fn a_reply_that_stays_out_is_waited_for_briefly_and_once() {
    let mut pair = Pair::new();
    pair.steady_cost(Pair::ping_pong);
    assert_eq!(pair.cost(send_and_wait), (2, ROUND_TRIP + 25 * MICROSECOND));
    assert_eq!(pair.cost(send_and_wait), (2, ROUND_TRIP));
}

#[test]
fn a_window_of_sends_draws_at_most_one_report() {
    let answered = |pair: &mut Pair| {
        pair.send(0, 64, 8);
        pair.finish(&[1]);
        pair.send(1, 1, 4);
        pair.finish(&[0]);
    };
    let unanswered = |pair: &mut Pair| {
        pair.send(0, 64, 8);
        pair.finish(&[0]);
    };
    // The first message, the other 63, and the answer or the report.
    assert_eq!(Pair::new().steady_cost(answered), (3, ROUND_TRIP));
    assert_eq!(Pair::new().steady_cost(unanswered), (3, ROUND_TRIP));
}

#[test]
fn sends_with_a_poll_after_each_draw_a_report_when_they_pause() {
    let stream = |pair: &mut Pair| {
        for _ in 0..16 {
            pair.send(0, 1, 8);
            run(&pair.net, &mut pair.hosts, 3 * MICROSECOND, |_| false);
        }
        pair.finish(&[0]);
    };
    // The first is taken for a lone send.
    let time = 15 * 3 * MICROSECOND + ROUND_TRIP + 8 * MICROSECOND;
    assert_eq!(Pair::new().steady_cost(stream), (16 + 2, time));
}

#[test]
fn peers_that_both_send_and_wait_do_not_wait_for_replies() {
    let exchange = |pair: &mut Pair| {
        [0, 1].into_iter().for_each(|from| pair.send(from, 1, 8));
        pair.finish(&[0, 1]);
    };
    assert_eq!(Pair::new().steady_cost(exchange), (4, ROUND_TRIP));
}

#[test]
fn injects_ask_for_no_report_and_a_send_after_them_does() {
    let mut pair = Pair::new();
    let injects = |pair: &mut Pair| {
        for _ in 0..10 {
            pair.hosts[1].receive(0, 8);
            pair.hosts[0].inject(1, &[1; 8]).unwrap();
            pair.finish(&[1]);
        }
    };
    // One report in 200 µs.
    injects(&mut pair);
    let (datagrams, _) = pair.cost(|pair| (0..10).for_each(|_| injects(pair)));
    assert!(datagrams <= 110, "{datagrams}");
    assert_eq!(pair.cost(send_and_wait).1, ROUND_TRIP);
}

#[test]
fn a_receiver_that_leaves_after_a_few_replies_soon_stops_keeping_its_peer_waiting() {
    let mut pair = Pair::new();
    let stalls = (0..12).map(|_| {
        (0..4).for_each(|_| pair.ping_pong());
        pair.send(0, 1, 8);
        pair.finish(&[1]);
        // Its service thread steps in only after this.
        pair.hosts[1].set_stopped(true);
        run(&pair.net, &mut pair.hosts, 8 * MILLISECOND, |_| false);
        let is_stalled = pair.hosts[0].pending() > 0;
        pair.hosts[1].set_stopped(false);
        pair.finish(&[0]);
        is_stalled
    });
    assert!(stalls.filter(|&is_stalled| is_stalled).count() <= 2);
}

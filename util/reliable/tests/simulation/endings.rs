//! What the transport confirms and delivers when links end, and whom it lets in.

use std::cell::RefCell;

use weft_api::Errno;
use weft_reliable::{Nanos, ReliableTransport};
use weft_transport::{Intercept, LinkId, Relay, Transport};
use weft_transport_kit::Node;

use crate::host::Setup;
use crate::network::{DELAY, MILLISECOND, Net, Parcel, Plug, SECOND, calm};

pub type End = Node<ReliableTransport<Plug>>;

/// Each side's first link.
pub const LINK: LinkId = LinkId(0);

fn open(net: &Net, number: u8) -> End {
    Node::new(Box::new(Setup::default().transport(net, number)))
}

/// Lets time pass, in which only these are polled.
pub fn wait(net: &Net, ends: &mut [&mut End], span: Nanos) {
    let limit = net.world().now + span;
    (0..2).for_each(|host| net.world().cancel_alarm(host));
    loop {
        for end in ends.iter_mut() {
            end.progress();
            end.transport.arm();
        }
        if net.world().now >= limit {
            return;
        }
        net.world().advance(limit);
    }
}

fn linked(net: &Net) -> (End, End) {
    let (mut a, mut b) = (open(net, 0), open(net, 1));
    a.connect(&[1]);
    wait(net, &mut [&mut a, &mut b], MILLISECOND);
    (a, b)
}

/// How the link ended, and how many bytes were given as lost.
pub fn ending(end: &End) -> (Option<Errno>, Option<usize>) {
    (end.cause(LINK).map(|cause| cause.errno()), end.record.link(LINK).unconfirmed)
}

/// `b` receives 100 bytes, and its acknowledgement is lost.
fn lose_a_report(net: &Net, a: &mut End, b: &mut End) {
    a.write(LINK, 16, 84);
    net.world().weather.loss = 100;
    wait(net, &mut [b], DELAY);
    net.world().weather.loss = 0;
    assert_eq!(b.received(LINK), 100);
}

#[test]
fn a_receiver_acknowledges_again_when_it_exits_or_closes() {
    for exits in [false, true] {
        let net = calm();
        net.world().weather.tells_unreachable = true;
        let (mut a, mut b) = linked(&net);
        lose_a_report(&net, &mut a, &mut b);
        if exits {
            b.transport.part();
            b.transport.below().pull();
        }
        drop(b);
        wait(&net, &mut [&mut a], DELAY);
        assert_eq!(ending(&a), ((!exits).then_some(Errno::ECONNRESET), Some(0)));
    }
}

#[test]
fn a_link_that_is_gone_still_says_what_had_arrived() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    lose_a_report(&net, &mut a, &mut b);
    net.world().weather.loss = 100;
    b.close(LINK);
    b.progress();
    net.world().weather.loss = 0;
    a.write(LINK, 8, 0);
    wait(&net, &mut [&mut a, &mut b], 10 * MILLISECOND);
    assert_eq!(ending(&a), (Some(Errno::ECONNRESET), Some(8)));
}

#[test]
fn a_closed_link_acknowledges_nothing_that_it_drops() {
    for both_close in [false, true] {
        let net = calm();
        let (mut a, mut b) = linked(&net);
        let routes = net.world().routes;
        a.write(LINK, 16, 84);
        b.write(LINK, 8, 0);
        b.close(LINK);
        if both_close {
            a.close(LINK);
        }
        wait(&net, &mut [&mut a, &mut b], 10 * MILLISECOND);
        assert_eq!((ending(&a).1, b.received(LINK)), (Some(100), 0));
        assert_eq!(a.received(LINK), if both_close { 0 } else { 8 });
        assert_eq!(net.world().routes, routes - 2, "a side waits for ever");
    }
}

/// The links that reports name, in their order.
#[derive(Default)]
struct Order(RefCell<Vec<LinkId>>);

impl Intercept for &Order {
    fn rename(&self, link: LinkId) -> LinkId {
        self.0.borrow_mut().push(link);
        link
    }
}

#[test]
fn acknowledged_bytes_outlive_their_link_and_go_before_its_successors() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    a.write(LINK, 16, 84);
    wait(&net, &mut [&mut a], DELAY);
    b.upkeep(std::time::Instant::now());
    wait(&net, &mut [&mut a], DELAY);
    assert_eq!(ending(&a), (None, Some(0)));

    // The receiver sits in a debugger.
    wait(&net, &mut [&mut a], 200 * SECOND);
    assert_eq!(ending(&a), (Some(Errno::EHOSTUNREACH), Some(0)));
    a.connect(&[1]);
    while !a.record.link(LINK).is_open() {
        wait(&net, &mut [&mut a], DELAY);
        b.upkeep(std::time::Instant::now());
    }
    a.write(LINK, 8, 0);
    wait(&net, &mut [&mut a], DELAY);
    let order = Order::default();
    b.transport.progress(&mut Relay { sink: &mut b.record, intercept: &order });
    assert_eq!(order.0.borrow()[..2], [LINK, LinkId(1)]);
    assert_eq!(b.received(LinkId(1)), 8);
    assert_eq!((b.received(LINK), ending(&b).0), (100, Some(Errno::ECONNRESET)));
}

#[test]
fn a_closed_port_ends_an_open_link_but_no_call() {
    let net = calm();
    net.world().weather.tells_unreachable = true;
    let mut a = open(&net, 0);
    a.connect(&[1]);
    wait(&net, &mut [&mut a], 10 * SECOND);
    let mut b = open(&net, 1);
    wait(&net, &mut [&mut a, &mut b], SECOND);

    // A quote counts only with the whole handle.
    net.world().tap = Some(Vec::new());
    a.write(LINK, 8, 0);
    let (_, sent) = net.world().tap.take().unwrap().remove(0);
    for at in 0..12 {
        let mut quote = sent.clone();
        quote[at] ^= 0x40;
        net.world().post(0, Parcel::Unreachable(quote));
        net.world().post(0, Parcel::Unreachable(sent[..at].to_vec()));
    }
    wait(&net, &mut [&mut a, &mut b], MILLISECOND);
    assert_eq!(ending(&a), (None, Some(0)));

    b.transport.below().pull();
    a.write(LINK, 8, 0);
    wait(&net, &mut [&mut a], 2 * DELAY);
    assert_eq!(ending(&a), (Some(Errno::ECONNRESET), Some(8)));
}

#[test]
fn a_caller_that_is_held_back_waits_beyond_the_timeout() {
    // From the hello on, and from the proof on.
    for head_start in [0, DELAY] {
        let net = calm();
        let (mut a, mut b) = (open(&net, 0), open(&net, 1));
        a.connect(&[1]);
        wait(&net, &mut [&mut a, &mut b], head_start);
        b.transport.admit_callers(false);
        wait(&net, &mut [&mut a, &mut b], 300 * SECOND);
        assert!(ending(&a) == (None, None) && b.record.links().is_empty());
        b.transport.admit_callers(true);
        wait(&net, &mut [&mut a, &mut b], SECOND);
        assert!(a.record.link(LINK).is_open() && b.record.link(LINK).is_open());
    }
}

#[test]
fn time_for_which_this_side_was_stopped_counts_against_nobody() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    net.world().weather.loss = 100;
    a.write(LINK, 8, 0);
    wait(&net, &mut [&mut a, &mut b], SECOND);
    net.world().weather.loss = 0;
    wait(&net, &mut [], 3600 * SECOND);
    wait(&net, &mut [&mut a, &mut b], SECOND);
    assert_eq!((ending(&a), b.received(LINK)), ((None, Some(0)), 8));
}

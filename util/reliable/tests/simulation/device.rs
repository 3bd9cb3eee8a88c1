//! Links over a device that is reliable itself.

use weft_api::Errno;
use weft_reliable::{Datagrams, Delivery};
use weft_transport::{LinkId, Transport};
use weft_transport_kit::Node;

use crate::endings::{End, LINK, ending, wait};
use crate::host::Setup;
use crate::network::{DELAY, MILLISECOND, Net, Parcel, SECOND, calm};

const WINDOW: usize = 64 << 10;

fn linked(net: &Net) -> (End, End) {
    let setup = Setup { delivery: Delivery::Unordered, window: WINDOW, ..Setup::default() };
    let [mut a, mut b] = [0, 1].map(|host| Node::new(Box::new(setup.transport(net, host))));
    a.connect(&[1]);
    wait(net, &mut [&mut a, &mut b], MILLISECOND);
    (a, b)
}

#[test]
fn a_write_is_one_packet_that_only_the_device_confirms() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    net.world().tap = Some(Vec::new());
    net.world().weather.jitter = MILLISECOND;
    (0..100).for_each(|_| _ = a.write(LINK, 16, 84));
    wait(&net, &mut [&mut a], 3 * MILLISECOND);
    assert_eq!(ending(&a), (None, Some(0)));
    wait(&net, &mut [&mut a, &mut b], SECOND / 2);
    assert_eq!((b.received(LINK), net.world().tap.take().unwrap().len()), (10_000, 100));
}

#[test]
fn a_receiver_that_reads_nothing_gets_one_window() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    assert_eq!(a.transport.write(LINK, &[], &[0; 2 * WINDOW], false).taken, WINDOW);
    wait(&net, &mut [&mut a], SECOND);
    assert_eq!(a.transport.write(LINK, &[], &[0], false).taken, 0);
    wait(&net, &mut [&mut b, &mut a], 0);
    wait(&net, &mut [&mut a], 2 * DELAY);
    assert!(a.transport.write(LINK, &[], &[0; WINDOW], false).taken >= WINDOW / 2);
}

#[test]
fn the_devices_word_ends_a_link_at_once() {
    for (is_told, errno) in [(true, Errno::ECONNRESET), (false, Errno::EHOSTUNREACH)] {
        let net = calm();
        net.world().weather.tells_unreachable = is_told;
        let (mut a, mut b) = linked(&net);
        b.transport.below().pull();
        a.write(LINK, 8, 0);
        wait(&net, &mut [&mut a], 3 * DELAY);
        assert_eq!(ending(&a), (Some(errno), Some(8)));
    }
}

#[test]
fn what_the_device_delivered_to_a_link_that_was_given_up_is_reported_as_lost() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    net.world().weather.loss = 100;
    b.write(LINK, 8, 0);
    wait(&net, &mut [&mut b], MILLISECOND);
    net.world().weather.loss = 0;
    a.write(LINK, 8, 0);
    wait(&net, &mut [&mut a, &mut b], 2 * SECOND);
    assert_eq!(ending(&a), (Some(Errno::ECONNRESET), Some(8)));
}

#[test]
fn an_idle_link_lives_while_the_peers_process_answers() {
    for (is_dead, span) in [(true, 31), (false, 151)] {
        let net = calm();
        let (mut a, mut b) = linked(&net);
        wait(&net, &mut [&mut a, &mut b], 3600 * SECOND);
        assert_eq!(ending(&a).0, None);
        if is_dead {
            b.transport.below().pull();
        }
        wait(&net, &mut [&mut a], span * SECOND);
        assert_eq!(ending(&a).0, Some(Errno::EHOSTUNREACH));
    }
}

#[test]
fn a_lease_counts_from_when_it_was_asked_for() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    assert_eq!(b.transport.rely_on_lease(LINK), Some(true));
    wait(&net, &mut [&mut a, &mut b], 10 * SECOND);
    assert_eq!(b.transport.rely_on_lease(LINK), Some(false));
    // The answer waits while `b` is stopped, and is old when it is read.
    b.progress();
    wait(&net, &mut [&mut a], 10 * SECOND);
    b.progress();
    assert_eq!(b.transport.rely_on_lease(LINK), Some(false));
    wait(&net, &mut [&mut a, &mut b], MILLISECOND);
    assert_eq!(b.transport.rely_on_lease(LINK), Some(true));
}

#[test]
fn a_close_can_outwait_the_lease() {
    let net = calm();
    let (mut a, _b) = linked(&net);
    a.transport.note_offer(LINK);
    a.transport.outwait_lease(LINK);
    a.transport.close(LINK);
    wait(&net, &mut [&mut a], 4 * SECOND);
    assert_eq!(ending(&a).0, None);
    wait(&net, &mut [&mut a], 2 * SECOND);
    assert!(ending(&a).0.is_some());
}

#[test]
fn a_sender_that_gives_up_unheard_outwaits_the_lease() {
    let net = calm();
    let (mut a, mut b) = linked(&net);
    a.transport.note_offer(LINK);
    net.world().weather.loss = 100;
    a.write(LINK, 8, 0);
    while b.transport.rely_on_lease(LINK) == Some(true) {
        assert_eq!(ending(&a).0, None);
        wait(&net, &mut [&mut a], 100 * MILLISECOND);
    }
    wait(&net, &mut [&mut a], 2 * SECOND);
    assert_eq!(ending(&a).0, Some(Errno::EHOSTUNREACH));
}

fn write_with_data(net: &Net, (from, to): (u8, u8), data: u32) {
    let world = &mut *net.world();
    world.post(to, Parcel::Written { from, data });
    let arrival = world.now + DELAY;
    while world.now < arrival {
        world.advance(arrival);
    }
}

#[test]
fn immediate_data_outlives_the_link_that_it_waited_on() {
    for closed in [0, 1] {
        let net = calm();
        let (mut a, mut b) = linked(&net);
        b.connect(&[0]);
        wait(&net, &mut [&mut a, &mut b], MILLISECOND);
        write_with_data(&net, (1, 0), 7);
        let now = a.transport.below().now();
        a.transport.upkeep(now, &mut a.record);
        a.close(LinkId(closed));
        write_with_data(&net, (1, 0), 8);
        a.progress();
        assert_eq!(a.record.link(LinkId(1 - closed)).written, [(0, 7), (0, 8)]);
    }
}

#[test]
fn a_call_to_a_stale_address_takes_no_immediate_data_from_its_successor() {
    let net = calm();
    // To the device, all addresses look the same.
    let setup = Setup { delivery: Delivery::Unordered, sender_len: 0, ..Setup::default() };
    let [mut a, mut b] = [0, 1].map(|host| Node::new(Box::new(setup.transport(&net, host))));
    a.connect(&[1]);
    wait(&net, &mut [&mut a, &mut b], MILLISECOND);
    a.connect(&[2]);
    write_with_data(&net, (2, 0), 7);
    a.progress();
    assert_eq!(a.record.link(LINK).written, [(0, 7)]);
}

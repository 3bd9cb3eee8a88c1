//! Long payloads, which go in pieces so that other frames pass them.

use weft_api::{Descriptor, Errno, Flags, Order};
use weft_transport_kit::sim::Conditions;

use crate::pair::{Pair, access, access_at, expose, message, pattern, plain_access, plain_message};
use crate::peer::KEY;

const MIB: usize = 1 << 20;
const LEN: usize = 3 * MIB + 5;

fn narrow() -> Conditions {
    Conditions { capacity: 100_000, cuts: 0.2, ..Conditions::default() }
}

/// Lets the first bytes of a long payload arrive, but not all of its first piece.
fn begin(pair: &mut Pair) {
    while pair.world.counts().written < 300_000 {
        pair.poll();
    }
}

#[test]
fn lengths_around_a_piece_arrive_whole() {
    for (seed, len) in (0..).zip([MIB - 1, MIB, MIB + 1, 2 * MIB, LEN]) {
        let (mut target, mut out, mut back, mut room) =
            (vec![0; len], pattern(1, len), vec![0; len], vec![0; len]);
        let mut pair = Pair::under(seed, narrow());
        let _region = expose(&pair.peers[1], &mut target);
        message(&pair.peers[1], false, &mut room, 1, 1, Flags::empty()).unwrap();
        message(&pair.peers[0], true, &mut out, 1, 1, Flags::DELIVERY_COMPLETE).unwrap();
        access(&pair.peers[0], true, &mut out, 2, Flags::empty());
        access(&pair.peers[0], false, &mut back, 3, Flags::empty());
        (1..=3).for_each(|context| assert_eq!(pair.outcome(0, context).unwrap().len, len));
        assert!(pair.outcome(1, 1).is_ok() && room == out && target == out && back == out);
    }
}

#[test]
fn a_receive_that_is_posted_midway_gets_the_rest_as_it_arrives() {
    for room in [100_000, 30_000, 10] {
        let (mut out, mut got) = (pattern(1, 100_000), vec![0; room]);
        let mut pair = Pair::new(1, 5000);
        pair.connect();
        let before = pair.world.counts().written;
        let poll_until = |pair: &mut Pair, written| {
            while pair.world.counts().written < before + written {
                pair.poll();
            }
        };
        plain_message(&pair.peers[0], true, &mut out, 1).unwrap();
        poll_until(&mut pair, 20_000);
        plain_message(&pair.peers[1], false, &mut got, 1).unwrap();
        poll_until(&mut pair, 60_000);
        assert!(got[..room.min(50_000)] == out[..room.min(50_000)]);
        let outcome = pair.outcome(1, 1).map(|completion| completion.len);
        assert_eq!(outcome, if room < out.len() { Err(Errno::ETRUNC) } else { Ok(room) });
        assert!(got == out[..room]);
    }
}

#[test]
fn a_short_message_passes_a_long_one() {
    let (mut out, mut room, mut notes) = (pattern(1, LEN), vec![0; LEN], [vec![1; 8], vec![0; 8]]);
    let mut pair = Pair::under(1, narrow());
    plain_message(&pair.peers[1], false, &mut room, 1).unwrap();
    message(&pair.peers[1], false, &mut notes[1], 2, 2, Flags::empty()).unwrap();
    plain_message(&pair.peers[0], true, &mut out, 1).unwrap();
    begin(&mut pair);
    message(&pair.peers[0], true, &mut notes[0], 2, 2, Flags::DELIVERY_COMPLETE).unwrap();
    assert!(pair.outcome(0, 2).is_ok() && room[2 * MIB..] == vec![0; LEN - 2 * MIB]);
    assert!(pair.outcome(1, 1).is_ok() && room == out);
}

#[test]
fn messages_and_answers_pass_the_result_of_a_long_read() {
    let (mut target, mut back, mut notes) = (pattern(1, LEN), vec![0; LEN], [[1; 8], [0; 8]]);
    let mut pair = Pair::under(1, narrow());
    let _region = expose(&pair.peers[1], &mut target);
    access(&pair.peers[0], false, &mut back, 1, Flags::empty());
    begin(&mut pair);
    plain_access(&pair.peers[0], true, &mut notes[0], 0, 2);
    plain_message(&pair.peers[0], false, &mut notes[1], 3).unwrap();
    plain_message(&pair.peers[1], true, &mut notes[0], 3).unwrap();
    assert!(pair.outcome(0, 2).is_ok() && pair.outcome(0, 3).is_ok());
    assert!(back[2 * MIB..] == vec![0; LEN - 2 * MIB]);
    assert!(pair.outcome(0, 1).is_ok() && back == pattern(1, LEN));
}

#[test]
fn a_message_passes_a_long_write_unless_that_order_is_reported() {
    for order in [Order::SAW, Order::empty()] {
        let (mut target, mut out, mut notes) = (vec![0; LEN], pattern(1, LEN), [[1; 8], [0; 8]]);
        let mut pair = Pair::described(1, narrow(), |info| info.tx.msg_order = order);
        let _region = expose(&pair.peers[1], &mut target);
        plain_message(&pair.peers[1], false, &mut notes[1], 2).unwrap();
        access(&pair.peers[0], true, &mut out, 1, Flags::empty());
        begin(&mut pair);
        plain_message(&pair.peers[0], true, &mut notes[0], 2).unwrap();
        pair.outcome(1, 2).unwrap();
        assert_eq!(target == out, order == Order::SAW);
        assert!(pair.outcome(0, 1).is_ok() && target == out);
    }
}

#[test]
fn a_long_write_that_is_refused_changes_nothing() {
    let (mut target, mut out) = (vec![0; LEN], pattern(1, LEN));
    let mut pair = Pair::under(1, narrow());
    let _region = expose(&pair.peers[1], &mut target);
    access_at(&pair.peers[0], (true, 1, Flags::empty()), (&mut out, Descriptor(0)), (KEY, 1));
    assert_eq!(pair.outcome(0, 1).err(), Some(Errno::EACCES));
    assert!(target == vec![0; LEN]);
    pair.assert_works(2);
}

#[test]
fn closing_a_region_between_pieces_fails_just_that_access() {
    for writes in [true, false] {
        let [mut target, mut local] = [writes, !writes].map(|is_empty| match is_empty {
            true => vec![0; LEN],
            false => pattern(1, LEN),
        });
        let mut pair = Pair::under(1, narrow());
        let region = expose(&pair.peers[1], &mut target);
        access(&pair.peers[0], writes, &mut local, 1, Flags::empty());
        begin(&mut pair);
        drop(region);
        assert_eq!(pair.outcome(0, 1).err(), Some(Errno::EKEYREJECTED));
        let filled = if writes { &target } else { &local };
        assert!(filled[..1000] == pattern(1, 1000) && filled[MIB..] == vec![0; LEN - MIB]);
        pair.assert_works(2);
    }
}

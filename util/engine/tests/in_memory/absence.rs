//! A target whose application is outside the library, under manual progress.

use weft_api::{Descriptor, Flags};
use weft_transport_kit::Clock;
use weft_transport_kit::sim::{Conditions, Plane};

use crate::pair::{
    Pair, access, access_at, expose_whole, message, pattern, plain_access, plain_message,
};
use crate::peer::KEY;

fn conditions(plane: Plane) -> Conditions {
    Conditions { capacity: 3000, cuts: 0.5, eager_limit: 8192, plane, ..Conditions::default() }
}

#[test]
fn accesses_pass_messages_whose_buffers_are_left_alone() {
    let lens = [0, 8, 5000, 20_000].into_iter().cycle();
    for (seed, len) in (0..48).zip(lens) {
        let plane = [Plane::Absent, Plane::Ordered][seed as usize / 4 % 2];
        let flags = [Flags::empty(), Flags::DELIVERY_COMPLETE][seed as usize / 8 % 2];
        let (mut target, mut out, mut back) = (vec![0; 9000], pattern(1, 9000), vec![0; 9000]);
        let (mut sent, mut rooms) = (pattern(2, len), [vec![0; len], vec![0; len]]);
        let mut pair = Pair::under(seed, conditions(plane));
        let _region = expose_whole(&pair.peers[1], &mut target);
        for (context, room) in (1..).zip(&mut rooms) {
            message(&pair.peers[1], false, room, 1, context, Flags::empty()).unwrap();
        }
        message(&pair.peers[0], true, &mut sent, 1, 1, flags).unwrap();
        access(&pair.peers[0], true, &mut out, 3, Flags::empty());
        message(&pair.peers[0], true, &mut sent, 1, 2, flags).unwrap();
        access(&pair.peers[0], false, &mut back, 4, Flags::empty());
        assert!(pair.outcome_in_absence(4).unwrap().is_ok() && back == out, "seed {seed}");
        assert!(rooms == [vec![0; len], vec![0; len]]);
        for (side, context) in [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2)] {
            pair.outcome(side, context).unwrap();
        }
        assert!(rooms.iter().all(|room| *room == sent));
        pair.assert_works(5);
    }
}

#[test]
fn the_application_may_come_and_go_within_any_frame() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut target, mut out) = (vec![0; 4000], pattern(1, 4000));
        let mut rooms = vec![vec![0; 4000]; 10];
        let mut pair = Pair::under(seed, conditions(Plane::Absent));
        let _region = expose_whole(&pair.peers[1], &mut target);
        for (index, room) in rooms.iter_mut().enumerate() {
            let flags = [Flags::empty(), Flags::DELIVERY_COMPLETE][rng.usize(..2)];
            message(&pair.peers[1], false, room, 1, index, Flags::empty()).unwrap();
            message(&pair.peers[0], true, &mut out, 1, index, flags).unwrap();
            plain_access(
                &pair.peers[0],
                true,
                &mut out[400 * index..][..400],
                400 * index,
                100 + index,
            );
        }
        while pair.peers[0].outcomes.len() < 20 || pair.peers[1].outcomes.len() < 10 {
            pair.peers[0].poll();
            match rng.u8(..4) {
                0 => pair.peers[1].poll(),
                _ => weft_engine::by_hand::visit(&pair.peers[1].endpoint, pair.world.now(), true),
            }
        }
        assert!(pair.peers.iter().all(|peer| peer.outcomes.values().all(Result::is_ok)));
        assert!(target == out && rooms.iter().all(|room| *room == out), "seed {seed}");
    }
}

#[test]
fn an_access_to_the_buffer_of_a_receive_stays_behind_its_message() {
    for (seed, plane) in (0..8).zip([Plane::Absent, Plane::Ordered].into_iter().cycle()) {
        // Eager, or announced.
        let len = if seed < 4 { 5000 } else { 20_000 };
        let (mut target, mut out, mut back) = (vec![0; len], pattern(1, len), vec![0; len]);
        let mut pair = Pair::under(seed, conditions(plane));
        let _region = expose_whole(&pair.peers[1], &mut target);
        message(&pair.peers[1], false, &mut target, 1, 1, Flags::empty()).unwrap();
        message(&pair.peers[0], true, &mut out, 1, 1, Flags::empty()).unwrap();
        access(&pair.peers[0], false, &mut back, 2, Flags::empty());
        assert!(pair.outcome_in_absence(2).unwrap().is_ok() && back == out);
    }
}

#[test]
fn immediate_data_is_reported_after_the_messages_before_it() {
    let (mut target, mut out, mut room) = (vec![0; 8], pattern(1, 8), vec![0; 8]);
    let mut pair = Pair::under(1, Conditions::default());
    let _region = expose_whole(&pair.peers[1], &mut target);
    message(&pair.peers[1], false, &mut room, 1, 1, Flags::empty()).unwrap();
    message(&pair.peers[0], true, &mut out, 1, 1, Flags::empty()).unwrap();
    access_at(
        &pair.peers[0],
        (true, 2, Flags::REMOTE_CQ_DATA),
        (&mut out, Descriptor(0)),
        (KEY, 0),
    );
    assert!(pair.outcome_in_absence(2).unwrap().is_ok() && target == out);
    let entries = pair.peers[1].read();
    let seen: Vec<_> =
        entries.iter().map(|it| (it.completion.context.0, it.completion.data)).collect();
    assert_eq!(seen, [(1, 0), (0, 2)]);
}

#[test]
fn what_the_service_thread_takes_in_during_a_parting_is_read_in_its_turn() {
    let (mut out, mut room) = (pattern(1, 4000), vec![0; 4000]);
    let mut pair = Pair::under(1, Conditions { confirms: true, ..conditions(Plane::Absent) });
    pair.connect();
    for context in 0..20 {
        message(&pair.peers[0], true, &mut out, 1, context, Flags::empty()).unwrap();
        message(&pair.peers[1], true, &mut out, 1, 0, Flags::INJECT | Flags::SILENT).unwrap();
    }
    while !weft_engine::by_hand::part(&pair.peers[1].endpoint, pair.world.now()) {
        pair.world.wait();
        pair.peers[0].read();
        weft_engine::by_hand::visit(&pair.peers[1].endpoint, pair.world.now(), true);
        pair.peers[0].read();
    }
    for context in 100..120 {
        message(&pair.peers[0], false, &mut room, 1, context, Flags::empty()).unwrap();
        assert!(pair.outcome_alone(context).unwrap().is_ok() && room == out);
    }
}

#[test]
fn a_receive_that_is_posted_without_a_poll_keeps_its_order_too() {
    let (mut target, mut out, mut back) = (vec![0; 100], pattern(1, 100), vec![0; 100]);
    let mut pair = Pair::under(1, Conditions::default());
    let _region = expose_whole(&pair.peers[1], &mut target);
    for (context, is_posted) in [(10, false), (20, true)] {
        if is_posted {
            message(&pair.peers[1], false, &mut target, 20, 1, Flags::empty()).unwrap();
        }
        message(&pair.peers[0], true, &mut out, context as u64, context, Flags::empty()).unwrap();
        access(&pair.peers[0], false, &mut back, context + 1, Flags::empty());
        assert!(pair.outcome_in_absence(context + 1).unwrap().is_ok());
        assert_eq!(back == out, is_posted);
    }
}

#[test]
fn a_message_is_answered_early_only_if_no_peer_could_look_for_it() {
    let (mut target, mut out, mut word) = (vec![0; 108], pattern(1, 100), [1; 8]);
    let mut pair = Pair::under(1, Conditions::default());
    let _region = expose_whole(&pair.peers[1], &mut target);
    plain_message(&pair.peers[1], false, &mut target[..100], 1).unwrap();
    message(&pair.peers[0], true, &mut out, 1, 1, Flags::DELIVERY_COMPLETE).unwrap();
    plain_access(&pair.peers[0], true, &mut word, 100, 2);
    assert!(pair.outcome_in_absence(1).unwrap().is_ok() && target[..100] == out);
}

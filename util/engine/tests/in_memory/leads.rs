//! The start of a long payload, which goes with its announcement.

use weft_api::{Context, Errno, Flags};

use crate::pair::{Memory, Pair, access, expose, message, pattern};

const LEAD: usize = 127 << 10;
const LONG: usize = 200 << 10;
/// Links that take a lead piece by piece, so that its verdict comes meanwhile, and at once.
const CAPACITIES: [usize; 2] = [5000, 1 << 20];

/// A pair with an open link, since a link that is not idle gets no lead.
fn connected(seed: u64, capacity: usize) -> Pair {
    let mut pair = Pair::new(seed, capacity);
    pair.connect();
    pair
}

fn post(pair: &Pair, sends: bool, memory: &mut Memory, context: usize) {
    message(&pair.peers[usize::from(!sends)], sends, memory, 1, context, Flags::empty()).unwrap();
}

/// The whole KiB written since the count was `before`, which leaves out the heads.
fn payload_written(pair: &Pair, before: usize) -> usize {
    (pair.world.counts().written - before) >> 10 << 10
}

#[test]
fn a_lead_needs_no_word_from_the_receiver() {
    let mut sent = pattern(1, LONG);
    let mut pair = connected(1, 1 << 20);
    post(&pair, true, &mut sent, 1);
    (0..200).for_each(|_| pair.peers[0].poll());
    assert_eq!(payload_written(&pair, 0), LEAD);
}

#[test]
fn a_dropped_lead_is_the_last_until_a_receive_has_been_ready() {
    // Whether the receive comes first, and what is then sent in vain.
    let steps = [(true, 0), (false, LEAD), (false, 0), (true, 0), (false, LEAD), (true, 0)];
    for (seed, capacity) in (0..6).zip(CAPACITIES.into_iter().cycle()) {
        let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
        let mut pair = connected(seed, capacity);
        for (context, (is_ready, wasted)) in (1..).zip(steps) {
            got.fill(0);
            let before = pair.world.counts().written;
            for sends in [!is_ready, is_ready] {
                post(&pair, sends, if sends { &mut sent } else { &mut got }, context);
                // Some receives come while the lead is still being written.
                (0..50 + 100 * seed).for_each(|_| pair.poll());
            }
            assert!(pair.outcome(0, context).is_ok() && pair.outcome(1, context).is_ok());
            assert!(got == sent, "seed {seed}, step {context}");
            assert_eq!(
                payload_written(&pair, before),
                LONG + wasted,
                "seed {seed}, step {context}"
            );
        }
    }
}

#[test]
fn of_messages_that_pile_up_only_the_first_has_a_lead() {
    let mut sent = pattern(1, LONG);
    let mut pair = connected(1, 1 << 20);
    for context in 1..=3 {
        post(&pair, true, &mut sent, context);
        (0..200).for_each(|_| pair.poll());
    }
    assert_eq!(payload_written(&pair, 0), LEAD);
}

#[test]
fn a_short_receive_keeps_what_fits_of_a_lead() {
    for capacity in CAPACITIES {
        for (seed, room) in (0..).zip([0, 1, 5000, LEAD - 1, LEAD, LEAD + 1, LONG - 1]) {
            let (mut sent, mut got, mut next) = (pattern(1, LONG), vec![0; room], vec![0; LONG]);
            let mut pair = connected(seed, capacity);
            post(&pair, false, &mut got, 1);
            post(&pair, false, &mut next, 2);
            (1..=2).for_each(|context| post(&pair, true, &mut sent, context));
            assert_eq!(pair.outcome(1, 1), Err(Errno::ETRUNC));
            assert!(pair.outcome(0, 1).is_ok() && pair.outcome(1, 2).is_ok());
            assert!(got == sent[..room] && next == sent, "room for {room}");
        }
    }
}

#[test]
fn a_write_stays_behind_the_rest_of_a_payload() {
    for (seed, capacity) in (0..10).zip(CAPACITIES.into_iter().cycle()) {
        let (mut sent, mut got, mut later) = (pattern(1, LONG), vec![0; LONG], pattern(2, LONG));
        let mut pair = connected(seed, capacity);
        let _region = expose(&pair.peers[1], &mut got);
        post(&pair, false, &mut got, 1);
        post(&pair, true, &mut sent, 1);
        access(&pair.peers[0], true, &mut later, 2, Flags::empty());
        assert!(pair.outcome(0, 2).is_ok() && pair.outcome(1, 1).is_ok());
        assert!(got == later, "seed {seed}");
    }
}

#[test]
fn a_link_cut_within_a_lead_fails_the_send_once() {
    for seed in 0..30 {
        let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
        let mut pair = connected(seed, 5000);
        if seed % 2 == 0 {
            post(&pair, false, &mut got, 1);
        }
        post(&pair, true, &mut sent, 1);
        (0..seed).for_each(|_| pair.poll());
        assert!(payload_written(&pair, 0) < LEAD);
        pair.world.reset(0, 1);
        assert_eq!(pair.outcome(0, 1), Err(Errno::ECONNRESET));
        if seed % 2 == 0 {
            let _ = pair.peers[1].endpoint.cancel(Context(1));
            assert!(pair.outcome(1, 1).is_err(), "seed {seed}");
        }
    }
}

//! Messages, and the credits that bound them.

use weft_api::{Context, Flags};
use weft_transport_kit::sim::Conditions;

use crate::pair::{Memory, OTHER, Pair, message, pattern};

pub const SIZES: [usize; 8] = [0, 1, 8, 256, 257, 4096, 128 << 10, (128 << 10) + 1];
const LEVELS: [Flags; 4] =
    [Flags::empty(), Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE, Flags::FENCE];

/// Posts messages both ways, and returns the contexts of each side's operations.
fn mix(
    pair: &mut Pair,
    sent: &mut Vec<Memory>,
    got: &mut Vec<Memory>,
    (seed, steps): (u64, usize),
) -> [Vec<usize>; 2] {
    let mut contexts = [Vec::new(), Vec::new()];
    let mut rng = fastrand::Rng::with_seed(seed);
    for step in 0..steps {
        let [side, size, level, early, polls] =
            [2, SIZES.len(), 4, 2, 20].map(|limit| rng.usize(..limit));
        sent.push(pattern(step, SIZES[size]));
        got.push(vec![0; SIZES[size]]);
        for sends in [early == 0, early != 0] {
            let (side, memory, context) = if sends {
                (side, &mut sent[step], step)
            } else {
                (1 - side, &mut got[step], 100 + step)
            };
            let flags = if sends { LEVELS[level] } else { Flags::empty() };
            if message(&pair.peers[side], sends, memory, 1, context, flags).is_ok() {
                contexts[side].push(context);
            }
            (0..polls).for_each(|_| pair.poll());
        }
    }
    contexts
}

#[test]
fn messages_arrive_whole_and_in_order_however_the_bytes_are_cut() {
    for seed in 0..40 {
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        let mut pair = Pair::new(seed, 30_000);
        for (side, contexts) in mix(&mut pair, &mut sent, &mut got, (seed, 24)).iter().enumerate() {
            contexts
                .iter()
                .for_each(|&context| assert!(pair.outcome(side, context).is_ok(), "seed {seed}"));
        }
        assert!(sent == got, "seed {seed}");
    }
}

#[test]
fn a_cut_link_completes_every_send_once_and_no_receive_with_wrong_bytes() {
    for seed in 0..40 {
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        let mut pair = Pair::new(seed, 30_000);
        pair.connect();
        let contexts = mix(&mut pair, &mut sent, &mut got, (seed, 1 + seed as usize % 24));
        pair.world.reset(0, 1);
        for (side, contexts) in contexts.iter().enumerate() {
            for &context in contexts {
                let _ = pair.peers[side].endpoint.cancel(Context(context));
                if pair.outcome(side, context).is_ok() && context >= 100 {
                    assert!(sent[context - 100] == got[context - 100], "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn a_flood_stays_with_its_sender_and_does_not_block_a_wanted_message() {
    const SIZE: usize = 128 << 10;
    const COUNT: usize = 600;
    let (mut flood, mut wanted, mut got) = (pattern(1, SIZE), pattern(2, 1000), vec![0; SIZE]);
    let conditions = Conditions { capacity: 1 << 20, cuts: 0.7, ..Conditions::default() };
    let mut pair = Pair::described(1, conditions, |info| info.rx.total_buffered_recv = 64 << 20);
    for context in 1..=COUNT {
        message(&pair.peers[0], true, &mut flood, 1, context, Flags::empty()).unwrap();
    }
    message(&pair.peers[0], true, &mut wanted, 2, 1000, Flags::INJECT).unwrap();
    message(&pair.peers[1], false, &mut got, 2, 1000, Flags::empty()).unwrap();
    assert_eq!(pair.outcome(1, 1000).unwrap().len, 1000);
    assert_eq!(got[..1000], wanted);
    let held = pair.peers[0].outcomes.len() * SIZE;
    assert!((64 << 20..66 << 20).contains(&held), "the receiver holds {held} bytes");

    for context in 1..=COUNT {
        got.fill(0);
        message(&pair.peers[1], false, &mut got, 1, context, Flags::empty()).unwrap();
        assert!(
            pair.outcome(1, context).is_ok() && pair.outcome(0, context).is_ok() && got == flood
        );
    }
}

#[test]
fn a_burst_beyond_the_window_completes_with_no_receive_posted() {
    let mut payload = pattern(1, 1000);
    let mut pair = Pair::new(1, 1 << 20);
    for context in 1..=3000 {
        message(&pair.peers[0], true, &mut payload, 1, context, Flags::empty()).unwrap();
    }
    pair.peers[0].endpoint.cancel(Context(2000)).unwrap();
    for context in 1..=3000 {
        assert_eq!(pair.outcome(0, context).is_ok(), context != 2000);
    }
}

/// Says whether the sender found room in the end.
fn inject(pair: &mut Pair, tag: u64) -> bool {
    (0..50).any(|_| {
        let accepted = pair.peers[0].endpoint.inject(&[1; 8], OTHER, tag, 0, Flags::TAGGED).is_ok();
        if !accepted {
            (0..100).for_each(|_| pair.poll());
        }
        accepted
    })
}

#[test]
fn too_many_unmatched_messages_stop_the_sender_until_one_is_received() {
    let conditions = Conditions { capacity: 1 << 20, cuts: 0.7, ..Conditions::default() };
    let mut got = vec![0; 8];
    let mut pair = Pair::described(1, conditions, |info| info.rx.total_buffered_recv = 32 << 20);
    let accepted = (0..1 << 18).take_while(|_| inject(&mut pair, 1)).count();
    assert_eq!(accepted, (128 + 16) << 10);
    message(&pair.peers[1], false, &mut got, 1, 1, Flags::empty()).unwrap();
    assert!(pair.outcome(1, 1).is_ok());
    // The one credit that this frees keeps coming back, as long as its messages are wanted.
    for context in 2..10 {
        message(&pair.peers[1], false, &mut got, 2, context, Flags::empty()).unwrap();
        assert!(inject(&mut pair, 2) && pair.outcome(1, context).is_ok());
    }
}

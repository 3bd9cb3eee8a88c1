//! Reads and writes.

use weft_api::{Errno, Flags};

use crate::messages::SIZES;
use crate::pair::{Pair, access, expose, message, pattern, plain_access};

#[test]
fn a_read_sees_the_write_before_it_and_a_fence_holds_back_the_one_after() {
    for (seed, size) in (0..).zip(SIZES.into_iter().chain([1024, 1025]).cycle().take(40)) {
        let (mut target, mut first, mut second, mut read) =
            (vec![0; size], pattern(1, size), pattern(2, size), vec![0; size]);
        let mut pair = Pair::new(seed, 5000);
        let _region = expose(&pair.peers[1], &mut target);
        access(&pair.peers[0], true, &mut first, 1, Flags::empty());
        access(&pair.peers[0], false, &mut read, 2, Flags::empty());
        access(&pair.peers[0], true, &mut second, 3, Flags::FENCE);
        (1..=3).for_each(|context| assert_eq!(pair.outcome(0, context).unwrap().len, size));
        assert!(read == first && target == second, "{size} bytes");
    }
}

#[test]
fn closing_a_region_stops_an_access_under_way_and_the_link_lives_on() {
    for writes in [true, false] {
        let (mut target, mut local, mut note) = (vec![0; 1 << 20], vec![1; 1 << 20], vec![0; 8]);
        let mut pair = Pair::new(1, 5000);
        let region = expose(&pair.peers[1], &mut target);
        access(&pair.peers[0], writes, &mut local, 1, Flags::empty());
        (0..100).for_each(|_| pair.poll());
        drop(region);
        assert!(if writes { target[0] == 1 } else { local[0] == 0 }, "the access had not begun");
        target.fill(9);
        assert_eq!(pair.outcome(0, 1), Err(Errno::EKEYREJECTED));
        assert!(target.iter().all(|&byte| byte == 9) && !local.contains(&9));
        message(&pair.peers[0], true, &mut note, 1, 2, Flags::DELIVERY_COMPLETE).unwrap();
        assert!(pair.outcome(0, 2).is_ok());
    }
}

#[test]
fn short_accesses_complete_once_wherever_their_frames_and_their_link_are_cut() {
    for seed in 0..60 {
        let (mut target, mut out, mut back) = (vec![0; 6000], pattern(seed, 2000), vec![0; 2000]);
        let mut pair = Pair::new(seed as u64, 300);
        let _region = expose(&pair.peers[1], &mut target);
        for (step, (out, back)) in out.chunks_mut(50).zip(back.chunks_mut(50)).enumerate() {
            plain_access(&pair.peers[0], true, out, 50 * step, 2 * step);
            plain_access(&pair.peers[0], false, back, 50 * step, 2 * step + 1);
            (0..seed % 12).for_each(|_| pair.poll());
        }
        plain_access(&pair.peers[0], true, &mut out[..8], 5999, 100);
        if seed % 2 == 1 {
            pair.world.reset(0, 1);
        }
        for (step, (out, back)) in out.chunks(50).zip(back.chunks(50)).enumerate() {
            let (wrote, read) = (pair.outcome(0, 2 * step), pair.outcome(0, 2 * step + 1));
            assert!(seed % 2 == 1 || wrote.is_ok() && read.is_ok(), "seed {seed}");
            assert!(read.is_err() || out == back, "seed {seed}");
        }
        assert!(pair.outcome(0, 100).is_err() && target[5999] == 0, "seed {seed}");
    }
}

#[test]
fn a_short_read_does_not_overtake_a_long_one() {
    let (mut target, mut long, mut short) = (vec![1; 1 << 20], vec![0; 1 << 20], vec![0; 8]);
    let mut pair = Pair::new(1, 5000);
    let _region = expose(&pair.peers[1], &mut target);
    access(&pair.peers[0], false, &mut long, 1, Flags::empty());
    plain_access(&pair.peers[0], false, &mut short, 0, 2);
    (0..100).for_each(|_| pair.poll());
    target.fill(2);
    assert!(pair.outcome(0, 1).is_ok() && pair.outcome(0, 2).is_ok());
    assert_eq!((long[0], long[long.len() - 1], short[0]), (1, 2, 2));
}

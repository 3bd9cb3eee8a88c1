//! A region's owner may use it at any moment, through atomics. So it is never lent as a slice, and
//! a write of one aligned word is one store.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weft_api::Segment;
use weft_transport::LinkId;
use weft_transport_kit::sim::Conditions;

use crate::pair::{Pair, expose, pattern, plain_access};

const WIDTHS: [usize; 4] = [1, 2, 4, 8];

#[test]
fn a_region_is_never_lent_as_a_slice() {
    for (seed, len) in (0..).zip([8, 1024, 1025, 5000, 300_000]) {
        let (mut target, mut out, mut back) = (vec![0; len], pattern(1, len), vec![0; len]);
        let mut pair = Pair::new(seed, 5000);
        pair.world.watch(target.as_mut_slice().into());
        let _region = expose(&pair.peers[1], &mut target);
        plain_access(&pair.peers[0], true, &mut out, 0, 1);
        plain_access(&pair.peers[0], false, &mut back, 0, 2);
        assert!(pair.outcome(0, 1).is_ok() && pair.outcome(0, 2).is_ok() && back == out);
        let counts = pair.world.counts();
        assert_eq!(counts.watched_slices, 0, "{len} bytes");
        // A long payload still needs no copy on the way.
        assert!(len < 300_000 || counts.landed_shared > 0 && counts.written_shared > 0);
    }
}

#[test]
fn only_a_shared_landing_leads_into_a_region() {
    let (mut target, mut out) = (vec![0; 3000], pattern(1, 3000));
    let (start, conditions) =
        (target.as_ptr().addr(), Conditions { pace: 100, ..Conditions::default() });
    let (mut pair, liar) = Pair::with_liar(conditions, 1);
    pair.connect();
    let _region = expose(&pair.peers[1], &mut target);
    plain_access(&pair.peers[0], true, &mut out, 0, 1);
    (0..3).for_each(|_| pair.poll());
    liar.report(move |sink| {
        assert!(sink.landing(LinkId(0)).is_none());
        let place = sink.shared_landing(LinkId(0)).unwrap().as_mut_ptr().addr();
        assert!((start + 1..start + 300).contains(&place));
    });
    assert!(pair.outcome(0, 1).is_ok() && target == out);
}

/// Writes the first `width` bytes of a region, over a link that delivers `pace` bytes a poll.
fn write_word(region: Segment, width: usize, (seed, pace): (u64, usize), mut look: impl FnMut()) {
    let mut ones = vec![0xff; width];
    let mut pair = Pair::under(seed, Conditions { pace, ..Conditions::default() });
    pair.connect();
    // SAFETY: the caller's memory outlives this call.
    let _region = unsafe { pair.peers[1].expose(&[region]) };
    plain_access(&pair.peers[0], true, &mut ones, 0, 1);
    for _ in 0..200 {
        pair.poll();
        look();
    }
    assert!(pair.peers[0].outcomes[&1].is_ok());
}

#[test]
fn a_word_that_arrives_in_pieces_is_never_seen_half_written() {
    for width in WIDTHS {
        for (seed, pace) in (0..).zip([1, 1, 1, 3, 5, 25, 27]) {
            let word = AtomicU64::new(0);
            let ones = || word.load(Relaxed).count_ones() as usize;
            let region = Segment { base: word.as_ptr().cast(), len: 8 };
            write_word(region, width, (seed, pace), || {
                assert!([0, 8 * width].contains(&ones()), "{word:x?} is a part of {width} bytes");
            });
            assert_eq!(ones(), 8 * width);
        }
    }
}

#[test]
fn a_word_that_is_read_behind_a_long_read_is_not_torn() {
    let words: [AtomicU64; 256] = std::array::from_fn(|_| AtomicU64::new(0));
    let (mut long, mut word) = (vec![0; 2040], vec![0x55; 8]);
    let mut pair = Pair::new(1, 3);
    let region = Segment { base: words.as_ptr().cast_mut().cast(), len: 2048 };
    // SAFETY: the words outlive the region.
    let _region = unsafe { pair.peers[1].expose(&[region]) };
    plain_access(&pair.peers[0], false, &mut long, 8, 1);
    plain_access(&pair.peers[0], false, &mut word, 0, 2);
    for polls in 0..10_000u64 {
        words[0].store(u64::from_ne_bytes([polls as u8; 8]), Relaxed);
        pair.poll();
    }
    assert!(pair.peers[0].outcomes[&2].is_ok());
    assert_eq!(word, [word[0]; 8]);
}

/// A second store would bring back a flag that the owner has seen and cleared.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_word_is_stored_once() {
    let page = crate::store_counter::Page::map();
    for width in WIDTHS {
        // The seeds choose the form in which the frame arrives.
        for (seed, pace) in (0..12).zip([usize::MAX, usize::MAX, 24].into_iter().cycle()) {
            write_word(page.segment(), width, (seed, pace), || ());
            assert_eq!(page.take_stores(), 1, "{width} bytes, seed {seed}");
        }
    }
}

#[test]
#[cfg(not(target_arch = "x86_64"))]
#[ignore = "stores are counted with x86's trap flag"]
fn a_word_is_stored_once() {}

//! Peers that break the protocol, or have several links.

use weft_api::{Errno, Flags, Token};
use weft_transport::LinkId;

use crate::pair::{OTHER, OWN, Scripted, message};

fn route(life: u64, alias: u64, number: u64) -> [u64; 5] {
    [13 | number << 24, life, alias, 0, 0]
}

#[test]
fn a_peer_that_breaks_the_protocol_loses_its_link() {
    let (unknown_kind, two_acks, stray_data, oversized_message) =
        (u64::MAX, 9 | 2 << 24, 4 | 1 << 24, 1 | 1 << 56);
    for first_word in [unknown_kind, two_acks, stray_data, oversized_message] {
        let mut payload = vec![0; 8];
        let mut pair = Scripted::new(1);
        message(&pair.ours, true, &mut payload, 1, 1, Flags::MATCH_COMPLETE).unwrap();
        pair.settle();
        pair.say(LinkId(0), &[first_word, 0]);
        pair.settle();
        assert_eq!(pair.ours.outcomes[&1], Err(Errno::EPROTO));
        assert!(pair.theirs.cause(LinkId(0)).is_some());
    }
}

#[test]
fn a_link_that_its_peer_has_given_up_delivers_no_more() {
    // The old link's claim may even come second. Another life or alias is no successor.
    for (routes, dropped) in [
        ([route(5, 6, 1), route(5, 6, 2)], Some(0)),
        ([route(5, 6, 2), route(5, 6, 1)], Some(1)),
        ([route(5, 6, 1), route(4, 6, 2)], None),
        ([route(5, 6, 1), route(5, 7, 2)], None),
    ] {
        let mut pair = Scripted::new(1);
        let links = [pair.call(), pair.call()];
        pair.say(links[0], &routes[0]);
        pair.settle();
        pair.say(links[1], &routes[1]);
        pair.ours.poll();
        for (index, link) in links.into_iter().enumerate() {
            message(&pair.ours, false, &mut vec![], index as u64, index, Flags::empty()).unwrap();
            pair.say(link, &[0x101, index as u64]);
        }
        pair.settle();
        for (index, link) in links.into_iter().enumerate() {
            assert_eq!(pair.theirs.cause(link).is_some(), dropped == Some(index));
            assert_eq!(pair.ours.outcomes.contains_key(&index), dropped != Some(index));
        }
    }
}

#[test]
fn what_follows_a_stale_claim_is_not_delivered() {
    let mut pair = Scripted::new(1);
    let (stale, present) = (pair.call(), pair.call());
    message(&pair.ours, false, &mut vec![], 1, 1, Flags::empty()).unwrap();
    pair.say(present, &route(5, 6, 2));
    pair.settle();
    pair.say(stale, &[&route(5, 6, 1)[..], &[0x101, 1]].concat());
    pair.settle();
    assert!(pair.theirs.cause(stale).is_some() && pair.ours.outcomes.is_empty());
}

#[test]
fn a_collective_fails_with_a_link_that_may_have_carried_its_message() {
    for (on_the_other_link, fails) in [(&[][..], true), (&route(5, 6, 1), false)] {
        let mut pair = Scripted::new(1);
        let _group = pair.ours.endpoint.clone().join_collective(&[OWN, OTHER], Token(1)).unwrap();
        pair.settle();
        let (breaking, other) = (pair.call(), pair.call());
        pair.say(other, on_the_other_link);
        pair.settle();
        assert!(pair.ours.events.read_failure(false).is_none());
        pair.theirs.close(breaking);
        pair.settle();
        assert_eq!(pair.ours.events.read_failure(false).is_some(), fails);
    }
}

#[test]
fn a_stale_link_stays_stale_after_its_successor_has_closed() {
    let mut pair = Scripted::new(1);
    let (stale, successor) = (pair.call(), pair.call());
    message(&pair.ours, false, &mut vec![], 1, 1, Flags::empty()).unwrap();
    pair.say(successor, &route(5, 6, 2));
    pair.theirs.close(successor);
    pair.settle();
    pair.say(stale, &[&route(5, 6, 1)[..], &[0x101, 1]].concat());
    pair.settle();
    assert!(pair.theirs.cause(stale).is_some() && pair.ours.outcomes.is_empty());
}

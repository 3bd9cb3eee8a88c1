//! A transport in safe code can say anything. Each test here tells one lie at the worst moment;
//! the simulation tells them all at random.

use weft_api::{Buffers, Context, Errno, Flags, Message, PeerId};
use weft_transport::{LinkId, Ticket};
use weft_transport_kit::sim::{Conditions, Direct, address};
use weft_transport_kit::{Liar, Lie, Node};

use crate::pair::{OWN, Pair, expose, message, pattern, plain_access, plain_message};

const LINK: LinkId = LinkId(0);
const LONG: usize = 200 << 10;
const SENDER: u16 = 0;
const RECEIVER: u16 = 1;

fn connected(conditions: Conditions, lying_side: u16) -> (Pair, Liar) {
    let (mut pair, liar) = Pair::with_liar(conditions, lying_side);
    pair.connect();
    (pair, liar)
}

fn with_direct(direct: Direct) -> Conditions {
    Conditions { direct, ..Conditions::default() }
}

fn post_both(pair: &Pair, sent: &mut [u8], got: &mut [u8], context: usize) {
    plain_message(&pair.peers[1], false, got, context).unwrap();
    plain_message(&pair.peers[0], true, sent, context).unwrap();
}

/// Reports the end of transfers under all tickets that the engine is likely to have in use.
fn guess_tickets(liar: &Liar, link: LinkId) {
    liar.report(move |sink| {
        for high in (0..32).map(|bit| 1 << bit).chain([0]) {
            (0..4).for_each(|low| sink.fetched(link, Ticket(high | low), Ok(())));
        }
    });
}

#[test]
fn a_receive_does_not_end_under_its_lead_by_a_ticket_that_was_never_given() {
    let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
    let (mut pair, liar) = connected(Conditions { pace: 100, ..Conditions::default() }, RECEIVER);
    post_both(&pair, &mut sent, &mut got, 1);
    (0..3).for_each(|_| pair.poll());
    guess_tickets(&liar, LINK);
    pair.poll();
    assert!(!pair.peers[1].outcomes.contains_key(&1), "the lead is still being written to it");
    pair.world.set(|it| it.pace = usize::MAX);
    assert!(pair.outcome(1, 1).is_ok() && pair.outcome(0, 1).is_ok() && got == sent);
}

#[test]
fn a_ticket_counts_only_on_its_own_link_and_only_once() {
    let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
    let (mut pair, liar) = connected(with_direct(Direct::Late), RECEIVER);
    let mut stranger = Node::new(Box::new(pair.world.transport(None).unwrap()));
    stranger.connect(&address(RECEIVER));
    pair.poll();
    post_both(&pair, &mut sent, &mut got, 1);
    while !pair.peers[1].outcomes.contains_key(&1) {
        guess_tickets(&liar, LinkId(1));
        pair.poll();
    }
    assert!(pair.outcome(1, 1).is_ok() && got == sent && pair.world.counts().fetched == 1);
    guess_tickets(&liar, LINK);
    assert!(pair.outcome(0, 1).is_ok());
    pair.assert_works(2);
}

#[test]
fn a_receive_that_is_being_fetched_into_outlasts_its_link() {
    let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
    let (mut pair, liar) = connected(with_direct(Direct::Late), RECEIVER);
    liar.tell(&[Lie::ClosedFirst], 1.0);
    for context in 1..10 {
        // Nothing is exposed on a link that has yet to open.
        pair.assert_works(100 + context);
        post_both(&pair, &mut sent, &mut got, context);
        assert!(pair.outcome(1, context).is_err() || got == sent);
        got.fill(0xaa);
        (0..20).for_each(|_| pair.poll());
        assert!(got == vec![0xaa; LONG], "it was written to after it had completed");
    }
    assert_eq!(liar.told(Lie::ClosedFirst), 9);
}

#[test]
fn more_landed_than_was_lent_ends_the_link() {
    // With no excess, the landing is filled honestly and counted twice.
    for (asks, excess) in [(true, 1), (true, 1 << 30), (true, usize::MAX), (true, 0), (false, 1)] {
        let (mut sent, mut got) = (pattern(1, 3000), vec![0; 3000]);
        let (mut pair, liar) =
            connected(Conditions { pace: 100, ..Conditions::default() }, RECEIVER);
        message(&pair.peers[1], false, &mut got, 1, 1, Flags::empty()).unwrap();
        plain_message(&pair.peers[0], true, &mut sent, 1).unwrap();
        (0..3).for_each(|_| pair.poll());
        liar.report(move |sink| {
            let lent = if asks { sink.landing(LINK).unwrap().len() } else { 0 };
            sink.landed(LINK, lent.saturating_add(excess));
            if excess == 0 {
                sink.landed(LINK, lent);
            }
        });
        assert_eq!(pair.outcome(1, 1).err(), Some(Errno::EIO), "{excess} more");
    }
}

#[test]
fn a_write_whose_landing_is_overstated_fails() {
    let (mut target, mut out) = (vec![0; 3000], pattern(1, 3000));
    let (mut pair, liar) = connected(Conditions { pace: 100, ..Conditions::default() }, RECEIVER);
    let _region = expose(&pair.peers[1], &mut target);
    plain_access(&pair.peers[0], true, &mut out, 0, 1);
    (0..3).for_each(|_| pair.poll());
    liar.report(|sink| {
        assert!(sink.shared_landing(LINK).is_some());
        sink.landed(LINK, 1 << 30);
    });
    // No further byte gives the lie away before the answer has left.
    pair.world.set(|it| it.pace = 0);
    pair.peers[1].poll();
    pair.world.set(|it| it.pace = 100);
    assert!(pair.outcome(0, 1).is_err());
}

#[test]
fn no_more_counts_as_taken_than_was_offered() {
    for side in [SENDER, RECEIVER] {
        let (mut target, mut sent, mut got) = (vec![0; LONG], pattern(1, LONG), vec![0; LONG]);
        let (mut pair, liar) = connected(Conditions::default(), side);
        let _region = expose(&pair.peers[1], &mut target);
        liar.tell(&[Lie::Taken], 1.0);
        message(&pair.peers[1], false, &mut got, 1, 1, Flags::empty()).unwrap();
        message(&pair.peers[0], true, &mut sent, 1, 1, Flags::empty()).unwrap();
        assert!(pair.outcome(1, 1).is_ok() && got == sent);
        got.fill(0);
        plain_access(&pair.peers[0], true, &mut sent, 0, 2);
        plain_access(&pair.peers[0], false, &mut got, 0, 3);
        assert!(pair.outcome(0, 3).is_ok() && got == sent && liar.told(Lie::Taken) > 3);
    }
}

#[test]
fn a_grant_that_is_empty_or_overlong_is_revoked_and_its_payload_streamed() {
    let (mut sent, mut got) = (pattern(1, LONG), vec![0; LONG]);
    let (mut pair, liar) = connected(with_direct(Direct::Early), SENDER);
    liar.tell(&[Lie::Grants], 1.0);
    for context in 1..10 {
        got.fill(0);
        post_both(&pair, &mut sent, &mut got, context);
        assert!(pair.outcome(0, context).is_ok() && pair.outcome(1, context).is_ok());
        assert!(got == sent && pair.world.exposed() == 0);
    }
    assert_eq!((liar.told(Lie::Grants), pair.world.counts().fetched), (9, 0));
}

#[test]
fn a_call_that_gives_an_id_in_use_or_past_the_limit_fails_alone() {
    let (mut pair, liar) = connected(Conditions::default(), SENDER);
    liar.tell(&[Lie::Dials], 1.0);
    for _ in 0..10 {
        let outcome = pair.peers[0].endpoint.inject(&[], OWN, 0, 0, Flags::empty());
        assert_eq!(outcome.map_err(|error| error.errno()), Err(Errno::EIO));
    }
    pair.assert_works(1);
}

#[test]
fn reports_on_links_that_are_not_open_are_ignored() {
    let mut forged = vec![0; 8];
    let (mut pair, liar) = connected(Conditions::default(), RECEIVER);
    let segments = [forged.as_mut_slice().into()];
    let buffers = Buffers::new(&segments);
    let untagged = Message::new(buffers, PeerId::ANY, Context(1));
    // SAFETY: the buffer is declared before the pair.
    unsafe { pair.peers[1].endpoint.recv(&untagged) }.unwrap();
    liar.tell(&[Lie::Links], 1.0);
    (0..300).for_each(|_| pair.poll());
    pair.assert_works(2);
    assert!(!pair.peers[1].outcomes.contains_key(&1) && pair.world.counts().accepted == 1);
}

//! Clauses on direct transfers. A transport may decline any of them, but must end those it starts.

use weft_api::{Placement, Segment};
use weft_transport::{GRANT_LIMIT, Local, Remote, Start, Ticket, Transfer};

use super::bench::{Bench, End};
use crate::pattern;

const LEN: usize = 1 << 20;

/// Exposes memory that lives for ever, and gives the grant.
fn expose(end: &mut End, ticket: Ticket, payload: &'static [u8]) -> Option<Vec<u8>> {
    let (mut grant, segment, placement) = ([0; GRANT_LIMIT], payload.into(), Placement::HOST);
    let (transport, local) = (&mut end.node.transport, Local { segment, placement, region: None });
    // SAFETY: the memory is never freed.
    let len = unsafe {
        match transport.remote_memory() {
            Some(plane) => plane.offer(end.link, ticket, local, &mut grant),
            None => transport.expose(end.link, ticket, (segment, placement), &mut grant),
        }
    }?;
    assert!(len <= GRANT_LIMIT, "a grant of {len} bytes");
    Some(grant[..len].to_vec())
}

/// # Safety
/// `into` outlives the end's transport, and is left alone until the fetch has ended.
unsafe fn fetch(end: &mut End, ticket: Ticket, grant: &[u8], into: Segment) -> bool {
    let local = Local { segment: into, placement: Placement::HOST, region: None };
    let transfer = Transfer { writes: false, local, remote: Remote::Payload(grant), more: false };
    // SAFETY: the caller's promise.
    let started = unsafe {
        match end.node.transport.remote_memory() {
            Some(plane) => plane.start(end.link, ticket, transfer) != Start::Declined,
            None => end.node.transport.fetch(end.link, ticket, grant, (into, Placement::HOST)),
        }
    };
    if started {
        end.node.record.note_fetch(end.link, ticket);
    }
    started
}

/// Whether that fetch has succeeded, once it has ended.
fn outcome(end: &End, ticket: Ticket) -> Option<bool> {
    let fetched = &end.node.record.link(end.link).fetched;
    fetched.iter().find(|(other, _)| *other == ticket).map(|(_, outcome)| outcome.is_ok())
}

pub fn a_fetch_brings_what_was_exposed(bench: &Bench<'_>) {
    let mut room = vec![0; LEN];
    let (mut a, mut b) = bench.pair();
    bench.exchange(&mut a, &mut b, 100);
    let mut successes = 0;
    for (round, len) in (0..12).zip([LEN, 200_001, 1].into_iter().cycle()) {
        // The two sides' tickets are unrelated, and high bits tell one from an earlier one.
        let (ours, theirs) = (Ticket((round % 2) | (round << 24)), Ticket(3 | (round << 24)));
        let payload = pattern(round as usize, LEN);
        let Some(grant) = expose(&mut a, ours, payload) else { continue };
        room.fill(0);
        // SAFETY: `room` was declared first, and is next used after the fetch has ended.
        if unsafe { fetch(&mut b, theirs, &grant, (&mut room[..len]).into()) } {
            bench.run("the fetch ends", (&mut a, &mut b), |_, b| outcome(b, theirs).is_some());
            if outcome(&b, theirs) == Some(true) {
                assert!(room[..len] == payload[..len], "a fetch brought other bytes");
                successes += 1;
            }
        }
        assert!(room[len..].iter().all(|&byte| byte == 0), "a fetch wrote beyond its buffer");
        a.node.transport.revoke(ours);
    }
    bench.exchange(&mut a, &mut b, 100);
    if successes == 0 {
        assert!(!bench.demands_direct_transfers(), "no direct transfer succeeded");
        bench.skip("the transport makes no direct transfers");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    EmptyGrant,
    CutGrant,
    Revoked,
    WeClose,
    PeerCloses,
    PeerIsDropped,
}

pub fn every_fetch_ends_before_its_link(bench: &Bench<'_>) {
    use Mishap::*;
    let ticket = Ticket(0);
    for mishap in [EmptyGrant, CutGrant, Revoked, WeClose, PeerCloses, PeerIsDropped] {
        let mut room = vec![0; LEN];
        let (mut a, mut b) = bench.pair();
        bench.exchange(&mut a, &mut b, 100);
        let mut grant = expose(&mut a, ticket, pattern(0, LEN)).unwrap_or_default();
        match mishap {
            EmptyGrant => grant.clear(),
            CutGrant => grant.truncate(grant.len() / 2),
            Revoked if !grant.is_empty() => a.node.transport.revoke(ticket),
            _ => {}
        }
        // SAFETY: `room` was declared first, and is next used after the fetch has ended.
        if !unsafe { fetch(&mut b, ticket, &grant, (&mut room[..]).into()) } {
            continue;
        }
        match mishap {
            WeClose => b.node.close(b.link),
            PeerCloses => a.node.close(a.link),
            _ => {}
        }
        let mut peer = (mishap != PeerIsDropped).then_some(a);
        // The recorder panics if `closed` comes first.
        bench.until(&format!("the fetch ends ({mishap:?})"), || {
            peer.iter_mut().for_each(|peer| bench.poll(&mut peer.node));
            bench.poll(&mut b.node);
            outcome(&b, ticket).is_some()
        });
        if outcome(&b, ticket) == Some(true) {
            assert!(room == pattern(0, LEN), "a fetch brought other bytes ({mishap:?})");
        }
    }
}

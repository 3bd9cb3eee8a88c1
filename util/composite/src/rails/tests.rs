//! What the rails pass on, between the engine and simulated rails.

use std::sync::Arc;

use proptest::prelude::*;
use weft_api::{Errno, Info};
use weft_transport::{LinkId, Network, Sink, Transport};
use weft_transport_kit::sim::{Conditions, Direct, Plane, World, address};
use weft_transport_kit::{Contract, Landings, Node, Recorder, pattern};

use super::Bundle;
use super::frame::{Control, DATA, Header, Hello, WINDOW};
use super::incoming::Incoming;
use super::links::Links;
use super::receive::RailSink;

fn bundle(rails: &[World]) -> Bundle {
    Bundle(rails.iter().map(|rail| Arc::new(rail.clone()) as _).collect())
}

#[test]
fn the_contract_holds_when_rails_cut_writes_short() {
    let conditions = Conditions { cuts: 0.2, direct: Direct::Any, ..Conditions::default() };
    let bundle = bundle(&[1, 2, 3].map(|seed| World::new(seed, conditions)));
    Contract::new(|| bundle.open(&Info::default()).unwrap()).check();
}

#[test]
fn the_contract_holds_when_rails_have_a_memory_plane() {
    let rails = [(1, Plane::Ordered), (2, Plane::Unordered)].map(|(seed, plane)| {
        World::new(seed, Conditions { plane, direct: Direct::Late, ..Conditions::default() })
    });
    let bundle = bundle(&rails);
    Contract::new(|| bundle.open(&Info::default()).unwrap())
        .with_clock(rails[0].clone())
        .with_direct_transfers()
        .with_regions(&bundle)
        .check();
}

#[test]
fn shared_bodies_and_landings_reach_every_rail_as_they_are() {
    let rails = [1, 2].map(|seed| World::new(seed, Conditions::default()));
    let [mut a, mut b] =
        [(); 2].map(|()| Node::new(bundle(&rails).open(&Info::default()).unwrap()));
    assert_eq!([1, 2].map(|it| a.transport.is_listening(&address(it))), [Some(true), Some(false)]);
    let link = a.connect(&address(1));
    b.record.landings = Landings::Shared(5000);
    rails.iter().for_each(|rail| rail.set(|it| it.pace = 3000));
    for round in 0..500 {
        a.progress();
        b.progress();
        if round % 50 == 10 {
            a.write_with(link, 16, 40_000, |to, head, body| {
                to.write_shared(link, head, body.into(), false)
            });
        }
    }
    assert!(b.received(LinkId(0)) == 10 * 40_016 && b.is_intact(LinkId(0)));
    for counts in rails.map(|rail| rail.counts()) {
        assert!(counts.written_shared > 100_000 && counts.landed_shared > 0, "{counts:?}");
    }
}

#[test]
fn a_rail_hears_that_the_engine_prefers_a_pause() {
    for pauses in [false, true] {
        let (mut links, mut engine) = (Links::new(Vec::new(), 0), Recorder::default());
        engine.pauses = pauses;
        assert_eq!(RailSink::new(0, &mut links, &mut engine).prefers_pause(), pauses);
    }
}

#[test]
fn a_rail_that_overruns_its_landing_ends_the_link() {
    let (mut links, mut engine) = (Links::new(Vec::new(), 0), Recorder::default());
    engine.landings = Landings::Plain(100);
    let (mut sink, link) = (RailSink::new(0, &mut links, &mut engine), LinkId(0));
    sink.opened(link, &[1], &[]);
    let mut bytes = Vec::new();
    Control::Hello(Hello { token: 1, joins: 0, name: 1, rails: Vec::new() }).encode(&mut bytes);
    bytes.extend(Header { kind: DATA, len: 10, value: 0 }.encode());
    sink.receive(link, &bytes);
    assert_eq!(sink.landing(link).unwrap().len(), 10);
    sink.landed(link, 11);
    links.report(&mut engine);
    assert!(engine.link(link).bytes.is_empty());
    assert_eq!(engine.link(link).closed.as_ref().unwrap().errno(), Errno::EIO);
}

#[test]
fn version_1_is_refused_by_a_caller_and_by_a_callee() {
    const HELLO: &[u8] = b"\xa1\x0c\0\0\x01\0\0\0rail\0\0\0\0\0\0\0\0";
    let rails = [World::new(1, Conditions::default())];
    let mut old = Node::new(Box::new(rails[0].transport(None).unwrap()));
    let mut new = Node::new(bundle(&rails).open(&Info::default()).unwrap());
    let call = new.connect(&address(0));
    old.connect(&address(1));
    for round in 0..8 {
        old.progress();
        new.progress();
        for link in [LinkId(0), LinkId(1)].into_iter().filter(|_| round == 3) {
            old.transport.write(link, &[], HELLO, false);
        }
    }
    let cause = new.cause(call).unwrap().to_string();
    assert!(cause.contains("wire version 1.2, and this side 2.2"), "{cause}");
    assert_eq!(new.record.links().len(), 1, "the caller was admitted");
    for link in old.record.links() {
        assert!(link.closed.is_some() && link.bytes[4..12] == *b"\x02\0\0\0rail", "{link:?}");
    }
}

#[test]
fn bytes_beyond_the_window_and_endless_gaps_are_refused() {
    let refusal = |offsets: &mut dyn Iterator<Item = u64>| {
        let mut incoming = Incoming::default();
        offsets.map(|at| incoming.accept(at, &[0], |_| ())).find_map(Result::err)
    };
    assert_eq!(refusal(&mut (WINDOW - 20_000..WINDOW)), None);
    assert_eq!(refusal(&mut (WINDOW..=WINDOW)).unwrap().errno(), Errno::EPROTO);
    assert_eq!(refusal(&mut (1..20_000).step_by(2)).unwrap().errno(), Errno::EPROTO);
}

proptest! {
    #![proptest_config(crate::tests::seeded(200))]

    #[test]
    fn overlapping_pieces_in_any_order_are_delivered_once(
        scale in prop::sample::select(vec![1usize, 1000]),
        pieces in prop::collection::vec((0..300usize, 0..60usize), 0..40),
    ) {
        let (mut incoming, mut delivered, mut has_come) = (Incoming::default(), Vec::new(), [false; 361]);
        for (offset, len) in pieces {
            let deliver = |bytes: &[u8]| delivered.extend_from_slice(bytes);
            incoming.accept((offset * scale) as u64, pattern(offset * scale, len * scale), deliver).unwrap();
            has_come[offset..offset + len].fill(true);
            prop_assert_eq!(&delivered, pattern(0, scale * has_come.iter().position(|it| !it).unwrap()));
        }
    }
}

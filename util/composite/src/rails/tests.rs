//! What the rails pass on, between the engine and simulated rails.

use std::sync::Arc;

use weft_api::{Errno, Info};
use weft_transport::{LinkId, Network, Sink};
use weft_transport_kit::sim::{Conditions, Direct, World, address};
use weft_transport_kit::{Contract, Landings, Node, Recorder};

use super::Bundle;
use super::frame::{Kind, header};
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
    sink.receive(link, &header(Kind::Data, 10, 0));
    assert_eq!(sink.landing(link).unwrap().len(), 10);
    sink.landed(link, 11);
    links.report_ends(&mut engine);
    assert!(engine.link(link).bytes.is_empty());
    assert_eq!(engine.link(link).closed.as_ref().unwrap().errno(), Errno::EIO);
}

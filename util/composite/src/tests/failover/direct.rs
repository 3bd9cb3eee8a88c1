//! Direct transfers over rails that have a memory plane.

use std::time::Duration;

use weft_transport::{Intent, Path, RemoteMemory, Transport};
use weft_transport_kit::sim::{Conditions, Direct, Plane};

use super::host::LINK;
use super::mover::{Mover, Way};
use super::net::{FAILOVER, Net, SECOND, STEP};
use super::rail::Traits;

const LONG: usize = 1 << 20;

struct Scene {
    net: Net,
    mover: Mover,
}

impl Scene {
    fn fresh(planes: &[Plane]) -> Self {
        Self::with_traits(planes, Traits::default())
    }

    fn with_traits(planes: &[Plane], traits: Traits) -> Self {
        let rail = |&plane| Conditions { plane, direct: Direct::Late, ..Conditions::default() };
        let net = Net::new(0, &planes.iter().map(rail).collect::<Vec<_>>(), traits, 0);
        Self { mover: Mover::new(&net, 4 * LONG), net }
    }

    /// Two rails, both of which are up.
    fn bonded() -> Self {
        let mut scene = Self::fresh(&[Plane::Ordered; 2]);
        assert_eq!(scene.transfer(Way::Write, LONG, SECOND), Some(true));
        scene.net.run(SECOND);
        scene
    }

    fn wait(&mut self, span: Duration) -> Option<bool> {
        self.net.run_until(span, |net| self.mover.outcome(net).is_some());
        self.mover.finish(&mut self.net)
    }

    fn transfer(&mut self, way: Way, len: usize, span: Duration) -> Option<bool> {
        self.mover.start(&mut self.net, way, len);
        self.wait(span)
    }

    /// How many stripes each rail has moved.
    fn stripes(&self) -> Vec<usize> {
        let counts = self.net.worlds.iter().map(|world| world.counts());
        counts.map(|counts| counts.accessed + counts.fetched).collect()
    }
}

#[test]
fn even_the_first_transfer_is_shared_by_all_rails_and_the_stream_carries_none_of_it() {
    for way in [Way::Write, Way::Read] {
        let mut scene = Scene::fresh(&[Plane::Ordered, Plane::Unordered, Plane::Immediate]);
        assert_eq!(scene.transfer(way, LONG, SECOND / 4), Some(true));
        assert_eq!(scene.stripes(), [1; 3]);
        assert_eq!(scene.transfer(way, 4 * LONG - 1, SECOND / 4), Some(true));
        assert_eq!(scene.stripes(), [3; 3]);
        for counts in scene.net.worlds.iter().map(|world| world.counts()) {
            assert!(counts.written < 500 && counts.described == 3, "{counts:?}");
        }
    }
}

#[test]
fn a_payload_is_shared_by_the_rails_that_are_up_and_willing() {
    let mut scene = Scene::fresh(&[Plane::Ordered; 3]);
    for expected in [[1, 0, 0], [2, 1, 1]] {
        assert_eq!(scene.transfer(Way::Payload, LONG, SECOND), Some(true));
        assert_eq!(scene.stripes(), expected);
        scene.net.run(SECOND);
    }
    scene.net.worlds[1].set(|it| it.direct = Direct::Never);
    assert_eq!(scene.transfer(Way::Payload, LONG + 1, SECOND), Some(true));
    assert_eq!(scene.stripes(), [3, 1, 2]);
    scene.net.worlds[1].set(|it| it.direct = Direct::Failing);
    assert_eq!(scene.transfer(Way::Payload, LONG, SECOND), Some(false));
}

#[test]
fn short_accesses_take_one_rail_and_signals_the_stream() {
    let mut scene = Scene::fresh(&[Plane::Ordered; 2]);
    let key = scene.mover.regions[1].as_ref().unwrap().key();
    let paths = [(true, 8), (true, 65), (false, 8), (false, LONG)].map(|(writes, len)| {
        scene.net.hosts[0].transport().path(LINK, Intent { writes, len, key, is_quiet: true })
    });
    assert_eq!(paths, [Path::Stream, Path::ByKey, Path::ByKey, Path::ByGrant]);
    scene.net.hosts[1].is_stopped = true;
    for way in [Way::Write, Way::Read] {
        assert_eq!(scene.transfer(way, 16 << 10, SECOND), Some(true));
    }
    assert_eq!(scene.stripes(), [2, 0]);
}

#[test]
fn a_stopped_target_costs_no_rail() {
    let mut scene = Scene::bonded();
    scene.net.hosts[1].is_stopped = true;
    for _ in 0..30 {
        assert_eq!(scene.transfer(Way::Write, 40_000, SECOND), Some(true));
        scene.net.run(SECOND / 10);
    }
    assert_eq!((scene.stripes(), scene.net.hosts[0].warnings()), (vec![31, 31], 0));
}

#[test]
fn a_rail_that_never_answers_is_waited_for_once() {
    for is_cut in [true, false] {
        let mut scene = Scene::fresh(&[Plane::Immediate; 2]);
        if is_cut {
            scene.net.cut(1);
        } else {
            scene.net.hosts[1].is_stopped = true;
        }
        assert_eq!(scene.transfer(Way::Write, LONG, FAILOVER), Some(true));
        assert_eq!(scene.transfer(Way::Write, LONG, 10 * STEP), Some(true));
    }
}

#[test]
fn the_stripes_of_a_lost_rail_move_to_another_and_the_rail_is_taken_back() {
    for (way, rail) in [(Way::Write, 0), (Way::Write, 1), (Way::Read, 0), (Way::Read, 1)] {
        let mut scene = Scene::bonded();
        scene.mover.start(&mut scene.net, way, 4 * LONG);
        scene.net.cut(rail);
        assert_eq!(scene.wait(FAILOVER), Some(true));
        assert_eq!(scene.transfer(way, LONG, 10 * STEP), Some(true));
        assert_eq!((scene.stripes()[rail], scene.net.hosts[0].warnings()), (1, 1));
        scene.net.restore(rail);
        scene.net.run(SECOND);
        assert_eq!(scene.transfer(way, LONG, 10 * STEP), Some(true));
        assert_eq!(scene.stripes()[rail], 2);
    }
}

#[test]
fn a_write_on_a_lost_rail_waits_until_the_peer_has_given_that_up_but_a_read_does_not() {
    for (way, while_stopped) in [(Way::Write, None), (Way::Read, Some(true))] {
        let mut scene = Scene::bonded();
        scene.mover.start(&mut scene.net, way, LONG);
        scene.net.hosts[1].is_stopped = true;
        scene.net.reset(1);
        assert_eq!(scene.wait(SECOND), while_stopped);
        scene.net.hosts[1].is_stopped = false;
        assert_eq!(while_stopped.or_else(|| scene.wait(SECOND / 4)), Some(true));
    }
}

#[test]
fn a_stripe_that_one_rail_turns_down_takes_another_and_fails_only_on_all() {
    let mut scene = Scene::bonded();
    for (rail, expected) in [(0, true), (1, false)] {
        scene.net.worlds[rail].set(|it| it.mishaps = 1.0);
        assert_eq!(scene.transfer(Way::Write, LONG, SECOND), Some(expected));
    }
}

#[test]
fn a_transfer_outlives_its_own_region_but_not_the_peers() {
    for (side, expected) in [(0, true), (1, false)] {
        let mut scene = Scene::fresh(&[Plane::Ordered; 2]);
        scene.mover.start(&mut scene.net, Way::Write, LONG);
        scene.mover.regions[side] = None;
        assert_eq!(scene.wait(SECOND), Some(expected));
    }
}

#[test]
fn a_write_whose_region_closes_is_left_to_the_stream_only_if_it_had_not_begun() {
    for has_begun in [false, true] {
        let mut scene = Scene::fresh(&[Plane::Immediate, Plane::Ordered]);
        assert_eq!(scene.transfer(Way::Write, LONG, SECOND), Some(true));
        scene.mover.regions[1].take_if(|_| !has_begun);
        scene.mover.start(&mut scene.net, Way::Write, LONG);
        scene.mover.regions[1] = None;
        assert_eq!(scene.wait(SECOND), Some(false));
        assert_eq!(scene.net.hosts[0].ledger.interrupted, usize::from(has_begun));
    }
}

#[test]
fn a_close_takes_the_stripes_back_from_rails_that_are_cut() {
    let mut scene = Scene::bonded();
    (0..2).for_each(|rail| scene.net.cut(rail));
    scene.mover.start(&mut scene.net, Way::Write, LONG);
    scene.net.hosts[0].transport().close(LINK);
    assert_eq!(scene.wait(FAILOVER + SECOND / 4), Some(false));
    assert!(scene.net.hosts[0].ledger.cause.is_some());
}

#[test]
fn a_sender_has_a_payload_back_only_when_no_rail_can_read_it() {
    for has_lasting_offers in [false, true] {
        let traits = Traits { has_lasting_offers, ..Traits::default() };
        let mut scene = Scene::with_traits(&[Plane::Ordered; 2], traits);
        scene.net.send(1, 100, 100);
        (0..2).for_each(|rail| scene.net.cut(rail));
        scene.mover.start(&mut scene.net, Way::Payload, LONG);
        scene.net.hosts[1].transport().close(LINK);
        scene.net.run(SECOND / 4);
        assert_eq!(scene.net.hosts[1].ledger.cause.is_none(), has_lasting_offers);
        (0..2).for_each(|rail| scene.net.restore(rail));
        scene.net.run(SECOND);
        assert!(scene.net.hosts[1].ledger.cause.is_some());
    }
}

#[test]
fn there_is_no_plane_unless_every_rail_has_one() {
    let mut scene = Scene::fresh(&[Plane::Ordered, Plane::Absent]);
    assert!(scene.net.hosts[0].transport().remote_memory().is_none());
}

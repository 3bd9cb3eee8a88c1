//! A link whose rails fail, on a virtual clock.
//!
//! `WEFT_SEEDS=FIRST..END` chooses the seeds of the random runs; a failure prints its own.

mod direct;
mod host;
mod mover;
mod net;
mod rail;
mod random;

use weft_transport::Transport;
use weft_transport_kit::sim::Conditions;

use self::net::{FAILOVER, Net, SECOND, STEP};
use self::rail::Traits;

const LONG: usize = 100_000;

fn two_rails(knows_listeners: bool) -> Net {
    Net::new(0, &[Conditions::default(); 2], Traits { knows_listeners, ..Traits::default() }, 0)
}

fn warnings(net: &Net) -> [usize; 2] {
    net.hosts.each_ref().map(|host| host.warnings())
}

#[test]
fn short_messages_use_one_rail_and_few_acks_and_then_no_timer() {
    let mut net = two_rails(false);
    let before = net.worlds[0].counts().written;
    for _ in 0..100 {
        net.send(0, 1000, 100);
        net.run(STEP);
    }
    net.run(SECOND);
    assert!(net.has_delivered_all());
    assert_eq!(net.worlds[1].counts().accepted, 0);
    let acks = net.worlds[0].counts().written - before - 1000 * 108;
    assert!(acks <= 12 * 16, "{acks} bytes of acks");
    assert!(net.hosts.iter().all(|host| host.deadline().is_none()));
}

#[test]
fn each_loss_costs_one_warning_and_the_rail_is_taken_back() {
    let mut net = two_rails(false);
    for (losses, rail) in (1..).zip([0, 1, 0, 1]) {
        net.cut(rail);
        // This outlasts several calls on the rail.
        for _ in 0..8 {
            net.send(0, LONG, LONG);
            net.run(FAILOVER);
            assert!(net.has_delivered_all());
        }
        assert_eq!(net.hosts[0].warnings(), losses);
        net.restore(rail);
        let before = net.worlds[rail].counts().written;
        for _ in 0..20 {
            net.send(0, LONG, LONG);
            net.run(SECOND / 5);
        }
        assert!(net.worlds[rail].counts().written > before + 2 * LONG);
    }
}

#[test]
fn a_request_and_its_reply_wait_for_one_failover() {
    let mut net = two_rails(false);
    net.cut(0);
    net.send(1, 8, 8);
    assert!(net.run_until(FAILOVER, Net::has_delivered_all));
    net.send(0, 8, 8);
    assert!(net.run_until(3 * STEP, Net::has_delivered_all));
}

#[test]
fn a_stop_of_either_process_is_no_loss() {
    for stopped in [[true, false], [false, true], [true, true]] {
        let mut net = two_rails(false);
        net.send(0, 100, 100);
        (net.hosts[0].is_stopped, net.hosts[1].is_stopped) = stopped.into();
        net.run(60 * SECOND);
        net.hosts.iter_mut().for_each(|host| host.is_stopped = false);
        net.run(FAILOVER);
        assert!(net.has_delivered_all() && net.hosts.iter().all(|host| host.ledger.is_open));
        assert_eq!(warnings(&net), [0; 2]);
    }
}

#[test]
fn a_cut_of_all_rails_is_waited_out() {
    let mut net = two_rails(false);
    net.send(0, LONG, LONG);
    net.run(SECOND);
    (0..2).for_each(|rail| net.cut(rail));
    (0..2).for_each(|side| net.send(side, LONG, LONG));
    net.run(60 * SECOND);
    net.restore(1);
    assert!(net.run_until(FAILOVER, Net::has_delivered_all));
}

#[test]
fn a_link_is_mended_although_neither_side_admits_callers() {
    for cut in [0, 1] {
        let mut net = two_rails(false);
        net.hosts.iter_mut().for_each(|host| host.transport().admit_callers(false));
        net.cut(cut);
        net.reset(0);
        net.send(0, 8, 8);
        assert!(net.run_until(FAILOVER, Net::has_delivered_all), "{net}");
    }
}

#[test]
fn a_death_is_noticed_at_once_and_costs_no_warning() {
    for (knows_listeners, len) in [(false, 8), (false, LONG), (true, 8), (true, LONG)] {
        let mut net = two_rails(knows_listeners);
        for span in [SECOND, STEP / 2] {
            net.send(0, len, len);
            net.run(span);
        }
        net.hosts[0].kill();
        net.run(STEP);
        assert!(net.has_delivered_all() && net.hosts[1].ledger.cause.is_some());
        assert_eq!(warnings(&net), [0; 2]);
    }
}

#[test]
fn a_death_is_noticed_although_another_rail_is_cut() {
    let mut net = two_rails(false);
    net.send(0, LONG, LONG);
    net.run(SECOND);
    net.cut(0);
    net.hosts[0].kill();
    assert!(net.run_until(FAILOVER, |net| net.hosts[1].ledger.cause.is_some()));
}

#[test]
fn a_restarted_peer_is_not_taken_for_the_old_one() {
    let mut net = two_rails(true);
    net.hosts[1].kill();
    net.send(0, 8, 8);
    let restart = |world: &weft_transport_kit::sim::World| world.transport(Some(1)).unwrap();
    let rails = net.worlds.iter().map(|world| Box::new(restart(world)) as _).collect();
    let addressing = net.worlds.iter().map(weft_transport::Network::addressing).collect();
    net.hosts[1].rails = Some(crate::rails::Rails::new(rails, addressing).unwrap());
    assert!(net.run_until(10 * STEP, |net| net.hosts[0].ledger.cause.is_some()));
    assert_eq!((net.hosts[0].ledger.confirmed, net.hosts[1].ledger.received), (0, 0));
}

#[test]
fn parting_waits_for_the_peer_but_not_for_a_tick() {
    let mut net = two_rails(false);
    net.hosts[1].is_stopped = true;
    net.send(0, 100, 100);
    net.run(STEP);
    assert_eq!(net.hosts[0].ledger.confirmed, 100, "a rail's word is enough");
    net.hosts[0].transport().part();
    net.run(STEP);
    assert_eq!(net.hosts[0].ledger.confirmed, 0);
    net.hosts[1].is_stopped = false;
    for _ in 0..3 {
        net.send(0, 100, 100);
        net.run(2 * STEP);
        assert_eq!(net.hosts[0].ledger.confirmed, net.hosts[0].wanted);
    }
}

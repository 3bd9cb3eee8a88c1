//! Late, dead, restarted, absent and foreign peers, and paths that change.

use fastrand::Rng;
use weft_api::{Errno, Error, Flags};
use weft_reliable::Nanos;

use crate::host::{Host, Setup, run, start};
use crate::network::{MICROSECOND, MILLISECOND, Net, Parcel, SECOND, calm};

fn wait(net: &Net, hosts: &mut [Host], span: Nanos) {
    run(net, hosts, span, |_| false);
}

/// Sends `len` bytes to a host that may not exist. Returns how that ended, and after how long.
fn send(net: &Net, hosts: &mut [Host], from: usize, to: u8, len: usize) -> (Option<Error>, Nanos) {
    let begun = net.world().now;
    let mut payload = (0..251).collect::<Vec<u8>>().repeat(len / 251 + 1);
    payload.truncate(len);
    let receive = hosts.get_mut(to as usize).map(|host| host.receive(from as u8, len));
    let context = hosts[from].send(to, payload.clone(), Flags::DELIVERY_COMPLETE).unwrap();
    assert!(run(net, hosts, 1000 * SECOND, |hosts| hosts[from].outcome(context).is_some()));
    let error = hosts[from].outcome(context).unwrap().clone().err();
    if error.is_none() {
        assert!(hosts[to as usize].outcome(receive.unwrap()) == Some(&Ok(payload)));
    }
    (error, net.world().now - begun)
}

fn talk(net: &Net, hosts: &mut [Host], from: usize, to: u8, len: usize) -> Nanos {
    let (error, took) = send(net, hosts, from, to, len);
    assert_eq!(error, None);
    took
}

#[test]
fn a_late_server_is_reached() {
    let net = calm();
    let mut hosts = start(&net, 1, &Setup { peer_timeout: None, ..Setup::default() });
    hosts[0].send(1, b"early".to_vec(), Flags::empty()).unwrap();
    wait(&net, &mut hosts, 600 * SECOND);
    hosts.push(Host::start(&net, 1, &Setup::default()));
    let context = hosts[1].receive(0, 8);
    wait(&net, &mut hosts, SECOND);
    assert_eq!(hosts[1].outcome(context), Some(&Ok(b"early".to_vec())));
}

#[test]
fn a_dead_peer_times_out_and_others_go_on() {
    let net = calm();
    let mut hosts = start(&net, 3, &Setup::default());
    talk(&net, &mut hosts, 0, 2, 8);
    hosts.pop().unwrap().kill();
    for words in ["stopped answering", "does not answer"] {
        let (error, took) = send(&net, &mut hosts, 0, 2, 1 << 20);
        let error = error.unwrap();
        assert!(
            error.errno() == Errno::EHOSTUNREACH && error.to_string().contains(words),
            "{error}"
        );
        assert!(error.to_string().contains("fi_addr://02"), "{error}");
        assert!((119 * SECOND..121 * SECOND).contains(&took), "{took}");
        talk(&net, &mut hosts, 0, 1, 8);
    }
}

#[test]
fn links_to_vanished_clients_are_forgotten() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup::default());
    talk(&net, &mut hosts, 1, 0, 8);
    wait(&net, &mut hosts, SECOND);
    hosts.pop().unwrap().kill();
    let before = net.world().routes;
    wait(&net, &mut hosts, 121 * SECOND);
    assert_eq!(net.world().routes, before - 1);
}

#[test]
fn a_peer_that_closes_is_noticed_at_once() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup::default());
    talk(&net, &mut hosts, 0, 1, 8);
    let context = hosts[0].send(1, vec![0; 1 << 20], Flags::DELIVERY_COMPLETE).unwrap();
    hosts.pop();
    wait(&net, &mut hosts, MILLISECOND);
    assert_eq!(hosts[0].outcome(context).unwrap().clone().unwrap_err().errno(), Errno::ECONNRESET);
}

#[test]
fn a_restarted_peer_is_told_from_the_old_one() {
    for tells_source in [false, true] {
        let net = calm();
        net.world().weather.tells_source = tells_source;
        let mut hosts = start(&net, 2, &Setup::default());
        let restart = |hosts: &mut Vec<Host>| {
            talk(&net, hosts, 0, 1, 8);
            wait(&net, hosts, SECOND);
            hosts.pop().unwrap().kill();
            hosts.push(Host::start(&net, 1, &Setup::default()));
        };
        restart(&mut hosts);
        let context = hosts[0].send(1, vec![1], Flags::DELIVERY_COMPLETE).unwrap();
        wait(&net, &mut hosts, 10 * MILLISECOND);
        let error = hosts[0].outcome(context).unwrap().clone().unwrap_err();
        assert_eq!(error.errno(), Errno::ECONNRESET);

        // When the successor speaks first, the answer is not lost on the old link.
        restart(&mut hosts);
        talk(&net, &mut hosts, 1, 0, 8);
        talk(&net, &mut hosts, 0, 1, 8);
    }
}

#[test]
fn a_peer_that_stays_away_is_not_unreachable() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup { eager_limit: 1 << 20, ..Setup::default() });
    hosts[1].set_away(true);
    let receive = hosts[1].receive(0, 1 << 20);
    hosts[0].send(1, vec![9; 1 << 20], Flags::DELIVERY_COMPLETE).unwrap();
    wait(&net, &mut hosts, 3600 * SECOND);
    assert!(hosts.iter().all(|host| host.outcomes.is_empty()));
    hosts[1].set_away(false);
    wait(&net, &mut hosts, 10 * MILLISECOND);
    assert!(hosts[1].outcome(receive) == Some(&Ok(vec![9; 1 << 20])));
    assert_eq!(hosts[0].counts().retransmitted, 0);
}

#[test]
fn only_peers_with_the_same_key_get_in() {
    let keyed = |key| Setup { key, ..Setup::default() };
    for (caller, callee, words) in [
        (Some("a"), Some("b"), "different keys"),
        (None, Some("b"), "only one side"),
        (Some("a"), None, "only one side"),
    ] {
        let net = calm();
        let mut hosts =
            [Host::start(&net, 0, &keyed(caller)), Host::start(&net, 1, &keyed(callee))];
        let (error, took) = send(&net, &mut hosts, 0, 1, 8);
        let error = error.unwrap();
        assert_eq!(error.errno(), Errno::EKEYREJECTED);
        assert!(error.to_string().contains(words), "{error}");
        assert!(took < MILLISECOND && hosts[1].outcomes.is_empty());
        assert_eq!(hosts[1].counts().refused, 1);
    }
}

#[test]
fn another_wire_version_is_refused_by_name() {
    [false, true].into_iter().for_each(refuse_version_one);
}

fn refuse_version_one(tells_source: bool) {
    let net = calm();
    net.world().weather.tells_source = tells_source;
    let mut hosts = start(&net, 1, &Setup::default());
    net.world().tap = Some(Vec::new());
    let context = hosts[0].send(1, vec![], Flags::DELIVERY_COMPLETE).unwrap();
    let (_, mut bytes) = net.world().tap.take().unwrap().remove(0);
    bytes[2] = 1;
    net.world().post(1, Parcel::Datagram { from: 0, bytes });
    net.world().weather.delay = 100 * MICROSECOND;
    hosts.push(Host::start(&net, 1, &Setup::default()));
    net.world().weather.path_limit = Some(20);
    wait(&net, &mut hosts, MILLISECOND);
    let error = hosts[0].outcome(context).unwrap().clone().unwrap_err();
    assert_eq!(error.errno(), Errno::EPROTO);
    assert!(error.to_string().contains("wire version 2."), "{error}");
}

/// How many handles the data packets and reports to this host have named.
fn links_in_use(datagrams: &[(u8, Vec<u8>)], host: u8) -> usize {
    let data = datagrams.iter().filter(|(to, bytes)| *to == host && bytes[3] == 6);
    data.map(|(_, bytes)| &bytes[4..12]).collect::<std::collections::HashSet<_>>().len()
}

#[test]
fn peers_that_call_each_other_at_once_use_one_link() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup::default());
    let receives = [hosts[0].receive(1, 8), hosts[1].receive(0, 8)];
    hosts[0].send(1, vec![0], Flags::empty()).unwrap();
    hosts[1].send(0, vec![1], Flags::empty()).unwrap();
    wait(&net, &mut hosts, 10 * MILLISECOND);
    assert_eq!(hosts[0].outcome(receives[0]), Some(&Ok(vec![1])));
    assert_eq!(hosts[1].outcome(receives[1]), Some(&Ok(vec![0])));
    net.world().tap = Some(Vec::new());
    talk(&net, &mut hosts, 0, 1, 8);
    talk(&net, &mut hosts, 1, 0, 8);
    let datagrams = net.world().tap.take().unwrap();
    assert_eq!([0, 1].map(|host| links_in_use(&datagrams, host)), [1, 1]);
}

#[test]
fn a_late_starter_that_calls_does_not_wait_for_our_next_hello() {
    let net = calm();
    let mut hosts = start(&net, 1, &Setup::default());
    hosts[0].send(1, vec![], Flags::empty()).unwrap();
    wait(&net, &mut hosts, 10 * SECOND);
    hosts.push(Host::start(&net, 1, &Setup::default()));
    assert!(talk(&net, &mut hosts, 1, 0, 8) < MILLISECOND);
}

#[test]
fn silent_callers_are_limited_and_make_way() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup::default());
    net.world().tap = Some(Vec::new());
    hosts[0].send(2, vec![], Flags::empty()).unwrap();
    let (_, hello) = net.world().tap.take().unwrap().remove(0);
    let routes = net.world().routes;
    let call = |number: u16| {
        let mut bytes = hello.clone();
        // The caller's handle starts its greeting.
        bytes[12..14].copy_from_slice(&(1000 + number).to_le_bytes());
        net.world().post(1, Parcel::Datagram { from: 0, bytes });
    };
    net.world().routings = 0;
    (0..4200).for_each(call);
    wait(&net, &mut hosts, 9 * SECOND);
    assert_eq!(hosts[1].counts().refused, 4200 - 4096);
    assert_eq!(net.world().routings, 4096);
    assert_eq!(net.world().routes - routes, 4096);

    // Only a caller that has a place is answered again.
    net.world().tap = Some(Vec::new());
    [0, 4199].into_iter().for_each(call);
    wait(&net, &mut hosts, MILLISECOND);
    assert_eq!(net.world().tap.take().unwrap().iter().filter(|(to, _)| *to == 0).count(), 1);
    assert!(talk(&net, &mut hosts, 0, 1, 8) < 3 * SECOND);
    wait(&net, &mut hosts, 11 * SECOND);
    assert_eq!(net.world().routes - routes, 2);
}

#[test]
fn junk_and_the_datagrams_of_an_earlier_life_disturb_nothing() {
    let net = calm();
    let exchange = |hosts: &mut [Host]| {
        talk(&net, hosts, 0, 1, 20_000);
        talk(&net, hosts, 1, 0, 8);
    };
    net.world().tap = Some(Vec::new());
    exchange(&mut start(&net, 2, &Setup::default()));
    let earlier = net.world().tap.take().unwrap();

    let mut hosts = start(&net, 2, &Setup::default());
    let mut rng = Rng::with_seed(2);
    for round in 0..30 {
        exchange(&mut hosts);
        for (to, mut bytes) in earlier.clone() {
            match round % 3 {
                0 => {}
                1 => bytes.truncate(rng.usize(..bytes.len().min(80))),
                _ => {
                    let at = rng.usize(..bytes.len().min(60));
                    bytes[at] = rng.u8(..);
                }
            }
            net.world().post(to, Parcel::Datagram { from: 1 - to, bytes });
        }
    }
    exchange(&mut hosts);
    let counts = hosts[1].counts();
    assert!(counts.stale > 0 && counts.malformed > 0 && counts.foreign > 0, "{counts:?}");
    assert!(hosts.iter().all(|host| host.pending() == 0 && host.counts().retransmitted == 0));
}

#[test]
fn datagrams_follow_the_size_of_the_path() {
    let net = calm();
    net.world().weather.delay = MILLISECOND;
    let mut hosts = start(&net, 2, &Setup { datagram: 8972, ..Setup::default() });
    for limit in [8972, 1472, 600, 4000] {
        net.world().weather.path_limit = Some(limit);
        wait(&net, &mut hosts, 61 * SECOND);
        talk(&net, &mut hosts, 0, 1, 8 << 20);
        net.world().tap = Some(Vec::new());
        talk(&net, &mut hosts, 0, 1, 100_000);
        let sent = net.world().tap.take().unwrap();
        assert_eq!(sent.iter().map(|(_, bytes)| bytes.len()).max(), Some(limit));
    }
}

#[test]
fn a_sender_backs_off_while_the_receiver_is_not_ready() {
    let net = calm();
    let mut hosts = start(&net, 2, &Setup::default());
    talk(&net, &mut hosts, 0, 1, 8);
    net.world().weather.not_ready = 100;
    let receive = hosts[1].receive(0, 8);
    hosts[0].send(1, vec![4; 8], Flags::empty()).unwrap();
    wait(&net, &mut hosts, SECOND);
    let tries = hosts[0].counts().retransmitted;
    assert!((10..30).contains(&tries), "{tries}");
    net.world().weather.not_ready = 0;
    wait(&net, &mut hosts, 101 * MILLISECOND);
    assert_eq!(hosts[1].outcome(receive), Some(&Ok(vec![4; 8])));
}

//! Endpoints that run out of room for callers or of descriptors, or whose process is stopped.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use weft_connect::{HALF_OPEN_LIMIT, PeerTimeout};
use weft_transport::Transport;

use super::rig::{Node, eventually, fresh_name, is_alone};
use crate::connect::Connector;
use crate::connect::hello::KeyDigest;
use crate::connect::identity::Identity;
use crate::connect::listener::Namespace;
use crate::endpoint_segment::EndpointSegment;
use crate::links::Links;
use crate::poller::{Poller, Source};
use crate::regions::{Host, Regions};

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Does upkeep only if the service thread would.
fn upkeep_if_due(node: &mut Node) {
    if node.transport.deadline().is_some_and(|due| due <= Instant::now())
        || node.transport.upkeep_descriptor().is_some_and(weft_transport_kit::is_readable)
    {
        node.upkeep();
    }
}

#[test]
fn silent_callers_hold_few_descriptors_and_keep_no_peer_out() {
    if !is_alone() {
        return;
    }
    let name = fresh_name();
    let (mut server, mut client) = (Node::at(name.clone(), Namespace::Abstract), Node::new());
    let silent: Vec<_> =
        (0..HALF_OPEN_LIMIT + 50).map(|_| Namespace::Abstract.connect(&name).unwrap()).collect();
    let before = open_descriptors();
    server.upkeep();
    assert_eq!(open_descriptors() - before, silent.iter().flatten().count().min(HALF_OPEN_LIMIT));
    client.transport.connect(&name.address()).unwrap();
    eventually(|| {
        [&mut server, &mut client].into_iter().for_each(upkeep_if_due);
        !client.log.opened.is_empty()
    });
    assert_eq!((server.log.opened.len(), server.log.closed.len()), (1, 0));
}

#[test]
fn running_out_of_descriptors_at_any_step_only_delays_a_link() {
    if !is_alone() {
        return;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    for (steps, spare) in (0..3).flat_map(|steps| (0..3).map(move |spare| (steps, spare))) {
        let (mut server, mut client) = (Node::new(), Node::new());
        let mut hoard = Vec::new();
        let mut exhaust_if = |now: bool| {
            if now {
                hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                hoard.truncate(hoard.len() - spare);
            }
        };
        exhaust_if(steps == 0);
        let link = client.transport.connect(&server.transport.address()).unwrap();
        exhaust_if(steps == 1);
        server.upkeep();
        exhaust_if(steps == 2);
        let end = Instant::now() + Duration::from_millis(50);
        eventually(|| {
            [&mut server, &mut client].into_iter().for_each(upkeep_if_due);
            Instant::now() > end
        });
        assert!(spare > 0 || client.log.opened.is_empty());

        drop(hoard);
        eventually(|| {
            [&mut server, &mut client].into_iter().for_each(upkeep_if_due);
            !client.log.opened.is_empty()
        });
        assert_eq!(client.write(link, b"through"), 7);
        server.poll_until(|log| log.received.values().eq([b"through"]));
        assert!(client.log.closed.is_empty() && server.log.closed.is_empty());
    }
}

#[test]
fn callers_stay_in_the_backlog_while_the_links_are_full() {
    if !is_alone() {
        return;
    }
    let (name, mut links, mut client) = (fresh_name(), Links::default(), Node::new());
    let ((own, file), poller) = (EndpointSegment::create().unwrap(), Poller::new().unwrap());
    let host = Host::new(Regions::new(true, PeerTimeout(None)).unwrap(), &own);
    let me = Identity::new(
        name.clone(),
        Namespace::Abstract,
        (KeyDigest::default(), PeerTimeout(None)),
        host,
        file,
    );
    let mut server = Connector::listen(me, &poller).unwrap();
    while links.reserve().is_ok() {}
    client.transport.connect(&name.address()).unwrap();

    let (before, start) = (open_descriptors(), Instant::now());
    server.handle(Source::Listener, start, &mut links, &poller);
    server.tick(start + Duration::from_secs(1), &mut links, &poller);
    assert_eq!(open_descriptors(), before);

    links.release(7);
    server.tick(start + Duration::from_secs(2), &mut links, &poller);
    assert_eq!(links.take_opened(), [7]);
}

#[test]
fn a_call_outlasts_a_stop_that_is_longer_than_the_timeout() {
    if !is_alone() {
        return;
    }
    let (name, timeout) = (fresh_name(), PeerTimeout(Some(Duration::from_millis(500))));
    let mut client = Node::on(Regions::new(true, timeout).unwrap());
    let script = "kill -STOP $PPID; sleep 0.55; kill -CONT $PPID";
    client.transport.connect(&name.address()).unwrap();
    assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    client.upkeep();

    let mut server = Node::at(name, Namespace::Abstract);
    eventually(|| {
        [&mut server, &mut client].into_iter().for_each(upkeep_if_due);
        assert!(client.log.closed.is_empty());
        !client.log.opened.is_empty()
    });
}

#[test]
fn calls_behind_a_shortage_wait_without_attempts_and_a_silent_callee_holds_none_up() {
    if !is_alone() {
        return;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let (silent, mut server, mut client) = (Node::new(), Node::new(), Node::new());
    let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    client.transport.connect(&silent.transport.address()).unwrap();
    drop(hoard);
    let before = open_descriptors();
    let [cancelled, _] =
        [(); 2].map(|()| client.transport.connect(&server.transport.address()).unwrap());
    assert_eq!(open_descriptors(), before);
    client.transport.close(cancelled);
    eventually(|| {
        [&mut server, &mut client].into_iter().for_each(upkeep_if_due);
        !client.log.opened.is_empty()
    });
    assert_eq!((server.log.opened.len(), client.log.closed.len()), (1, 1));
}

#[test]
fn a_lasting_shortage_fails_all_calls_within_one_timeout() {
    if !is_alone() {
        return;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let timeout = PeerTimeout(Some(Duration::from_millis(100)));
    let mut client = Node::on(Regions::new(true, timeout).unwrap());
    let names = [(); 5].map(|()| fresh_name());
    let _hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    names.iter().for_each(|name| _ = client.transport.connect(&name.address()).unwrap());
    eventually(|| {
        upkeep_if_due(&mut client);
        !client.log.closed.is_empty()
    });
    assert_eq!(client.log.closed.len(), names.len());
}

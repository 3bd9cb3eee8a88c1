//! Endpoints of one domain that run apart, and workers that are joined when both are at work.

use std::sync::{Arc, Barrier};
use std::thread;

use weft_api::{
    Access, AvAttr, AvFlags, Bind, Caps, Context, EndpointType, Event, PeerId, Resource, RxAttr,
    Token,
};

use crate::emulator::Emulator;
use crate::harness::{End, Site, for_each, next_event};

fn rxm() -> Site {
    let providers = [weft_verbs::provider(), weft_rxm::provider()];
    Site::offering(providers, EndpointType::RDM, Caps::MSG | Caps::RMA).unwrap()
}

fn efa() -> Option<Site> {
    Emulator::find()?;
    Some(Site::open(weft_efa::provider(), EndpointType::RDM).unwrap())
}

/// Unconnected endpoints with a queue each, and their numbers in the address vector that they share.
fn open(site: &Site, count: usize) -> Vec<(End, PeerId)> {
    let vector = site.domain.clone().address_vector(&AvAttr::default()).unwrap();
    let open = |_| {
        let end = site.end(&site.info);
        end.endpoint.bind(Resource::AddressVector(vector.clone()), Bind::empty()).unwrap();
        end.endpoint.enable().unwrap();
        let peer = vector.insert(&end.endpoint.address().unwrap(), AvFlags::empty()).unwrap();
        (end, peer)
    };
    (0..count).map(open).collect()
}

fn exchange(site: &Site, sender: &End, (receiver, peer): (&End, PeerId), fill: u8) {
    let (payload, room) = (site.buffer(100, fill, Access::SEND), site.buffer(100, 0, Access::RECV));
    room.receive_on(&receiver.endpoint, 2);
    payload.send_on(sender, peer);
    // The two may have one queue.
    let mut contexts = [receiver, sender].map(|end| end.completion().unwrap().context.0);
    contexts.sort_unstable();
    assert_eq!((contexts, room.bytes()), ([1, 2], payload.bytes()));
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Two threads send to each other, and write from one region that they share.
fn work_side_by_side(site: &Site) {
    let (ends, together) = (open(site, 2), Barrier::new(2));
    let source = site.buffer(64, 200, Access::WRITE);
    let targets = [(); 2].map(|()| site.buffer(64, 0, Access::REMOTE_WRITE));
    let work = |side: usize| {
        let ((end, _), (_, peer)) = (&ends[side], &ends[1 - side]);
        for round in 0..24 {
            let (len, fill) = ([8, 9000, 200_000][round % 3], |side| (2 * round + side + 1) as u8);
            let payload = site.buffer(len, fill(side), Access::SEND);
            let room = site.buffer(len, 0, Access::RECV);
            together.wait();
            room.receive_on(&end.endpoint, 2);
            payload.send_on(end, *peer);
            source.start_write(end, *peer, targets[side].remote()).unwrap();
            let ended = [(); 3].map(|()| end.completion().unwrap());
            assert_eq!(ended.iter().filter(|it| it.context == Context(2)).count(), 1);
            assert!(room.bytes() == vec![fill(1 - side); len], "round {round}");
        }
        assert_eq!(targets[side].bytes(), source.bytes());
    };
    thread::scope(|scope| (0..2).for_each(|side| _ = scope.spawn(move || work(side))));
}

#[test]
fn two_threads_have_an_endpoint_each_on_rxm() {
    work_side_by_side(&rxm());
}

#[test]
fn two_threads_have_an_endpoint_each_on_efa() {
    efa().iter().for_each(work_side_by_side);
}

fn many_endpoints_work(site: &Site) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: plain system calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
    }
    let ends = open(site, 128);
    ends.iter().for_each(|(end, _)| _ = end.queue.descriptor().unwrap());
    for (fill, [(sender, _), (receiver, peer)]) in (1..).zip(ends.as_chunks().0) {
        exchange(site, sender, (receiver, *peer), fill);
    }
}

#[test]
#[ignore = "slow under emulation; the check `crowd` runs it"]
fn a_domain_has_128_endpoints_on_rxm() {
    many_endpoints_work(&rxm());
}

#[test]
fn a_domain_has_128_endpoints_on_efa() {
    efa().iter().for_each(many_endpoints_work);
}

/// Joins the workers of two queues, by an endpoint that is bound to both.
fn join(site: &Site, [first, second]: [&End; 2]) {
    let bridge = site.domain.clone().endpoint(&site.info, Token(0)).unwrap();
    bridge.bind(Resource::CompletionQueue(first.queue.clone()), Bind::SEND).unwrap();
    bridge.bind(Resource::CompletionQueue(second.queue.clone()), Bind::RECV).unwrap();
}

#[test]
fn connections_keep_their_operations_and_events_when_their_workers_join() {
    let site = Site::verbs();
    let shared = site.domain.clone().shared_rx(&RxAttr::default()).unwrap();
    let connections = [site.connection(None), site.connection(Some(&shared))];
    let payload = site.buffer(8, 5, Access::SEND);
    let rooms = [(); 4].map(|()| site.buffer(8, 0, Access::RECV));
    let [(first, first_server), (second, second_server)] = &connections;
    for (server, rooms) in [first_server, second_server].into_iter().zip(rooms.chunks(2)) {
        (0..2).for_each(|index| rooms[index].receive_on(&server.endpoint, 10 + index));
    }
    // One message is in each device queue at the join, and a thread sleeps through it for another.
    for client in [first, second] {
        payload.send_on(client, PeerId::ANY);
        client.completion().unwrap();
    }
    thread::scope(|scope| {
        for server in [first_server, second_server] {
            let received = move || [(); 2].map(|()| server.completion().unwrap().context.0);
            scope.spawn(move || assert_eq!(received(), [10, 11]));
        }
        join(&site, [first_server, second_server]);
        join(&site, [first, second_server]);
        for client in [first, second] {
            payload.send_on(client, PeerId::ANY);
            client.completion().unwrap();
        }
    });
    assert!(rooms.iter().all(|room| room.bytes() == payload.bytes()));

    let [(first, first_server), (second, second_server)] = connections;
    drop(first);
    assert!(matches!(next_event(&first_server.events), Event::Shutdown { .. }));
    drop(first_server);
    exchange(&site, &second_server, (&second, PeerId::ANY), 6);
    drop(second);
    assert!(matches!(next_event(&second_server.events), Event::Shutdown { .. }));
}

#[test]
fn datagram_endpoints_keep_their_routes_when_their_workers_join() {
    let site = Site::open(weft_verbs::provider(), EndpointType::DGRAM).unwrap();
    let Ok([(first, to_first), (second, to_second)]) = <[_; 2]>::try_from(open(&site, 2)) else {
        unreachable!()
    };
    for fill in 1..3 {
        exchange(&site, &first, (&second, to_second), fill);
        exchange(&site, &second, (&first, to_first), fill);
        join(&site, [&first, &second]);
    }
    drop(first);
    exchange(&site, &second, (&second, to_second), 3);
}

#[test]
fn only_the_first_work_queue_of_a_worker_takes_descriptors() {
    for_each("WEFT_TEST_UNUSED", &["once"], |_| {
        let site = Site::verbs();
        let End { queue, events, .. } = site.end(&site.info);
        let enable = || {
            let endpoint = site.domain.clone().endpoint(&site.info, Token(0)).unwrap();
            let directions = Bind::SEND | Bind::RECV;
            endpoint.bind(Resource::CompletionQueue(Arc::clone(&queue)), directions).unwrap();
            endpoint.bind(Resource::EventQueue(Arc::clone(&events)), Bind::empty()).unwrap();
            endpoint.enable().map(|()| endpoint).unwrap()
        };
        drop(enable());
        let before = descriptors();
        let endpoints = [(); 4].map(|()| (enable(), descriptors() - before));
        assert_eq!(endpoints.map(|(_, taken)| taken), [2; 4]);
        assert_eq!(descriptors(), before);
    });
}

//! Operations that end together: a wait for the first leaves the others' completions unread.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use weft::{Buffer, Caps, Endpoint, Operation, Peer, Progress, Received};

use crate::allocator::WATCHED;
use crate::{done, query};

fn open() -> (Endpoint, Peer) {
    let caps = Caps::TAGGED | Caps::DIRECTED_RECV;
    let endpoint = query("shm", caps).progress(Progress::MANUAL).open().unwrap();
    let myself = endpoint.insert(&endpoint.address().unwrap()).unwrap();
    (endpoint, myself)
}

/// Receives that have all completed in the provider, after a wait for one before them.
fn after_the_first<const N: usize>(
    (endpoint, myself): &(Endpoint, Peer),
    buffers: [Buffer; N],
) -> [Operation<'_, Received>; N] {
    for tag in 0..=N as u64 {
        done(endpoint.send(myself.tag(tag).with_data(tag).acknowledged(), vec![9; tag as usize]));
    }
    let any = myself.tag(0).ignoring(u64::MAX);
    let first = endpoint.recv(any, Buffer::default());
    let others = buffers.map(|buffer| endpoint.recv(any, buffer));
    assert_eq!(first.wait().unwrap().tag, 0);
    others
}

fn buffers<const N: usize>() -> [Buffer; N] {
    std::array::from_fn(|_| Buffer::zeroed(N))
}

#[track_caller]
fn check(message: Received, tag: u64) {
    assert_eq!((message.tag, message.data), (tag, Some(tag)));
    assert_eq!(*message.buffer, vec![9; tag as usize]);
}

#[test]
fn each_gets_its_own_outcome_in_any_order() {
    let side = open();
    for stride in [1, 7, 99] {
        let mut receives = after_the_first(&side, buffers::<100>()).map(Some);
        for index in (0..100).map(|step| step * stride % 100) {
            check(done(receives[index].take().unwrap()), index as u64 + 1);
        }
    }
}

#[test]
fn a_task_finds_them_ready_and_a_cancel_comes_too_late() {
    let side = open();
    let [mut next, cancelled, mut last] = after_the_first(&side, buffers());
    cancelled.cancel();
    for (receive, tag) in [(&mut next, 1), (&mut last, 3)] {
        let polled = Pin::new(receive).poll(&mut Context::from_waker(Waker::noop()));
        let Poll::Ready(message) = polled else { panic!("receive {tag} has not ended") };
        check(message.unwrap(), tag);
    }
    check(done(cancelled), 2);
}

#[test]
fn they_no_longer_hold_their_peer() {
    let side = open();
    let [receive] = after_the_first(&side, buffers());
    assert!(receive.is_done());
    side.0.remove(side.1).unwrap();
    check(done(receive), 1);
}

#[test]
fn dropping_one_frees_its_buffer_and_passes_its_message_on() {
    let side = open();
    let buffers = buffers();
    WATCHED.set(buffers[0].as_ptr().addr());
    let [dropped, kept] = after_the_first(&side, buffers);
    drop(dropped);
    assert_eq!(WATCHED.get(), 0);
    check(done(kept), 1);
}

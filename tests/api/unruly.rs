//! A provider whose transport panics or lies on request. It reaches only its own endpoint.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft::provider::{self, LinkId, Network, Provider, Ticket};
use weft::raw::{Query, Result};
use weft::{Buffer, Caps, Endpoint, Errno, Info, Peer, Progress};
use weft_transport_kit::Liar;
use weft_transport_kit::sim::{Conditions, Direct, World};

use crate::allocator::WATCHED;
use crate::{PATIENCE, done, query};

thread_local!(static PANICS_IN: Cell<&'static str> = const { Cell::new("") });

thread_local!(static INSIDE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) });

thread_local! {
    static WORLD: World = World::new(0, Conditions::default());
    static LIAR: Liar = Liar::new(WORLD.with(World::clone), 0).with_hook(trip);
}

fn trip(method: &'static str) {
    if let Some(action) = INSIDE.take() {
        action();
    }
    if PANICS_IN.get() == method {
        panic!("asked to panic in {}", PANICS_IN.take());
    }
}

pub struct Unruly;

impl Provider for Unruly {
    fn name(&self) -> &str {
        "unruly"
    }

    fn offers(&self, _query: &Query<'_>) -> Result<Vec<Info>> {
        Ok(vec![provider::offer()])
    }

    fn network(&self, _info: &Info) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(LIAR.with(Liar::clone)))
    }
}

/// An endpoint that has had one message from itself.
fn open() -> (Endpoint, Peer) {
    let endpoint = query("unruly", Caps::MSG).progress(Progress::MANUAL).open().unwrap();
    let myself = endpoint.insert(&endpoint.address().unwrap()).unwrap();
    done(endpoint.send(myself, b"first"));
    assert_eq!(&*done(endpoint.recv(Peer::ANY, Buffer::zeroed(8))).buffer, b"first");
    (endpoint, myself)
}

fn watched() -> Buffer {
    let buffer = Buffer::zeroed(64);
    WATCHED.set(buffer.as_ptr().addr());
    buffer
}

#[test]
fn a_buffer_that_a_panicking_transport_was_given_lasts_as_long_as_the_endpoint() {
    let (endpoint, myself) = open();
    PANICS_IN.set("write");
    catch_unwind(AssertUnwindSafe(|| drop(endpoint.send(myself, watched())))).unwrap_err();
    endpoint.progress();
    assert_ne!(WATCHED.get(), 0);
    drop(endpoint);
    assert_eq!(WATCHED.get(), 0);
}

#[test]
fn a_call_from_inside_a_call_is_refused_and_the_endpoint_goes_on() {
    let (endpoint, myself) = open();
    let endpoint = Rc::new(endpoint);
    let inner = Rc::clone(&endpoint);
    INSIDE.set(Some(Box::new(move || {
        let refusal = catch_unwind(AssertUnwindSafe(|| inner.progress())).unwrap_err();
        assert!(refusal.downcast_ref::<&str>().unwrap().starts_with("an endpoint was entered"));
    })));
    done(endpoint.send(myself, b"outer"));
    assert!(INSIDE.take().is_none());
    assert_eq!(&*done(endpoint.recv(Peer::ANY, Buffer::zeroed(8))).buffer, b"outer");
}

#[test]
fn an_endpoint_that_panics_as_it_closes_frees_no_buffer_in_flight() {
    let (endpoint, _) = open();
    std::mem::forget(endpoint.recv(Peer::ANY, watched()));
    PANICS_IN.set("drained");
    catch_unwind(AssertUnwindSafe(|| drop(endpoint))).unwrap_err();
    assert_ne!(WATCHED.get(), 0);
}

#[test]
fn a_made_up_ticket_does_not_give_back_a_buffer_that_is_being_filled() {
    let (endpoint, myself) = open();
    let payload = weft_transport_kit::pattern(0, 1 << 20);
    WORLD.with(|world| world.set(|it| it.pace = 100));
    let receive = endpoint.recv(Peer::ANY, Buffer::zeroed(payload.len()));
    let send = endpoint.send(myself, payload.to_vec());
    (0..5).for_each(|_| endpoint.progress());
    // The announcement has come, on the link that the endpoint accepted, and its lead has not.
    LIAR.with(|liar| liar.report(|sink| sink.fetched(LinkId(1), Ticket(0), Ok(()))));
    endpoint.progress();
    assert!(!receive.is_done());
    WORLD.with(|world| world.set(|it| it.pace = usize::MAX));
    done(send);
    assert!(*done(receive).buffer == *payload);
}

fn settle(a: &Endpoint, b: &Endpoint) {
    (0..10).for_each(|_| [a, b].into_iter().for_each(Endpoint::progress));
}

/// Two endpoints that know each other, and the first one's name for the second.
fn acquainted() -> (Endpoint, Endpoint, Peer) {
    let open = || query("unruly", Caps::MSG).progress(Progress::MANUAL).open().unwrap();
    let (a, b) = (open(), open());
    let [at_a, at_b] = [&a, &b].map(|endpoint| endpoint.address().unwrap());
    let (to_b, _) = (a.insert(&at_b).unwrap(), b.insert(&at_a).unwrap());
    (a, b, to_b)
}

fn lose_the_second_of_three(a: &Endpoint, b: &Endpoint, to_b: Peer) {
    a.inject(to_b, b"arrives").unwrap();
    settle(a, b);
    let [from, to] =
        [a, b].map(|it| it.address().unwrap()).map(|it| u16::from_be_bytes([it[0], it[1]]));
    WORLD.with(|world| world.stall(from, to));
    a.inject(to_b, b"is lost").unwrap();
    WORLD.with(|world| world.reset(from, to));
    settle(a, b);
    a.inject(to_b, b"is later").unwrap();
    settle(a, b);
}

#[test]
fn a_stream_tells_of_a_loss_once_and_keeps_the_later_message() {
    let (a, b, to_b) = acquainted();
    let mut messages = b.messages(Peer::ANY, Buffer::zeroed(8));
    lose_the_second_of_three(&a, &b, to_b);

    let mut next =
        || messages.wait_for(Default::default()).map(|it| it.map(|it| it.buffer.into_vec()));
    assert_eq!(next().unwrap().unwrap(), b"arrives");
    assert_eq!(next().unwrap_err().errno(), Errno::ECONNRESET);
    assert_eq!(next().unwrap().unwrap(), b"is later");
    assert_eq!(next().unwrap(), None);
}

#[test]
fn a_link_that_loses_a_message_fails_operations_on_both_sides() {
    let (a, b, to_b) = acquainted();
    let receive = || b.recv(Peer::ANY, Buffer::zeroed(8));
    let [first, second, third] = [(); 3].map(|()| receive());
    lose_the_second_of_three(&a, &b, to_b);

    assert_eq!(&done(first).buffer[..], b"arrives");
    for (operation, held) in [(second, &b"is later"[..]), (third, b"")] {
        let error = operation.wait().unwrap_err();
        assert_eq!(error.errno(), Errno::ECONNRESET);
        assert_eq!(&error.into_buffer().unwrap()[..], held);
    }
    assert_eq!(a.inject(to_b, b"refused").unwrap_err().errno(), Errno::ECONNRESET);
    let last = receive();
    a.inject(to_b, b"goes on").unwrap();
    settle(&a, &b);
    assert_eq!(&done(last).buffer[..], b"goes on");
}

const LONG: usize = 1 << 20;

/// `next` gives the length of the server's next message, if one comes soon. Nothing drives a sender
/// here but its own calls.
fn pass_a_frozen_sender(server: &Endpoint, mut next: impl FnMut() -> Option<usize>) {
    WORLD.with(|world| world.set(|it| it.direct = Direct::Never));
    let [frozen, other] = [(); 2].map(|()| open().0);
    let send = |sender: &Endpoint, lengths: &[usize]| {
        let to_server = sender.insert(&server.address().unwrap()).unwrap();
        lengths.iter().for_each(|&len| drop(sender.send(to_server, vec![0; len])));
    };
    let (start, mut lengths) = (Instant::now(), Vec::new());
    let mut until = |count: usize, sender: &Endpoint| {
        while lengths.len() < count {
            assert!(start.elapsed() < PATIENCE, "only {lengths:?} have come");
            sender.progress();
            lengths.extend(next());
        }
    };
    send(&frozen, &[1]);
    until(1, &frozen);
    send(&frozen, &[LONG, 2, LONG - 1, 3]);
    (0..10).for_each(|_| frozen.progress());
    server.progress();
    send(&other, &[4, 5]);
    until(3, &other);
    until(7, &frozen);
    assert_eq!(lengths, [1, 4, 5, LONG, 2, LONG - 1, 3]);
}

#[test]
fn a_sender_that_freezes_in_mid_message_holds_up_no_receives_that_time_out() {
    let (server, _) = open();
    pass_a_frozen_sender(&server, || {
        let receive = server.recv(Peer::ANY, Buffer::zeroed(LONG));
        receive.ends_within(Duration::from_millis(1)).then(|| done(receive).buffer.len())
    });
}

#[test]
fn nor_does_it_hold_up_a_stream() {
    let (server, _) = open();
    let mut messages = server.messages(Peer::ANY, Buffer::zeroed(LONG));
    pass_a_frozen_sender(&server, || {
        Some(messages.wait_for(Duration::from_millis(1)).unwrap()?.buffer.len())
    });
}

//! A provider in safe code whose transport panics on request. It reaches only its own endpoint.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use weft::provider::{self, Addressing, LinkId, Network, OpaqueAddressing, Provider};
use weft::provider::{Sink, Transport, Written};
use weft::raw::{Query, Result};
use weft::{Address, AddressFormat, Buffer, Caps, Endpoint, Info, Peer, Progress};

use crate::allocator::WATCHED;
use crate::{done, query};

thread_local!(static PANICS_IN: Cell<&'static str> = const { Cell::new("") });

thread_local!(static INSIDE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) });

fn trip(method: &str) {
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
        Ok(Arc::new(Unruly))
    }
}

impl Network for Unruly {
    fn addressing(&self) -> Arc<dyn Addressing> {
        Arc::new(OpaqueAddressing { format: AddressFormat::UNSPEC, len: 1 })
    }

    fn open(&self, _info: &Info) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Mirror { opening: false, written: Default::default(), idle: std::io::pipe()? }))
    }

    fn wants_service_thread(&self) -> bool {
        false
    }
}

/// What is written to either of its two links arrives on the other.
struct Mirror {
    opening: bool,
    written: [Vec<u8>; 2],
    idle: (PipeReader, PipeWriter),
}

impl Transport for Mirror {
    fn address(&self) -> Address {
        vec![1].into()
    }

    fn connect(&mut self, _peer: &[u8]) -> Result<LinkId> {
        self.opening = true;
        Ok(LinkId(0))
    }

    fn close(&mut self, _link: LinkId) {}

    fn write(&mut self, link: LinkId, head: &[u8], body: &[u8], _more: bool) -> Written {
        trip("write");
        self.written[link.0 as usize].extend([head, body].concat());
        Written { taken: head.len() + body.len(), held: false }
    }

    fn progress(&mut self, sink: &mut dyn Sink) {
        if std::mem::take(&mut self.opening) {
            (0..2).for_each(|link| sink.opened(LinkId(link), &[1], &[]));
        }
        for (link, bytes) in [1, 0].into_iter().zip(std::mem::take(&mut self.written)) {
            sink.receive(LinkId(link), &bytes);
        }
    }

    fn upkeep(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn drained(&self) -> bool {
        trip("drained");
        true
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.idle.0.as_fd()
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

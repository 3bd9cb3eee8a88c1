//! The safe API, as a program outside the crate uses it.

mod allocator;
mod batches;
mod cancelling;
mod collectives;
mod connections;
mod demanding;
mod domains;
mod dropping;
mod messages;
mod one_sided;
mod pools;
mod shared_region;
mod stress;
mod text;
mod together;
mod unruly;
mod waiting;

use std::sync::Once;
use std::time::Duration;

use weft::{Caps, Domain, Endpoint, Handle, Operation, Outcome, Peer, Progress, Query};

/// Far longer than anything here takes, so that a hang fails instead.
const PATIENCE: Duration = Duration::from_secs(20);

const PROVIDERS: [&str; 3] = ["shm", "tcp", demanding::NAME];

fn query(provider: &str, caps: Caps) -> Query {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: it passes every call on to shm, and its offers state its demands.
        unsafe { weft::internal::register(demanding::provider()) }.unwrap();
        weft::provider::register(unruly::Unruly).unwrap();
    });
    // Both ends are often on one thread, which can drive only one of them at a time.
    let query = Query::new().provider(provider).caps(caps).progress(Progress::AUTO);
    if provider == "tcp" { query.local("127.0.0.1", 0) } else { query }
}

/// Two endpoints, each with its handle on the other.
fn pair(provider: &str, caps: Caps) -> [(Endpoint, Peer); 2] {
    let [a, b] = [(); 2].map(|()| query(provider, caps).open().unwrap());
    let (to_b, to_a) = (a.insert(&b.address().unwrap()), b.insert(&a.address().unwrap()));
    [(a, to_b.unwrap()), (b, to_a.unwrap())]
}

/// A domain with one endpoint, and that one's handle on another's.
struct Side {
    domain: Domain,
    endpoint: Handle,
    other: Peer,
}

fn sides(provider: &str) -> [Side; 2] {
    let caps = Caps::MSG | Caps::TAGGED | Caps::RMA | Caps::DIRECTED_RECV;
    let domains = [(); 2].map(|()| query(provider, caps).open_domain().unwrap());
    let endpoints = domains.each_ref().map(|domain| domain.endpoint().unwrap());
    [0, 1].map(|at| Side {
        other: endpoints[at].insert(&endpoints[1 - at].address().unwrap()).unwrap(),
        domain: domains[at].clone(),
        endpoint: endpoints[at].clone(),
    })
}

#[track_caller]
fn outcome<R: Outcome, T>(operation: Operation<'_, R, T>) -> weft::Result<R> {
    assert!(operation.ends_within(PATIENCE), "the operation hangs");
    operation.wait()
}

#[track_caller]
fn done<R: Outcome, T>(operation: Operation<'_, R, T>) -> R {
    outcome(operation).unwrap()
}

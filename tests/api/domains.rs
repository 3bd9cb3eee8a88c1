//! Endpoints that share a domain, and peers that are given up.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use weft::{Address, Batch, Buffer, Caps, Errno, Peer, Pool, Query, Rights};

use crate::{PATIENCE, PROVIDERS, done, outcome, query, sides};

/// An address at which calls are taken by the kernel, and never answered.
fn frozen() -> (TcpListener, Address) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().into();
    (listener, address)
}

#[test]
fn threads_with_an_endpoint_each_share_a_pool_and_a_peer() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let pool = Pool::new(&a.domain, 4 << 16).unwrap();
        let lease =
            b.domain.lease([(); 4].map(|()| Buffer::zeroed(1 << 16)), Rights::Write).unwrap();
        let threads = lease.keys().iter().zip(1..).map(|(&key, byte)| {
            let (domain, pool) = (a.domain.clone(), pool.clone());
            let mut page = pool.take(1 << 16).unwrap();
            page.fill(byte);
            thread::spawn(move || {
                // The operation alone keeps its endpoint open, and goes on to a third thread.
                let write = domain.endpoint().unwrap().write(a.other, key, page);
                thread::spawn(|| async_io::block_on(write).map(drop)).join().unwrap()
            })
        });
        threads.collect::<Vec<_>>().into_iter().for_each(|it| it.join().unwrap().unwrap());
        assert!(
            lease.end().iter().zip(1..).all(|(page, byte)| page[..] == [byte; 1 << 16]),
            "{provider}"
        );
        assert_eq!(pool.available(), pool.size());
    }
}

#[test]
fn a_peer_is_removed_from_all_endpoints_or_from_none() {
    let [a, b] = sides("shm");
    let second = a.domain.endpoint().unwrap();
    assert_eq!(second.insert(&b.endpoint.address().unwrap()).unwrap(), a.other);
    let receive = second.recv(a.other, Buffer::zeroed(8));
    assert_eq!(a.endpoint.remove(a.other).unwrap_err().errno(), Errno::EBUSY);
    done((*a.endpoint).send(a.other, "still a peer"));
    drop(receive);
    a.endpoint.remove(a.other).unwrap();
    a.endpoint.insert(&second.address().unwrap()).unwrap();
    assert_eq!(second.send(a.other, "stale").wait().unwrap_err().errno(), Errno::EINVAL);
}

#[test]
fn eviction_ends_a_frozen_peers_operations_on_every_endpoint() {
    let ([a, b], (_listener, address)) = (sides("tcp"), frozen());
    let (second, pool) = (a.domain.endpoint().unwrap(), Pool::new(&a.domain, 1 << 20).unwrap());
    let (peer, key) = (second.insert(&address).unwrap(), "1@0+4096".parse().unwrap());
    let page = || pool.take(4096).unwrap();
    let mut batch = Batch::new();
    batch.write(key, page()).read(key, page()).notify(1);
    let (batch, receive) = (a.endpoint.submit(peer, batch), second.recv(peer, page()));
    // More than the provider has room for.
    let sends: Vec<_> = (0..17_000).map(|_| second.send(peer, Buffer::default())).collect();
    let bystander = a.endpoint.recv(Peer::ANY, Buffer::zeroed(8));
    let write = second.write(peer, key, page());
    let sleeper = thread::spawn(|| write.wait());

    a.endpoint.evict(peer).unwrap();
    assert!(batch.is_done() && receive.is_done());
    let errors = [
        batch.wait().unwrap_err(),
        receive.wait().unwrap_err(),
        sleeper.join().unwrap().unwrap_err(),
    ];
    assert_eq!(errors.each_ref().map(weft::Error::errno), [Errno::ECONNABORTED; 3]);
    assert_eq!(errors.map(|error| error.into_buffers().len()), [2, 1, 1]);
    assert!(sends.into_iter().all(|send| send.wait().unwrap_err().errno() == Errno::ECONNABORTED));
    assert_eq!(pool.available(), pool.size());
    assert_eq!(second.evict(peer).unwrap_err().errno(), Errno::EINVAL);

    b.endpoint.send(b.other, "goes on").wait().unwrap();
    assert_eq!(&*bystander.wait().unwrap().buffer, b"goes on");
}

#[test]
fn a_message_of_an_evicted_peer_is_not_taken_for_its_successors() {
    let [a, b] = sides("shm");
    let mut messages = a.endpoint.messages(Peer::ANY, Buffer::zeroed(8));
    done((*b.endpoint).send(weft::Envelope::from(b.other).acknowledged(), "before"));
    a.endpoint.evict(a.other).unwrap();
    let successor = a.endpoint.insert(&a.endpoint.address().unwrap()).unwrap();
    let sender = messages.wait_for(PATIENCE).unwrap().unwrap().source.unwrap();
    assert_ne!(sender, successor);
    assert_eq!(a.endpoint.insert(&b.endpoint.address().unwrap()).unwrap(), sender);
}

#[test]
fn each_endpoint_has_its_own_timeout() {
    let domain = query("tcp", Caps::MSG).open_domain().unwrap();
    let impatient = Query::new().local("127.0.0.1", 0).peer_timeout(Duration::from_millis(200));
    let [impatient, patient] = [impatient.open_in(&domain).unwrap(), domain.endpoint().unwrap()];
    let nobody = patient.insert(&frozen().1).unwrap();
    let waiting = patient.send(nobody, "waits");
    let error = outcome((*impatient).send(nobody, "fails")).unwrap_err();
    assert!(error.to_string().contains("200ms"), "{error}");
    assert!(!waiting.is_done());
    patient.evict(nobody).unwrap();
}

#[test]
fn each_endpoint_has_its_own_key() {
    let domain = query("shm", Caps::MSG).open_domain().unwrap();
    let [red, also_red, blue] = ["red", "red", "blue"]
        .map(|key| Query::new().auth_key(key.as_bytes()).open_in(&domain).unwrap());
    let to_red = weft::Envelope::from(blue.insert(&red.address().unwrap()).unwrap()).acknowledged();
    done((*also_red).send(to_red, "let in"));
    assert_eq!(outcome((*blue).send(to_red, "kept out")).unwrap_err().errno(), Errno::EKEYREJECTED);

    for other in [Query::new().provider("tcp"), Query::new().caps(Caps::ATOMIC)] {
        assert!(other.open_in(&domain).is_err());
    }
}

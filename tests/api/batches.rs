use std::time::Duration;

use weft::{Batch, Buffer, Endpoint, Errno, Key, Lease, Peer, Pool, Rights};

use crate::allocator::ALLOCATIONS;
use crate::{PROVIDERS, Side, done, outcome, sides};

const PAGE: usize = 64 << 10;
const PAGES: usize = 16;

/// Every other page of a new pool, each full of `first` plus its number.
fn scattered(side: &Side, first: u8) -> Vec<Buffer> {
    let pool = Pool::new(&side.domain, 2 * PAGES * PAGE).unwrap();
    let mut pages: Vec<_> =
        (0..PAGES).map(|n| pool.take_at(2 * n * PAGE..(2 * n + 1) * PAGE).unwrap()).collect();
    pages.iter_mut().zip(first..).for_each(|(page, byte)| page.fill(byte));
    pages
}

fn holds<'a>(pages: impl IntoIterator<Item = &'a Buffer>, first: u8) -> bool {
    pages.into_iter().zip(first..).filter(|(page, byte)| page[..] == [*byte; PAGE]).count() == PAGES
}

fn writes(keys: &[Key], pages: Vec<Buffer>) -> Batch {
    let mut batch = Batch::new();
    keys.iter().zip(pages).for_each(|(&key, page)| _ = batch.write(key, page));
    batch
}

fn lease(side: &Side, first: u8, rights: Rights) -> Lease {
    side.domain.lease(scattered(side, first), rights).unwrap()
}

#[test]
fn a_notification_comes_when_all_has_landed_although_the_batch_was_dropped() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let (lease, target): (_, &Endpoint<_>) = (lease(&b, 0, Rights::Write), &b.endpoint);
        let mut batch = writes(lease.keys(), scattered(&a, 100));
        batch.notify(7);
        drop(a.endpoint.submit(a.other, batch));
        assert_eq!(done(target.recv(Peer::ANY.tag(7), Buffer::default())).tag, 7);
        assert!(holds(&lease.end(), 100), "{provider}");
    }
}

#[test]
fn a_batch_hands_its_own_buffers_back_in_order() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let (lease, pages) = (lease(&b, 50, Rights::Read), scattered(&a, 0));
        let (addresses, mut batch): (Vec<_>, _) =
            (pages.iter().map(Buffer::as_ptr).collect(), Batch::new());
        lease.keys().iter().zip(pages).for_each(|(&key, page)| _ = batch.read(key, page));
        let batch = a.endpoint.submit(a.other, batch).wait().unwrap();
        assert!(holds(batch.buffers(), 50), "{provider}");
        assert!(batch.buffers().map(Buffer::as_ptr).eq(addresses));
        assert!(a.endpoint.submit(a.other, Batch::new()).wait().unwrap().is_empty());
    }
}

#[test]
fn one_bad_access_fails_the_batch_and_nobody_is_notified() {
    for provider in PROVIDERS {
        let [a, b] = sides(provider);
        let (good, read_only) = (lease(&b, 0, Rights::Write), lease(&b, 0, Rights::Read));
        let ended = lease(&b, 0, Rights::Write).keys()[0];
        let notice = b.endpoint.recv(Peer::ANY.tag(7), Buffer::default());
        for (bad, errno) in [
            (ended, Errno::EKEYREJECTED),
            (read_only.keys()[0], Errno::EACCES),
            (good.keys()[0].at(1), Errno::EINVAL),
        ] {
            let mut keys = good.keys().to_vec();
            keys[PAGES / 2] = bad;
            let mut batch = writes(&keys, scattered(&a, 100));
            batch.notify(7);
            let error = outcome((*a.endpoint).submit(a.other, batch)).unwrap_err();
            assert_eq!(error.errno(), errno, "{provider}: {error}");
            assert!(holds(&error.into_buffers(), 100));
        }
        a.endpoint.send(a.other.tag(8).acknowledged(), "later").wait().unwrap();
        assert!(!notice.ends_within(Duration::from_millis(5)), "{provider}");
        assert!(holds(&read_only.end(), 0));
    }
}

#[test]
fn a_batch_that_is_submitted_again_allocates_nothing() {
    for provider in ["shm", "tcp"] {
        let [a, b] = sides(provider);
        let lease = lease(&b, 0, Rights::Write);
        let mut batch = Some(writes(lease.keys(), scattered(&a, 100)));
        batch.as_mut().unwrap().notify(7);
        let mut round = || {
            let before = ALLOCATIONS.get();
            for _ in 0..4 {
                let notice = b.endpoint.recv(Peer::ANY.tag(7), Buffer::default());
                let transfer = a.endpoint.submit(a.other, batch.take().unwrap());
                while !(transfer.is_done() & notice.is_done()) {}
                batch = Some(transfer.wait().unwrap());
                notice.wait().unwrap();
            }
            ALLOCATIONS.get() - before
        };
        // Tables and the transport's buffers grow in the first rounds.
        assert!((0..50).any(|_| round() == 0), "{provider}");
    }
}

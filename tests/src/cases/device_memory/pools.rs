//! The safe API's pools, on a device.

use weft::{Batch, Domain, Peer, Pool, Rights};
use weft_hmem::{DeviceBuffer, Placement};

use crate::harness::prelude::*;

const PAGE: usize = 64 * KIB;

pub fn cases() -> Vec<Case> {
    vec![case!(a_pool_on_a_device_is_leased_written_and_received_into, Rdm, ranks: 1)]
}

/// Four pages, each full of `first` plus its number.
fn pool(domain: &Domain, placement: Placement, first: u8) -> Pool {
    let mut memory = DeviceBuffer::new(placement, 4 * PAGE).unwrap();
    (0..4).for_each(|page| memory.write(page * PAGE, &[first + page as u8; PAGE]).unwrap());
    let Segment { base, len } = memory.segment();
    // SAFETY: the memory is its owner's, and the test reaches it only through slices.
    unsafe { Pool::from_raw_parts(domain, base, len, placement, memory) }.unwrap()
}

fn a_pool_on_a_device_is_leased_written_and_received_into(job: &Job) {
    let (offer, placement) =
        (job.offer(&Wish::new(Caps::RMA)), Placement { kind: job.memory().kind(), device: 0 });
    let query = weft::Query::new()
        .provider(job.target.provider)
        .domain(offer.domain.name.as_deref().unwrap());
    let query = query.caps(Caps::TAGGED | Caps::RMA | Caps::HMEM);
    let domains = [(); 2].map(|()| query.open_domain().unwrap());
    let [a, b] = domains.each_ref().map(|domain| domain.endpoint().unwrap());
    let (ours, theirs) = (pool(&domains[0], placement, 10), pool(&domains[1], placement, 20));
    let page =
        |pool: &Pool, number: usize| pool.take_at(number * PAGE..(number + 1) * PAGE).unwrap();
    let holds = |page: &weft::Buffer, byte: u8| {
        let mut bytes = vec![0; page.len()];
        // SAFETY: the slice has that many bytes on the device.
        unsafe { weft_hmem::read(placement, page.as_ptr(), &mut bytes) }.unwrap();
        assert!(bytes == [byte; PAGE], "a page has {}, not {byte}", bytes[0]);
    };
    let finish = |is_done: &dyn Fn() -> bool| {
        job.until("end of the operation", || {
            [&a, &b].into_iter().for_each(|it| it.progress());
            is_done().then_some(())
        })
    };

    let to_b = a.insert(&b.address().unwrap()).unwrap();
    let lease = domains[1].lease([page(&theirs, 0), page(&theirs, 2)], Rights::ReadWrite).unwrap();
    let mut batch = Batch::new();
    batch.write(lease.keys()[0], page(&ours, 1)).read(lease.keys()[1], page(&ours, 3));
    let transfer = a.submit(to_b, batch);
    finish(&|| transfer.is_done());
    holds(transfer.wait().unwrap().buffers().last().unwrap(), 22);
    holds(&lease.end()[0], 11);

    let (send, dropped) =
        (a.send(to_b.tag(1), page(&ours, 0)), b.recv(Peer::ANY.tag(1), page(&theirs, 1)));
    finish(&|| send.is_done() && dropped.is_done());
    drop((send, dropped));
    let kept = b.recv(Peer::ANY.tag(1), page(&theirs, 3)).wait().unwrap().buffer;
    holds(&kept, 10);

    assert_eq!(a.send(to_b.tag(1), kept).wait().unwrap_err().errno(), Errno::EINVAL);
}

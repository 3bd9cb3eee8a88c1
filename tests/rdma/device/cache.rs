//! The registration cache under each monitor, with pages that a device really holds.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::thread;

use weft_api::{Access, Errno, Result};
use weft_memory::{Monitor, statistics};

use crate::harness::{Buffer, End, Site, for_each};

const LEN: usize = 16 << 10;
const ROUNDS: u8 = 6;

/// Like Open MPI's, it watches everything; `rounds` stands for its hook in `munmap`.
struct Lent;

impl Monitor for Lent {
    fn watch(&self, _pages: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn unwatch(&self, _pages: Range<usize>) {}

    fn vouches_for(&self, _range: Range<usize>) -> bool {
        true
    }
}

/// Maps, registers twice, writes to the peer and unmaps, again and again. Gives the addresses used.
fn rounds(site: &Site, writer: &End, window: &Buffer, thread: u8, reports: bool) -> HashSet<usize> {
    let round = |round| {
        let mut source = site.buffer(LEN, thread * ROUNDS + round, Access::WRITE);
        let segments = &[source.segment];
        let request = weft_api::Registration::new(segments, Access::WRITE);
        // SAFETY: the buffer drops its region before its memory.
        source.region = Some(unsafe { site.domain.clone().register(&request) }.unwrap());
        source.write_on(writer, window.remote()).unwrap();
        assert!(window.bytes() == source.bytes(), "the device sent what the address held before");
        if reports {
            weft_memory::invalidate(source.segment.base.addr(), LEN);
        }
        source.segment.base.addr()
    };
    (1..=ROUNDS).map(round).collect()
}

#[test]
fn memory_that_is_mapped_again_is_sent_with_its_new_bytes() {
    for_each(
        "FI_MR_CACHE_MONITOR",
        &["userfaultfd", "memhooks", "disabled", "imported"],
        |monitor| {
            let imported =
                (monitor == "imported").then(|| weft_memory::import(Arc::new(Lent)).unwrap());
            let (site, reports) = (&Site::verbs(), imported.is_some());
            let lanes: Vec<_> = (0..8)
                .map(|_| (site.connection(None), site.buffer(LEN, 0, Access::REMOTE_WRITE)))
                .collect();

            let addresses = rounds(site, &lanes[0].0.0, &lanes[0].1, 8, reports);
            assert!(addresses.len() < ROUNDS.into(), "no address was used twice");
            let (counts, each) = (statistics(), u64::from(ROUNDS));
            let expected = if monitor == "disabled" { (0, 0, 2 * each) } else { (each, each, 0) };
            assert_eq!((counts.hits, counts.invalidations, counts.uncached), expected);

            thread::scope(|scope| {
                for (number, ((writer, _), window)) in (0..).zip(&lanes) {
                    scope.spawn(move || rounds(site, writer, window, number, reports));
                }
            });
            let counts = statistics();
            assert_eq!((counts.entries, counts.invalidations), (0, counts.misses));
            assert_eq!(counts.hits > each, monitor != "disabled");
        },
    );
}

#[test]
fn a_closed_region_is_out_of_reach() {
    let site = Site::verbs();
    let (writer, _target) = site.connection(None);
    let mut window = site.buffer(LEN, 0, Access::REMOTE_WRITE);
    let remote = window.remote();
    site.buffer(LEN, 1, Access::WRITE).write_on(&writer, remote).unwrap();
    window.region = None;
    let refusal = site.buffer(LEN, 2, Access::WRITE).write_on(&writer, remote).unwrap_err();
    assert_eq!((refusal.errno(), window.bytes()), (Errno::EACCES, vec![1; LEN]));
}

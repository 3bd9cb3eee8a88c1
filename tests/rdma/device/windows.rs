//! Memory windows: what a peer can read through one, and for how long.

use std::path::Path;
use std::sync::Arc;

use weft_api::{Access, Errno, MemoryRegion, Registration, RemoteSegment, Result, Segment, Window};

use crate::harness::{Buffer, Site};

const LEN: usize = 64 << 10;

/// Memory that peers have no right to, whose bytes tell its thousands apart.
struct Pool {
    region: Arc<dyn MemoryRegion>,
    buffer: Buffer,
    site: Site,
}

impl Pool {
    fn new(protection: i32) -> Option<Self> {
        let site = Site::verbs();
        if !site.domain.has_windows() {
            assert!(!is_soft_roce(), "Soft-RoCE has windows");
            eprintln!("skipped: the device has no memory windows");
            return None;
        }
        let mut buffer = site.buffer(LEN, 0, Access::SEND);
        buffer.region = None;
        let segments = &[buffer.segment];
        let mut access = Access::SEND;
        access.set(Access::RECV, protection & libc::PROT_WRITE != 0);
        // SAFETY: the mapping is the buffer's own, and outlives the region.
        let region = unsafe {
            (0..LEN).for_each(|index| buffer.segment.base.add(index).write((index / 1000) as u8));
            assert_eq!(libc::mprotect(buffer.segment.base.cast(), LEN, protection), 0);
            site.domain.clone().register(&Registration::new(segments, access).with_windows())
        };
        Some(Self { region: region.unwrap(), buffer, site })
    }

    fn writable() -> Option<Self> {
        Self::new(libc::PROT_READ | libc::PROT_WRITE)
    }

    fn window(&self, offset: usize, len: usize) -> Result<Window> {
        let base = self.buffer.segment.base.wrapping_add(offset);
        self.region.clone().window(Segment { base, len }, Access::REMOTE_READ)
    }

    fn remote(&self, key: u64, offset: usize, len: usize) -> RemoteSegment {
        RemoteSegment { address: (self.buffer.segment.base.addr() + offset) as u64, len, key }
    }

    /// Reads on a new connection, since a refusal ends one.
    fn read(&self, key: u64, offset: usize, len: usize) -> Result<Vec<u8>, Errno> {
        let (reader, _owner) = self.site.connection(None);
        let room = self.site.buffer(len, 0xff, Access::READ);
        let outcome = room.read_on(&reader, self.remote(key, offset, len));
        outcome.map(|_| room.bytes()).map_err(|error| error.errno())
    }
}

fn is_soft_roce() -> bool {
    Path::new("/sys/class/infiniband/rxe0").exists()
}

#[test]
fn a_part_is_readable_until_its_window_is_dropped() {
    let Some(pool) = Pool::writable() else { return };
    assert_eq!(pool.read(pool.region.key(), 3000, 1000), Err(Errno::EACCES));
    let [first, second] = [3000, 9000].map(|offset| pool.window(offset, 1000).unwrap());
    assert_eq!(pool.read(first.key(), 3000, 1000), Ok(vec![3; 1000]));

    let stale = first.key();
    drop(first);
    assert_eq!(pool.read(stale, 3000, 1000), Err(Errno::EACCES));
    assert_eq!(pool.read(second.key(), 9000, 1000), Ok(vec![9; 1000]));

    // The device's window is used again, for the same part.
    let third = pool.window(3000, 1000).unwrap();
    assert_eq!(third.key() >> 8, stale >> 8);
    assert_eq!(pool.read(stale, 3000, 1000), Err(Errno::EACCES));
    assert_eq!(pool.read(third.key(), 3000, 1000), Ok(vec![3; 1000]));
}

#[test]
fn a_window_for_writing_allows_nothing_else_and_no_key_comes_twice() {
    let Some(pool) = Pool::writable() else { return };
    let part = Segment { base: pool.buffer.segment.base, len: 1000 };
    let open = || pool.region.clone().window(part, Access::REMOTE_WRITE).unwrap();
    let (window, (writer, _owner)) = (open(), pool.site.connection(None));
    let payload = pool.site.buffer(1000, 0xff, Access::WRITE);
    payload.write_on(&writer, pool.remote(window.key(), 0, 1000)).unwrap();
    assert_eq!(pool.buffer.bytes()[..1001], [&[0xff; 1000][..], &[1]].concat());
    assert_eq!(pool.read(window.key(), 0, 1000), Err(Errno::EACCES));

    let keys: std::collections::HashSet<u64> = (0..300).map(|_| open().key()).collect();
    assert_eq!(keys.len(), 300);
}

#[test]
fn a_window_allows_no_write_and_no_read_outside_it() {
    let Some(pool) = Pool::writable() else { return };
    let window = pool.window(LEN - 1000, 1000).unwrap();
    let (writer, _owner) = pool.site.connection(None);
    let (payload, before) = (pool.site.buffer(1000, 0xff, Access::WRITE), pool.buffer.bytes());
    let refusal = payload.write_on(&writer, pool.remote(window.key(), LEN - 1000, 1000));
    assert_eq!(refusal.unwrap_err().errno(), Errno::EACCES);
    assert!(pool.buffer.bytes() == before);

    assert_eq!(pool.window(LEN - 1000, 1001).err().unwrap().errno(), Errno::EINVAL);
    assert_eq!(pool.read(window.key(), LEN - 1000, 1001), Err(Errno::EACCES));
    if is_soft_roce() {
        return eprintln!("skipped in part: Soft-RoCE checks only the bounds of a window's region");
    }
    assert_eq!(pool.read(window.key(), LEN - 1001, 1000), Err(Errno::EACCES));
}

#[test]
fn read_only_memory_is_registered_without_windows() {
    let Some(pool) = Pool::new(libc::PROT_READ) else { return };
    assert_eq!(pool.window(0, 1000).err().unwrap().errno(), Errno::EOPNOTSUPP);
}

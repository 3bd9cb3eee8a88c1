//! The memory of a make-believe RDMA device: regions, a cache and windows. All its domains are in
//! this process, so it reads and writes with no help from the target.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex};

use weft_api::*;

/// What the domains that one thread opens have done.
#[derive(Default)]
pub struct Counts {
    pub registrations: AtomicUsize,
    pub pinned: AtomicUsize,
    pub connections: AtomicUsize,
    pub transfers: AtomicUsize,
    pub doorbells: AtomicUsize,
    pub read_bytes: AtomicUsize,
}

thread_local! {
    pub static COUNTS: Arc<Counts> = Arc::default();
    /// A key to give out again whenever it is free.
    pub static RECYCLED_KEY: Cell<Option<u64>> = const { Cell::new(None) };
}

pub fn count(which: impl Fn(&Counts) -> &AtomicUsize) -> usize {
    COUNTS.with(|counts| which(counts).load(SeqCst))
}

static KEYS: LazyLock<Mutex<HashMap<u64, (Segment, Access)>>> = LazyLock::new(Mutex::default);

fn covers(whole: Segment, address: usize, len: usize) -> bool {
    address.checked_sub(whole.base.addr()).is_some_and(|offset| offset + len <= whole.len)
}

/// Runs `action` on memory that a key gives this right to, or fails as a device does.
pub fn reach(of: RemoteSegment, right: Access, action: impl FnOnce(*mut u8)) -> Result<()> {
    let keys = KEYS.lock().unwrap();
    let &(memory, access) = keys.get(&of.key).ok_or(Errno::EACCES)?;
    if !access.contains(right) || !covers(memory, of.address as usize, of.len) {
        return Err(Errno::EACCES.into());
    }
    action(memory.base.with_addr(of.address as usize));
    Ok(())
}

pub fn check_descriptors(buffers: &Buffers<'_>, right: Access) {
    assert_eq!(buffers.segments.len(), buffers.descriptors.len());
    for (segment, descriptor) in buffers.segments.iter().zip(buffers.descriptors) {
        let (address, key) = (segment.base.addr() as u64, descriptor.0 as u64);
        reach(RemoteSegment { address, len: segment.len, key }, right, drop).unwrap();
    }
}

struct Key(u64);

impl Key {
    fn new(memory: Segment, access: Access) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        let mut keys = KEYS.lock().unwrap();
        let key = RECYCLED_KEY.get().filter(|key| !keys.contains_key(key));
        let key = key.unwrap_or_else(|| LAST.fetch_add(1, SeqCst) + 1);
        keys.insert(key, (memory, access));
        Self(key)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        KEYS.lock().unwrap().remove(&self.0);
    }
}

struct Region {
    key: Key,
    memory: Segment,
    access: Access,
    windows: bool,
    counts: Arc<Counts>,
}

impl Drop for Region {
    fn drop(&mut self) {
        self.counts.pinned.fetch_sub(self.memory.len, SeqCst);
    }
}

impl MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.key.0
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor(self.key.0 as usize)
    }

    fn window(self: Arc<Self>, part: Segment, access: Access) -> Result<Window> {
        assert!(covers(self.memory, part.base.addr(), part.len));
        let key = self.windows.then(|| Key::new(part, access)).ok_or(Errno::ENOSYS)?;
        let key = std::mem::ManuallyDrop::new(key).0;
        // SAFETY: the key is in use until the window closes.
        Ok(unsafe { Window::new(self, key, key as usize) })
    }

    unsafe fn close_window(&self, number: usize) {
        drop(Key(number as u64));
    }
}

pub struct Memory {
    pub counts: Arc<Counts>,
    cache: Mutex<Vec<Arc<Region>>>,
}

impl Memory {
    pub fn new() -> Self {
        Self { counts: COUNTS.with(Arc::clone), cache: Mutex::default() }
    }

    pub fn register(&self, request: &Registration<'_>) -> Arc<dyn MemoryRegion> {
        let (memory, access, windows) = (request.segments[0], request.access, request.windows);
        let (mut cache, retains) = (self.cache.lock().unwrap(), request.flags == MrFlags::RETAIN);
        let suits = |it: &&Arc<Region>| {
            (it.access, it.windows) == (access, windows)
                && covers(it.memory, memory.base.addr(), memory.len)
        };
        if let Some(region) = cache.iter().find(suits).filter(|_| retains) {
            return region.clone();
        }
        self.counts.registrations.fetch_add(1, SeqCst);
        self.counts.pinned.fetch_add(memory.len, SeqCst);
        let (key, counts) = (Key::new(memory, access), self.counts.clone());
        let region = Arc::new(Region { key, memory, access, windows, counts });
        cache.extend(retains.then(|| region.clone()));
        region
    }
}

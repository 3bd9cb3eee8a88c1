//! GDRCopy: pages of device memory mapped for the processor, which makes a short copy in a
//! fraction of the time that a copy engine takes to start.

use std::cell::Cell;
use std::ffi::{c_int, c_ulong};

use dlopen2::wrapper::WrapperApi;
use hashbrown::HashMap;

use crate::backend::{Direction, load};
use crate::settings;
use crate::shared::ReadMostly;

const PAGE: usize = 64 << 10;
/// Mappings use up the device's BAR1, of which there may be only 256 MiB for all processes.
const PAGE_LIMIT: usize = 256;
/// Writes are combined, but each read crosses the bus by itself.
const WRITE_LIMIT: usize = 8 << 10;
const READ_LIMIT: usize = 256;
/// With every page taken, one in this many of a thread's misses looks for pages of freed memory.
const SWEEP_INTERVAL: u64 = 1024;

/// `gdr_mh_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Pin(c_ulong);

/// The part of `gdrapi.h` that we call. A `gdr_t` and an address in a mapping are pointers.
#[derive(WrapperApi)]
struct Api {
    gdr_open: unsafe extern "C" fn() -> usize,
    gdr_pin_buffer: unsafe extern "C" fn(
        session: usize,
        address: c_ulong,
        len: usize,
        token: u64,
        space: u32,
        pin: *mut Pin,
    ) -> c_int,
    gdr_unpin_buffer: unsafe extern "C" fn(session: usize, pin: Pin) -> c_int,
    gdr_map: unsafe extern "C" fn(session: usize, pin: Pin, at: *mut usize, len: usize) -> c_int,
    gdr_unmap: unsafe extern "C" fn(session: usize, pin: Pin, at: usize, len: usize) -> c_int,
    gdr_copy_to_mapping:
        unsafe extern "C" fn(pin: Pin, to: usize, from: usize, len: usize) -> c_int,
    gdr_copy_from_mapping:
        unsafe extern "C" fn(pin: Pin, to: usize, from: usize, len: usize) -> c_int,
}

pub struct Windows {
    api: &'static Api,
    session: usize,
    /// The library is not thread-safe. But a copy only reads its pin, so copies share the lock.
    pages: ReadMostly<Pages>,
}

/// By allocation and page number. Small allocations share a page.
type Pages = HashMap<(u64, usize), Page>;

thread_local! {
    static MISSES: Cell<u64> = const { Cell::new(0) };
}

struct Page {
    /// An address of the allocation, by which to tell that it has been freed.
    witness: usize,
    /// The pin and where it is mapped, unless the driver refused.
    mapping: Option<(Pin, usize)>,
}

impl Windows {
    pub fn open() -> Option<Self> {
        if !settings::CUDA_USE_GDRCOPY.get() {
            return None;
        }
        let api: &Api = load("libgdrapi.so.2")
            .inspect_err(|error| tracing::info!("not using GDRCopy: {error}"))
            .ok()?;
        // SAFETY: takes no arguments.
        let session = unsafe { api.gdr_open() };
        if session == 0 {
            tracing::info!("not using GDRCopy: its kernel module gdrdrv does not answer");
            return None;
        }
        Some(Self { api, session, pages: ReadMostly::default() })
    }

    /// Copies if that is short enough. `identify` gives the allocation at a device address.
    ///
    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy(
        &self,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
        identify: impl Fn(usize) -> Option<u64>,
    ) -> bool {
        let address = match direction {
            Direction::ToDevice if len <= WRITE_LIMIT => to,
            Direction::ToHost if len <= READ_LIMIT => from,
            _ => return false,
        };
        let offset = address % PAGE;
        let Some(id) = identify(address).filter(|_| offset + len <= PAGE) else { return false };
        let (key, mut pages) = ((id, address / PAGE), self.pages.read());
        if !pages.contains_key(&key) {
            MISSES.set(MISSES.get() + 1);
            if pages.len() >= PAGE_LIMIT && !MISSES.get().is_multiple_of(SWEEP_INTERVAL) {
                return false;
            }
            drop(pages);
            self.add(key, address, identify);
            pages = self.pages.read();
        }
        let Some((pin, at)) = pages.get(&key).and_then(|page| page.mapping) else { return false };
        // SAFETY: the mapping shows the live allocation's page, and the range lies within it.
        0 == unsafe {
            match direction {
                Direction::ToDevice => self.api.gdr_copy_to_mapping(pin, at + offset, from, len),
                _ => self.api.gdr_copy_from_mapping(pin, to, at + offset, len),
            }
        }
    }

    /// Maps the page of an address if there is room, after dropping those of freed memory. Live
    /// ones stay: a pin costs more than many copies.
    fn add(&self, key: (u64, usize), address: usize, identify: impl Fn(usize) -> Option<u64>) {
        let mut pages = self.pages.write();
        let freed = pages.extract_if(|key, page| identify(page.witness) != Some(key.0));
        for (pin, at) in freed.filter_map(|(_, page)| page.mapping) {
            // SAFETY: the mapping is ours, and the lock keeps copies away.
            unsafe {
                self.api.gdr_unmap(self.session, pin, at, PAGE);
                self.api.gdr_unpin_buffer(self.session, pin);
            }
        }
        if pages.len() < PAGE_LIMIT {
            pages
                .entry(key)
                .or_insert_with(|| Page { witness: address, mapping: self.map(key.1 * PAGE) });
        }
    }

    fn map(&self, page: usize) -> Option<(Pin, usize)> {
        let (mut pin, mut at) = (Pin(0), 0);
        // SAFETY: the out parameters are locals, and a pin is used only once made.
        unsafe {
            if self.api.gdr_pin_buffer(self.session, page as c_ulong, PAGE, 0, 0, &mut pin) != 0 {
                return None;
            }
            if self.api.gdr_map(self.session, pin, &mut at, PAGE) != 0 {
                self.api.gdr_unpin_buffer(self.session, pin);
                return None;
            }
        }
        Some((pin, at))
    }
}

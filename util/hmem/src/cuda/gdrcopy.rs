//! GDRCopy: pages of device memory mapped for the processor, which makes a short copy in a
//! fraction of the time that a copy engine takes to start.

use std::ffi::{c_int, c_ulong};
use std::sync::Arc;

use dlopen2::wrapper::WrapperApi;
use hashbrown::HashMap;

use crate::backend::{Allocation, Direction, LARGE, load};
use crate::settings;
use crate::shared::ReadMostly;
use crate::sweeper::{self, Sweep};

const PAGE: usize = 64 << 10;
/// Mappings use up the device's BAR1, of which there may be only 256 MiB for all processes.
const PAGE_LIMIT: usize = 256;
/// Writes are combined, but each read crosses the bus by itself.
const WRITE_LIMIT: usize = 8 << 10;
const READ_LIMIT: usize = 256;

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

struct Page {
    allocation: Allocation,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// It is of a large allocation, and has been used once.
    Seen,
    Refused,
    /// The pin, and where it is mapped.
    Mapped(Pin, usize),
}

impl Windows {
    pub fn open() -> Option<Arc<Self>> {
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
        Some(Arc::new(Self { api, session, pages: ReadMostly::default() }))
    }

    /// Copies if that is short enough. `identify` gives the allocation at a device address.
    ///
    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy(
        self: &Arc<Self>,
        to: usize,
        from: usize,
        len: usize,
        direction: Direction,
        identify: impl Fn(usize) -> Option<Allocation>,
    ) -> bool {
        let address = match direction {
            Direction::ToDevice if len <= WRITE_LIMIT => to,
            Direction::ToHost if len <= READ_LIMIT => from,
            _ => return false,
        };
        let offset = address % PAGE;
        let Some(allocation) = identify(address).filter(|_| offset + len <= PAGE) else {
            return false;
        };
        let (key, mut pages) = ((allocation.id, address / PAGE), self.pages.read());
        let is_due = |page: &Page| matches!(page.state, State::Seen);
        if pages.get(&key).map_or(pages.len() < PAGE_LIMIT, is_due) {
            drop(pages);
            self.add(key, allocation);
            pages = self.pages.read();
        }
        let Some(State::Mapped(pin, at)) = pages.get(&key).map(|page| page.state) else {
            return false;
        };
        // SAFETY: the mapping shows the live allocation's page, and the range lies within it.
        0 == unsafe {
            match direction {
                Direction::ToDevice => self.api.gdr_copy_to_mapping(pin, at + offset, from, len),
                _ => self.api.gdr_copy_from_mapping(pin, to, at + offset, len),
            }
        }
    }

    /// Maps a page if there is room. Live ones stay: a pin costs more than many copies.
    fn add(self: &Arc<Self>, key: (u64, usize), allocation: Allocation) {
        let mut pages = self.pages.write();
        self.drop_freed(&mut pages);
        let map =
            || self.map(key.1 * PAGE).map_or(State::Refused, |(pin, at)| State::Mapped(pin, at));
        let state = match pages.get(&key).map(|page| page.state) {
            None if pages.len() >= PAGE_LIMIT => return,
            None if allocation.len >= LARGE => State::Seen,
            None | Some(State::Seen) => map(),
            Some(_) => return,
        };
        pages.insert(key, Page { allocation, state });
        drop(pages);
        sweeper::attend(self);
    }

    /// The kernel module's pins are persistent: they hold memory even after it is freed.
    fn drop_freed(&self, pages: &mut Pages) {
        for (_, page) in pages.extract_if(|_, page| !crate::is_live(&page.allocation)) {
            if let State::Mapped(pin, at) = page.state {
                // SAFETY: the mapping is ours, and the lock keeps copies away.
                unsafe {
                    self.api.gdr_unmap(self.session, pin, at, PAGE);
                    self.api.gdr_unpin_buffer(self.session, pin);
                }
            }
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

impl Sweep for Windows {
    fn sweep(&self) -> bool {
        let has_freed = self.pages.read().values().any(|page| !crate::is_live(&page.allocation));
        if has_freed {
            self.drop_freed(&mut self.pages.write());
        }
        !self.pages.read().is_empty()
    }
}

//! The kinds of memory that buffers can live in.

use std::collections::BTreeMap;
use std::sync::Mutex;

use weft_api::MemoryKind;
use weft_hmem::{DeviceBuffer, Placement};

/// A source of buffers, which only it may touch.
pub trait Memory {
    fn kind(&self) -> MemoryKind;

    /// Zeroed memory, aligned for any element.
    fn allocate(&self, len: usize) -> *mut u8;

    /// # Safety
    /// `base` and `len` must be those of one allocation, which is not used again.
    unsafe fn free(&self, base: *mut u8, len: usize);

    /// # Safety
    /// `to` must lie in an allocation, with room for `from`.
    unsafe fn upload(&self, to: *mut u8, from: &[u8]);

    /// # Safety
    /// `from` must lie in an allocation, with enough to fill `to`.
    unsafe fn download(&self, to: &mut [u8], from: *const u8);
}

pub struct Host;

impl Memory for Host {
    fn kind(&self) -> MemoryKind {
        MemoryKind::SYSTEM
    }

    fn allocate(&self, len: usize) -> *mut u8 {
        // SAFETY: the call takes no pointer.
        let base = unsafe { libc::calloc(len, 1) };
        assert!(!base.is_null(), "no memory for {len} bytes");
        base.cast()
    }

    unsafe fn free(&self, base: *mut u8, _: usize) {
        // SAFETY: it came from `calloc`.
        unsafe { libc::free(base.cast()) }
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8]) {
        // SAFETY: the caller promises the room.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8) {
        // SAFETY: the caller promises the bytes.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) }
    }
}

/// The first device of a kind.
struct Device(MemoryKind);

static ALLOCATIONS: Mutex<BTreeMap<usize, DeviceBuffer>> = Mutex::new(BTreeMap::new());

impl Device {
    fn placement(&self) -> Placement {
        Placement { kind: self.0, device: 0 }
    }
}

impl Memory for Device {
    fn kind(&self) -> MemoryKind {
        self.0
    }

    fn allocate(&self, len: usize) -> *mut u8 {
        static ZEROS: [u8; 1 << 20] = [0; _];
        let mut buffer = DeviceBuffer::new(self.placement(), len).unwrap();
        for at in (0..len).step_by(ZEROS.len()) {
            buffer.write(at, &ZEROS[..ZEROS.len().min(len - at)]).unwrap();
        }
        let base = buffer.segment().base;
        ALLOCATIONS.lock().unwrap().insert(base as usize, buffer);
        base
    }

    unsafe fn free(&self, base: *mut u8, _: usize) {
        ALLOCATIONS.lock().unwrap().remove(&(base as usize));
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8]) {
        // SAFETY: the caller promises the room.
        unsafe { weft_hmem::write(self.placement(), to, from) }.unwrap();
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8) {
        // SAFETY: the caller promises the bytes.
        unsafe { weft_hmem::read(self.placement(), from, to) }.unwrap();
    }
}

/// The memory that `--memory` names.
pub fn named(name: &str) -> &'static dyn Memory {
    match name {
        "host" => &Host,
        "cuda" => &Device(MemoryKind::CUDA),
        "rocr" => &Device(MemoryKind::ROCR),
        "ze" => &Device(MemoryKind::ZE),
        _ => panic!("there is no memory of the kind {name:?}"),
    }
}

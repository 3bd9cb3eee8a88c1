//! The application's own copies of device memory, as C functions. Those take no context, so each
//! override in use has a pair of functions of its own.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, Weak};

use weft_abi::{fi_hmem_override_ops, heap};
use weft_api::{DeviceCopy, Errno, MemoryKind, Result, Segment};

use crate::lock;

static OVERRIDES: Mutex<Vec<Weak<dyn DeviceCopy>>> = Mutex::new(Vec::new());

macro_rules! tables {
    ($($place:literal)*) => {
        [$(fi_hmem_override_ops {
            size: size_of::<fi_hmem_override_ops>(),
            copy_from_hmem_iov: Some(copy_from::<$place>),
            copy_to_hmem_iov: Some(copy_to::<$place>),
        }),*]
    };
}

static TABLES: [fi_hmem_override_ops; 16] = tables!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// A table that calls `copy`, as long as that lives.
pub fn table(copy: &Arc<dyn DeviceCopy>) -> Result<&'static fi_hmem_override_ops> {
    let mut overrides = lock(&OVERRIDES);
    let place = overrides.iter().position(|it| it.strong_count() == 0).unwrap_or(overrides.len());
    let full =
        || Errno::ENOSPC.because("plug-ins take at most 16 overrides of device copies at once");
    let table = TABLES.get(place).ok_or_else(full)?;
    let end = overrides.len().min(place + 1);
    overrides.splice(place..end, [Arc::downgrade(copy)]);
    Ok(table)
}

/// Calls `copy` for each piece of `len` bytes from `offset` on, with the bytes before that piece.
fn each_piece(
    place: usize,
    segments: &[Segment],
    offset: u64,
    len: usize,
    copy: impl Fn(&dyn DeviceCopy, Segment, usize) -> Result<()>,
) -> isize {
    let Some(target) = lock(&OVERRIDES).get(place).and_then(Weak::upgrade) else {
        return -Errno::ENOSYS.raw() as isize;
    };
    let (mut skip, mut done) = (offset as usize, 0);
    for segment in segments {
        let start = skip.min(segment.len);
        let piece = Segment {
            base: segment.base.wrapping_add(start),
            len: (segment.len - start).min(len - done),
        };
        if piece.len > 0
            && let Err(error) = copy(&*target, piece, done)
        {
            return -error.errno().raw() as isize;
        }
        (skip, done) = (skip - start, done + piece.len);
    }
    done as isize
}

unsafe extern "C" fn copy_from<const PLACE: usize>(
    to: *mut c_void,
    len: usize,
    kind: MemoryKind,
    device: u64,
    segments: *const Segment,
    count: usize,
    offset: u64,
) -> isize {
    // SAFETY: the provider describes valid memory on both sides.
    unsafe {
        each_piece(PLACE, heap::slice(segments, count), offset, len, |copy, piece, done| {
            let to = std::slice::from_raw_parts_mut(to.cast::<u8>().add(done), piece.len);
            copy.copy_from(to, kind, device, piece)
        })
    }
}

unsafe extern "C" fn copy_to<const PLACE: usize>(
    kind: MemoryKind,
    device: u64,
    segments: *const Segment,
    count: usize,
    offset: u64,
    from: *const c_void,
    len: usize,
) -> isize {
    // SAFETY: the provider describes valid memory on both sides.
    unsafe {
        each_piece(PLACE, heap::slice(segments, count), offset, len, |copy, piece, done| {
            copy.copy_to(kind, device, piece, heap::slice(from.cast::<u8>().add(done), piece.len))
        })
    }
}

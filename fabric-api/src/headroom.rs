//! Refuses growth while there is still memory to spare.
//!
//! Rust aborts when an allocation fails, as it can under `ulimit` or with overcommit off. So a call
//! that makes something grow first charges for it here, before it changes anything. The spare is
//! left for what cannot be refused: progress, reading queues, and closing.
//!
//! Charges draw on an allowance. When that is used up, memory is mapped and unmapped to see that
//! the spare is there, which touches no page and leaves no trace in the allocator.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::{Errno, Error, Result};

/// What is kept back, unless memory was short from the start.
const SPARE: usize = 8 << 20;
const LEAST_SPARE: usize = 512 << 10;

/// The spare over the allowance. A thread for which glibc could not reserve an arena takes a page
/// for each allocation, so true growth can be many times what was charged.
const MARGIN: usize = 32;

/// The charge for a domain or an endpoint. Their true costs vary, and this forces a check for each.
pub const LARGE_OBJECT: usize = SPARE / MARGIN + 1;

/// The charge for any other object that the application opens, with its handles.
pub const SMALL_OBJECT: usize = 1024;

/// What may be charged before the next check.
static ALLOWANCE: AtomicUsize = AtomicUsize::new(SPARE / MARGIN);
/// The spare that was chosen when memory became short, or zero while there is plenty.
static CHOSEN_SPARE: AtomicUsize = AtomicUsize::new(0);

/// Checks that about `bytes` more can be allocated, in one piece or several, with memory to spare.
/// It costs an atomic operation, and now and then two system calls. Nothing is given back.
#[inline]
pub fn charge(bytes: usize) -> Result<()> {
    let bytes = bytes.max(least_charge());
    match ALLOWANCE.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)) {
        Ok(_) => Ok(()),
        Err(_) => check(bytes),
    }
}

/// Charges for the doubling of a slab, heap or hash table of `T`, if one more item needs that.
#[inline]
pub fn charge_doubling<T>(len: usize, capacity: usize) -> Result<()> {
    // A slab adds a word to each item. A hash table adds a byte, and leaves one slot in eight free.
    let item = size_of::<T>() + size_of::<T>() / 7 + 8;
    if len < capacity { Ok(()) } else { charge(capacity.saturating_mul(2 * item)) }
}

/// Checks that a file may grow to `len` bytes. Past `ulimit -f` the kernel would end the process.
pub fn check_file_size(len: u64) -> Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len > limit => Err(Errno::ENOSPC
            .because(format!("it needs a file of {len} bytes, and `ulimit -f` allows {limit}"))),
        _ => Ok(()),
    }
}

/// Makes room in a vector for `additional` more items.
#[inline]
pub fn reserve<T>(items: &mut Vec<T>, additional: usize) -> Result<()> {
    charge_growth::<T>(items.len(), items.capacity(), additional)?;
    items.try_reserve(additional).map_err(refused)
}

/// Makes room in a queue for `additional` more items.
#[inline]
pub fn reserve_deque<T>(items: &mut VecDeque<T>, additional: usize) -> Result<()> {
    charge_growth::<T>(items.len(), items.capacity(), additional)?;
    items.try_reserve(additional).map_err(refused)
}

/// The error for a failed `try_reserve`, of any container: `.map_err(headroom::refused)`.
#[cold]
pub fn refused<E>(_: E) -> Error {
    if !can_map(LEAST_SPARE / 2) {
        // The cause would need memory too.
        return Errno::ENOMEM.into();
    }
    Errno::ENOMEM.because("the process has too little memory left; see `ulimit -v` and `ulimit -d`")
}

/// An eighth of a page, so that the margin covers four.
#[inline]
fn least_charge() -> usize {
    if cfg!(target_arch = "x86_64") { 512 } else { rustix::param::page_size() / 8 }
}

#[inline]
fn charge_growth<T>(len: usize, capacity: usize, additional: usize) -> Result<()> {
    if capacity - len >= additional {
        return Ok(());
    }
    let grown = len.saturating_add(additional).max(capacity.saturating_mul(2));
    charge(grown.saturating_mul(size_of::<T>()))
}

#[cold]
fn check(bytes: usize) -> Result<()> {
    if can_map(bytes.saturating_add(2 * SPARE)) {
        CHOSEN_SPARE.store(0, Relaxed);
        ALLOWANCE.store(SPARE / MARGIN, Relaxed);
        return Ok(());
    }
    let spare = chosen_spare();
    // What was freed often stays with the allocator. So the bytes are asked of that, and what it
    // keeps counts towards the spare, though not for all of it, since it may be in fragments.
    let mut wanted = Vec::<u8>::new();
    wanted.try_reserve_exact(bytes).map_err(refused)?;
    let has_room = can_map(spare) || can_map(spare - kept_by_allocator().min(spare * 3 / 4));
    drop(std::hint::black_box(wanted));
    if !has_room {
        return Err(refused(()));
    }
    ALLOWANCE.store(spare / MARGIN, Relaxed);
    Ok(())
}

/// A process that is short from the start keeps less back, so that it can still run a small job.
fn chosen_spare() -> usize {
    let mut spare = CHOSEN_SPARE.load(Relaxed);
    if spare == 0 {
        spare = SPARE;
        while spare > LEAST_SPARE && !can_map(spare + spare / 2) {
            spare /= 2;
        }
        CHOSEN_SPARE.store(spare, Relaxed);
    }
    spare
}

/// Private, writable memory counts against `RLIMIT_AS`, `RLIMIT_DATA` and the commit limit alike.
fn can_map(len: usize) -> bool {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and nothing refers to it when it is removed.
    unsafe {
        mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)
            .and_then(|mapping| munmap(mapping, len))
            .is_ok()
    }
}

fn kept_by_allocator() -> usize {
    // SAFETY: it only reads the allocator's state, under the allocator's locks.
    unsafe { libc::mallinfo() }.fordblks.cast_unsigned() as usize
}

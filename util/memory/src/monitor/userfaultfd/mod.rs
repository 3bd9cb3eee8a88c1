//! The default monitor: the kernel reports unmapped, moved and discarded pages.
//!
//! Pages are registered in write-protect mode and never protected, so no page fault ever comes to
//! us. A thread that unmaps watched pages waits in the kernel until our reader has taken the
//! event; the reader therefore never locks and never allocates.
//!
//! Some calls replace a mapping and report nothing: `shmat` with `SHM_REMAP`, `shmdt` and
//! `remap_file_pages`. No new mapping is registered, so each hit asks whether its own still is.
//! That is blind to guard pages, and to a watched mapping that has grown over a segment's place, so
//! the calls that lead to those are hooked as well.

mod descriptor;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::thread;

use weft_api::{Errno, Result};

use self::descriptor::{Descriptor, Probe};
use super::Monitor;
use super::coverage::Coverage;
use super::mappings::{is_a_file, refuse_files};
use crate::{invalidate, lock, pages_of};

/// How often a probe yields to a change in another thread. More would cost as much as registering.
const PATIENCE: usize = 64;

/// A forked child inherits the descriptor, but it goes on describing the parent's memory.
static IS_INHERITED: AtomicBool = AtomicBool::new(false);

/// Odd while the reader may hold events that it has not reported. The unmapping thread runs on
/// as soon as its event is read, so this is raised before reading.
static READS: AtomicU64 = AtomicU64::new(0);

/// Returns once every event that the reader has taken is reported.
#[inline]
pub(crate) fn settle() {
    let seen = READS.load(SeqCst);
    while seen % 2 == 1 && READS.load(SeqCst) == seen {
        thread::yield_now();
    }
}

struct Userfaultfd {
    descriptor: Descriptor,
    watched: Mutex<Coverage>,
}

pub(super) fn start() -> Result<&'static dyn Monitor> {
    let descriptor = without_signals(Descriptor::open)?;
    let monitor = Userfaultfd { descriptor, watched: Mutex::default() };
    let monitor: &'static Userfaultfd = Box::leak(Box::new(monitor));
    // A thread allocates while it starts, so nothing is watched before it has.
    let (started, has_started) = mpsc::sync_channel(0);
    without_signals(|| {
        thread::Builder::new().name("weft-monitor".into()).spawn(move || {
            _ = started.send(());
            monitor.read_events();
        })
    })?;
    _ = has_started.recv();
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if let Err(error) = super::hooks::hook_unreported() {
        tracing::info!("the memory monitor will not see guard pages being installed: {error}");
    }
    // SAFETY: the handler only stores to atomics.
    unsafe { libc::pthread_atfork(None, None, Some(forget_reader)) };
    Ok(monitor)
}

/// A forked child has no reader, to report or to lower the flag.
extern "C" fn forget_reader() {
    IS_INHERITED.store(true, SeqCst);
    READS.store(0, SeqCst);
}

/// Threads inherit the signal mask, and the application's handlers must not run on ours.
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled by one call before the next reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        spawned
    }
}

impl Userfaultfd {
    fn read_events(&self) {
        while self.descriptor.wait(None).is_some() {
            READS.fetch_add(1, SeqCst);
            self.descriptor.read(|start, len| invalidate(start as usize, len as usize));
            READS.fetch_add(1, SeqCst);
        }
    }

    /// Whether all the pages are registered, and anonymous or huge. It is one call unless they lie
    /// in several mappings. There is no answer while the kernel has a change to report: it frees
    /// an address before it tells us, so another thread can be given it first.
    fn confirm(&self, pages: Range<usize>) -> Option<bool> {
        let page = rustix::param::page_size();
        let probe = (0..PATIENCE).find_map(|_| {
            let probe = Some(self.descriptor.probe(&pages)).filter(|&it| it != Probe::Changing);
            probe.is_none().then(thread::yield_now);
            probe
        })?;
        let first_len = match probe {
            Probe::Anonymous => return Some(true),
            _ if pages.len() <= page => return Some(false),
            // Neither part lines up with a huge page.
            Probe::File => page,
            _ => pages.len() / page / 2 * page,
        };
        let middle = pages.start + first_len;
        Some(self.confirm(pages.start..middle)? && self.confirm(middle..pages.end)?)
    }
}

impl Monitor for Userfaultfd {
    fn watch(&self, pages: Range<usize>) -> Result<()> {
        if IS_INHERITED.load(SeqCst) {
            return Err(Errno::EOPNOTSUPP.because("the monitor belongs to the parent process"));
        }
        let mut watched = lock(&self.watched);
        // Covered pages may be a new mapping, which must not pass for the old once it is registered.
        for part in watched.covered(pages.clone()) {
            if self.confirm(part.clone()) != Some(true) {
                invalidate(part.start, part.len());
            }
        }
        let has_huge_pages = self.descriptor.register(&pages)?;
        watched.add(pages.clone());
        drop(watched);
        if self.confirm(pages.clone()) == Some(false)
            || has_huge_pages && refuse_files(&pages).is_err()
        {
            self.unwatch(pages);
            return Err(is_a_file());
        }
        Ok(())
    }

    fn unwatch(&self, pages: Range<usize>) {
        if IS_INHERITED.load(SeqCst) {
            return;
        }
        // Registration splits mappings, of which a process may have only so many.
        let mut watched = lock(&self.watched);
        watched.remove(pages).iter().for_each(|bare| self.descriptor.unregister(bare));
    }

    fn vouches_for(&self, range: Range<usize>) -> bool {
        !IS_INHERITED.load(SeqCst) && self.confirm(pages_of(&range)) == Some(true)
    }
}

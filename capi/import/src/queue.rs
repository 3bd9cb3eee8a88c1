//! Completion queues and counters.

use std::collections::VecDeque;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weft_abi::*;
use weft_api::{
    Completion, CompletionQueue, Context, Counter, CounterEvents, Errno, Error, Failure, Flags,
    PeerId, QueueAttr, Result, WaitObject, Waitable,
};

use crate::domain::ForeignDomain;
use crate::lock;
use crate::object::{Object, milliseconds};
use crate::waiting::Waiting;

/// Room for a provider's data about a failure.
pub const ERROR_DATA_LEN: usize = 1024;

pub struct ForeignQueue {
    inner: Waiting<fid_cq>,
    domain: Arc<ForeignDomain>,
    /// What `wait` has read, since C has no way to sleep without reading.
    held: Mutex<VecDeque<(Completion, PeerId)>>,
    holding: AtomicBool,
    signalled: AtomicBool,
    /// Cleared once the provider turns out to lack the calls that give sources.
    has_sources: AtomicBool,
}

/// The error of a failed entry, with what the provider has to say about it.
pub fn explain(
    code: i32,
    describe: impl FnOnce(*mut c_char, usize) -> Option<*const c_char>,
) -> Error {
    let (errno, mut buffer) = (Errno::from_raw(code), [0; 512]);
    let text = describe(buffer.as_mut_ptr(), buffer.len() - 1).unwrap_or(null());
    // SAFETY: the provider gives a C string, in our buffer or a static one.
    match unsafe { heap::text(text) } {
        // Our own plug-ins end the text with the code's name, which an error adds again.
        Some(text) if !text.is_empty() => {
            errno.because(text.trim_end_matches(&format!(" ({errno:?})")))
        }
        _ => errno.into(),
    }
}

impl ForeignQueue {
    pub fn open(domain: Arc<ForeignDomain>, attr: &QueueAttr) -> Result<Self> {
        let parent = domain.object.raw();
        let inner = Waiting::open(attr.wait, |wait_obj| {
            let (size, format) = (attr.size, FI_CQ_FORMAT_TAGGED);
            let mut attr = fi_cq_attr { size, format, wait_obj, ..Default::default() };
            // SAFETY: the domain is open, and the attributes are a local.
            unsafe {
                Object::open(|out| {
                    call!((*parent).ops, cq_open(parent, &mut attr, out, Context(0)))
                })
            }
        })?;
        let (holding, signalled, has_sources) = (false.into(), false.into(), true.into());
        Ok(Self { inner, domain, held: Mutex::default(), holding, signalled, has_sources })
    }

    pub fn object(&self) -> &Object<fid_cq> {
        &self.inner.object
    }

    /// Reads from the provider, after sleeping that many milliseconds at most if `sleep` says so.
    #[inline]
    fn fetch<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
        sleep: Option<i32>,
    ) -> Result<&'a mut [Completion]> {
        let with_sources = !sources.is_empty() && self.has_sources.load(Ordering::Relaxed);
        let count =
            if sources.is_empty() { entries.len() } else { entries.len().min(sources.len()) };
        // Providers leave alone the fields that mean nothing for an operation.
        entries[..count].fill(MaybeUninit::new(Completion::default()));
        let (cq, to, from) =
            (self.object().raw(), entries.as_mut_ptr().cast(), sources.as_mut_ptr());
        // SAFETY: the queue is open and has our format, and the arrays have room for `count`.
        let outcome = unsafe {
            match (sleep, with_sources) {
                (None, false) => call!((*cq).ops, read(cq, to, count)),
                (None, true) => call!((*cq).ops, readfrom(cq, to, count, from)),
                (Some(time), false) => call!((*cq).ops, sread(cq, to, count, null(), time)),
                (Some(time), true) => {
                    call!((*cq).ops, sreadfrom(cq, to, count, from, null(), time))
                }
            }
        };
        let found = match outcome {
            Ok(found) => found.min(count),
            Err(error) if error.errno() == Errno::EAGAIN => 0,
            Err(error) if error.errno() == Errno::ENOSYS && with_sources => {
                self.has_sources.store(false, Ordering::Relaxed);
                return self.fetch(entries, sources, sleep);
            }
            Err(error) => return Err(error),
        };
        if !with_sources {
            sources.iter_mut().take(found).for_each(|source| *source = PeerId::ANY);
        }
        // SAFETY: the first `count` entries were filled above.
        let completions = unsafe { entries[..found].assume_init_mut() };
        if found > 0 {
            self.domain.contexts.restore(completions, false);
        }
        Ok(completions)
    }

    #[cold]
    fn release<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> &'a mut [Completion] {
        let mut held = lock(&self.held);
        let count = held.len().min(entries.len());
        for (place, (completion, source)) in held.drain(..count).enumerate() {
            entries[place].write(completion);
            sources.get_mut(place).into_iter().for_each(|slot| *slot = source);
        }
        self.holding.store(!held.is_empty(), Ordering::Relaxed);
        // SAFETY: that many entries were written.
        unsafe { entries[..count].assume_init_mut() }
    }
}

impl Waitable for ForeignQueue {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        if self.holding.load(Ordering::Relaxed) {
            return Err(Errno::EAGAIN.into());
        }
        self.domain.fabric.try_wait(self.object())
    }
}

impl CompletionQueue for ForeignQueue {
    fn read<'a>(
        &self,
        entries: &'a mut [MaybeUninit<Completion>],
        sources: &mut [PeerId],
    ) -> Result<&'a mut [Completion]> {
        if self.holding.load(Ordering::Relaxed) && !entries.is_empty() {
            return Ok(self.release(entries, sources));
        }
        self.fetch(entries, sources, None)
    }

    fn read_failure(&self) -> Option<Failure> {
        let (cq, mut data) = (self.object().raw(), [0u8; ERROR_DATA_LEN]);
        let mut entry = fi_cq_err_entry {
            err_data: data.as_mut_ptr().cast(),
            err_data_size: data.len(),
            src_addr: PeerId::ANY,
            ..Default::default()
        };
        // SAFETY: the queue is open, and the entry lends the buffer that it describes.
        unsafe { call!((*cq).ops, readerr(cq, &mut entry, Flags::empty())) }
            .ok()
            .filter(|&n| n > 0)?;
        let fi_cq_err_entry { op_context: context, flags, len, buf, data, tag, .. } = entry;
        let mut completion = [Completion { context, flags, len, buffer: buf as usize, data, tag }];
        self.domain.contexts.restore(&mut completion, true);
        // SAFETY: the queue is open, and the provider has described its data.
        let (error, data) = unsafe {
            let describe = |text, len| {
                let strerror = (*(*cq).ops).strerror.filter(|_| entry.prov_errno != 0)?;
                Some(strerror(cq, entry.prov_errno, entry.err_data, text, len))
            };
            // A provider that has no data may leave the size as it found it.
            let len = entry.err_data_size % ERROR_DATA_LEN;
            (explain(entry.err, describe), heap::slice(entry.err_data.cast::<u8>(), len).to_vec())
        };
        let mut failure = Failure::new(completion[0], error);
        (failure.overflow, failure.source) = (entry.olen, entry.src_addr);
        (failure.provider_errno, failure.data) = (entry.prov_errno, data);
        Some(failure)
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        while lock(&self.held).len() < threshold.max(1) {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let (mut entry, mut source) = ([MaybeUninit::uninit()], [PeerId::ANY]);
            let signalled = || self.signalled.swap(false, Ordering::AcqRel);
            if signalled() {
                return Err(Errno::ECANCELED.into());
            }
            match self.fetch(&mut entry, &mut source, Some(milliseconds(left))) {
                Ok(&mut [completion]) => {
                    let mut held = lock(&self.held);
                    held.push_back((completion, source[0]));
                    self.holding.store(true, Ordering::Relaxed);
                }
                Err(error) if error.errno() == Errno::EAVAIL => break,
                Err(error) if !matches!(error.errno(), Errno::ECANCELED | Errno::ETIMEDOUT) => {
                    return Err(error);
                }
                _ if signalled() => return Err(Errno::ECANCELED.into()),
                _ if timeout.is_some_and(|timeout| start.elapsed() >= timeout) => {
                    return Err(Errno::ETIMEDOUT.into());
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn signal(&self) -> Result<()> {
        let cq = self.object().raw();
        self.signalled.store(true, Ordering::Release);
        // SAFETY: the queue is open.
        unsafe { call!((*cq).ops, signal(cq)) }.map(drop)
    }
}

pub struct ForeignCounter {
    inner: Waiting<fid_cntr>,
    domain: Arc<ForeignDomain>,
}

impl ForeignCounter {
    pub fn open(
        domain: Arc<ForeignDomain>,
        events: CounterEvents,
        wait: WaitObject,
    ) -> Result<Self> {
        let parent = domain.object.raw();
        let inner = Waiting::open(wait, |wait_obj| {
            let mut attr = fi_cntr_attr { events, wait_obj, ..Default::default() };
            // SAFETY: the domain is open, and the attributes are a local.
            unsafe {
                Object::open(|out| {
                    call!((*parent).ops, cntr_open(parent, &mut attr, out, Context(0)))
                })
            }
        })?;
        Ok(Self { inner, domain })
    }

    pub fn object(&self) -> &Object<fid_cntr> {
        &self.inner.object
    }
}

impl Waitable for ForeignCounter {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        self.domain.fabric.try_wait(self.object())
    }
}

impl Counter for ForeignCounter {
    fn read(&self) -> u64 {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { (*(*cntr).ops).read.map_or(0, |read| read(cntr)) }
    }

    fn read_errors(&self) -> u64 {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { (*(*cntr).ops).readerr.map_or(0, |read| read(cntr)) }
    }

    fn add(&self, value: u64) -> Result<()> {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { call!((*cntr).ops, add(cntr, value)) }.map(drop)
    }

    fn set(&self, value: u64) -> Result<()> {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { call!((*cntr).ops, set(cntr, value)) }.map(drop)
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { call!((*cntr).ops, newer adderr(cntr, value)) }.map(drop)
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { call!((*cntr).ops, newer seterr(cntr, value)) }.map(drop)
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let cntr = self.object().raw();
        // SAFETY: the counter is open.
        unsafe { call!((*cntr).ops, wait(cntr, threshold, milliseconds(timeout))) }.map(drop)
    }
}

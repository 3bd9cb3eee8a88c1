//! `fid_cq`. Each format has its own table, so that a read never asks which format it is.

use std::mem::MaybeUninit;
use std::slice;
use std::time::Duration;

use weft_api::{Completion, QueueAttr, Version};

use crate::domain::Domain;
use crate::entry::missing;
use crate::kind;
use crate::object::pointer;
use crate::prelude::*;
use crate::report::LastError;
use crate::wait::{Deadline, Waiting};

/// The most entries that one read gives in a format shorter than the provider's.
const BATCH: usize = 64;

/// How long a first entry waits for a threshold's worth. libfabric's tcp and shm ignore the
/// threshold, so their programs may ask for entries that never come.
const LINGER: Duration = Duration::from_millis(10);

pub(crate) struct CompletionQueue {
    pub inner: Shared<dyn api::CompletionQueue>,
    version: Version,
    has_threshold: bool,
    waiting: Waiting,
    last_error: Mutex<LastError>,
}

impl Kind for CompletionQueue {
    kind!(CompletionQueue, fid_cq, "completion queue");

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control::<Self>(command, argument) }
    }
}

pub(crate) unsafe fn open(
    domain: &Object<Domain>,
    attr: *const fi_cq_attr,
    out: *mut *mut fid_cq,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (fi_cq_attr::before_xpu(attr), required_mut(out, "cq")?) };
    let attr = attr.ok_or_else(|| missing("attr"))?;
    no_peer(attr.flags)?;
    no_flags(attr.flags & !FI_AFFINITY)?;
    let operations = match attr.format {
        FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { operations::<fi_cq_entry>() },
        FI_CQ_FORMAT_MSG => &const { operations::<fi_cq_msg_entry>() },
        FI_CQ_FORMAT_DATA => &const { operations::<fi_cq_data_entry>() },
        FI_CQ_FORMAT_TAGGED => &const { operations::<fi_cq_tagged_entry>() },
        other => return Err(Errno::EINVAL.because(format!("there is no format {other}"))),
    };
    if attr.wait_cond > FI_CQ_COND_THRESHOLD {
        return Err(Errno::EINVAL.because(format!("there is no wait_cond {}", attr.wait_cond)));
    }
    let open = |wait| {
        let queue = domain.inner.clone().completion_queue(&QueueAttr::new(attr.size, wait))?;
        Ok((queue.clone(), queue as _))
    };
    // SAFETY: the caller's promise.
    let (inner, waiting) = unsafe { Waiting::open(attr.wait_obj, attr.wait_set, open) }?;
    let queue = CompletionQueue {
        inner: Shared::new(inner),
        version: domain.version,
        has_threshold: attr.wait_cond == FI_CQ_COND_THRESHOLD,
        waiting,
        last_error: Mutex::default(),
    };
    let header = Object::<CompletionQueue>::header(FI_CLASS_CQ, context);
    *out = Object::open(fid_cq { fid: header, ops: pointer(operations) }, queue)
        .using(domain)
        .as_ptr();
    Ok(())
}

const fn operations<Entry: Copy>() -> fi_ops_cq {
    type Queue = Object<CompletionQueue>;
    const NOWHERE: *mut PeerId = std::ptr::null_mut();
    table!(data path: fi_ops_cq {
        read: |cq, buf, count| Queue::at(cq).read::<Entry>(buf.cast(), count, NOWHERE).map(status),
        readfrom: |cq, buf, count, sources| {
            Queue::at(cq).read::<Entry>(buf.cast(), count, sources).map(status)
        },
        sread: |cq, buf, count, condition, timeout| {
            Queue::at(cq).wait_and_read::<Entry>(buf.cast(), count, NOWHERE, condition, timeout)
        },
        sreadfrom: |cq, buf, count, sources, condition, timeout| {
            Queue::at(cq).wait_and_read::<Entry>(buf.cast(), count, sources, condition, timeout)
        },
        readerr: |cq, entry, _flags| Queue::at(cq).read_failure(entry),
        export_xpu: |_cq, _flags, _out| no_xpu(),
        signal: |cq| Queue::at(cq).inner.signal(),
        strerror: |cq, code, _data, buffer, len| {
            Ok(locked(&Queue::at(cq).last_error).describe(code, buffer, len))
        },
    })
}

/// An empty queue is the common case of a poll, so it does not go the way of errors.
#[inline(always)]
fn status(count: usize) -> isize {
    if count == 0 { -Errno::EAGAIN.raw() as isize } else { count as isize }
}

impl CompletionQueue {
    #[inline(always)]
    unsafe fn read<Entry: Copy>(
        &self,
        entries: *mut Entry,
        count: usize,
        sources: *mut PeerId,
    ) -> Result<usize> {
        if count == 0 {
            return self.inner.read(&mut [], &mut []).map(|_| 0);
        }
        if entries.is_null() {
            return Err(missing("buf"));
        }
        // SAFETY: both arrays have `count` elements, and each format is the start of the longest.
        unsafe {
            let sources =
                if sources.is_null() { &mut [] } else { slice::from_raw_parts_mut(sources, count) };
            if size_of::<Entry>() == size_of::<Completion>() {
                let entries = slice::from_raw_parts_mut(entries.cast(), count);
                return Ok(self.inner.read(entries, sources)?.len());
            }
            let mut whole = [const { MaybeUninit::uninit() }; BATCH];
            let whole = self.inner.read(&mut whole[..count.min(BATCH)], sources)?;
            for (index, completion) in whole.iter().enumerate() {
                entries.add(index).write(std::ptr::from_ref(completion).cast::<Entry>().read());
            }
            Ok(whole.len())
        }
    }

    unsafe fn wait_and_read<Entry: Copy>(
        &self,
        entries: *mut Entry,
        count: usize,
        sources: *mut PeerId,
        condition: *const c_void,
        timeout: c_int,
    ) -> Result<isize> {
        // SAFETY: the caller's promise.
        let read = || unsafe { self.read(entries, count, sources) };
        let threshold =
            if self.has_threshold { condition as usize } else { 1 }.clamp(1, count.max(1));
        if threshold == 1
            && let found @ 1.. = read()?
        {
            return Ok(status(found));
        }
        let deadline = Deadline::after(timeout);
        loop {
            let mut waited = self.inner.wait(1, deadline.left());
            if waited.is_ok() && threshold > 1 {
                let linger = deadline.left().map_or(LINGER, |left| left.min(LINGER));
                waited = match self.inner.wait(threshold, Some(linger)) {
                    Err(error) if error.errno() == Errno::ETIMEDOUT => Ok(()),
                    other => other,
                };
            }
            match waited.map_err(|error| (error.errno(), error)) {
                Ok(()) if count == 0 => return read().map(|_| 0),
                Ok(()) => {}
                Err((Errno::ETIMEDOUT | Errno::ECANCELED | Errno::EINTR, _)) => {
                    return read().map(status);
                }
                Err((_, error)) => return Err(error),
            }
            // Another thread may have taken the entries.
            if let found @ 1.. = read()? {
                return Ok(status(found));
            }
        }
    }

    unsafe fn read_failure(&self, entry: *mut fi_cq_err_entry) -> Result<usize> {
        if entry.is_null() {
            return Err(missing("buf"));
        }
        let failure = self.inner.read_failure().ok_or(Errno::EAGAIN)?;
        let errno = failure.error.errno().raw();
        let code = if failure.provider_errno == 0 { errno } else { failure.provider_errno };
        // SAFETY: the entry starts with a completion, and only fields of its API version are used.
        unsafe {
            entry.cast::<Completion>().write(failure.completion);
            ((*entry).olen, (*entry).err, (*entry).prov_errno) = (failure.overflow, errno, code);
            if self.version >= Version::new(1, 20) {
                (*entry).src_addr = failure.source;
            }
            let fields = (&raw mut (*entry).err_data, &raw mut (*entry).err_data_size);
            let report = (&failure.error, code, failure.data);
            locked(&self.last_error).record(report, self.version, fields);
        }
        Ok(1)
    }
}

//! The device's completion queues, and the channel that announces their entries.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use weft_api::Result;

use crate::Context;
use crate::library::{self, checked, created, destroyed, driver, owned_text, thread_safe};
use crate::sys::*;

/// A descriptor that becomes readable when an armed queue gets an entry.
pub struct CompletionChannel {
    context: Arc<Context>,
    raw: NonNull<ibv_comp_channel>,
}

/// A queue of finished work requests.
pub struct CompletionQueue {
    context: Arc<Context>,
    _channel: Option<Arc<CompletionChannel>>,
    pub(crate) raw: NonNull<ibv_cq>,
}

thread_safe!(CompletionChannel, CompletionQueue);

/// What an `IBV_WC_*` status means.
pub fn describe_status(status: u32) -> String {
    // SAFETY: the library has a static text for every number.
    let text = library::verbs().map(|verbs| unsafe { owned_text(verbs.ibv_wc_status_str(status)) });
    text.unwrap_or_else(|_| format!("status {status}"))
}

impl CompletionChannel {
    /// Opens one.
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { context.verbs.ibv_create_comp_channel(context.raw.as_ptr()) };
        let channel =
            Self { context: context.clone(), raw: created(raw, "opening a completion channel")? };
        library::never_block(channel.as_fd().as_raw_fd())?;
        Ok(Arc::new(channel))
    }

    /// The device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Takes the oldest announcement, and gives the label of its queue, which is no longer armed.
    pub fn next_announced(&self) -> Option<usize> {
        let (verbs, mut queue, mut label) = (self.context.verbs, ptr::null_mut(), 0);
        // SAFETY: a queue cannot be destroyed before its announcement is acknowledged.
        unsafe {
            (verbs.ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut label) == 0).then(|| {
                verbs.ibv_ack_cq_events(queue, 1);
                label
            })
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl CompletionQueue {
    /// Opens a queue of at least that many entries. One more than it holds breaks it. If it is to be
    /// armed, `announced` gives the channel and the label; a device without events gives `EOPNOTSUPP`.
    pub fn new(
        context: &Arc<Context>,
        entries: usize,
        announced: Option<(&Arc<CompletionChannel>, usize)>,
    ) -> Result<Arc<Self>> {
        let (channel, label) = announced.unzip();
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.as_ptr());
        // SAFETY: the context and the channel are open.
        let raw = unsafe {
            let label = label.unwrap_or(0);
            context.verbs.ibv_create_cq(
                context.raw.as_ptr(),
                entries as c_int,
                label,
                raw_channel,
                0,
            )
        };
        let raw = created(raw, &format!("opening a completion queue of {entries} entries"))?;
        Ok(Arc::new(Self { context: context.clone(), _channel: channel.cloned(), raw }))
    }

    /// Takes as many entries as there is room for. `None` does not mean that it is empty: libefa
    /// gives that for each entry of a pair that is gone, and a broken queue for ever.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Option<&'a [ibv_wc]> {
        // SAFETY: the queue is open, and the driver fills as many entries as it says.
        unsafe {
            let count = driver!(self.raw, poll_cq)(
                self.raw.as_ptr(),
                room.len() as c_int,
                room.as_mut_ptr().cast(),
            );
            Some(room[..usize::try_from(count).ok()?].assume_init_ref())
        }
    }

    /// Has the next new entry announced.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the queue is open.
        let code = unsafe { driver!(self.raw, req_notify_cq)(self.raw.as_ptr(), 0) };
        checked(code, "arming a completion queue")
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues own it, so they are gone.
        destroyed(
            unsafe { self.context.verbs.ibv_destroy_comp_channel(self.raw.as_ptr()) },
            "closing a completion channel",
        );
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs own it, so they are gone.
        destroyed(
            unsafe { self.context.verbs.ibv_destroy_cq(self.raw.as_ptr()) },
            "closing a completion queue",
        );
    }
}

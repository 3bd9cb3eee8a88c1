//! Event queues. Each endpoint, listener and group is opened with its token as its context.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use weft_abi::*;
use weft_api::{
    Context, Errno, Event, EventFailure, EventQueue, Flags, Handle, QueueAttr, Result, Token,
    Waitable,
};

use crate::fabric::ForeignFabric;
use crate::listener::{Listener, Request};
use crate::lock;
use crate::object::{Object, milliseconds};
use crate::queue::{ERROR_DATA_LEN, explain};
use crate::waiting::Waiting;

/// Room for an entry and its connection data, in words.
const ENTRY_WORDS: usize = 1024;

/// The application's events pass through the provider as this kind, with their own kind first.
/// Under that one, their bytes could be taken for a connection's pointers.
const WRITTEN: u32 = u32::from_be_bytes(*b"weft");

pub struct ForeignEvents {
    /// What has been read for a peek or a wait. Requests must go before the queue closes.
    held: Mutex<VecDeque<Event>>,
    held_failure: Mutex<Option<EventFailure>>,
    pub listeners: Mutex<Vec<Weak<Listener>>>,
    inner: Waiting<fid_eq>,
    fabric: Arc<ForeignFabric>,
}

impl ForeignEvents {
    pub fn open(fabric: Arc<ForeignFabric>, attr: &QueueAttr) -> Result<Self> {
        let parent = fabric.object.raw();
        let open = |wait_obj, flags: Flags| {
            let (size, flags) = (attr.size, flags.bits());
            let mut attr = fi_eq_attr { size, flags, wait_obj, ..Default::default() };
            // SAFETY: the fabric is open, and the attributes are a local.
            unsafe {
                Object::open(|out| {
                    call!((*parent).ops, eq_open(parent, &mut attr, out, Context(0)))
                })
            }
        };
        let writable = |wait| open(wait, Flags::WRITE).or_else(|_| open(wait, Flags::empty()));
        let inner = Waiting::open(attr.wait, writable)?;
        let (held, held_failure, listeners) = Default::default();
        Ok(Self { held, held_failure, listeners, inner, fabric })
    }

    pub fn object(&self) -> &Object<fid_eq> {
        &self.inner.object
    }

    /// Moves an event to `held`, after sleeping that many milliseconds at most if `sleep` says so.
    fn fetch(&self, sleep: Option<i32>) -> Result<()> {
        let (eq, mut kind, mut words) = (self.object().raw(), 0, [0u64; ENTRY_WORDS]);
        let (entry, room, flags) = (words.as_mut_ptr().cast(), size_of_val(&words), Flags::empty());
        // SAFETY: the queue is open, and the provider fills `len` bytes with an entry of that kind.
        let event = unsafe {
            let outcome = match sleep {
                None => call!((*eq).ops, read(eq, &mut kind, entry, room, flags)),
                Some(time) => call!((*eq).ops, sread(eq, &mut kind, entry, room, time, flags)),
            };
            match outcome {
                Ok(len) => self.translate(kind, heap::slice(entry.cast(), len.min(room))),
                Err(error) if matches!(error.errno(), Errno::EAGAIN | Errno::ETIMEDOUT) => {
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        };
        lock(&self.held).push_back(event);
        Ok(())
    }

    /// # Safety
    /// `bytes` is an aligned entry of that kind, whose object is open.
    unsafe fn translate(&self, kind: u32, bytes: &[u8]) -> Event {
        if let (WRITTEN, Some((kind, bytes))) = (kind, bytes.split_first_chunk()) {
            return Event::Other { kind: u32::from_ne_bytes(*kind), bytes: bytes.to_vec() };
        }
        let other = || Event::Other { kind, bytes: bytes.to_vec() };
        let known = matches!(kind, FI_CONNREQ | FI_CONNECTED | FI_SHUTDOWN | FI_JOIN_COMPLETE);
        let Some(data) = bytes.get(size_of::<fi_eq_cm_entry>()..).filter(|_| known) else {
            return other();
        };
        // SAFETY: the caller's promise. A request's description is ours to free.
        unsafe {
            let fi_eq_cm_entry { fid, info: raw, .. } = *bytes.as_ptr().cast();
            let Some(source) = fid.as_ref().map(|fid| Token(fid.context.0)) else { return other() };
            match kind {
                FI_CONNECTED => Event::Connected { source, data: data.to_vec() },
                FI_SHUTDOWN => Event::Shutdown { source },
                FI_JOIN_COMPLETE => Event::Joined { source },
                _ => {
                    let Some(mut info) = info::read(raw, self.fabric.layout) else {
                        return other();
                    };
                    let listeners = lock(&self.listeners);
                    let is_source = |it: &&Weak<Listener>| {
                        it.upgrade().is_some_and(|it| it.object.fid() == fid)
                    };
                    let listener = listeners.iter().find(is_source).cloned().unwrap_or_default();
                    info.mode -= listener.upgrade().map(|it| it.hidden_modes).unwrap_or_default();
                    info.handle =
                        Some(Handle::Request(Arc::new(Request::new((*raw).handle, listener))));
                    info::free(raw, self.fabric.layout);
                    Event::Request { source, info: Box::new(info), data: data.to_vec() }
                }
            }
        }
    }

    fn fetch_failure(&self) -> Option<EventFailure> {
        let (eq, mut data) = (self.object().raw(), [0u8; ERROR_DATA_LEN]);
        let (err_data, err_data_size) = (data.as_mut_ptr().cast(), data.len());
        let mut entry = fi_eq_err_entry { err_data, err_data_size, ..Default::default() };
        // SAFETY: the queue is open, the entry lends the buffer that it describes, and the provider
        // names an open object.
        unsafe {
            call!((*eq).ops, readerr(eq, &mut entry, Flags::empty())).ok().filter(|&n| n > 0)?;
            let describe = |text, len| {
                let strerror = (*(*eq).ops).strerror.filter(|_| entry.prov_errno != 0)?;
                Some(strerror(eq, entry.prov_errno, entry.err_data, text, len))
            };
            // A provider that has no data may leave the size as it found it.
            let len = entry.err_data_size % ERROR_DATA_LEN;
            Some(EventFailure::new(
                Token(entry.fid.as_ref().map_or(entry.context, |fid| fid.context).0),
                explain(entry.err, describe),
                heap::slice(entry.err_data.cast::<u8>(), len).to_vec(),
            ))
        }
    }

    fn is_holding(&self) -> bool {
        !lock(&self.held).is_empty() || lock(&self.held_failure).is_some()
    }
}

impl Waitable for ForeignEvents {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.inner.descriptor()
    }

    fn try_wait(&self) -> Result<()> {
        if self.is_holding() {
            Err(Errno::EAGAIN.into())
        } else {
            self.fabric.try_wait(self.object())
        }
    }
}

impl EventQueue for ForeignEvents {
    fn read(&self, peek: bool) -> Result<Option<Event>> {
        if !self.is_holding() {
            self.fetch(None)?;
        }
        let mut held = lock(&self.held);
        match if peek { held.front().cloned() } else { held.pop_front() } {
            None if lock(&self.held_failure).is_some() => Err(Errno::EAVAIL.into()),
            event => Ok(event),
        }
    }

    fn read_failure(&self, peek: bool) -> Option<EventFailure> {
        let mut held = lock(&self.held_failure);
        let failure = held.take().or_else(|| self.fetch_failure());
        *held = failure.clone().filter(|_| peek);
        failure
    }

    fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        let bytes = [&kind.to_ne_bytes(), bytes].concat();
        let (eq, entry) = (self.object().raw(), bytes.as_ptr().cast());
        // SAFETY: the queue is open.
        unsafe { call!((*eq).ops, write(eq, WRITTEN, entry, bytes.len(), Flags::empty())) }
            .map(drop)
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        while !self.is_holding() {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            match self.fetch(Some(milliseconds(left))) {
                Err(error) if error.errno() == Errno::EAVAIL => break,
                outcome => outcome?,
            }
            if !self.is_holding() && timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Err(Errno::ETIMEDOUT.into());
            }
        }
        Ok(())
    }
}

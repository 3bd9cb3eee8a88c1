//! `fid_eq`. Events of objects that have been closed since are dropped.

use std::mem::offset_of;
use std::ptr::null_mut;

use weft_api::{Event, Handle, Info, QueueAttr, Token, Version};

use crate::entry::missing;
use crate::fabric::Fabric;
use crate::listener::Request;
use crate::object::pointer;
use crate::prelude::*;
use crate::report::LastError;
use crate::wait::{Deadline, Waiting};
use crate::{directory, kind};

pub(crate) struct EventQueue {
    pub inner: Arc<dyn api::EventQueue>,
    version: Version,
    waiting: Waiting,
    /// Held from a peek until its entry is taken, and until a request has its handle.
    reading: Mutex<()>,
    last_error: Mutex<LastError>,
    /// The last request that was reported: after a peek, it keeps its handle.
    last_request: Mutex<*mut fid>,
}

impl Kind for EventQueue {
    kind!(EventQueue, fid_eq, "event queue");

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { this.waiting.control::<Self>(command, argument) }
    }
}

pub(crate) unsafe fn open(
    fabric: &Object<Fabric>,
    attr: *const fi_eq_attr,
    out: *mut *mut fid_eq,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (required(attr, "attr")?, required_mut(out, "eq")?) };
    no_peer(attr.flags)?;
    no_flags(attr.flags & !(FI_AFFINITY | Flags::WRITE.bits()))?;
    let open = |wait| {
        let queue = fabric.inner.clone().event_queue(&QueueAttr::new(attr.size, wait))?;
        Ok((queue.clone(), queue as _))
    };
    // SAFETY: the caller's promise.
    let (inner, waiting) = unsafe { Waiting::open(attr.wait_obj, attr.wait_set, open) }?;
    let queue = EventQueue {
        inner,
        version: fabric.attr.api_version,
        waiting,
        reading: Mutex::default(),
        last_error: Mutex::default(),
        last_request: Mutex::new(null_mut()),
    };
    let header = Object::<EventQueue>::header(FI_CLASS_EQ, context);
    let fid = fid_eq { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, queue).using(fabric).as_ptr();
    Ok(())
}

type Queue = Object<EventQueue>;

static OPERATIONS: fi_ops_eq = table!(fi_ops_eq {
    read: |eq, kind, buf, len, flags| Queue::at(eq).read(kind, buf, len, flags),
    sread: |eq, kind, buf, len, timeout, flags| {
        let (queue, deadline) = (Queue::at(eq), Deadline::after(timeout));
        loop {
            match queue.read(kind, buf, len, flags) {
                Err(error) if error.errno() == Errno::EAGAIN => {}
                other => return other,
            }
            queue.inner.wait(deadline.left()).map_err(|error| match error.errno() {
                Errno::ETIMEDOUT | Errno::EINTR => Errno::EAGAIN.into(),
                _ => error,
            })?;
        }
    },
    readerr: |eq, entry, flags| Queue::at(eq).read_failure(entry, flags),
    write: |eq, kind, buf, len, _flags| {
        Queue::at(eq).inner.write(kind, array(buf.cast(), len, "buf")?).map(|()| len)
    },
    strerror: |eq, code, _data, buffer, len| {
        Ok(locked(&Queue::at(eq).last_error).describe(code, buffer, len))
    },
});

/// The object that an event is about, and the size of its entry without data.
fn subject(event: &Event) -> (Option<Token>, usize) {
    match *event {
        Event::Request { source, .. }
        | Event::Connected { source, .. }
        | Event::Shutdown { source } => (Some(source), size_of::<fi_eq_cm_entry>()),
        Event::Joined { source } => (Some(source), size_of::<fi_eq_entry>()),
        _ => (None, 0),
    }
}

impl EventQueue {
    /// The next event that has an open object and fits, and that object.
    fn next(&self, room: usize, peek: bool) -> Result<(Event, directory::Entry)> {
        // An event that might not fit stays in the queue until it is known to.
        let looking = peek || room < size_of::<fi_eq_entry>();
        loop {
            let event = match self.inner.read(looking) {
                Err(error) if error.errno() == Errno::EAVAIL && self.drop_stale_failure() => {
                    continue;
                }
                other => other?.ok_or(Errno::EAGAIN)?,
            };
            let (source, least) = subject(&event);
            let object = source.map_or(Some(directory::Entry::default()), directory::named);
            if object.is_some() && room < least {
                return Err(Errno::ETOOSMALL.because(format!("the event needs {least} bytes")));
            }
            if looking && !(peek && object.is_some()) {
                self.inner.read(false)?;
            }
            if let Some(object) = object {
                return Ok((event, object));
            }
        }
    }

    fn drop_stale_failure(&self) -> bool {
        let failure = self.inner.read_failure(true);
        failure.is_some_and(|failure| {
            failure.source != Token::default() && directory::named(failure.source).is_none()
        }) && self.inner.read_failure(false).is_some()
    }

    /// The `fi_info` of a request, which the application frees.
    fn describe(&self, info: &Info) -> Result<*mut fi_info> {
        let mut last = locked(&self.last_request);
        if directory::handle(*last) != info.handle {
            *last = match &info.handle {
                Some(Handle::Request(request)) => Request::open(request.clone())?,
                _ => null_mut(),
            };
        }
        let entry = info::allocate(info);
        // SAFETY: the entry was just allocated, with all its parts.
        unsafe { ((*entry).handle, (*(*entry).fabric_attr).api_version) = (*last, self.version) };
        Ok(entry)
    }

    unsafe fn read(
        &self,
        kind: *mut u32,
        buf: *mut c_void,
        len: usize,
        flags: Flags,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let kind = unsafe { required_mut(kind, "event") }?;
        if buf.is_null() {
            return Err(missing("buf"));
        }
        let _turn = locked(&self.reading);
        let (event, object) = self.next(len, flags.contains(Flags::PEEK))?;
        let (fid, header) = (object.fid(), subject(&event).1);
        // SAFETY: `next` checked that the buffer has room for the header, and the data is cut.
        unsafe {
            let connection = |info| {
                buf.cast::<fi_eq_cm_entry>().write_unaligned(fi_eq_cm_entry {
                    fid,
                    info,
                    data: [],
                });
            };
            let data;
            (*kind, data) = match event {
                Event::Request { info, data, .. } => {
                    connection(self.describe(&info)?);
                    (FI_CONNREQ, data)
                }
                Event::Connected { data, .. } => {
                    connection(null_mut());
                    (FI_CONNECTED, data)
                }
                Event::Shutdown { .. } => {
                    connection(null_mut());
                    (FI_SHUTDOWN, Vec::new())
                }
                Event::Joined { .. } => {
                    let entry = fi_eq_entry { fid, context: object.context, data: 0 };
                    buf.cast::<fi_eq_entry>().write_unaligned(entry);
                    (FI_JOIN_COMPLETE, Vec::new())
                }
                Event::Other { kind, bytes } => (kind, bytes),
                _ => return Err(Errno::ENOSYS.into()),
            };
            let fits = data.len().min(len - header);
            std::ptr::copy_nonoverlapping(data.as_ptr(), buf.cast::<u8>().add(header), fits);
            Ok(header + fits)
        }
    }

    unsafe fn read_failure(&self, entry: *mut fi_eq_err_entry, flags: Flags) -> Result<usize> {
        if entry.is_null() {
            return Err(missing("buf"));
        }
        let _turn = locked(&self.reading);
        while self.drop_stale_failure() {}
        let failure = self.inner.read_failure(flags.contains(Flags::PEEK)).ok_or(Errno::EAGAIN)?;
        let object = directory::named(failure.source).unwrap_or_default();
        let errno = failure.error.errno().raw();
        // SAFETY: only fields of the entry's API version are used.
        unsafe {
            ((*entry).fid, (*entry).context, (*entry).data) = (object.fid(), object.context, 0);
            ((*entry).err, (*entry).prov_errno) = (errno, errno);
            let fields = (&raw mut (*entry).err_data, &raw mut (*entry).err_data_size);
            let report = (&failure.error, errno, failure.data);
            locked(&self.last_error).record(report, self.version, fields);
        }
        Ok(if self.version < Version::new(1, 5) {
            offset_of!(fi_eq_err_entry, err_data_size)
        } else {
            size_of::<fi_eq_err_entry>()
        })
    }
}

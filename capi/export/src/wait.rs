//! Wait objects, and `fid_wait`: an epoll descriptor over those of several queues and counters.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use weft_api::{WaitObject, Waitable};

use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::event_queue::EventQueue;
use crate::fabric::Fabric;
use crate::kind;
use crate::object::{pointer, unknown_command};
use crate::prelude::*;

/// When a blocking call gives up.
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    /// Never, for a negative timeout.
    pub fn after(milliseconds: c_int) -> Self {
        Self(u64::try_from(milliseconds).ok().map(|ms| Instant::now() + Duration::from_millis(ms)))
    }

    pub fn left(&self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

/// How the application may sleep on one queue or counter.
pub(crate) struct Waiting {
    kind: WaitObject,
    member: Arc<dyn Waitable>,
    set: Option<(Arc<Members>, Hold)>,
}

impl Waiting {
    /// Opens a queue or counter with the wait object from which the application's is built.
    pub unsafe fn open<T>(
        kind: WaitObject,
        set: *mut fid_wait,
        open: impl FnOnce(WaitObject) -> Result<(T, Arc<dyn Waitable>)>,
    ) -> Result<(T, Self)> {
        let set = match kind {
            // SAFETY: the caller's promise.
            WaitObject::SET => Some(unsafe { Object::<WaitSet>::argument(set, "wait_set") }?),
            _ => None,
        };
        headroom::charge(headroom::SMALL_OBJECT)?;
        let (opened, member) = open(native(kind)?)?;
        if let Some(set) = set {
            let data = epoll::EventData::new_u64(0);
            epoll::add(&set.members.epoll, member.descriptor()?, data, epoll::EventFlags::IN)?;
            locked(&set.members.list).push(member.clone());
            // Arms it for a thread that is in `fi_wait` already. A new member has no news.
            let _ = member.try_wait();
        }
        Ok((
            opened,
            Self {
                kind,
                member,
                set: set.map(|set| {
                    (set.members.clone(), set.hold(("a completion queue or counter", None)))
                }),
            },
        ))
    }

    /// `FI_GETWAIT` and `FI_GETWAITOBJ`.
    pub unsafe fn control<T: Kind>(&self, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { control::<T>(self.kind, || self.member.descriptor(), command, argument) }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some((set, _)) = &self.set {
            locked(&set.list).retain(|member| !Arc::ptr_eq(member, &self.member));
            if let Ok(descriptor) = self.member.descriptor() {
                let _ = epoll::delete(&set.epoll, descriptor);
            }
        }
    }
}

fn native(kind: WaitObject) -> Result<WaitObject> {
    match kind {
        WaitObject::NONE | WaitObject::UNSPEC => Ok(kind),
        WaitObject::YIELD => Ok(WaitObject::UNSPEC),
        WaitObject::FD | WaitObject::POLLFD | WaitObject::SET => Ok(WaitObject::FD),
        WaitObject::MUTEX_COND => Err(Errno::ENOSYS.because("FI_WAIT_MUTEX_COND is not offered")),
        _ => Err(Errno::EINVAL.because(format!("the wait object is {kind}"))),
    }
}

unsafe fn control<'a, T: Kind>(
    kind: WaitObject,
    descriptor: impl FnOnce() -> Result<BorrowedFd<'a>>,
    command: c_int,
    argument: *mut c_void,
) -> Result<()> {
    let kind = if kind == WaitObject::UNSPEC { WaitObject::FD } else { kind };
    // SAFETY: the caller's promise; the kind says what `FI_GETWAIT` writes.
    unsafe {
        match (command, kind) {
            (FI_GETWAITOBJ, _) => *required_mut(argument.cast(), "arg")? = kind,
            (FI_GETWAIT, WaitObject::FD) => {
                *required_mut(argument.cast(), "arg")? = descriptor()?.as_raw_fd();
            }
            (FI_GETWAIT, WaitObject::POLLFD) => {
                let list = required_mut(argument.cast::<fi_wait_pollfd>(), "arg")?;
                list.change_index = 1;
                if std::mem::replace(&mut list.nfds, 1) == 0 {
                    return Err(Errno::ETOOSMALL.into());
                }
                let fd = descriptor()?.as_raw_fd();
                *required_mut(list.fd, "fd")? =
                    libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            }
            (FI_GETWAIT, _) => {
                return Err(Errno::ENODATA.because(format!("{kind} has no native wait object")));
            }
            _ => return unknown_command::<T>(command),
        }
    }
    Ok(())
}

/// `fi_trywait` for one object.
pub(crate) unsafe fn try_wait(fid: *mut fid) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(queue) = Object::<CompletionQueue>::find(fid) {
            queue.inner.try_wait()
        } else if let Some(counter) = Object::<Counter>::find(fid) {
            counter.inner.try_wait()
        } else if let Some(queue) = Object::<EventQueue>::find(fid) {
            queue.inner.try_wait()
        } else if let Some(set) = Object::<WaitSet>::find(fid) {
            set.members.try_wait()
        } else {
            Err(Errno::EINVAL.because("only queues, counters and wait sets can be waited on"))
        }
    }
}

struct Members {
    epoll: OwnedFd,
    list: Mutex<Vec<Arc<dyn Waitable>>>,
}

impl Members {
    fn try_wait(&self) -> Result<()> {
        locked(&self.list).iter().try_for_each(|member| member.try_wait())
    }

    fn wait(&self, deadline: &Deadline) -> Result<()> {
        loop {
            match self.try_wait() {
                Err(error) if error.errno() == Errno::EAGAIN => return Ok(()),
                other => other?,
            }
            let left = deadline.left();
            if left.is_some_and(|left| left.is_zero()) {
                return Err(Errno::ETIMEDOUT.into());
            }
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], left.as_ref())?;
        }
    }
}

pub(crate) struct WaitSet {
    kind: WaitObject,
    members: Arc<Members>,
}

impl Kind for WaitSet {
    kind!(WaitSet, fid_wait, "wait set");

    unsafe fn control(this: &Object<Self>, command: c_int, argument: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { control::<Self>(this.kind, || Ok(this.members.epoll.as_fd()), command, argument) }
    }
}

pub(crate) unsafe fn open(
    fabric: &Object<Fabric>,
    attr: *const fi_wait_attr,
    out: *mut *mut fid_wait,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (required(attr, "attr")?, required_mut(out, "waitset")?) };
    no_flags(attr.flags)?;
    let kind = attr.wait_obj;
    if native(kind)? == WaitObject::NONE || kind == WaitObject::SET {
        return Err(Errno::EINVAL.because(format!("a wait set cannot have {kind}")));
    }
    headroom::charge(headroom::SMALL_OBJECT)?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let members = Arc::new(Members { epoll, list: Mutex::default() });
    let header = Object::<WaitSet>::header(FI_CLASS_WAIT, Context(0));
    let fid = fid_wait { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, WaitSet { kind, members }).using(fabric).as_ptr();
    Ok(())
}

static OPERATIONS: fi_ops_wait = table!(fi_ops_wait {
    wait: |set, timeout| Object::<WaitSet>::at(set).members.wait(&Deadline::after(timeout)),
});

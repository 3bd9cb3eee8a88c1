//! `fid_poll`: one call that drives several queues and counters, and says which have news.

use std::time::Duration;

use crate::completion_queue::CompletionQueue;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::kind;
use crate::object::pointer;
use crate::prelude::*;

struct Member {
    fid: *mut fid,
    /// A counter's successes and failures when it was last reported.
    seen: (u64, u64),
    _open: Hold,
}

impl Member {
    unsafe fn new(set: *mut fid_poll, fid: *mut fid) -> Result<Self> {
        let user = (PollSet::NAME, Some(set.addr()));
        // SAFETY: the caller's promise.
        unsafe {
            let open = match Object::<Counter>::find(fid) {
                Some(counter) => counter.hold(user),
                None => Object::<CompletionQueue>::argument(fid, "event_fid")?.hold(user),
            };
            Ok(Self { fid, seen: (0, 0), _open: open })
        }
    }

    fn news(&mut self) -> Option<Context> {
        // SAFETY: the hold keeps the object open, and it is one of these two kinds.
        unsafe {
            if let Some(counter) = Object::<Counter>::find(self.fid) {
                let now = (counter.inner.read(), counter.inner.read_errors());
                return (std::mem::replace(&mut self.seen, now) != now).then(|| counter.context());
            }
            let queue = Object::<CompletionQueue>::at(self.fid.cast());
            match queue.inner.wait(1, Some(Duration::ZERO)).map_err(|error| error.errno()) {
                Err(Errno::ETIMEDOUT) => None,
                // The signal is for a thread that waits.
                Err(Errno::ECANCELED) => queue.inner.signal().ok().and(None),
                _ => Some(queue.context()),
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct PollSet(Mutex<Vec<Member>>);

impl Kind for PollSet {
    kind!(PollSet, fid_poll, "poll set");
}

pub(crate) unsafe fn open(
    domain: &Object<Domain>,
    attr: *const fi_poll_attr,
    out: *mut *mut fid_poll,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe { (required(attr, "attr")?, required_mut(out, "pollset")?) };
    no_flags(attr.flags)?;
    headroom::charge(headroom::SMALL_OBJECT)?;
    let header = Object::<PollSet>::header(FI_CLASS_POLL, Context(0));
    let fid = fid_poll { fid: header, ops: pointer(&OPERATIONS) };
    *out = Object::open(fid, PollSet::default()).using(domain).as_ptr();
    Ok(())
}

static OPERATIONS: fi_ops_poll = table!(fi_ops_poll {
    poll: |set, contexts, count| {
        let room = array(contexts, usize::try_from(count).unwrap_or(usize::MAX), "context")?.len();
        let mut members = locked(&Object::<PollSet>::at(set).0);
        let (mut asked, mut found) = (0, 0);
        while asked < members.len() && found < room {
            if let Some(context) = members[asked].news() {
                contexts.add(found).write(context);
                found += 1;
            }
            asked += 1;
        }
        // Those that had no turn come first next time.
        members.rotate_left(asked);
        Ok(found)
    },
    poll_add: |set, fid, flags| {
        no_flags(flags)?;
        let mut members = locked(&Object::<PollSet>::at(set).0);
        if members.iter().all(|member| member.fid != fid) {
            headroom::reserve(&mut members, 1)?;
            members.push(Member::new(set, fid)?);
        }
        Ok(())
    },
    poll_del: |set, fid, flags| {
        no_flags(flags)?;
        locked(&Object::<PollSet>::at(set).0).retain(|member| member.fid != fid);
        Ok(())
    },
});

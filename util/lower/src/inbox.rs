//! One completion queue for all the transports of a shared domain.
//!
//! The descriptor of a queue holds all those of its domain, and the kernel allows few paths through
//! nested epoll sets. With a queue each, a domain could have only some tens of transports. So they
//! share one, and whoever reads it leaves the others' completions in their inboxes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;

use crate::{Completed, LowerQueue};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sleep {
    #[default]
    Awake,
    Armed,
    /// It was armed, and the descriptor must stay readable until its reader has looked.
    Woken,
}

#[derive(Default)]
struct Mailbox {
    completions: Vec<Completed>,
    sleep: Sleep,
}

#[derive(Default)]
struct Mailboxes {
    all: Slab<Mailbox>,
    woken: usize,
}

impl Mailboxes {
    fn set_sleep(&mut self, group: usize, sleep: Sleep) {
        let was = std::mem::replace(&mut self.all[group].sleep, sleep);
        self.woken += usize::from(sleep == Sleep::Woken);
        self.woken -= usize::from(was == Sleep::Woken);
    }

    fn wake(&mut self, group: usize, queue: &LowerQueue) {
        if self.all[group].sleep == Sleep::Armed {
            self.set_sleep(group, Sleep::Woken);
            _ = queue.signal();
        }
    }
}

/// The queue.
pub struct SharedQueue {
    queue: LowerQueue,
    mailboxes: Mutex<Mailboxes>,
}

impl SharedQueue {
    /// From now on the queue is read only through inboxes.
    pub fn new(queue: LowerQueue) -> Arc<Self> {
        Arc::new(Self { queue, mailboxes: Mutex::default() })
    }

    /// An inbox for one transport.
    pub fn inbox(self: &Arc<Self>) -> Inbox {
        Inbox { group: self.mailboxes().all.insert(Mailbox::default()), shared: self.clone() }
    }

    #[inline]
    fn mailboxes(&self) -> MutexGuard<'_, Mailboxes> {
        self.mailboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The completions of the slots and transfers that were given its [`group`](Self::group).
pub struct Inbox {
    shared: Arc<SharedQueue>,
    group: usize,
}

impl Inbox {
    /// Its number.
    pub fn group(&self) -> u32 {
        self.group as u32
    }

    /// The queue, to bind endpoints to and for its descriptor.
    pub fn queue(&self) -> &LowerQueue {
        &self.shared.queue
    }

    /// Hands over the next completions. Returns false only if the queue itself was empty.
    ///
    /// # Safety
    /// As for [`Completed::owner`], and so each transport closes its endpoints and reads until this
    /// returns false, before it drops their slots or transfers.
    #[inline]
    pub unsafe fn read<const BATCH: usize>(&self, mut each: impl FnMut(Completed)) -> bool {
        // The lock also keeps a transport's completions in order.
        let (queue, mailboxes) = (self.queue(), &mut *self.shared.mailboxes());
        let own = &mut mailboxes.all[self.group].completions;
        if !own.is_empty() {
            own.drain(..).for_each(each);
            return true;
        }
        let count = queue.read::<BATCH>(|completed| {
            // SAFETY: the caller's promise.
            match unsafe { completed.group() }.map(|group| group as usize) {
                Some(group) if group == self.group => each(completed),
                Some(group) => {
                    mailboxes.all[group].completions.push(completed);
                    mailboxes.wake(group, queue);
                }
                None => {}
            }
        });
        count > 0
    }

    /// Prepares to sleep on the queue's descriptor. Returns false if there may be something to read.
    pub fn arm(&self) -> bool {
        let mailboxes = &mut *self.shared.mailboxes();
        let is_idle = mailboxes.all[self.group].completions.is_empty() && self.queue().arm();
        mailboxes.set_sleep(self.group, if is_idle { Sleep::Armed } else { Sleep::Awake });
        // Arming has made the descriptor unreadable for all.
        if is_idle && mailboxes.woken > 0 {
            _ = self.queue().signal();
        }
        is_idle
    }

    /// Says that nobody sleeps any more.
    pub fn disarm(&self) {
        self.shared.mailboxes().set_sleep(self.group, Sleep::Awake);
    }

    /// Wakes whoever sleeps.
    pub fn wake(&self) {
        self.shared.mailboxes().wake(self.group, self.queue());
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.disarm();
        self.shared.mailboxes().all.remove(self.group);
    }
}

//! One observer's life, from the opening of a fabric to its last object or the end of the process.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use crate::lock;
use crate::observer::Observer;

static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

pub struct Session {
    pub observer: Box<dyn Observer>,
    objects: AtomicU64,
    finished: AtomicBool,
    /// A forked child inherits the session, and must not report it a second time.
    process: u32,
}

impl Session {
    pub fn start(observer: Box<dyn Observer>) -> Arc<Self> {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the handler is a plain function, which glibc also runs if this library unloads.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(finish_all) });
        let session = Arc::new(Self {
            observer,
            objects: AtomicU64::new(0),
            finished: AtomicBool::new(false),
            process: std::process::id(),
        });
        let mut sessions = lock(&SESSIONS);
        sessions.retain(|session| session.strong_count() > 0);
        sessions.push(Arc::downgrade(&session));
        session
    }

    pub fn next_number(&self) -> u64 {
        self.objects.fetch_add(1, Ordering::Relaxed)
    }

    fn finish(&self) {
        if self.process == std::process::id() && !self.finished.swap(true, Ordering::Relaxed) {
            self.observer.finish();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.finish();
    }
}

extern "C" fn finish_all() {
    let sessions = std::mem::take(&mut *lock(&SESSIONS));
    sessions.iter().filter_map(Weak::upgrade).for_each(|session| session.finish());
}

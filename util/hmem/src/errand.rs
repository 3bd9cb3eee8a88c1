//! Calls that may block for long, each on a thread of its own.
//!
//! Mapping a peer's memory can wait seconds for that peer. Unmapping it may wait for a kernel, and
//! the kernel for a message. So neither may hold up a caller that moves messages.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use weft_api::{Error, Result};

use crate::exit;

/// Far longer than a call takes that waits for nobody.
const PATIENCE: Duration = Duration::from_millis(250);

thread_local! {
    static IS_ERRAND: Cell<bool> = const { Cell::new(false) };
}

/// Dropping it lets the work go on, and drops the result.
pub struct Errand<T>(Receiver<T>);

impl<T: Send + 'static> Errand<T> {
    pub fn start(work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let run = move || _ = sender.send(work());
        match exit::delay().filter(|_| !IS_ERRAND.get()) {
            None => run(),
            Some(delay) => {
                let run = Arc::new(Mutex::new(Some(run)));
                let take = |run: &Mutex<Option<_>>| run.lock().ok()?.take();
                let theirs = run.clone();
                let spawned = spawn(move || {
                    IS_ERRAND.set(true);
                    take(&theirs).into_iter().for_each(call);
                    drop(delay);
                });
                // Work that is dropped could leave a peer's memory mapped for good.
                if spawned.is_err() {
                    take(&run).into_iter().for_each(call);
                }
            }
        }
        Ok(Self(receiver))
    }

    /// The result, if it has come. It is given once.
    pub fn poll(&self) -> Option<T> {
        self.0.try_recv().ok()
    }

    /// The same, after a short wait for it.
    pub fn wait(&self) -> Option<T> {
        self.0.recv_timeout(PATIENCE).ok()
    }
}

fn call(work: impl FnOnce()) {
    work();
}

/// Starts a thread that takes none of the application's signals.
fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    let spawned = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = thread::Builder::new().name("weft-ipc".into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    };
    spawned.map(drop).map_err(|error| Error::from(error).during("starting a thread"))
}

//! A thread that looks in from time to time, since an application that hangs may make no call.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use weft_api::{Error, Result};

pub struct Watchdog {
    stop: Sender<()>,
    thread: JoinHandle<()>,
}

impl Watchdog {
    pub fn start(period: Duration, look: impl Fn() + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        };
        // The thread inherits this mask, and so takes no signal that is meant for the application.
        // SAFETY: the sets are plain data on the stack.
        let spawned = unsafe {
            let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let spawned = thread::Builder::new().name("weft-debug".to_owned()).spawn(watch);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            spawned
        };
        let thread = spawned.map_err(|error| Error::from(error).during("starting a watchdog"))?;
        Ok(Self { stop, thread })
    }

    pub fn stop(self) {
        drop(self.stop);
        _ = self.thread.join();
    }
}

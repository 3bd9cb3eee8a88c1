//! Closing without loss.
//!
//! A closed socket answers any input with a reset, which throws its unsent bytes away. So a link
//! with output under way stays open, on the service thread, until the peer's kernel has it all.

use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_connect::PeerTimeout;
use weft_runtime::service::{self, Task, TaskHandle};

use crate::keepalive::silence;
use crate::link::Link;

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The silence after which a peer no longer delays an exit.
const PATIENCE_AT_EXIT: PeerTimeout = PeerTimeout(Some(Duration::from_millis(500)));

/// What a process does about the rest of the output when it exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtExit {
    /// It waits while the peer's host answers.
    Wait,
    /// It leaves that to the kernel, since the engine has parted and so done the waiting.
    Leave,
}

/// Links that their endpoint has closed.
pub struct Linger {
    timeout: PeerTimeout,
    at_exit: AtExit,
    started: Instant,
    state: Mutex<State>,
}

struct State {
    links: Vec<Link>,
    /// The service thread holds tasks weakly, so this one owns itself until it is done.
    registration: Option<(TaskHandle, Arc<Linger>)>,
}

/// Discards input and sends what is held. Returns whether the socket can now be closed.
fn drain(link: &mut Link, timeout: PeerTimeout) -> bool {
    if !link.is_open() {
        return true;
    }
    // The caller may be on a user-level thread, whose whole stack is no larger.
    let mut discarded = vec![0; 16 << 10];
    for _ in 0..64 {
        match link.socket().receive(&mut discarded) {
            Ok(0) => break,
            Ok(_) => {}
            // The peer has stopped reading too.
            Err(_) => return true,
        }
    }
    if link.is_holding() {
        link.send_held();
    }
    if !link.is_holding() {
        link.socket().shut(Shutdown::Write);
    }
    !link.is_open()
        || (!link.is_holding() && link.socket().unacknowledged() <= 1)
        || silence(link.socket()).is_some_and(|silence| timeout.is_exhausted_by(silence))
}

impl Linger {
    /// Closes links. The result is alive for as long as that takes.
    pub fn close(mut links: Vec<Link>, timeout: PeerTimeout, at_exit: AtExit) -> Weak<Self> {
        links.retain_mut(|link| !drain(link, timeout));
        if links.is_empty() {
            return Weak::new();
        }
        let state = Mutex::new(State { links, registration: None });
        let linger = Arc::new(Self { timeout, at_exit, started: Instant::now(), state });
        match service::register(Arc::downgrade(&linger) as Weak<Self>) {
            Ok(task) => linger.state().registration.insert((task, linger.clone())).0.wake(),
            Err(error) => tracing::warn!("closing connections that still have output: {error}"),
        }
        Arc::downgrade(&linger)
    }

    /// Returns whether all links are closed.
    fn drain(&self, timeout: PeerTimeout) -> bool {
        let links = &mut self.state().links;
        links.retain_mut(|link| !drain(link, timeout));
        links.is_empty()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Task for Linger {
    fn run(&self, now: Instant, _prompted: bool) -> Option<Instant> {
        if self.drain(self.timeout) {
            self.state().registration = None;
            return None;
        }
        let age = now.saturating_duration_since(self.started);
        Some(now + (age / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn finish(&self) -> bool {
        self.drain(PATIENCE_AT_EXIT) || self.at_exit == AtExit::Leave
    }
}

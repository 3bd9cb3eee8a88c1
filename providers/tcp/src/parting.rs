//! Closing without loss.
//!
//! A closed socket answers any input with a reset, which throws its unsent bytes away. So a link
//! with output under way stays open, on the service thread, until the peer's kernel has it all.

use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_connect::PeerTimeout;
use weft_runtime::service::{self, Task, TaskHandle};

use crate::link::Link;
use crate::liveness::silence;

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Links that their endpoint has let go.
pub struct Parting {
    patience: PeerTimeout,
    started: Instant,
    state: Mutex<State>,
}

struct State {
    links: Vec<Link>,
    /// Nobody else owns the task, so it owns itself until it is done.
    tenure: Option<(TaskHandle, Arc<Parting>)>,
}

/// Closes links. The result is alive for as long as that takes.
pub fn part_with(mut links: Vec<Link>, patience: PeerTimeout) -> Weak<Parting> {
    links.retain_mut(|link| !wind_down(link, patience));
    if links.is_empty() {
        return Weak::new();
    }
    let state = Mutex::new(State { links, tenure: None });
    let parting = Arc::new(Parting { patience, started: Instant::now(), state });
    match service::register(Arc::downgrade(&parting) as Weak<Parting>) {
        Ok(attendance) => parting.state().tenure.insert((attendance, parting.clone())).0.wake(),
        Err(error) => tracing::warn!("closing connections that still have output: {error}"),
    }
    Arc::downgrade(&parting)
}

/// Returns whether the link can now be closed.
fn wind_down(link: &mut Link, patience: PeerTimeout) -> bool {
    let mut discarded = [0; 16 << 10];
    for _ in 0..64 {
        match link.socket.receive(&mut discarded, &mut []) {
            Ok(0) => break,
            Ok(_) => {}
            // The peer has stopped reading too.
            Err(_) => return true,
        }
    }
    if !link.held.is_empty() {
        link.send(&[], &[]);
    }
    if link.held.is_empty() {
        link.socket.shut(Shutdown::Write);
    }
    link.fault.is_some()
        || (link.held.is_empty() && link.socket.unacknowledged() <= 1)
        || silence(&link.socket).is_some_and(|silence| patience.is_exhausted_by(silence))
}

impl Parting {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Task for Parting {
    fn run(&self, now: Instant, _prompted: bool) -> Option<Instant> {
        if self.finish() {
            self.state().tenure = None;
            return None;
        }
        let age = now.saturating_duration_since(self.started);
        Some(now + (age / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn finish(&self) -> bool {
        let links = &mut self.state().links;
        links.retain_mut(|link| !wind_down(link, self.patience));
        links.is_empty()
    }
}

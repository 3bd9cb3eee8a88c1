//! Lets go of device memory that has been freed.
//!
//! A pin or a peer's mapping keeps memory from the device, and only ROCr reports a free. So the
//! service thread looks, for as long as there is any such hold.

use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use weft_runtime::service::{self, Task, TaskHandle};

use crate::exit;
use crate::shared::lock;

const INTERVAL: Duration = Duration::from_millis(20);

/// Something that holds device memory.
pub trait Sweep: Send + Sync + 'static {
    /// Lets go of what has been freed, without blocking. Says whether it still holds any.
    fn sweep(&self) -> bool;
}

static SWEEPER: LazyLock<Arc<Sweeper>> = LazyLock::new(Arc::default);

#[derive(Default)]
struct Sweeper(Mutex<State>);

#[derive(Default)]
struct State {
    /// By address. A sweep takes them out, so one that is added meanwhile stays whatever it said.
    holders: HashMap<usize, Weak<dyn Sweep>>,
    task: Option<TaskHandle>,
}

/// Has a holder swept until it says that it holds nothing.
pub fn attend(holder: &Arc<impl Sweep>) {
    let mut state = lock(&SWEEPER.0);
    if state.task.as_ref().is_none_or(TaskHandle::is_inherited) {
        let task = service::register(Arc::downgrade(&*SWEEPER) as Weak<dyn Task>)
            .inspect(TaskHandle::wake)
            .inspect_err(|error| tracing::warn!("freed device memory may stay held: {error}"));
        // What a forked child has inherited is its parent's to let go of.
        if std::mem::replace(&mut state.task, task.ok()).is_some() {
            state.holders.clear();
        }
    }
    state.holders.insert(Arc::as_ptr(holder).addr(), Arc::downgrade(holder) as Weak<dyn Sweep>);
}

impl Task for Sweeper {
    fn run(&self, now: Instant, _prompted: bool) -> Option<Instant> {
        let _delay = exit::delay()?;
        let mut holders = std::mem::take(&mut lock(&self.0).holders);
        holders.retain(|_, holder| holder.upgrade().is_some_and(|holder| holder.sweep()));
        let mut state = lock(&self.0);
        state.holders.extend(holders);
        if state.holders.is_empty() {
            state.task = None;
        }
        state.task.as_ref().map(|_| now + INTERVAL)
    }
}

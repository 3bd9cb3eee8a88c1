//! A domain's deferred work. Each job waits in the worker of its trigger, which it joins to those of
//! the endpoint and the counter that it acts on.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_api::{Context, Counter, Deferred, Errno, Result, Work, headroom};
use weft_domain::{CounterHandle, CounterId, State};

use super::domain::DomainHandle;
use super::{Worker, locked};
use crate::completion::{Bindings, CompletionRules};
use crate::engine::Engine;
use crate::trigger::{Action, Job, Saved};

#[derive(Default)]
pub struct DeferredWork(Mutex<Named>);

/// The counters that jobs may name.
#[derive(Default)]
struct Named {
    counters: HashMap<CounterId, Arc<CounterHandle<Engine>>>,
    /// The count at which those of idle workers are next let go.
    limit: usize,
}

impl Named {
    fn sweep(&mut self) {
        if self.counters.len() >= self.limit {
            self.counters.retain(|_, it| !it.worker().lock().endpoints.triggers.is_empty());
            self.limit = 2 * self.counters.len();
        }
    }

    fn add(&mut self, counter: Arc<CounterHandle<Engine>>, worker: &Worker) -> CounterId {
        worker.join(counter.worker());
        self.counters.entry(counter.id()).or_insert(counter).id()
    }
}

impl DeferredWork {
    /// # Safety
    /// As for `Domain::defer`.
    pub unsafe fn add(&self, domain: &DomainHandle, deferred: &Deferred<'_>) -> Result<()> {
        headroom::charge(size_of::<Saved>() + 2 * size_of::<Job>())?;
        let named = &mut *locked(&self.0);
        named.sweep();
        let own = |counter: &Arc<dyn Counter>| domain.core.own_counter(counter.clone());
        let trigger = own(deferred.trigger)?;
        let worker = trigger.worker();
        // SAFETY: the caller's promise.
        let save = |operation| unsafe { Saved::new(&operation, domain.devices.as_deref()) };
        let action = match deferred.work {
            Work::Set(counter, value) => Action::Set(named.add(own(counter)?, worker), value),
            Work::Add(counter, value) => Action::Add(named.add(own(counter)?, worker), value),
            Work::Triggered(endpoint, operation) => {
                let endpoint = domain.own_endpoint(endpoint.clone())?;
                let action = Action::Post(*endpoint.setup.poster()?.bindings(), save(operation)?);
                worker.join(endpoint.setup.worker());
                action
            }
            Work::Queued(endpoint, operation, counter) => {
                let endpoint = domain.own_endpoint(endpoint.clone())?;
                let (counter, saved) = (counter.map(own).transpose()?, save(operation)?);
                let bindings = *endpoint.setup.poster()?.bindings();
                let rules = CompletionRules::WorkQueue(counter.as_ref().map(|it| it.id()));
                worker.join(endpoint.setup.worker());
                if let Some(counter) = counter {
                    worker.join(counter.worker());
                    // The operation outlives its place in the queue.
                    endpoint.setup.retain(counter);
                }
                let [send, read, write] = [bindings.send, bindings.read, bindings.write]
                    .map(|reporter| reporter.under(rules));
                Action::Post(Bindings { send, read, write, rules, ..bindings }, saved)
            }
            _ => return Err(Errno::ENOSYS.into()),
        };
        let from_work_queue = !matches!(deferred.work, Work::Triggered(..));
        let (trigger, job) =
            (named.add(trigger.clone(), worker), Job { id: deferred.id, from_work_queue, action });
        let State { endpoints: Engine { set, triggers, .. }, resources } = &mut *worker.lock();
        triggers.add(trigger, deferred.threshold, job);
        triggers.start_due(set, resources);
        Ok(())
    }

    pub fn cancel(&self, id: Context) -> Result<()> {
        let take = |it: &Arc<CounterHandle<Engine>>| {
            it.worker().lock().endpoints.triggers.take(id, |_| true)
        };
        let job = locked(&self.0).counters.values().find_map(take);
        job.map(drop)
            .ok_or_else(|| Errno::ENOENT.because("that work is not queued, or has started"))
    }

    /// Drops the work queue's entries, or those that wait for one counter.
    pub fn flush(&self, trigger: Option<CounterId>) {
        let counters = &locked(&self.0).counters;
        for it in counters.values().filter(|it| trigger.is_none_or(|trigger| trigger == it.id())) {
            it.worker().lock().endpoints.triggers.flush(it.id());
        }
    }
}

impl Drop for DeferredWork {
    fn drop(&mut self) {
        // Before the counters that they name go.
        for counter in locked(&self.0).counters.values() {
            if let Some(mut state) = counter.worker().lock_to_close() {
                state.endpoints.triggers = Default::default();
            }
        }
    }
}

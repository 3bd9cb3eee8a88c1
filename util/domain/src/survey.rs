//! A domain's description for `fi_top`, in steps that each hold one worker's lock briefly.

use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use weft_inspect::{Record, Source, Survey};

use crate::roster::Member;
use crate::{Core, Endpoints, Id, State};

/// How many endpoints one step may describe.
const ENDPOINTS: usize = 64;
/// For how long a worker that is in one call is tried again.
const PATIENCE: Duration = Duration::from_secs(1);

/// Where the description of an endpoint goes on: which of its lists, and the place in that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Zero before it has begun.
    pub list: u8,
    /// Its meaning is the provider's.
    pub place: usize,
}

/// The names that a domain's endpoints are listed under.
pub(crate) struct Names {
    pub provider: String,
    pub domain: String,
}

struct Steps<E> {
    core: Weak<Core<E>>,
    /// The serials of the workers that are left, the present one last.
    workers: Vec<u64>,
    /// The same for its endpoints, once it has been entered.
    endpoints: Option<Vec<Id>>,
    cursor: Cursor,
    busy_since: Option<Instant>,
}

impl<E: Endpoints> Source for Core<E> {
    fn survey(self: Arc<Self>) -> Survey {
        let workers = self.roster().serials().into_iter().rev().collect();
        let (endpoints, cursor, busy_since) = Default::default();
        Box::new(Steps { core: Arc::downgrade(&self), workers, endpoints, cursor, busy_since })
    }
}

impl<E: Endpoints> Iterator for Steps<E> {
    type Item = Vec<Record>;

    fn next(&mut self) -> Option<Vec<Record>> {
        let (core, now, mut records) = (self.core.upgrade()?, Instant::now(), Vec::new());
        let worker = core.roster().get(*self.workers.last()?);
        let is_over = match worker.as_ref().map(|worker| (worker, worker.lock.try_visit())) {
            None => true,
            Some((worker, Some(mut state))) => {
                self.busy_since = None;
                self.describe((&core, worker, &mut state), now, &mut records)
            }
            Some((_, None)) => {
                let is_late = now - *self.busy_since.get_or_insert(now) > PATIENCE;
                records.extend(is_late.then(|| Record::Busy(core.names().provider.clone())));
                is_late
            }
        };
        if is_over {
            self.workers.pop();
            (self.endpoints, self.cursor, self.busy_since) = Default::default();
        }
        Some(records)
    }
}

impl<E: Endpoints> Steps<E> {
    /// Returns whether all of the worker has been described.
    fn describe(
        &mut self,
        (core, worker, State { endpoints, resources }): (&Core<E>, &Member<E>, &mut State<E>),
        now: Instant,
        records: &mut Vec<Record>,
    ) -> bool {
        // It has joined another, which is listed too.
        if resources.signs().serial != worker.signs.serial {
            return true;
        }
        let left =
            self.endpoints.get_or_insert_with(|| endpoints.ids().into_iter().rev().collect());
        let policy = worker.signs.policy.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = core.is_attended().then(|| policy.idle_time(resources.activity(), now));
        let is_sleeping = resources.has_sleepers();
        for _ in 0..ENDPOINTS {
            let Some(&id) = left.last() else { break };
            let (start, addressing) = (records.len(), core.addressing());
            let next = endpoints.describe((resources, addressing), (id, self.cursor), records);
            if let Some(Record::Endpoint(endpoint)) = records.get_mut(start) {
                endpoint.provider.clone_from(&core.names().provider);
                endpoint.domain.clone_from(&core.names().domain);
                endpoint.idle_seconds = idle.map(|idle| idle.as_secs_f64());
                endpoint.is_sleeping = is_sleeping;
            }
            self.cursor = next.unwrap_or_default();
            if next.is_some() {
                break;
            }
            left.pop();
        }
        left.is_empty()
    }
}

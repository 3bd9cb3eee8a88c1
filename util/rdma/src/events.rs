//! The way from a domain's two sources of events, the device and the connection manager, to the
//! worker that each event concerns.
//!
//! The service thread reads the sources, leaves each event in a worker's [`Mailbox`] and makes that
//! worker's descriptor readable. It takes no worker's lock for this, so a busy one delays no other.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use weft_api::Result;
use weft_domain::{Id, Resources};
use weft_ibverbs::sys::*;
use weft_ibverbs::{AsyncEvent, Context, cm};
use weft_runtime::Wakeup;
use weft_runtime::service::{self, Task, TaskHandle};

/// The bits of a label. A work request's id has room for no more.
const LABEL_MASK: u64 = (1 << 30) - 1;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
struct Pending {
    of_device: VecDeque<(Id, AsyncEvent)>,
    of_connections: VecDeque<(Id, cm::Event)>,
    /// Readable while there are any. A worker that has no work queue has none.
    wakeup: Option<Wakeup>,
}

impl Pending {
    fn is_empty(&self) -> bool {
        self.of_device.is_empty() && self.of_connections.is_empty()
    }

    fn announce(&self) {
        self.wakeup.iter().filter(|_| !self.is_empty()).for_each(Wakeup::raise);
    }

    fn take<T>(&mut self, from: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let event = from(self)?;
        self.wakeup.iter().filter(|_| self.is_empty()).for_each(Wakeup::lower);
        Some(event)
    }
}

type Routes = HashMap<Id, Arc<Mutex<Pending>>>;

/// Reads a domain's events.
pub(crate) struct Router {
    /// First, so that the watch ends before the descriptors close.
    task: OnceLock<TaskHandle>,
    context: Arc<Context>,
    channel: Option<Arc<cm::Channel>>,
    /// By label. It is held from reading an event until its delivery, which keeps them in order.
    routes: Mutex<Routes>,
}

impl Router {
    pub fn open(context: Arc<Context>, channel: Option<Arc<cm::Channel>>) -> Result<Arc<Self>> {
        let router =
            Arc::new(Self { task: OnceLock::new(), context, channel, routes: Mutex::default() });
        let task = service::register(Arc::<Self>::downgrade(&router))?;
        task.watch(router.context.as_fd())?;
        router.channel.iter().try_for_each(|channel| task.watch(channel.as_fd()))?;
        router.task.get_or_init(|| task);
        Ok(router)
    }

    /// Delivers the events that have come.
    pub fn route(&self) {
        let routes = lock(&self.routes);
        while let Some(event) = self.channel.as_ref().and_then(cm::Channel::next_event) {
            let label = Id::from_bits(event.label as u64);
            if let Some(mut pending) = routes.get(&label).map(|pending| lock(pending)) {
                pending.of_connections.push_back((label, event));
                pending.announce();
            }
        }
        while let Some(event) = self.context.next_event() {
            let deliver = |(&label, pending): (&Id, &Arc<Mutex<Pending>>)| {
                let mut pending = lock(pending);
                pending.of_device.push_back((label, event.clone()));
                pending.announce();
            };
            let concerns_all =
                matches!(event.kind, IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR);
            if concerns_all || event.kind == IBV_EVENT_PORT_ERR {
                tracing::warn!("an RDMA device reports: {}", event.text);
            }
            if let Some(label) = event.pair {
                routes.get_key_value(&Id::from_bits(label as u64)).map(deliver);
            } else if concerns_all {
                routes.iter().for_each(deliver);
            }
        }
    }

    /// Has the events of a request's identifier come here under a label, those that wait included.
    pub fn adopt(&self, id: &mut cm::Id, label: Id) -> Result<()> {
        // No event may be read between its move and its relabelling.
        let _routes = lock(&self.routes);
        self.channel.iter().try_for_each(|channel| id.move_to(channel, label.to_bits() as usize))
    }
}

impl Task for Router {
    fn run(&self, _now: Instant, _prompted: bool) -> Option<Instant> {
        self.route();
        None
    }
}

/// The events of one worker. Some may be for labels that it has given up meanwhile.
#[derive(Default)]
pub(crate) struct Mailbox {
    pending: Arc<Mutex<Pending>>,
    labels: HashSet<Id>,
}

impl Mailbox {
    /// A short name that nothing else in the domain has, and whose events come here.
    pub fn new_label(&mut self, router: &Router, resources: &Resources) -> Id {
        let routes = &mut *lock(&router.routes);
        loop {
            let label = Id::from_bits(resources.new_id().to_bits() & LABEL_MASK);
            if label != Id::NONE && routes.try_insert(label, self.pending.clone()).is_ok() {
                self.labels.insert(label);
                return label;
            }
        }
    }

    pub fn drop_label(&mut self, router: &Router, label: Id) {
        self.labels.remove(&label);
        lock(&router.routes).remove(&label);
    }

    /// Has each event bring about an upkeep, which takes a descriptor.
    pub fn watch(&self, resources: &mut Resources) -> Result<()> {
        let pending = &mut *lock(&self.pending);
        if pending.wakeup.is_none() {
            let wakeup = Wakeup::new()?;
            resources.watch_for_upkeep(wakeup.as_fd())?;
            pending.wakeup = Some(wakeup);
            pending.announce();
        }
        Ok(())
    }

    pub fn unwatch(&self, resources: &mut Resources) {
        let wakeup = lock(&self.pending).wakeup.take();
        wakeup.inspect(|wakeup| resources.unwatch(wakeup.as_fd()));
    }

    /// Takes over the labels and the events of a worker whose resources are now among these.
    pub fn absorb(&mut self, other: Self, router: &Router, resources: &mut Resources) {
        let routes = &mut *lock(&router.routes);
        routes.extend(other.labels.iter().map(|&label| (label, self.pending.clone())));
        self.labels.extend(other.labels);
        let (ours, theirs) = (&mut *lock(&self.pending), &mut *lock(&other.pending));
        ours.of_device.append(&mut theirs.of_device);
        ours.of_connections.append(&mut theirs.of_connections);
        match (&ours.wakeup, theirs.wakeup.take()) {
            (Some(_), Some(spare)) => resources.unwatch(spare.as_fd()),
            (None, wakeup) => ours.wakeup = wakeup,
            (Some(_), None) => {}
        }
        ours.announce();
    }

    pub fn next_of_device(&self) -> Option<(Id, AsyncEvent)> {
        lock(&self.pending).take(|pending| pending.of_device.pop_front())
    }

    pub fn next_of_connections(&self) -> Option<(Id, cm::Event)> {
        lock(&self.pending).take(|pending| pending.of_connections.pop_front())
    }
}

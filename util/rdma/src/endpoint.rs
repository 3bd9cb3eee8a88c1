//! What every endpoint on a queue pair does alike: binding, enabling, receiving and closing.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use weft_api::{Bind, Caps, EndpointOption, Errno, Error, Info, Message, Resource, Result};
use weft_domain::{Core, Endpoints, Id, State, Worker};
use weft_ibverbs::{PairAttr, QueuePair};

use crate::queues::{Arrivals, Linger, PairConfig, Reporter};
use crate::{Limits, PairId, Queues, Request, Service, SharedId};

/// The state of a worker whose endpoints are queue pairs.
pub trait QueueOwner: Endpoints {
    /// Those pairs.
    fn queues(&mut self) -> &mut Queues;
}

/// Why no operation can be cancelled.
pub fn cannot_cancel() -> Error {
    Errno::ENOSYS.because("the device cannot give back a posted operation")
}

#[derive(Default)]
struct Bindings {
    transmit: Reporter,
    receive: Reporter,
    shared: Option<SharedId>,
    /// Keeps what the numbers above name alive.
    held: Vec<Arc<dyn Any + Send + Sync>>,
}

/// The common part of an endpoint.
pub struct EndpointBase<H: QueueOwner> {
    worker: Worker<H>,
    label: Id,
    service: Service,
    limits: Limits,
    device_memory: bool,
    peer_timeout: Option<Duration>,
    pair: OnceLock<PairId>,
    bindings: Mutex<Bindings>,
}

fn fill<T>(place: &mut Option<T>, value: T) -> Result<()> {
    if place.is_some() {
        return Err(Errno::EINVAL.because("the endpoint has such a binding already"));
    }
    *place = Some(value);
    Ok(())
}

impl<H: QueueOwner> EndpointBase<H> {
    /// An endpoint that is not enabled, in a worker of its own, with what `info` asks for within
    /// those limits. `add` puts the provider's part in that worker, under the endpoint's label.
    pub fn new(
        core: &Arc<Core<H>>,
        (service, most): (Service, Limits),
        info: &Info,
        add: impl FnOnce(&mut H, Id),
    ) -> Result<Self> {
        let (worker, label) = core.worker(|State { endpoints, resources }| {
            let label = endpoints.queues().new_label(resources);
            add(endpoints, label);
            label
        })?;
        let (limits, device_memory) = (most.within(info), info.caps.contains(Caps::HMEM));
        let (pair, bindings) = (OnceLock::new(), Mutex::default());
        let peer_timeout = info.endpoint.peer_timeout();
        Ok(Self { worker, label, service, limits, device_memory, peer_timeout, pair, bindings })
    }

    /// The worker that it is part of.
    #[inline]
    pub fn worker(&self) -> &Worker<H> {
        &self.worker
    }

    /// Its name in the domain, which its notices and its connection's events carry.
    #[inline]
    pub fn label(&self) -> Id {
        self.label
    }

    /// The queue pair, once the endpoint is enabled.
    #[inline]
    pub fn pair(&self) -> Result<PairId> {
        self.pair
            .get()
            .copied()
            .ok_or_else(|| Errno::EOPBADSTATE.because("the endpoint is not enabled"))
    }

    fn bindings(&self) -> Result<MutexGuard<'_, Bindings>> {
        let bindings = self.bindings.lock().unwrap_or_else(PoisonError::into_inner);
        match self.pair.get() {
            Some(_) => Err(Errno::EOPBADSTATE.because("the endpoint is enabled already")),
            None => Ok(bindings),
        }
    }

    /// Keeps something alive as long as the endpoint, which must not be enabled yet.
    pub fn hold(&self, object: Arc<dyn Any + Send + Sync>) -> Result<()> {
        self.bindings().map(|mut bindings| bindings.held.push(object))
    }

    /// Binds a shared receive queue of that worker, which `owner` keeps open.
    pub fn bind_shared(
        &self,
        (worker, id): (&Worker<H>, SharedId),
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<()> {
        let Bindings { shared, held, .. } = &mut *self.bindings()?;
        fill(shared, id)?;
        self.worker.join(worker);
        held.push(owner);
        Ok(())
    }

    /// Binds a completion queue or a counter.
    pub fn bind(&self, resource: Resource, flags: Bind) -> Result<()> {
        let Bindings { transmit, receive, held, .. } = &mut *self.bindings()?;
        let directions = Bind::SEND | Bind::RECV;
        match resource {
            Resource::CompletionQueue(queue) => {
                if !flags.intersects(directions)
                    || !(directions | Bind::SELECTIVE_COMPLETION).contains(flags)
                {
                    return Err(Errno::EBADFLAGS
                        .because("a completion queue is bound for FI_TRANSMIT or FI_RECV"));
                }
                let queue = self.worker.core().own_queue(queue)?;
                self.worker.join(queue.worker());
                held.push(queue.clone());
                for (reporter, direction) in [(transmit, Bind::SEND), (receive, Bind::RECV)] {
                    if flags.contains(direction) {
                        fill(&mut reporter.queue, queue.id())?;
                        reporter.selective = flags.contains(Bind::SELECTIVE_COMPLETION);
                    }
                }
            }
            Resource::Counter(counter) => {
                if !(directions | Bind::READ | Bind::WRITE).contains(flags) {
                    return Err(
                        Errno::EBADFLAGS.because("the device does not report remote accesses")
                    );
                }
                let counter = self.worker.core().own_counter(counter)?;
                self.worker.join(counter.worker());
                held.push(counter.clone());
                let places = [
                    (&mut transmit.messages, Bind::SEND),
                    (&mut transmit.reads, Bind::READ),
                    (&mut transmit.writes, Bind::WRITE),
                    (&mut receive.messages, Bind::RECV),
                ];
                for (place, _) in places.into_iter().filter(|(_, kind)| flags.contains(*kind)) {
                    fill(place, counter.id())?;
                }
            }
            _ => return Err(Errno::EINVAL.because("this kind of endpoint takes no such binding")),
        }
        Ok(())
    }

    /// Makes the queue pair, unless there is one.
    pub fn enable(&self, create: impl FnOnce(PairAttr) -> Result<QueuePair>) -> Result<PairId> {
        self.enable_with(Arrivals::default(), create)
    }

    pub(crate) fn enable_with(
        &self,
        arrivals: Arrivals,
        create: impl FnOnce(PairAttr) -> Result<QueuePair>,
    ) -> Result<PairId> {
        let Ok(bindings) = self.bindings() else { return self.pair() };
        let Bindings { transmit, receive, shared, .. } = *bindings;
        if bindings.transmit.is_idle() && bindings.receive.is_idle() {
            return Err(
                Errno::ENOCQ.because("the endpoint has neither a completion queue nor a counter")
            );
        }
        let config = PairConfig {
            service: self.service,
            limits: self.limits,
            transmit,
            receive,
            shared,
            arrivals,
            device_memory: self.device_memory,
        };
        let State { endpoints, resources } = &mut *self.worker.lock();
        let pair = endpoints.queues().open(resources, self.label, config, create)?;
        Ok(*self.pair.get_or_init(|| pair))
    }

    /// Answers the options that are sizes.
    pub fn option(&self, option: EndpointOption) -> Result<usize> {
        let Limits { sends, receives, inject, message, rma, .. } = self.limits;
        Ok(match option {
            EndpointOption::TX_SIZE => sends,
            EndpointOption::RX_SIZE => receives,
            EndpointOption::MAX_MSG_SIZE => message,
            EndpointOption::MAX_RMA_SIZE => rma,
            EndpointOption::INJECT_MSG_SIZE => inject,
            EndpointOption::INJECT_RMA_SIZE if self.service == Service::Scalable => 0,
            EndpointOption::INJECT_RMA_SIZE => inject.min(rma),
            EndpointOption::MAX_TAGGED_SIZE | EndpointOption::INJECT_TAGGED_SIZE => 0,
            _ => return Err(Errno::ENOPROTOOPT.into()),
        })
    }

    /// Accepts the options that hold anyway.
    pub fn set_option(&self, option: EndpointOption, value: usize) -> Result<()> {
        const P2P_DISABLED: usize = 3;
        match option {
            EndpointOption::SHARED_MEMORY_PERMITTED => Ok(()),
            // Only registration calls a device's runtime.
            EndpointOption::CUDA_API_PERMITTED => Ok(()),
            EndpointOption::FI_HMEM_P2P if value < P2P_DISABLED => Ok(()),
            EndpointOption::FI_HMEM_P2P => {
                Err(Errno::EOPNOTSUPP.because("this endpoint reaches device memory only directly"))
            }
            EndpointOption::MAX_MSG_SIZE
            | EndpointOption::MAX_RMA_SIZE
            | EndpointOption::INJECT_MSG_SIZE
            | EndpointOption::INJECT_RMA_SIZE => {
                let most = self.option(option)?;
                (value <= most)
                    .then_some(())
                    .ok_or_else(|| Errno::EINVAL.because(format!("{option} is at most {most}")))
            }
            _ => Err(Errno::ENOPROTOOPT.into()),
        }
    }

    /// How many more sends, and how many more receives, can be posted.
    pub fn room(&self) -> Result<(usize, usize)> {
        Ok(self.worker.lock().endpoints.queues().room(self.pair()?))
    }

    /// Posts a transmit operation.
    ///
    /// # Safety
    /// As for [`Queues::post`].
    #[inline]
    pub unsafe fn post(&self, request: &Request<'_>) -> Result<()> {
        let State { endpoints, resources, .. } = &mut *self.worker.lock();
        // SAFETY: the caller's promise.
        unsafe { endpoints.queues().post(resources, self.pair()?, request) }
    }

    /// Posts a receive.
    ///
    /// # Safety
    /// As for the posting calls of [`weft_api::Endpoint`].
    #[inline]
    pub unsafe fn receive(&self, message: &Message<'_>) -> Result<()> {
        let State { endpoints, resources, .. } = &mut *self.worker.lock();
        // SAFETY: the caller's promise.
        unsafe { endpoints.queues().receive(resources, self.pair()?, message) }
    }

    /// Gives messages that the application takes as sent time to reach the peer.
    pub fn linger(&self) {
        let Ok(pair) = self.pair() else { return };
        let mut linger = Linger::default();
        self.worker.linger(|state, now| {
            let has_left = state.endpoints.queues().settle(&mut state.resources, pair);
            if has_left {
                return None;
            }
            // A peer that has hung up ends the wait, and this may be the service thread.
            state.endpoints.queues().fetch_events();
            state.endpoints.upkeep(&mut state.resources, now);
            linger.pause(now, self.peer_timeout)
        });
    }

    /// Closes the queue pair, for an endpoint that is being dropped.
    pub fn close(&self, state: &mut State<H>) {
        if let Ok(pair) = self.pair() {
            state.endpoints.queues().close(&mut state.resources, pair);
        }
        state.endpoints.queues().drop_label(self.label);
    }
}

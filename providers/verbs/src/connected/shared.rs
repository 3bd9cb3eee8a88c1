//! A shared receive context. Each receive completes on the queue of the endpoint that used it.

use std::sync::Arc;

use weft_api::{Address, Bind, Context, Endpoint, Errno, Info, Message, Resource, Result, RxAttr};
use weft_domain::Worker;
use weft_rdma::{Limits, SharedId};

use super::{ConnectedDomain, Connections};

pub(super) struct SharedReceives {
    domain: Arc<ConnectedDomain>,
    worker: Worker<Connections>,
    id: SharedId,
}

fn only_receives<T>() -> Result<T> {
    Err(Errno::ENOSYS.because("a shared receive context only takes receives"))
}

impl SharedReceives {
    pub fn open(domain: Arc<ConnectedDomain>, attr: &RxAttr) -> Result<Self> {
        let device = &domain.port.limits;
        if device.max_srq == 0 {
            return Err(Errno::ENOSYS.because("the device has no shared receive queues"));
        }
        let most = Limits {
            receives: domain.limits.receives.min(device.max_srq_wr as usize),
            receive_segments: domain.limits.receive_segments.min(device.max_srq_sge as usize),
            ..domain.limits
        };
        let mut asked = Info::default();
        asked.rx = attr.clone();
        let (worker, id) = domain.core.worker(|state| {
            state.endpoints.queues.open_shared(&mut state.resources, most.within(&asked))
        })?;
        Ok(Self { domain, worker, id: id? })
    }

    /// Its worker and its name, for an endpoint of that domain.
    pub fn place_in(
        &self,
        domain: &Arc<ConnectedDomain>,
    ) -> Result<(&Worker<Connections>, SharedId)> {
        let foreign =
            || Errno::EINVAL.because("the shared receive context belongs to another domain");
        Arc::ptr_eq(&self.domain, domain).then_some((&self.worker, self.id)).ok_or_else(foreign)
    }
}

impl Endpoint for SharedReceives {
    fn bind(&self, _resource: Resource, _flags: Bind) -> Result<()> {
        only_receives()
    }

    fn enable(&self) -> Result<()> {
        Ok(())
    }

    fn address(&self) -> Result<Address> {
        only_receives()
    }

    fn cancel(&self, _context: Context) -> Result<()> {
        Err(weft_rdma::cannot_cancel())
    }

    fn room(&self) -> Result<(usize, usize)> {
        Ok((0, self.worker.lock().endpoints.queues.shared_room(self.id)))
    }

    unsafe fn send(&self, _message: &Message<'_>) -> Result<()> {
        only_receives()
    }

    unsafe fn recv(&self, message: &Message<'_>) -> Result<()> {
        let state = &mut *self.worker.lock();
        // SAFETY: the caller's promise.
        unsafe { state.endpoints.queues.receive_shared(&mut state.resources, self.id, message) }
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        let state = &mut *self.worker.lock();
        state.endpoints.queues.close_shared(&mut state.resources, self.id);
    }
}

//! What all the workers of a domain share of the device. The data path only reads it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weft_api::Result;
use weft_ibverbs::{ProtectionDomain, cm};

use super::scratch::Scratch;
use super::{FLUSH_TIMEOUT, Service};
use crate::Port;
use crate::events::Router;

/// How long a device is given to say that a stopped pair has left its shared queue.
const LAST_RECEIVE_TIMEOUT: Duration = Duration::from_secs(1);

/// A device, as one domain has opened it.
pub struct OpenDevice {
    pub(super) domain: Arc<ProtectionDomain>,
    pub(super) scratch: Scratch,
    pub(super) router: Arc<Router>,
    pub(super) largest_queue: usize,
    pub(super) is_iwarp: bool,
    /// Whether it may say that a pair has left its shared queue, and whether it did so last time.
    may_say_last_receive: AtomicBool,
    said_last_receive: AtomicBool,
}

impl OpenDevice {
    /// For pairs of one kind. Connected ones have the events of their identifiers on `channel`.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        port: &Port,
        service: Service,
        channel: Option<Arc<cm::Channel>>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            domain: domain.clone(),
            scratch: Scratch::new(domain, port, service)?,
            router: Router::open(domain.context().clone(), channel)?,
            largest_queue: port.limits.max_cqe as usize,
            is_iwarp: port.is_iwarp(),
            // These never say it. iWARP's flush within the change of state, and Soft-RoCE ahead of
            // the pair's sends.
            may_say_last_receive: AtomicBool::new(!port.is_iwarp() && !port.is_soft_roce()),
            said_last_receive: AtomicBool::new(true),
        }))
    }

    pub(super) fn last_receive_timeout(&self) -> Duration {
        match (self.may_say_last_receive.load(Relaxed), self.said_last_receive.load(Relaxed)) {
            (false, _) => Duration::ZERO,
            // Not every driver says it, and a second for each connection would add up.
            (true, false) => FLUSH_TIMEOUT,
            (true, true) => LAST_RECEIVE_TIMEOUT,
        }
    }

    pub(super) fn note_last_receive(&self, was_said: bool) {
        self.may_say_last_receive.fetch_or(was_said, Relaxed);
        self.said_last_receive.store(was_said, Relaxed);
    }
}

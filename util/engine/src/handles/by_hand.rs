//! What the service thread and a close do over time, step by step, for a simulation with a clock of
//! its own.

use std::sync::Arc;
use std::time::Instant;

use weft_api::{Endpoint, downcast};
use weft_domain::{Endpoints, State};

use super::endpoint::EndpointHandle;
use crate::endpoint::Occasion;

fn handle(endpoint: &Arc<dyn Endpoint>) -> Arc<EndpointHandle> {
    downcast(endpoint.clone()).expect("it is one of the engine's endpoints")
}

/// Visits an endpoint's worker as the service thread does under `FI_PROGRESS_MANUAL`.
pub fn visit(endpoint: &Arc<dyn Endpoint>, now: Instant, is_application_absent: bool) {
    let handle = handle(endpoint);
    let State { endpoints, resources, .. } = &mut *handle.setup.worker().lock();
    let upkeep = endpoints.upkeep(resources, now);
    if is_application_absent && upkeep.needs_progress {
        endpoints.progress(resources);
    } else if is_application_absent {
        endpoints.take_in(resources);
    }
}

/// Takes the next step in an endpoint's parting, and says whether that is over.
pub fn part(endpoint: &Arc<dyn Endpoint>, now: Instant) -> bool {
    let handle = handle(endpoint);
    let id = handle.setup.endpoint().expect("it is no shared context");
    let State { endpoints, resources, .. } = &mut *handle.setup.worker().lock();
    endpoints.set.part(resources, id, Occasion::Close, now).is_none()
}

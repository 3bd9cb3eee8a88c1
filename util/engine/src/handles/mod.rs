//! The engine as the objects of `weft_api`. Handles hold the references that keep objects alive;
//! the state under a worker's lock holds only ids.

mod bindings;
pub mod by_hand;
mod connection;
mod deferred;
mod domain;
mod endpoint;
mod family;
mod insight;
mod instance;
mod latest;
mod options;
mod poster;
mod region;
mod setup;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weft_api::{
    Domain, EventQueue, Fabric, Info, PassiveEndpoint, QueueAttr, Result, Token, downcast,
};
use weft_domain::Events;
use weft_transport::{CellTransport, TransportFabric};

use self::poster::Paths;

type Core = weft_domain::Core<crate::engine::Engine>;
type Worker = weft_domain::Worker<crate::engine::Engine>;

/// A fabric whose endpoints the engine runs over a provider's transports.
pub fn fabric(fabric: Arc<dyn TransportFabric>) -> Arc<dyn Fabric> {
    Arc::new(FabricHandle(fabric, Paths::fast()))
}

/// The same, with the fast paths compiled for transports of type `T`.
pub fn cell_fabric<T: CellTransport>(fabric: Arc<dyn TransportFabric>) -> Arc<dyn Fabric> {
    Arc::new(FabricHandle(fabric, Paths::compiled_for::<T>()))
}

/// The same without any fast path, for tests that compare the two.
pub fn fabric_without_fast_paths(fabric: Arc<dyn TransportFabric>) -> Arc<dyn Fabric> {
    Arc::new(FabricHandle(fabric, Paths::general()))
}

/// The transports behind a fabric that [`fabric`] made, for a provider that combines transports.
pub fn transport_fabric_of(fabric: Arc<dyn Fabric>) -> Option<Arc<dyn TransportFabric>> {
    downcast::<FabricHandle>(fabric).ok().map(|fabric| fabric.0.clone())
}

struct FabricHandle(Arc<dyn TransportFabric>, Paths);

impl Fabric for FabricHandle {
    unsafe fn domain(self: Arc<Self>, info: &Info) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(domain::DomainHandle::new(self.0.clone(), self.1, info)?))
    }

    fn event_queue(self: Arc<Self>, _attr: &QueueAttr) -> Result<Arc<dyn EventQueue>> {
        Ok(Events::new()?)
    }

    fn passive_endpoint(
        self: Arc<Self>,
        info: &Info,
        token: Token,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        self.0.passive_endpoint(info, token)
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// References that keep ids valid.
#[derive(Default)]
struct Retained(Mutex<Vec<Arc<dyn std::any::Any + Send + Sync>>>);

impl Retained {
    fn keep(&self, object: Arc<dyn std::any::Any + Send + Sync>) {
        let mut objects = locked(&self.0);
        if !objects.iter().any(|known| Arc::ptr_eq(known, &object)) {
            objects.push(object);
        }
    }
}

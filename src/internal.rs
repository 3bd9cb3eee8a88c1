//! What Weft's macros and tests need from outside the crate. Any release may change it.

use std::sync::Arc;

use weft_api::settings::Definition;
use weft_api::{Fabric, FabricAttr, Info, Lookup, Provider, Query, Result};
use weft_transport::{Network, TransportFabric};

pub use weft_dso::export_provider;

pub use crate::builtin::register;
use crate::provider;

/// A provider whose objects are the engine's, whatever the author's code does.
pub fn on_engine(provider: impl provider::Provider) -> Arc<dyn Provider> {
    Arc::new(OnEngine(Arc::new(provider)))
}

struct OnEngine(Arc<dyn provider::Provider>);

impl Provider for OnEngine {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn settings(&self) -> Vec<Definition> {
        self.0.settings()
    }

    fn offers(&self, query: &Query<'_>, _below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        self.0.offers(query)
    }

    fn fabric(&self, _attr: &FabricAttr, _below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(weft_engine::fabric(Arc::new(Self(Arc::clone(&self.0)))))
    }
}

impl TransportFabric for OnEngine {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        self.0.network(info)
    }
}

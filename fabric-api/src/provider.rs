//! What discovery asks of providers and hooks, and what layered providers may ask of it.

use std::any::Any;
use std::sync::Arc;

use crate::settings::Definition;
use crate::{Fabric, FabricAttr, Info, QueryFlags, Result, Version};

/// The arguments of `fi_getinfo`. The default asks for everything.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// The API version that the application was written for.
    pub version: Version,
    /// A host name or address.
    pub node: Option<&'a str>,
    /// A port or service name.
    pub service: Option<&'a str>,
    /// Options.
    pub flags: QueryFlags,
    /// What the application needs.
    pub hints: Option<&'a Info>,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self {
            version: Version::API,
            node: None,
            service: None,
            flags: QueryFlags::empty(),
            hints: None,
        }
    }
}

/// How a provider relates to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Reaches a network itself.
    Core,
    /// Runs over one other provider, and is named after it: `tcp;ofi_rxm`.
    Layer,
    /// Runs over several others, under its own name alone.
    Composite,
}

/// Discovery, as a provider that runs over others sees it.
pub trait Lookup: Send + Sync {
    /// Offers of the providers that may lie below the caller, fitted to the query's hints.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>>;

    /// Opens the fabric of one of those offers, without hooks.
    fn fabric(&self, attr: &FabricAttr) -> Result<Arc<dyn Fabric>>;
}

/// A source of fabrics.
pub trait Provider: Any + Send + Sync {
    /// The name that applications select it by.
    fn name(&self) -> &str;

    /// Its own version.
    fn version(&self) -> Version {
        Version::PROVIDER
    }

    /// The newest API version whose queries it answers.
    fn api_version(&self) -> Version {
        Version::API
    }

    /// How it relates to the others.
    fn role(&self) -> Role {
        Role::Core
    }

    /// The settings that it reads.
    fn settings(&self) -> Vec<Definition> {
        Vec::new()
    }

    /// The most that it can offer for the query's node, service and addresses, best first, or an
    /// error that says why there is nothing. Discovery then fits each offer to the hints.
    ///
    /// A layer leaves the lower provider's name in `fabric.prov_name`; discovery appends its own.
    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>>;

    /// Whether its offers are already fitted to the hints, as a C provider's are.
    fn fits_hints(&self) -> bool {
        false
    }

    /// Opens the fabric of one of its offers.
    fn fabric(&self, attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>>;
}

/// A wrapper that sees every call on a fabric and its objects.
pub trait Hook: Send + Sync {
    /// The name that `FI_HOOK` selects it by.
    fn name(&self) -> &str;

    /// The settings that it reads.
    fn settings(&self) -> Vec<Definition> {
        Vec::new()
    }

    /// Wraps a fabric that was just opened.
    fn wrap(&self, fabric: Arc<dyn Fabric>, attr: &FabricAttr) -> Result<Arc<dyn Fabric>>;
}

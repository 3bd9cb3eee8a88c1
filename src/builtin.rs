//! The providers and hooks that are built in, a Cargo feature each, and the registry of a process.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use weft_api::{Errno, Provider, Registry, RegistryBuilder};

#[allow(unused_variables, reason = "every feature may be off")]
fn add_built_in(registry: &mut RegistryBuilder) {
    // Providers.
    #[cfg(feature = "efa")]
    registry.provider(weft_efa::provider());
    #[cfg(feature = "verbs")]
    registry.provider(weft_verbs::provider());
    #[cfg(feature = "shm")]
    registry.provider(weft_shm::provider());
    #[cfg(feature = "mrail")]
    registry.provider(weft_mrail::provider());
    #[cfg(feature = "lnx")]
    registry.provider(weft_lnx::provider());
    #[cfg(feature = "tcp")]
    registry.provider(weft_tcp::provider());
    #[cfg(feature = "rxm")]
    registry.provider(weft_rxm::provider());
    #[cfg(feature = "udp")]
    registry.provider(weft_udp::provider());
    #[cfg(feature = "rxd")]
    registry.provider(weft_rxd::provider());

    // Hooks.
    #[cfg(feature = "hook-noop")]
    registry.hook(weft_hooks::noop());
    #[cfg(feature = "hook-perf")]
    registry.hook(weft_hooks::perf());
    #[cfg(feature = "hook-trace")]
    registry.hook(weft_hooks::trace());
    #[cfg(feature = "hook-debug")]
    registry.hook(weft_hooks::debug());
    #[cfg(feature = "hook-fault")]
    registry.hook(weft_hooks::fault());
}

/// The program's own providers; `None` once the registry has taken them.
static REGISTERED: Mutex<Option<Vec<Arc<dyn Provider>>>> = Mutex::new(Some(Vec::new()));

/// The providers and hooks of this process.
pub fn registry() -> &'static Registry {
    static REGISTRY: OnceLock<Registry> = OnceLock::new();
    REGISTRY.get_or_init(|| {
        let mut registry = Registry::builder();
        let registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).take();
        for provider in registered.into_iter().flatten() {
            registry.provider(provider);
        }
        weft_api::settings::declare(weft_hmem::settings());
        weft_import::load(&mut registry);
        add_built_in(&mut registry);
        registry.build()
    })
}

/// Adds a provider with objects of its own, before the first query.
///
/// # Safety
/// The safe API frees buffers on the word of those objects. They must keep to the documentation of
/// their traits, and its offers must state every mode that they need.
pub unsafe fn register(provider: Arc<dyn Provider>) -> crate::Result<()> {
    let late = || Errno::EOPBADSTATE.because("providers are registered before the first query");
    let mut registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
    registered.as_mut().ok_or_else(late)?.push(provider);
    Ok(())
}

//! Collects providers and hooks, and settles which of two providers with one name is used.

use std::cmp::Reverse;
use std::sync::Arc;

use super::selection::{Selection, same_name};
use super::{Entry, Registry, hook_name, rank, sockets};
use crate::{Errno, Hook, Provider, Result, Version, settings};

/// How a plug-in came to be loaded, which decides between providers of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// Named with `+` in `FI_PROVIDER_PATH`: it beats all others.
    Preferred,
    /// Found under a `FI_PROVIDER_PATH` that starts with `@`: the first one wins.
    Ranked,
    /// Found otherwise: the highest version wins, and a plug-in wins a tie with a built-in one.
    Found,
}

/// A [`Registry`] in the making.
#[derive(Default)]
pub struct RegistryBuilder {
    /// With no origin for one that is built in.
    candidates: Vec<(Arc<dyn Provider>, Option<Origin>)>,
    hooks: Vec<Arc<dyn Hook>>,
}

impl RegistryBuilder {
    /// Adds a built-in provider.
    pub fn provider(&mut self, provider: Arc<dyn Provider>) -> &mut Self {
        self.candidates.push((provider, None));
        self
    }

    /// Adds a provider from a plug-in, unless it is too old.
    pub fn loaded(&mut self, provider: Arc<dyn Provider>, origin: Origin) -> Result<()> {
        const OLDEST: Version = Version::new(1, 3);
        let (name, api) = (provider.name(), provider.api_version());
        if api < OLDEST {
            let reason = format!("the provider {name} is for API {api}, older than {OLDEST}");
            return Err(Errno::ENOSYS.because(reason));
        }
        self.candidates.push((provider, Some(origin)));
        Ok(())
    }

    /// Adds a hook, unless there is one of that name.
    pub fn hook(&mut self, hook: Arc<dyn Hook>) -> &mut Self {
        if self.hooks.iter().all(|known| hook_name(known.name()) != hook_name(hook.name())) {
            self.hooks.push(hook);
        }
        self
    }

    /// Finishes the registry, declares its settings, and warns of slips in the environment.
    pub fn build(mut self) -> Registry {
        self.candidates.sort_by_key(|(provider, origin)| match *origin {
            Some(origin @ (Origin::Preferred | Origin::Ranked)) => (origin, None),
            _ => (Origin::Found, Some((Reverse(provider.version()), origin.is_none()))),
        });
        let mut entries: Vec<Entry> = Vec::new();
        for (provider, _) in self.candidates {
            let name = provider.name().to_owned();
            if entries.iter().any(|entry| same_name(&entry.name, &name)) {
                tracing::info!("{name} {} is hidden by another of its name", provider.version());
            } else {
                settings::declare(provider.settings());
                entries.push(Entry { name, provider, is_alias: false });
            }
        }
        let named = |name: &str| entries.iter().find(|entry| entry.name == name);
        if let (Some(tcp), None) = (named("tcp"), named("sockets")) {
            let provider = tcp.provider.clone();
            entries.push(Entry { name: "sockets".to_owned(), provider, is_alias: true });
            settings::declare([sockets::IFACE.definition()]);
        }
        // Among layers over one core, the connected one is the better.
        entries.sort_by_key(|entry| (rank(&entry.name), entry.name != "ofi_rxm"));

        settings::declare(self.hooks.iter().flat_map(|hook| hook.settings()));
        settings::warn_of_slips();
        let chosen = Selection::new("FI_PROVIDER", &settings::PROVIDER.get().join(","));
        for name in chosen.wanted() {
            if !entries.iter().any(|entry| same_name(&entry.name, name)) {
                let known: Vec<&str> = entries.iter().map(|entry| entry.name.as_str()).collect();
                tracing::warn!("FI_PROVIDER names {name:?}, but there are: {}", known.join(", "));
            }
        }
        Registry { entries: entries.into(), hooks: self.hooks.into() }
    }
}

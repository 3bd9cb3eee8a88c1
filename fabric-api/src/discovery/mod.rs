//! `fi_getinfo` and `fi_fabric`: which providers are asked, and in what order their offers come.

mod builder;
mod caps;
mod fit;
pub(crate) mod locality;
mod selection;
mod sockets;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use builder::{Origin, RegistryBuilder};
pub use fit::fit;
use selection::{Selection, same_name};

use crate::{
    AddressFormat, EndpointType, Errno, Fabric, FabricAttr, Hook, Info, Lookup, Provider, Query,
    QueryFlags, Result, Role, Version, settings,
};

/// Why a provider, or one of its offers, does not answer a query.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The provider, with its layers.
    pub provider: String,
    /// The offer's domain; `None` if the provider made no offer.
    pub domain: Option<String>,
    /// The offer's kind of endpoint.
    pub endpoint: EndpointType,
    /// The attribute that failed, by its C name; empty if the provider gave a reason of its own.
    pub attribute: &'static str,
    /// What the query asked for.
    pub asked: String,
    /// What there is instead, or the provider's own reason.
    pub offered: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { provider, domain, endpoint, attribute, asked, offered } = self;
        f.write_str(provider)?;
        if let Some(domain) = domain {
            write!(f, " ({domain}, {endpoint})")?;
        }
        match *attribute {
            "" => write!(f, ": {offered}"),
            _ => write!(f, ": {attribute}: asked for {asked}, offered {offered}"),
        }
    }
}

/// All that discovery found out.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// The offers that fit, best first.
    pub offers: Vec<Info>,
    /// Why the others do not.
    pub refusals: Vec<Refusal>,
}

impl Answer {
    /// Hints with a provider's name and the whole of its capabilities mean it, and no layer over it.
    /// MPICH asks so for the provider that it has picked, and may take the last offer.
    fn drop_layers_over_the_chosen(&mut self, hints: &Info) {
        let Some(chosen) = hints.fabric.prov_name.as_deref() else { return };
        let is_chosen = |offer: &Info| offer.fabric.prov_name.as_deref() == Some(chosen);
        let has_all_caps = |offer: &Info| hints.caps.contains(offer.caps);
        let kind = hints.endpoint.kind;
        if self
            .offers
            .iter()
            .any(|it| is_chosen(it) && has_all_caps(it) && it.endpoint.kind == kind)
        {
            self.offers.retain(is_chosen);
        }
    }

    fn keep_format(&mut self, format: AddressFormat) {
        let others = self.offers.extract_if(.., |it| !fit::format_admits(format, it.addr_format));
        self.refusals.extend(others.map(|offer| Refusal {
            provider: offer.fabric.prov_name.unwrap_or_default(),
            domain: Some(offer.domain.name.unwrap_or_default()),
            endpoint: offer.endpoint.kind,
            attribute: settings::ADDR_FORMAT.name(),
            asked: format.to_string(),
            offered: offer.addr_format.to_string(),
        }));
    }

    fn into_offers(self) -> Result<Vec<Info>> {
        if !self.offers.is_empty() {
            return Ok(self.offers);
        }
        // An offer of the wrong kind, or a provider that was not asked for, explains least.
        let dull = |refusal: &&Refusal| match refusal.attribute {
            "FI_PROVIDER" | "fabric_attr.prov_name" => 3,
            "" if refusal.provider.starts_with("ofi_") => 2,
            "ep_attr.type" => 1,
            _ => 0,
        };
        Err(Errno::ENODATA.because(match self.refusals.iter().min_by_key(dull) {
            Some(Refusal { attribute, asked, .. }) if *attribute == "fabric_attr.prov_name" => {
                let names: Vec<_> = self.refusals.iter().map(|each| &*each.provider).collect();
                format!("no provider matches {asked:?}; there are: {}", names.join(", "))
            }
            Some(refusal) => format!("no provider matches; {refusal}"),
            None => "there are no providers".to_owned(),
        }))
    }
}

/// Flags with which libfabric's own layers, loaded as plug-ins, ask for what lies below them.
const CORES_ONLY: QueryFlags = QueryFlags::from_bits_retain(1 << 59);
const OFFLOADS_ONLY: QueryFlags = QueryFlags::from_bits_retain(1 << 61);

/// Best first. A layered name that is not here ranks just after its core.
const RANKING: &[&str] = &[
    "efa",
    "psm2",
    "opx",
    "cxi",
    "verbs",
    "psm3",
    "ucx",
    "usnic",
    "tcp",
    "sockets",
    "udp;ofi_rxd",
    "shm",
    "udp",
];

fn rank(name: &str) -> (usize, bool) {
    let place = |name: &str| RANKING.iter().position(|&ranked| ranked == name);
    let core = name.split(';').next().unwrap_or(name);
    (place(name).or_else(|| place(core)).unwrap_or(RANKING.len()), core != name)
}

struct Entry {
    name: String,
    provider: Arc<dyn Provider>,
    /// Whether this is a second name of the provider, which answers only when it is asked for.
    is_alias: bool,
}

/// The providers and hooks of a process.
#[derive(Clone)]
pub struct Registry {
    entries: Arc<[Entry]>,
    hooks: Arc<[Arc<dyn Hook>]>,
}

// What is hidden here serves Weft's own crates, and is no part of `weft::raw`.
impl Registry {
    /// Starts an empty registry.
    #[doc(hidden)]
    pub fn builder() -> RegistryBuilder {
        RegistryBuilder::default()
    }

    /// Every provider.
    #[doc(hidden)]
    pub fn providers(&self) -> impl Iterator<Item = &Arc<dyn Provider>> {
        self.entries.iter().filter(|entry| !entry.is_alias).map(|entry| &entry.provider)
    }

    /// Every hook.
    #[doc(hidden)]
    pub fn hooks(&self) -> &[Arc<dyn Hook>] {
        &self.hooks
    }

    /// The provider that opens fabrics of this name: of a layered name, the top one.
    #[doc(hidden)]
    pub fn provider(&self, name: &str) -> Option<Arc<dyn Provider>> {
        self.entry(name).map(|entry| entry.provider.clone())
    }

    fn entry(&self, name: &str) -> Option<&Entry> {
        let top = name.rsplit(';').next()?.trim();
        self.entries.iter().find(|entry| same_name(&entry.name, top))
    }

    /// The offers that fit a query, best first, or `ENODATA`: `fi_getinfo`.
    pub fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let answer = self.explain(query)?;
        answer.refusals.iter().for_each(|refusal| tracing::info!("{refusal}"));
        answer.into_offers()
    }

    /// The offers that fit a query, and the reason for each that does not.
    pub fn explain(&self, query: &Query<'_>) -> Result<Answer> {
        if query.version > Version::API {
            let (asked, ours) = (query.version, Version::API);
            return Err(Errno::ENOSYS.because(format!("API {asked} is newer than {ours}")));
        }
        let chosen = Selection::new("FI_PROVIDER", &settings::PROVIDER.get().join(","));
        if query.flags.contains(QueryFlags::PROV_ATTR_ONLY) {
            return Ok(Answer { offers: self.listing(query, &chosen), refusals: Vec::new() });
        }
        let scope = match query.flags {
            flags if flags.contains(OFFLOADS_ONLY) => return Ok(Answer::default()),
            flags if flags.contains(CORES_ONLY) => self.scope(&[Role::Core], Vec::new()),
            _ => self.scope(&[Role::Core, Role::Layer, Role::Composite], vec![chosen]),
        };
        let mut answer = scope.ask(query);
        query.hints.inspect(|hints| answer.drop_layers_over_the_chosen(hints));
        if let Some(format) = settings::ADDR_FORMAT.get() {
            answer.keep_format(format);
        }
        // Not in what layers see: the rails of a composite must be in one order in all its peers.
        if !query.flags.contains(CORES_ONLY) {
            locality::rank(&mut answer.offers);
        }
        Ok(answer)
    }

    /// A bare description of each provider and hook, usable or not.
    fn listing(&self, query: &Query<'_>, chosen: &Selection) -> Vec<Info> {
        let listed = |entry: &&Entry| match entry.provider.role() {
            _ if entry.is_alias => chosen.names(&entry.name),
            Role::Layer => !chosen.bans(&entry.name),
            _ => chosen.admits(&[&entry.name]) || chosen.names(&entry.name),
        };
        let providers = self.entries.iter().filter(listed);
        let providers = providers.map(|entry| (entry.name.clone(), entry.provider.version()));
        let hooks = self.hooks.iter().map(|hook| format!("ofi_hook_{}", hook_name(hook.name())));
        let describe = |(name, prov_version)| {
            let (prov_name, api_version) = (Some(name), query.version);
            let fabric = FabricAttr { name: None, prov_name, prov_version, api_version };
            Info { fabric, ..Info::default() }
        };
        providers.chain(hooks.map(|name| (name, Version::PROVIDER))).map(describe).collect()
    }

    fn scope(&self, roles: &'static [Role], selections: Vec<Selection>) -> Scope {
        Scope { registry: self.clone(), roles, selections, above: None }
    }

    /// Opens an offer's fabric inside the hooks that `FI_HOOK` names: `fi_fabric`.
    pub fn fabric(&self, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        let mut fabric = self.scope(&[], Vec::new()).fabric(attr)?;
        for name in chosen_hooks() {
            let hook = self.hooks.iter().find(|hook| hook_name(hook.name()) == name);
            match hook.map(|hook| hook.wrap(fabric.clone(), attr)) {
                Some(Ok(wrapped)) => fabric = wrapped,
                Some(Err(error)) => tracing::warn!("the hook {name} is skipped: {error}"),
                None => {
                    let known: Vec<_> = self.hooks.iter().map(|h| hook_name(h.name())).collect();
                    let known = known.join(", ");
                    tracing::warn!("FI_HOOK names {name:?}, which is skipped; there are: {known}");
                }
            }
        }
        Ok(fabric)
    }

    /// Whether `FI_HOOK` names anything.
    #[doc(hidden)]
    pub fn hooks_chosen(&self) -> bool {
        !chosen_hooks().is_empty()
    }
}

fn hook_name(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase();
    name.trim_start_matches("ofi_").trim_start_matches("hook_").to_owned()
}

fn chosen_hooks() -> Vec<String> {
    let items = settings::HOOK.get();
    let names = items.iter().flat_map(|item| item.split(';')).map(hook_name);
    names.filter(|name| !name.is_empty()).collect()
}

/// The part of a registry that one caller may see.
struct Scope {
    registry: Registry,
    roles: &'static [Role],
    /// What a provider's name, with the caller's after it, must pass.
    selections: Vec<Selection>,
    /// The layer or composite that is calling.
    above: Option<String>,
}

impl Scope {
    fn below(&self, entry: &Entry, selections: &[Selection]) -> Arc<dyn Lookup> {
        let scope = match entry.provider.role() {
            Role::Core => self.registry.scope(&[], Vec::new()),
            Role::Layer => self.registry.scope(&[Role::Core], selections.to_vec()),
            Role::Composite => self.registry.scope(&[Role::Core, Role::Layer], Vec::new()),
        };
        Arc::new(Scope { above: Some(entry.name.clone()), ..scope })
    }

    /// The selection that keeps a provider from being asked, if one does.
    fn barrier<'a>(&self, entry: &Entry, selections: &'a [Selection]) -> Option<&'a Selection> {
        let passes = |selection: &Selection, names: &[&str]| {
            let chain: Vec<&str> = names.iter().copied().chain(self.above.as_deref()).collect();
            selection.admits(&chain)
        };
        let is_core = |lower: &&Entry| lower.provider.role() == Role::Core && !lower.is_alias;
        let cores = || self.registry.entries.iter().filter(is_core);
        selections.iter().find(|selection| match entry.provider.role() {
            Role::Core => !passes(selection, &[&entry.name]),
            Role::Layer => !cores().any(|core| passes(selection, &[&core.name, &entry.name])),
            Role::Composite => !passes(selection, &[&entry.name]) && !selection.names(&entry.name),
        })
    }

    fn ask(&self, query: &Query<'_>) -> Answer {
        let mut selections = self.selections.clone();
        let hinted = query.hints.and_then(|hints| hints.fabric.prov_name.as_deref());
        selections.extend(hinted.map(|names| Selection::new("fabric_attr.prov_name", names)));
        let mut answer = Answer::default();
        for entry in self.registry.entries.iter() {
            let named = selections.iter().any(|selection| selection.names(&entry.name));
            let hidden = entry.is_alias && (!named || self.above.is_some());
            if !hidden && self.roles.contains(&entry.provider.role()) {
                self.ask_one(entry, query, &selections, &mut answer);
            }
        }
        answer.offers.sort_by_key(|offer| rank(offer.fabric.prov_name.as_deref().unwrap_or("")));
        answer
    }

    fn ask_one(&self, entry: &Entry, query: &Query<'_>, chosen: &[Selection], answer: &mut Answer) {
        let Entry { name, provider, .. } = entry;
        let mut refuse = |attribute, asked: String, offered: String| {
            let provider = name.clone();
            let refusal = Refusal { provider, attribute, asked, offered, ..Refusal::default() };
            answer.refusals.push(refusal);
        };
        if let Some(selection) = self.barrier(entry, chosen) {
            return refuse(selection.origin, selection.text.clone(), name.clone());
        }
        // Open MPI shuns tcp and shm by name, and would pick a composite of the two unasked.
        if provider.role() == Role::Composite
            && !chosen.iter().any(|selection| selection.names(name))
            && provider.settings().iter().all(|setting| setting.value().is_none())
        {
            return refuse("FI_PROVIDER", "any provider".into(), "only when named".into());
        }
        // Our layers can use any version; an application gets the one it was written for.
        let version = query.version.min(provider.api_version());
        if version < query.version && self.above.is_none() {
            return refuse("API version", query.version.to_string(), version.to_string());
        }
        let query = &Query { version, ..*query };
        let below = self.below(entry, chosen);
        let offers = match entry.is_alias {
            true => sockets::offers(&**provider, query, &below),
            false => provider.offers(query, &below),
        };
        let offers = match offers {
            Ok(offers) if offers.is_empty() => Err(Errno::ENODATA.into()),
            outcome => outcome,
        };
        let offers = match offers {
            Ok(offers) => offers,
            Err(error) => {
                let reason = error.reason().map_or(error.errno().to_string(), str::to_owned);
                return refuse("", String::new(), reason);
            }
        };
        for mut offer in offers {
            offer.fabric.prov_name = Some(match (provider.role(), &offer.fabric.prov_name) {
                (Role::Layer, Some(lower)) => format!("{lower};{name}"),
                _ => name.clone(),
            });
            offer.fabric.prov_version = provider.version();
            offer.fabric.api_version = version;
            let chain: Vec<&str> =
                offer.fabric.prov_name.iter().flat_map(|n| n.split(';')).collect();
            let chain = [&chain, self.above.as_deref().as_slice()].concat();
            // A layer that is a plug-in finds its own cores, which may not be the chosen ones.
            if provider.role() == Role::Layer && !chosen.iter().all(|each| each.admits(&chain)) {
                continue;
            }
            // efa is reliable itself, and NIXL takes the last offer for a device as its domain.
            if provider.role() == Role::Layer
                && chain[0] == "efa"
                && !chosen.iter().any(|it| it.names(name))
            {
                continue;
            }
            match if provider.fits_hints() { Ok(offer) } else { fit(offer, query) } {
                Ok(offer) => answer.offers.push(offer),
                Err(refusal) if answer.refusals.contains(&refusal) => {}
                Err(refusal) => answer.refusals.push(*refusal),
            }
        }
    }
}

impl Lookup for Scope {
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        self.ask(&Query { flags: query.flags - QueryFlags::UNADAPTED, ..*query }).into_offers()
    }

    fn fabric(&self, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        let name = attr.prov_name.as_deref();
        let name = name.ok_or_else(|| Errno::EINVAL.because("the fabric names no provider"))?;
        // A layer may pass on the attributes that it was opened with.
        let is_caller = |top: &str| self.above.as_deref().is_some_and(|own| same_name(own, top));
        let name = match name.rsplit_once(';') {
            Some((lower, top)) if is_caller(top) => lower,
            _ => name,
        };
        let entry = self.registry.entry(name).filter(|entry| !is_caller(&entry.name));
        let entry =
            entry.ok_or_else(|| Errno::ENODEV.because(format!("there is no provider {name:?}")))?;
        let below = self.below(entry, &[Selection::new("fabric_attr.prov_name", name)]);
        entry.provider.fabric(&FabricAttr { prov_name: Some(name.into()), ..attr.clone() }, &below)
    }
}

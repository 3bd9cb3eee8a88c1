//! The providers below a layer or a composite, as the core's `fi_getinfo` shows them.

use std::cell::Cell;
use std::sync::Arc;

use weft_api::{
    Errno, Fabric, FabricAttr, Info, Lookup, Protocol, Provider, Query, QueryFlags, Result, Role,
};
use weft_import::Core;

/// The flag with which libfabric's own layers ask for core providers alone.
const CORES_ONLY: QueryFlags = QueryFlags::from_bits_retain(1 << 59);

thread_local! {
    /// A composite asks for all providers, and so is asked itself.
    static ASKING: Cell<bool> = const { Cell::new(false) };
}

struct Below {
    core: Option<Core>,
    name: String,
    flags: QueryFlags,
}

pub fn lookup(core: Option<Core>, provider: &dyn Provider) -> Arc<dyn Lookup> {
    let flags = if provider.role() == Role::Layer { CORES_ONLY } else { QueryFlags::empty() };
    Arc::new(Below { core, name: provider.name().to_owned(), flags })
}

impl Below {
    fn core(&self) -> Result<Core> {
        let missing =
            || Errno::ENODATA.because(format!("as a plug-in, {} needs libfabric.so.1", self.name));
        self.core.ok_or_else(missing)
    }
}

impl Lookup for Below {
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let core = self.core()?;
        if ASKING.replace(true) {
            return Err(Errno::ENODATA.into());
        }
        let offers = core.offers(&Query { flags: query.flags | self.flags, ..*query });
        ASKING.set(false);
        // As when it is built in. At exit, two composites would part at the same time.
        let is_composite =
            |it: &Info| matches!(it.endpoint.protocol, Protocol::LNX | Protocol::MRAIL);
        let offers: Vec<_> = offers?.into_iter().filter(|it| !is_composite(it)).collect();
        if offers.is_empty() { Err(Errno::ENODATA.into()) } else { Ok(offers) }
    }

    fn fabric(&self, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        let mut attr = attr.clone();
        // A layer may pass on the attributes that it was opened with.
        if let Some((lower, top)) = attr.prov_name.as_deref().and_then(|name| name.rsplit_once(';'))
            && top.eq_ignore_ascii_case(&self.name)
        {
            attr.prov_name = Some(lower.to_owned());
        }
        self.core()?.fabric(&attr)
    }
}

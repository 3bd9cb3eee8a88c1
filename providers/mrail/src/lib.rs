//! The `ofi_mrail` provider: one endpoint that stripes long transfers over several interfaces.

#![forbid(unsafe_code)]

use std::sync::Arc;

use weft_api::settings::{Definition, Setting};
use weft_api::{
    Caps, Errno, Fabric, FabricAttr, Info, Lookup, Protocol, Provider, Query, Result, Role,
};
use weft_composite::{Member, bundle, choose, offer_over};
use weft_transport::{Network, TransportFabric};

static RAILS: Setting<Vec<String>> = Setting::new(
    "FI_OFI_MRAIL_ADDR",
    "",
    "The rails, in the same order on every host: each an interface, an address or a host name.",
);

/// The `ofi_mrail` provider.
pub fn provider() -> Arc<dyn Provider> {
    Arc::new(MultiRail)
}

struct MultiRail;

impl Provider for MultiRail {
    fn name(&self) -> &str {
        "ofi_mrail"
    }

    fn role(&self) -> Role {
        Role::Composite
    }

    fn settings(&self) -> Vec<Definition> {
        vec![RAILS.definition()]
    }

    fn offers(&self, query: &Query<'_>, below: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let places = RAILS.get();
        let Some((main, others)) = places.split_first() else {
            return Err(Errno::ENODATA.because("FI_OFI_MRAIL_ADDR names no rails"));
        };
        let in_setting = |error: weft_api::Error| error.during(RAILS.name());
        let main = Member { provider: None, place: Some(main.clone()) };
        let offers = main.offers(&**below, query).map_err(in_setting)?;
        let networks = offers.iter().filter(|offer| offer.caps.contains(Caps::REMOTE_COMM));
        let (found, missing): (Vec<_>, Vec<_>) = networks
            .map(|leading| {
                let mut members = vec![Member::of(leading)];
                for place in others {
                    let member = Member { place: Some(place.clone()), ..Member::of(leading) };
                    member.offers(&**below, &Query::default()).map_err(in_setting)?;
                    members.push(member);
                }
                Ok(offer_over((&**below, query), leading, &members, Protocol::MRAIL))
            })
            .partition(Result::is_ok);
        let offers: Result<_> =
            if found.is_empty() { missing } else { found }.into_iter().collect();
        weft_engine::with_device_memory(choose(offers?, query), query)
    }

    fn fabric(&self, _attr: &FabricAttr, below: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        Ok(weft_engine::fabric(Arc::new(MultiRailFabric(below.clone()))))
    }
}

struct MultiRailFabric(Arc<dyn Lookup>);

impl TransportFabric for MultiRailFabric {
    fn network(&self, info: &Info) -> Result<Arc<dyn Network>> {
        bundle(&*self.0, &Member::listed_in(info)?, info)
    }
}

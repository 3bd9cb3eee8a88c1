//! The providers and interfaces that make up a composite endpoint.
//!
//! A composite's domain name lists its members as `provider:place+provider:place`. So an offer
//! holds all that is needed to find them again, whatever the application did to it.

use std::fmt;
use std::sync::Arc;

use weft_api::{
    Access, Addressing, Caps, DeviceCopy, EndpointType, Errno, Flags, Info, Lookup, Mode, MrMode,
    Order, Progress, Protocol, Query, QueryFlags, Result, Threading,
};
use weft_engine::Plane;
use weft_transport::{Network, RegionSegment, Registered, Transport};

use crate::adapter::Adapted;

/// A provider on an interface. What is left open is the best that there is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// The provider's name, with its layers.
    pub provider: Option<String>,
    /// A domain's name, or an address or host name of this host.
    pub place: Option<String>,
}

/// Whether a member is the only way to its peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Alone,
    Rail,
}

impl Standing {
    /// Failover needs the end of a link to stop the peer's writes, which the adapter's does not.
    fn lets_the_adapter_use(self, offer_with_rma: &Info) -> bool {
        self == Self::Alone && Adapted::can_use_rma(offer_with_rma)
    }
}

impl Member {
    /// Reads `provider[:place[,place]...][+provider...]`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let mut members = Vec::new();
        for part in text.split('+') {
            let (provider, places) = part.split_once(':').unwrap_or((part, ""));
            let provider = provider.trim().to_ascii_lowercase();
            if provider.is_empty() {
                return Err(Errno::EINVAL.because(format!("{text:?} lacks a provider's name")));
            }
            let places = places.split(',').map(str::trim).filter(|place| !place.is_empty());
            let mut places: Vec<_> = places.map(|place| Some(place.to_owned())).collect();
            if places.is_empty() {
                places.push(None);
            }
            members.extend(
                places.into_iter().map(|place| Self { provider: Some(provider.clone()), place }),
            );
        }
        Ok(members)
    }

    /// The members that the domain name of a composite's offer lists.
    pub fn listed_in(info: &Info) -> Result<Vec<Self>> {
        let name = info.domain.name.as_deref();
        Self::parse_list(name.ok_or_else(|| Errno::EINVAL.because("the domain has no name"))?)
    }

    /// The member that made an offer.
    pub fn of(offer: &Info) -> Self {
        Self { provider: offer.fabric.prov_name.clone(), place: offer.domain.name.clone() }
    }

    /// Its reliable offers for the query's node, service and addresses, best first.
    pub fn offers(&self, below: &dyn Lookup, query: &Query<'_>) -> Result<Vec<Info>> {
        self.offers_for(self.hints(query.hints), below, query)
    }

    /// Its offer of the same domain as `offer`, with all that a memory plane needs.
    fn offer_with_rma(&self, offer: &Info, below: &dyn Lookup, query: &Query<'_>) -> Option<Info> {
        let mut hints = self.hints(query.hints);
        hints.caps |= Caps::RMA;
        hints.tx.op_flags = Flags::DELIVERY_COMPLETE;
        hints.domain.threading = Threading::SAFE;
        hints.domain.mr_mode -= MrMode::ENDPOINT;
        let offers = self.offers_for(hints, below, query).ok()?;
        offers.into_iter().find(|other| Self::of(other) == Self::of(offer))
    }

    fn offers_for(
        &self,
        mut hints: Info,
        below: &dyn Lookup,
        query: &Query<'_>,
    ) -> Result<Vec<Info>> {
        let ask =
            |hints: &Info, query: Query<'_>| below.offers(&Query { hints: Some(hints), ..query });
        let find = |hints: &mut Info| {
            if let Some(place) = &self.place {
                let mut bare = self.hints(None);
                bare.addr_format = hints.addr_format;
                let is_named = |offer: &Info| {
                    offer.domain.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(place))
                };
                if let Some(offer) = ask(&bare, Query::default())?.into_iter().find(is_named) {
                    hints.domain.name = offer.domain.name;
                } else {
                    let source =
                        Query { node: Some(place), flags: QueryFlags::SOURCE, ..Query::default() };
                    let offer = ask(&bare, source)?.swap_remove(0);
                    hints.domain.name = offer.domain.name;
                    hints.src_addr = hints.src_addr.take().or(offer.src_addr);
                }
            }
            ask(hints, Query { version: Query::default().version, ..*query })
        };
        find(&mut hints).map_err(|error| error.during(self))
    }

    /// What the adapter needs and can live with, and the application's addresses.
    fn hints(&self, wishes: Option<&Info>) -> Info {
        let mut hints = Info::default();
        hints.caps = Caps::MSG;
        hints.mode = Mode::CONTEXT | Mode::CONTEXT2;
        hints.endpoint.kind = EndpointType::RDM;
        (hints.tx.msg_order, hints.rx.msg_order) = (Order::SAS, Order::SAS);
        hints.domain.threading = Threading::DOMAIN;
        hints.domain.progress = Progress::MANUAL;
        hints.domain.mr_mode = MrMode::LOCAL
            | MrMode::VIRT_ADDR
            | MrMode::ALLOCATED
            | MrMode::PROV_KEY
            | MrMode::ENDPOINT;
        hints.fabric.prov_name.clone_from(&self.provider);
        if let Some(wishes) = wishes {
            hints.addr_format = wishes.addr_format;
            hints.src_addr.clone_from(&wishes.src_addr);
            hints.dest_addr.clone_from(&wishes.dest_addr);
        }
        hints
    }

    /// Opens its domain. Only the `leading` member has the address of the composite `info`.
    pub fn network(
        &self,
        below: &dyn Lookup,
        info: &Info,
        leading: bool,
    ) -> Result<Arc<dyn Network>> {
        self.open(below, info, leading, Standing::Alone)
    }

    pub(crate) fn open(
        &self,
        below: &dyn Lookup,
        info: &Info,
        leading: bool,
        standing: Standing,
    ) -> Result<Arc<dyn Network>> {
        let query = Query { hints: leading.then_some(info), ..Query::default() };
        let mut offer = self.offers(below, &query)?.swap_remove(0);
        let fabric = below.fabric(&offer.fabric)?;
        let network = match weft_engine::transport_fabric_of(fabric.clone()) {
            Some(transports) => {
                offer.caps |= info.caps - Caps::LOCAL_COMM - Caps::REMOTE_COMM;
                // Its memory plane serves the application's regions, in the application's mode.
                offer.domain.mr_mode = info.domain.mr_mode;
                offer.domain.mr_key_size = info.domain.mr_key_size;
                transports.network(&offer)?
            }
            None => match self.offer_with_rma(&offer, below, &query) {
                Some(with_rma) if standing.lets_the_adapter_use(&with_rma) => {
                    offer = with_rma;
                    Arc::new(Adapted::with_plane(fabric, &offer, info)?)
                }
                _ => Arc::new(Adapted::new(fabric, &offer)?),
            },
        };
        Ok(Arc::new(MemberNetwork { network, offer }))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.provider, &self.place) {
            (Some(provider), Some(place)) => write!(f, "{provider}:{place}"),
            (Some(only), None) | (None, Some(only)) => f.write_str(only),
            (None, None) => f.write_str("any provider"),
        }
    }
}

/// A member's domain, whose endpoints take only a source address and a key from above.
struct MemberNetwork {
    network: Arc<dyn Network>,
    offer: Info,
}

#[deny(clippy::missing_trait_methods)]
impl Network for MemberNetwork {
    fn addressing(&self) -> Arc<dyn Addressing> {
        self.network.addressing()
    }

    fn open(&self, info: &Info) -> Result<Box<dyn Transport>> {
        let mut offer = self.offer.clone();
        offer.endpoint.auth_key.clone_from(&info.endpoint.auth_key);
        offer.endpoint.own_peer_timeout = info.endpoint.own_peer_timeout;
        if info.src_addr.is_some() {
            offer.src_addr.clone_from(&info.src_addr);
        }
        self.network.open(&offer)
    }

    unsafe fn register(
        &self,
        memory: RegionSegment,
        access: Access,
    ) -> Option<Box<dyn Registered>> {
        // SAFETY: the caller's promise.
        unsafe { self.network.register(memory, access) }
    }

    fn device_copy(&self) -> Result<Arc<dyn DeviceCopy>> {
        self.network.device_copy()
    }

    fn wants_service_thread(&self) -> bool {
        self.network.wants_service_thread()
    }
}

/// The one offer to make of several: that whose domain the hints name, or else the best.
///
/// Open MPI deals the offers of one provider out among its ranks, which then have to reach each
/// other. Offers over different providers or networks would not.
pub fn choose(mut offers: Vec<Info>, query: &Query<'_>) -> Vec<Info> {
    let named = query.hints.and_then(|hints| hints.domain.name.as_ref());
    offers.sort_by_key(|offer| offer.domain.name.as_ref() != named);
    offers.truncate(1);
    offers
}

/// The memory plane that the member which made an offer would have.
fn plane_of(offer: &Info, standing: Standing, below: &dyn Lookup) -> Option<Plane> {
    let is_adapted = weft_engine::transport_fabric_of(below.fabric(&offer.fabric).ok()?).is_none();
    // A transport's plane shows in the orders that its offers leave out, since nobody asked for them.
    let order = offer.tx.msg_order;
    if !is_adapted && order.contains(Order::WAS) {
        return None;
    }
    let with_rma = Member::of(offer).offer_with_rma(offer, below, &Query::default())?;
    let pins = with_rma.domain.mr_mode.contains(MrMode::ALLOCATED);
    let keeps_order = !is_adapted && standing == Standing::Alone && order.contains(Order::WAW);
    (!is_adapted || standing.lets_the_adapter_use(&with_rma)).then_some(Plane { pins, keeps_order })
}

/// A composite's offer, with the addresses and the interface of its leading member's, and fitted to
/// that one's memory plane. The members that follow the leading one are further rails.
pub fn offer_over(
    (below, query): (&dyn Lookup, &Query<'_>),
    leading: &Info,
    members: &[Member],
    protocol: Protocol,
) -> Info {
    let mut offer = weft_engine::offer(EndpointType::RDM);
    let reach = Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    offer.caps = (offer.caps - reach) | ((leading.caps | leading.domain.caps) & reach);
    offer.domain.caps = (offer.domain.caps - reach) | (offer.caps & reach);
    offer.addr_format = leading.addr_format;
    offer.src_addr.clone_from(&leading.src_addr);
    offer.dest_addr.clone_from(&leading.dest_addr);
    offer.nic.clone_from(&leading.nic);
    offer.endpoint.protocol = protocol;
    offer.domain.progress = Progress::MANUAL;
    offer.domain.name = Some(members.iter().map(Member::to_string).collect::<Vec<_>>().join("+"));
    offer.fabric.name.clone_from(&leading.fabric.name);
    let main = Member::of(leading);
    let has_more_rails = members.iter().skip_while(|&member| *member != main).count() > 1;
    let is_rail = has_more_rails || protocol == Protocol::MRAIL;
    let standing = if is_rail { Standing::Rail } else { Standing::Alone };
    if let Some(plane) = plane_of(leading, standing, below) {
        plane.fit(&mut offer, query);
    }
    offer
}

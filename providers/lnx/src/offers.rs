//! Which providers to link.

use weft_api::settings::Setting;
use weft_api::{AddressFormat, Caps, Errno, Info, Lookup, Protocol, Query, Result};
use weft_composite::{Member, choose, offer_over};
use weft_engine::Plane;

pub static LINKS: Setting<String> = Setting::new(
    "FI_LNX_PROV_LINKS",
    "",
    "What to link, such as shm+tcp or shm+tcp:eth0,eth1; alternatives are separated by |. Without \
     it, the local provider is linked with the best network.",
);

pub static DISABLE_SHM: Setting<bool> =
    Setting::new("FI_LNX_DISABLE_SHM", "no", "Use the network for peers on this host too.");

fn is_local(offer: &Info) -> bool {
    offer.addr_format == AddressFormat::STR && !offer.caps.contains(Caps::REMOTE_COMM)
}

/// The local member, if there is one, and the others. A local member alone serves as the network.
pub fn split(
    below: &dyn Lookup,
    mut members: Vec<Member>,
) -> Result<(Option<Member>, Vec<Member>)> {
    for place in 0..members.len() {
        if members.len() > 1 && is_local(&members[place].offers(below, &Query::default())?[0]) {
            return Ok((Some(members.remove(place)), members));
        }
    }
    Ok((None, members))
}

pub fn list(below: &dyn Lookup, query: &Query<'_>) -> Result<Vec<Info>> {
    let links = LINKS.get();
    if links.trim().is_empty() {
        let local = Member::default().offers(below, &Query::default())?.into_iter().find(is_local);
        let local = local.map(|offer| Member { place: None, ..Member::of(&offer) });
        return group_offers(below, query, local, &[Member::default()]);
    }
    let group = |text| {
        let (local, members) = split(below, Member::parse_list(text)?)?;
        group_offers(below, query, local, &members)
    };
    let (found, missing): (Vec<_>, Vec<_>) = links.split('|').map(group).partition(Result::is_ok);
    let groups: Result<Vec<_>> =
        if found.is_empty() { missing } else { found }.into_iter().collect();
    Ok(groups.map_err(|error| error.during(LINKS.name()))?.concat())
}

/// The offer of one alternative, if it has one.
fn group_offers(
    below: &dyn Lookup,
    query: &Query<'_>,
    local: Option<Member>,
    networks: &[Member],
) -> Result<Vec<Info>> {
    let (first, others) = networks.split_first().ok_or(Errno::ENODATA)?;
    for other in others {
        other.offers(below, &Query::default())?;
    }
    let local = local.filter(|_| !DISABLE_SHM.get());
    let mut leading = first.offers(below, query)?;
    leading.retain(|offer| first.provider.is_some() || !is_local(offer));
    let offer = |leading: &Info| {
        let members = [local.as_slice(), &[Member::of(leading)], others].concat();
        let mut offer = offer_over((below, query), leading, &members, Protocol::LNX);
        if local.is_some() {
            offer.caps |= Caps::LOCAL_COMM;
            offer.domain.caps |= Caps::LOCAL_COMM;
            // `offer_over` has fitted it to the network's plane, and this is the local one.
            Plane { pins: false, keeps_order: true }.fit(&mut offer, query);
        }
        offer
    };
    Ok(choose(leading.iter().map(offer).collect(), query))
}

//! The arguments and the answer of `fi_getinfo`, for the library and for plug-ins.

use std::ptr::null_mut;

use weft_abi::info::{Layout, Parts};
use weft_api::{Info, Query, QueryFlags, Version};

use crate::directory::{self, Entry};
use crate::prelude::*;

/// The charge for asking the providers.
const DISCOVERY: usize = 64 << 10;

/// Reads the arguments of `fi_getinfo`, asks `offers`, and writes the list to `out`.
///
/// # Safety
/// As for `fi_getinfo`, with `hints` in that layout.
#[allow(clippy::too_many_arguments)]
pub unsafe fn getinfo(
    version: Version,
    node: *const c_char,
    service: *const c_char,
    flags: QueryFlags,
    hints: *const fi_info,
    out: *mut *mut fi_info,
    layout: Layout,
    offers: impl FnOnce(&Query<'_>) -> Result<Vec<Info>>,
) -> Result<()> {
    // SAFETY: the caller's promise; the list that is walked was just allocated.
    unsafe {
        let out = required_mut(out, "info")?;
        let room = headroom::charge(DISCOVERY).and_then(|()| info::charge_for_copy(hints, layout));
        room.inspect_err(|_| *out = null_mut())?;
        let open = directory::fabrics_and_domains();
        let parts = Parts::of(hints, layout);
        // Programs pass the address of their hints as `info`, so the hints are read first.
        let hints = parts.map(|parts| read_hints(&parts, &open));
        let (node, service) = (heap::text(node), heap::text(service));
        *out = null_mut();
        let hints = hints.transpose()?;
        let (node, service) = (node.as_deref(), service.as_deref());
        let mut offers = offers(&Query { version, node, service, flags, hints: hints.as_ref() })?;
        if layout < Layout::WITH_NIC {
            // This caller's `fi_freeinfo` would not free it.
            offers.iter_mut().for_each(|offer| offer.nic = None);
        }

        headroom::charge(offers.len() * info::ENTRY_COST)?;
        *out = info::allocate_list(&offers);
        let mut next = *out;
        for offer in &offers {
            let entry = &mut *next;
            let same_fabric = |known: &&Entry| {
                known.fabric.as_ref().is_some_and(|fabric| {
                    (&fabric.name, &fabric.prov_name)
                        == (&offer.fabric.name, &offer.fabric.prov_name)
                })
            };
            let first = |domain: &Option<String>| {
                open.iter().filter(same_fabric).find(|known| known.domain == *domain)
            };
            let (fabric, domain) = parts.as_ref().map_or((null_mut(), null_mut()), opened);
            (*entry.fabric_attr).fabric = or_else(fabric, first(&None));
            if offer.domain.name.is_some() {
                (*entry.domain_attr).domain = or_else(domain, first(&offer.domain.name));
            }
            entry.handle = parts.map_or(null_mut(), |parts| parts.info.handle);
            next = entry.next;
        }
    }
    Ok(())
}

fn or_else<F>(given: *mut F, found: Option<&Entry>) -> *mut F {
    if given.is_null() { found.map_or(given, Entry::fid) } else { given }
}

fn opened(hints: &Parts) -> (*mut fid_fabric, *mut fid_domain) {
    (hints.fabric.unwrap_or_default().fabric, hints.domain.unwrap_or_default().domain)
}

/// An open fabric or domain in the hints stands for its names.
unsafe fn read_hints(parts: &Parts, open: &[Entry]) -> Result<Info> {
    if parts.domain.is_some_and(|domain| domain.auth_key_size == usize::MAX) {
        return Err(Errno::ENODATA.because("no provider offers FI_AV_AUTH_KEY"));
    }
    // SAFETY: the caller's promise.
    let mut hints = unsafe { parts.read() };
    hints.handle = directory::handle(parts.info.handle);
    let (fabric, domain) = opened(parts);
    for known in open.iter().filter(|known| known.fid() == fabric || known.fid() == domain) {
        let attr = known.fabric.clone().unwrap_or_default();
        hints.fabric.name = hints.fabric.name.or(attr.name);
        hints.fabric.prov_name = hints.fabric.prov_name.or(attr.prov_name);
        hints.domain.name = hints.domain.name.or(known.domain.clone());
    }
    Ok(hints)
}

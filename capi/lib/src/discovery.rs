//! `fi_getinfo` and its list, and `fi_fabric`.

use std::ffi::{c_char, c_int};

use weft::raw::registry;
use weft_abi::info::{self, Layout};
use weft_abi::{fi_fabric_attr, fi_info, fid_fabric};
use weft_api::{Context, Errno, QueryFlags, Result, Version, headroom};
use weft_export::{no_flags, required, required_mut};
use weft_import::Plugin;

use crate::enter;

#[unsafe(no_mangle)]
extern "C" fn fi_version() -> Version {
    Version::API
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_getinfo(
    version: Version,
    node: *const c_char,
    service: *const c_char,
    flags: QueryFlags,
    hints: *const fi_info,
    out: *mut *mut fi_info,
    layout: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    enter("fi_getinfo", || unsafe {
        weft_export::getinfo(version, node, service, flags, hints, out, Layout(layout), |query| {
            let mut query = *query;
            query.flags.set(QueryFlags::UNADAPTED, !registry().hooks_chosen());
            registry().offers(&query)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_dupinfo(original: *const fi_info, layout: u32) -> *mut fi_info {
    // SAFETY: the caller's promise.
    enter("fi_dupinfo", || unsafe {
        info::charge_for_copy(original, Layout(layout))?;
        Ok(info::duplicate(original, Layout(layout)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_freeinfo(list: *mut fi_info, layout: u32) {
    enter("fi_freeinfo", || {
        // SAFETY: the caller's promise.
        unsafe { info::free(list, Layout(layout)) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_fabric(
    attr: *const fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: Context,
    layout: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    enter("fi_fabric", || unsafe { open_fabric(attr, Layout(layout), out, context) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric2(
    info: *const fi_info,
    out: *mut *mut fid_fabric,
    flags: u64,
    context: Context,
) -> c_int {
    enter("fi_fabric2", || {
        no_flags(flags)?;
        // SAFETY: the caller's promise.
        unsafe { open_fabric(required(info, "info")?.fabric_attr, Layout::CURRENT, out, context) }
    })
}

unsafe fn open_fabric(
    attr: *const fi_fabric_attr,
    layout: Layout,
    out: *mut *mut fid_fabric,
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (attr, out) = unsafe {
        (info::fabric_attr(attr, layout).map(|attr| attr.read()), required_mut(out, "fabric")?)
    };
    let attr = attr.ok_or_else(|| Errno::EINVAL.because("the fabric's attributes are NULL"))?;
    headroom::charge(headroom::LARGE_OBJECT)?;
    let provider = attr.prov_name.as_deref().and_then(|name| registry().provider(name));
    // Unless a hook must come between, the application gets a plug-in's own objects.
    *out = match provider.as_deref().and_then(Plugin::behind) {
        Some(plugin) if !registry().hooks_chosen() => plugin.open(&attr, context)?,
        _ => weft_export::fabric(registry().fabric(&attr)?, &attr, context),
    };
    Ok(())
}

//! What `fi_prov_ini` returns, as a provider or as a hook.

use std::any::Any;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_abi::info::{self, Layout};
use weft_abi::{fi_fabric_attr, fi_info, fi_provider, fid_fabric, heap};
use weft_api::settings::{self, Definition};
use weft_api::{
    Context, EndpointType, Errno, Fabric, FabricAttr, Hook, Info, Lookup, Mode, Provider, Query,
    QueryFlags, Result, Role, Version,
};

use crate::addresses::c_string;
use crate::fabric::ForeignFabric;
use crate::lock;
use crate::object::{Object, check};

/// The modes that the adapters meet on the caller's behalf.
const CONTEXTS: Mode = Mode::CONTEXT.union(Mode::CONTEXT2);

/// Which of those a provider has asked for, by kind of endpoint.
#[derive(Default)]
pub struct Needs(Mutex<HashMap<EndpointType, Mode>>);

impl Needs {
    pub fn of(&self, kind: EndpointType) -> Mode {
        lock(&self.0).get(&kind).copied().unwrap_or_default()
    }
}

/// A provider or a hook that a shared library has described.
pub struct Plugin {
    description: fi_provider,
    /// Where the library keeps that description, which is also its identity in the log.
    address: usize,
    name: String,
    role: Role,
    needs: Arc<Needs>,
}

// SAFETY: the description's pointers are to the library's statics, and any thread may call it.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// The newest structures that code written for an API version knows.
pub fn layout_of(api: Version) -> Layout {
    let growth = [(2, 7, 10), (2, 5, 9), (2, 0, 8), (1, 20, 7), (1, 9, 3), (1, 7, 2), (1, 5, 1)];
    Layout(growth.iter().find(|step| api >= Version::new(step.0, step.1)).map_or(0, |step| step.2))
}

pub type GetInfo = unsafe extern "C" fn(
    Version,
    *const std::ffi::c_char,
    *const std::ffi::c_char,
    QueryFlags,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// Puts a query to a C function.
///
/// # Safety
/// `getinfo` behaves as `fi_getinfo` does, and allocates in that layout.
pub unsafe fn ask(getinfo: GetInfo, layout: Layout, query: &Query<'_>) -> Result<Vec<Info>> {
    let texts = [c_string(query.node)?, c_string(query.service)?];
    let [node, service] =
        texts.each_ref().map(|text| text.as_ref().map_or(null(), |it| it.as_ptr()));
    let (hints, mut list) = (query.hints.map_or(null_mut(), info::allocate), null_mut());
    // SAFETY: the caller's promise; the hints and then the list are ours to free.
    unsafe {
        let flags = query.flags - QueryFlags::UNADAPTED;
        let status = getinfo(query.version, node, service, flags, hints, &mut list);
        info::free(hints, Layout::CURRENT);
        check("getinfo", status as isize)?;
        let entries = std::iter::successors(list.as_ref(), |entry| entry.next.as_ref());
        let offers = entries.filter_map(|entry| info::read(entry, layout)).collect();
        info::free(list, layout);
        Ok(offers)
    }
}

pub type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Context) -> c_int;

/// Opens a fabric with a C function. A hook finds the fabric to wrap in `below`.
///
/// # Safety
/// `open` behaves as `fi_fabric` does.
pub unsafe fn open_with(
    open: OpenFabric,
    attr: &FabricAttr,
    below: *mut fid_fabric,
    context: Context,
) -> Result<Object<fid_fabric>> {
    let mut raw = fi_fabric_attr { fabric: below, ..attr.into() };
    // SAFETY: the caller's promise; the names were allocated just above.
    unsafe {
        let opened = Object::open(|out| check("fabric", open(&mut raw, out, context) as isize));
        heap::free(raw.name);
        heap::free(raw.prov_name);
        // Providers read the version here, and leave it to the core to write.
        opened.inspect(|fabric: &Object<fid_fabric>| (*fabric.raw()).api_version = attr.api_version)
    }
}

impl Plugin {
    /// # Safety
    /// `provider` is what a library that stays loaded returned from `fi_prov_ini`.
    pub(crate) unsafe fn new(provider: *mut fi_provider, composite: bool) -> Result<Self> {
        // SAFETY: the caller's promise.
        let description = *unsafe { provider.as_ref() }
            .ok_or_else(|| Errno::ENODATA.because("its fi_prov_ini declines to start"))?;
        // SAFETY: the name is null or a C string.
        let name = unsafe { heap::text(description.name) }.unwrap_or_default().into_owned();
        if name.is_empty() || description.fabric.is_none() {
            return Err(Errno::EINVAL.because("its provider lacks a name or a fabric function"));
        }
        // The first int of the context is where libfabric's own code looks for a provider's type.
        let (role, kind) = match name.get(..4) {
            _ if description.getinfo.is_none() => (Role::Core, 2),
            _ if composite => (Role::Composite, 1),
            Some("ofi_") => (Role::Layer, 1),
            Some("off_") => return Err(Errno::ENOSYS.because("it only offloads collectives")),
            _ => (Role::Core, 0),
        };
        // SAFETY: the context is the core's to write.
        unsafe { (&raw mut (*provider).context).cast::<c_int>().write(kind) };
        Ok(Self { description, address: provider as usize, name, role, needs: Arc::default() })
    }

    pub(crate) fn is_hook(&self) -> bool {
        self.description.getinfo.is_none()
    }

    /// The plug-in behind a provider, if it is one.
    pub fn behind(provider: &dyn Provider) -> Option<&Self> {
        (provider as &dyn Any).downcast_ref()
    }

    /// Opens the provider's own C fabric, which the caller closes.
    pub fn open(&self, attr: &FabricAttr, context: Context) -> Result<*mut fid_fabric> {
        self.open_over(attr, null_mut(), context).map(Object::into_raw)
    }

    fn open_over(
        &self,
        attr: &FabricAttr,
        below: *mut fid_fabric,
        context: Context,
    ) -> Result<Object<fid_fabric>> {
        // SAFETY: the function is the plug-in's own.
        unsafe { open_with(self.description.fabric.ok_or(Errno::ENOSYS)?, attr, below, context) }
    }

    fn ask(&self, query: &Query<'_>, hints: Option<&Info>) -> Result<Vec<Info>> {
        let (getinfo, layout) =
            (self.description.getinfo.ok_or(Errno::ENODATA)?, layout_of(self.api_version()));
        // SAFETY: the function is the plug-in's own.
        unsafe { ask(getinfo, layout, &Query { hints, ..*query }) }
    }
}

fn modes(info: &mut Info) -> [&mut Mode; 3] {
    [&mut info.mode, &mut info.tx.mode, &mut info.rx.mode]
}

impl Provider for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn version(&self) -> Version {
        self.description.version
    }

    fn api_version(&self) -> Version {
        self.description.fi_version
    }

    fn role(&self) -> Role {
        self.role
    }

    fn settings(&self) -> Vec<Definition> {
        let prefix = settings::variable(Some(&self.name), "");
        settings::all().into_iter().filter(|setting| setting.name.starts_with(&prefix)).collect()
    }

    fn fits_hints(&self) -> bool {
        true
    }

    fn offers(&self, query: &Query<'_>, _: &Arc<dyn Lookup>) -> Result<Vec<Info>> {
        let mut hints = query.hints.cloned();
        if let Some(hints) = hints.as_mut().filter(|_| self.role != Role::Layer) {
            // Discovery has applied it, and a core does not expect a list there.
            hints.fabric.prov_name = None;
        }
        if query.flags.contains(QueryFlags::UNADAPTED) {
            return self.ask(query, hints.as_ref());
        }
        // In our traits a list of segments lasts only for the call.
        hints.iter_mut().flat_map(modes).for_each(|mode| *mode -= Mode::ASYNC_IOV);
        let hidden = CONTEXTS - hints.as_ref().map(|hints| hints.mode).unwrap_or_default();
        // Lending contexts takes time, so it is offered only if the provider does not do without.
        let mut offers = self.ask(query, hints.as_ref()).or_else(|error| {
            let mut hints = hints.filter(|_| !hidden.is_empty()).ok_or(error)?;
            modes(&mut hints)
                .into_iter()
                .for_each(|mode| *mode |= if mode.is_empty() { *mode } else { hidden });
            hints.mode |= hidden;
            self.ask(query, Some(&hints))
        })?;
        offers.retain(|offer| !offer.mode.contains(Mode::ASYNC_IOV));
        for offer in &mut offers {
            let needed = (offer.mode | offer.tx.mode | offer.rx.mode) & hidden;
            *lock(&self.needs.0).entry(offer.endpoint.kind).or_default() |= needed;
            modes(offer).into_iter().for_each(|mode| *mode -= hidden);
        }
        Ok(offers)
    }

    fn fabric(&self, attr: &FabricAttr, _: &Arc<dyn Lookup>) -> Result<Arc<dyn Fabric>> {
        let (object, layout) =
            (self.open_over(attr, null_mut(), Context(0))?, layout_of(self.api_version()));
        Ok(Arc::new(ForeignFabric::new(object, layout, self.needs.clone())))
    }
}

impl Hook for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn wrap(&self, fabric: Arc<dyn Fabric>, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        // SAFETY: the fabric was opened for this call.
        let below = unsafe { Object::adopt(weft_export::fabric(fabric, attr, Context(0))) }?;
        // In place of a context, a hook gets the provider under whose name it logs.
        let object = self.open_over(attr, below.raw(), Context(self.address))?;
        // The hook closes it.
        below.into_raw();
        Ok(Arc::new(ForeignFabric::new(object, Layout::CURRENT, Arc::default())))
    }
}

//! Makes one provider or hook a plug-in: a shared library that exports `fi_prov_ini`.
//!
//! A plug-in has statics of its own, so it logs through the process's core, declares its settings
//! there, and shares that core's memory monitor. It finds the core at run time and links to none.

mod below;
mod monitor;
mod services;

use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};

use weft_abi::info::{self, Layout};
use weft_abi::{fi_fabric_attr, fi_info, fi_provider, fid_fabric, heap};
use weft_api::{
    Context, Errno, Hook, Info, Provider, Query, QueryFlags, Result, Role, Version, fit,
};
use weft_export::{guard, required, required_mut};
use weft_import::Core;
#[doc(hidden)]
pub use weft_runtime::plugins::{ExitThrough, join};

/// Makes this `cdylib` the plug-in of one provider. Its file name must end in `fi.so`.
///
/// The argument is an `Arc<dyn Provider>`, which is made when a core first loads the library.
#[macro_export]
macro_rules! export_provider {
    ($provider:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn fi_prov_ini() -> *mut ::std::ffi::c_void {
            $crate::start(|| $crate::Content::Provider($provider)).cast()
        }

        /// The convention can tell a layer by its name, but has no word for a composite.
        #[unsafe(no_mangle)]
        extern "C" fn weft_is_composite() -> bool {
            $crate::is_composite()
        }

        #[unsafe(no_mangle)]
        extern "C" fn weft_exit_with(core: $crate::ExitThrough) -> $crate::ExitThrough {
            $crate::join(core)
        }
    };
}

/// Makes this `cdylib` the plug-in of one hook, given as an `Arc<dyn Hook>`.
#[macro_export]
macro_rules! export_hook {
    ($hook:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn fi_prov_ini() -> *mut ::std::ffi::c_void {
            $crate::start(|| $crate::Content::Hook($hook)).cast()
        }
    };
}

#[doc(hidden)]
pub enum Content {
    Provider(Arc<dyn Provider>),
    Hook(Arc<dyn Hook>),
}

struct Plugin {
    content: Content,
    /// The address of the `fi_provider`, part of which the core writes.
    description: usize,
    /// A Rust program need not have one.
    core: Option<Core>,
}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

/// The body of `fi_prov_ini`, which may be called more than once.
#[doc(hidden)]
pub fn start(make: impl FnOnce() -> Content) -> *mut fi_provider {
    guard("fi_prov_ini", || {
        Ok(PLUGIN.get_or_init(|| Plugin::new(make())).description as *mut fi_provider)
    })
}

#[doc(hidden)]
pub fn is_composite() -> bool {
    let content = PLUGIN.get().map(|plugin| &plugin.content);
    matches!(content, Some(Content::Provider(provider)) if provider.role() == Role::Composite)
}

impl Plugin {
    fn new(content: Content) -> Self {
        let (name, version, fi_version, settings) = match &content {
            Content::Provider(it) => (it.name(), it.version(), it.api_version(), it.settings()),
            Content::Hook(it) => (it.name(), Version::PROVIDER, Version::API, it.settings()),
        };
        let description = heap::boxed(fi_provider {
            version,
            fi_version,
            name: heap::string(Some(name)),
            getinfo: matches!(content, Content::Provider(_)).then_some(getinfo),
            fabric: Some(fabric),
            ..Default::default()
        }) as usize;
        let core = Core::loaded();
        core.inspect(|core| weft_export::set_core_layout(core.layout()));
        services::connect(core, description, &settings);
        Self { content, description, core }
    }

    fn get() -> Result<&'static Self> {
        PLUGIN.get().ok_or_else(|| Errno::EOPBADSTATE.because("fi_prov_ini has not been called"))
    }

    fn layout(&self) -> Layout {
        self.core.map_or(Layout::CURRENT, |core| core.layout())
    }

    /// What discovery does for a provider that is built in, up to naming it.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let Content::Provider(provider) = &self.content else { return Err(Errno::ENODATA.into()) };
        let offers = provider.offers(query, &below::lookup(self.core, &**provider));
        // C has no way to pass the reason on.
        let offers =
            offers.inspect_err(|error| tracing::info!("{error}")).or(Err(Errno::ENODATA))?;
        let fitted = offers.into_iter().filter_map(|mut offer| {
            let lower = offer.fabric.prov_name.replace(provider.name().to_owned());
            offer.fabric.api_version = query.version;
            let fitted = if provider.fits_hints() { Ok(offer) } else { fit(offer, query) };
            let mut offer = fitted.inspect_err(|refusal| tracing::info!("{refusal}")).ok()?;
            offer.fabric.prov_name = lower.filter(|_| provider.role() == Role::Layer);
            Some(offer)
        });
        Some(fitted.collect())
            .filter(|offers: &Vec<_>| !offers.is_empty())
            .ok_or(Errno::ENODATA.into())
    }
}

unsafe extern "C" fn getinfo(
    version: Version,
    node: *const c_char,
    service: *const c_char,
    flags: QueryFlags,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    guard("fi_getinfo", || {
        let plugin = Plugin::get()?;
        let offers = |query: &Query<'_>| plugin.offers(query);
        // SAFETY: the core passes on the arguments of `fi_getinfo`, at its own newest size.
        unsafe {
            weft_export::getinfo(version, node, service, flags, hints, out, plugin.layout(), offers)
        }
    })
}

unsafe extern "C" fn fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    mut context: Context,
) -> c_int {
    guard("fi_fabric", || {
        let plugin = Plugin::get()?;
        // SAFETY: the core passes the arguments of `fi_fabric`, at its own newest size.
        let (raw, out) =
            unsafe { (info::fabric_attr(attr, plugin.layout()), required_mut(out, "fabric")?) };
        let raw = raw.ok_or_else(|| Errno::EINVAL.because("the fabric's attributes are NULL"))?;
        // SAFETY: as above.
        let attr = unsafe { raw.read() };
        let fabric = match &plugin.content {
            Content::Provider(it) => it.fabric(&attr, &below::lookup(plugin.core, &**it))?,
            Content::Hook(hook) => {
                // SAFETY: a hook is given the open fabric to wrap, and closes it with its own.
                let lower = unsafe {
                    context = required(raw.fabric, "the fabric to wrap")?.fid.context;
                    Core::adopt(raw.fabric, plugin.layout())?
                };
                // If the hook fails, the core goes on with that fabric.
                hook.wrap(lower.clone(), &attr).inspect_err(|_| std::mem::forget(lower))?
            }
        };
        *out = weft_export::fabric(fabric, &attr, context);
        Ok(())
    })
}

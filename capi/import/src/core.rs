//! The `libfabric.so.1` of this process, to which plug-ins turn for logging, settings and the
//! providers below them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use weft_abi::*;
use weft_api::settings::{self, Kind};
use weft_api::{Context, Errno, Fabric, FabricAttr, Info, Query, Result, Version};

use crate::fabric::ForeignFabric;
use crate::plugin::{GetInfo, OpenFabric, ask, layout_of, open_with};

pub const CORE_FILE: &str = "libfabric.so.1";

type Provider = *const fi_provider;

/// The functions of a core, Weft's or libfabric's.
#[allow(missing_docs, reason = "libfabric's manual describes each function")]
#[derive(Clone, Copy)]
pub struct Core {
    /// The newest API that it implements.
    pub version: Version,
    getinfo: GetInfo,
    fabric: OpenFabric,
    getparams: unsafe extern "C" fn(*mut *mut fi_param, *mut c_int) -> c_int,
    freeparams: unsafe extern "C" fn(*mut fi_param),
    pub log_enabled: unsafe extern "C" fn(Provider, fi_log_level, fi_log_subsys) -> c_int,
    pub log: unsafe extern "C" fn(
        Provider,
        fi_log_level,
        fi_log_subsys,
        *const c_char,
        c_int,
        *const c_char,
        ...
    ),
    pub param_define:
        unsafe extern "C" fn(Provider, *const c_char, fi_param_type, *const c_char, ...) -> c_int,
    /// Missing before libfabric 1.13.
    pub open: Option<
        unsafe extern "C" fn(
            Version,
            *const c_char,
            *mut c_void,
            usize,
            u64,
            *mut *mut fid,
            Context,
        ) -> c_int,
    >,
}

impl Core {
    /// The core that is loaded already, if one is. From now on its names are global.
    pub fn loaded() -> Option<Self> {
        Self::open(CORE_FILE.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    pub(crate) fn open(file: &std::path::Path, flags: c_int) -> Result<Self> {
        // SAFETY: the library is a libfabric, whose functions have these types. It stays loaded.
        let open = || unsafe {
            let library =
                Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL | libc::RTLD_NODELETE | flags)?;
            Ok(Self {
                version: library.get::<extern "C" fn() -> Version>(b"fi_version")?(),
                getinfo: *library.get(b"fi_getinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                getparams: *library.get(b"fi_getparams")?,
                freeparams: *library.get(b"fi_freeparams")?,
                log_enabled: *library.get(b"fi_log_enabled")?,
                log: *library.get(b"fi_log")?,
                param_define: *library.get(b"fi_param_define")?,
                open: library.get(b"fi_open").ok().map(|symbol| *symbol),
            })
        };
        open().map_err(|error: libloading::Error| Errno::ENOSYS.because(error.to_string()))
    }

    /// The size of the structures that it passes.
    pub fn layout(&self) -> info::Layout {
        layout_of(self.version)
    }

    /// `fi_getinfo`.
    pub fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        // An older core refuses a version that it does not know.
        let query = &Query { version: query.version.min(self.version), ..*query };
        // SAFETY: the function is `fi_getinfo`, in its newest version.
        unsafe { ask(self.getinfo, self.layout(), query) }
    }

    /// `fi_fabric`.
    pub fn fabric(&self, attr: &FabricAttr) -> Result<Arc<dyn Fabric>> {
        // SAFETY: the function is `fi_fabric`.
        let object = unsafe { open_with(self.fabric, attr, std::ptr::null_mut(), Context(0)) }?;
        Ok(Arc::new(ForeignFabric::new(object, self.layout(), Arc::default())))
    }

    /// Puts a fabric that this core has opened behind our traits, which close it in the end.
    ///
    /// # Safety
    /// `fabric` is null or open, and no one else closes it.
    pub unsafe fn adopt(fabric: *mut fid_fabric, layout: info::Layout) -> Result<Arc<dyn Fabric>> {
        // SAFETY: the caller's promise.
        let object = unsafe { crate::object::Object::adopt(fabric) }?;
        Ok(Arc::new(ForeignFabric::new(object, layout, Arc::default())))
    }

    /// The file that it was loaded from.
    pub(crate) fn file(&self) -> Option<std::path::PathBuf> {
        file_of(self.getinfo as usize)
    }

    /// Has it start its plug-ins, and declares here the settings that they have declared there.
    pub(crate) fn copy_settings(&self) {
        let (mut list, mut count) = (std::ptr::null_mut(), 0);
        // SAFETY: on success the list has that many entries of C strings, and is ours to free.
        unsafe {
            if (self.getparams)(&mut list, &mut count) != 0 {
                return;
            }
            for entry in heap::slice(list, count as usize) {
                let (name, help) = (heap::text(entry.name), heap::text(entry.help_string));
                let kinds = [Kind::String, Kind::Int, Kind::Bool, Kind::Size];
                let kind = kinds.into_iter().find(|&kind| kind as fi_param_type == entry.r#type);
                if let (Some(name), Some(kind), Some(help)) = (name, kind, help) {
                    _ = settings::define(None, name.trim_start_matches("FI_"), kind, &help);
                }
            }
            (self.freeparams)(list);
        }
    }
}

/// The shared library or the program that holds an address.
pub fn file_of(address: usize) -> Option<std::path::PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: on success `dladdr` fills the structure, with a C string that lasts.
    let name = unsafe {
        let mut found = std::mem::zeroed();
        (libc::dladdr(address as _, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))?
    };
    Some(std::ffi::OsStr::from_bytes(name.to_bytes()).into())
}

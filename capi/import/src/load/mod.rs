//! Loads plug-ins. None is ever unloaded.
//!
//! Most C providers call back into `libfabric.so.1`. A Rust program is not that library, so it
//! loads Weft's first: left to itself, the dynamic loader would bring in whichever it finds.

mod search;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use elf::ElfStream;
use elf::endian::NativeEndian;
use libloading::os::unix::{Library, RTLD_NOW};
use weft_abi::fi_provider;
use weft_api::{Errno, Origin, RegistryBuilder, Result, settings};

use crate::core::{CORE_FILE, Core, file_of};
use crate::fabric::OPEN_FABRICS;
use crate::lock;
use crate::plugin::Plugin;

/// By this section of its file, a `libfabric.so.1` is known to be ours without loading it.
#[used]
#[unsafe(link_section = ".weft_core")]
static MARK: u8 = 1;

static CLEANUPS: Mutex<Vec<unsafe extern "C" fn()>> = Mutex::new(Vec::new());

/// Runs after the application's own exit handlers, which may still close fabrics.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = clean_up;

extern "C" fn clean_up() {
    if OPEN_FABRICS.load(Ordering::Relaxed) == 0 {
        // SAFETY: each is a plug-in's own, which is called once and last.
        lock(&CLEANUPS).drain(..).rev().for_each(|cleanup| unsafe { cleanup() });
    }
}

/// Adds every plug-in that can be found. One that cannot be used is skipped with a warning.
pub fn load(registry: &mut RegistryBuilder) {
    settings::declare([search::PATH.definition()]);
    // A linker keeps only the parts of an archive that something refers to.
    std::hint::black_box((&AT_EXIT, &MARK));
    let own_file = file_of(AT_EXIT as usize).unwrap_or_default();
    // Under another name the library is known by its soname. Asking so makes its symbols global.
    let has_usual_name = own_file
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libfabric.so"));
    let is_core = has_usual_name
        || Core::loaded().and_then(|core| core.file()).is_some_and(|file| file == own_file);
    let directory = if is_core { own_file.parent().map(Path::to_owned) } else { beside_program() };
    let directory = directory.unwrap_or_default();

    let files = search::files(&directory);
    if files.is_empty() {
        return;
    }
    let core = if is_core {
        Core::open(&own_file, libc::RTLD_NOLOAD).map(drop)
    } else {
        // Its plug-ins start now, so that none starts a second time while it is in use here.
        find_core(&directory).map(|core| core.copy_settings())
    };
    let (owner, mut seen) = (is_core || core.is_err(), Vec::new());
    for (file, origin) in files {
        let real = fs::canonicalize(&file).unwrap_or_else(|_| file.clone());
        if seen.contains(&real) {
            continue;
        }
        seen.push(real);
        match add(registry, &file, origin, &core, owner) {
            Ok(()) => tracing::info!("loaded the plug-in {file:?}"),
            // The core has warned of it, or the provider has no device here.
            Err(error) if !owner || error.errno() == Errno::ENODATA => {
                tracing::info!("the plug-in {file:?} is skipped: {error}");
            }
            Err(error) => tracing::warn!("the plug-in {file:?} is skipped: {error}"),
        }
    }
}

/// `PREFIX/lib`, for a program in `PREFIX/bin`.
fn beside_program() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib"))
}

fn find_core(directory: &Path) -> Result<Core> {
    let is_ours = |file: &PathBuf| {
        let library = File::open(file).ok().map(ElfStream::<NativeEndian, _>::open_stream);
        library
            .and_then(Result::ok)
            .is_some_and(|mut it| matches!(it.section_header_by_name(".weft_core"), Ok(Some(_))))
    };
    if let Some(core) = Core::loaded() {
        let file = core.file().unwrap_or_default();
        let foreign = || {
            Errno::ENOSYS.because(format!("the process has loaded {file:?}, which is not Weft's"))
        };
        return is_ours(&file).then_some(core).ok_or_else(foreign);
    }
    let places = [directory.to_owned()]
        .into_iter()
        .chain(search::loader_directories())
        .chain(["/usr/local/lib".into()]);
    let missing =
        || Errno::ENOSYS.because(format!("Weft's is not in {directory:?} or on LD_LIBRARY_PATH"));
    Core::open(&places.map(|place| place.join(CORE_FILE)).find(is_ours).ok_or_else(missing)?, 0)
}

/// Checks a file without running any of it, and tells whether it calls back into a core.
fn inspect(file: &Path) -> Result<bool> {
    let unreadable = |cause: elf::ParseError| {
        Errno::EINVAL.because(format!("it is no shared library ({cause})"))
    };
    let mut library =
        ElfStream::<NativeEndian, _>::open_stream(File::open(file)?).map_err(unreadable)?;
    let (mut starts, mut calls_back) = (false, false);
    if let Some((symbols, names)) = library.dynamic_symbol_table().map_err(unreadable)? {
        for symbol in symbols {
            let name = names.get(symbol.st_name as usize).unwrap_or_default();
            starts |= !symbol.is_undefined() && name == "fi_prov_ini";
            calls_back |= symbol.is_undefined() && name.starts_with("fi_");
        }
    }
    if starts {
        Ok(calls_back)
    } else {
        Err(Errno::EINVAL.because("it has no function fi_prov_ini"))
    }
}

/// The `owner` of a plug-in is the one that cleans it up.
fn add(
    registry: &mut RegistryBuilder,
    file: &Path,
    origin: Origin,
    core: &Result<()>,
    owner: bool,
) -> Result<()> {
    if inspect(file)? {
        core.clone().map_err(|error| error.during(format!("it needs {CORE_FILE}")))?;
    }
    let failed = |cause: libloading::Error| Errno::ENOSYS.because(cause.to_string());
    // SAFETY: the user or the installation has chosen this library, and the convention gives its
    // functions these types.
    let plugin = unsafe {
        let library = Library::open(Some(file), RTLD_NOW | libc::RTLD_NODELETE).map_err(failed)?;
        let provider = library
            .get::<unsafe extern "C" fn() -> *mut fi_provider>(b"fi_prov_ini")
            .map_err(failed)?();
        let composite =
            library.get::<extern "C" fn() -> bool>(b"weft_is_composite").is_ok_and(|ask| ask());
        library.get(b"weft_exit_with").into_iter().for_each(|it| weft_runtime::plugins::adopt(*it));
        lock(&CLEANUPS).extend(provider.as_ref().filter(|_| owner).and_then(|it| it.cleanup));
        Arc::new(Plugin::new(provider, composite)?)
    };
    if plugin.is_hook() {
        registry.hook(plugin);
        return Ok(());
    }
    registry.loaded(plugin, origin)
}

//! Which files to load.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use weft_api::Origin;
use weft_api::settings::Setting;

pub static PATH: Setting<String> = Setting::new(
    "FI_PROVIDER_PATH",
    "",
    "The directories of plug-ins, with colons between. +FILE names one that beats all others of \
     its name. After a leading @, the first one found wins, not the newest.",
);

/// The providers and hooks that are looked for wherever the dynamic loader looks.
const KNOWN: &str = "cxi efa lnx lpp mrail opx psm2 psm3 rxd rxm shm sm2 sockets tcp ucx udp usnic \
                     verbs hook_debug hook_dmabuf_peer_mem hook_hmem hook_monitor hook_noop \
                     hook_perf hook_profile hook_trace";

/// The files in the order of discovery. `library_directory` is where the core is installed.
pub fn files(library_directory: &Path) -> Vec<(PathBuf, Origin)> {
    // SAFETY: `getauxval` has no precondition.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let standard = library_directory.join("libfabric");
    if std::env::var_os(PATH.name()).is_some() && !privileged {
        return chosen(&PATH.get(), &standard);
    }
    // Each name is looked for in each, and several are missing or are links to another.
    let (mut directories, mut seen) = (loader_directories(), HashSet::new());
    directories.retain(|path| path.metadata().is_ok_and(|it| seen.insert((it.dev(), it.ino()))));
    let known = KNOWN.split(' ').filter_map(|name| {
        let name = format!("lib{name}-fi.so");
        directories.iter().map(|directory| directory.join(&name)).find(|file| file.exists())
    });
    known
        .chain(plugins_in(&standard).unwrap_or_default())
        .map(|file| (file, Origin::Found))
        .collect()
}

fn chosen(setting: &str, standard: &Path) -> Vec<(PathBuf, Origin)> {
    let (list, origin) = match setting.strip_prefix('@') {
        Some(list) => (list, Origin::Ranked),
        None => (setting, Origin::Found),
    };
    let entries = list.split([':', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
    let (preferred, directories): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.starts_with('+'));
    // Without a slash the dynamic loader would search for the name.
    let absolute = |entry: &str| std::path::absolute(entry.trim_start()).unwrap_or(entry.into());
    let mut files: Vec<_> =
        preferred.iter().map(|entry| (absolute(&entry[1..]), Origin::Preferred)).collect();
    if directories.is_empty() {
        files.extend(plugins_in(standard).into_iter().flatten().map(|file| (file, origin)));
    }
    for directory in directories {
        match plugins_in(&absolute(directory)) {
            Ok(found) => files.extend(found.into_iter().map(|file| (file, origin))),
            Err(error) => {
                tracing::warn!("{} names {directory:?}, which is skipped: {error}", PATH.name())
            }
        }
    }
    files
}

fn plugins_in(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let files = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        files.filter(|file| file.as_os_str().as_bytes().ends_with(b"fi.so")).collect();
    files.sort();
    Ok(files)
}

/// `Dl_serpath` of dlinfo(3).
#[repr(C)]
struct SearchPath {
    name: *const c_char,
    flags: c_uint,
}

/// `Dl_serinfo`, up to its list of those.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SearchInfo {
    size: usize,
    count: c_uint,
}

/// Where the dynamic loader looks for the program's libraries, apart from its cache.
pub fn loader_directories() -> Vec<PathBuf> {
    let mut header = SearchInfo::default();
    // SAFETY: the buffer has the size that the first call gave, and starts with that call's
    // answer. The second call puts `count` paths after it.
    unsafe {
        let program = libc::dlopen(std::ptr::null(), libc::RTLD_LAZY);
        if libc::dlinfo(program, libc::RTLD_DI_SERINFOSIZE, (&raw mut header).cast()) != 0 {
            return Vec::new();
        }
        let mut buffer = vec![header; header.size / size_of::<SearchInfo>() + 1];
        let start = buffer.as_mut_ptr();
        if libc::dlinfo(program, libc::RTLD_DI_SERINFO, start.cast()) != 0 {
            return Vec::new();
        }
        let paths =
            std::slice::from_raw_parts(start.add(1).cast::<SearchPath>(), header.count as usize);
        paths
            .iter()
            .map(|path| OsStr::from_bytes(CStr::from_ptr(path.name).to_bytes()).into())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_gives_preferred_files_first_and_falls_back_on_the_standard_directory() {
        let root = std::env::temp_dir().join(format!("weft-search-{}", std::process::id()));
        let [one, standard] = ["one", "standard"].map(|name| root.join(name));
        for (directory, file) in [
            (&one, "libb-fi.so"),
            (&one, "liba-fi.so"),
            (&one, "libc.so"),
            (&standard, "libs-fi.so"),
        ] {
            fs::create_dir_all(directory).unwrap();
            fs::write(directory.join(file), "").unwrap();
        }
        let preferred = (PathBuf::from("/x/libp-fi.so"), Origin::Preferred);
        let [a, b] = ["liba-fi.so", "libb-fi.so"].map(|name| (one.join(name), Origin::Ranked));
        let typed = format!("@ {} :: + /x/libp-fi.so\r\n", one.display());
        assert_eq!(chosen(&typed, &standard), [preferred.clone(), a, b]);
        let usual = (standard.join("libs-fi.so"), Origin::Found);
        assert_eq!(chosen("+/x/libp-fi.so", &standard), [preferred, usual.clone()]);
        assert_eq!(chosen("", &standard), [usual]);
        fs::remove_dir_all(root).unwrap();
    }
}

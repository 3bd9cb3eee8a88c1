//! The key of programs that set none: the contents of `FI_AUTH_KEY_FILE`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use weft_api::settings::Setting;
use weft_api::{Errno, Result};

/// Where programs that set no key get one.
pub static KEY_FILE: Setting<Option<PathBuf>> = Setting::new(
    "FI_AUTH_KEY_FILE",
    "",
    "A file with the key that peers must prove they hold, for programs that set no auth_key.",
);

/// The longest key file, in bytes.
pub const KEY_FILE_LIMIT: usize = 4096;

/// A file that cannot be used is an error: going on without it would let everyone in.
pub fn configured_secret() -> Result<Option<Vec<u8>>> {
    let Some(path) = KEY_FILE.get() else { return Ok(None) };
    read(&path)
        .map(Some)
        .map_err(|error| error.during(format_args!("{} {path:?}", KEY_FILE.name())))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    if file.metadata()?.permissions().mode() & 0o004 != 0 {
        tracing::warn!("every user can read the key file {path:?}");
    }
    let mut contents = Vec::new();
    file.take(KEY_FILE_LIMIT as u64 + 1).read_to_end(&mut contents)?;
    secret_in(&contents).map(Vec::from)
}

/// Leaves out what editors put around text.
fn secret_in(contents: &[u8]) -> Result<&[u8]> {
    if contents.len() > KEY_FILE_LIMIT {
        return Err(Errno::EINVAL.because(format!("it has more than {KEY_FILE_LIMIT} bytes")));
    }
    match contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents).trim_ascii() {
        [] => Err(Errno::EINVAL.because("it holds no key")),
        secret => Ok(secret),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_same_however_it_was_saved() {
        for saved in ["open sesame", "open sesame\n", " open sesame\r\n", "\u{feff}open sesame\n\n"]
        {
            assert_eq!(secret_in(saved.as_bytes()).unwrap(), b"open sesame");
        }
    }

    #[test]
    fn unusable_files_are_errors() {
        let reason = |path: &str| read(Path::new(path)).unwrap_err().to_string();
        assert!(reason("/dev/null").contains("holds no key"));
        assert!(reason("/dev/zero").contains("more than 4096 bytes"));
        assert!(reason("/no/such/key").contains("ENOENT"));
    }
}

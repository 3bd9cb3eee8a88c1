//! Where hooks write: the log, or a file of their own.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use weft_api::logging::{self, Level, Record, Subsystem};
use weft_api::{Error, Result};

/// Logs a line whatever `FI_LOG_LEVEL` says, since choosing a hook is asking for its lines.
pub fn log(hook: &str, level: Level, function: &str, message: &str) {
    let subsystem = Subsystem::Core;
    logging::emit(&Record { provider: hook, level, subsystem, function, line: 0, message });
}

/// Creates `STEM.HOST.PID.N.EXTENSION` with the first free `N`, so that nothing is overwritten.
pub fn create(directory: &Path, stem: &str, extension: &str) -> Result<(File, PathBuf)> {
    let failed = |cause| Error::from(cause).during(format!("creating a file in {directory:?}"));
    fs::create_dir_all(directory).map_err(failed)?;
    let host = rustix::system::uname().nodename().to_string_lossy().replace('/', "_");
    let mut number = 0u32;
    loop {
        let name = format!("{stem}.{host}.{}.{number}.{extension}", std::process::id());
        let path = directory.join(name);
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            outcome => return Ok((outcome.map_err(failed)?, path)),
        }
    }
}

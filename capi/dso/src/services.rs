//! Logging and settings, through the core.

use std::ffi::{CString, c_int};
use std::sync::Arc;

use libloading::os::unix::{Library, RTLD_NOW};
use weft_api::logging::{self, Level, Record, Sink, Subsystem};
use weft_api::settings::Definition;
use weft_import::{Core, file_of};

use crate::monitor;

/// `provider` is the address of this plug-in's `fi_provider`.
pub fn connect(core: Option<Core>, provider: usize, settings: &[Definition]) {
    // libfabric unloads plug-ins, but our threads and exit handlers would outlive that.
    if let Some(file) = file_of((connect as *const ()).addr()) {
        // SAFETY: the library is this one, and is loaded already.
        drop(unsafe {
            Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)
        });
    }
    if let Some(core) = core {
        logging::set_sink(Some(Arc::new(CoreLog { core, provider })));
        settings.iter().for_each(|setting| declare(&core, setting));
        monitor::share(&core);
    }
    logging::install();
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Lists a setting in `fi_getparams`. Its value is read here, from the environment: the core
/// would know only four types, and neither units nor lists.
fn declare(core: &Core, setting: &Definition) {
    let Some(name) = setting.name.strip_prefix("FI_").map(c_text) else { return };
    let help = c_text(&match setting.default.as_str() {
        "" => setting.help.clone(),
        default => format!("{} (default: {default})", setting.help),
    });
    // SAFETY: the format takes one string. A name that the core has already is refused, harmlessly.
    unsafe {
        (core.param_define)(
            std::ptr::null(),
            name.as_ptr(),
            setting.kind as _,
            c"%s".as_ptr(),
            help.as_ptr(),
        )
    };
}

struct CoreLog {
    core: Core,
    provider: usize,
}

impl Sink for CoreLog {
    fn enabled(&self, _: &str, level: Level, subsystem: Subsystem, _: bool) -> bool {
        // SAFETY: the description lasts as long as the process.
        unsafe { (self.core.log_enabled)(self.provider as _, level as _, subsystem as _) != 0 }
    }

    fn write(&self, record: &Record<'_>) {
        let (function, message) = (c_text(record.function), c_text(record.message.trim_end()));
        let (level, subsystem, line) =
            (record.level as _, record.subsystem as _, record.line as c_int);
        let (function, format) = (function.as_ptr(), c"%s\n".as_ptr());
        // SAFETY: as above, and the format takes one string.
        unsafe {
            (self.core.log)(
                self.provider as _,
                level,
                subsystem,
                function,
                line,
                format,
                message.as_ptr(),
            )
        }
    }
}

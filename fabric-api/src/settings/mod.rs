//! Settings, read from `FI_*` environment variables.
//!
//! Each is a static that knows its name, type, default and meaning. A bad value draws one warning
//! and counts as unset.

mod catalog;
mod ignored;
mod memory;
mod value;

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::LazyLock;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

pub use catalog::{Definition, Reading, all, declare, define, read, variable, warn_of_slips};
pub use ignored::ignored;
pub use value::{Kind, Value};

use crate::{AddressFormat, Errno, Error, Result};

/// Which providers discovery may use.
pub static PROVIDER: Setting<Vec<String>> = Setting::new(
    "FI_PROVIDER",
    "",
    "The providers to use, such as tcp,shm or tcp;ofi_rxm. After a leading ^, those not to use.",
);

/// Which format of address an application's offers must have.
pub static ADDR_FORMAT: Setting<Option<AddressFormat>> = Setting::new(
    "FI_ADDR_FORMAT",
    "",
    "Keep only the offers with this format of address, such as FI_SOCKADDR_IN or FI_SOCKADDR_IN6.",
);

/// Which hooks wrap each fabric.
pub static HOOK: Setting<Vec<String>> =
    Setting::new("FI_HOOK", "", "The hooks to put around every provider, innermost first.");

/// How long a peer may be unreachable; see [`peer_timeout`].
pub static PEER_TIMEOUT: Setting<Duration> = Setting::new(
    "FI_PEER_TIMEOUT",
    "120",
    "How many seconds a peer may be unreachable before its operations fail; 0 for never.",
);

/// How long a peer may be unreachable, or `None` for ever.
pub fn peer_timeout() -> Option<Duration> {
    Some(PEER_TIMEOUT.get()).filter(|timeout| !timeout.is_zero())
}

/// The budget of unexpected messages; see [`unexpected_memory`].
pub static UNEXPECTED_MEMORY: Setting<Option<usize>> = Setting::new(
    "FI_UNEXPECTED_MEMORY",
    "",
    "The bytes of unexpected messages that an endpoint keeps, with one message for each 256. If \
     unset, 1/32 of the memory of the host or the control group, and at least 256m.",
)
.within(1 << 20, 1 << 46);

/// The bytes of unexpected messages that an endpoint keeps before its senders must wait.
pub fn unexpected_memory() -> usize {
    static DEFAULT: LazyLock<usize> = LazyLock::new(|| (memory::available() / 32).max(256 << 20));
    UNEXPECTED_MEMORY.get().unwrap_or_else(|| *DEFAULT)
}

/// Whether `fi_top` is answered.
pub static INSPECT: Setting<bool> = Setting::new(
    "FI_INSPECT",
    "yes",
    "Whether the process tells fi_top of its endpoints, when the same user or root asks.",
);

/// Whether removing an address ends the links to it.
pub static AV_REMOVE_CLEANUP: Setting<bool> = Setting::new(
    "FI_AV_REMOVE_CLEANUP",
    "no",
    "Whether fi_av_remove closes the connections to that peer, once their operations have ended.",
);

type Source = Box<dyn Fn(&str) -> Option<String> + Send + Sync>;

static SOURCE: OnceLock<Source> = OnceLock::new();

/// Takes values from `source`, which is given each variable's name, instead of the environment.
/// A plug-in uses this to ask its core. Only the first call counts.
pub fn set_source(source: impl Fn(&str) -> Option<String> + Send + Sync + 'static) {
    SOURCE.get_or_init(|| Box::new(source));
}

/// A variable's text without the spaces and quotes around it, unless that leaves nothing.
fn text_of(variable: &str) -> Option<String> {
    let raw = match SOURCE.get() {
        Some(source) => source(variable)?,
        None => std::env::var_os(variable)?.to_string_lossy().into_owned(),
    };
    Some(value::tidy(&raw).to_owned()).filter(|text| !text.is_empty())
}

/// Warns about a variable, unless that has been done.
pub(crate) fn warn_once(variable: &str, complaint: &str) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = WARNED.lock().unwrap_or_else(PoisonError::into_inner).insert(variable.to_owned());
    if is_new {
        tracing::warn!("{complaint}");
    }
}

/// One environment variable, declared as a `static`. A bad value draws a warning and counts as unset.
///
/// `T` is an integer, `f64`, `bool`, `Duration`, `String`, `PathBuf` or `Vec<String>`, or an
/// `Option` of one of those.
pub struct Setting<T> {
    name: &'static str,
    default: &'static str,
    help: &'static str,
    bounds: Option<(u64, u64)>,
    choices: &'static [&'static str],
    value: PhantomData<fn() -> T>,
}

impl<T: Value> Setting<T> {
    /// A setting whose default is written as a user would type it.
    pub const fn new(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self { name, default, help, bounds: None, choices: &[], value: PhantomData }
    }

    /// Accepts only numbers from `least` to `most`.
    pub const fn within(mut self, least: u64, most: u64) -> Self {
        self.bounds = Some((least, most));
        self
    }

    /// Accepts only these words, in any letter case, and gives them as spelled here.
    pub const fn one_of(mut self, choices: &'static [&'static str]) -> Self {
        self.choices = choices;
        self
    }

    /// The variable's name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The present value.
    ///
    /// # Panics
    /// If the default is needed and is not a value of the setting's type.
    pub fn get(&self) -> T {
        self.given().unwrap_or_else(|| {
            T::parse(self.default).unwrap_or_else(|| panic!("{} has a bad default", self.name))
        })
    }

    /// The value that the user gave, if it is a good one.
    pub fn given(&self) -> Option<T> {
        self.read()?.inspect_err(|complaint| warn_once(self.name, complaint)).ok()
    }

    fn read(&self) -> Option<Result<T, String>> {
        let complaint =
            |error: Error| format!("{}; it is ignored", error.reason().unwrap_or_default());
        Some(self.parse(&text_of(self.name)?).map_err(complaint))
    }

    /// What the setting would be if its variable held `text`.
    pub fn parse(&self, text: &str) -> Result<T> {
        let text = value::tidy(text);
        let spelled = match self.choices {
            [] => Some(text),
            choices => choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text)),
        };
        let in_bounds = |value: &T| match (self.bounds, value.magnitude()) {
            (Some((least, most)), Some(number)) => (least.into()..=most.into()).contains(&number),
            _ => true,
        };
        spelled.and_then(value::parse_variable).filter(in_bounds).ok_or_else(|| {
            Errno::EINVAL.because(format!("{}={text:?} is not {}", self.name, self.expected()))
        })
    }

    fn expected(&self) -> String {
        match (self.choices, self.bounds) {
            ([], None) => T::EXPECTED.to_owned(),
            ([], Some((least, most))) => format!("{} from {least} to {most}", T::EXPECTED),
            (choices, _) => format!("one of {}", choices.join(", ")),
        }
    }

    /// The setting's entry in `fi_getparams` and in the manual.
    pub fn definition(&self) -> Definition {
        debug_assert!(T::parse(self.default).is_some(), "{} has a bad default", self.name);
        Definition {
            name: self.name.to_owned(),
            kind: T::KIND,
            expected: self.expected(),
            default: self.default.to_owned(),
            help: self.help.to_owned(),
            complaint: self.read().and_then(Result::err),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_and_choices_are_named_in_the_error() {
        let port = Setting::<u16>::new("FI_X_PORT", "1", "").within(1, 99);
        assert_eq!(port.parse(" 99\r\n"), Ok(99));
        let reason = "FI_X_PORT=\"100\" is not a whole number from 1 to 99";
        assert_eq!(port.parse("100").unwrap_err().reason(), Some(reason));

        let format = Setting::<String>::new("FI_X_FORMAT", "table", "").one_of(&["table", "json"]);
        assert_eq!(format.parse("'JSON'").as_deref(), Ok("json"));
        assert!(format.parse("xml").unwrap_err().to_string().contains("one of table, json"));
        assert_eq!(format.get(), "table");
    }

    #[test]
    fn a_size_of_minus_one_is_no_limit() {
        let size = || Setting::<Option<usize>>::new("FI_X_SIZE", "", "");
        assert_eq!(size().parse(" -1\n"), Ok(Some(usize::MAX)));
        assert!(size().parse("-2").is_err() && size().within(1, 99).parse("-1").is_err());
        assert_eq!(Setting::<i32>::new("FI_X_INDEX", "0", "").parse("-1"), Ok(-1));
    }
}

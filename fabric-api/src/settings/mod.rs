//! Settings, read from `FI_*` environment variables.
//!
//! Each is a static that knows its name, type, default and meaning. A bad value draws one warning
//! and counts as unset.

mod catalog;
mod ignored;
mod value;

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use catalog::{Definition, Reading, all, declare, define, read, variable, warn_of_slips};
pub use ignored::ignored;
pub use value::{Kind, Value};

use crate::{Errno, Result};

/// Which providers discovery may use.
pub static PROVIDER: Setting<Vec<String>> = Setting::new(
    "FI_PROVIDER",
    "",
    "The providers to use, such as tcp,shm or tcp;ofi_rxm. After a leading ^, those not to use.",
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

/// One setting.
pub struct Setting<T> {
    name: &'static str,
    default: &'static str,
    help: &'static str,
    bounds: Option<(u64, u64)>,
    choices: &'static [&'static str],
    warned: AtomicBool,
    value: PhantomData<fn() -> T>,
}

impl<T: Value> Setting<T> {
    /// A setting whose default is written as a user would type it.
    pub const fn new(name: &'static str, default: &'static str, help: &'static str) -> Self {
        let warned = AtomicBool::new(false);
        Self { name, default, help, bounds: None, choices: &[], warned, value: PhantomData }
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
        self.parse(&text_of(self.name)?)
            .inspect_err(|error| {
                if !self.warned.swap(true, Ordering::Relaxed) {
                    tracing::warn!("{}; it is ignored", error.reason().unwrap_or_default());
                }
            })
            .ok()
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
        spelled.and_then(T::parse).filter(in_bounds).ok_or_else(|| {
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
}

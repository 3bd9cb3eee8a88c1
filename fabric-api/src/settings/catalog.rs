//! The list of every setting in this process: `fi_param_define`, `fi_param_get`, `fi_getparams`.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::{
    ADDR_FORMAT, AV_REMOVE_CLEANUP, HOOK, INSPECT, Kind, PEER_TIMEOUT, PROVIDER, UNEXPECTED_MEMORY,
    Value, ignored, text_of,
};
use crate::{Errno, Result, logging};

/// What there is to know about a setting.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Definition {
    /// The environment variable.
    pub name: String,
    /// The nearest C type.
    #[doc(hidden)]
    pub kind: Kind,
    /// What a good value looks like.
    pub expected: String,
    /// The default as a user would type it; empty for none.
    pub default: String,
    /// What it does.
    pub help: String,
    /// What was wrong with its value when it was declared.
    #[serde(skip)]
    pub(super) complaint: Option<String>,
}

impl Definition {
    /// What the variable holds, if it is set.
    pub fn value(&self) -> Option<String> {
        text_of(&self.name)
    }
}

/// A value of the type that its definition gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Text.
    String(String),
    /// An `int`.
    Int(i32),
    /// Yes or no.
    Bool(bool),
    /// A `size_t`.
    Size(usize),
}

fn catalog() -> MutexGuard<'static, Vec<Definition>> {
    static CATALOG: LazyLock<Mutex<Vec<Definition>>> = LazyLock::new(|| {
        let discovery = [PROVIDER.definition(), ADDR_FORMAT.definition(), HOOK.definition()];
        let transfers = [
            PEER_TIMEOUT.definition(),
            UNEXPECTED_MEMORY.definition(),
            AV_REMOVE_CLEANUP.definition(),
            INSPECT.definition(),
        ];
        Mutex::new(discovery.into_iter().chain(transfers).chain(logging::settings()).collect())
    });
    CATALOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every setting that has been declared, in that order.
pub fn all() -> Vec<Definition> {
    catalog().clone()
}

/// Adds settings to the list. A name that is there already keeps its first definition.
pub fn declare(definitions: impl IntoIterator<Item = Definition>) {
    let mut catalog = catalog();
    for definition in definitions {
        if catalog.iter().all(|known| known.name != definition.name) {
            catalog.push(definition);
        }
    }
}

/// The variable behind a provider's parameter, or behind one of the core's.
pub fn variable(provider: Option<&str>, parameter: &str) -> String {
    let prefix = provider.map(|name| format!("{name}_")).unwrap_or_default();
    format!("FI_{prefix}{parameter}").to_ascii_uppercase()
}

/// Declares a C provider's parameter.
pub fn define(provider: Option<&str>, parameter: &str, kind: Kind, help: &str) -> Result<()> {
    let name = variable(provider, parameter);
    if parameter.is_empty() || help.is_empty() {
        return Err(Errno::EINVAL.because(format!("{name:?} needs a name and a help text")));
    }
    let expected = match kind {
        Kind::String => String::EXPECTED,
        Kind::Int => i32::EXPECTED,
        Kind::Bool => bool::EXPECTED,
        Kind::Size => usize::EXPECTED,
    };
    let (expected, help) = (expected.to_owned(), help.to_owned());
    declare([Definition { name, kind, expected, default: String::new(), help, complaint: None }]);
    Ok(())
}

/// A declared variable's value: `ENOENT` if it is not declared, `ENODATA` if it is not set, and
/// `EINVAL`, with a warning, if its value is bad.
pub fn read(variable: &str) -> Result<Reading> {
    let known = catalog().iter().find(|known| known.name == variable).cloned();
    let known = known.ok_or_else(|| Errno::ENOENT.because(format!("{variable} is not defined")))?;
    let text = known.value().ok_or(Errno::ENODATA)?;
    let reading = match known.kind {
        Kind::String => Value::parse(&text).map(Reading::String),
        Kind::Int => Value::parse(&text).map(Reading::Int),
        Kind::Bool => Value::parse(&text).map(Reading::Bool),
        Kind::Size => super::value::parse_variable(&text).map(Reading::Size),
    };
    reading.ok_or_else(|| {
        let reason = format!("{variable}={text:?} is not {}", known.expected);
        tracing::warn!("{reason}; it is ignored");
        Errno::EINVAL.because(reason)
    })
}

/// The declared name that `given` is one slip away from, unless it is a real name itself.
fn intended<'a>(given: &str, declared: &'a [String]) -> Option<&'a String> {
    if declared.iter().any(|name| name == given) || ignored().any(|name| name == given) {
        return None;
    }
    let upper = given.to_ascii_uppercase();
    let distances = declared.iter().map(|name| (strsim::osa_distance(&upper, name), name));
    let near = distances.min().filter(|&(distance, _)| distance <= 1).map(|(_, name)| name);
    near.or_else(|| declared.iter().find(|name| name.replacen("_OFI_", "_", 1) == upper))
}

/// Warns of each bad value, and of each variable whose name nearly is a setting's.
pub fn warn_of_slips() {
    const LONGEST_NAME: usize = 100;
    let declared: Vec<String> = catalog().iter().map(|known| known.name.clone()).collect();
    let complaint = |known: &Definition| Some((known.name.clone(), known.complaint.clone()?));
    let complaints: Vec<_> = catalog().iter().filter_map(complaint).collect();
    complaints.iter().for_each(|(name, complaint)| super::warn_once(name, complaint));
    for (given, _) in std::env::vars_os() {
        let given = given.to_string_lossy();
        let ours = given.get(..2).is_some_and(|start| start.eq_ignore_ascii_case("FI"));
        if !ours || given.len() > LONGEST_NAME || declared.iter().any(|name| *name == given) {
            continue;
        }
        match intended(&given, &declared) {
            Some(name) => tracing::warn!("{given:?} is not a setting; did you mean {name}?"),
            None if given.starts_with("FI_") => tracing::info!("{given:?} has no effect here"),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slip_is_noticed_and_real_names_are_not() {
        let declared = ["FI_PROVIDER", "FI_TCP_TX_SIZE", "FI_OFI_RXM_X"].map(str::to_owned);
        for slip in ["FI_PROVIDERS", "FI_PROVDIER", "fi_provider", "FIPROVIDER"] {
            assert_eq!(intended(slip, &declared), Some(&declared[0]), "{slip}");
        }
        assert_eq!(intended("FI_RXM_X", &declared), Some(&declared[2]));
        for other in ["FI_PROVIDER", "FI_TCP_RX_SIZE", "FI_PSM3_UUID", "FILE"] {
            assert_eq!(intended(other, &declared), None, "{other}");
        }
    }

    #[test]
    fn a_parameter_is_unknown_then_unset() {
        let name = variable(Some("probe"), "depth");
        assert_eq!(name, "FI_PROBE_DEPTH");
        assert_eq!(read(&name).unwrap_err().errno(), Errno::ENOENT);
        define(Some("probe"), "depth", Kind::Int, "How deep.").unwrap();
        assert_eq!(read(&name).unwrap_err().errno(), Errno::ENODATA);
        assert!(all().iter().any(|known| known.name == name && known.help == "How deep."));
    }
}

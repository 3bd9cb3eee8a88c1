//! Log lines in libfabric's format, chosen by `FI_LOG_LEVEL`, `FI_LOG_PROV` and `FI_LOG_SUBSYS`.
//!
//! Weft's code logs through `tracing`. A Rust application gets those events in its own subscriber;
//! the C library, plug-ins and tools call [`install`] to have them printed, or passed to a [`Sink`].

mod subscriber;

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use crate::settings::{Definition, Setting};

static LEVEL: Setting<String> = Setting::new("FI_LOG_LEVEL", "warn", "How much to log.")
    .one_of(&["off", "warn", "trace", "info", "debug"]);
static PROVIDERS: Setting<Vec<String>> = Setting::new(
    "FI_LOG_PROV",
    "",
    "The providers to log, core among them. After a leading ^, those not to log.",
);
static SUBSYSTEMS: Setting<Vec<String>> = Setting::new(
    "FI_LOG_SUBSYS",
    "",
    "The subsystems to log: core, fabric, domain, ep_ctrl, ep_data, av, cq, eq, mr, cntr. \
     After a leading ^, those not to log.",
);
static INTERVAL: Setting<u32> = Setting::new(
    "FI_LOG_INTERVAL",
    "2000",
    "The milliseconds between repeats of a C provider's rate-limited message.",
);

pub(crate) fn settings() -> [Definition; 4] {
    [LEVEL.definition(), PROVIDERS.definition(), SUBSYSTEMS.definition(), INTERVAL.definition()]
}

macro_rules! numbered {
    ($(#[$doc:meta])* $type:ident { $($variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl $type {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// The value of a C number, which `as u32` gives back.
            pub fn from_raw(number: u32) -> Option<Self> {
                Self::ALL.get(number as usize).copied()
            }

            /// The value of a name in any letter case.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.name().eq_ignore_ascii_case(name))
            }

            /// The name in settings and in log lines.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

numbered! {
    /// How much a line matters, in libfabric's order: each level includes those before it.
    Level { Warn "warn", Trace "trace", Info "info", Debug "debug", }
}

numbered! {
    /// The part of the library that a line is about.
    Subsystem {
        Core "core", Fabric "fabric", Domain "domain", EpCtrl "ep_ctrl", EpData "ep_data",
        Av "av", Cq "cq", Eq "eq", Mr "mr", Cntr "cntr",
    }
}

/// One line of the log. It displays in libfabric's format, without a line end.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The provider's name, or `core`.
    pub provider: &'a str,
    /// How much it matters.
    pub level: Level,
    /// What it is about.
    pub subsystem: Subsystem,
    /// The C function or Rust module that wrote it.
    pub function: &'a str,
    /// The line in that source file.
    pub line: u32,
    /// What happened.
    pub message: &'a str,
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { provider, level, subsystem, function, line, message } = self;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (process, level, subsystem) = (std::process::id(), level.name(), subsystem.name());
        write!(f, "libfabric:{process}:{time}::{provider}:{subsystem}:{function}():{line}")?;
        write!(f, "<{level}> ")?;
        // A message may quote a peer or a user, who must not forge a line or drive the terminal.
        message.trim_end().chars().try_for_each(|letter| match letter {
            '\n' => f.write_str("\n    "),
            '\t' => f.write_char(letter),
            _ if letter.is_control() => write!(f, "{}", letter.escape_default()),
            _ => f.write_char(letter),
        })
    }
}

/// Where lines go instead of standard error: `fi_import_log`, or a plug-in's core.
pub trait Sink: Send + Sync {
    /// Whether it wants such lines; `chosen` is what the `FI_LOG_*` settings say.
    fn enabled(&self, _provider: &str, _level: Level, _subsystem: Subsystem, chosen: bool) -> bool {
        chosen
    }

    /// Takes a line.
    fn write(&self, record: &Record<'_>);
}

static SINK: RwLock<Option<Arc<dyn Sink>>> = RwLock::new(None);
static INSTALLED: AtomicBool = AtomicBool::new(false);

fn sink() -> Option<Arc<dyn Sink>> {
    SINK.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Sends lines to `sink`, or with `None` to standard error again. Returns the sink before.
pub fn set_sink(sink: Option<Arc<dyn Sink>>) -> Option<Arc<dyn Sink>> {
    let old = std::mem::replace(&mut *SINK.write().unwrap_or_else(PoisonError::into_inner), sink);
    tracing::callsite::rebuild_interest_cache();
    old
}

/// Makes this module the subscriber of Weft's `tracing` events, unless the process has one.
pub fn install() {
    // Read first: a bad value's warning must not come back into the filter while it is being made.
    LazyLock::force(&FILTER);
    if tracing::subscriber::set_global_default(subscriber::Lines).is_ok() {
        INSTALLED.store(true, Ordering::Release);
        if let Some(Err(error)) = LEVEL.definition().value().map(|text| LEVEL.parse(&text)) {
            tracing::warn!("{}; it is ignored", error.reason().unwrap_or_default());
        }
        for name in &FILTER.subsystems.names {
            if Subsystem::from_name(name).is_none() {
                tracing::warn!("{} names {name:?}, which is no subsystem", SUBSYSTEMS.name());
            }
        }
    }
}

/// A list of names, or with a leading `^` of all other names. An empty one admits everything.
struct Choice {
    names: Vec<String>,
    excludes: bool,
}

impl Choice {
    fn new(names: &[String]) -> Self {
        let excludes = names.first().is_none_or(|first| first.starts_with('^'));
        let names = names.iter().map(|name| name.trim_start_matches('^').trim().to_owned());
        Self { names: names.collect(), excludes }
    }

    fn admits(&self, name: &str) -> bool {
        let short = name.strip_prefix("ofi_").unwrap_or(name);
        let listed = |item: &String| [name, short].iter().any(|n| item.eq_ignore_ascii_case(n));
        self.names.iter().any(listed) != self.excludes
    }
}

struct Filter {
    level: Option<Level>,
    providers: Choice,
    subsystems: Choice,
}

static FILTER: LazyLock<Filter> = LazyLock::new(|| Filter {
    level: Level::from_name(&LEVEL.get()),
    providers: Choice::new(&PROVIDERS.get()),
    subsystems: Choice::new(&SUBSYSTEMS.get()),
});

/// Whether the `FI_LOG_*` settings choose such lines, whatever the sink says.
pub fn chosen(provider: &str, level: Level, subsystem: Subsystem) -> bool {
    Some(level) <= FILTER.level
        && FILTER.providers.admits(provider)
        && FILTER.subsystems.admits(subsystem.name())
}

/// Whether such lines are wanted: `fi_log_enabled`.
pub fn enabled(provider: &str, level: Level, subsystem: Subsystem) -> bool {
    let chosen = chosen(provider, level, subsystem);
    sink().map_or(chosen, |sink| sink.enabled(provider, level, subsystem, chosen))
}

/// The time between repeats of a rate-limited line: `fi_log_ready`.
pub fn interval() -> Duration {
    Duration::from_millis(INTERVAL.get().into())
}

/// Prints a line on standard error, in one write so that processes do not mix their lines.
pub fn print(record: &Record<'_>) {
    let _ = std::io::stderr().write_all(format!("{record}\n").as_bytes());
}

/// Logs a line that is [`enabled`]: `fi_log`. Without [`install`] it becomes a `tracing` event.
pub fn emit(record: &Record<'_>) {
    let Record { provider, message, .. } = *record;
    match (sink(), INSTALLED.load(Ordering::Acquire), record.level) {
        (Some(sink), ..) => sink.write(record),
        (None, true, _) => print(record),
        (None, false, Level::Warn) => tracing::warn!(provider, "{}", message.trim_end()),
        (None, false, Level::Debug) => tracing::debug!(provider, "{}", message.trim_end()),
        (None, false, _) => tracing::info!(provider, "{}", message.trim_end()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_libfabrics_shape_and_cannot_be_forged() {
        let record = Record {
            provider: "tcp",
            level: Level::Warn,
            subsystem: Subsystem::EpCtrl,
            function: "link",
            line: 7,
            message: "a\x1b[2J\nlibfabric:1\n",
        };
        let line = record.to_string();
        assert!(line.starts_with(&format!("libfabric:{}:", std::process::id())));
        assert!(line.ends_with("::tcp:ep_ctrl:link():7<warn> a\\u{1b}[2J\n    libfabric:1"));
    }

    #[test]
    fn lists_choose_or_exclude() {
        let admitted = |list: &[&str]| {
            let choice = Choice::new(&list.iter().map(|&name| name.into()).collect::<Vec<_>>());
            ["tcp", "ofi_rxm", "core"].map(|name| choice.admits(name))
        };
        assert_eq!(admitted(&[]), [true; 3]);
        assert_eq!(admitted(&["TCP", "rxm"]), [true, true, false]);
        assert_eq!(admitted(&["^ tcp", "core"]), [false, true, false]);
    }
}

//! Turns `tracing` events into log records. An event's module gives its provider and subsystem.

use std::fmt::{self, Write as _};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber, span};

use super::{FILTER, Level, Record, Subsystem, emit, enabled, sink};

pub(super) struct Lines;

fn provider_of(target: &str) -> &'static str {
    match target.split("::").next().unwrap_or_default().trim_start_matches("weft_") {
        "tcp" => "tcp",
        "udp" => "udp",
        "shm" => "shm",
        "lnx" => "lnx",
        "efa" => "efa",
        "verbs" | "ibverbs" => "verbs",
        "rxm" => "ofi_rxm",
        "rxd" => "ofi_rxd",
        "mrail" => "ofi_mrail",
        _ => "core",
    }
}

fn subsystem_of(target: &str) -> Subsystem {
    let by_word = |word: &str| match word {
        "address" | "addresses" | "addressing" => Some(Subsystem::Av),
        "queue" | "completion" | "completions" => Some(Subsystem::Cq),
        "event" | "events" => Some(Subsystem::Eq),
        "counter" | "counters" => Some(Subsystem::Cntr),
        "memory" | "region" | "regions" | "hmem" => Some(Subsystem::Mr),
        "endpoint" => Some(Subsystem::EpCtrl),
        "engine" | "reliable" => Some(Subsystem::EpData),
        _ => Subsystem::from_name(word),
    };
    let otherwise = if provider_of(target) == "core" { Subsystem::Core } else { Subsystem::EpCtrl };
    target.rsplit([':', '_']).find_map(by_word).unwrap_or(otherwise)
}

fn level_of(metadata: &Metadata<'_>) -> Level {
    match *metadata.level() {
        tracing::Level::ERROR | tracing::Level::WARN => Level::Warn,
        tracing::Level::INFO => Level::Info,
        _ => Level::Debug,
    }
}

/// An event's message, and then its other fields.
#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

impl Subscriber for Lines {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        // A sink may change its mind at any time; the settings are read once.
        match sink() {
            Some(_) => Interest::sometimes(),
            None if self.enabled(metadata) => Interest::always(),
            None => Interest::never(),
        }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(match (sink(), FILTER.level) {
            (Some(_), _) | (None, Some(Level::Debug)) => LevelFilter::TRACE,
            (None, Some(Level::Info)) => LevelFilter::INFO,
            (None, Some(_)) => LevelFilter::WARN,
            (None, None) => LevelFilter::OFF,
        })
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let target = metadata.target();
        !metadata.is_span()
            && enabled(provider_of(target), level_of(metadata), subsystem_of(target))
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut text) = (event.metadata(), Text::default());
        event.record(&mut text);
        let target = metadata.target();
        let record = Record {
            provider: provider_of(target),
            level: level_of(metadata),
            subsystem: subsystem_of(target),
            function: target.rsplit("::").next().unwrap_or(target),
            line: metadata.line().unwrap_or(0),
            message: &(text.message + &text.fields),
        };
        // An application's logger may need more than the data path has.
        crate::stack::switched(|| emit(&record));
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_names_its_provider_and_subsystem() {
        let origin = |target| (provider_of(target), subsystem_of(target));
        assert_eq!(origin("weft_rxm::link"), ("ofi_rxm", Subsystem::EpCtrl));
        assert_eq!(origin("weft_engine::region"), ("core", Subsystem::Mr));
        assert_eq!(origin("weft_api::registry"), ("core", Subsystem::Core));
    }
}

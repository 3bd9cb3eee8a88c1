//! The perf hook: calls, bytes, time and latency, by operation and size class.

mod counter;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write as _};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use weft_api::logging::Level;
use weft_api::settings::{Definition, Setting};
use weft_api::{Completion, Errno, Error, FabricAttr, Result};

use self::counter::KernelCounter;
use crate::ledger::Ledger;
use crate::observer::{Call, Kind, Object, Observer, Post, Purpose, Summary};
use crate::{lock, output};

pub const NAME: &str = "ofi_hook_perf";

static FORMAT: Setting<String> =
    Setting::new("FI_OFI_HOOK_PERF_FORMAT", "table", "The form of the perf hook's report.")
        .one_of(&["table", "json"]);
static DIRECTORY: Setting<Option<PathBuf>> = Setting::new(
    "FI_OFI_HOOK_PERF_DIR",
    "",
    "The directory for the perf hook's reports, which otherwise go to standard error.",
);

const PERCENTILES: [(&str, f64); 4] = [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("max", 100.0)];

pub fn settings() -> Vec<Definition> {
    vec![FORMAT.definition(), DIRECTORY.definition(), counter::CHOICE.definition()]
}

pub fn start(attr: &FabricAttr) -> Result<Box<dyn Observer>> {
    let json = FORMAT.get() == "json";
    let create = |path: PathBuf| output::create(&path, "perf", if json { "json" } else { "txt" });
    Ok(Box::new(Perf {
        provider: attr.prov_name.clone().unwrap_or_default(),
        json,
        counter: KernelCounter::chosen(),
        file: DIRECTORY.get().map(create).transpose()?,
        state: Mutex::default(),
    }))
}

struct Perf {
    provider: String,
    json: bool,
    counter: Option<KernelCounter>,
    file: Option<(File, PathBuf)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By name and, for a transfer, the power of two that its length does not exceed.
    rows: BTreeMap<(&'static str, Option<usize>), Row>,
    posted: Ledger<Instant>,
}

#[derive(Default)]
struct Row {
    calls: u64,
    /// Calls that were refused with `FI_EAGAIN`, or that found nothing.
    again: u64,
    errors: u64,
    bytes: u64,
    time: Duration,
    /// What the kernel has counted during the calls.
    events: u64,
    /// Nanoseconds from the call to the reading of its completion.
    latency: Option<Histogram<u64>>,
}

impl State {
    fn transfer(&mut self, summary: &Summary) -> &mut Row {
        let class = summary.len.checked_next_power_of_two().unwrap_or(usize::MAX);
        self.rows.entry((summary.name(), Some(class.max(8)))).or_default()
    }
}

impl Row {
    fn count(&mut self, (time, events): (Duration, u64), errno: Option<Errno>) {
        self.calls += 1;
        self.events += events;
        self.time += time;
        match errno {
            None | Some(Errno::EAVAIL) => {}
            Some(Errno::EAGAIN | Errno::ETIMEDOUT) => self.again += 1,
            Some(_) => self.errors += 1,
        }
    }

    fn time(&mut self, latency: Duration) {
        const DAY: u64 = 86_400_000_000_000;
        let new = || Histogram::new_with_max(DAY, 2).expect("the bounds are valid");
        self.latency.get_or_insert_with(new).saturating_record(latency.as_nanos() as u64);
    }

    fn percentiles(&self) -> Option<[(&'static str, u64); 4]> {
        let latency = self.latency.as_ref()?;
        Some(PERCENTILES.map(|(name, percent)| (name, latency.value_at_percentile(percent))))
    }
}

impl Observer for Perf {
    fn closed(&self, object: Object) {
        if object.posts() {
            lock(&self.state).posted.abandon(object);
        }
    }

    fn post(&self, post: &Post<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let summary = &post.summary;
        let serial = post.reported.then(|| {
            let posted = &mut lock(&self.state).posted;
            posted.make_room(summary).map(|()| posted.enter(*summary, Instant::now()))
        });
        let serial = serial.transpose()?;
        let (outcome, cost) = self.measure(proceed);
        let mut state = lock(&self.state);
        if let (Some(serial), Err(_)) = (serial, &outcome) {
            state.posted.withdraw(summary, serial);
        }
        let row = state.transfer(summary);
        row.count(cost, outcome.as_ref().err().map(Error::errno));
        if outcome.is_ok() && summary.kind != Kind::Recv {
            row.bytes += summary.len as u64;
        }
        outcome
    }

    fn call(&self, call: &Call<'_>, proceed: &mut dyn FnMut() -> Result<usize>) -> Result<usize> {
        let (outcome, cost) = self.measure(proceed);
        let errno = match &outcome {
            Ok(0) if call.purpose == Purpose::Poll => Some(Errno::EAGAIN),
            outcome => outcome.as_ref().err().map(Error::errno),
        };
        lock(&self.state).rows.entry((call.name, None)).or_default().count(cost, errno);
        outcome
    }

    fn completed(&self, _: Object, completion: &Completion, error: Option<&Error>) {
        let mut state = lock(&self.state);
        let Some(summary) = state.posted.find(completion).map(|pending| pending.summary) else {
            return;
        };
        let ended = state.posted.settle(completion);
        let row = state.transfer(&summary);
        if error.is_some() {
            row.errors += 1;
            return;
        }
        if summary.kind == Kind::Recv {
            row.bytes += completion.len as u64;
        }
        if let Some(pending) = ended {
            row.time(pending.note.elapsed());
        }
    }

    fn finish(&self) {
        let state = lock(&self.state);
        let report = if self.json { self.json(&state) } else { self.table(&state) };
        let Some((file, path)) = &self.file else {
            _ = io::stderr().write_all(report.as_bytes());
            return;
        };
        if let Err(error) = { file }.write_all(report.as_bytes()) {
            let message = format!("cannot write {path:?}: {error}; the report follows");
            output::log(NAME, Level::Warn, "report", &message);
            _ = io::stderr().write_all(report.as_bytes());
        }
    }
}

impl Perf {
    fn measure<T>(&self, call: impl FnOnce() -> T) -> (T, (Duration, u64)) {
        let read = || self.counter.as_ref()?.read();
        let (before, start) = (read(), Instant::now());
        let outcome = call();
        let (time, after) = (start.elapsed(), read());
        (
            outcome,
            (time, before.zip(after).map_or(0, |(before, after)| after.saturating_sub(before))),
        )
    }

    fn json(&self, state: &State) -> String {
        let rows = state.rows.iter().map(|(&(name, class), row)| {
            let mut object = json!({
                "operation": name,
                "size": class,
                "calls": row.calls,
                "again": row.again,
                "errors": row.errors,
                "bytes": row.bytes,
                "time_ns": row.time.as_nanos() as u64,
                "latency_ns": row.percentiles().map(Value::from_iter),
            });
            self.counter.iter().for_each(|counter| object[&counter.name] = json!(row.events));
            object
        });
        let (rows, process) = (Value::from_iter(rows), std::process::id());
        format!("{}\n", json!({ "provider": self.provider, "process": process, "rows": rows }))
    }

    fn table(&self, state: &State) -> String {
        let mut text = format!("{NAME}: {:?} in process {}\n", self.provider, std::process::id());
        let mut line = |name: &str, cells: &mut dyn Iterator<Item = String>| {
            _ = write!(text, "{name:<16}");
            cells.for_each(|cell| _ = write!(text, " {cell:>11}"));
            text.push('\n');
        };
        let titles = ["size", "calls", "again", "errors", "bytes"];
        let counter = self.counter.as_ref().map(|counter| counter.name.as_str());
        let titles = titles
            .into_iter()
            .chain(counter)
            .chain(["time"])
            .chain(PERCENTILES.map(|percentile| percentile.0));
        line("operation", &mut titles.map(str::to_owned));
        for (&(name, class), row) in &state.rows {
            let size = class.map_or("-".to_owned(), |class| class.to_string());
            let counts = [row.calls, row.again, row.errors, row.bytes].into_iter();
            let counts = counts.chain(counter.map(|_| row.events)).map(|n| n.to_string());
            let latencies = row.percentiles().into_iter().flatten();
            let latencies = latencies.map(|(_, nanos)| Duration::from_nanos(nanos));
            let times = [row.time].into_iter().chain(latencies).map(|time| format!("{time:.1?}"));
            line(name, &mut [size].into_iter().chain(counts).chain(times));
        }
        text
    }
}

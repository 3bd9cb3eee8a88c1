//! The trace hook: a record for each call and completion, in the log or in a file of Chrome's
//! trace event format, which Perfetto opens. Polls that find nothing leave no record.

use std::fs::File;
use std::io::{BufWriter, Write as _};
use std::path::PathBuf;
use std::sync::Mutex;

use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use weft_api::logging::Level;
use weft_api::settings::{Definition, Setting};
use weft_api::{Completion, Error, FabricAttr, Result, text};

use crate::ledger::{Ledger, Pending};
use crate::observer::{Call, Object, Observer, Post, Purpose};
use crate::{lock, output};

pub const NAME: &str = "ofi_hook_trace";

static DIRECTORY: Setting<Option<PathBuf>> = Setting::new(
    "FI_OFI_HOOK_TRACE_DIR",
    "",
    "The directory for traces that Perfetto opens. Without it, the trace hook writes to the log.",
);

pub fn settings() -> Vec<Definition> {
    vec![DIRECTORY.definition()]
}

pub fn start(attr: &FabricAttr) -> Result<Box<dyn Observer>> {
    let Some(directory) = DIRECTORY.get() else { return Ok(Box::new(Trace { timeline: None })) };
    let (file, path) = output::create(&directory, "trace", "json")?;
    let mut timeline =
        Timeline { file: Some(BufWriter::new(file)), path, posted: Ledger::default() };
    let title = json!({
        "ph": "M", "name": "process_name", "pid": std::process::id(),
        "args": { "name": attr.prov_name },
    });
    timeline.append(format_args!("[{title}"));
    Ok(Box::new(Trace { timeline: Some(Mutex::new(timeline)) }))
}

struct Trace {
    timeline: Option<Mutex<Timeline>>,
}

struct Timeline {
    /// Gone once the trace has ended, or a write has failed.
    file: Option<BufWriter<File>>,
    path: PathBuf,
    /// When each operation was posted.
    posted: Ledger<f64>,
}

/// Microseconds on the clock that all processes of a host share, so that their traces line up.
fn now() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec) as f64 / 1e3
}

impl Timeline {
    fn append(&mut self, text: std::fmt::Arguments<'_>) {
        self.with_file(|file| file.write_fmt(text));
    }

    fn with_file(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(write) {
            let message = format!("the trace in {:?} ends early: {error}", self.path);
            output::log(NAME, Level::Warn, "trace", &message);
            self.file = None;
        }
    }

    fn event(&mut self, mut event: Value) {
        event["pid"] = std::process::id().into();
        event["tid"] = rustix::thread::gettid().as_raw_nonzero().get().into();
        self.append(format_args!(",\n{event}"));
    }

    /// An operation's whole life, on a track apart from the calls.
    fn span(&mut self, pending: &Pending<f64>, outcome: &str) {
        let (name, id) = (pending.summary.name(), json!({ "local": pending.serial.to_string() }));
        let args = json!({ "operation": pending.summary.to_string(), "outcome": outcome });
        let (start, category) = (pending.note, "operation");
        self.event(json!({
            "ph": "b", "cat": category, "name": name, "id2": id, "ts": start, "args": args,
        }));
        self.event(json!({ "ph": "e", "cat": category, "name": name, "id2": id, "ts": now() }));
    }
}

impl Trace {
    fn record(&self, name: &str, start: f64, arguments: String, outcome: String) {
        let Some(timeline) = &self.timeline else {
            return output::log(NAME, Level::Trace, name, &format!("{arguments}: {outcome}"));
        };
        let (length, args) = (now() - start, json!({ "arguments": arguments, "outcome": outcome }));
        let event = json!({ "ph": "X", "name": name, "ts": start, "dur": length, "args": args });
        lock(timeline).event(event);
    }
}

fn outcome_text(error: Option<&Error>) -> String {
    error.map_or("ok".to_owned(), Error::to_string)
}

impl Observer for Trace {
    fn opened(&self, object: Object) {
        self.record("opened", now(), object.to_string(), outcome_text(None));
    }

    fn closed(&self, object: Object) {
        if let Some(mut timeline) = self.timeline.as_ref().filter(|_| object.posts()).map(lock) {
            for pending in timeline.posted.abandon(object) {
                timeline.span(&pending, "its endpoint closed");
            }
        }
        self.record("close", now(), object.to_string(), outcome_text(None));
    }

    fn post(&self, post: &Post<'_>, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let (summary, start) = (&post.summary, now());
        let timeline = self.timeline.as_ref().filter(|_| post.reported);
        let serial = timeline.map(|timeline| {
            let posted = &mut lock(timeline).posted;
            posted.make_room(summary).map(|()| posted.enter(*summary, start))
        });
        let serial = serial.transpose()?;
        let outcome = proceed();
        if let (Some((timeline, serial)), Err(_)) = (timeline.zip(serial), &outcome) {
            lock(timeline).posted.withdraw(summary, serial);
        }
        let arguments = format!("{summary}, flags [{}]", text::op_flags(summary.flags));
        self.record(summary.name(), start, arguments, outcome_text(outcome.as_ref().err()));
        outcome
    }

    fn call(&self, call: &Call<'_>, proceed: &mut dyn FnMut() -> Result<usize>) -> Result<usize> {
        let start = now();
        let outcome = proceed();
        let result = match &outcome {
            Ok(0) if call.purpose == Purpose::Poll => return outcome,
            Ok(found) if call.purpose == Purpose::Poll => format!("found {found}"),
            outcome => outcome_text(outcome.as_ref().err()),
        };
        self.record(call.name, start, call.to_string(), result);
        outcome
    }

    fn completed(&self, queue: Object, completion: &Completion, error: Option<&Error>) {
        let Completion { context, flags, len, data, tag, .. } = *completion;
        let arguments = format!(
            "{queue}, context {:#x}, flags [{}], {len} bytes, tag {tag:#x}, data {data:#x}",
            context.0,
            text::completion_flags(flags),
        );
        self.record("completion", now(), arguments, outcome_text(error));
        if let Some(mut timeline) = self.timeline.as_ref().map(lock)
            && let Some(pending) = timeline.posted.settle(completion)
        {
            timeline.span(&pending, &outcome_text(error));
        }
    }

    fn finish(&self) {
        let Some(mut timeline) = self.timeline.as_ref().map(lock) else { return };
        for pending in std::mem::take(&mut timeline.posted).iter() {
            timeline.span(pending, "still in flight");
        }
        timeline.append(format_args!("]\n"));
        timeline.with_file(BufWriter::flush);
        timeline.file = None;
    }
}

//! The tool `fi_top`, as a library so that the manual can read its options.
#![forbid(unsafe_code)]

mod host;
mod job;
mod live;
mod metrics;
mod snapshot;
mod tables;
mod text;
mod why;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::snapshot::Snapshot;

/// Show what this user's Weft processes do, and why they wait
#[derive(Parser)]
#[command(name = "fi_top", version, args_override_self = true)]
#[command(
    after_help = "On a terminal the view is live: the arrows choose an endpoint, w shows who \
                        waits for whom, and q quits. Otherwise it prints tables. Root sees every \
                        user's processes. Only those of this network namespace are seen."
)]
pub struct Options {
    /// Only these processes. A file that --json has written stands for its host, and several are joined
    #[arg(value_name = "PID|FILE")]
    subjects: Vec<PathBuf>,
    /// Say in sentences who waits for whom
    #[arg(long, group = "form")]
    why: bool,
    /// Print one snapshot as JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print one snapshot in Prometheus's text format
    #[arg(long, group = "form")]
    prometheus: bool,
    /// The seconds over which rates are measured
    #[arg(short = 'd', long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// With --why, leave out waits that are shorter than so many seconds
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    older_than: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    let number = number.filter(|seconds| (0.0..=1e6).contains(seconds));
    number.map(Duration::from_secs_f64).ok_or("it is no number of seconds up to a million")
}

/// Runs the tool.
pub fn main() -> ExitCode {
    match Options::parse().run().and_then(|output| Ok(io::stdout().write_all(output.as_bytes())?)) {
        Ok(()) => ExitCode::SUCCESS,
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            _ = writeln!(io::stderr(), "fi_top: {}", text::plain(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

impl Options {
    fn run(&self) -> Result<String> {
        let pid = |subject: &PathBuf| subject.to_str()?.trim().parse::<i32>().ok();
        let pids: Vec<i32> = self.subjects.iter().filter_map(pid).collect();
        let files = self.subjects.iter().filter(|subject| pid(subject).is_none());
        let mut hosts = Vec::new();
        for file in files.clone() {
            hosts.extend(Snapshot::read(file)?);
        }
        let looks_here = !pids.is_empty() || files.count() == 0;
        let mut before = Vec::new();
        if looks_here {
            let here = host::snapshot(&pids)?;
            host::check_found(&here, &pids)?;
            if self.why || self.json || self.prometheus {
                hosts.push(here);
            } else if io::stdout().is_terminal() {
                ensure!(hosts.is_empty(), "the live view takes no files");
                return live::run(here, pids, self).map(|()| String::new());
            } else {
                before.push(here);
                std::thread::sleep(self.interval);
                hosts.push(host::snapshot(&pids)?);
            }
        }
        Ok(match () {
            () if self.why => why::explain(&hosts, self.older_than).join("\n") + "\n",
            () if self.json => hosts.iter().map(Snapshot::to_json).collect(),
            () if self.prometheus => metrics::encode(&hosts)?,
            () => tables::print(&hosts, &before),
        })
    }
}

//! Runs one C program on Weft and on libfabric in turns, and reports the ratios.

mod experiments;
mod plot;
mod safe_api;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use clap::Parser;

use crate::experiments::{Figure, TIME, TIMES};

/// How much slower than C the safe API may be.
const SAFE_API_LIMIT: f64 = 1.1;
const SAFE_BATCH_LIMIT: f64 = 1.05;

/// How much slower than a process a thread may be that has an endpoint or context of its own.
const THREAD_LIMIT: f64 = 1.2;

/// The least share of libfabric's speed that counts as a tie.
const TIE: f64 = 0.95;

/// A row whose verdict is still in doubt gets up to so many times its rounds.
const MOST_REPEATS: u16 = 12;

/// Measure Weft beside libfabric. The exit status is 1 if a row misses its target.
#[derive(Parser)]
struct Options {
    /// The compiled workload.c
    #[arg(long, default_value = "workload")]
    workload: PathBuf,
    /// MPICH's launcher; without it the rows of MPICH are skipped
    #[arg(long, requires = "vcis")]
    mpiexec: Option<PathBuf>,
    /// The compiled vcis.c
    #[arg(long, requires = "mpiexec")]
    vcis: Option<PathBuf>,
    /// Weft's libfabric.so.1
    #[arg(long, required_unless_present_any = ["lead", "follow"])]
    weft: Option<PathBuf>,
    /// libfabric's own
    #[arg(long, required_unless_present_any = ["lead", "follow"])]
    libfabric: Option<PathBuf>,
    /// Each figure is the median of this many runs, or of more while it is close to its target
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rounds: u16,
    /// Only rows that contain this text
    #[arg(long, default_value = "")]
    only: String,
    /// Where to write the plot
    #[arg(long, default_value = "bench.svg")]
    svg: PathBuf,
    #[arg(long, hide = true)]
    lead: Option<String>,
    #[arg(long, hide = true)]
    follow: Option<String>,
}

/// The figures of each round, or why a run failed.
type Rounds = Result<Vec<Vec<f64>>>;

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(experiment) = options.lead.as_ref().or(options.follow.as_ref()) {
        return safe_api::run(experiment, options.lead.is_some()).map(|()| ExitCode::SUCCESS);
    }
    let [weft, libfabric] = [&options.weft, &options.libfabric].map(|path| {
        let path = path.as_deref().expect("clap requires it");
        path.canonicalize().with_context(|| format!("there is no library {}", path.display()))
    });
    let (weft, libfabric) = (weft?, libfabric?);
    let mut report = Report::default();

    Report::heading("Weft", "libfabric");
    for experiment in experiments::all() {
        let label = |figure: &Figure| match figure.unit {
            TIMES => figure.label.to_owned(),
            _ => format!("{} {}", experiment.provider, figure.label),
        };
        if experiment.figures.iter().any(|figure| options.wants(&label(figure))) {
            let on = |library| options.workload(library, experiment.provider, experiment.arguments);
            let rounds = options.take_turns([on(&weft), on(&libfabric)], TIE);
            for (column, figure) in experiment.figures.iter().enumerate() {
                let ratio = report.row(&label(figure), figure, &rounds, column, TIE);
                report.bars.extend(ratio.map(|ratio| (label(figure), ratio)));
            }
        }
    }

    for (label, provider, experiment, seating) in experiments::threaded() {
        if options.wants(&label) {
            let on =
                |library, how| options.workload(library, provider, &format!("{experiment} {how}"));
            let runs =
                [on(&weft, seating.arguments), on(&libfabric, seating.arguments_of_libfabric)];
            report.plotted_time(label, &options.take_turns(runs, TIE));
        }
    }
    for provider in ["shm", "tcp"] {
        let label = format!("{provider} MPICH stream, 2 threads, 2 VCIs");
        if options.wants(&label) {
            match [&weft, &libfabric].map(|library| options.vcis(library, provider)) {
                [Some(ours), Some(theirs)] => {
                    report.plotted_time(label, &options.take_turns([ours, theirs], TIE))
                }
                _ => println!("{label:42}  skipped: there is no MPICH"),
            }
        }
    }

    Report::heading("threads", "processes");
    for (label, provider, experiment, seating) in experiments::threaded() {
        if seating.is_independent && options.wants(&label) {
            let threads = format!("{experiment} {}", seating.arguments);
            let runs = [&threads, experiment].map(|how| options.workload(&weft, provider, how));
            report.time(&label, &options, runs, THREAD_LIMIT);
        }
    }

    Report::heading("Rust", "C");
    for experiment in ["latency", "stream"] {
        let label = format!("shm {experiment} 8 B, safe API");
        if options.wants(&label) {
            let mut rust = Command::new(std::env::current_exe()?);
            rust.args(["--lead", experiment]);
            let runs = [rust, options.workload(&weft, "shm", experiment)];
            report.time(&label, &options, runs, SAFE_API_LIMIT);
        }
    }
    for provider in ["shm", "tcp"] {
        let label = format!("{provider} batch 64 x 64 KiB, safe API");
        if options.wants(&label) {
            let mut rust = Command::new(std::env::current_exe()?);
            rust.args(["--lead", &format!("batch {provider}")]);
            let runs = [rust, options.workload(&weft, provider, "batch safe=1")];
            report.time(&label, &options, runs, SAFE_BATCH_LIMIT);
        }
    }
    if report.rows == 0 {
        bail!("no row contains {:?}", options.only);
    }

    println!("\nlibfabric is {}", libfabric.display());
    if !report.bars.is_empty() {
        std::fs::write(&options.svg, plot::svg("Weft against libfabric", &report.bars)?)
            .with_context(|| format!("cannot write {}", options.svg.display()))?;
        println!("The plot is in {}", options.svg.display());
    }
    Ok(ExitCode::from(u8::from(report.has_missed)))
}

impl Options {
    fn wants(&self, label: &str) -> bool {
        label.to_lowercase().contains(&self.only.trim().to_lowercase())
    }

    fn workload(&self, library: &Path, provider: &str, arguments: &str) -> Command {
        let mut command = Command::new(&self.workload);
        command.arg(library).arg(provider).args(arguments.split(' '));
        command
    }

    fn vcis(&self, library: &Path, provider: &str) -> Option<Command> {
        let mut command = Command::new(self.mpiexec.as_ref()?);
        command.args(["-n", "2"]).arg(self.vcis.as_ref()?).env("LD_PRELOAD", library).envs([
            ("FI_PROVIDER", provider),
            ("FI_TCP_IFACE", "lo"),
            ("MPIEXEC_TIMEOUT", "20"),
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("MPIR_CVAR_CH4_NUM_VCIS", "2"),
            ("MPIR_CVAR_NOLOCAL", "1"),
        ]);
        Some(command)
    }

    /// Alternates, so that a machine that drifts treats both alike. One that fails is not run again.
    /// `least` is the ratio that the first figure should have.
    fn take_turns(&self, mut commands: [Command; 2], least: f64) -> [Rounds; 2] {
        let mut results = [Ok(Vec::new()), Ok(Vec::new())];
        for round in 0..self.rounds * MOST_REPEATS {
            if round >= self.rounds && !is_in_doubt(&results, least) {
                break;
            }
            for (command, result) in commands.iter_mut().zip(&mut results) {
                if let Ok(rounds) = result
                    && let Err(error) = figures(command).map(|figures| rounds.push(figures))
                {
                    *result = Err(error);
                }
            }
        }
        results
    }
}

/// A sign test: whether the rounds on either side of `least` are within two standard deviations of even.
fn is_in_doubt(results: &[Rounds; 2], least: f64) -> bool {
    let [Ok(ours), Ok(theirs)] = results else { return false };
    let pairs =
        ours.iter().zip(theirs).filter_map(|(ours, theirs)| ours.first().zip(theirs.first()));
    let lead: f64 = pairs.map(|(ours, theirs)| (theirs - least * ours).signum()).sum();
    lead.abs() < 2.0 * (ours.len() as f64).sqrt()
}

fn figures(command: &mut Command) -> Result<Vec<f64>> {
    let output = command.output().context("the workload does not start")?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        bail!("{}", complaint.lines().next().map_or(output.status.to_string(), str::to_owned));
    }
    Ok(String::from_utf8(output.stdout)?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[derive(Default)]
struct Report {
    bars: Vec<(String, f64)>,
    rows: usize,
    has_missed: bool,
}

impl Report {
    fn heading(ours: &str, theirs: &str) {
        println!("\n{:42}{ours:>11}{theirs:>11}{:>8}  target", "", "ratio");
    }

    /// Measures and prints a time that may be `limit` times the other.
    fn time(&mut self, label: &str, options: &Options, runs: [Command; 2], limit: f64) {
        self.row(label, &TIME, &options.take_turns(runs, limit.recip()), 0, limit.recip());
    }

    /// Prints the row of a time beside libfabric's, and adds it to the plot.
    fn plotted_time(&mut self, label: String, rounds: &[Rounds; 2]) {
        let ratio = self.row(&label, &TIME, rounds, 0, TIE);
        self.bars.extend(ratio.map(|ratio| (label, ratio)));
    }

    /// Prints a row, and returns the peer's cost over ours if that means something.
    fn row(
        &mut self,
        label: &str,
        figure: &Figure,
        rounds: &[Rounds; 2],
        column: usize,
        least: f64,
    ) -> Option<f64> {
        let series = |rounds: &Rounds| -> Option<Vec<f64>> {
            rounds.as_ref().ok()?.iter().map(|figures| figures.get(column).copied()).collect()
        };
        let [ours, theirs] = rounds.each_ref().map(series);
        let ratio = ours.as_ref().zip(theirs.as_ref()).filter(|_| figure.unit != TIMES);
        let ratio = ratio
            .map(|(ours, theirs)| median(theirs.iter().zip(ours).map(|(a, b)| a / b).collect()));
        let ratio = ratio.filter(|ratio| ratio.is_normal() && *ratio > 0.0);
        let [ours, theirs] = [ours, theirs].map(|series| series.map(median));
        let (target, holds) = match figure.limit {
            Some(limit) => (format!("at most {limit}"), ours.is_some_and(|ours| ours <= limit)),
            None => (
                format!("ratio {least:.2}"),
                ours.is_some() && ratio.is_none_or(|ratio| ratio >= least),
            ),
        };
        let cell = |value: Option<f64>| match value {
            Some(value) if figure.unit == TIMES => format!("{value:.2}"),
            Some(value) => format!("{value:.*}", usize::from(value < 100.0)),
            None => "fails".to_owned(),
        };
        println!(
            "{label:38}{:>4}{:>11}{:>11}{:>8}  {target}{}",
            figure.unit,
            cell(ours),
            cell(theirs),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.2}")),
            if holds { "" } else { "  MISSED" },
        );
        for error in
            rounds.iter().filter_map(|rounds| rounds.as_ref().err()).filter(|_| column == 0)
        {
            println!("    failed at: {error:#}");
        }
        self.rows += 1;
        self.has_missed |= !holds;
        ratio
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_go_on_while_they_disagree() {
        let doubts = |theirs: &[f64]| {
            let rounds = |costs: &[f64]| Ok(costs.iter().map(|&cost| vec![cost]).collect());
            is_in_doubt(&[rounds(&vec![1.0; theirs.len()]), rounds(theirs)], TIE)
        };
        assert!(!doubts(&[0.96; 7]) && !doubts(&[0.94; 7]));
        assert!(doubts(&[2.0, 2.0, 0.9, 2.0, 2.0, 0.9, 2.0]));
    }
}

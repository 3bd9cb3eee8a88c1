//! `fi_perftest`: latency and bandwidth in the manner of the RDMA perftest suite.

mod lane;
mod link;
mod memory;
mod options;
mod plan;
mod report;
mod rig;

use std::fs::File;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hdrhistogram::Histogram;

pub use self::options::Options;
use self::plan::{Plan, Round};
use self::report::{Heading, Row};
use self::rig::Rig;
use crate::control::Control;

/// Warms the caches and sets up what is set up on first use.
const WARM_UP_COUNT: u64 = 16;

/// Runs the tool.
pub fn main() -> ExitCode {
    let options = Options::parse();
    crate::prepare();
    let is_client = !options.spawned && (options.local || options.server.is_some());
    crate::exit_status("fi_perftest", if is_client { lead(&options) } else { serve(&options) })
}

fn serve(options: &Options) -> Result<()> {
    let control = match options.spawned {
        true => Control::new(io::stdin().as_fd().try_clone_to_owned()?.into(), false),
        false => Control::serve(None, options.port, options.ipv6),
    }?;
    plan::greet(&control)?;
    let outcome = plan::receive::<Plan>(&control).and_then(|plan| {
        plan.check()?;
        Rig::open(&control, &plan, &options.site())?.follow()
    });
    outcome.inspect_err(|error| plan::send_failure(&control, error))
}

fn lead(options: &Options) -> Result<()> {
    let (plan, sizes) = options.plan()?;
    if let Some(path) = &options.svg {
        // Finds a bad path before the test runs, and leaves an earlier plot until it has.
        let probe = File::options().append(true).create(true).open(path);
        probe.with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some(server) = &options.server {
        return sweep(
            options,
            &plan,
            &sizes,
            Control::connect(server, options.port, 0, options.ipv6)?,
        );
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("loopback is unusable")?;
    let ours = TcpStream::connect(listener.local_addr()?).context("loopback is unusable")?;
    let mut peer = Command::new(std::env::current_exe()?)
        // Installed, all tools are one program that goes by this name.
        .arg0("fi_perftest")
        .arg("--spawned")
        .args(std::env::args_os().skip(1))
        .stdin(OwnedFd::from(listener.accept()?.0))
        .spawn()
        .context("cannot start the peer")?;
    let outcome = sweep(options, &plan, &sizes, Control::new(ours, true)?);
    if outcome.is_err() {
        peer.kill()?;
    }
    let status = peer.wait()?;
    outcome?;
    ensure!(status.success(), "the peer ended with {status}");
    Ok(())
}

fn sweep(options: &Options, plan: &Plan, sizes: &[usize], control: Control) -> Result<()> {
    plan::greet(&control)?;
    plan::send(&control, plan)?;
    let mut rig = Rig::open(&control, plan, &options.site())?;
    let heading = Heading::new(plan, rig.domain());
    if !options.json {
        writeln!(io::stdout(), "{}", heading.text())?;
    }
    let mut rows = Vec::new();
    for &size in sizes {
        let row = measure(&mut rig, plan, size, options)?;
        writeln!(io::stdout(), "{}", if options.json { heading.json(&row)? } else { row.text() })?;
        rows.push(row);
    }
    rig.dismiss()?;
    let Some(path) = &options.svg else { return Ok(()) };
    rows.sort_by_key(Row::bytes);
    std::fs::write(path, heading.svg(&rows)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn measure(rig: &mut Rig<'_>, plan: &Plan, size: usize, options: &Options) -> Result<Row> {
    let mut round = Round { size, count: WARM_UP_COUNT };
    rig.lead(round, &mut None)?;
    let duration = match options.iterations {
        Some(count) => {
            round.count = count;
            Duration::ZERO
        }
        None => {
            // Rounds long enough that starting and ending them costs next to nothing.
            while rig.lead(round, &mut None)?
                < (options.duration / 10).min(Duration::from_millis(100))
            {
                round.count *= 2;
            }
            options.duration
        }
    };
    let mut laps = plan.test.is_latency().then(|| Histogram::new(3)).transpose()?;
    let (mut iterations, mut elapsed) = (0, Duration::ZERO);
    while iterations == 0 || elapsed < duration {
        elapsed += rig.lead(round, &mut laps)?;
        iterations += round.count;
    }
    Ok(Row::new(plan, size, iterations, elapsed, laps))
}

//! The tools `fi_pingpong` and `fi_perftest`, as a library so that the manual can read their options.

mod control;
pub mod perftest;
pub mod pingpong;
mod session;
mod typed;

use std::io::{self, Write};
use std::process::ExitCode;

fn exit_status(tool: &str, outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The failure may be that the reader of both outputs, such as `head`, has gone.
            let _ = writeln!(io::stderr(), "{tool}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

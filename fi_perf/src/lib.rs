//! The tools `fi_pingpong` and `fi_perftest`, as a library so that the manual can read their options.

mod control;
pub mod perftest;
pub mod pingpong;
mod session;
mod typed;

use std::process::ExitCode;

fn exit_status(tool: &str, outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{tool}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

//! The tools `fi_pingpong` and `fi_perftest`, as a library so that the manual can read their options.

mod control;
pub mod perftest;
pub mod pingpong;
mod session;
mod typed;

use std::io::{self, Write};
use std::process::ExitCode;

use weft_api::{logging, settings};

/// Both sides are known to run, so a peer gets less time than in a job, unless the user says otherwise.
fn prepare() {
    logging::install();
    settings::set_source(|name| {
        let default = (name == settings::PEER_TIMEOUT.name()).then(|| "10".to_owned());
        std::env::var_os(name).map(|text| text.to_string_lossy().into_owned()).or(default)
    });
}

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

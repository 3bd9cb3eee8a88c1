//! The tools `fi_info` and `fi_strerror`, as a library so that the manual can read their options.

mod gpus;
pub mod info;
mod names;
mod paths;
pub mod strerror;

use std::io::{self, Write};
use std::process::ExitCode;

/// Prints a tool's output. A reader that has seen enough, such as `head`, is no failure.
fn print(output: &str, status: ExitCode) -> ExitCode {
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("cannot write the output: {error}");
            ExitCode::FAILURE
        }
        _ => status,
    }
}

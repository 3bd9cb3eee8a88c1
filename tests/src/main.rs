//! The conformance suite: every case, on every provider, in processes and namespaces of its own.
//!
//! This process never touches the library, so each process that it forks starts afresh.

mod cases;
mod features;
mod harness;
mod targets;

use std::process::ExitCode;

use harness::options::{Options, USAGE};
use harness::runner;

fn main() -> ExitCode {
    let options = match Options::parse() {
        Ok(options) => options,
        Err(error) => {
            eprintln!("{error}\n\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let targets = targets::chosen(&options);
    if options.features {
        print!("{}", features::page(&targets));
        return ExitCode::SUCCESS;
    }
    runner::run(&options, &targets, &cases::all(&options))
}

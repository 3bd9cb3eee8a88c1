//! The conformance suite: every case, on every provider, in processes and namespaces of its own.
//!
//! This process never touches the library, so each process that it forks starts afresh.

mod cases;
mod harness;
mod pages;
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
    match options.page.as_deref() {
        Some("features") => print!("{}", pages::features::tables(&targets)),
        Some("settings") => print!("{}", pages::settings::tables()),
        Some(other) => panic!("there is no page {other}"),
        None => return runner::run(&options, &targets, &cases::all(&options)),
    }
    ExitCode::SUCCESS
}

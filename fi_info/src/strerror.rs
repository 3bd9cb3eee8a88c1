//! `fi_strerror`.

use std::io;
use std::process::ExitCode;

use clap::Parser;
use weft::Errno;

/// Print the meaning of a libfabric error code
#[derive(Parser)]
#[command(name = "fi_strerror", version)]
pub struct Options {
    /// A decimal, octal (017) or hexadecimal (0x103) number of either sign, or a name such as
    /// FI_ETRUNC
    #[arg(value_name = "FI_ERROR_CODE", allow_hyphen_values = true, value_parser = code)]
    code: i32,
}

/// Runs the tool.
pub fn main() -> ExitCode {
    crate::print(&format!("{}\n", meaning(Options::parse().code)), ExitCode::SUCCESS)
}

/// The sentence that `fi_strerror(3)` gives for a code that is not negative.
pub(crate) fn meaning(code: i32) -> String {
    if code < Errno::EOTHER.raw() {
        let sentence = io::Error::from_raw_os_error(code).to_string();
        return sentence.trim_end_matches(&format!(" (os error {code})")).to_owned();
    }
    let known = Errno::ALL.iter().find(|entry| entry.0.raw() == code);
    known.map_or(Errno::EOTHER, |entry| entry.0).to_string()
}

fn code(text: &str) -> Result<i32, String> {
    let text = text.trim().to_ascii_uppercase();
    let text = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let name = text.trim_start_matches("FI_");
    if let Some(entry) = Errno::ALL.iter().find(|entry| entry.1.trim_start_matches("FI_") == name) {
        return Ok(entry.0.raw());
    }
    let (digits, radix) = match text.strip_prefix("0X") {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let number = u32::from_str_radix(digits, radix).ok().and_then(|n| i32::try_from(n).ok());
    number.ok_or_else(|| "it is neither an error's name nor a number that fits an int".to_owned())
}

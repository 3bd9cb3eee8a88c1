//! Runs the tool whose name it was called by.
//!
//! Each tool contains every provider. As one program, that code is optimised and installed once.

use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> ExitCode {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    match path.file_stem().and_then(|name| name.to_str()) {
        Some("fi_info") => weft_info::info::main(),
        Some("fi_strerror") => weft_info::strerror::main(),
        Some("fi_perftest") => weft_perf::perftest::main(),
        Some("fi_pingpong") => weft_perf::pingpong::main(),
        Some("fi_top") => weft_top::main(),
        _ => {
            eprintln!(
                "call this program fi_info, fi_strerror, fi_perftest, fi_pingpong or fi_top, not {path:?}"
            );
            ExitCode::FAILURE
        }
    }
}

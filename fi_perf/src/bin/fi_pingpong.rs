//! See [`weft_perf::pingpong`].

fn main() -> std::process::ExitCode {
    weft_perf::pingpong::main()
}

//! See [`weft_perf::perftest`].

fn main() -> std::process::ExitCode {
    weft_perf::perftest::main()
}

//! See [`weft_info::info`].

fn main() -> std::process::ExitCode {
    weft_info::info::main()
}

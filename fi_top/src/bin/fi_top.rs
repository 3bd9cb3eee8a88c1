//! See [`weft_top`].

fn main() -> std::process::ExitCode {
    weft_top::main()
}

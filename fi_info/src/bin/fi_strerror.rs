//! See [`weft_info::strerror`].

fn main() -> std::process::ExitCode {
    weft_info::strerror::main()
}

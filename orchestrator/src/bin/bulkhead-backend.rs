//! The program of every process of a backend. It is in this package so that `cargo install bulkhead` installs it too.

fn main() -> std::process::ExitCode {
    bulkhead_backend_main::main()
}

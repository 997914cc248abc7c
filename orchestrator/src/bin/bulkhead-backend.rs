//! Every process of a backend. It is in this package so that `cargo install bulkhead` brings it.

fn main() -> std::process::ExitCode {
    bulkhead_backend_main::main()
}

//! The entry point of `bulkhead`.

fn main() -> std::process::ExitCode {
    bulkhead::cli::main()
}

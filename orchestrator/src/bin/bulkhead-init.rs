//! The first process of a domain's VM. It is a program of its own, so that images stay small.

fn main() -> std::process::ExitCode {
    let Err(error) = bulkhead_linux_init::guest::run();
    eprintln!("error: {error}");
    std::process::ExitCode::FAILURE
}

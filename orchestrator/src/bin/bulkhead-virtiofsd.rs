//! For tools that take only a path to virtiofsd. This runs the `bulkhead` beside it under the name
//! `bulkhead-virtiofsd`, which makes that program act as virtiofsd.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let bulkhead = env::current_exe().unwrap_or_default().with_file_name("bulkhead");
    let error =
        Command::new(&bulkhead).arg0(env!("CARGO_BIN_NAME")).args(env::args_os().skip(1)).exec();
    eprintln!("error: cannot run {}: {error}", bulkhead.display());
    ExitCode::FAILURE
}

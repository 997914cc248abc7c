//! A Linux guest made of the distribution's kernel and an initramfs of the host's programs.

mod image;
mod initramfs;
mod kernel;

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bulkhead_linux_abi::engine::Engine;
pub use image::build_image;
pub use initramfs::Initramfs;
pub use kernel::Kernel;

/// Why a kernel or an image could not be made.
#[derive(Debug, thiserror::Error)]
pub enum LinuxError {
    #[error("cannot run {0}, which Debian and Ubuntu have")]
    Spawn(String, #[source] io::Error),
    #[error(
        "{0} is not on PATH; on Debian or Ubuntu, `apt-get install busybox qemu-system-x86` brings what the guests need"
    )]
    Missing(&'static str),
    #[error("cannot find {0}; {1}")]
    NoProgram(String, &'static str),
    #[error("{} exists, and is not an image that this may replace", .0.display())]
    NotAnImage(PathBuf),
    #[error("{0} failed: {1}")]
    Tool(String, String),
    #[error("apt knows no kernel package; run `apt-get update` first")]
    NoKernelPackage,
    #[error("there is nowhere to keep the kernel; set HOME or XDG_CACHE_HOME")]
    NoCacheDir,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn cache_dir() -> Result<PathBuf, LinuxError> {
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(cache.ok_or(LinuxError::NoCacheDir)?.join("bulkhead"))
}

/// Where `bulkhead image build` puts the image of `engine` by default.
pub fn usual_image(engine: Engine) -> Result<PathBuf, LinuxError> {
    Ok(cache_dir()?.join("images").join(engine.to_string()))
}

fn output_of(command: &mut Command) -> Result<String, LinuxError> {
    let name = command.get_program().display().to_string();
    let output = command
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output()
        .map_err(|error| LinuxError::Spawn(name.clone(), error))?;
    if !output.status.success() {
        return Err(LinuxError::Tool(
            name,
            String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("").into(),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

//! Builds a domain's image: the distribution's kernel, and an initrd with `bulkhead-init` and one engine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bulkhead_backends::domain::Manifest;
use bulkhead_linux_abi::engine::{DeviceKind, Engine};
use bulkhead_linux_abi::window::VERSION;
use bulkhead_linux_init::guest::MODULES;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Initramfs, Kernel, LinuxError};

const INIT: &str = "bulkhead-init";

/// Builds the image in `dir`, and atomically replaces any image that is there. `daemon` is the engine's program; by
/// default that is found on `PATH`. `step` is called with a description of each step.
pub fn build_image(
    engine: Engine,
    daemon: Option<&Path>,
    dir: &Path,
    step: impl Fn(&str),
) -> Result<(), LinuxError> {
    // The old directory is deleted, so it must hold nothing but an image.
    let is_foreign = |entry: fs::DirEntry| {
        ![Manifest::FILE, Manifest::KERNEL, Manifest::INITRD]
            .iter()
            .any(|name| entry.file_name() == *name)
    };
    let is_taken = |entries: fs::ReadDir| {
        entries.flatten().any(|entry| is_foreign(entry) || !dir.join(Manifest::FILE).exists())
    };
    if fs::read_dir(dir).map_or(dir.exists(), is_taken) {
        return Err(LinuxError::NotAnImage(dir.into()));
    }
    let init = std::env::current_exe()?.with_file_name(INIT);
    let mut programs = vec![
        ("/init".into(), find(&init, "it is installed beside bulkhead")?),
        (
            format!("/bin/{}", engine.program()),
            find(daemon.unwrap_or(engine.program().as_ref()), engine.how_to_install())?,
        ),
    ];
    if engine.kind() == DeviceKind::Fs {
        programs.push((
            "/bin/mke2fs".into(),
            find("mke2fs".as_ref(), "install the package e2fsprogs")?,
        ));
    }
    let kernel = Kernel::get(|package| step(&format!("downloading {package}")))?;
    let parent = dir.parent().unwrap_or(dir);
    let staging = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent))?;
    let path = |name: &str| staging.path().join(name);
    step("adding the kernel and its modules");
    fs::copy(&kernel.image, path(Manifest::KERNEL))?;
    let mut initrd = Initramfs::create(&path(Manifest::INITRD))?;
    initrd.add_modules(&kernel, &MODULES)?;
    for (name, source) in &programs {
        step(&format!("adding {} and its libraries", source.display()));
        initrd.add_program(name, source)?;
    }
    initrd.finish()?;
    let manifest = serde_json::to_vec(&Manifest { engine, window_version: VERSION })
        .map_err(std::io::Error::from)?;
    fs::write(path(Manifest::FILE), manifest)?;
    for name in [Manifest::KERNEL, Manifest::INITRD, Manifest::FILE] {
        // The VMM runs as another user, and must be able to read these.
        fs::set_permissions(path(name), PermissionsExt::from_mode(0o644))?;
        fs::File::open(path(name))?.sync_all()?;
    }
    let flags = if dir.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
    Ok(renameat_with(CWD, staging.path(), CWD, dir, flags).map_err(std::io::Error::from)?)
}

fn find(program: &Path, advice: &'static str) -> Result<PathBuf, LinuxError> {
    let system = || which::which_in(program, Some("/usr/sbin:/sbin"), "/");
    which::which(program)
        .or_else(|_| system())
        .map_err(|_| LinuxError::NoProgram(program.display().to_string(), advice))
}

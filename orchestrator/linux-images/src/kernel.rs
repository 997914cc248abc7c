//! The distribution's kernel, unpacked into the user's cache and never installed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use super::{LinuxError, cache_dir, output_of};

/// Debian's and Ubuntu's kernels for virtual machines.
const META_PACKAGES: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-virtual"];

/// An unpacked kernel and its modules.
pub struct Kernel {
    pub image: PathBuf,
    files: Vec<PathBuf>,
}

impl Kernel {
    /// Returns the cached kernel. If there is none, calls `on_download` and then downloads one.
    pub fn get(on_download: impl FnOnce(&str)) -> Result<Self, LinuxError> {
        let cache = cache_dir()?;
        let root = cache.join("kernel");
        if !root.exists() {
            let packages = packages()?;
            on_download(&packages[0]);
            download(&packages, &cache, &root)?;
        }
        let mut files = Vec::new();
        list_files(&root, &mut files)?;
        let image = find(&files, "vmlinuz-").ok_or(LinuxError::NoKernelPackage)?.into();
        Ok(Self { image, files })
    }

    /// The file of a module. None if the module is built in, or if this kernel does not have it.
    pub fn module(&self, name: &str) -> Option<&Path> {
        find(&self.files, &format!("{name}.ko"))
    }
}

fn find<'a>(files: &'a [PathBuf], prefix: &str) -> Option<&'a Path> {
    files.iter().map(PathBuf::as_path).find(|file| {
        file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    })
}

fn packages() -> Result<Vec<String>, LinuxError> {
    let dependency = |package: &str, prefix: &str| {
        let listing = output_of(Command::new("apt-cache").args(["depends", package])).ok()?;
        let mut names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        names.find(|name| name.starts_with(prefix)).map(String::from)
    };
    output_of(Command::new("apt-cache").arg("--version"))?;
    let image = META_PACKAGES
        .iter()
        .find_map(|meta| dependency(meta, "linux-image-"))
        .ok_or(LinuxError::NoKernelPackage)?;
    let modules = dependency(&image, "linux-modules-");
    Ok([image].into_iter().chain(modules).collect())
}

fn download(packages: &[String], cache: &Path, root: &Path) -> Result<(), LinuxError> {
    fs::create_dir_all(cache)?;
    let staging = tempfile::tempdir_in(cache)?;
    output_of(Command::new("apt-get").arg("download").args(packages).current_dir(&staging))?;
    let (mut archives, unpacked) = (Vec::new(), staging.path().join("root"));
    list_files(staging.path(), &mut archives)?;
    for archive in archives {
        output_of(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(&unpacked))?;
    }
    // If another run has put a kernel into the cache meanwhile, use that kernel.
    Ok(fs::rename(unpacked, root)
        .or_else(|error| if root.exists() { Ok(()) } else { Err(error) })?)
}

fn list_files(dir: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            list_files(&entry.path(), files)?
        } else {
            files.push(entry.path())
        }
    }
    Ok(())
}

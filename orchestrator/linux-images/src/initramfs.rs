//! Writes an initramfs as a cpio archive.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use bulkhead_linux_init::guest::MODULE_DIR;
use cpio::newc::{self, Builder, ModeFileType};

use super::{Kernel, LinuxError, output_of};

/// An archive that is being written.
pub struct Initramfs {
    archive: BufWriter<File>,
    paths: BTreeSet<PathBuf>,
}

impl Initramfs {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { archive: BufWriter::new(File::create(path)?), paths: BTreeSet::new() })
    }

    pub fn add_file(&mut self, path: impl AsRef<Path>, content: &[u8]) -> io::Result<()> {
        self.add(path.as_ref(), ModeFileType::Regular, content)
    }

    fn add(&mut self, path: &Path, kind: ModeFileType, content: &[u8]) -> io::Result<()> {
        let Some(parent) = path.parent().filter(|_| self.paths.insert(path.into())) else {
            return Ok(());
        };
        self.add(parent, ModeFileType::Directory, &[])?;
        let entry = Builder::new(path.to_string_lossy().trim_start_matches('/'))
            .mode(0o755)
            .set_mode_file_type(kind);
        let mut writer = entry.write(&mut self.archive, content.len() as u32);
        writer.write_all(content)?;
        writer.finish().map(drop)
    }

    /// Adds a program of the host with its shared libraries.
    pub fn add_program(&mut self, path: &str, source: &Path) -> Result<(), LinuxError> {
        self.add_file(path, &fs::read(source)?)?;
        // `ldd` fails on a static program, which needs no libraries.
        let libraries = output_of(Command::new("ldd").arg(source)).unwrap_or_default();
        if let Some(missing) = libraries.lines().find(|line| line.contains("not found")) {
            return Err(LinuxError::Tool(
                format!("ldd {}", source.display()),
                missing.trim().into(),
            ));
        }
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            self.add_file(library, &fs::read(library)?)?;
        }
        Ok(())
    }

    /// Adds the named modules, except those that the kernel does not have as files. They are loaded in the order of
    /// `names`, which must list dependencies first.
    pub fn add_modules(&mut self, kernel: &Kernel, names: &[&str]) -> io::Result<()> {
        self.add(Path::new(MODULE_DIR), ModeFileType::Directory, &[])?;
        for (index, module) in names.iter().filter_map(|name| kernel.module(name)).enumerate() {
            let name = module.file_name().unwrap_or_default().display();
            self.add_file(format!("{MODULE_DIR}/{index:02}-{name}"), &fs::read(module)?)?;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        newc::trailer(self.archive)?.flush()
    }
}

//! Finds `bulkhead-backend`, which is installed in the same directory as `bulkhead`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, io};

const NAME: &str = "bulkhead-backend";

/// An open executable file. Replacing the file at its path does not change what this runs.
pub struct Executable(File);

impl Executable {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// The `bulkhead-backend` beside the running program. The first successful call opens it for
    /// good, so a daemon goes on starting its own release after a package upgrade.
    pub fn backend() -> io::Result<&'static Self> {
        static BACKEND: OnceLock<Executable> = OnceLock::new();
        if let Some(backend) = BACKEND.get() {
            return Ok(backend);
        }
        let path = env::current_exe()?.with_file_name(NAME);
        let backend = Self::open(&path).map_err(|error| {
            let path = path.display();
            let message = format!("cannot open {path}, which must be beside bulkhead: {error}");
            io::Error::new(error.kind(), message)
        })?;
        Ok(BACKEND.get_or_init(|| backend))
    }

    /// A path by which another process of this user can open the file, while this process lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// A command with no arguments yet. It is called `bulkhead` in `ps`, and [`crate::fleet`] relies on that.
    pub fn command(&self) -> Command {
        let mut command = Command::new(format!("/proc/self/fd/{}", self.0.as_raw_fd()));
        command.arg0("bulkhead");
        command
    }
}

/// The file that tenders should run after an upgrade to `binary`.
///
/// For a file called `bulkhead`, that is the `bulkhead-backend` beside it. Any other file runs as it
/// is, because its neighbour may belong to another release. A `bulkhead` can be a tender too.
pub fn for_upgrade(binary: PathBuf) -> PathBuf {
    let resolved = binary.canonicalize().ok().filter(|path| path.ends_with("bulkhead"));
    resolved.map(|path| path.with_file_name(NAME)).filter(|path| path.is_file()).unwrap_or(binary)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_file_called_bulkhead_stands_for_its_neighbour() -> io::Result<()> {
        let temporary = tempfile::tempdir()?;
        let dir = temporary.path().canonicalize()?;
        let [bulkhead, renamed, backend] = ["bulkhead", "next", NAME].map(|name| dir.join(name));
        fs::write(&bulkhead, "")?;
        fs::write(&renamed, "")?;
        assert_eq!(for_upgrade(bulkhead.clone()), bulkhead);
        fs::write(&backend, "")?;
        assert_eq!(for_upgrade(bulkhead), backend);
        assert_eq!(for_upgrade(renamed.clone()), renamed);
        Ok(())
    }
}

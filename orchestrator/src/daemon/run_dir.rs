//! The directory in which one object's processes run, detached from the daemon.
//!
//! They are started with a locked log file as their standard error. The lock is taken before the
//! first of them exists and lasts until the last is gone, so any daemon can tell whether they run.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bulkhead_host::process::{self, Process};

use super::{reserve, steps};

pub const LOG: &str = "log";
const TAIL_BYTES: u64 = 4096;
const LOG_BYTES: u64 = 1 << 20;

/// The directory under `run/` of one backend or machine.
pub struct RunDir {
    pub dir: PathBuf,
    /// The directory's name. It is a hash, and contains no text from a user.
    pub id: String,
}

impl RunDir {
    pub fn new(parent: &Path, id: String) -> Self {
        Self { dir: parent.join(&id), id }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn has_processes(&self) -> bool {
        File::open(self.path(LOG)).is_ok_and(|log| {
            matches!(log.try_lock_shared(), Err(fs::TryLockError::WouldBlock))
                || log.unlock().is_err()
        })
    }

    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        // Skip a write that would change nothing, so that a restart on a full disk needs no space. Empty content is the
        // exception: it resets a log, which must become a new file.
        if !content.is_empty() && fs::read(self.path(name)).is_ok_and(|there| there == content) {
            return Ok(());
        }
        // Refuse a new run directory if only the headroom is left. The headroom is for the objects that already run.
        if !self.dir.exists() && !reserve::has_room(&self.dir.with_file_name("")) {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        fs::create_dir_all(&self.dir)?;
        fs::set_permissions(&self.dir, PermissionsExt::from_mode(0o711))?;
        fs::write(self.path("staged"), content)
            .and_then(|()| fs::rename(self.path("staged"), self.path(name)))
            .inspect(|()| steps::done())
    }

    /// Starts `command` in the directory, detached and with the locked log as its standard error.
    pub fn spawn(&self, mut command: Command) -> io::Result<()> {
        let log = File::options().create(true).append(true).open(self.path(LOG))?;
        log.try_lock()?;

        process::detach(&mut command).current_dir(&self.dir);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .map(|_| steps::done())
    }

    pub fn last_log_line(&self) -> Option<String> {
        let mut file = File::open(self.path(LOG)).ok()?;
        let mut log = Vec::new();
        file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL_BYTES))).ok()?;
        file.take(TAIL_BYTES).read_to_end(&mut log).ok()?;
        let line =
            String::from_utf8_lossy(&log).lines().rfind(|line| !line.trim().is_empty())?.to_owned();
        Some(
            line.trim_start_matches("error: ")
                .chars()
                .filter(|c| !c.is_control())
                .take(300)
                .collect(),
        )
    }

    /// Rotates a long log. Its writers keep it open, so it is copied and then emptied.
    pub fn trim_log(&self) -> io::Result<()> {
        if self.path(LOG).metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
            let log = File::options().read(true).write(true).open(self.path(LOG))?;
            // On a full disk the old lines are dropped.
            let _ = File::create(self.path(&format!("{LOG}.1")))
                .and_then(|mut older| io::copy(&mut (&log).take(2 * LOG_BYTES), &mut older));
            log.set_len(0)?;
        }
        Ok(())
    }

    /// Kills each process that has the log as its standard error.
    pub fn kill_processes(&self) {
        let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let Some(log) = inode(&self.path(LOG)) else { return };
        process::find(|proc| inode(&proc.join("fd/2")) == Some(log)).iter().for_each(Process::kill);
    }

    pub fn remove(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(&self.dir))
    }
}

/// Ignores "not found" from a removal, which an earlier daemon may have done already.
pub fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.inspect(|()| steps::done()),
    }
}

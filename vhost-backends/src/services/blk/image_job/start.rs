//! Starting an image job's process and waiting for it. This runs in a supervisor or in the daemon.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command as Program, Stdio};
use std::time::Duration;

use bulkhead_abi::blk::MAX_PASSPHRASE_BYTES;
use bulkhead_host::ipc;
use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::sandbox::confine::Reservation;
use bulkhead_host::sandbox::secret::Secret;

use super::error::ImageJobError;
use super::job::{ARGS, ImageJob, Passphrase, STEP_LIMIT};

const CANCEL_RECHECK: Duration = Duration::from_millis(20);

/// Reads a key file into locked memory.
pub fn read_passphrase(key_file: &std::path::Path) -> Result<Secret, ImageJobError> {
    let mut passphrase = Secret::with_capacity(MAX_PASSPHRASE_BYTES + 1)?;
    File::open(key_file)
        .and_then(|file| passphrase.fill_from(file))
        .map_err(ImageJobError::KeyFile)?;
    match passphrase.bytes().len() {
        1..=MAX_PASSPHRASE_BYTES => Ok(passphrase),
        _ => Err(ImageJobError::KeyLength),
    }
}

/// An image job that is under way. Dropping this value kills the job.
pub struct RunningImageJob {
    socket: OwnedFd,
    process: Option<Process>,
    _user: Option<Reservation>,
    /// Keeps the passphrase locked in memory until the job's process has gone.
    _passphrase: Option<Secret>,
}

impl ImageJob {
    pub fn start(self) -> Result<RunningImageJob, ImageJobError> {
        let key_file = self.config.key_file.as_deref().filter(|_| self.kind.unlocks());
        let secret = key_file.map(read_passphrase).transpose()?;
        let passphrase = secret
            .as_ref()
            .map(|secret| Passphrase { file: secret.file().clone(), bytes: secret.bytes().len() });
        let (socket, theirs) = ipc::pair()?;
        let mut program = Program::new("/proc/self/exe");
        program.arg0("bulkhead").args(ARGS).arg(&self.config.image).process_group(0).env_clear();
        let child = program.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let job = RunningImageJob {
            socket,
            process: Process::open(child.id() as i32).ok(),
            _user: self.user.clone(),
            _passphrase: secret,
        };
        ipc::send(&job.socket, &(self, passphrase))?;
        Ok(job)
    }

    /// Starts the job and waits for its result.
    pub fn run(self) -> Result<(), ImageJobError> {
        self.start()?.finish()
    }
}

impl RunningImageJob {
    /// Waits for the result, and kills the job as soon as `is_wanted` returns false.
    pub fn finish_while(self, is_wanted: impl Fn() -> bool) -> Result<(), ImageJobError> {
        while !await_readable(&[self.as_fd()], Some(CANCEL_RECHECK)) {
            if !is_wanted() {
                return Err(ImageJobError::Cancelled);
            }
        }
        self.finish()
    }

    pub fn finish(self) -> Result<(), ImageJobError> {
        ipc::receive::<Result<(), String>>(&self.socket)?.map_err(ImageJobError::Relayed)
    }
}

/// Readable once the job has finished.
impl AsFd for RunningImageJob {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for RunningImageJob {
    /// Kills the process and waits for it, since it holds the image's locks until it has gone.
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            process.kill();
            process.ends_within(STEP_LIMIT);
        }
    }
}

//! Running someone else's program, such as a VMM, with as little as it can work with.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{
    CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, set_capabilities,
};
use serde::{Deserialize, Serialize};

use crate::sandbox::confine::{
    AllowedPaths, ConfineError, Confinement, Syscalls, forbid_new_syscalls, leave_network,
};

/// When its command line starts with these words, the program must call [`Jail::enter`]. The jail follows as JSON,
/// then `--`, and then the program to run and its arguments.
pub const JAIL_ARGS: [&str; 2] = ["internal", "jail"];

const SYSTEM: [&str; 8] =
    ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/proc", "/sys", "/dev/urandom", "/dev/random"];

/// What a jailed program may reach.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Jail {
    pub confinement: Confinement,
    /// The paths that it may read, besides the system's programs and libraries.
    pub readable: Vec<PathBuf>,
    /// The paths that it may write, besides its working directory.
    pub writable: Vec<PathBuf>,
    pub group: Option<u32>,
    pub privilege: Privilege,
    /// Whether the program is killed when the thread that started it exits.
    pub dies_with_parent: bool,
}

/// The privileges that a jailed program keeps when root starts it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Privilege {
    None,
    /// The program can open the files that it is given by name, whoever owns them.
    OpensAny,
    /// The program stays root, and must drop its capabilities itself. Only its real user id changes, so that a
    /// process of that user can kill it.
    Root,
}

/// Leaves the file open in all later children, and returns a path by which a child can open it anew.
pub fn pass_to_children(file: &impl AsFd) -> io::Result<PathBuf> {
    rustix::io::fcntl_setfd(file, rustix::io::FdFlags::empty())?;
    Ok(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into())
}

impl Jail {
    /// A command that runs this executable, which enters the jail and then executes the program.
    pub fn command(&self, program: &Path) -> io::Result<Command> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("bulkhead")
            .args(JAIL_ARGS)
            .arg(serde_json::to_string(self)?)
            .arg("--")
            .arg(program)
            .env_clear();
        Ok(command)
    }

    /// Confines the process, and replaces it with the program.
    pub fn enter(
        &self,
        program: &Path,
        arguments: &[OsString],
    ) -> Result<Infallible, ConfineError> {
        let unrunnable = |error| ConfineError::Program(program.into(), error);
        // Open the program before confinement, since the jail's user may be unable to reach it by name.
        let binary = File::open(program).map_err(unrunnable)?;
        let parent = rustix::process::getppid();
        self.confine(program)?;
        // The parent-death signal is set only now, since a change of user clears it.
        set_parent_process_death_signal(self.dies_with_parent.then_some(Signal::KILL))
            .map_err(io::Error::from)?;
        if self.dies_with_parent && rustix::process::getppid() != parent {
            return Err(unrunnable(io::Error::other("its parent has gone")));
        }
        // Unblock all signals. Cloud Hypervisor complains if it inherits the mask that a supervisor has set.
        nix::sys::signal::SigSet::empty().thread_set_mask().map_err(io::Error::from)?;
        let path = format!("/proc/self/fd/{}", binary.as_raw_fd());
        Err(unrunnable(Command::new(path).arg0(program).args(arguments).exec()))
    }

    fn confine(&self, program: &Path) -> Result<(), ConfineError> {
        // A program that was built by hand keeps its firmware and libraries beside it.
        let prefix = program.ancestors().nth(2).unwrap_or(program);
        let beside = ["share", "lib"].map(|name| prefix.join(name));
        let readable: Vec<_> = SYSTEM
            .iter()
            .map(Path::new)
            .chain(beside.iter().chain(&self.readable).map(AsRef::as_ref))
            .chain([program])
            .collect();
        let writable: Vec<_> = [".", "/dev/null"]
            .iter()
            .map(Path::new)
            .chain(self.writable.iter().map(AsRef::as_ref))
            .collect();
        let paths = AllowedPaths { readable: &readable, writable: &writable, group: self.group };
        if self.confinement.account.is_some() && self.privilege != Privilege::None {
            leave_network()?;
        }
        if let (Privilege::Root, Some(account)) = (self.privilege, self.confinement.account) {
            let (own, root) = (nix::unistd::Uid::from_raw(account.uid), nix::unistd::ROOT);
            nix::unistd::setresuid(own, root, root)
                .map_err(|error| ConfineError::Account(account.uid, error))?;
            return self.confinement.apply_landlock_alone(&paths);
        }
        let overrides = self.privilege == Privilege::OpensAny && self.confinement.account.is_some();
        if overrides {
            hide_all_but(&[&readable[..], &writable].concat())?;
        }
        let kept = if overrides { CapabilitySet::DAC_OVERRIDE } else { CapabilitySet::empty() };
        rustix::thread::set_keep_capabilities(overrides).map_err(io::Error::from)?;
        self.confinement.apply_keeping(&paths, kept)?;
        if overrides {
            let all = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
            set_capabilities(None, all)
                .and_then(|()| configure_capability_in_ambient_set(kept, true))
                .map_err(io::Error::from)?;
            Syscalls::default().allow(&BEYOND_LANDLOCK).forbid()?;
        }
        forbid_new_syscalls()
    }
}

/// Changes to a new root in which only these paths exist. Landlock does not keep a program from connecting to a
/// Unix socket, and `CAP_DAC_OVERRIDE` would let it connect to any socket that it can name.
fn hide_all_but(paths: &[&Path]) -> io::Result<()> {
    const ROOT: &str = ".root";
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    fs::create_dir(ROOT)?;
    mount("root", ROOT, "tmpfs", MountFlags::empty(), c"mode=755")?;
    let is_file_of_ours = |path: &&&Path| path.starts_with("/proc/self");
    for path in paths.iter().filter(|path| path.exists() && !is_file_of_ours(path)) {
        let place = Path::new(ROOT).join(path.strip_prefix("/").unwrap_or("work".as_ref()));
        fs::create_dir_all(if path.is_dir() { &place } else { place.parent().unwrap_or(&place) })?;
        if !place.exists() {
            File::create(&place)?;
        }
        mount_bind_recursive(*path, &place)?;
    }
    rustix::process::chroot(ROOT)?;
    std::env::set_current_dir("/work")
}

/// The calls that Landlock does not restrict and `CAP_DAC_OVERRIDE` would allow on any file. io_uring is
/// here too, since its writes could outlive their process.
const BEYOND_LANDLOCK: [i64; 12] = {
    use libc::*;
    [
        SYS_setxattr,
        SYS_lsetxattr,
        SYS_fsetxattr,
        SYS_removexattr,
        SYS_lremovexattr,
        SYS_fremovexattr,
        SYS_truncate,
        SYS_utime,
        SYS_utimes,
        SYS_futimesat,
        SYS_utimensat,
        SYS_io_uring_setup,
    ]
};

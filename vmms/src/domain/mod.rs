//! The VM of a Linux component, under any of the three VMMs: booting, snapshotting and restoring it.
//!
//! Its only devices are a serial line and the window, as virtio-pmem. A VMM finds each file under a
//! fixed name in its directory, which is a link to a descriptor, so a snapshot names no path of the host.

mod api;
mod cloud_hypervisor;
mod firecracker;
mod qemu;
mod store;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_host::process::Process;
use bulkhead_host::sandbox::confine::Confinement;
use bulkhead_host::sandbox::jail::{Jail, pass_to_children};
use tempfile::TempDir;

use self::api::Api;
pub use self::store::{Snapshot, Store, remove_scratch, scratch_prefix};
use crate::machine::{Accelerator, Host, INITRD, KERNEL, Vmm, find, jail, open_terminal};

const WINDOW: &str = "window";
const MEMORY: &str = "memory";

#[derive(Debug, thiserror::Error)]
pub enum DomainError {
    #[error("cannot run {0}: {1}")]
    Unsupported(Vmm, String),
    #[error("the VMM refused: {0}")]
    Refused(String),
    #[error("the snapshot is damaged")]
    Damaged,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The files in which a VMM keeps all of a snapshot but the memory, by name.
type State = BTreeMap<String, Vec<u8>>;

/// What differs between VMMs, for a domain.
pub(crate) trait DomainDriver {
    fn arguments(&self, run: &Run, dir: &Path) -> Result<Vec<String>, DomainError>;

    /// Once the VMM has been started.
    fn restore(&self, state: &State, run: &Run, api: &Api) -> Result<(), DomainError>;

    /// Stops the guest, and leaves its memory in [`MEMORY`].
    fn save(&self, api: &Api) -> Result<State, DomainError>;
}

/// All that a domain's boot reads, and so all that the key of its first snapshot has.
pub struct Hardware {
    pub vmm: Vmm,
    program: PathBuf,
    accelerator: Accelerator,
    kvm_group: Option<u32>,
    pub mebibytes: u64,
    pub kernel: File,
    pub initrd: File,
}

/// Whether this host can run a domain under the VMM.
pub fn check(vmm: Vmm, host: &Host) -> Result<(), DomainError> {
    choose(vmm, host).map(drop)
}

fn choose(vmm: Vmm, host: &Host) -> Result<(PathBuf, Accelerator), DomainError> {
    // A domain needs no jailer, and so no root.
    let (driver, name) = (vmm.driver(), vmm.driver().programs()[0]);
    let program =
        find(name).map_err(|_| format!("{name} is not on PATH; {}", driver.how_to_install()));
    let accelerator = if vmm == Vmm::Qemu { driver.accelerator(host) } else { host.require_kvm() };
    program
        .and_then(|program| Ok((program, accelerator?)))
        .map_err(|why| DomainError::Unsupported(vmm, why))
}

impl Hardware {
    pub fn new(vmm: Vmm, mebibytes: u64, [kernel, initrd]: [File; 2]) -> Result<Self, DomainError> {
        let host = Host::examine();
        let (program, accelerator) = choose(vmm, &host)?;
        Ok(Self {
            vmm,
            program,
            accelerator,
            kvm_group: host.linux_kvm.unwrap_or_default(),
            mebibytes,
            kernel,
            initrd,
        })
    }

    /// Without the kernel and the initrd, which their image knows better.
    pub fn fingerprint(&self) -> io::Result<String> {
        let (program, processors) =
            (self.program.metadata()?, fs::read_to_string("/proc/cpuinfo")?);
        let is_seen = |line: &&str| {
            ["model name", "flags", "microcode"].iter().any(|field| line.starts_with(field))
        };
        let processor = Vec::from_iter(processors.lines().filter(is_seen).take(3));
        let host = (self.accelerator == Accelerator::Kvm)
            .then(|| (processor, rustix::system::uname().release().to_owned()));
        Ok(format!(
            "{:?}",
            (&self.program, program.len(), program.modified()?, host, self.mebibytes)
        ))
    }
}

/// One start of a VMM.
pub struct Run<'a> {
    pub hardware: &'a Hardware,
    pub confinement: Confinement,
    pub window: &'a Fd,
    /// Without one it boots.
    pub snapshot: Option<&'a Snapshot>,
    /// It will be saved, and will never see a tenant. Only then is its memory in a file.
    pub is_template: bool,
}

impl Run<'_> {
    fn kernel_arguments(&self) -> String {
        // On a panic it stays, so that the runner reads why. Pages that are freed are zeroed, for snapshots to leave out.
        let zeroes = u8::from(self.is_template);
        format!(
            "console=ttyS0 loglevel=3 panic=0 oops=panic no_timer_check random.trust_cpu=on init_on_free={zeroes} rdinit=/init"
        )
    }

    fn has_memory_file(&self) -> bool {
        self.is_template || self.snapshot.is_some()
    }
}

/// The VMM dies with this, and with the thread that started it.
pub struct Vm {
    vmm: Vmm,
    child: Child,
    pub process: Process,
    /// The guest's serial line, with the VMM's complaints.
    pub terminal: File,
    dir: Option<TempDir>,
}

impl Vm {
    /// `scratch` is a directory in which it gets one of its own.
    pub fn start(run: &Run, scratch: &Path) -> Result<Self, DomainError> {
        let (Hardware { vmm, kernel, initrd, program, mebibytes, .. }, dir) = (
            run.hardware,
            TempDir::with_prefix_in(scratch_prefix(std::process::id() as i32), scratch)?,
        );
        let (driver, path) = (vmm.driver(), |name: &str| dir.path().join(name));
        let images = [pass_to_children(kernel)?, pass_to_children(initrd)?];
        for (name, target) in [KERNEL, INITRD, WINDOW]
            .into_iter()
            .zip(images.iter().chain([&pass_to_children(run.window)?]))
        {
            symlink(target, path(name))?;
        }
        match run.snapshot {
            _ if run.is_template => {
                let memory = File::create_new(path(MEMORY))?;
                memory.set_len(mebibytes << 20)?;
                run.snapshot.iter().try_for_each(|snapshot| snapshot.copy_memory(&memory))?;
                memory.set_permissions(PermissionsExt::from_mode(0o666))?;
            }
            Some(snapshot) => symlink(pass_to_children(&snapshot.memory)?, path(MEMORY))?,
            None => {}
        }
        let arguments = driver.arguments(run, dir.path())?;
        fs::set_permissions(&dir, PermissionsExt::from_mode(0o700))?;
        chown(&dir, run.confinement.account.map(|account| account.uid), None)?;

        let jail = Jail {
            readable: images.into(),
            dies_with_parent: true,
            ..jail::jail(run.confinement, run.hardware.kvm_group)
        };
        let (terminal, theirs) = open_terminal()?;
        let mut command = jail.command(program)?;
        command
            .args(arguments)
            .current_dir(&dir)
            .stdin(theirs.try_clone()?)
            .stdout(theirs.try_clone()?)
            .stderr(theirs);
        let child = command.spawn()?;
        drop(command);
        let mut vm = Self {
            vmm: *vmm,
            process: Process::open(child.id() as i32)?,
            child,
            terminal,
            dir: Some(dir),
        };
        if let Some(snapshot) = run.snapshot {
            driver
                .restore(&snapshot.state()?, run, &vm.api()?)
                .map_err(|error| vm.explain(error))?;
        }
        Ok(vm)
    }

    fn api(&self) -> io::Result<Api<'_>> {
        Api::new(self.dir.as_ref().ok_or(io::ErrorKind::NotFound)?.path(), &self.process)
    }

    /// A VMM that has ended says why on its terminal.
    fn explain(&mut self, error: DomainError) -> DomainError {
        let mut said = Vec::new();
        if self.process.ends_within(Duration::from_millis(100)) {
            let _ = io::Read::read_to_end(&mut self.terminal, &mut said);
        }
        let said = String::from_utf8_lossy(&said);
        said.lines()
            .rfind(|line| !line.trim().is_empty())
            .map_or(error, |line| DomainError::Refused(line.trim().into()))
    }

    /// For a template.
    pub fn save(mut self, key: &str) -> Result<Snapshot, DomainError> {
        let state = self.vmm.driver().save(&self.api()?).map_err(|error| self.explain(error))?;
        self.process.kill();
        self.child.wait()?;
        Snapshot::take(key, &self.api()?.open(MEMORY)?, &state)
    }

    /// Once it runs, the VMM needs none of its files, and nobody can reach its socket any more.
    pub fn remove_files(&mut self) {
        self.dir = None;
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.process.kill();
        let _ = self.child.wait();
    }
}

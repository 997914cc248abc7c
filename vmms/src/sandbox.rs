//! What a tender needs from a running component, whichever way it is isolated.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::entry::Phase;
use bulkhead_abi::{Page, Window};
use bulkhead_host::clock::CpuClock;
use bulkhead_host::ipc::{Fd, IpcError};
use bulkhead_host::memory::{self, Shared, Sharing};
use bulkhead_host::process::await_readable;
use bulkhead_host::sandbox::confine::{Confinement, Syscalls};
use bulkhead_host::sandbox::secret;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
use vm_memory::{VolatileMemory, VolatileSlice};

use crate::layout::Layout;
use crate::process::Launcher;
use crate::sealed::Hypervisor;
use crate::{Boot, Image, Snapshot};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Isolation {
    Microvm,
    Process,
}

#[derive(Debug, thiserror::Error)]
pub enum VmmError {
    #[error(
        "no usable /dev/kvm ({0}); use --isolation process to run the component in a confined process instead"
    )]
    NoKvm(io::Error),
    #[error("KVM refused to {0}")]
    Kvm(&'static str, #[source] kvm_ioctls::Error),
    #[error("the launcher of component processes failed")]
    Launcher(#[from] IpcError),
    #[error("the image did not boot: {0}")]
    Boot(String),
    #[error("the snapshot is damaged")]
    DamagedSnapshot,
    #[error("the vCPU thread has ended")]
    VcpuGone,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// How a component stopped running.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Booted,
    /// By its own doing.
    Crashed,
    /// By someone else's.
    Killed,
}

/// All that one run of an image is given.
pub(crate) struct RunContext<'a> {
    pub phase: Phase,
    pub layout: &'a Layout,
    pub memory: &'a Fd,
    pub window: &'a Fd,
    pub window_bytes: usize,
    pub doorbell: &'a Fd,
    /// Its stack must be locked in memory.
    pub holds_keys: bool,
}

impl RunContext<'_> {
    pub fn sharing(&self) -> Sharing {
        match self.phase {
            Phase::Boot => Sharing::Shared,
            Phase::Serve => Sharing::CopyOnWrite,
        }
    }
}

pub(crate) trait Executor {
    fn start(&mut self) -> Result<(), VmmError>;
    fn stop(&mut self);
    fn wake(&self);
    fn interrupt(&self) {}
    fn guest_exits(&self) -> Option<u64> {
        None
    }
    fn exit(&mut self) -> Option<Exit>;
    fn cpu_clock(&self) -> Option<CpuClock>;
    fn pid(&self) -> Option<i32>;
}

/// A place in which one snapshot runs, generation after generation.
pub struct Sandbox<P: Page> {
    executor: Box<dyn Executor>,
    window: Shared<Window<P>>,
    holds_keys: bool,
}

impl<P: Page> Drop for Sandbox<P> {
    /// The window's file may outlive the mapping that locks it.
    fn drop(&mut self) {
        if self.holds_keys {
            self.executor.stop();
            for range in P::SECRETS.iter().cloned() {
                secret::wipe(self.window.mapping(), range);
            }
        }
    }
}

impl<P: Page> Sandbox<P> {
    pub fn window(&self) -> &Window<P> {
        &self.window
    }

    pub fn window_file(&self) -> &Fd {
        self.window.file()
    }

    pub fn window_bytes(&self) -> VolatileSlice<'_> {
        self.window.mapping().as_volatile_slice()
    }

    /// Runs the snapshot from its beginning. The sandbox must be stopped.
    pub fn start(&mut self) -> Result<(), VmmError> {
        self.executor.start()
    }

    /// Returns once the component can no longer touch the window.
    pub fn stop(&mut self) {
        self.executor.stop();
    }

    pub fn wake(&self) {
        self.executor.wake();
    }

    /// Makes a vCPU leave the guest. It follows a change of [`bulkhead_host::sched::affinity`], and goes on.
    pub fn interrupt(&self) {
        self.executor.interrupt();
    }

    /// How often a vCPU has left the guest.
    pub fn guest_exits(&self) -> Option<u64> {
        self.executor.guest_exits()
    }

    /// Reported once. The monitor's doorbell rings when there is one.
    pub fn exit(&mut self) -> Option<Exit> {
        self.executor.exit()
    }

    pub fn cpu_time(&self) -> Duration {
        self.executor.cpu_clock().map(CpuClock::read).unwrap_or_default()
    }

    /// Under process isolation.
    pub fn pid(&self) -> Option<i32> {
        self.executor.pid()
    }

    /// What the component wrote as it panicked, as printable ASCII.
    pub fn panic_message(&self) -> String {
        let bytes = self
            .window
            .panic_message
            .iter()
            .map(|byte| byte.load(Relaxed))
            .take_while(|&byte| byte != 0);
        bytes.map(|byte| if byte.is_ascii_graphic() { byte as char } else { ' ' }).collect()
    }
}

enum Mechanism {
    Sealed(Hypervisor),
    Process(Launcher),
}

/// Makes snapshots and sandboxes. Create it before confining the process; it works afterwards.
pub struct Monitor {
    mechanism: Mechanism,
    doorbell: Fd,
    holds_keys: bool,
}

impl Monitor {
    /// If its components will hold keys, it keeps those out of swap, or makes no sandbox.
    pub fn new(
        isolation: Isolation,
        confinement: Confinement,
        holds_keys: bool,
    ) -> Result<Self, VmmError> {
        if holds_keys {
            secret::raise_limit();
        }
        let mechanism = match isolation {
            Isolation::Microvm => Mechanism::Sealed(Hypervisor::open()?),
            Isolation::Process => Mechanism::Process(Launcher::spawn(confinement)?),
        };
        let doorbell =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(io::Error::from)?;
        Ok(Self { mechanism, doorbell: doorbell.into(), holds_keys })
    }

    /// An eventfd that is written when a component rings or exits.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// False once no sandbox can be started any more.
    pub fn is_usable(&self) -> bool {
        match &self.mechanism {
            Mechanism::Sealed(_) => true,
            Mechanism::Process(launcher) => launcher.is_alive(),
        }
    }

    /// Adds the system calls that only this isolation needs.
    pub fn allow_syscalls(
        &self,
        list: Syscalls,
    ) -> Result<Syscalls, bulkhead_host::sandbox::confine::ConfineError> {
        let list = if self.holds_keys { list.allow(&[libc::SYS_mlock]) } else { list };
        match self.mechanism {
            Mechanism::Sealed(_) => crate::sealed::allow_syscalls(list),
            Mechanism::Process(_) => Ok(list.allow(&[libc::SYS_pidfd_send_signal])),
        }
    }

    /// Starts to boot the image at a new random address. The doorbell rings when that is over.
    pub fn begin_boot<P: Page>(&self, image: &Image) -> Result<Boot<P>, VmmError> {
        let layout = Layout::draw(image)?;
        let memory = memory::anonymous_file("bulkhead-boot", layout.memory_bytes)?;
        image.load(&memory, layout.base)?;
        Boot::start(self.new_sandbox(Phase::Boot, &layout, &memory)?, layout, memory)
    }

    /// Boots the image, and waits for that.
    pub fn boot<P: Page>(&self, image: &Image) -> Result<Snapshot, VmmError> {
        let mut boot = self.begin_boot::<P>(image)?;
        loop {
            match boot.poll()? {
                Some(snapshot) => return Ok(snapshot),
                None => self.await_doorbell(),
            }
        }
    }

    /// Waits a moment at most.
    pub fn await_doorbell(&self) {
        await_readable(&[self.doorbell()], Some(Duration::from_millis(10)));
        self.reset_doorbell();
    }

    /// A component process can fill the counter, which would silence its successors.
    pub fn reset_doorbell(&self) {
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
    }

    /// A fresh sandbox, stopped.
    pub fn sandbox<P: Page>(&self, snapshot: &Snapshot) -> Result<Sandbox<P>, VmmError> {
        if !snapshot.is_intact()? {
            return Err(VmmError::DamagedSnapshot);
        }
        self.new_sandbox(Phase::Serve, &snapshot.layout, &snapshot.memory)
    }

    fn new_sandbox<P: Page>(
        &self,
        phase: Phase,
        layout: &Layout,
        memory: &Fd,
    ) -> Result<Sandbox<P>, VmmError> {
        let window = Shared::<Window<P>>::create("bulkhead-window")?;
        let holds_keys = self.holds_keys && phase == Phase::Serve;
        if holds_keys {
            for range in P::SECRETS.iter().cloned() {
                secret::lock(window.mapping(), range)?;
            }
        }
        let context = RunContext {
            phase,
            layout,
            memory,
            window: window.file(),
            window_bytes: size_of::<Window<P>>(),
            doorbell: &self.doorbell,
            holds_keys,
        };
        let executor: Box<dyn Executor> = match &self.mechanism {
            Mechanism::Sealed(hypervisor) => Box::new(hypervisor.microvm(&context)?),
            Mechanism::Process(launcher) => Box::new(launcher.component(&context)?),
        };
        Ok(Sandbox { executor, window, holds_keys })
    }
}

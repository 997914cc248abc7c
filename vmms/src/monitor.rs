//! The tender's way to boot a sealed image and to make sandboxes, under either isolation.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bulkhead_abi::entry::Phase;
use bulkhead_abi::{Page, Window};
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, Shared};
use bulkhead_host::process::await_readable;
use bulkhead_host::sandbox::confine::{Confinement, Syscalls};
use bulkhead_host::sandbox::secret;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

use crate::boot::Boot;
use crate::error::VmmError;
use crate::executor::{Executor, RunContext};
use crate::image::Image;
use crate::layout::Layout;
use crate::process::Launcher;
use crate::sandbox::Sandbox;
use crate::sealed::Hypervisor;
use crate::snapshot::Snapshot;

/// What separates a component from its tender.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Isolation {
    Microvm,
    Process,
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
    /// With `holds_keys`, each sandbox locks its keys in memory, and cannot be made if that fails.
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

    /// The *doorbell*: an eventfd that wakes the tender. It is written when a component signals the tender or exits.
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

    /// Starts to boot the image at a new random address. The doorbell rings when the boot ends.
    pub fn begin_boot<P: Page>(&self, image: &Image) -> Result<Boot<P>, VmmError> {
        let layout = Layout::draw(&image.regions, image.entry)?;
        let memory = memory::anonymous_file("bulkhead-boot", layout.memory_bytes)?;
        image.load(&memory, layout.base)?;
        Boot::start(self.new_sandbox(Phase::Boot, &layout, &memory)?, layout, memory)
    }

    /// Boots the image, waits until it is ready, and returns its snapshot.
    pub fn boot<P: Page>(&self, image: &Image) -> Result<Snapshot, VmmError> {
        let mut boot = self.begin_boot::<P>(image)?;
        loop {
            match boot.poll()? {
                Some(snapshot) => return Ok(snapshot),
                None => self.await_doorbell(),
            }
        }
    }

    /// Waits up to 10 ms for the doorbell, and resets it.
    pub fn await_doorbell(&self) {
        await_readable(&[self.doorbell()], Some(Duration::from_millis(10)));
        self.reset_doorbell();
    }

    /// Empties the doorbell's counter. A component process can fill it, which would keep later
    /// generations from ringing.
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
        Ok(Sandbox::new(executor, window, holds_keys))
    }
}

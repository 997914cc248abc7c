//! Doorbells: how one side of a window wakes the other and tells it to look at the window.

use std::io;
use std::os::fd::AsFd;

use bulkhead_host::ipc::Fd;
use bulkhead_host::process::await_readable;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

/// The byte that rings the doorbell of a domain in a VM. It is sent on the serial line, among the kernel's messages.
pub const RING: u8 = 0;

/// An eventfd by which one thread or process wakes another on the same kernel. A bell serves as the doorbell between
/// the tender and a domain without a VM, and also wakes the init's own threads.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bell(pub Fd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Resets the bell, and returns whether it had been rung.
    pub fn silence(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    pub fn wait(&self) {
        await_readable(&[self.0.as_fd()], None);
        self.silence();
    }
}

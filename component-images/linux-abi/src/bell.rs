//! How one side of a window tells the other to look at it.

use std::io;
use std::os::fd::AsFd;

use bulkhead_host::ipc::Fd;
use bulkhead_host::process::await_readable;
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

/// The doorbell of a domain in a VM: this byte on the serial line, among the kernel's messages.
pub const RING: u8 = 0;

/// A doorbell between threads or processes of one kernel: an eventfd.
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

//! The init of a Linux component, or *domain*. It starts a stock vhost-user daemon, and passes
//! requests between that daemon and the tender's window.
//!
//! In a microVM, `bulkhead-init` runs [`guest`] as the first process, and `guest` uses the other
//! modules. Under process isolation there is no VM, and the domain's runner on the host uses those
//! same modules in its place. The tender runs none of this crate.

pub mod daemon;
pub mod files;
pub mod frontend;
pub mod guest;
pub mod link;
pub mod watched;

use std::io;

use bulkhead_linux_abi::offer::Shortfall;
use bulkhead_linux_abi::{queue, window};

/// Why a domain's init, or the daemon that it runs, has failed.
#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error("cannot run {0}")]
    Spawn(String, #[source] io::Error),
    /// The daemon has failed, with this message.
    #[error("{0}")]
    Daemon(String),
    #[error("the daemon broke the vhost-user protocol")]
    Protocol(#[from] vhost::Error),
    #[error("the daemon {0}")]
    Unfit(String),
    #[error("the volume has data, and no ext4 filesystem that can be mounted")]
    NotExt4(#[source] io::Error),
    #[error("the image's init has window version {0}, and this program {VERSION}; run `bulkhead image build` again", VERSION = window::VERSION)]
    Version(u64),
    #[error(transparent)]
    ProtocolViolation(#[from] queue::ProtocolViolation),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for InitError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl From<Shortfall> for InitError {
    fn from(shortfall: Shortfall) -> Self {
        Self::Unfit(shortfall.to_string())
    }
}

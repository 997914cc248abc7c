//! A Linux component, or *domain*: a stock vhost-user daemon, its *engine*, behind a window of its own.
//!
//! Both sides compile [`window`] and [`queue`]. The rest is the init, which is the first process of a
//! domain's VM, or under process isolation a confined process of the host.

pub mod engine;
pub mod files;
pub mod frontend;
pub mod guest;
pub mod link;
pub mod queue;
pub mod window;

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error("cannot run {0}")]
    Spawn(String, #[source] io::Error),
    /// In its own words.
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

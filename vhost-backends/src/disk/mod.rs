//! The host resource of the storage service: a raw file or a block device.

mod calls;
mod device;
mod image;
mod uring;

pub use calls::{DiskCalls, FULL_RETRY_INTERVAL, Progress};
pub use device::offered_device;
pub use image::{DiskError, DiskHandle, DiskImage};
pub use uring::check_io_uring;

use crate::port::Direction;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskOp {
    Read,
    Write,
    Flush,
    Punch,
    Zero,
    Fill,
}

impl DiskOp {
    pub fn changes_disk(self) -> bool {
        match self {
            Self::Read | Self::Flush => false,
            Self::Write | Self::Punch | Self::Zero | Self::Fill => true,
        }
    }

    /// The part of the chain that the operation moves bytes to or from.
    pub fn payload(self) -> Option<Direction> {
        match self {
            Self::Read => Some(Direction::Writable),
            Self::Write => Some(Direction::Readable),
            Self::Flush | Self::Punch | Self::Zero | Self::Fill => None,
        }
    }
}

/// A call that has passed the grant check.
#[derive(Debug, Clone, Copy)]
pub struct HostCall {
    pub op: DiskOp,
    pub offset: u64,
    pub start: u32,
    pub len: u32,
}

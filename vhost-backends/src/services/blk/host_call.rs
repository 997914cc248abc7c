//! One call on a disk's files.

use crate::vhost_user::Direction;

/// What a call does to the image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskOp {
    Read,
    Write,
    /// A write that is durable once it is over.
    Commit,
    Flush,
    Punch,
    Zero,
    Fill,
}

impl DiskOp {
    pub fn changes_disk(self) -> bool {
        match self {
            Self::Read | Self::Flush => false,
            Self::Write | Self::Commit | Self::Punch | Self::Zero | Self::Fill => true,
        }
    }

    /// The part of the chain that the operation moves bytes to or from.
    pub fn payload(self) -> Option<Direction> {
        match self {
            Self::Read => Some(Direction::Writable),
            Self::Write | Self::Commit => Some(Direction::Readable),
            Self::Flush | Self::Punch | Self::Zero | Self::Fill => None,
        }
    }
}

/// A call that has passed the grant check.
#[derive(Debug, Clone, Copy)]
pub struct HostCall {
    pub op: DiskOp,
    /// Zero for the image, or else the number of a backing file.
    pub layer: u8,
    pub offset: u64,
    pub start: u32,
    pub len: u32,
}

impl HostCall {
    /// The most room that the call can take on the disk.
    pub(super) fn growth(self) -> u64 {
        if self.op.changes_disk() && self.op != DiskOp::Punch { self.len.into() } else { 0 }
    }
}

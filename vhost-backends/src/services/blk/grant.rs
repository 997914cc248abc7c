//! The check of a disk's commands.

use bulkhead_abi::blk::{JOURNAL_RECORDS, MAX_LAYERED_COMMANDS, Op, SCRATCH_BYTES};
use bulkhead_abi::{Call, Command, MAX_COMMANDS_PER_REQUEST};

use super::host_call::{DiskOp, HostCall};
use crate::tender::grant::{Violation, require};
use crate::vhost_user::Direction;

pub const BEYOND_DISK: Violation = Violation::Beyond("the disk");

/// What a disk's component may reach.
#[derive(Debug, Clone, Copy)]
pub struct DiskGrant {
    /// How far into the image's file the component may reach.
    pub bytes: u64,
    pub read_only: bool,
    /// The number of layers, or zero for a raw disk. A component with layers may also read the backing files,
    /// and use the scratch and the journal.
    pub layers: u8,
}

/// A command that has passed the check.
#[derive(Debug)]
pub enum DiskAction {
    /// No host call is needed.
    Reply,
    /// A call on the image, with any payload in the request's buffers.
    Call(HostCall),
    /// A transfer between the image and the scratch. Its `start` is an offset in the scratch.
    ScratchCall(HostCall),
    /// A copy between the scratch and this part of the request.
    Copy(Direction),
    /// Zeroes some of the request's writable bytes.
    Clear,
    /// The request sleeps until another wakes it.
    Wait,
    /// Sets a record of the journal.
    SetRecord,
    /// Looks for the next data in a backing file.
    SkipHole(HostCall),
}

impl DiskGrant {
    pub fn has_layers(self) -> bool {
        self.layers > 0
    }

    pub fn max_commands(self) -> u32 {
        if self.has_layers() { MAX_LAYERED_COMMANDS } else { MAX_COMMANDS_PER_REQUEST }
    }

    /// Checks a command against the grant, and returns what the tender is to do. `lengths` gives the lengths of
    /// the request's readable and writable parts.
    #[inline]
    pub fn check(
        self,
        Command { call, reply }: &Command,
        lengths: impl Fn(Direction) -> u32,
    ) -> Result<DiskAction, Violation> {
        let op = Op::from_repr(call.op).ok_or(Violation::UnknownOp(call.op))?;
        let in_chain = |direction, start: u32, len: u32| {
            require(
                u64::from(start) + u64::from(len) <= lengths(direction).into(),
                Violation::BeyondChain,
            )
        };
        require(usize::from(reply.len) <= reply.bytes.len(), Violation::BeyondChain)?;
        in_chain(Direction::Writable, reply.at, reply.len.into())?;
        in_chain(Direction::Writable, 0, reply.written)?;
        let Call { resource, offset, start, len, .. } = *call;
        let with_chain = |op: DiskOp| {
            let call = self.check_call(op, call)?;
            op.payload().map_or(Ok(()), |direction| in_chain(direction, start, len))?;
            Ok(DiskAction::Call(call))
        };
        let with_scratch = |op| {
            in_scratch(start.into(), len)
                .and(self.check_call(op, call))
                .map(DiskAction::ScratchCall)
        };
        let copy = |direction| {
            in_chain(direction, start, len)
                .and(in_scratch(offset, len))
                .and(Ok(DiskAction::Copy(direction)))
        };
        match op {
            Op::Reply => Ok(DiskAction::Reply),
            Op::Read => with_chain(DiskOp::Read),
            Op::Write => with_chain(DiskOp::Write),
            Op::Flush => with_chain(DiskOp::Flush),
            Op::Punch => with_chain(DiskOp::Punch),
            Op::Zero => with_chain(DiskOp::Zero),
            Op::Fill => with_chain(DiskOp::Fill),
            _ if self.layers == 0 => Err(Violation::NoSuchResource),
            Op::ReadToScratch => with_scratch(DiskOp::Read),
            Op::WriteFromScratch => with_scratch(DiskOp::Write),
            Op::WriteDurably => with_scratch(DiskOp::Commit),
            Op::CopyToScratch => copy(Direction::Readable),
            Op::CopyFromScratch => copy(Direction::Writable),
            // The length is limited to that of the scratch, since the I/O thread does this synchronously.
            Op::ZeroBuffer => in_chain(Direction::Writable, start, len)
                .and(in_scratch(0, len))
                .and(Ok(DiskAction::Clear)),
            Op::Wait => Ok(DiskAction::Wait),
            Op::SetRecord => {
                require(usize::from(resource) < JOURNAL_RECORDS, Violation::BeyondJournal)
                    .and(Ok(DiskAction::SetRecord))
            }
            Op::SkipHole if resource > 0 => {
                self.check_call(DiskOp::Read, call).map(DiskAction::SkipHole)
            }
            // Only an image job may use these operations, and it checks them itself.
            Op::SetLength | Op::SkipHole | Op::Export | Op::Argon2 => {
                Err(Violation::NoSuchResource)
            }
        }
    }

    pub fn check_call(
        self,
        op: DiskOp,
        &Call { resource, offset, start, len, .. }: &Call,
    ) -> Result<HostCall, Violation> {
        require(resource < self.layers.max(1).into(), Violation::NoSuchResource)?;
        // The component may read a backing file at any offset.
        let bytes = if resource == 0 { self.bytes } else { i64::MAX as u64 };
        require(offset.checked_add(len.into()).is_some_and(|end| end <= bytes), BEYOND_DISK)?;
        let is_allowed =
            if resource == 0 { !(self.read_only && op.changes_disk()) } else { op == DiskOp::Read };
        require(is_allowed, Violation::ReadOnly)?;
        Ok(HostCall { op, layer: resource as u8, offset, start, len })
    }
}

pub fn in_scratch(start: u64, len: u32) -> Result<(), Violation> {
    require(start.saturating_add(len.into()) <= SCRATCH_BYTES as u64, Violation::BeyondScratch)
}

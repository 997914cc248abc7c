//! The one check between a component's commands and the world.

use bulkhead_abi::{Command, MAX_COMMANDS_PER_REQUEST, Op};

use crate::disk::{DiskOp, HostCall};
use crate::port::Direction;
use crate::requests::{Requests, Turn};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the component corrupted a ring of the window")]
    CorruptRing,
    #[error("a command has the unknown operation {0}")]
    UnknownOp(u8),
    #[error("a command answers a probe that is not out")]
    NoSuchProbe,
    #[error("a command names a request that does not await one")]
    NoSuchRequest,
    #[error("a request has taken too many commands")]
    TooManyCommands,
    #[error("a command reaches beyond its request's buffers")]
    BeyondChain,
    #[error("a command names a resource that was not granted")]
    NoSuchResource,
    #[error("a command reaches beyond the disk")]
    BeyondDisk,
    #[error("a command would change a read-only disk")]
    ReadOnly,
}

/// The resources that a component was given.
#[derive(Debug, Clone, Copy)]
pub struct Grant {
    pub disk_bytes: u64,
    pub read_only: bool,
}

#[derive(Debug)]
pub enum Granted {
    Alive(u64),
    /// The move on a request, in answer to the event with this number.
    Move {
        slot: usize,
        event: u64,
        call: Option<HostCall>,
    },
}

impl Grant {
    pub fn check(
        self,
        Command { call, reply }: &Command,
        requests: &Requests,
    ) -> Result<Granted, Violation> {
        let op = match Op::from_repr(call.op).ok_or(Violation::UnknownOp(call.op))? {
            Op::Alive => return Ok(Granted::Alive(call.request)),
            Op::Reply => None,
            Op::Read => Some(DiskOp::Read),
            Op::Write => Some(DiskOp::Write),
            Op::Flush => Some(DiskOp::Flush),
            Op::Punch => Some(DiskOp::Punch),
            Op::Zero => Some(DiskOp::Zero),
            Op::Fill => Some(DiskOp::Fill),
        };
        let slot = requests.find(call.request).ok_or(Violation::NoSuchRequest)?;
        let request = &requests[slot];
        let Turn::Component { event, .. } = request.turn() else {
            return Err(Violation::NoSuchRequest);
        };
        require(request.commands < MAX_COMMANDS_PER_REQUEST, Violation::TooManyCommands)?;

        let in_chain = |direction, start: u32, len: u32| {
            require(
                u64::from(start) + u64::from(len) <= request.chain.len(direction).into(),
                Violation::BeyondChain,
            )
        };
        require(usize::from(reply.len) <= reply.bytes.len(), Violation::BeyondChain)?;
        in_chain(Direction::Writable, reply.at, reply.len.into())?;
        in_chain(Direction::Writable, 0, reply.written)?;
        let Some(op) = op else { return Ok(Granted::Move { slot, event, call: None }) };

        require(call.resource == 0, Violation::NoSuchResource)?;
        let end = call.offset.checked_add(call.len.into());
        require(end.is_some_and(|end| end <= self.disk_bytes), Violation::BeyondDisk)?;
        require(!(self.read_only && op.changes_disk()), Violation::ReadOnly)?;
        if let Some(direction) = op.payload() {
            in_chain(direction, call.start, call.len)?;
        }
        let call = Some(HostCall { op, offset: call.offset, start: call.start, len: call.len });
        Ok(Granted::Move { slot, event, call })
    }
}

fn require(condition: bool, otherwise: Violation) -> Result<(), Violation> {
    if condition { Ok(()) } else { Err(otherwise) }
}

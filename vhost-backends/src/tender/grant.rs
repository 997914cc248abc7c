//! The one check between a component's commands and the world.

use bulkhead_abi::blk::{JOURNAL_RECORDS, MAX_LAYERED_COMMANDS, SCRATCH_BYTES};
use bulkhead_abi::net::{Discard, Forward};
use bulkhead_abi::{
    Call, Command, MAX_COMMANDS_PER_REQUEST, MAX_PORTS, Op, RECORDS_PER_PORT, SCRATCH_IN_BYTES,
    SCRATCH_OUT_BYTES,
};

use crate::services::blk::{DiskOp, HostCall};
use crate::tender::requests::{Requests, Turn};
use crate::vhost_user::{Chain, Direction};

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
    #[error("a command would change what is read-only")]
    ReadOnly,
    #[error("a command reaches beyond the scratch")]
    BeyondScratch,
    #[error("a command names a record that the journal does not have")]
    BeyondJournal,
    #[error("an order cannot be read")]
    Unreadable,
}

/// The resources that a component was given.
#[derive(Debug, Clone, Copy)]
pub enum Grant {
    Disk(DiskGrant),
    /// The receive queues and the journal of every port.
    Switch,
    /// What lies beneath one directory.
    Share {
        read_only: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct DiskGrant {
    /// Of the image's file.
    pub bytes: u64,
    pub read_only: bool,
    /// With any, also the backing files to read, the scratch and the journal.
    pub layers: u8,
}

#[derive(Debug)]
pub enum Granted {
    Alive(u64),
    /// The move on a request, in answer to the event with this number.
    Move {
        slot: usize,
        event: u64,
        action: Action,
    },
}

#[derive(Debug)]
pub enum Action {
    Reply,
    Call(HostCall),
    /// Its `start` is in the scratch.
    ScratchCall(HostCall),
    /// Between the scratch and this part of the request.
    Copy(Direction),
    Clear,
    Wait,
    Note,
    Forward,
    /// It is in the request's mailbox, and [`crate::services::fs::check`] is yet to see it.
    Order {
        read_only: bool,
    },
}

impl Grant {
    pub fn has_layers(self) -> bool {
        matches!(self, Self::Disk(DiskGrant { layers: 1.., .. }))
    }

    pub fn check(self, command: &Command, requests: &Requests) -> Result<Granted, Violation> {
        let op = Op::from_repr(command.call.op).ok_or(Violation::UnknownOp(command.call.op))?;
        if op == Op::Alive {
            return Ok(Granted::Alive(command.call.request));
        }
        let slot = requests.find(command.call.request).ok_or(Violation::NoSuchRequest)?;
        let request = &requests[slot];
        let Turn::Component { event, .. } = request.turn() else {
            return Err(Violation::NoSuchRequest);
        };
        let most = if self.has_layers() { MAX_LAYERED_COMMANDS } else { MAX_COMMANDS_PER_REQUEST };
        require(request.commands < most, Violation::TooManyCommands)?;
        let action = match self {
            Self::Disk(disk) => {
                disk.check(op, command, |direction| request.chain.len(direction))?
            }
            Self::Switch if op == Op::Forward => check_forward(&(*command).into(), &request.chain)?,
            Self::Share { read_only } if op == Op::Order => Action::Order { read_only },
            Self::Switch | Self::Share { .. } => return Err(Violation::NoSuchResource),
        };
        Ok(Granted::Move { slot, event, action })
    }
}

impl DiskGrant {
    /// `lengths` are those of the request's two parts.
    pub fn check(
        self,
        op: Op,
        Command { call, reply }: &Command,
        lengths: impl Fn(Direction) -> u32,
    ) -> Result<Action, Violation> {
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
            Ok(Action::Call(call))
        };
        let with_scratch = |op| {
            in_scratch(start.into(), len).and(self.check_call(op, call)).map(Action::ScratchCall)
        };
        let copy = |direction| {
            in_chain(direction, start, len)
                .and(in_scratch(offset, len))
                .and(Ok(Action::Copy(direction)))
        };
        match op {
            Op::Reply => Ok(Action::Reply),
            Op::Read => with_chain(DiskOp::Read),
            Op::Write => with_chain(DiskOp::Write),
            Op::Flush => with_chain(DiskOp::Flush),
            Op::Punch => with_chain(DiskOp::Punch),
            Op::Zero => with_chain(DiskOp::Zero),
            Op::Fill => with_chain(DiskOp::Fill),
            _ if self.layers == 0 => Err(Violation::NoSuchResource),
            Op::Load => with_scratch(DiskOp::Read),
            Op::Store => with_scratch(DiskOp::Write),
            Op::Commit => with_scratch(DiskOp::Commit),
            Op::Take => copy(Direction::Readable),
            Op::Give => copy(Direction::Writable),
            // No longer than a copy, since the tender does it on the spot.
            Op::Clear => in_chain(Direction::Writable, start, len)
                .and(in_scratch(0, len))
                .and(Ok(Action::Clear)),
            Op::Wait => Ok(Action::Wait),
            Op::Note => require(usize::from(resource) < JOURNAL_RECORDS, Violation::BeyondJournal)
                .and(Ok(Action::Note)),
            Op::Alive | Op::Forward | Op::Order | Op::SetLength | Op::SkipHole | Op::Emit => {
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
        // All of a backing file is the component's to read.
        let bytes = if resource == 0 { self.bytes } else { i64::MAX as u64 };
        require(
            offset.checked_add(len.into()).is_some_and(|end| end <= bytes),
            Violation::BeyondDisk,
        )?;
        let is_allowed =
            if resource == 0 { !(self.read_only && op.changes_disk()) } else { op == DiskOp::Read };
        require(is_allowed, Violation::ReadOnly)?;
        Ok(HostCall { op, layer: resource as u8, offset, start, len })
    }
}

pub fn in_scratch(start: u64, len: u32) -> Result<(), Violation> {
    require(start.saturating_add(len.into()) <= SCRATCH_BYTES as u64, Violation::BeyondScratch)
}

/// A port that has gone meanwhile is no violation: it is passed over.
fn check_forward(forward: &Forward, chain: &Chain) -> Result<Action, Violation> {
    let is_port = |port: u16| usize::from(port) < MAX_PORTS;
    require(is_port(forward.to) || forward.to >= Forward::MANY, Violation::NoSuchResource)?;
    let fits = chain.len(Direction::Readable) as usize <= SCRATCH_IN_BYTES;
    require(fits || forward.to == Forward::NOBODY, Violation::BeyondScratch)?;
    require(forward.rewritten as usize <= SCRATCH_OUT_BYTES, Violation::BeyondScratch)?;
    let is_reason = forward.discard == 0 || Discard::from_repr(forward.discard).is_some();
    require(is_reason, Violation::UnknownOp(forward.discard))?;
    let mut keys = forward.records().map(|(key, _)| key);
    let in_journal = keys.all(|key| is_port(key.port) && usize::from(key.index) < RECORDS_PER_PORT);
    require(in_journal, Violation::BeyondJournal).map(|()| Action::Forward)
}

pub fn require(condition: bool, otherwise: Violation) -> Result<(), Violation> {
    if condition { Ok(()) } else { Err(otherwise) }
}

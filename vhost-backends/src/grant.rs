//! The one check between a component's commands and the world.

use bulkhead_abi::net::{Discard, Forward};
use bulkhead_abi::{
    Call, Command, MAX_COMMANDS_PER_REQUEST, MAX_PORTS, Op, RECORDS_PER_PORT, SCRATCH_IN_BYTES,
    SCRATCH_OUT_BYTES,
};

use crate::disk::{DiskOp, HostCall};
use crate::port::{Chain, Direction};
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
    Disk {
        bytes: u64,
        read_only: bool,
    },
    /// The receive queues and the journal of every port.
    Switch,
    /// What lies beneath one directory.
    Share {
        read_only: bool,
    },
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
    Forward,
    /// It is on the request's desk, and [`crate::share::check`] is yet to see it.
    Order {
        read_only: bool,
    },
}

impl Grant {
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
        require(request.commands < MAX_COMMANDS_PER_REQUEST, Violation::TooManyCommands)?;
        let action = match self {
            Self::Disk { bytes, read_only } => {
                check_call(op, command, &request.chain, bytes, read_only)?
            }
            Self::Switch if op == Op::Forward => check_forward(&(*command).into(), &request.chain)?,
            Self::Share { read_only } if op == Op::Order => Action::Order { read_only },
            Self::Switch | Self::Share { .. } => return Err(Violation::NoSuchResource),
        };
        Ok(Granted::Move { slot, event, action })
    }
}

fn check_call(
    op: Op,
    Command { call, reply }: &Command,
    chain: &Chain,
    disk_bytes: u64,
    read_only: bool,
) -> Result<Action, Violation> {
    let in_chain = |direction, start: u32, len: u32| {
        require(
            u64::from(start) + u64::from(len) <= chain.len(direction).into(),
            Violation::BeyondChain,
        )
    };
    require(usize::from(reply.len) <= reply.bytes.len(), Violation::BeyondChain)?;
    in_chain(Direction::Writable, reply.at, reply.len.into())?;
    in_chain(Direction::Writable, 0, reply.written)?;
    let op = match op {
        Op::Reply => return Ok(Action::Reply),
        Op::Read => DiskOp::Read,
        Op::Write => DiskOp::Write,
        Op::Flush => DiskOp::Flush,
        Op::Punch => DiskOp::Punch,
        Op::Zero => DiskOp::Zero,
        Op::Fill => DiskOp::Fill,
        Op::Alive | Op::Forward | Op::Order => return Err(Violation::NoSuchResource),
    };
    let Call { resource, offset, start, len, .. } = *call;
    require(resource == 0, Violation::NoSuchResource)?;
    require(
        offset.checked_add(len.into()).is_some_and(|end| end <= disk_bytes),
        Violation::BeyondDisk,
    )?;
    require(!(read_only && op.changes_disk()), Violation::ReadOnly)?;
    op.payload().map_or(Ok(()), |direction| in_chain(direction, start, len))?;
    Ok(Action::Call(HostCall { op, offset, start, len }))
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

//! The part of the grant check that every service has. Each adds its own in `services/*/grant.rs`.
//!
//! The grant is all that a component may have the tender do: act on a request that awaits its command,
//! within that request's buffers, on the backend's own resources.

use bulkhead_abi::{Command, OP_ALIVE};

use super::requests::{RequestOwner, Requests};

/// How a component broke its grant. Any of these ends its generation.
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
    /// Names the service's own resource, such as "the disk".
    #[error("a command reaches beyond {0}")]
    Beyond(&'static str),
    #[error("a command would change what is read-only")]
    ReadOnly,
    #[error("a command reaches beyond the scratch")]
    BeyondScratch,
    #[error("a command names a record that the journal does not have")]
    BeyondJournal,
    #[error("an order cannot be read")]
    Unreadable,
}

/// What a command is the answer to.
#[derive(Debug)]
pub enum Answered {
    /// The probe with this event number.
    Probe(u64),
    /// The event with this number, which offered the request or reported its last host call.
    Request { slot: usize, event: u64 },
}

/// Finds what a command answers. No request may take more than `max_commands`.
#[inline]
pub fn identify(
    command: &Command,
    requests: &Requests,
    max_commands: u32,
) -> Result<Answered, Violation> {
    if command.call.op == OP_ALIVE {
        return Ok(Answered::Probe(command.call.request));
    }
    let slot = requests.find(command.call.request).ok_or(Violation::NoSuchRequest)?;
    let request = &requests[slot];
    let RequestOwner::Component { event, .. } = request.owner() else {
        return Err(Violation::NoSuchRequest);
    };
    require(request.commands < max_commands, Violation::TooManyCommands)?;
    Ok(Answered::Request { slot, event })
}

#[inline]
pub fn require(condition: bool, otherwise: Violation) -> Result<(), Violation> {
    if condition { Ok(()) } else { Err(otherwise) }
}

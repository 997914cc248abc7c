//! The check of an entropy source's commands. The component is granted nothing but its requests' buffers.

use bulkhead_abi::Call;
use bulkhead_abi::rng::{MAX_FILL_BYTES, OP_FILL};

use crate::tender::grant::{Violation, require};
use crate::vhost_user::{Chain, Direction};

/// Checks a command to fill a request, and returns how many bytes it gives to the tenant.
pub fn check(call: &Call, chain: &Chain) -> Result<u32, Violation> {
    require(call.op == OP_FILL, Violation::UnknownOp(call.op))?;
    require(call.len as usize <= MAX_FILL_BYTES, Violation::BeyondScratch)?;
    require(call.len <= chain.len(Direction::Writable), Violation::BeyondChain)?;
    Ok(call.len)
}

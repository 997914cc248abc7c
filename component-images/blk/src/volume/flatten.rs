//! Copying into the first layer all that the tenant would read from the others, so that those can go.

use alloc::boxed::Box;
use alloc::rc::Rc;

use bulkhead_abi::blk::{FLATTEN_FAILED, FLATTENED, Op};
use bulkhead_abi::{Call, Command};

use super::Volume;
use crate::error::Result;
use crate::qcow2::Place;

/// How many ranges one request copies or skips. A growth or a stop waits for the request, so it is short.
const STEPS: usize = 32;
const MOST_SKIPPED_BYTES: u64 = 1 << 30;

impl Volume {
    /// Serves a request from [`bulkhead_abi::blk::FLATTEN_PORT`].
    pub async fn flatten(self: Rc<Self>, request: u64, offset: u64) -> Command {
        let offset = self.flatten_from(offset).await.unwrap_or(FLATTEN_FAILED);
        let call = Call { op: Op::Reply as u8, completes: 1, request, offset, ..Call::default() };
        Command { call, ..Command::default() }
    }

    async fn flatten_from(&self, mut offset: u64) -> Result<u64> {
        let bytes = self.top().bytes;
        if offset >= bytes {
            self.tables.commit(self.top()).await?;
            self.host.flush().await?;
            return Ok(FLATTENED);
        }
        for _ in 0..STEPS {
            let most = bytes.saturating_sub(offset).min(MOST_SKIPPED_BYTES) as usize;
            match self.find(0, offset, most).await? {
                (0, _, len) | (_, Place::Zeros, len) => offset += len as u64,
                (layer, place, len) => match self.hole_at(layer, place, len).await? {
                    0 => Box::pin(self.copy_up(offset)).await?,
                    hole => offset += hole as u64,
                },
            }
        }
        Ok(offset)
    }
}

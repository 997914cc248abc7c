//! The record of one recovery, while it is being filled in.

use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_recovery::Cause;

use super::requests::Requests;
use crate::shared::state::{ListedRequest, RecoveryRecord, Text};
use crate::vhost_user::Direction;

/// A recovery's record in the making. It is published once the next generation has answered a probe, or has failed
/// too.
pub struct PostMortem {
    pub record: RecoveryRecord,
    pub detected_at: Duration,
}

impl PostMortem {
    /// `began` is the last sign of health, if that is known.
    pub fn new(
        cause: Cause,
        message: &str,
        began: Option<Duration>,
        detected_at: Duration,
    ) -> Self {
        let record = RecoveryRecord {
            unix_micros: clock::since_epoch().as_micros() as u64,
            detect_nanos: began
                .map_or(0, |began| detected_at.saturating_sub(began).as_nanos().max(1) as u64),
            cause: cause as u8,
            message: Text::new(message),
            ..RecoveryRecord::blank()
        };
        Self { record, detected_at }
    }

    /// The last sign of health, or else the detection.
    pub fn began(&self) -> Duration {
        self.detected_at.saturating_sub(Duration::from_nanos(self.record.detect_nanos))
    }

    /// Lists the requests in flight. Those that awaited a command come first, as the likely culprits.
    pub fn list(&mut self, requests: &Requests, header_bytes: usize) {
        let mut slots = requests.select(|_| true);
        slots.sort_by_key(|&slot| !requests[slot].is_at_component());
        for (listed, slot) in self.record.requests.iter_mut().zip(slots) {
            let request = &requests[slot];
            *listed = ListedRequest {
                port: request.port,
                queue: request.queue,
                descriptor: request.head,
                readable: request.chain.len(Direction::Readable),
                writable: request.chain.len(Direction::Writable),
                at_component: request.is_at_component().into(),
                header: [0; 16],
            };
            request.chain.read(0, &mut listed.header[..header_bytes]);
            self.record.listed += 1;
        }
    }
}

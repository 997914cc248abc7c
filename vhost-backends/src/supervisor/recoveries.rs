//! Reading the tender's records of recoveries.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use bulkhead_recovery::Cause;

use crate::shared::control::{InFlightRequest, Recovery};
use crate::shared::state::{KEPT_RECORDS, RecoveryRecord, SharedState};

/// The recoveries with these indexes that are still kept, oldest first.
pub fn recoveries(shared: &SharedState, indexes: Range<u64>) -> impl Iterator<Item = Recovery> {
    let first = indexes.start.max(indexes.end.saturating_sub(KEPT_RECORDS));
    (first..indexes.end).filter_map(|index| recovery(&shared.record(index)?))
}

fn recovery(record: &RecoveryRecord) -> Option<Recovery> {
    /// The end of the year 9999. Later dates cannot be printed.
    const LAST_UNIX_MICROS: u64 = 253_402_300_799_000_000;
    let micros = |nanos: u64| (nanos > 0).then(|| nanos.div_ceil(1000));
    let time =
        SystemTime::UNIX_EPOCH + Duration::from_micros(record.unix_micros.min(LAST_UNIX_MICROS));
    let requests =
        record.requests.iter().take(record.listed.into()).map(|request| InFlightRequest {
            port: request.port,
            queue: request.queue,
            descriptor: request.descriptor,
            readable_bytes: request.readable,
            writable_bytes: request.writable,
            at_component: request.at_component != 0,
            header: format!("{:032x}", u128::from_be_bytes(request.header)),
        });
    Some(Recovery {
        generation: record.generation,
        time: humantime::format_rfc3339_millis(time).to_string(),
        cause: Cause::from_repr(record.cause)?,
        step: Some(record.step).filter(|&step| step > 0),
        detect_micros: micros(record.detect_nanos),
        restore_micros: micros(record.restore_nanos),
        requests_replayed: record.replayed,
        message: record.message.printable(),
        requests: requests.collect(),
    })
}

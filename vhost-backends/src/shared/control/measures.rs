//! The counters that a backend reports only for metrics. All of it counts from the backend's start.

use bulkhead_recovery::Cause;
use serde::{Deserialize, Serialize};

/// The number of buckets in a histogram. Their bounds double from 8 µs to 8 s, and the last bucket
/// has no bound.
pub const BUCKETS: usize = 22;
const FIRST_BOUND_BITS: u32 = 3;

/// The counters and histograms of one backend.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measures {
    pub recoveries: Vec<RecoveryCount>,
    pub detection: Distribution,
    pub restore: Distribution,
    pub stall: Distribution,
    pub ports: Vec<PortTraffic>,
    /// The tender's resident memory, including the pages of tenants that it has touched.
    pub resident_bytes: u64,
    pub cpu_micros: u64,
    pub snapshot_bytes: u64,
}

/// How many recoveries had this cause and this step of the escalation.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RecoveryCount {
    pub cause: Cause,
    /// None for a takeover.
    pub step: Option<u8>,
    pub count: u64,
}

/// The requests' latency and bytes on one port.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortTraffic {
    pub name: String,
    pub latency: Distribution,
    pub bytes_from_tenant: u64,
    pub bytes_to_tenant: u64,
}

/// A histogram of times.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Distribution {
    pub counts: [u64; BUCKETS],
    pub sum_micros: u64,
}

impl Distribution {
    #[inline]
    pub fn bucket_of(micros: u64) -> usize {
        let bits = u64::BITS - (micros.saturating_sub(1) >> FIRST_BOUND_BITS).leading_zeros();
        (BUCKETS - 1).min(bits as usize)
    }

    /// The longest time that a bucket counts.
    pub fn bound_micros(bucket: usize) -> Option<u64> {
        (bucket < BUCKETS - 1).then(|| 1 << (FIRST_BOUND_BITS as usize + bucket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_that_does_not_end_before_it() {
        for (bucket, bound) in
            (0..).map_while(|bucket| Some((bucket, Distribution::bound_micros(bucket)?)))
        {
            assert_eq!([bound, bound + 1].map(Distribution::bucket_of), [bucket, bucket + 1]);
        }
        assert_eq!([0, u64::MAX].map(Distribution::bucket_of), [0, BUCKETS - 1]);
    }
}

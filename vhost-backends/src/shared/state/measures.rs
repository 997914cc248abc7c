//! The counts and histograms of the shared state. A tender adds to them, and reading them does not
//! disturb it.

use std::time::Duration;

use zerocopy::FromBytes;

use super::history::RecoveryRecord;
use super::word::Word;
use crate::shared::control::{BUCKETS, Distribution};

/// A [`Distribution`] in shared memory.
#[derive(FromBytes)]
#[repr(C)]
pub struct Histogram {
    counts: [Word; BUCKETS],
    micros: Word,
}

impl Histogram {
    #[inline]
    pub fn observe(&self, time: Duration) {
        let micros = time.as_secs() * 1_000_000 + u64::from(time.subsec_micros());
        self.counts[Distribution::bucket_of(micros)].add(1);
        self.micros.add(micros);
    }

    pub fn read(&self) -> Distribution {
        Distribution {
            counts: self.counts.each_ref().map(Word::get),
            sum_micros: self.micros.get(),
        }
    }

    pub(super) fn words(&self) -> impl Iterator<Item = &Word> {
        self.counts.iter().chain([&self.micros])
    }
}

/// How many recoveries there were, and how long they took.
#[derive(FromBytes)]
#[repr(C)]
pub struct RecoveryMeasures {
    /// Indexed by cause, with room for future causes, and then by step. A takeover has step zero.
    pub counts: [[Word; 5]; 32],
    pub detection: Histogram,
    pub restore: Histogram,
    /// The stall of each outage: the part of it during which a request was waiting.
    pub stall: Histogram,
}

impl RecoveryMeasures {
    pub(super) fn add(&self, record: &RecoveryRecord) {
        let count = self
            .counts
            .get(usize::from(record.cause))
            .and_then(|steps| steps.get(usize::from(record.step)));
        if let Some(count) = count {
            count.add(1);
        }
        let [detection, restore] =
            [record.detect_nanos, record.restore_nanos].map(Duration::from_nanos);
        if !detection.is_zero() {
            self.detection.observe(detection);
        }
        if !restore.is_zero() {
            self.restore.observe(restore);
        }
    }
}

/// The latency and the bytes of one port's requests.
#[derive(FromBytes)]
#[repr(C)]
pub struct PortMeasures {
    /// The time from when this tender took a request until it completed the request.
    pub latency: Histogram,
    pub readable_bytes: Word,
    pub written_bytes: Word,
}

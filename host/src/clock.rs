//! Clocks: monotonic time, wall time, and the processor time of a thread or a process.

use std::time::{Duration, SystemTime};

use nix::time::ClockId;
use rustix::time::Timespec;

/// Monotonic time. Unlike an `Instant`, it can be handed to another process.
///
/// The time comes from the C library and not from `rustix`. In a confined process `rustix` fails to find the vDSO
/// at its first call, and then makes a system call for each reading.
pub fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock").into()
}

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs() as i64, tv_nsec: duration.subsec_nanos().into() }
}

/// The processor time of one thread or process.
#[derive(Debug, Clone, Copy)]
pub struct CpuClock(ClockId);

impl CpuClock {
    /// The clock of a thread of this process, in the kernel's encoding.
    pub fn of_thread(tid: i32) -> Self {
        Self(ClockId::from_raw(!tid << 3 | 6))
    }

    pub fn of_process(pid: i32) -> Self {
        Self(ClockId::from_raw(!pid << 3 | 2))
    }

    /// The processor time used so far. Zero once the thread or process is gone.
    pub fn read(self) -> Duration {
        self.0.now().map(Duration::from).unwrap_or_default()
    }
}

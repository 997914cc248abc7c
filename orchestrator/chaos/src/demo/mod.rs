//! `bulkhead demo`: crashes each service's microVM again and again, while the test bed's guest
//! verifies its I/O.

mod summary;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use bulkhead_backends::control::{Client, ControlError, Fault, Recovery, Request};
use clap::{Args, value_parser};

use crate::test_bed::{TestBed, TestBedError};
use bulkhead_client::interruption::{Interrupted, Interruption};
use bulkhead_client::values::millis;

const REQUESTS_BETWEEN_FAULTS: u64 = 100;
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(30);
const SERVICES: [&str; 3] = ["disk", "network", "files"];
const FAULTS: [Fault; 6] =
    [Fault::Crash, Fault::Hang, Fault::Crash, Fault::DropRequest, Fault::Crash, Fault::KillTender];

/// The arguments of `bulkhead demo`.
#[derive(Args)]
pub struct Options {
    /// How many faults to inject into each service
    #[arg(long, value_name = "COUNT", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    faults: u32,
}

/// Why the demo failed.
#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the guest noticed")]
    Noticed,
    #[error("the guest's I/O has stopped")]
    Stalled,
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
    #[error(transparent)]
    TestBed(#[from] TestBedError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn run(options: &Options) -> Result<(), DemoError> {
    let (interruption, mut out) = (Interruption::catch()?, io::stdout());
    let test_bed = TestBed::set_up(&interruption)?;
    writeln!(
        out,
        "FAULT  SERVICE  INJECTED      NOTICED AS        GENERATION     DETECT    RESTORE  REPLAYED"
    )?;
    let (backends, mut recoveries) =
        (test_bed.backends(), SERVICES.map(|service| (service, Vec::new())));
    for (number, &fault) in (1..=options.faults).zip(FAULTS.iter().cycle()) {
        for (backend, (service, recoveries)) in backends.iter().zip(&mut recoveries) {
            await_progress(backend, &interruption)?;
            for recovery in backend.inject(fault)?.recoveries {
                let Recovery { cause, generation, requests_replayed, .. } = &recovery;
                let (detect, restore) =
                    (millis(recovery.detect_micros), millis(recovery.restore_micros));
                writeln!(
                    out,
                    "{number:>5}  {service:<7}  {fault:<12}  {cause:<16}  {generation:>10}  {detect:>9}  {restore:>9}  {requests_replayed:>8}"
                )?;
                recoveries.push(recovery);
            }
        }
    }
    let report = test_bed.report()?;
    summary::print(&recoveries, &report)?;
    if report.is_clean() { Ok(()) } else { Err(DemoError::Noticed) }
}

fn await_progress(backend: &Client, interruption: &Interruption) -> Result<(), DemoError> {
    let completed = || backend.ask(&Request::Ping).map(|status| status.requests_completed);
    let (goal, deadline) = (completed()? + REQUESTS_BETWEEN_FAULTS, Instant::now() + TIMEOUT);
    while completed()? < goal {
        interruption.pause(POLL)?;
        if Instant::now() > deadline {
            return Err(DemoError::Stalled);
        }
    }
    Ok(())
}

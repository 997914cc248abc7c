//! Reading the board into a status.

use std::time::{Duration, SystemTime};

use bulkhead_host::locked;
use bulkhead_recovery::Cause;

use super::Supervisor;
use crate::board::{KEPT_RECORDS, Record};
use crate::control::{DiskStatus, InFlightRequest, Recovery, ReleaseStatus, State, Status};
use crate::kit::Role;

impl Supervisor {
    pub(super) fn status(&self, first_recovery: u64) -> Status {
        let (kit, config, board) = (self.kit(), &self.kit().config, &self.board);
        let trial = locked(&self.trial).release.clone();
        let (on_probation, release) =
            (trial.is_some(), trial.unwrap_or_else(|| locked(&self.releases).current.clone()));
        let tender_pid = kit.roles.pid(Role::Tender);
        let recovery_count = board.records.count();
        let kept = first_recovery.max(recovery_count.saturating_sub(KEPT_RECORDS))..recovery_count;
        Status {
            state: match tender_pid {
                _ if board.stop.is_set() => State::Stopping,
                Some(_) => board.state(),
                None => State::Starting,
            },
            generation: board.generation.get(),
            isolation: config.isolation,
            supervisor_pid: std::process::id() as i32,
            deputy_pid: kit.roles.pid(Role::Deputy),
            tender_pid,
            standby_pid: kit.roles.pid(Role::Standby).filter(|&pid| Some(pid) != tender_pid),
            component_pid: Some(board.component_pid.get() as i32).filter(|&pid| pid > 0),
            start_error: locked(&self.trouble).clone(),
            socket: config.port.path.clone(),
            connected: board.connected.is_set(),
            last_port_error: board.last_port_error(),
            disk: DiskStatus {
                image: config.disk.image.clone(),
                bytes: kit.disk.bytes,
                block_bytes: kit.disk.block_bytes,
                read_only: config.disk.read_only,
                cache: config.disk.cache,
                full: board.state() == State::DiskFull,
                flush_failed: board.flush_failed.is_set(),
                host_errors: board.host_errors.get(),
            },
            release: ReleaseStatus {
                revision: release.revision,
                version: release.readiness.version,
                image_sha256: release.readiness.image_digest,
                on_probation,
                on_previous_image: board.on_previous_image.is_set(),
            },
            heap_used_bytes: board.heap_used.get(),
            requests_in_flight: board.in_flight.get(),
            requests_held: board.held.get(),
            requests_completed: board.completed.get(),
            requests_replayed: board.replayed.get(),
            requests_malformed: board.rejected.get(),
            requests_poisoned: board.poisoned.get(),
            recovery_count,
            recoveries: kept.filter_map(|index| recovery(&board.record(index)?)).collect(),
        }
    }
}

pub fn recovery(record: &Record) -> Option<Recovery> {
    /// Later dates cannot be printed.
    const LAST_UNIX_MICROS: u64 = 253_402_300_799_000_000;
    let micros = |nanos: u64| (nanos > 0).then(|| nanos.div_ceil(1000));
    let time =
        SystemTime::UNIX_EPOCH + Duration::from_micros(record.unix_micros.min(LAST_UNIX_MICROS));
    let requests =
        record.requests.iter().take(record.listed.into()).map(|request| InFlightRequest {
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

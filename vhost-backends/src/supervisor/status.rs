//! Reading the shared state into a status.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use bulkhead_abi::net::{Discard, LEARNED_RECORDS, LEASE_RECORD};
use bulkhead_host::{clock, locked};
use bulkhead_recovery::Cause;
use strum::VariantArray;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_RO;

use super::Supervisor;
use super::ports::OpenPort;
use crate::services::net::SwitchPortState;
use crate::shared::config::{Attachment, Cache, ServiceConfig};
use crate::shared::control::{
    DiskStatus, InFlightRequest, PortStatus, Recovery, ReleaseStatus, ShareStatus, State, Status,
};
use crate::shared::handles::Role;
use crate::shared::state::{KEPT_RECORDS, PortState, RecoveryRecord, Word};

impl Supervisor {
    pub(super) fn status(&self, first_recovery: u64) -> Status {
        let (handles, config, shared) = (self.handles(), &self.handles().config, &self.shared);
        let trial = locked(&self.trial).release.clone();
        let (on_probation, release) =
            (trial.is_some(), trial.unwrap_or_else(|| locked(&self.releases).current.clone()));
        let tender_pid = handles.roles.pid(Role::Tender);
        let recovery_count = shared.records.count();
        let kept = first_recovery.max(recovery_count.saturating_sub(KEPT_RECORDS))..recovery_count;
        let ports = self.port_statuses();
        let age = |since: &Word| {
            if since.is_set() {
                clock::now().saturating_sub(since.time()).as_micros() as u64
            } else {
                0
            }
        };
        Status {
            name: config.name.clone().unwrap_or_else(|| config.control.display().to_string()),
            service: config.service.name().into(),
            oldest_request_micros: age(&shared.oldest_taken),
            heartbeat_age_micros: age(&shared.beat),
            measures: None,
            state: match tender_pid {
                _ if shared.stop.is_set() => State::Stopping,
                Some(_) => self.state(),
                None => State::Starting,
            },
            generation: shared.generation.get(),
            isolation: config.isolation,
            supervisor_pid: std::process::id() as i32,
            deputy_pid: handles.roles.pid(Role::Deputy),
            tender_pid,
            standby_pid: handles.roles.pid(Role::Standby).filter(|&pid| Some(pid) != tender_pid),
            component_pid: self.component_pid(tender_pid),
            start_error: locked(&self.trouble).clone(),
            socket: config
                .sockets()
                .find(|_| config.service.is_disk())
                .cloned()
                .unwrap_or_default(),
            connected: ports.iter().any(|port| port.connected),
            driven: config.service.is_disk()
                && shared.ports[0].connected.is_set()
                && shared.ports[0].driven.is_set(),
            connections: ports.iter().map(|port| port.connections).fold(0, u64::saturating_add),
            ports: if config.service.is_disk() { Vec::new() } else { ports },
            last_port_error: self.last_port_error(),
            disk: handles
                .disk
                .as_ref()
                .zip(config.service.disk())
                .zip(self.disk_state.as_ref())
                .map(|((image, config), state)| DiskStatus {
                    image: config.image.clone(),
                    bytes: state.bytes.get(),
                    block_bytes: image.block_bytes,
                    read_only: config.read_only,
                    cache: config.cache,
                    full: self.state() == State::DiskFull,
                    flush_failed: state.flush_failed.is_set(),
                    host_errors: state.host_errors.get(),
                    format: Some(config.format()),
                    backing: config.backing.clone(),
                    encrypted: config.key_file.is_some(),
                    limits: state.limits(),
                    busy: self.is_changing_disk.load(SeqCst),
                    image_error: state.image_errors.last(),
                })
                .or_else(|| self.upstream_status()),
            domain: self.domain_status(),
            share: handles.share.as_ref().zip(config.service.share()).and_then(
                |(directory, config)| {
                    let state = directory.state().ok()?;
                    let is_counted = state.is_counted.is_set();
                    Some(ShareStatus {
                        held_bytes: is_counted.then(|| state.held.get()),
                        counting: config.quota.is_some() && !is_counted,
                        moved: Some(state.location.has_moved()),
                        directory: config.directory.clone(),
                        read_only: config.settings.read_only,
                        cache: config.settings.cache,
                        handles: state.handles.get(),
                        max_handles: directory.fd_store.places(),
                        open_files: state.open_files.get(),
                        max_open_files: directory.max_open_files,
                        lock_waits: state.lock_waits.get(),
                    })
                },
            ),
            release: ReleaseStatus {
                revision: release.revision,
                version: release.readiness.version,
                image_sha256: release.readiness.image_digest,
                on_probation,
                on_previous_image: shared.on_previous_image.is_set(),
            },
            heap_used_bytes: shared.heap_used.get(),
            requests_in_flight: shared.in_flight.get(),
            requests_held: shared.held.get(),
            requests_completed: shared.completed.get(),
            requests_replayed: shared.replayed.get(),
            requests_malformed: shared.rejected.get(),
            requests_poisoned: shared.poisoned.get(),
            fault_pending: shared.failpoint.is_set()
                || shared.injection.get() != shared.injection_done.get(),
            recovery_count,
            recoveries: kept.filter_map(|index| recovery(&shared.record(index)?)).collect(),
        }
    }

    /// The tender shows a write that it holds for a missing file as one that waits for room.
    pub(super) fn state(&self) -> State {
        let is_displaced = self.disk_state.as_ref().is_some_and(|disk| disk.displaced.is_set());
        match self.shared.state() {
            State::Serving | State::DiskFull if is_displaced => State::FileMissing,
            state => state,
        }
    }

    fn upstream_status(&self) -> Option<DiskStatus> {
        let ServiceConfig::Proxy(proxy) = &self.handles().config.service else { return None };
        let offer = self.handles().domain.as_ref()?.offer.as_ref()?;
        Some(DiskStatus {
            image: proxy.upstream.clone(),
            bytes: offer.bytes(),
            block_bytes: offer.block_bytes(),
            read_only: offer.has(VIRTIO_BLK_F_RO),
            cache: if proxy.keeps_writes { Cache::Cached } else { Cache::Direct },
            full: false,
            flush_failed: false,
            host_errors: 0,
            format: None,
            backing: Vec::new(),
            encrypted: false,
            limits: Default::default(),
            busy: false,
            image_error: None,
        })
    }

    pub(super) fn port_statuses(&self) -> Vec<PortStatus> {
        let status = |port: &OpenPort| {
            let shared = &self.shared.ports[usize::from(port.entry.number)];
            let shown = if shared.id.get() == port.entry.id {
                port_status(shared, self.switch_port(port))
            } else {
                PortStatus::default()
            };
            let tap = match &port.config.attachment {
                Attachment::Tap { name, .. } => Some(name.clone()),
                Attachment::Socket(_) | Attachment::Inherited { .. } => None,
            };
            PortStatus {
                name: port.config.name.clone(),
                socket: port.config.socket().cloned(),
                tap,
                number: port.entry.number,
                ..shown
            }
        };
        locked(&self.ports).open.iter().map(status).collect()
    }

    /// A switch's counters for the port, once a tender has taken the port up.
    pub(super) fn switch_port(&self, port: &OpenPort) -> Option<&SwitchPortState> {
        let state = &self.switch_state.as_ref()?.ports[usize::from(port.entry.number)];
        (state.id.get() == port.entry.id).then_some(state)
    }

    /// Where there may be several, with the port's name.
    pub(super) fn last_port_error(&self) -> Option<String> {
        let (error, ports) = (self.shared.last_port_error()?, locked(&self.ports));
        let port = ports.open.iter().find(|port| port.entry.id == self.shared.port_in_error.get());
        Some(match port.filter(|_| !self.handles().config.service.is_disk()) {
            Some(port) => format!("{}: {error}", port.config.name),
            None => error,
        })
    }
}

/// A port that is no switch's has the same fields, with zeros.
fn port_status(port: &PortState, switch: Option<&SwitchPortState>) -> PortStatus {
    let count = |word: fn(&SwitchPortState) -> &Word| switch.map_or(0, |switch| word(switch).get());
    let discarded = |&reason: &Discard| {
        let by_component = switch.map_or(0, |switch| switch.discarded(reason).get());
        let by_tender = if reason == Discard::Malformed { port.malformed.get() } else { 0 };
        (<&str>::from(reason).into(), by_component.saturating_add(by_tender))
    };
    let dropped = [
        ("noRoom", count(|port| &port.no_room)),
        ("unfit", count(|port| &port.unfit)),
        ("down", count(|port| &port.down)),
    ];
    let lease = count(|port| &port.journal[LEASE_RECORD]);
    let learned = switch.iter().flat_map(|switch| &switch.journal[..LEARNED_RECORDS]);
    PortStatus {
        connected: port.connected.is_set(),
        connections: port.accepted.get(),
        learned_addresses: learned.filter(|record| record.is_set()).count(),
        lease: (lease >> 32 > clock::now().as_secs()).then(|| Ipv4Addr::from_bits(lease as u32)),
        frames_sent: count(|port| &port.sent.frames),
        bytes_sent: count(|port| &port.sent.bytes),
        frames_received: count(|port| &port.received.frames),
        bytes_received: count(|port| &port.received.bytes),
        discarded: Discard::VARIANTS.iter().map(discarded).collect(),
        dropped: dropped.map(|(reason, count)| (reason.into(), count)).into(),
        ..PortStatus::default()
    }
}

pub fn recovery(record: &RecoveryRecord) -> Option<Recovery> {
    /// Later dates cannot be printed.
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

//! Putting the status together, from the shared state and from each part of the supervisor.

use std::sync::Arc;

use bulkhead_host::clock;

use super::backend::SupervisedBackend;
use super::blk::{self, SupervisedDisk};
use super::children::Children;
use super::fs::SupervisedShare;
use super::measures::measures;
use super::net::{self, SupervisedSwitch};
use super::pids::component_pid;
use super::ports::{OpenPort, PortManager};
use super::recoveries::recoveries;
use super::rollout::Rollouts;
use super::spares::Spares;
use crate::shared::config::Attachment;
use crate::shared::control::{Measures, PortStatus, State, Status};
use crate::shared::handles::Role;
use crate::shared::state::Word;

/// The parts that a status is read from. It has no state of its own.
pub struct Reporter {
    pub backend: Arc<SupervisedBackend>,
    pub children: Arc<Children>,
    pub rollouts: Arc<Rollouts>,
    pub ports: Arc<PortManager>,
    pub spares: Arc<Spares>,
    pub disk: Option<Arc<SupervisedDisk>>,
    pub share: Option<Arc<SupervisedShare>>,
    pub switch: Option<SupervisedSwitch>,
}

impl Reporter {
    /// The status, with the recoveries from index `first_recovery` on.
    pub fn status(&self, first_recovery: u64) -> Status {
        let SupervisedBackend { handles, shared } = &*self.backend;
        let config = &handles.config;

        let tender_pid = handles.roles.pid(Role::Tender);
        let recovery_count = shared.records.count();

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
            component_pid: component_pid(&self.backend, tender_pid),
            start_error: self.children.start_error(),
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
            disk: self.disk.as_deref().map(blk::status).or_else(|| blk::upstream_status(handles)),
            domain: self.spares.status(),
            share: self.share.as_deref().and_then(SupervisedShare::status),
            release: self.rollouts.status(),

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
            recoveries: recoveries(shared, first_recovery..recovery_count).collect(),
        }
    }

    pub fn measures(&self) -> Measures {
        measures(&self.backend, &self.ports, self.switch.as_ref())
    }

    pub fn state(&self) -> State {
        self.disk.as_deref().map_or_else(|| self.backend.shared.state(), blk::state)
    }

    pub fn flush_failed(&self) -> bool {
        self.disk.as_deref().is_some_and(blk::flush_failed)
    }

    pub fn port_statuses(&self) -> Vec<PortStatus> {
        let status = |port: &OpenPort| {
            let shared = &self.backend.shared.ports[usize::from(port.entry.number)];
            let shown = if shared.id.get() == port.entry.id {
                net::port_status(
                    shared,
                    self.switch.as_ref().and_then(|switch| switch.port(&port.entry)),
                )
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
        self.ports.filter_map(|port| Some(status(port)))
    }

    /// The last error of any port. It starts with the port's name, unless the backend is a disk and
    /// so has only one.
    pub fn last_port_error(&self) -> Option<String> {
        let SupervisedBackend { handles, shared } = &*self.backend;
        let error = shared.last_port_error()?;
        let id = shared.port_in_error.get();
        let name = self
            .ports
            .filter_map(|port| (port.entry.id == id).then(|| port.config.name.clone()))
            .pop();
        Some(match name {
            Some(name) if !handles.config.service.is_disk() => format!("{name}: {error}"),
            _ => error,
        })
    }
}

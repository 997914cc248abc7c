//! The tender's half of a service whose requests an engine decides.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_recovery::takeover::{self, Fenced, NoLateCalls};

use super::handles::DomainHandles;
use super::storage::DomainStorage;
use crate::services::blk::{DiskCalls, DiskImage, RateLimit, SharedDisk, offered_device};
use crate::services::fs;
use crate::shared::handles::Roles;
use crate::tender::TenderError;
use crate::tender::ports::NewPort;
use crate::tender::service::{PathOf, Service};
use crate::tender::start::Setup;
use crate::vhost_user::{Chain, Device, Migration, PortError, SocketPort};

/// A disk or a share that a domain serves. The only host calls are those on the domain's own storage.
pub struct DomainService {
    pub storage: DomainStorage,
    device: Device,
    write_failure: fn(&Device, &Chain) -> u32,
    /// None for a share or a proxy.
    disk_state: Option<SharedDisk>,
    /// The image, unless it is read-only.
    writable_image: Option<Fd>,
    rate_limit: RateLimit,
    roles: Roles,
}

impl DomainService {
    pub fn open(
        setup: &Setup,
        domains: &DomainHandles,
        image: Option<&DiskImage>,
    ) -> Result<Self, TenderError> {
        let config = &setup.handles.config;
        let disk = image.zip(config.service.disk());
        let files = config.service.virtiofsd();
        // The tender makes the image's calls only for a VM. An engine on the host makes its own.
        let is_in_vm = config.domain.as_ref().is_some_and(|domain| domain.vm.is_some());
        let open_calls = |(image, config)| DiskCalls::open(setup, image, config);
        let mut calls = disk.filter(|_| is_in_vm).map(open_calls).transpose()?;
        if let Some(calls) = &mut calls {
            calls.recheck_earlier_flushes();
        }
        let (device, write_failure): (_, fn(&Device, &Chain) -> u32) = match files {
            Some(files) => {
                (fs::device(files.tag.as_ref(), Migration::Refused), |_, chain| fs::fail(chain))
            }
            None => {
                (offered_device(&domains.offer.clone().unwrap_or_default()), Device::write_failure)
            }
        };
        Ok(Self {
            storage: DomainStorage {
                disk: calls,
                disk_bytes: image.map_or(0, |image| image.bytes),
                read_only: disk.is_some_and(|(_, config)| config.read_only),
                journal: files.map(|_| domains.journal.clone()),
                shared: Rc::clone(&setup.shared),
            },
            device,
            write_failure,
            disk_state: image.map(DiskImage::state).transpose()?,
            writable_image: disk
                .filter(|(_, config)| !config.read_only)
                .map(|(image, _)| image.locked.clone()),
            rate_limit: RateLimit::default(),
            roles: setup.handles.roles.clone(),
        })
    }

    /// The disk's shared state, in which a failed flush is remembered. `None` unless the tenant can write to an
    /// image.
    pub fn writable_disk(&self) -> Option<&SharedDisk> {
        self.disk_state.as_ref().filter(|_| self.writable_image.is_some())
    }

    fn follow_supervisor(&mut self, path: &mut PathOf<Self>) {
        if let Some(state) = &self.disk_state {
            self.rate_limit.follow(state, path);
            state.copy.cancel_if_orphaned(&self.roles);
        }
    }
}

impl Service for DomainService {
    type Endpoint = SocketPort;

    const HAS_SEVERAL_TENANTS: bool = false;

    fn device(&self) -> Device {
        self.device.clone()
    }

    fn open_port(&mut self, port: NewPort) -> Result<SocketPort, PortError> {
        port.open_as_socket()
    }

    fn max_taken_at_once(&self) -> usize {
        self.rate_limit.max_taken_at_once()
    }

    fn on_taken(&mut self, path: &mut PathOf<Self>, port: u16, count: usize, now: Duration) {
        self.rate_limit.charge(path, port, count, now);
    }

    fn write_failure(&self, device: &Device, chain: &Chain) -> u32 {
        (self.write_failure)(device, chain)
    }

    fn is_quiet(&mut self, now: Duration) -> bool {
        self.storage.withdraw_calls(now)
    }

    fn on_elected(&mut self, path: &mut PathOf<Self>) {
        self.follow_supervisor(path);
    }

    fn try_pass_fence(&mut self) -> io::Result<Option<Fenced>> {
        match &mut self.storage.disk {
            Some(disk) => takeover::try_pass(disk.fence()),
            // The tender made no calls to fence. The next domain waits for the last domain before it
            // touches any data, and no domain can reach tenant memory.
            None => takeover::try_pass(&mut NoLateCalls),
        }
    }

    fn on_stop(&mut self) {
        self.storage.shared.in_host_call.set(true);
        if let Some((image, state)) = self.writable_image.as_ref().zip(self.disk_state.as_ref())
            && image.sync_data().is_err()
        {
            state.flush_failed.set(true);
        }
    }

    fn housekeeping(&mut self, path: &mut PathOf<Self>, _: Duration) {
        self.follow_supervisor(path);
    }

    fn next_due(&self, _: &mut PathOf<Self>, _: Duration) -> Option<Duration> {
        self.storage.disk.as_ref()?.next_due()
    }
}

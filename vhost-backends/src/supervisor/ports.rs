//! Making and removing ports, and telling the tender.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use bulkhead_abi::MAX_PORTS;
use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::{FdSlot, FdSlotReader};
use bulkhead_host::{locked, process, tap};
use nix::sched::{CloneFlags, setns};
use rustix::net::SocketFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, transmute};

use super::socket_file::{self, SocketFile};
use super::{BackendError, Supervisor};
use crate::handles::BackendHandles;

use crate::services::net::SwitchPortHandles;
use crate::shared::config::{Attachment, PortConfig, ServiceConfig};
use crate::shared::port_table::{PortEntry, PortTable, SocketHandles};

/// Well within the time for which a client waits.
const TENDER_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug, thiserror::Error)]
pub enum PortsError {
    #[error("a disk has one port, which cannot be changed")]
    Fixed,
    #[error("there is already a port {0}")]
    Exists(String),
    #[error("there is no port {0}")]
    Missing(String),
    #[error("the backend is stopping")]
    Stopping,
    #[error("the change is stored, but no tender has taken it up yet; see the status")]
    Pending,
    #[error(transparent)]
    Backend(#[from] BackendError),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenPort {
    pub config: PortConfig,
    pub entry: PortEntry,
    file: Option<SocketFile>,
}

/// Kept where no tender can change it, since it names files that the supervisor deletes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ports {
    version: u64,
    last_id: u64,
    pub open: Vec<OpenPort>,
}

impl Ports {
    /// Opens the port, or gives an open one its new policy.
    fn provide(
        &mut self,
        handles: &BackendHandles,
        config: &PortConfig,
    ) -> Result<(), BackendError> {
        let settings = match handles.config.service {
            ServiceConfig::Net { mtu } => transmute!(config.policy.settings(mtu)),
            _ => [0; 8],
        };
        if let Some(port) = self.open.iter_mut().find(|port| port.config.name == config.name) {
            (port.config.policy, port.entry.settings) = (config.policy.clone(), settings);
            return Ok(());
        }
        if handles.config.service.files().is_some() && !self.open.is_empty() {
            return Err(BackendError::OnePort);
        }
        let is_free = |number: &u16| self.open.iter().all(|port| port.entry.number != *number);
        let number = (0..MAX_PORTS as u16).find(is_free).ok_or(BackendError::TooManyPorts)?;
        let absolute = config.absolute()?;
        let (handles, file) = open(handles, &config.attachment)?;
        self.last_id += 1;
        let entry = PortEntry { number, id: self.last_id, settings, handles };
        self.open.push(OpenPort { config: absolute, entry, file });
        Ok(())
    }

    pub fn remove_files(&self) {
        self.open.iter().flat_map(|port| &port.file).for_each(SocketFile::remove);
    }
}

fn open(
    handles: &BackendHandles,
    attachment: &Attachment,
) -> Result<(FdSlotReader, Option<SocketFile>), BackendError> {
    let for_socket = |listener: &Fd, path: &Path| {
        let digest = Sha256::digest(std::path::absolute(path)?.as_os_str().as_bytes());
        let of_path = u64::read_from_prefix(&digest).map_or(0, |(word, _)| word);
        let socket = SocketHandles {
            listener: listener.clone(),
            connection: FdSlot::new()?,
            identity: handles.disk.as_ref().map_or(of_path, |disk| disk.identity),
        };
        Ok::<_, BackendError>(if handles.config.service.is_switch() {
            FdSlotReader::new(&SwitchPortHandles::for_socket(socket)?)?
        } else {
            FdSlotReader::new(&socket)?
        })
    };
    match attachment {
        Attachment::Socket(socket) => {
            let listener = socket_file::unbound(SocketFlags::NONBLOCK)?;
            let reader = for_socket(&listener, &socket.path)?;
            let file = SocketFile::listen(&listener, socket);
            Ok((
                reader,
                Some(file.map_err(|error| BackendError::Socket(socket.path.clone(), error))?),
            ))
        }
        Attachment::Inherited { name, descriptor } => {
            let listener = Fd::from(process::inherited(*descriptor)?);
            rustix::io::ioctl_fionbio(&listener, true).map_err(io::Error::from)?;
            Ok((for_socket(&listener, Path::new(name))?, None))
        }
        Attachment::Tap { .. } if !handles.config.service.is_switch() => Err(BackendError::NoTaps),
        Attachment::Tap { name, namespace } => {
            let device = super::on_own_thread(|| {
                if let Some(namespace) = namespace {
                    setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
                }
                tap::open(name)
            });
            let device = device.map_err(|error| BackendError::Tap(name.clone(), explain(error)))?;
            Ok((FdSlotReader::new(&SwitchPortHandles::for_tap(device)?)?, None))
        }
    }
}

fn explain(error: io::Error) -> io::Error {
    io::Error::other(match error.raw_os_error() {
        Some(libc::EPERM) => {
            "only root can make one; `ip tuntap add mode tap user` makes one for you"
        }
        Some(libc::EBUSY) => "it is in use",
        Some(libc::EINVAL) => "a device that is not a single-queue tap has that name",
        _ => return error,
    })
}

impl Supervisor {
    pub(super) fn open_first_ports(&self, configs: &[PortConfig]) -> Result<(), BackendError> {
        let mut ports = Ports::default();
        let opened = configs.iter().try_for_each(|config| ports.provide(self.handles(), config));
        opened.and_then(|()| self.post_port_table(&mut ports)).inspect_err(|_| ports.remove_files())
    }

    pub(super) fn add_port(&self, port: PortConfig) -> Result<(), PortsError> {
        self.change_ports(|mut ports| match ports.iter().any(|other| other.name == port.name) {
            true => Err(PortsError::Exists(port.name)),
            false => {
                ports.push(port);
                Ok(ports)
            }
        })
    }

    pub(super) fn remove_port(&self, name: String) -> Result<(), PortsError> {
        self.change_ports(|mut ports| {
            ports.remove(
                ports.iter().position(|port| port.name == name).ok_or(PortsError::Missing(name))?,
            );
            Ok(ports)
        })
    }

    /// One port that cannot be opened does not hold up the rest.
    pub(super) fn change_ports(
        &self,
        change: impl FnOnce(Vec<PortConfig>) -> Result<Vec<PortConfig>, PortsError>,
    ) -> Result<(), PortsError> {
        if self.handles().config.service.is_disk() {
            return Err(PortsError::Fixed);
        }
        let _turn = locked(&self.changing_ports);
        if self.shared.stop.is_set() {
            return Err(PortsError::Stopping);
        }
        let mut ports = locked(&self.ports).clone();
        let configs =
            |ports: &Ports| Vec::from_iter(ports.open.iter().map(|port| port.config.clone()));
        let wanted = change(configs(&ports))?;

        // First, since a new port may need the path or the device of one that goes.
        let goes = |port: &mut OpenPort| {
            !wanted.iter().any(|other| {
                (&other.name, &other.attachment) == (&port.config.name, &port.config.attachment)
            })
        };
        let gone: Vec<_> = ports.open.extract_if(.., goes).map(|port| port.file).collect();
        if !gone.is_empty() {
            gone.iter().flatten().for_each(SocketFile::remove);
            self.post_port_table(&mut ports)?;
            self.await_port_table();
        }
        let before = configs(&ports);
        let provided = wanted
            .iter()
            .map(|config| ports.provide(self.handles(), config))
            .fold(Ok(()), Result::and);
        if configs(&ports) != before {
            self.post_port_table(&mut ports)?;
        }
        let is_followed = self.await_port_table();
        provided?;
        is_followed.then_some(()).ok_or(PortsError::Pending)
    }

    pub(super) fn post_port_table(&self, ports: &mut Ports) -> Result<(), BackendError> {
        ports.version += 1;
        self.inherited.ports.store(ports)?;
        *locked(&self.ports) = ports.clone();
        let entries = ports.open.iter().map(|port| port.entry.clone()).collect();
        self.inherited.port_table.store(&PortTable { version: ports.version, entries })?;
        self.shared.port_table_posted.set(ports.version);
        self.handles().ring_bell();
        Ok(())
    }

    fn await_port_table(&self) -> bool {
        let shared = &self.shared;
        shared.await_that(TENDER_TIMEOUT, || {
            shared.port_table_followed.get() >= shared.port_table_posted.get()
        })
    }
}

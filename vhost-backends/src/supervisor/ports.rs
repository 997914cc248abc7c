//! Making and removing ports, and telling the tender.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_abi::MAX_PORTS;
use bulkhead_host::ipc::fd_slot::{FdSlot, FdSlotReader};
use bulkhead_host::ipc::{Fd, IpcError};
use bulkhead_host::{locked, process};
use rustix::net::SocketFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zerocopy::FromBytes;

use super::backend::SupervisedBackend;
use super::error::BackendError;
use super::net;
use super::socket_file::{self, SocketFile};
use super::stop::{StoppableLock, Stopping};
use crate::handles::BackendHandles;
use crate::shared::config::{Attachment, PortConfig, ServiceConfig};
use crate::shared::port_table::{PortEntry, PortTable, SocketHandles};

/// How long the tender gets to take up a change. This is well within a client's timeout.
const TENDER_TIMEOUT: Duration = Duration::from_millis(1500);

/// Why a change of ports was refused or is incomplete.
#[derive(Debug, thiserror::Error)]
pub enum PortsError {
    #[error("a disk has one port, which cannot be changed")]
    Fixed,
    #[error("there is already a port {0}")]
    Exists(String),
    #[error("there is no port {0}")]
    Missing(String),
    #[error(transparent)]
    Stopping(#[from] Stopping),
    #[error("the change is stored, but no tender has taken it up yet; see the status")]
    Pending,
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// A port whose socket or device is open.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenPort {
    pub config: PortConfig,
    pub entry: PortEntry,
    file: Option<SocketFile>,
}

/// The supervisor's own list of ports. No tender can change it, since it names files that the
/// supervisor deletes.
#[derive(Clone, Default, Serialize, Deserialize)]
struct PortList {
    version: u64,
    last_id: u64,
    open: Vec<OpenPort>,
}

impl PortList {
    /// Opens the port, or gives an open one its new policy.
    fn provide(
        &mut self,
        handles: &BackendHandles,
        config: &PortConfig,
    ) -> Result<(), BackendError> {
        let settings = match handles.config.service {
            ServiceConfig::Net { mtu } => net::port_settings(&config.policy, mtu),
            _ => [0; 8],
        };
        if let Some(port) = self.open.iter_mut().find(|port| port.config.name == config.name) {
            port.config.policy = config.policy.clone();
            port.entry.settings = settings;
            return Ok(());
        }
        if handles.config.service.virtiofsd().is_some() && !self.open.is_empty() {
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

    fn remove_files(&self) {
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
            net::socket_port(socket)?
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
            Ok((net::tap_port(name, namespace.as_deref())?, None))
        }
    }
}

/// Opens and closes the backend's ports, and posts each change to the tender.
pub struct PortManager {
    backend: Arc<SupervisedBackend>,
    /// The deputy's copy of `list`.
    stored: FdSlot,
    /// Where tenders read the [`PortTable`].
    table: FdSlot,
    /// Held for the whole of a change. `list` is then locked only briefly, so the status need not wait for a
    /// change.
    changing: StoppableLock,
    list: Mutex<PortList>,
}

impl PortManager {
    pub fn new(backend: Arc<SupervisedBackend>, stored: FdSlot, table: FdSlot) -> Self {
        Self { backend, stored, table, changing: StoppableLock::default(), list: Mutex::default() }
    }

    /// Takes over a dead supervisor's ports. Posts them again, since that supervisor may have died
    /// between storing and posting them.
    pub fn inherit(&self) -> Result<(), BackendError> {
        let mut ports = self.stored.load()?.ok_or(IpcError::Closed)?;
        self.post_port_table(&mut ports)
    }

    /// Collects what `read` returns for each open port.
    pub fn filter_map<T>(&self, read: impl FnMut(&OpenPort) -> Option<T>) -> Vec<T> {
        locked(&self.list).open.iter().filter_map(read).collect()
    }

    /// Waits for a change that is under way, refuses later ones, and removes the sockets' files.
    pub fn stop(&self) {
        self.changing.stop();
        locked(&self.list).remove_files();
    }

    /// Opens the ports that the backend starts with: all of them, or none.
    pub fn open_first(&self, configs: &[PortConfig]) -> Result<(), BackendError> {
        let mut ports = PortList::default();
        let opened =
            configs.iter().try_for_each(|config| ports.provide(&self.backend.handles, config));
        opened.and_then(|()| self.post_port_table(&mut ports)).inspect_err(|_| ports.remove_files())
    }

    pub fn add(&self, port: PortConfig) -> Result<(), PortsError> {
        self.change(|mut ports| {
            if ports.iter().any(|other| other.name == port.name) {
                return Err(PortsError::Exists(port.name));
            }
            ports.push(port);
            Ok(ports)
        })
    }

    pub fn remove(&self, name: String) -> Result<(), PortsError> {
        self.change(|mut ports| {
            ports.remove(
                ports.iter().position(|port| port.name == name).ok_or(PortsError::Missing(name))?,
            );
            Ok(ports)
        })
    }

    /// Replaces the list of ports with the list that `change` returns. A port that cannot be opened does not hold
    /// up the rest.
    pub fn change(
        &self,
        change: impl FnOnce(Vec<PortConfig>) -> Result<Vec<PortConfig>, PortsError>,
    ) -> Result<(), PortsError> {
        if self.backend.handles.config.service.is_disk() {
            return Err(PortsError::Fixed);
        }
        let _changing = self.changing.lock()?;
        if self.backend.shared.stop.is_set() {
            return Err(Stopping.into());
        }
        let mut ports = locked(&self.list).clone();
        let configs =
            |ports: &PortList| Vec::from_iter(ports.open.iter().map(|port| port.config.clone()));
        let wanted = change(configs(&ports))?;

        // Remove ports first, since a new port may need the path or the device of an old one.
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
            .map(|config| ports.provide(&self.backend.handles, config))
            .fold(Ok(()), Result::and);
        if configs(&ports) != before {
            self.post_port_table(&mut ports)?;
        }
        let is_followed = self.await_port_table();
        provided?;
        is_followed.then_some(()).ok_or(PortsError::Pending)
    }

    /// Publishes the ports to the tender. It stores the deputy's copy first, so that no tender has a port that a
    /// deputy would not know.
    fn post_port_table(&self, ports: &mut PortList) -> Result<(), BackendError> {
        ports.version += 1;
        self.stored.store(ports)?;
        *locked(&self.list) = ports.clone();
        let entries = ports.open.iter().map(|port| port.entry.clone()).collect();
        self.table.store(&PortTable { version: ports.version, entries })?;
        self.backend.shared.port_table_posted.set(ports.version);
        self.backend.handles.ring_bell();
        Ok(())
    }

    fn await_port_table(&self) -> bool {
        let shared = &self.backend.shared;
        shared.await_that(TENDER_TIMEOUT, || {
            shared.port_table_followed.get() >= shared.port_table_posted.get()
        })
    }
}

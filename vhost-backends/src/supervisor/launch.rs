//! Starting a backend. Everything that can be refused is tried before a socket appears.

use std::io;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::{clock, locked};
use rustix::net::SocketFlags;

use super::children::PendingChild;
use super::disk::open_layers;
use super::release::{Binary, Releases, read_image};
use super::signals::Signals;
use super::socket_file::{self, SocketError, SocketFile};
use super::spares::start_domain;
use super::users::{UserChoice, Users};
use super::{BackendError, Foreground, Supervisor, SupervisorState, attend};
use crate::handles::BackendHandles;
use crate::services::blk::{DiskError, DiskImage};
use crate::services::fs::SharedDirectory;
use crate::shared::config::{BackendConfig, DiskConfig, ShareConfig, SocketConfig};
use crate::shared::control::{ControlError, State};
use crate::shared::handles::Role;

/// Processes that were killed a moment ago still hold their sockets and locks.
const DYING_TIMEOUT: Duration = Duration::from_secs(3);
const DYING_RECHECK: Duration = Duration::from_millis(10);
/// Only the fence of an earlier backend can take longer, and that is no reason to stay unready.
const FIRST_TURN_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves in the foreground until told to stop. Any other thread of the process must block every signal.
/// `on_stop` must end any child that the caller has started.
pub fn serve(
    typed: &BackendConfig,
    user: UserChoice,
    on_stop: impl Fn() + Send + Sync + 'static,
) -> Result<(), BackendError> {
    bulkhead_host::process::hide_inherited_descriptors()?;
    let signals = Signals::take_over()?;
    // Paths are bound as typed, since a socket's is short, and kept absolute.
    let mut config = typed.absolute()?;
    let timeout = match attend::attach_first(&typed.control, &config, user) {
        Ok((connection, running)) => {
            return attend::stand_in(connection, &typed.control, &running, &signals);
        }
        Err(ControlError::Connect(_, error))
            if error.kind() != io::ErrorKind::ConnectionRefused =>
        {
            Duration::ZERO
        }
        Err(ControlError::Refused(reason)) => {
            return Err(BackendError::Socket(
                typed.sockets().next().unwrap_or(&typed.control).clone(),
                SocketError::Backend(reason),
            ));
        }
        Err(_) => DYING_TIMEOUT,
    };
    config.placement.enter()?;
    let disk = claim(typed, config.sockets().next().unwrap_or(&config.control), timeout)?;
    let users = Users::reserve(&mut config, user)?;

    let mut has_lost_writes = false;
    for (image, disk) in disk.iter().zip(typed.service.disk()) {
        let opened = signals.ending_meanwhile(|| open_layers(&config, image, disk))?;
        has_lost_writes =
            opened.map_err(|error| BackendError::Layers(disk.image.clone(), error))?;
    }

    // The kernel counts the descriptors in all of a user's descriptor slots against this limit.
    bulkhead_host::process::allow_all_descriptors()?;
    let port_table = FdSlot::new()?;
    let open = |share: &ShareConfig| {
        SharedDirectory::open(share)
            .map_err(|error| BackendError::Share(share.directory.clone(), error))
    };
    let (share, far_ends) = typed.service.share().map(open).transpose()?.unzip();
    let (mut handles, lineage) =
        (BackendHandles::new(config, disk, share, port_table.reader())?, Mutex::default());
    if let Some(image) = &handles.disk {
        image.state()?.flush_failed.set(has_lost_writes);
    }
    handles.roles.assume(Role::Supervisor)?;
    let offer = signals.ending_meanwhile(|| start_domain(&handles, &users, &lineage))??;
    handles.domain.iter_mut().for_each(|domains| domains.offer = Some(offer.clone()));
    let image = typed.component_image.as_deref().map(read_image).transpose()?;
    let (tender, release) = PendingChild::prepare(&handles, Binary::running()?, image, None, 1)?;
    far_ends.map(|far_ends| PendingChild::start_fd_store(&handles, far_ends)).transpose()?;
    let (releases, fd_slot) = (Releases::new(release), FdSlot::new()?);
    fd_slot.store(&releases)?;

    let control_listener = socket_file::unbound(SocketFlags::empty())?;
    let ports = FdSlot::new()?;
    let control_file =
        SocketFile::listen(&control_listener, &SocketConfig::private(typed.control.clone()))
            .map_err(|error| BackendError::Socket(typed.control.clone(), error))?;
    let inherited = SupervisorState {
        handles,
        control_listener,
        control_file,
        releases: fd_slot,
        ports,
        port_table,
        users,
    };
    let supervisor = Supervisor::new(inherited, releases, Foreground::This)?;
    let _ = supervisor.on_stop.set(Box::new(on_stop));
    *locked(&supervisor.lineage) = locked(&lineage).clone();
    drop(lineage);
    supervisor
        .open_first_ports(&typed.ports)
        .and_then(|()| tender.enlist())
        .inspect_err(|_| supervisor.remove_files())?;
    supervisor
        .shared
        .await_that(FIRST_TURN_TIMEOUT, || supervisor.shared.state() != State::Starting);
    let (subject, control) = (typed.service.subject(), typed.control.display());
    let sockets: String =
        typed.sockets().map(|socket| format!(" on {},", socket.display())).collect();
    // Kata waits for these words of virtiofsd's.
    let cue = if typed.policy.ends_with_frontend {
        ". Waiting for vhost-user socket connection"
    } else {
        ""
    };
    supervisor.run(&signals, format!("serving {subject}{sockets} with control at {control}{cue}"))
}

fn claim(
    config: &BackendConfig,
    socket: &Path,
    timeout: Duration,
) -> Result<Option<DiskImage>, BackendError> {
    let deadline = clock::now() + timeout;
    let check = |path: &Path| {
        socket_file::check_free(path).map_err(|error| BackendError::Socket(path.into(), error))
    };
    loop {
        let open = |disk: &DiskConfig| {
            DiskImage::open(disk, socket)
                .map_err(|error| BackendError::Disk(disk.image.clone(), error))
        };
        let claimed =
            (config.sockets().chain([&config.control]).try_for_each(|path| check(path).map(drop)))
                .and_then(|()| config.service.disk().map(open).transpose());
        match claimed {
            Err(
                BackendError::Socket(_, SocketError::InUse)
                | BackendError::Disk(_, DiskError::Locked | DiskError::Busy),
            ) if clock::now() < deadline => {
                std::thread::sleep(DYING_RECHECK);
            }
            other => return other,
        }
    }
}

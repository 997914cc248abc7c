//! A domain with no VM: an engine in a confined process, or a proxy's upstream daemon, which the operator runs. The
//! runner acts as the domain's init.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, chown};
use std::path::Path;
use std::time::Duration;

use bulkhead_host::memory;
use bulkhead_host::process::{Process, await_readable};
use bulkhead_host::sandbox::jail::{Jail, Privilege, pass_to_children};
use bulkhead_linux_abi::engine::Engine;
use bulkhead_linux_abi::queue;
use bulkhead_linux_abi::window::{BootStage, Death, Queue, Window, Word};
use bulkhead_linux_init::daemon::{self, Data, Started};
use bulkhead_linux_init::files;
use bulkhead_linux_init::frontend::Frontend;
use bulkhead_linux_init::link::{Doorbell, Link};
use bulkhead_recovery::takeover;
use bulkhead_vmms::domain::scratch_prefix;
use rustix::process::Signal;

use super::steps::{self, Ready, RunResult, RunnerInit};
use crate::domain::DomainChannels;
use crate::domain::error::RunnerError;
use crate::services::blk::DiskHandle;
use crate::shared::config::{Cache, Keep, ServiceConfig};

const RECHECK: Duration = Duration::from_micros(200);

pub fn run(runner_init: RunnerInit, channels: &DomainChannels, window: &Window) -> RunResult {
    let service = &runner_init.config.service;
    // The engine inherits this descriptor, so the fence's lock lasts until the engine's last call has returned.
    let mut fence = match runner_init.disk.as_ref().zip(service.disk()) {
        Some((image, config)) => image.reopen(config)?,
        None => DiskHandle::of_anonymous(&runner_init.fence)?,
    };
    let own =
        runner_init.domain.engine.map(|engine| start(&runner_init, engine, &fence)).transpose()?;
    let (daemon, mut frontend) = own.unzip();
    let area = window.area(Queue::Requests);
    let offer = match (&mut frontend, service) {
        (Some(frontend), ServiceConfig::Disk(_)) => frontend
            .start(&channels.window, &area, &channels.kick, &channels.call)
            .map(|()| frontend.offer.clone())?,
        // Only the first runner connects early, to learn the offer. The upstream daemon may take one frontend at a
        // time, so later spares do not connect until they are claimed.
        (_, ServiceConfig::Proxy(proxy)) if runner_init.offer.is_none() => {
            steps::connect(&proxy.upstream)?.offer
        }
        _ => runner_init.offer.clone().unwrap_or_default(),
    };
    runner_init.check(&offer)?;
    let pid = daemon.as_ref().map_or(std::process::id() as i32, Started::pid);
    let process = Process::open(pid)?;
    steps::report(Ready {
        channels: channels.clone(),
        pid,
        offer,
        snapshot: None,
        origin: Keep::Nothing,
        snapshot_error: None,
    })?;
    await_readable(&[io::stdin().as_fd(), process.as_fd()], None);
    if process.ends_within(Duration::ZERO) {
        return Err(RunnerError::Died(Death::Killed, "the spare's daemon has ended".into()));
    }
    steps::read_claim();

    window.set(Word::Busy, 1);
    steps::exiting_on_hangup(|| {
        while takeover::try_pass(&mut fence)?.is_none() {
            std::thread::sleep(RECHECK);
        }
        Ok::<_, io::Error>(())
    })??;
    window.set(
        Word::FlushFailed,
        runner_init
            .disk
            .as_ref()
            .is_some_and(|image| memory::has_lost_writes(&image.locked))
            .into(),
    );
    let frontend = match (frontend, service) {
        (Some(frontend), _) => frontend,
        (None, _) => steps::retry_until_ok(channels, window, || {
            let mut frontend = steps::connect(service.subject().as_ref())?;
            runner_init.check(&frontend.offer)?;
            Ok(frontend
                .start(&channels.window, &area, &channels.kick, &channels.call)
                .map(|()| frontend)?)
        })?,
    };
    window.set(Word::Busy, 0);
    serve(runner_init, channels, window, daemon, frontend)
}

fn start(
    runner_init: &RunnerInit,
    engine: Engine,
    fence: &DiskHandle,
) -> Result<(Started, Frontend), RunnerError> {
    let program = which::which(engine.program())
        .map_err(|_| RunnerError::NoDaemon(engine))?
        .canonicalize()?;
    let confinement = runner_init.confinement();
    let mut engine_init = runner_init.engine_init(engine);
    let service = &runner_init.config.service;
    let mut path = pass_to_children(&fence.file)?;
    let mut privilege = Privilege::OpensAny;
    if let Some(files) = service.virtiofsd() {
        path = files
            .source
            .canonicalize()
            .map_err(|error| RunnerError::Directory(files.source.clone(), error))?;
        privilege = if files.impersonates { Privilege::Root } else { Privilege::None };
        // Avoid virtiofsd's namespace sandbox, where the runner's signals would not reach it.
        engine_init
            .flags
            .push(if files.impersonates { "--sandbox=chroot" } else { "--sandbox=none" }.into());
        let is_plain = files.impersonates && !files.allows_privilege;
        engine_init.flags.extend(is_plain.then(|| "--modcaps=-mknod:-setfcap:-fsetid".into()));
        // With file handles, virtiofsd would keep the right to open any file of the filesystem.
        engine_init.flags.push("--inode-file-handles=never".into());
    }
    let dir = tempfile::Builder::new()
        .prefix(&scratch_prefix(std::process::id() as i32))
        .tempdir_in(steps::HOST_SCRATCH)?;
    chown(&dir, confinement.account.map(|account| account.uid), None)?;
    let data = Data {
        path: path.to_str().ok_or(io::Error::other("the directory's name is not UTF-8"))?,
        is_device: fence.file.metadata()?.file_type().is_block_device(),
        is_direct: service.disk().is_some_and(|disk| disk.cache == Cache::Direct),
        is_in_vm: false,
    };
    let (readable, writable) = if engine_init.read_only {
        (vec![path.clone()], vec![])
    } else {
        (vec![], vec![path.clone()])
    };
    let jail =
        Jail { confinement, readable, writable, group: None, privilege, dies_with_parent: true };
    let mut command = jail.command(&program)?;
    command.args(daemon::arguments(&engine_init, &data, dir.path())?);
    Ok(Started::run(engine, command, dir.path())?)
}

fn serve(
    runner_init: RunnerInit,
    channels: &DomainChannels,
    window: &Window,
    daemon: Option<Started>,
    frontend: Frontend,
) -> RunResult {
    let confinement = runner_init.confinement();
    let engine = runner_init.domain.engine;
    let socket = frontend.socket.try_clone()?;
    let options = runner_init.config.service.virtiofsd().map(|files| files::Options {
        parking: parking(&runner_init.config.control),
        allows_privilege: files.allows_privilege,
        volume: None,
    });
    // Close the descriptors that hold the image's locks against other programs.
    drop(runner_init);
    steps::confine(confinement)?;
    let link = Link::new(
        window.clone(),
        Doorbell::Events { from_tender: channels.bell.clone(), to_tender: channels.call.clone() },
    )?;
    if let Some(daemon) = daemon {
        daemon.watch(&link)?;
    }
    let area = window.area(Queue::Requests);
    let has_requests = move || queue::counts(&area).windows(2).any(|counts| counts[0] != counts[1]);
    // The runner cannot see the I/O of an upstream daemon, or SPDK's asynchronous calls. So such a
    // daemon counts as busy whenever a request is unanswered.
    let is_opaque = engine.is_none_or(|engine| engine == Engine::Spdk);
    let is_busy = has_requests.clone();
    link.spawn(move |link| link.run_event_loop(|| is_opaque && is_busy()))?;
    match options {
        Some(options) => {
            link.spawn(move |link| files::serve(link, frontend.start_private()?, options))?
        }
        None => link.reach(BootStage::Serving),
    }
    let stdin = io::stdin();
    let endings = [stdin.as_fd(), link.deaths.0.as_fd(), socket.as_fd()];
    await_readable(&endings[..if engine.is_none() { 3 } else { 2 }], None);
    match link.daemon.get() {
        Some(daemon) => daemon.signal(Signal::KILL),
        // An upstream daemon cannot be killed, so the fence stays up until it has finished or hung up.
        None => {
            // Kick once more, since the tender may have died between adding requests and kicking.
            channels.kick.ring();
            while has_requests() && !await_readable(&[socket.as_fd()], Some(RECHECK)) {}
        }
    }
    Err(RunnerError::Died(Death::Killed, "the upstream daemon closed the connection".into()))
}

/// The number in the name of the share's hidden directory. It is the same for every domain of a
/// backend, so that each finds the files that the last has left there.
fn parking(control: &Path) -> u32 {
    use sha2::{Digest, Sha256};
    let digest = Sha256::digest(control.as_os_str().as_encoded_bytes());
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
}

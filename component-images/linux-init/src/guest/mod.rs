//! The first process of a domain's VM. The VM has no device but its window and a serial line, so
//! its snapshots fit any backend, and all that it does to the host passes through the tender or a
//! volume's port.

mod machine;
mod nbd;
mod relay;
mod volume;

use std::path::Path;
use std::process::Command;
use std::{fs, io};

pub use self::machine::{MODULE_DIR, MODULES, load_modules, mount_system};
use self::nbd::Disk;
use crate::daemon::{self, Data, Started};
use crate::link::{Doorbell, Link};
use crate::{InitError, files};
use bulkhead_linux_abi::engine::{DeviceKind, EngineInit};
use bulkhead_linux_abi::window::{self, BootStage, Text, Word};

const DAEMON_DIR: &str = "/var/run";

/// Runs the init. Returns only on an error that comes too early to be reported through the window.
pub fn run() -> io::Result<std::convert::Infallible> {
    if std::process::id() != 1 || !Path::new(MODULE_DIR).is_dir() {
        return Err(io::Error::other(
            "this runs only as the first process of a domain; see `bulkhead image build`",
        ));
    }
    mount_system()?;
    load_modules()?;
    let link = Link::new(machine::find_window()?, Doorbell::Serial(machine::open_serial()?))?;
    link.spawn(start_and_serve)?;
    link.run_event_loop(|| false)
}

fn start_and_serve(link: &Link) -> Result<(), InitError> {
    // A restored domain has a new window, so the version is written again at each stage.
    let reach = |stage| {
        link.window.set(Word::Version, window::VERSION);
        link.reach(stage);
    };
    machine::drop_caches()?;
    reach(BootStage::Kernel);

    link.await_order(BootStage::Daemon);
    let engine_init: EngineInit = serde_json::from_str(&link.window.read(Text::EngineInit))?;
    let kind = engine_init.engine.kind();
    let disk = Disk::open()?;
    let path = match kind {
        DeviceKind::Blk => disk
            .connect(link, engine_init.bytes, engine_init.block_bytes, engine_init.read_only)
            .map(|()| nbd::DEVICE)?,
        DeviceKind::Fs => fs::create_dir_all(volume::SHARED).map(|()| volume::SHARED)?,
    };
    fs::create_dir_all(DAEMON_DIR)?;
    let mut command = Command::new(Path::new("/bin").join(engine_init.engine.program()));
    // Use direct I/O, so that no write is ever only in this kernel's cache.
    command.args(daemon::arguments(
        &engine_init,
        &Data { path, is_device: true, is_direct: true, is_in_vm: true },
        DAEMON_DIR.as_ref(),
    )?);
    let (daemon, frontend) = Started::run(engine_init.engine, command, DAEMON_DIR.as_ref())?;
    daemon.watch(link)?;
    let mut session = frontend.start_private()?;
    machine::drop_caches()?;
    reach(BootStage::Daemon);

    link.await_order(BootStage::Spare);
    machine::refresh_after_restore(&link.window)?;
    link.window.write(Text::Offer, &serde_json::to_string(&session.frontend.offer)?);
    if kind == DeviceKind::Blk {
        relay::warm_up(link, &mut session, engine_init.block_bytes)?;
    }
    reach(BootStage::Spare);

    link.await_order(BootStage::Serving);
    match kind {
        DeviceKind::Blk => {
            disk.attach();
            reach(BootStage::Serving);
            relay::run(link, session)
        }
        DeviceKind::Fs => {
            machine::set_clock(&link.window)?;
            let mounted = volume::mount(&disk, link)?;
            let options =
                files::Options { parking: 0, allows_privilege: true, volume: Some(mounted) };
            files::serve(link, session, options)
        }
    }
}

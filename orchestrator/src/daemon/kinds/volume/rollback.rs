//! Giving a volume another file, for a rollback or a restore.
//!
//! The origin decides: once it has the new layout the file is moved into place, by this pass or by a later one.

use std::fs::{self, File};
use std::io;

use bulkhead_backends::Marks;
use bulkhead_backends::control::Request;
use bulkhead_host::staging;
use bulkhead_proto::{Key, Kind, Object, Phase, VolumeLayout};

use super::VolumePass;
use super::work_dir::WorkDir;
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backend::{handle, reconciler};
use crate::daemon::pass::Next;
use crate::daemon::timers::SOON;
use crate::daemon::{origin, steps};

/// Fails if anything may have read the volume, and would go on with what it has read.
pub fn check_unused(daemon: &Daemon, volume: &Key) -> Result<(), String> {
    let users = daemon.store.read(|state| Vec::from_iter(state.dependents(volume).cloned()));
    for user in users {
        if user.kind != Kind::Machine {
            return Err(format!("{user} uses it"));
        }
        if daemon.layout.run_dir(&user).has_processes() {
            return Err(format!("{user} is running; stop it first"));
        }
    }
    match handle::control(daemon, volume).ask(&Request::Ping) {
        Ok(backend) if backend.connected => Err("a VMM is attached to it".into()),
        _ => Ok(()),
    }
}

/// Makes `layout` the volume's, with the file that has been prepared for it. No backend may be running.
pub fn install(daemon: &Daemon, volume: &Object, layout: &VolumeLayout) -> io::Result<()> {
    let key = volume.key();
    let next = WorkDir::of(daemon, &key).next_file(layout);
    origin::set_layout(daemon, volume, &daemon.layout.volume_file(&key), layout, &next)?;
    move_into_place(daemon, &key)
}

/// Does what is left of an `install` that has written the origin.
pub fn move_into_place(daemon: &Daemon, volume: &Key) -> io::Result<()> {
    let (work, file) = (WorkDir::of(daemon, volume), daemon.layout.volume_file(volume));
    if work.exists()
        && let Some(layout) = origin::layout(&file)
        && work.next_file(&layout).try_exists()?
    {
        if file.is_file() {
            Marks::of(&File::open(&file)?, Some(&daemon.layout.root))?.remove_files();
        }
        work.ask_flatten(false)?;
        fs::rename(work.next_file(&layout), &file)?;
        staging::sync_name(&file).inspect(|()| steps::done())?;
    }
    Ok(())
}

impl VolumePass<'_, '_> {
    /// Takes the next step of a rollback that was asked for. Returns None if there is none to take.
    pub(super) fn roll_back(&mut self) -> Next {
        let Some(wanted) = self.work.asked_rollback(&self.pass.object) else { return Ok(None) };
        let daemon = self.pass.daemon;
        let is_done = self.layout.as_ref().is_some_and(|layout| layout.id == wanted.id);
        // Whether the backend runs is read first. A machine that starts after it has gone has read nothing.
        let is_running = self.backend.is_running();
        if !is_done {
            if let Err(why) = check_unused(daemon, &self.pass.key) {
                self.pass.warn("RollbackRefused", &why)?;
                return Ok(self.work.end_rollback(&self.pass.object).map(|()| None)?);
            }
            let rolling_back = Err(("RollingBack", "it is being rolled back".into()));
            reconciler::report(self, Phase::Pending, rolling_back, None)?;
            if is_running {
                self.end_start_that_waits();
                return self.backend.stop(self.pass);
            }
            if !self.fetcher.kill() {
                return Ok(Some(SOON * 20));
            }
            install(daemon, &self.pass.object, &wanted)?;
            daemon.error_check_fds.forget(&self.pass.object);
            return Ok(Some(SOON));
        }
        // The status must have the layout, and so keep its source, before the caller lets go of that.
        let starting = Err(("Starting", "the backend is starting".into()));
        reconciler::report(self, Phase::Pending, starting, None)?;
        self.pass.note("RolledBack", "it has been rolled back")?;
        self.pass.timers = Default::default();
        Ok(self.work.end_rollback(&self.pass.object).map(|()| None)?)
    }
}

//! A volume that is served while a fetcher fills it in from a backup.

use std::io;

use bulkhead_backends::config::RestoreConfig;
use bulkhead_backends::control::Status;
use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::describe;
use bulkhead_proto::{Key, VolumeLayout};
use bulkhead_repository::{BackupName, FetchJob, FetchStatus, Job, Location, Reason, run_job};

use super::work_dir::restored_layers;
use super::{VolumePass, rollback};
use crate::daemon::conditions::{Unmet, percent};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backup::stored::find_restore;
use crate::daemon::kinds::repository;
use crate::daemon::pass::ReconcileError;
use crate::daemon::timers::HEARTBEAT;

fn pin(volume: &Key, layout: &VolumeLayout) -> BackupName {
    BackupName { namespace: volume.namespace.clone(), name: layout.id.clone() }
}

/// Removes the pin of a restore that is given up. If that fails, the pin lapses in time.
pub fn unpin(daemon: &Daemon, volume: &Key, layout: Option<&VolumeLayout>) {
    if let Some(layout) = layout.filter(|layout| layout.source.is_some())
        && let Some(restore) = &layout.restore
        && let Some(found) = daemon.store.get(&repository::key(&restore.repository))
    {
        let began = std::time::Instant::now();
        let job = Job::Unpin(pin(volume, layout));
        let _ = run_job(&Location::of(&found), job, |_| began.elapsed() < HEARTBEAT * 2);
        daemon.repository_jobs.forget_listing(&restore.repository);
    }
}

impl VolumePass<'_, '_> {
    /// Makes the files of a new volume whose source is a backup, and starts its fetcher.
    pub(super) fn begin_restore(&mut self) -> Result<Result<(), Unmet>, ReconcileError> {
        let daemon = self.pass.daemon;
        let source = self.spec.source.clone().filter(|source| !source.backup.is_empty());
        let Some(source) = source.filter(|_| self.layout.is_none()) else { return Ok(Ok(())) };
        let restore = daemon.store.read(|state| find_restore(state, &self.pass.key, &source));
        let prepared = restore.and_then(|restore| {
            self.work.prepare_restore(&source, restore).map_err(|error| describe(&error))
        });
        let layout = match prepared {
            Ok(layout) => layout,
            Err(why) => return Ok(Err(("CannotCreate", why))),
        };
        rollback::install(daemon, &self.pass.object, &layout)?;
        self.take_layout(layout);
        Ok(Ok(self.fetch()?))
    }

    /// Keeps a fetcher running until all has arrived, and then lets go of the backup.
    pub(super) fn fetch(&mut self) -> io::Result<()> {
        let layout = self.layout.clone().filter(|layout| layout.source.is_some());
        let Some((restore, layout)) = layout.and_then(|it| Some((it.restore.clone()?, it))) else {
            return Ok(());
        };
        let dir = self.work.dir_of(&layout);
        let mut status = FetchStatus::read(&dir)?;
        if status.is_whole {
            // A clone's files stay until its own has been flattened.
            let restore = Some(restore).filter(|_| restored_layers(&layout).len() > 1);
            return self.set_layout(VolumeLayout { source: None, restore, ..layout });
        }
        let key = repository::key(&restore.repository);
        if let Some(found) = self.pass.daemon.store.get(&key) {
            let lower = self.work.lower_files(&layout).into_iter().map(|file| file.path);
            let job = FetchJob {
                location: Location::of(&found),
                pin: pin(&self.pass.key, &layout),
                volume: restore.volume.unwrap_or_default(),
                dir,
                files: [self.file()].into_iter().chain(lower).collect(),
            };
            let is_gone =
                !self.fetcher.is_running() || !self.fetcher.has_job(&job) && self.fetcher.kill();
            // A file that is not the volume's own must not be written to.
            if is_gone && self.check_files().is_ok() && self.pass.timers.is_fetcher_due() {
                self.fetcher.start(&job)?;
            }
        } else {
            let (reason, message) = (Reason::RepositoryUnavailable, format!("there is no {key}"));
            status.trouble = Some(bulkhead_repository::Failure { reason, message });
        }
        self.fetched = Some(status);
        Ok(())
    }

    pub(super) fn restore_config(&self) -> Option<RestoreConfig> {
        let layout = self.layout.as_ref()?;
        let boot = layout.restore.as_ref()?.volume.as_ref()?.boot.as_slice().try_into().ok()?;
        Some(RestoreConfig { dir: self.work.dir_of(layout), boot })
    }

    /// Fails while nothing is arriving.
    pub(super) fn check_fetching(&self) -> Result<(), Unmet> {
        match self.fetched.as_ref().and_then(|status| status.trouble.clone()) {
            Some(failure) => Err((
                failure.reason.into(),
                format!("{}; I/O to what has not been restored is held", failure.message),
            )),
            None => Ok(()),
        }
    }

    /// The first thing that the backup has been found to lack.
    pub(super) fn damage(&self) -> Option<Unmet> {
        Some((Reason::BackupDamaged.into(), self.fetched.as_ref()?.damage.clone()?))
    }

    /// Kills a backend that still waits for its image's header. It has served nothing, and cannot be asked to stop.
    pub(super) fn end_start_that_waits(&self) {
        if self.fetched.is_some() && !self.backend.run_dir.path(CONTROL).exists() {
            self.backend.run_dir.kill_processes();
        }
    }

    /// The condition Restored, and the value of `status.progress`.
    pub(super) fn restore_report(
        &self,
        backend: Option<&Status>,
    ) -> Option<(Result<(), Unmet>, String)> {
        if let Some(status) = &self.fetched {
            let fetching = ("Fetching", "it is being filled in from its backup".into());
            let why = self.check_fetching().err().or(self.damage()).unwrap_or(fetching);
            return Some((Err(why), percent(status.fetched_bytes, status.total_bytes)));
        }
        Some(match self.reported_layout(backend)?.restore {
            Some(_) => (
                Err(("Flattening", "the files of its backup are being merged".into())),
                String::new(),
            ),
            None => (Ok(()), String::new()),
        })
    }
}

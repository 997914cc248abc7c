//! A volume that is served while a fetcher fills it in from a backup.

use std::io::{
    self,
    ErrorKind::{NotFound, Other, UnexpectedEof},
};

use bulkhead_backends::config::RestoreConfig;
use bulkhead_backends::control::Status;
use bulkhead_client::state_dir::CONTROL;
use bulkhead_host::describe;
use bulkhead_proto::VolumeLayout;
use bulkhead_repository::{BackupName, FetchStatus, Reason};

use super::work_dir::{entries, restored_layers};
use super::{VolumePass, rollback};
use crate::daemon::conditions::{Unmet, percent};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::backup::stored::find_restore;
use crate::daemon::kinds::repository;
use crate::daemon::pass::ReconcileError;

const RESTORE_LOST: &str = "RestoreLost";

/// The name of a pin is this, and then the id of the layout that is being restored.
fn pin_prefix(daemon: &Daemon) -> String {
    format!("{:.16}-", daemon.authority.host_id())
}

/// Whether a pin is that of a restore which this host has given up.
pub fn is_abandoned(daemon: &Daemon, pin: &BackupName) -> bool {
    let Some(id) = pin.name.strip_prefix(&pin_prefix(daemon)) else { return false };
    let mut files = entries(&daemon.layout.volumes_dir().join(&pin.namespace));
    !files.any(|work_dir| work_dir.join(id).exists())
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
        let read = FetchStatus::read(&self.work.dir_of(&layout));
        let mut status = match read {
            Ok(_) if self.work.is_for_other_file(&layout, &self.file()) => {
                return self.lose_restore("its file has been replaced");
            }
            Err(error) if matches!(error.kind(), NotFound | UnexpectedEof | Other) => {
                return self.lose_restore("the map of what has arrived is missing or damaged");
            }
            read => read?,
        };
        if status.is_whole {
            // A clone's files stay until its own has been flattened.
            let restore = Some(restore).filter(|_| restored_layers(&layout).len() > 1);
            return self.set_layout(VolumeLayout { source: None, restore, ..layout });
        }
        let key = repository::key(&restore.repository);
        if let Some(found) = self.pass.daemon.store.get(&key) {
            let name = pin_prefix(self.pass.daemon) + &layout.id;
            let pin = BackupName { namespace: self.pass.key.namespace.clone(), name };
            let job = self.work.fetch_job(&found, pin, &layout, self.file());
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

    fn lose_restore(&mut self, cause: &str) -> io::Result<()> {
        let advice =
            "put the original back, roll the volume back, or delete it and declare it again";
        self.lost_restore =
            Some((RESTORE_LOST, format!("its restore cannot go on, since {cause}; {advice}")));
        self.fetched = Some(FetchStatus::default());
        Ok(())
    }

    pub(super) fn restore_config(&self) -> Option<RestoreConfig> {
        let layout = self.layout.as_ref()?;
        let boot = layout.restore.as_ref()?.volume.as_ref()?.boot.as_slice().try_into().ok()?;
        Some(RestoreConfig { dir: self.work.dir_of(layout), boot })
    }

    /// Fails while nothing is arriving.
    pub(super) fn check_fetching(&self) -> Result<(), Unmet> {
        self.lost_restore.clone().map_or(Ok(()), Err)?;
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

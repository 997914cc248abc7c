//! Freeing a volume from the files beneath it.
//!
//! The backend copies what they have. Then the origin records that the volume is flat, the backend lets go of them, and
//! last the status does, which lets its source be deleted.

use std::io;
use std::time::Duration;

use bulkhead_backends::control::{Flatten, FlattenPhase, Request, Status};
use bulkhead_host::describe;
use bulkhead_proto::{VolumeLayout, VolumeStatus};

use super::VolumePass;
use crate::daemon::conditions::{Unmet, percent};
use crate::daemon::disks;

const RETRY: Duration = Duration::from_secs(20);
pub const FLATTEN_FAILED: &str = "FlattenFailed";

fn has_backing(backend: Option<&Status>) -> bool {
    backend.and_then(|backend| backend.disk.as_ref()).is_some_and(|disk| !disk.backing.is_empty())
}

impl VolumePass<'_, '_> {
    /// Whether the volume has had files beneath it, and needs them no longer.
    pub(super) fn is_flat(&self) -> bool {
        self.layout.is_some() && self.backing().is_empty()
    }

    fn is_flatten_wanted(&self) -> bool {
        let is_merging = self.layout.as_ref().is_some_and(|layout| layout.restore.is_some());
        self.fetched.is_none() && (is_merging || self.work.is_flatten_asked())
    }

    /// Takes the next step, and notes in `flattening` what is left to do.
    pub(super) fn flatten(&mut self, backend: &mut Status) -> io::Result<()> {
        let Some(phase) = backend.disk.as_ref().map(|disk| disk.flatten) else { return Ok(()) };
        let is_wanted = self.is_flatten_wanted();
        if phase == Some(FlattenPhase::Copied) && is_wanted && !self.is_flat() {
            let id = self.layout.as_ref().map(|layout| layout.id.clone()).unwrap_or_default();
            let format = disks::format_of(&self.spec).to_string();
            self.set_layout(VolumeLayout { id, format, source: None, restore: None })?;
        }
        let step = match phase {
            _ if self.is_flat() && has_backing(Some(backend)) => Some(Flatten::Detach),
            _ if self.is_flat() => {
                return if is_wanted { self.work.ask_flatten(false) } else { Ok(()) };
            }
            Some(_) if !is_wanted => Some(Flatten::Cancel),
            None if !is_wanted => return Ok(()),
            None => Some(Flatten::Start),
            Some(FlattenPhase::Failed) if self.pass.timers.is_check_due(RETRY) => {
                Some(Flatten::Start)
            }
            Some(_) => None,
        };
        let failure = match step.map(|step| self.backend.control.ask(&Request::Flatten(step))) {
            Some(Ok(now)) => {
                *backend = now;
                None
            }
            Some(Err(error)) if !self.is_flat() => Some(describe(&error)),
            _ if phase == Some(FlattenPhase::Failed) => Some("a read or a write has failed".into()),
            _ => None,
        };
        self.flattening = (is_wanted && has_backing(Some(backend))).then(|| match failure {
            Some(why) => (FLATTEN_FAILED, format!("{why}; it is tried again")),
            None => ("Copying", "what lies beneath it is being copied".into()),
        });
        Ok(())
    }

    /// The value of `status.layout`. It names a source for as long as a backend may read that.
    pub(super) fn reported_layout(&self, backend: Option<&Status>) -> Option<VolumeLayout> {
        let may_read = has_backing(backend) || backend.is_none() && self.backend.is_running();
        let before = self.pass.object.status::<VolumeStatus>().layout;
        let id = |layout: &Option<VolumeLayout>| {
            layout.as_ref().map(|it| it.id.clone()).unwrap_or_default()
        };
        if self.is_flat() && may_read && id(&before) == id(&self.layout) {
            before
        } else {
            self.layout.clone()
        }
    }

    /// The condition Flattened, and the value of `status.progress`.
    pub(super) fn flatten_report(
        &self,
        backend: Option<&Status>,
    ) -> Option<(Result<(), Unmet>, String)> {
        let disk = backend.and_then(|backend| backend.disk.as_ref());
        match &self.flattening {
            Some(why) => {
                let progress = disk.map(|disk| percent(disk.flattened_bytes, disk.bytes));
                Some((Err(why.clone()), progress.unwrap_or_default()))
            }
            None => (self.reported_layout(backend))
                .filter(|layout| layout.source.is_none() && layout.restore.is_none())
                .map(|_| (Ok(()), String::new())),
        }
    }
}

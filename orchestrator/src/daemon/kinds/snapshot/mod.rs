//! A volume's snapshot is a file, which that volume's backend makes whole or not at all.

pub mod copy;
mod declared;

use std::fs;

use bulkhead_proto::{
    ConditionType, Invalid, Object, Phase, VolumeSnapshotSpec, VolumeSnapshotStatus, quantity,
    timestamp,
};

use super::controller::{Admission, Controller};
use crate::daemon::conditions::Unmet;
use crate::daemon::context::Daemon;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::store::{StoreError, StoreState};
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT};
use crate::daemon::{disks, origin};

pub const COPYING: &str = "Copying";

/// The controller of volume snapshots.
pub struct Snapshots;

impl Controller for Snapshots {
    fn complete(
        &self,
        _: &Daemon,
        _: &StoreState,
        new: &mut Object,
        old: Option<&Object>,
    ) -> Result<(), Invalid> {
        declared::complete(new, old)
    }

    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        declared::admit(admission)
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let daemon = pass.daemon;
        // Check whether the snapshot is busy before reading its status. An operation stores its outcome before it stops
        // being busy, so this order never misses the outcome.
        let has_job = daemon.busy.is_busy(&pass.key);
        let Some(snapshot) = daemon.store.get(&pass.key) else { return Ok(None) };
        let spec = snapshot.spec::<VolumeSnapshotSpec>();
        let file = daemon.layout.snapshot_file(&pass.key);
        if snapshot.status::<VolumeSnapshotStatus>().declared && !file.try_exists()? {
            let pause = pass.timers.backoff(snapshot.meta().generation);
            pass.object = snapshot;
            return match pass.object.phase() {
                Some(Phase::Failed) => Ok(None),
                _ if pause.is_zero() => declared::take(pass),
                _ => Ok(Some(pause)),
            };
        }
        let is_copying = snapshot.unready_reason() == COPYING;
        if is_copying && has_job {
            return Ok(Some(HEARTBEAT));
        }
        let is_abandoned = !has_job && (spec.temporary || is_copying && !file.try_exists()?);
        if is_abandoned && delete_unless_needed(pass)? {
            return Ok(Some(HEARTBEAT));
        }
        let ready: Result<(), Unmet> = if file.try_exists()? {
            origin::claim(daemon, &snapshot, &file)?
                .and_then(|()| disks::check_source(daemon, &pass.key, spec.source.as_ref()))
        } else {
            Err(("FileMissing", "it was interrupted, or its file has vanished".into()))
        };
        let (phase, next) = match &ready {
            Ok(()) => (Phase::Ready, IDLE_HEARTBEAT),
            Err((disks::WAITING_FOR_SOURCE, _)) => (Phase::Pending, HEARTBEAT),
            Err(_) => (Phase::Failed, IDLE_HEARTBEAT),
        };
        let held = disks::held_beyond(&file, quantity::bytes(&spec.size));
        pass.object = snapshot;
        pass.report(
            &pass.common(phase, &[(ConditionType::Ready, ready)]),
            &VolumeSnapshotStatus { held, ..Default::default() },
        )?;
        Ok(Some(next))
    }

    /// Removes the snapshot's file, once no copy or export uses it. Such an operation notices the deletion, ends, and
    /// queues another pass. Until then the file takes space, so the snapshot stays in the quota.
    fn finalize(&self, pass: &mut Pass) -> Next {
        let daemon = pass.daemon;
        let file = pass.daemon.layout.snapshot_file(&pass.key);
        if daemon.busy.is_busy(&pass.key) {
            return Ok(Some(HEARTBEAT));
        }
        let _ = fs::remove_file(daemon.layout.incoming_file(&pass.object));
        if origin::ownership(daemon, &pass.object, &file)? == origin::Ownership::Own {
            disks::remove_lower(&file)?;
            origin::release(&pass.object, &file)?;
        }
        Ok(None)
    }
}

/// Marks the snapshot as deleted. Returns false if a clone has come to refer to it meanwhile.
fn delete_unless_needed(pass: &Pass) -> Result<bool, StoreError> {
    pass.daemon.store.record(|transaction| {
        let is_needed = transaction.dependents(&pass.key).next().is_some();
        let Some(snapshot) = transaction.get(&pass.key).filter(|_| !is_needed) else {
            return Ok(false);
        };
        let mut snapshot = Object::clone(snapshot);
        snapshot.meta_mut().deletion_timestamp = timestamp();
        transaction.put(snapshot);
        Ok(true)
    })
}

//! A volume's snapshot is a file, which that volume's backend makes whole or not at all.

use std::fs;
use std::time::{Duration, SystemTime};

use bulkhead_backends::control::Request;
use bulkhead_proto::{Key, Kind, Object, VolumeSnapshotSpec, quantity};

use super::backend::{HEARTBEAT, control};
use super::{Controller, Usage};
use crate::daemon::berth::unless_missing;
use crate::daemon::reconcile::{Next, Pass};

/// From the object's creation until the backend has been asked.
const ASKING: Duration = Duration::from_secs(10);

pub struct Snapshots;

fn may_be_under_way(pass: &Pass) -> bool {
    let volume = Key::new(
        Kind::named("Volume"),
        &pass.key.namespace,
        &pass.object.spec::<VolumeSnapshotSpec>().volume,
    );
    let created = humantime::parse_rfc3339(&pass.object.meta().creation_timestamp);
    created.is_ok_and(|created| SystemTime::now() < created + ASKING)
        || control(pass.daemon, &volume)
            .ask(&Request::Ping)
            .is_ok_and(|status| status.disk.is_some_and(|disk| disk.busy))
}

impl Controller for Snapshots {
    fn usage(&self, snapshot: &Object) -> Usage {
        Usage {
            volumes: 1,
            storage: quantity::bytes(&snapshot.spec::<VolumeSnapshotSpec>().size),
            ..Usage::default()
        }
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        let exists = || pass.daemon.layout.snapshot_file(&pass.key).exists();
        let is_under_way = !exists() && may_be_under_way(pass);
        let (phase, ready) = match exists() {
            true => ("Ready", Ok(())),
            false if is_under_way => {
                ("Pending", Err(("Copying", "the volume is being copied".into())))
            }
            false => (
                "Failed",
                Err(("FileMissing", "it was interrupted, or its file has vanished".into())),
            ),
        };
        pass.report(&pass.common(phase, &[("Ready", ready)]), &())?;
        Ok((phase == "Pending").then_some(HEARTBEAT))
    }

    fn finalize(&self, pass: &mut Pass) -> Next {
        let file = pass.daemon.layout.snapshot_file(&pass.key);
        if !file.exists() && may_be_under_way(pass) {
            return Ok(Some(HEARTBEAT));
        }
        unless_missing(fs::remove_file(&file))?;
        let _ = fs::remove_dir(file.with_file_name(""));
        Ok(None)
    }
}

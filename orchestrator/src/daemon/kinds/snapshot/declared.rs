//! A snapshot that a manifest declares. It is taken once, as soon as its volume is ready.

use std::time::Duration;

use bulkhead_host::describe;
use bulkhead_proto::{
    ConditionType, Invalid, Key, Kind, Object, Phase, VolumeSnapshotSpec, VolumeSnapshotStatus,
    quantity, rules,
};
use prost::Message;

use super::copy::{self, SnapshotError};
use crate::daemon::conditions::Unmet;
use crate::daemon::disks;
use crate::daemon::kinds::backup::subject::is_operators;
use crate::daemon::kinds::controller::Admission;
use crate::daemon::pass::{Next, Pass};
use crate::daemon::timers::{HEARTBEAT, IDLE_HEARTBEAT};

/// Keeps the spec that the daemon has filled in. A new snapshot has only its volume.
pub fn complete(new: &mut Object, old: Option<&Object>) -> Result<(), Invalid> {
    let volume = new.spec::<VolumeSnapshotSpec>().volume;
    match old {
        Some(old) if old.spec::<VolumeSnapshotSpec>().volume != volume => {
            return Err(Invalid::new("spec.volume", "cannot change; take another snapshot"));
        }
        Some(old) => new.spec.clone_from(&old.spec),
        None => {
            new.spec = VolumeSnapshotSpec { volume, ..Default::default() }.encode_to_vec();
            new.status =
                VolumeSnapshotStatus { declared: true, ..Default::default() }.encode_to_vec();
        }
    }
    Ok(())
}

fn volume_of(snapshot: &Object) -> Key {
    Key::new(
        Kind::Volume,
        &snapshot.meta().namespace,
        &snapshot.spec::<VolumeSnapshotSpec>().volume,
    )
}

pub fn admit(Admission { state, new, by_tenant, .. }: &Admission) -> Result<(), Invalid> {
    let key = volume_of(new);
    rules::check_name("spec.volume", &key.name)?;
    let problem = match state.get(&key) {
        None => format!("there is no {key}"),
        Some(volume) if *by_tenant && is_operators(&volume.spec()) => {
            format!("only the operator may copy {key}, which has settings of theirs")
        }
        Some(_) => return Ok(()),
    };
    Err(Invalid::new("spec.volume", problem))
}

/// Takes the snapshot, or reports why that is not possible yet.
pub fn take(pass: &mut Pass) -> Next {
    let key = volume_of(&pass.object);
    let (phase, why, retry): (_, Unmet, _) = match pass.daemon.store.get(&key) {
        None => (Phase::Failed, ("NoVolume", format!("there is no {key}")), None),
        Some(volume)
            if !volume.has_condition(ConditionType::Ready) || disks::is_being_restored(&volume) =>
        {
            let why = format!("{key} is not ready, or is still being restored");
            (Phase::Pending, ("WaitingForVolume", why), Some(HEARTBEAT / 4))
        }
        Some(volume) => match copy_of(pass, &volume) {
            Ok(()) => return Ok(Some(Duration::ZERO)),
            Err(error) => (Phase::Pending, ("CannotCopy", describe(&error)), Some(IDLE_HEARTBEAT)),
        },
    };
    if retry == Some(IDLE_HEARTBEAT) {
        pass.object = pass.daemon.store.get(&pass.key).unwrap_or(pass.object.clone());
        pass.timers.start(pass.object.meta().generation);
    }
    let own = VolumeSnapshotStatus { declared: true, ..Default::default() };
    pass.report(&pass.common(phase, &[(ConditionType::Ready, Err(why))]), &own)?;
    Ok(retry)
}

fn copy_of(pass: &Pass, volume: &Object) -> Result<(), SnapshotError> {
    let daemon = pass.daemon;
    let spec = copy::spec_for(volume)?;
    let held = disks::held_beyond(&disks::file_of(daemon, volume), quantity::bytes(&spec.size));
    // An earlier try may have left its file.
    let _ = std::fs::remove_file(daemon.layout.incoming_file(&pass.object));
    let pending = daemon.store.transact(|transaction| {
        let now = transaction.get(&pass.key).filter(|now| !now.is_being_deleted());
        let now = now.ok_or(SnapshotError::Aborted("it was deleted"))?;
        let snapshot = Object { spec: spec.encode_to_vec(), ..Object::clone(now) };
        copy::begin(daemon, transaction, volume, snapshot, held)
    })?;
    copy::copy(daemon, volume, &pending, &|| true).map(drop)
}

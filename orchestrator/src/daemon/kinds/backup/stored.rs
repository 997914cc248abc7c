//! Backups that a repository has: their status, and finding the volume that a restore names.

use bulkhead_proto::{
    BackupSpec, BackupStatus, ConditionType, Key, Kind, Object, Phase, Restore, Source, quantity,
};
use bulkhead_repository::{BackupName, ListedBackup, Reason};
use prost::Message;

use crate::daemon::conditions::{self, own_fields};
use crate::daemon::context::Daemon;
use crate::daemon::kinds::repository;
use crate::daemon::store::{StoreError, StoreState};

pub fn name_of(backup: &Key) -> BackupName {
    BackupName { namespace: backup.namespace.clone(), name: backup.name.clone() }
}

pub fn key_of(name: &BackupName) -> Key {
    Key::new(Kind::Backup, &name.namespace, &name.name)
}

fn health(backup: &Object, damage: Option<String>) -> Vec<u8> {
    let phase = if damage.is_some() { Phase::Degraded } else { Phase::Ready };
    let ready = damage.map_or(Ok(()), |damage| Err((Reason::BackupDamaged.into(), damage)));
    conditions::common(backup, phase, &[(ConditionType::Ready, ready)]).encode_to_vec()
}

/// The encoded status of a backup that is in its repository.
pub fn status(backup: &Object, listed: &ListedBackup, found: bool) -> Vec<u8> {
    let record = &listed.record;
    let unit = if record.added_bytes > 16 << 20 { 1 << 20 } else { 1 << 10 };
    let before: BackupStatus = backup.status();
    let own = BackupStatus {
        stored: true,
        time: record.time.clone(),
        size: quantity::format(record.volumes.iter().map(|volume| volume.bytes).sum()),
        added: quantity::format(record.added_bytes.min(1 << 62).next_multiple_of(unit)),
        read_bytes: before.read_bytes,
        planned_bytes: before.read_bytes,
        volumes: record.volumes.clone(),
        found,
        id: record.id.clone(),
        host: record.host.clone(),
        record_tag: listed.tag.clone(),
        ..Default::default()
    };
    [health(backup, listed.damage.clone()), own.encode_to_vec()].concat()
}

/// Records what a verification has found in a backup.
pub fn set_damage(
    daemon: &Daemon,
    repository: &str,
    name: &BackupName,
    damage: Option<String>,
) -> Result<(), StoreError> {
    daemon.store.record(|transaction| {
        if let Some(backup) = transaction.get(&key_of(name))
            && backup.spec::<BackupSpec>().repository == repository
            && backup.status::<BackupStatus>().stored
        {
            let status = [health(backup, damage), own_fields(&backup.status)].concat();
            transaction.put(Object { status, ..Object::clone(backup) });
        }
        Ok(())
    })
}

/// What `volume` gets if it is restored from `source`, which names a backup.
pub fn find_restore(state: &StoreState, volume: &Key, source: &Source) -> Result<Restore, String> {
    let key = Key::new(Kind::Backup, &volume.namespace, &source.backup);
    let backup = state.get(&key).filter(|backup| !backup.is_being_deleted());
    let backup = backup.ok_or_else(|| format!("there is no {:.80}", key.to_string()))?;
    let repository = backup.spec::<BackupSpec>().repository;
    repository::granted(state, &repository, &key.namespace)?;
    let status @ BackupStatus { stored, volumes, .. } = &backup.status();
    match status.volume_for(source, &volume.name) {
        Some(found) => Ok(Restore { repository, volume: Some(found.clone()) }),
        None if !stored => Err(format!("{key} is not whole")),
        None if volumes.is_empty() => Err(format!("the record of {key} is damaged")),
        None => {
            let names =
                Vec::from_iter(volumes.iter().map(|stored| stored.name.as_str())).join(", ");
            Err(format!("{key} has {names}; name one of them as the source's volume"))
        }
    }
}

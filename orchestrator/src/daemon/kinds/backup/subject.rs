//! What a backup is of: a volume, or a machine with all that it names.

use std::sync::Arc;

use bulkhead_proto::{BackupSpec, Invalid, Key, Kind, Object, VolumeSpec, rules};

use crate::daemon::kinds::controller::Admission;
use crate::daemon::kinds::repository;
use crate::daemon::store::StoreState;

/// The most volumes that a repository's record can have.
const MAX_VOLUMES: usize = 16;

/// Whether a volume has settings that keep a tenant from copying it.
pub fn is_operators(spec: &VolumeSpec) -> bool {
    spec.socket.is_some() || !spec.host_path.is_empty() || spec.encryption.is_some()
}

pub fn key(namespace: &str, spec: &BackupSpec) -> Key {
    match spec.machine.as_str() {
        "" => Key::new(Kind::Volume, namespace, &spec.volume),
        machine => Key::new(Kind::Machine, namespace, machine),
    }
}

/// The objects whose manifests a backup keeps, each after those that it names. At least one is a volume.
pub fn objects(
    state: &StoreState,
    namespace: &str,
    spec: &BackupSpec,
) -> Result<Vec<Arc<Object>>, String> {
    let subject = key(namespace, spec);
    let mut found = Vec::new();
    gather(state, &subject, &mut found)?;
    match found.iter().filter(|object| object.kind() == Kind::Volume).count() {
        0 => Err(format!("{subject} has no volume")),
        1..=MAX_VOLUMES => Ok(found),
        _ => Err(format!("{subject} has more than {MAX_VOLUMES} volumes")),
    }
}

fn gather(state: &StoreState, key: &Key, found: &mut Vec<Arc<Object>>) -> Result<(), String> {
    let object = state.get(key).filter(|object| !object.is_being_deleted());
    let object = object.ok_or_else(|| format!("there is no {:.80}", key.to_string()))?;
    if found.iter().any(|other| Arc::ptr_eq(other, object)) {
        return Ok(());
    }
    // A backup has all the files beneath a volume, so it needs no manifest of the volume's source.
    if key.kind != Kind::Volume {
        rules::references(object).iter().try_for_each(|(_, named)| gather(state, named, found))?;
    }
    found.push(Arc::clone(object));
    Ok(())
}

/// The checks that a backup and a schedule share.
pub fn check(
    Admission { state, key, by_tenant, .. }: &Admission,
    spec: &BackupSpec,
) -> Result<(), Invalid> {
    if spec.volume.is_empty() == spec.machine.is_empty() {
        return Err(Invalid::new("spec", "must name either a volume or a machine"));
    }
    repository::granted(state, &spec.repository, &key.namespace)
        .map_err(|problem| Invalid::new("spec.repository", problem))?;
    let field = if spec.machine.is_empty() { "spec.volume" } else { "spec.machine" };
    let objects =
        objects(state, &key.namespace, spec).map_err(|problem| Invalid::new(field, problem))?;
    let is_closed = |it: &&Arc<Object>| it.kind() == Kind::Volume && is_operators(&it.spec());
    match objects.iter().find(is_closed).filter(|_| *by_tenant) {
        Some(volume) => Err(Invalid::new(
            field,
            format!("only the operator may copy {}, which has settings of theirs", volume.key()),
        )),
        None => Ok(()),
    }
}

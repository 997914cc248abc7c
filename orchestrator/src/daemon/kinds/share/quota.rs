//! The daemon's side of the quota file, through which a namespace's shares divide its storage quota.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bulkhead_backends::{Quotas, ShareQuota};
use bulkhead_host::locked;
use bulkhead_proto::{Invalid, Key, Kind, NamespaceSpec, Object, ShareSpec, ShareStatus, quantity};

use super::spec::has_own_directory;
use crate::daemon::context::Daemon;
use crate::daemon::run_dir::unless_missing;
use crate::daemon::store::StoreState;
use crate::daemon::usage::{QuotaUsage, share_bytes};

/// The quota file lies among the shares' directories. Its name is not a valid name for a share.
const FILE_NAME: &str = ".quota";

/// Serialises writes to the file, which come from the passes of a namespace and of all its shares.
static WRITING: Mutex<()> = Mutex::new(());

pub fn file(daemon: &Daemon, namespace: &str) -> PathBuf {
    daemon.layout.share_directory(&Key::new(Kind::Share, namespace, FILE_NAME))
}

/// The id of a share's record in the file. It stays the same if the store is lost and the share is
/// declared again.
pub fn id(daemon: &Daemon, share: &Key) -> u64 {
    u64::from_str_radix(&daemon.layout.run_dir(share).id, 16).unwrap_or(0).max(1)
}

pub fn of_namespace(state: &StoreState, namespace: &str) -> Option<u64> {
    let namespace = state.get(&Key::of_namespace(namespace))?;
    quantity::parse(&namespace.spec::<NamespaceSpec>().quota?.storage).ok()
}

fn size(share: &Object) -> Option<u64> {
    quantity::parse(&share.spec::<ShareSpec>().size).ok()
}

fn held(share: &Object) -> u64 {
    quantity::bytes(&share.status::<ShareStatus>().held)
}

fn shares<'a>(
    state: &'a StoreState,
    namespace: &'a str,
) -> impl Iterator<Item = (&'a Key, &'a Arc<Object>)> {
    let all = state.range(Kind::Share, Some(namespace), None);
    all.filter(|(_, share)| has_own_directory(&share.spec()))
}

/// Brings the file in line with the store. `deleted` is a share whose directory has just gone.
pub fn write_limits(daemon: &Daemon, namespace: &str, deleted: Option<&Key>) -> io::Result<()> {
    let _writing = locked(&WRITING);
    let path = file(daemon, namespace);
    let open =
        |creates| File::options().read(true).write(true).create(creates).mode(0o600).open(&path);
    let known = match open(false) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Quotas::default(),
        opened => Quotas::read(&opened?)?,
    };
    let (total, mut records) = daemon.store.read(|state| {
        let mut elsewhere = state.usage(namespace).storage;
        let mut records = Vec::new();
        for (key, share) in shares(state, namespace).filter(|&(key, _)| Some(key) != deleted) {
            let id = id(daemon, key);
            // Do not recreate the record of a share whose deletion has already removed it.
            if !share.is_being_deleted() || known.held(id).is_some() {
                elsewhere = elsewhere.saturating_sub(share_bytes(share));
                records.push(ShareQuota { id, size: size(share), held: held(share) });
            }
        }
        (of_namespace(state, namespace).map(|quota| quota.saturating_sub(elsewhere)), records)
    });
    if known.shares() > records.iter().filter(|record| known.held(record.id).is_some()).count() {
        // Keep the record of a share that the store has lost, if its directory exists. Its files still take space, and
        // its backend may still run.
        for entry in fs::read_dir(path.with_file_name(""))? {
            let name = entry?.file_name();
            let id = id(daemon, &Key::new(Kind::Share, namespace, &name.to_string_lossy()));
            if let Some(held) =
                known.held(id).filter(|_| records.iter().all(|record| record.id != id))
            {
                records.push(ShareQuota { id, size: None, held });
            }
        }
    }
    if records.is_empty() {
        unless_missing(fs::remove_file(&path))?;
        let _ = fs::remove_dir(path.with_file_name(""));
        return Ok(());
    }
    match open(true) {
        // No share has its directory yet. The first share to start calls this function again.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        opened => known.write_limits(&opened?, total, &records),
    }
}

/// What the namespace's shares have written beyond what their statuses say so far.
pub fn unreported_bytes(daemon: &Daemon, state: &StoreState, namespace: &str) -> u64 {
    let Ok(quotas) = File::open(file(daemon, namespace)).and_then(|file| Quotas::read(&file))
    else {
        return 0;
    };
    let unreported = shares(state, namespace).map(|(key, share)| {
        quotas.held(id(daemon, key)).unwrap_or(0).saturating_sub(share_bytes(share))
    });
    unreported.fold(0, u64::saturating_add)
}

/// Refuses an object that needs more storage if the quota has no room for it, counting the writes
/// that the shares' statuses do not show yet.
pub fn check_unreported(
    daemon: &Daemon,
    state: &StoreState,
    key: &Key,
    new: &Object,
    old: Option<&Object>,
) -> Result<(), Invalid> {
    let storage = |object| QuotaUsage::of(object).storage;
    let grows = storage(new) > old.map_or(0, storage);
    let Some(quota) = of_namespace(state, &key.namespace).filter(|_| grows) else { return Ok(()) };
    let unreported = unreported_bytes(daemon, state, &key.namespace);
    let total = state.usage(&key.namespace).storage.saturating_add(unreported);
    if unreported > 0 && total > quota {
        let [quota, total] = [quota, total].map(quantity::format);
        let problem = format!(
            "the quota of {} for storage is {quota}, and this makes {total}",
            key.namespace
        );
        return Err(Invalid::new("spec.size", problem));
    }
    Ok(())
}

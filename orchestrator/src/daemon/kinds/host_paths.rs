//! The operator's own files and directories that volumes and shares name.

use std::path::{Path, PathBuf};

use bulkhead_proto::{Invalid, Key, Kind, ShareSpec, VolumeSpec};

use crate::daemon::store::StoreState;

/// Every `hostPath`, with the object that names it.
pub fn host_paths(state: &StoreState) -> Vec<(Key, PathBuf)> {
    let all = |kind| state.range(kind, None, None);
    let volumes =
        all(Kind::Volume).map(|(key, volume)| (key, volume.spec::<VolumeSpec>().host_path));
    let shares = all(Kind::Share).map(|(key, share)| (key, share.spec::<ShareSpec>().host_path));
    let named = volumes.chain(shares).filter(|(_, path)| !path.is_empty());
    named.map(|(key, path)| (key.clone(), path.into())).collect()
}

/// Returns a path as it was typed, and with its symbolic links resolved. Other objects' paths are compared only as
/// typed, since resolving them under the store's lock could block on any of their filesystems.
pub fn spellings(path: &Path) -> [PathBuf; 2] {
    [path.into(), path.canonicalize().unwrap_or(path.into())]
}

pub fn is_beneath(path: &Path, directory: &Path) -> bool {
    path != directory && path.starts_with(directory)
}

/// Refuses a `hostPath` that the guests of another share could delete.
pub fn check_not_deletable(state: &StoreState, key: &Key, host_path: &str) -> Result<(), Invalid> {
    let own = spellings(Path::new(host_path));
    for (other, share) in state.range(Kind::Share, None, None) {
        let spec: ShareSpec = share.spec();
        let is_writable = other != key && !spec.host_path.is_empty() && !spec.read_only;
        if is_writable && own.iter().any(|own| is_beneath(own, Path::new(&spec.host_path))) {
            let problem =
                format!("is in {other} of {}, whose guests could delete it", other.namespace);
            return Err(Invalid::new("spec.hostPath", problem));
        }
    }
    Ok(())
}

//! The state directory.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_client::state_dir::run_id;
use bulkhead_proto::{Invalid, Key, Object};

use super::error::DaemonError;
use super::reserve::{Reserve, has_room};
use super::run_dir::RunDir;

/// The directories of what tenants store.
const DATA: [&str; 3] = ["volumes", "shares", "images"];

/// The longest path of a state directory: what a socket's 107 bytes leave after
/// `/run/ID/console.sock`.
const MAX_PATH_BYTES: usize = 73;

/// How long a daemon waits for the directory's lock. The lock of a daemon that was killed lasts until each child
/// that it had just forked has started its program.
const LOCK_WAIT: Duration = Duration::from_secs(2);

fn await_lock(lock: &File) -> Result<(), TryLockError> {
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// A state directory that this daemon has locked, and the paths inside it.
pub struct StateLayout {
    pub root: PathBuf,
    _lock: File,
}

impl StateLayout {
    /// Makes the directory, and keeps other daemons out of it.
    pub fn claim(dir: &Path, reserve: &Reserve) -> Result<Self, DaemonError> {
        let unusable = |error| DaemonError::StateDir(dir.into(), error);
        if path::absolute(dir)
            .map_err(unusable)?
            .to_str()
            .is_none_or(|path| path.len() > MAX_PATH_BYTES)
        {
            let limit = format!(
                "its path must be UTF-8 and at most {MAX_PATH_BYTES} bytes, to leave room for sockets' names"
            );
            return Err(unusable(io::Error::other(limit)));
        }
        let prepare = || {
            fs::create_dir_all(dir.join("run"))?;
            // VMMs must pass through `run` to reach their sockets, but may not list it.
            if dir.join("run").metadata()?.permissions().mode() & 0o777 != 0o711 {
                fs::set_permissions(dir.join("run"), PermissionsExt::from_mode(0o711))?;
            }
            // Fall back to reading, so that backends can still be stopped once the filesystem has
            // become read-only.
            let lock = File::create(dir.join("lock"))
                .or_else(|error| File::open(dir.join("lock")).or(Err(error)))?;
            Ok((path::absolute(dir)?.components().collect(), lock))
        };
        let prepared =
            prepare().or_else(|error| if reserve.make_room() { prepare() } else { Err(error) });
        let (root, lock) = prepared.map_err(unusable)?;
        match await_lock(&lock) {
            Ok(()) => Ok(Self { root, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                Err(unusable(io::Error::other("another daemon is using it")))
            }
            Err(TryLockError::Error(error)) => Err(unusable(error)),
        }
    }

    pub fn volumes_dir(&self) -> PathBuf {
        self.root.join("volumes")
    }

    /// The temporary path of a new volume's or snapshot's finished file. The file is renamed into place once the store
    /// has the object.
    pub fn incoming_file(&self, object: &Object) -> PathBuf {
        let bulkhead_proto::Metadata { namespace, name, created_version, .. } = object.meta();
        self.volumes_dir().join(format!("{namespace}.{name}.{created_version}.incoming"))
    }

    /// Every incoming file, with the namespace and the name of the object that it was made for.
    pub fn incoming_files(&self) -> Vec<(PathBuf, String, String)> {
        let parse = |entry: fs::DirEntry| {
            let file_name = entry.file_name().into_string().ok()?;
            let mut parts = file_name.strip_suffix(".incoming")?.split('.').map(String::from);
            Some((entry.path(), parts.next()?, parts.next()?))
        };
        fs::read_dir(self.volumes_dir()).into_iter().flatten().flatten().filter_map(parse).collect()
    }

    /// The path of a volume's file. It is named after the volume, so that the data is found again even if the store has
    /// lost the volume.
    pub fn volume_file(&self, key: &Key) -> PathBuf {
        self.volumes_dir().join(&key.namespace).join(format!("{}.img", key.name))
    }

    pub fn snapshot_file(&self, key: &Key) -> PathBuf {
        self.volume_file(key).with_extension("snapshot")
    }

    pub fn images_dir(&self) -> PathBuf {
        self.root.join("images")
    }

    pub fn image_file(&self, key: &Key) -> PathBuf {
        self.images_dir().join(format!("{}.img", key.name))
    }

    /// The path of a machine's UEFI variable store.
    pub fn variable_store(&self, key: &Key) -> PathBuf {
        self.root.join("nvram").join(format!("{}.{}.fd", key.namespace, key.name))
    }

    pub fn share_directory(&self, key: &Key) -> PathBuf {
        self.root.join("shares").join(&key.namespace).join(&key.name)
    }

    /// Refuses a `hostPath` among the files that Bulkhead deletes, since an operator's file must
    /// never be deleted.
    pub fn check_outside(&self, host_path: &str) -> Result<(), Invalid> {
        let [root, path] =
            [&self.root, Path::new(host_path)].map(|path| path.canonicalize().unwrap_or_default());
        match DATA.iter().find(|kind| path.starts_with(root.join(kind))) {
            Some(kind) => Err(Invalid::new(
                "spec.hostPath",
                format!("is among the files that Bulkhead deletes with their {kind}"),
            )),
            None => Ok(()),
        }
    }

    /// Whether the state directory's filesystem has free space beyond its headroom, so that new objects may be made.
    pub fn has_room(&self) -> bool {
        has_room(&self.root)
    }

    pub fn has_data(&self) -> bool {
        DATA.iter().any(|kind| {
            fs::read_dir(self.root.join(kind)).is_ok_and(|mut entries| entries.next().is_some())
        })
    }

    pub fn run_dir(&self, key: &Key) -> RunDir {
        run_dir(&self.root, key)
    }
}

pub fn run_dir(root: &Path, key: &Key) -> RunDir {
    RunDir::new(&root.join("run"), run_id(key))
}

/// Every run directory, including those whose objects the store has lost.
pub fn run_dirs(root: &Path) -> io::Result<Vec<RunDir>> {
    let parent = root.join("run");
    let run_dir =
        |entry: fs::DirEntry| RunDir::new(&parent, entry.file_name().to_string_lossy().into());
    match fs::read_dir(&parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| entry.map(run_dir)).collect(),
    }
}

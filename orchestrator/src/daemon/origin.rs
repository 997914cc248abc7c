//! Which object a file in the state directory belongs to.
//!
//! Beside each volume, snapshot, image and share lies its origin: a copy of the object that it was
//! made for. So an object that the store has lost gets its data back, and no other object does. A volume's
//! origin also has its layout, which its status only mirrors.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use bulkhead_host::staging;
use bulkhead_proto::{
    CommonStatus, ImageSpec, Key, Kind, Metadata, Object, Source, VolumeLayout, VolumeSnapshotSpec,
    VolumeSpec, VolumeStatus,
};
use prost::Message;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use super::conditions::Unmet;
use super::context::Daemon;
use super::run_dir::unless_missing;
use super::store::StoreError;
use super::{disks, steps};

/// The reason of an object whose path is taken by a file that is not its own.
pub const FOREIGN: &str = "ForeignFile";
/// The reason of an object whose own data has been replaced.
pub const REPLACED: &str = "FileReplaced";
const NO_ROOM: &str = "NoRoom";
const SUFFIX: &str = ".origin";
// Annotations of an origin: the id of the data, and for a clone the id of its source's data.
const ID: &str = "id";
const SOURCE_ID: &str = "source-id";
// Annotations with the inodes of the data and of the origin file itself. If the origin file's inode has changed, the
// state directory has been copied, and the recorded inode of the data is ignored.
const DATA_INODE: &str = "data-inode";
const OWN_INODE: &str = "own-inode";

/// Identifies the file at `path` by its inode and birth time. Empty if there is no file. With `is_constant`, for data
/// that never changes, its length and modification time are included.
pub fn inode_of(path: &Path, is_constant: bool) -> String {
    let describe = |file: fs::Metadata| {
        let content = is_constant.then(|| (file.len(), file.mtime(), file.mtime_nsec()));
        let birth = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let (len, seconds, nanoseconds) = content.unwrap_or_default();
        format!(
            "{} {} {len} {seconds} {nanoseconds}",
            file.ino(),
            birth.unwrap_or_default().as_nanos()
        )
    };
    path.metadata().map(describe).unwrap_or_default()
}

fn data_inode(origin: &Object, data: &Path) -> String {
    inode_of(data, matches!(origin.kind(), Kind::Image | Kind::VolumeSnapshot))
}

/// Whether the origin records its data's inode, and that record is still valid.
fn is_bound(origin: &Object, data: &Path) -> bool {
    !annotation(origin, DATA_INODE).is_empty()
        && annotation(origin, OWN_INODE) == inode_of(&path_of(data), false)
}

fn has_other_data(origin: &Object, data: &Path) -> bool {
    let found = data_inode(origin, data);
    is_bound(origin, data) && !found.is_empty() && found != annotation(origin, DATA_INODE)
}

/// Whether something else has taken the place of the data that was made at this path.
pub fn is_replaced(data: &Path) -> bool {
    read(data).is_ok_and(|origin| origin.is_some_and(|origin| has_other_data(&origin, data)))
}

fn path_of(data: &Path) -> PathBuf {
    let mut path = data.as_os_str().to_owned();
    path.push(SUFFIX);
    path.into()
}

fn read(data: &Path) -> io::Result<Option<Object>> {
    match fs::read(path_of(data)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(Object::decode(bytes?.as_slice())
            .ok()
            .filter(|origin| Kind::find(&origin.kind).is_ok())),
    }
}

fn annotation<'a>(origin: &'a Object, name: &str) -> &'a str {
    origin.meta().annotations.get(name).map_or("", String::as_str)
}

fn layout_of(object: &Object) -> Option<VolumeLayout> {
    (object.kind() == Kind::Volume).then(|| object.status::<VolumeStatus>().layout)?
}

/// The layout in the origin of a volume's file.
pub fn layout(data: &Path) -> Option<VolumeLayout> {
    layout_of(&read(data).ok()??)
}

/// The volume's layout. Its status has that until the origin is its own.
pub fn own_layout(volume: &Object, data: &Path) -> io::Result<Option<VolumeLayout>> {
    Ok(layout_of(read(data)?.as_ref().filter(|origin| is_of(origin, volume)).unwrap_or(volume)))
}

/// The size and the layout of a volume that the store has lost, if it has a layout and its file is still there.
pub fn lost_volume(data: &Path) -> Option<(String, VolumeLayout)> {
    let origin = read(data).ok()?.filter(|_| data.exists())?;
    Some((origin.spec::<VolumeSpec>().size, layout_of(&origin)?))
}

/// Records a volume's new layout. `file` is the one that is at the path `data`, or is about to be moved there.
pub fn set_layout(
    daemon: &Daemon,
    volume: &Object,
    data: &Path,
    layout: &VolumeLayout,
    file: &Path,
) -> io::Result<()> {
    let id = read(data)?.map_or_else(|| new_id(volume), |origin| annotation(&origin, ID).into());
    write_with(daemon, volume, data, &id, Some(layout.clone()), file)
}

fn new_id(object: &Object) -> String {
    format!("{} {}", object.meta().creation_timestamp, object.meta().created_version)
}

/// The image or the snapshot that lies beneath the object's file.
fn source_of(object: &Object) -> Option<Source> {
    match object.kind() {
        Kind::Volume => {
            disks::present_spec(object).source.filter(|source| source.backup.is_empty())
        }
        Kind::VolumeSnapshot => object.spec::<VolumeSnapshotSpec>().source,
        _ => None,
    }
}

/// The id in the origin of a clone's source. Empty if the object has no source, or the source has no origin.
fn source_id(daemon: &Daemon, object: &Object) -> io::Result<String> {
    let Some(source) = source_of(object) else { return Ok(String::new()) };
    let key = disks::source_key(&object.meta().namespace, &source);
    let origin = read(&disks::source_file(daemon, &key))?;
    Ok(origin.map(|origin| annotation(&origin, ID).to_owned()).unwrap_or_default())
}

/// Writes the origin, which keeps its layout if it keeps its id.
fn write(daemon: &Daemon, object: &Object, data: &Path, id: &str) -> io::Result<()> {
    let earlier = read(data)?.filter(|origin| annotation(origin, ID) == id);
    write_with(daemon, object, data, id, layout_of(earlier.as_ref().unwrap_or(object)), data)
}

fn write_with(
    daemon: &Daemon,
    object: &Object,
    data: &Path,
    id: &str,
    layout: Option<VolumeLayout>,
    data_now: &Path,
) -> io::Result<()> {
    let object = &Object {
        status: VolumeStatus { layout, ..Default::default() }.encode_to_vec(),
        ..object.clone()
    };
    let path = path_of(data);
    let staged = path_of(&path_of(data));
    fs::create_dir_all(data.with_file_name(""))?;
    let source_id = source_id(daemon, object)?;
    let mut file = File::create(&staged)?;
    let annotations = [
        (ID, id.to_owned()),
        (SOURCE_ID, source_id),
        (DATA_INODE, data_inode(object, data_now)),
        (OWN_INODE, inode_of(&staged, false)),
    ];
    let annotations = annotations.map(|(name, value)| (name.to_owned(), value)).into();
    let metadata = Metadata { annotations, ..object.meta().clone() };
    let origin = Object { metadata: Some(metadata), ..object.clone() };
    file.write_all(&origin.encode_to_vec())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&staged, &path))
        .inspect_err(|_| _ = fs::remove_file(&staged))?;
    staging::sync_name(&path).inspect(|()| steps::done())
}

fn is_of(origin: &Object, object: &Object) -> bool {
    let birth =
        |object: &Object| (object.meta().created_version, object.meta().creation_timestamp.clone());
    birth(origin) == birth(object)
}

/// Checks whether `object` may adopt the data that was made for `origin`. Returns the reason if it may not.
fn mismatch(daemon: &Daemon, origin: &Object, object: &Object) -> io::Result<Option<&'static str>> {
    let layout = |volume: VolumeSpec| (disks::format_of(&volume), volume.encryption.is_some());
    let declared_source = |object: &Object| object.spec::<VolumeSpec>().source;
    let disk = |image: ImageSpec| (image.disk, disks::format_named(&image.format));
    let recorded_source = annotation(origin, SOURCE_ID);
    Ok(match object.kind() {
        _ if origin.key() != object.key() => Some("was made for another object"),
        _ if source_of(origin) != source_of(object) => Some("was made with another source"),
        Kind::Volume
            if declared_source(object)
                .is_some_and(|source| Some(source) != declared_source(origin)) =>
        {
            Some("was made with another source")
        }
        Kind::Volume
            if layout(disks::present_spec(origin)) != layout(disks::present_spec(object)) =>
        {
            Some("was made with another format or encryption")
        }
        Kind::Image if disk(origin.spec()) != disk(object.spec()) => {
            Some("was made from another disk or format")
        }
        _ if !recorded_source.is_empty() && recorded_source != source_id(daemon, object)? => {
            Some("was made from a source that has since been deleted")
        }
        _ => None,
    })
}

/// Whether the object already had its data, although there is no origin. That happens if an earlier release wrote no
/// origin, or if the operator removed the origin to accept replaced data. The sign is that the object has a status: a
/// new object gets its first status only after `claim`.
fn predates_origins(object: &Object) -> bool {
    let status: CommonStatus = object.status();
    !status.phase.is_empty()
        && status
            .conditions
            .iter()
            .all(|unmet| ![FOREIGN, NO_ROOM].contains(&unmet.reason.as_str()))
}

/// Makes the object the owner of the path `data`, and writes its origin. Refuses if the path holds data that is not
/// provably the object's. Call this before the data is made and before the object's first status is stored.
pub fn claim(daemon: &Daemon, object: &Object, data: &Path) -> io::Result<Result<(), Unmet>> {
    let origin = read(data)?;
    let exists = data.symlink_metadata().is_ok();
    let new_id = new_id(object);
    let problem = match &origin {
        Some(origin) if has_other_data(origin, data) => {
            let message = format!(
                "{} has been replaced; put the original back, or remove {} to accept what is there",
                data.display(),
                path_of(data).display()
            );
            return Ok(Err((REPLACED, message)));
        }
        Some(origin) if is_of(origin, object) => {
            if exists && !is_bound(origin, data) {
                // If the disk is full, a later pass records the inode.
                let _ = write(daemon, object, data, annotation(origin, ID));
            }
            return Ok(Ok(()));
        }
        _ if !exists => {
            let is_made = predates_origins(object) || daemon.layout.incoming_file(object).exists();
            if !is_made && !daemon.layout.has_room() {
                return Ok(Err((NO_ROOM, "the host's disk is full".into())));
            }
            return write(daemon, object, data, &new_id).map(Ok);
        }
        None if predates_origins(object) => {
            // The data must be served even on a full disk. The next pass tries the write again.
            let _ = write(daemon, object, data, &new_id);
            return Ok(Ok(()));
        }
        None => "was not made by Bulkhead; move it away, and import it if you want its data".into(),
        Some(origin) => match mismatch(daemon, origin, object)? {
            None => return write(daemon, object, data, annotation(origin, ID)).map(Ok),
            Some(problem) => format!(
                "{problem}; move it away, or delete this and declare it as it was: {}",
                origin.redacted().to_json(false)["spec"]
            ),
        },
    };
    Ok(Err((FOREIGN, format!("{} is left alone, since it {problem}", data.display()))))
}

/// Records a spec that has changed since the claim.
pub fn update(daemon: &Daemon, object: &Object, data: &Path) -> io::Result<()> {
    match read(data)? {
        Some(origin) if origin.spec != object.spec && !has_other_data(&origin, data) => {
            write(daemon, object, data, annotation(&origin, ID))
        }
        _ => Ok(()),
    }
}

/// Whether the data at an object's path is that object's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    /// Deleting the object deletes what is at the path, if anything is.
    Own,
    /// The origin is the object's, and someone has put other data at the path.
    Replaced,
    /// The origin, the data and any backend are another object's.
    Foreign,
}

fn is_mount(path: &Path) -> bool {
    statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Whose data is at the path. Unlike `claim` this writes nothing, so it works on a full disk.
pub fn ownership(daemon: &Daemon, object: &Object, data: &Path) -> io::Result<Ownership> {
    Ok(match read(data)? {
        _ if data.symlink_metadata().is_err() => Ownership::Own,
        // Something is mounted over the object's data. The data is still its own, and a deletion waits for the unmount.
        Some(origin) if is_of(&origin, object) && is_mount(data) => Ownership::Own,
        Some(origin) if has_other_data(&origin, data) => {
            if is_of(&origin, object) {
                Ownership::Replaced
            } else {
                Ownership::Foreign
            }
        }
        Some(origin) if is_of(&origin, object) || mismatch(daemon, &origin, object)?.is_none() => {
            Ownership::Own
        }
        None if predates_origins(object) => Ownership::Own,
        _ => Ownership::Foreign,
    })
}

/// Removes the origin once the data is gone, and the namespace's directory if that is now empty.
pub fn release(object: &Object, data: &Path) -> io::Result<()> {
    let _ = fs::remove_file(path_of(&path_of(data)));
    unless_missing(fs::remove_file(path_of(data)))?;
    // Sync, or a power loss could bring back data whose object is gone.
    staging::sync_name(data)?;
    if !object.kind().rule().host_wide {
        let _ = fs::remove_dir(data.with_file_name(""));
    }
    Ok(())
}

/// Recreates from their origins the snapshots that the store has lost, and returns their keys. A manifest that is
/// applied again would take another snapshot.
pub fn restore_snapshots(daemon: &Daemon) -> Result<Vec<Key>, StoreError> {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let files = entries(daemon.layout.volumes_dir()).flat_map(|dir| entries(dir.path()));
    let origins: Vec<_> = files
        .map(|file| file.path())
        .filter(|file| file.extension().is_some_and(|extension| extension == "snapshot"))
        .filter_map(|file| {
            let origin = read(&file).ok()??;
            let is_its_file = daemon.layout.snapshot_file(&origin.key()) == file;
            (origin.kind() == Kind::VolumeSnapshot && is_its_file).then_some(origin)
        })
        .collect();
    daemon.store.record(|transaction| {
        let lost = origins.into_iter().filter(|origin| transaction.get(&origin.key()).is_none());
        let lost: Vec<_> = lost.collect();
        let restore = |origin: Object| {
            let key = origin.key();
            transaction.put(Object { spec: origin.spec, ..Object::new(&key, &()) });
            key
        };
        Ok(lost.into_iter().map(restore).collect())
    })
}

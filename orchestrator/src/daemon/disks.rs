//! The files of volumes, snapshots and images: their formats, what lies beneath each, and making new ones.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bulkhead_abi::blk::SECTOR_BYTES;
use bulkhead_backends::config::{BackingFile, DiskConfig, Format};
use bulkhead_backends::image_job::{ImageJob, ImageJobError, ImageJobKind, read_passphrase};
use bulkhead_backends::{Content, DiskError, DiskImage};
use bulkhead_blk::{luks, qcow2};
use bulkhead_host::sandbox::confine::{Account, Confinement, Reservation, ReserveError};
use bulkhead_host::sandbox::secret;
use bulkhead_host::space::Space;
use bulkhead_host::staging;
use bulkhead_proto::{
    ConditionType, ImageSpec, ImageStatus, Key, Kind, Object, Phase, Source, VolumeLayout,
    VolumeSnapshotSpec, VolumeSpec, VolumeStatus, quantity, rules,
};
use bulkhead_vmms::Isolation;
use rustix::fs::{XattrFlags, fsetxattr, getxattr};

use super::conditions::Unmet;
use super::context::Daemon;
use super::run_dir::unless_missing;
use super::steps;
use super::store::StoreState;

pub const WAITING_FOR_SOURCE: &str = "WaitingForSource";
/// The extended attribute that records an imported file's retained bytes, in decimal. See [`set_retained`].
const RETAINED: &str = "user.bulkhead.retained";

/// Why a disk's file cannot be made, checked or exported.
#[derive(Debug, thiserror::Error)]
pub enum DisksError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    ImageJob(#[from] ImageJobError),
    #[error(transparent)]
    User(#[from] ReserveError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn format_named(name: &str) -> Format {
    name.parse().unwrap_or(Format::Raw)
}

/// The spec with the format and the source that a restore, a rollback or a flattening has given the volume.
pub fn with_layout(spec: VolumeSpec, layout: Option<VolumeLayout>) -> VolumeSpec {
    match layout {
        Some(VolumeLayout { format, source, .. }) => VolumeSpec { format, source, ..spec },
        None => spec,
    }
}

/// As [`with_layout`], for the layout in the volume's status.
pub fn present_spec(volume: &Object) -> VolumeSpec {
    with_layout(volume.spec(), volume.status::<VolumeStatus>().layout)
}

/// Whether the volume still has files that a snapshot or a backup could not refer to.
pub fn is_being_restored(volume: &Object) -> bool {
    volume.status::<VolumeStatus>().layout.is_some_and(|layout| layout.restore.is_some())
}

pub fn format_of(spec: &VolumeSpec) -> Format {
    match format_named(&spec.format) {
        _ if spec.source.as_ref().is_some_and(|source| source.backup.is_empty()) => Format::Qcow2,
        Format::Raw if spec.encryption.is_some() => Format::Luks,
        named => named,
    }
}

/// The format of an image's copy of its disk. The copy is probed only while neither the spec nor the status has the
/// format. That is safe because no guest writes to the copy, and a raw one that looks like qcow2 is never made.
pub fn image_format(image: &Object, copy: &Path) -> Format {
    let named = [image.spec::<ImageSpec>().format, image.status::<ImageStatus>().format];
    named.iter().find_map(|name| name.parse().ok()).unwrap_or_else(|| {
        match File::open(copy).and_then(|file| Content::of(&file)) {
            Ok(Content::Qcow2) => Format::Qcow2,
            _ => Format::Raw,
        }
    })
}

pub fn source_key(namespace: &str, source: &Source) -> Key {
    if !source.backup.is_empty() {
        Key::new(Kind::Backup, namespace, &source.backup)
    } else if source.image.is_empty() {
        Key::new(Kind::VolumeSnapshot, namespace, &source.snapshot)
    } else {
        Key::new(Kind::Image, "", &source.image)
    }
}

pub fn source_file(daemon: &Daemon, source: &Key) -> PathBuf {
    match source.kind {
        Kind::Image => daemon.layout.image_file(source),
        _ => daemon.layout.snapshot_file(source),
    }
}

/// The file that a volume's backend serves.
pub fn file_of(daemon: &Daemon, volume: &Object) -> PathBuf {
    match volume.spec::<VolumeSpec>().host_path.as_str() {
        "" => daemon.layout.volume_file(&volume.key()),
        named => named.into(),
    }
}

pub fn check_source(daemon: &Daemon, clone: &Key, source: Option<&Source>) -> Result<(), Unmet> {
    match source.map(|source| source_key(&clone.namespace, source)) {
        Some(key)
            if !daemon
                .store
                .get(&key)
                .is_some_and(|base| base.has_condition(ConditionType::Ready)) =>
        {
            Err((WAITING_FOR_SOURCE, format!("{key} is not ready")))
        }
        _ => Ok(()),
    }
}

/// Whether the source of a volume or a snapshot exists and has not failed.
pub fn is_source_coming(daemon: &Daemon, clone: &Object) -> bool {
    let is_coming =
        |key: Key| daemon.store.get(&key).is_some_and(|base| base.phase() != Some(Phase::Failed));
    rules::references(clone).into_iter().map(|(_, key)| key).all(is_coming)
}

/// The space that the file takes on the disk. Blocks beyond its length are the filesystem's own, and are not counted.
pub fn allocated_bytes(file: &Path) -> u64 {
    file.metadata().map_or(0, |file| (file.blocks() * 512).min(file.len()))
}

/// Removes a file that has lain beneath volumes, and frees its space. The backend of a volume that has been flattened
/// keeps the file open, but no longer locks it.
pub fn remove_lower(path: &Path) -> io::Result<()> {
    let file =
        File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path);
    unless_missing(fs::remove_file(path))?;
    if let Ok(file) = file
        && file.metadata()?.nlink() == 0
        && file.try_lock().is_ok()
        && staging::sync_name(path).is_ok()
    {
        let _ = file.set_len(0);
    }
    Ok(())
}

/// The [`allocated_bytes`] as a quantity. Empty unless they are more than `declared`.
pub fn held_beyond(file: &Path, declared: u64) -> String {
    let held = allocated_bytes(file);
    if held > declared { quantity::format(held) } else { String::new() }
}

/// Records a qcow2 file's *retained* bytes: those in internal snapshots and compressed clusters. A guest's writes take
/// new clusters and do not reuse those bytes, so the file can exceed the volume's size by that much.
pub fn set_retained(file: &File, bytes: u64) -> io::Result<()> {
    Ok(fsetxattr(file, RETAINED, bytes.to_string().as_bytes(), XattrFlags::empty())?)
}

/// Like [`held_beyond`], but a file with retained bytes counts as at least `size` plus those bytes. That is how large
/// its guest's writes can make it.
pub fn held_by_volume(file: &Path, size: u64) -> String {
    let mut digits = [0; 20];
    let len = getxattr(file, RETAINED, &mut digits).unwrap_or(0);
    let retained = String::from_utf8_lossy(&digits[..len]).parse().unwrap_or(0);
    let most = size.saturating_add(retained);
    match held_beyond(file, most) {
        held if held.is_empty() && retained > 0 => quantity::format(most),
        held => held,
    }
}

/// Moves the object's incoming file into place, if it has one.
pub fn take_incoming(daemon: &Daemon, object: &Object, path: &Path) -> io::Result<()> {
    let incoming = daemon.layout.incoming_file(object);
    if incoming.try_exists()? && path.symlink_metadata().is_err() {
        fs::rename(incoming, path)?;
        staging::sync_name(path)?;
        steps::done();
    }
    Ok(())
}

/// The files beneath a disk, the nearest first. They come from the store and the operator's list
/// alone, and never from an image's header.
pub fn backing(
    daemon: &Daemon,
    state: &StoreState,
    namespace: &str,
    source: Option<&Source>,
    granted: &[bulkhead_proto::BackingFile],
) -> Vec<BackingFile> {
    let file = |format: &str, path| BackingFile { format: format_named(format), path };
    let Some((key, object)) = source
        .map(|source| source_key(namespace, source))
        .and_then(|key| Some((key.clone(), state.get(&key)?)))
    else {
        return granted
            .iter()
            .map(|granted| file(&granted.format, granted.path.clone().into()))
            .collect();
    };
    if key.kind == Kind::Image {
        let path = daemon.layout.image_file(&key);
        return vec![BackingFile { format: image_format(object, &path), path }];
    }
    let spec: VolumeSnapshotSpec = object.spec();
    let beneath = backing(daemon, state, namespace, spec.source.as_ref(), &spec.backing);
    [vec![file(&spec.format, daemon.layout.snapshot_file(&key))], beneath].concat()
}

fn new_keys(spec: &VolumeSpec) -> Result<Option<Vec<u8>>, DisksError> {
    let Some(encryption) = &spec.encryption else { return Ok(None) };
    let passphrase = read_passphrase(encryption.key_file.as_ref())?;
    let mut random = File::open("/dev/urandom")?;
    let randomize = |bytes: &mut [u8]| io::Read::read_exact(&mut random, bytes);
    Ok(Some(secret::on_locked_stack(|| luks::create(passphrase.bytes(), randomize))??))
}

fn blank_qcow2(base: Option<&BackingFile>, keys: Option<&[u8]>) -> Vec<u8> {
    let name = base.map(|base| base.path.to_string_lossy());
    qcow2::create(name.as_deref().zip(base.map(|base| base.format)), keys)
}

/// Replaces an encrypted clone's keys with new ones for its present passphrase, if its file is still as [`create`] made
/// it. That loses nothing: such a file still has a size of zero, because no passphrase has yet opened all of its
/// layers.
pub fn rekey_if_blank(
    path: &Path,
    spec: &VolumeSpec,
    base: &BackingFile,
) -> Result<(), DisksError> {
    let blank = blank_qcow2(Some(base), Some(&vec![0; luks::HEADER_BYTES]));
    let file = File::options().read(true).write(true).open(path)?;
    let mut header = [0; SECTOR_BYTES as usize];
    file.read_exact_at(&mut header, 0)?;
    if blank.starts_with(&header)
        && file.metadata()?.len() == blank.len() as u64
        && let Some(keys) = new_keys(spec)?
    {
        // Write in place, since the origin records the inode. If this is cut short, the next start
        // repeats it.
        file.write_all_at(&blank_qcow2(Some(base), Some(&keys)), 0)?;
        file.sync_all()?;
    }
    Ok(())
}

/// Creates a volume's file with a size of zero. It is grown when the backend starts.
pub fn create(
    path: &Path,
    spec: &VolumeSpec,
    base: Option<&BackingFile>,
) -> Result<(), DisksError> {
    let keys = new_keys(spec)?;
    let content = match format_of(spec) {
        Format::Qcow2 => blank_qcow2(base, keys.as_deref()),
        Format::Raw | Format::Luks => keys.unwrap_or_default(),
    };
    let dir = path.with_file_name("");
    fs::create_dir_all(&dir)?;
    Space::of(File::open(&dir)?)?.require(content.len() as u64)?;
    let file = staging::stage(&dir)?;
    (&*file).write_all(&content)?;
    Ok(staging::publish(&file, path)?)
}

/// Prepares an image job for a file that no backend is writing.
pub fn image_job(
    daemon: &Daemon,
    config: DiskConfig,
    kind: ImageJobKind,
    isolation: &str,
) -> Result<ImageJob, DisksError> {
    let preferred = daemon.host.is_root.then(|| Account::for_tender(fastrand::u64(..)));
    let user = preferred.map(Reservation::first_free).transpose()?;
    let account = user.as_ref().map(|user| user.account);
    Ok(ImageJob {
        image: DiskImage::open(&config, "".as_ref())?,
        config,
        kind,
        isolation: if isolation == "process" { Isolation::Process } else { Isolation::Microvm },
        confinement: Confinement { account, landlock: true },
        output: None,
        bell: None,
        user,
    })
}

/// Checks an image, and returns its size as a guest would see it.
pub fn verify(
    daemon: &Daemon,
    config: DiskConfig,
    isolation: &str,
    is_wanted: impl Fn() -> bool,
) -> Result<u64, DisksError> {
    let image_job = image_job(
        daemon,
        DiskConfig { read_only: true, ..config },
        ImageJobKind::Verify,
        isolation,
    )?;
    let image = image_job.image.clone();
    if image_job.config.format() != Format::Raw {
        image_job.start()?.finish_while(is_wanted)?;
    }
    let bytes = image.state()?.bytes.get();
    Ok(image.check_size(bytes).map(|()| bytes)?)
}

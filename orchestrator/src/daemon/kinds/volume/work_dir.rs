//! The directory beside a volume's file, which exists while the volume is restored, rolled back or flattened.
//!
//! | entry | is |
//! |---|---|
//! | `flatten` | there while the volume is to be flattened |
//! | `rollback-N` | the layout that the volume whose `created_version` is N is to get |
//! | `ID/next` | the volume's file for the layout of this id, until it is moved into place |
//! | `ID/inodes` | the inodes of this entry and of the file that is being restored |
//! | `ID/layer-N`, `ID/arrivals` | the files beneath a restored one, and the map of what has arrived |

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bulkhead_backends::config::BackingFile;
use bulkhead_backends::{Arrivals, CHUNK_BYTES};
use bulkhead_host::space::Space;
use bulkhead_host::staging;
use bulkhead_proto::{Key, Object, Restore, Source, StoredLayer, VolumeLayout};
use bulkhead_repository::{BackupName, FetchJob, Location};
use prost::Message;

use crate::daemon::context::Daemon;
use crate::daemon::run_dir::unless_missing;
use crate::daemon::{disks, origin, steps};

const FLATTEN: &str = "flatten";
const INODES: &str = "inodes";

/// The work directory of one volume.
pub struct WorkDir(PathBuf);

/// The files of a layout that is being restored, its own first. Empty for any other.
pub fn restored_layers(layout: &VolumeLayout) -> &[StoredLayer] {
    let volume = layout.restore.as_ref().and_then(|restore| restore.volume.as_ref());
    volume.map_or(&[], |volume| &volume.layers)
}

/// The most room that these files take once they have been restored.
pub fn stored_bytes<'a>(layers: impl Iterator<Item = &'a StoredLayer>) -> u64 {
    layers.map(|layer| layer.file_bytes.min(layer.chunks.saturating_mul(CHUNK_BYTES))).sum()
}

pub fn new_layout(format: &str, source: Option<Source>) -> VolumeLayout {
    let id = format!("{:032x}", fastrand::u128(..));
    VolumeLayout { id, format: format.into(), source, restore: None }
}

impl WorkDir {
    pub fn of(daemon: &Daemon, volume: &Key) -> Self {
        Self(daemon.layout.volume_file(volume).with_extension("work"))
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn dir_of(&self, layout: &VolumeLayout) -> PathBuf {
        self.0.join(&layout.id)
    }

    pub fn next_file(&self, layout: &VolumeLayout) -> PathBuf {
        self.dir_of(layout).join("next")
    }

    pub fn lower_files(&self, layout: &VolumeLayout) -> Vec<BackingFile> {
        let file = |(number, layer): (usize, &StoredLayer)| BackingFile {
            path: self.dir_of(layout).join(format!("layer-{number}")),
            format: disks::format_named(&layer.format),
        };
        restored_layers(layout).iter().enumerate().skip(1).map(file).collect()
    }

    /// Makes the empty files of a restore and their map, and returns the layout that has them.
    pub fn prepare_restore(&self, source: &Source, restore: Restore) -> io::Result<VolumeLayout> {
        let mut layout =
            VolumeLayout { restore: Some(restore), ..new_layout("", Some(source.clone())) };
        let lengths = Vec::from_iter(restored_layers(&layout).iter().map(|layer| layer.file_bytes));
        layout.format =
            restored_layers(&layout).first().ok_or(io::ErrorKind::InvalidData)?.format.clone();
        let dir = self.dir_of(&layout);
        fs::create_dir_all(&dir)?;
        Space::of(File::open(&dir)?)?.require(lengths.iter().sum::<u64>() >> 20)?;
        Arrivals::create(&dir, &lengths)?;
        let lower = self.lower_files(&layout).into_iter().map(|file| file.path);
        for (path, length) in [self.next_file(&layout)].into_iter().chain(lower).zip(lengths) {
            let file = File::create(path)?;
            file.set_len(length).and_then(|()| file.sync_all())?;
        }
        let mut record = File::create(dir.join(INODES))?;
        let inodes =
            [dir.join(INODES), self.next_file(&layout)].map(|it| origin::inode_of(&it, false));
        record.write_all(inodes.join("\n").as_bytes()).and_then(|()| record.sync_all())?;
        staging::sync_name(&self.next_file(&layout)).inspect(|()| steps::done())?;
        Ok(layout)
    }

    /// Whether the map of what has arrived is about another file than this. As with an origin, the record does not count
    /// once it has been copied itself.
    pub fn is_for_other_file(&self, layout: &VolumeLayout, file: &Path) -> bool {
        let record = self.dir_of(layout).join(INODES);
        let inodes = fs::read_to_string(&record).unwrap_or_default();
        inodes.split_once('\n').is_some_and(|(own, theirs)| {
            own == origin::inode_of(&record, false) && theirs != origin::inode_of(file, false)
        })
    }

    /// The job that fills in the layout's files. `own_file` is where the first of them is.
    pub fn fetch_job(
        &self,
        repository: &Object,
        pin: BackupName,
        layout: &VolumeLayout,
        own_file: PathBuf,
    ) -> FetchJob {
        let lower = self.lower_files(layout).into_iter().map(|file| file.path);
        FetchJob {
            location: Location::of(repository),
            pin,
            volume: layout.restore.clone().and_then(|restore| restore.volume).unwrap_or_default(),
            dir: self.dir_of(layout),
            files: [own_file].into_iter().chain(lower).collect(),
        }
    }

    fn rollback_file(&self, volume: &Object) -> PathBuf {
        self.0.join(format!("rollback-{}", volume.meta().created_version))
    }

    /// Fails with `AlreadyExists` if another rollback has yet to take place.
    pub fn ask_rollback(&self, volume: &Object, layout: &VolumeLayout) -> io::Result<()> {
        let file = staging::stage(&self.0)?;
        (&*file).write_all(&layout.encode_to_vec())?;
        staging::publish(&file, &self.rollback_file(volume)).inspect(|()| steps::done())
    }

    pub fn asked_rollback(&self, volume: &Object) -> Option<VolumeLayout> {
        VolumeLayout::decode(fs::read(self.rollback_file(volume)).ok()?.as_slice()).ok()
    }

    pub fn end_rollback(&self, volume: &Object) -> io::Result<()> {
        unless_missing(fs::remove_file(self.rollback_file(volume)))?;
        staging::sync_name(&self.rollback_file(volume))
    }

    pub fn is_flatten_asked(&self) -> bool {
        self.0.join(FLATTEN).exists()
    }

    pub fn ask_flatten(&self, is_wanted: bool) -> io::Result<()> {
        let marker = self.0.join(FLATTEN);
        if !is_wanted {
            return unless_missing(fs::remove_file(marker));
        }
        fs::create_dir_all(&self.0)?;
        File::create(&marker).and_then(|_| staging::sync_name(&marker))
    }

    /// Removes all that neither this layout nor a request needs, and then the directory if it is empty.
    pub fn sweep(&self, daemon: &Daemon, volume: &Object, layout: Option<&VolumeLayout>) {
        let find_stale = || {
            let restoring = layout.filter(|layout| layout.restore.is_some()).cloned();
            let layouts = restoring.into_iter().chain(self.asked_rollback(volume));
            let mut needed = Vec::from_iter(layouts.map(|layout| self.dir_of(&layout)));
            needed.extend([self.0.join(FLATTEN), self.rollback_file(volume)]);
            Vec::from_iter(entries(&self.0).filter(|path| !needed.contains(path)))
        };
        // A call that is preparing a rollback keeps the volume busy.
        let key = volume.key();
        daemon.busy.unless_busy(&key, find_stale).iter().flatten().for_each(|path| remove(path));
        daemon.busy.unless_busy(&key, || fs::remove_dir(&self.0));
    }

    pub fn remove(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(&self.0))
    }
}

pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// What cannot be removed is left to the next sweep.
fn remove(path: &Path) {
    let is_layer = |file: &PathBuf| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"layer-"))
    };
    entries(path).filter(is_layer).for_each(|file| _ = disks::remove_lower(&file));
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

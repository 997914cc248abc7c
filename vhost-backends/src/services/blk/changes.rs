//! The change map: a file that says in which epoch each chunk of an image was last changed.
//!
//! Each backup ends an epoch, so the map tells what has changed since any earlier backup. An entry is written before
//! the change that it stands for, and is not synced. So an open map counts only during the boot that wrote it, in
//! which the page cache has it whichever process dies. A map that is in any doubt is emptied, and the next backup
//! reads the whole image.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_host::ipc::Fd;
use bulkhead_host::{staging, writeback};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::state::DiskState;

/// The unit in which changes are recorded, backups are stored and restores are fetched.
pub const CHUNK_BYTES: u64 = 1 << 20;

const MAGIC: [u8; 8] = *b"BHCHNG01";
/// Where the entries begin. Each is an epoch in 32 bits, and zero for a chunk that has not changed.
const ENTRIES_AT: u64 = 4096;
const ENTRIES_AT_ONCE: usize = 1024;
/// See [`ChangeMap::follow`].
const MAX_LAG: Duration = Duration::from_secs(2);

/// The chunks that these bytes of a file lie in.
pub fn chunks_of(offset: u64, len: u64) -> Range<u64> {
    offset / CHUNK_BYTES..(offset + len).div_ceil(CHUNK_BYTES)
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MapHeader {
    magic: [u8; 8],
    /// A random number that tells this record of changes from any earlier one.
    id: u64,
    /// The epoch that is under way.
    epoch: u64,
    /// Identifies the image's file. While the map is open that includes the host's boot, and once it is closed the
    /// file's length and time of modification.
    stamp: u64,
}

/// An instant of an image: the end of an epoch of one change map.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChangeMark {
    /// Zero if changes are not recorded.
    pub map_id: u64,
    pub epoch: u64,
}

/// An open change map. It records nothing while [`DiskState::change_epoch`] is zero, as before the first backup.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeMap {
    file: Fd,
    open_stamp: u64,
}

fn closed_stamp(image: &File) -> io::Result<u64> {
    let found = image.metadata()?;
    let words = [found.ino(), found.len(), found.mtime() as u64, found.mtime_nsec() as u64];
    Ok(super::image::digest(&[words.as_bytes()]))
}

impl ChangeMap {
    /// Opens or makes the map, before anything changes the image. `identity` is the image's, for this boot.
    pub fn open(path: &Path, image: &File, identity: u64, state: &DiskState) -> Option<Self> {
        let open = || {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            let map = Self { file: file.into(), open_stamp: identity };
            let is_unwatched = map.lag_behind(image)? > MAX_LAG;
            let stamps = [Some(identity).filter(|_| !is_unwatched), Some(closed_stamp(image)?)];
            match map.header().filter(|header| stamps.contains(&Some(header.stamp))) {
                Some(header) => {
                    map.file.write_all_at(MapHeader { stamp: identity, ..header }.as_bytes(), 0)?;
                    map.file.sync_data()?;
                    state.change_epoch.set(header.epoch);
                    state.last_epoch.set(header.epoch);
                }
                None if map.file.metadata()?.len() > 0 => map.file.set_len(0)?,
                None => {}
            }
            io::Result::Ok(map)
        };
        // The image is served all the same, so a map that cannot be kept must not stay behind.
        open().inspect_err(|_| _ = fs::remove_file(path)).ok()
    }

    /// How much later than the map the image was last modified.
    fn lag_behind(&self, image: &File) -> io::Result<Duration> {
        let [own, theirs] = [self.file.metadata()?.modified()?, image.metadata()?.modified()?];
        Ok(theirs.duration_since(own).unwrap_or_default())
    }

    /// Keeps the map's time of modification up with the image's. Call it each second. If the backend is killed, the
    /// next one can then tell whether another program has written to the image in between.
    pub fn follow(&self, image: &File) {
        if self.lag_behind(image).is_ok_and(|lag| !lag.is_zero()) {
            let _ = self.file.set_modified(SystemTime::now());
        }
    }

    fn header(&self) -> Option<MapHeader> {
        let mut header = MapHeader::new_zeroed();
        self.file.read_exact_at(header.as_mut_bytes(), 0).ok()?;
        (header.magic == MAGIC && !writeback::has_failed(&self.file)).then_some(header)
    }

    /// Records that these chunks are about to change.
    pub fn record(&self, state: &DiskState, chunks: Range<u64>) {
        let entries = match state.change_epoch.get() {
            0 => return,
            epoch => [epoch as u32; ENTRIES_AT_ONCE],
        };
        for first in chunks.clone().step_by(ENTRIES_AT_ONCE) {
            let entries = &entries[..ENTRIES_AT_ONCE.min((chunks.end - first) as usize)];
            if self.file.write_all_at(entries.as_bytes(), ENTRIES_AT + 4 * first).is_err() {
                return self.discard(state);
            }
        }
    }

    /// Forgets all changes. That needs no room on the disk.
    pub fn discard(&self, state: &DiskState) {
        state.change_epoch.set(0u64);
        let _ = self.file.set_len(0);
    }

    /// Ends the epoch, or begins to record changes. No change may be under way.
    pub fn end_epoch(&self, state: &DiskState) -> ChangeMark {
        let before = state.change_epoch.get();
        let mark = match self.header().filter(|_| before != 0) {
            Some(header) => ChangeMark { map_id: header.id, epoch: before },
            None if self.file.set_len(0).is_err() => return ChangeMark::default(),
            // The epoch goes on from the last map's, since a tender remembers what it has recorded by that number.
            None => ChangeMark { map_id: fastrand::u64(1..), epoch: state.last_epoch.get() + 1 },
        };
        let epoch = mark.epoch + 1;
        state.last_epoch.set(epoch);
        let header = MapHeader { magic: MAGIC, id: mark.map_id, epoch, stamp: self.open_stamp };
        if self.file.write_all_at(header.as_bytes(), 0).is_ok()
            && state.change_epoch.replace_if(before, epoch)
        {
            return mark;
        }
        self.discard(state);
        ChangeMark::default()
    }

    /// The chunks that have changed since the end of `epoch`, in order.
    pub fn changed_since(&self, epoch: u64) -> io::Result<Vec<u64>> {
        let mut changed = Vec::new();
        let mut entries = [0u32; ENTRIES_AT_ONCE];
        let len = self.file.metadata()?.len();
        let mut at = staging::next_data(&self.file, ENTRIES_AT)?;
        while at < len {
            let entries = &mut entries[..ENTRIES_AT_ONCE.min((len - at).div_ceil(4) as usize)];
            self.file.read_exact_at(entries.as_mut_bytes(), at)?;
            let numbered = ((at - ENTRIES_AT) / 4..).zip(&*entries);
            changed.extend(
                numbered.filter(|(_, entry)| u64::from(**entry) > epoch).map(|(chunk, _)| chunk),
            );
            at = staging::next_data(&self.file, at + size_of_val(entries) as u64)?;
        }
        Ok(changed)
    }

    /// Makes the map count after a reboot too. The image must be durable, and must not change any more.
    pub fn close(&self, image: &File) -> io::Result<()> {
        let Some(header) = self.header() else { return self.file.set_len(0) };
        self.file.sync_data().inspect_err(|_| _ = self.file.set_len(0))?;
        self.file
            .write_all_at(MapHeader { stamp: closed_stamp(image)?, ..header }.as_bytes(), 0)?;
        self.file.sync_data()
    }
}

/// What one tender has recorded in the present epoch, so that only a chunk's first change costs a system call.
#[derive(Default)]
pub struct Recorded {
    epoch: u64,
    bits: Vec<u64>,
}

impl Recorded {
    /// Notes the chunks, and returns whether any is new in this epoch.
    #[inline]
    pub fn insert(&mut self, epoch: u64, chunks: Range<u64>) -> bool {
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.bits.clear();
        }
        let words = chunks.end.div_ceil(64) as usize;
        if self.bits.len() < words {
            self.bits.resize(words, 0);
        }
        chunks.fold(false, |is_new, chunk| {
            let word = &mut self.bits[chunk as usize / 64];
            let before = std::mem::replace(word, *word | 1 << (chunk % 64));
            is_new || before != *word
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::state::SharedDisk;
    use super::*;

    #[test]
    fn a_map_outlives_its_processes_and_a_clean_reboot_but_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let image = File::create(dir.path().join("image")).unwrap();
        let open = |boot| {
            let state = SharedDisk::create("test").unwrap();
            (ChangeMap::open(&dir.path().join("map"), &image, boot, &state).unwrap(), state)
        };
        let (map, state) = open(1);
        map.record(&state, 0..3);
        let first = map.end_epoch(&state);
        map.record(&state, 5..7);

        let (map, state) = open(1);
        let second = map.end_epoch(&state);
        map.record(&state, 1 << 20..(1 << 20) + 1);
        map.close(&image).unwrap();

        let (map, state) = open(2);
        assert_eq!(map.end_epoch(&state).map_id, first.map_id);
        assert_eq!(map.changed_since(first.epoch).unwrap(), [5, 6, 1 << 20]);
        assert_eq!(map.changed_since(second.epoch).unwrap(), [1 << 20]);

        let (map, state) = open(3);
        let after_power_loss = map.end_epoch(&state);
        assert_ne!(after_power_loss.map_id, first.map_id);
        map.close(&image).unwrap();
        image.set_len(1).unwrap();
        let (map, state) = open(3);
        assert_ne!(map.end_epoch(&state).map_id, after_power_loss.map_id);
    }
}

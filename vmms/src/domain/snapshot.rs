//! Domains' snapshots, which are held in sealed memory and cached as files in a directory.
//!
//! A snapshot's file holds, in order:
//!
//! - the size of the guest's memory;
//! - the length of the VMM's state, and that state;
//! - the offset and the content of each page that is not all zeros, and then an end marker;
//! - a checksum of everything before it.
//!
//! The files are only a cache: a snapshot whose file is missing or damaged is made again.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::driver::SavedState;
use crate::driver::error::DomainError;
use crate::snapshot::for_each_used_page;

/// The prefix of files and directories that exist only while a domain starts.
const SCRATCH_PREFIX: &str = ".bulkhead-starting-";
const EXTENSION: &str = "snapshot";
/// In place of a page's offset, marks the end of the pages.
const END: u64 = u64::MAX;
const MAX_MEMORY_BYTES: u64 = 1 << 40;
/// How many snapshots are kept, by most recent use.
const KEPT: usize = 32;
/// The age at which a scratch file or directory is removed. No domain takes this long to start, so a start that was
/// killed must have left it.
const STALE: Duration = Duration::from_secs(3600);

/// A domain's snapshot in memory. No process can change it, so any number of domains can share its
/// pages.
#[derive(Clone, Serialize, Deserialize)]
pub struct DomainSnapshot {
    pub key: String,
    pub(super) memory: Fd,
    state: Fd,
    /// The size of the pages that are not all zeros.
    pub bytes: u64,
}

impl DomainSnapshot {
    pub(super) fn take(key: &str, booted: &File, state: &SavedState) -> Result<Self, DomainError> {
        let memory =
            memory::anonymous_file("bulkhead-snapshot", booted.metadata()?.len() as usize)?;
        let mut packed = Vec::new();
        for_each_used_page(booted, |offset, page| memory.write_all_at(page, offset))?;
        for part in state.iter().flat_map(|(name, content)| [name.as_bytes(), content]) {
            packed.extend([&(part.len() as u64).to_le_bytes(), part].concat());
        }
        Self::seal(key, memory, &packed)
    }

    fn seal(key: &str, memory: Fd, state: &[u8]) -> Result<Self, DomainError> {
        memory::make_immutable(&memory)?;
        let bytes = rustix::fs::fstat(&memory).map_or(0, |stat| stat.st_blocks as u64 * 512);
        Ok(Self {
            key: key.into(),
            memory,
            state: memory::immutable_file("bulkhead-state", state)?,
            bytes,
        })
    }

    pub(super) fn state(&self) -> Result<SavedState, DomainError> {
        let packed = memory::read_whole(&self.state)?;
        let mut rest = &packed[..];
        let mut state = SavedState::new();
        while !rest.is_empty() {
            state.insert(
                String::from_utf8_lossy(&read_part(&mut rest)?).into(),
                read_part(&mut rest)?,
            );
        }
        Ok(state)
    }

    pub(super) fn copy_memory(&self, to: &File) -> io::Result<()> {
        for_each_used_page(&self.memory, |offset, page| to.write_all_at(page, offset)).map(drop)
    }
}

fn read_number(reader: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
}

fn read_part(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let len = read_number(reader)?;
    let mut part = Vec::new();
    reader.take(len).read_to_end(&mut part).map(|_| part)
}

pub fn scratch_prefix(runner: i32) -> String {
    format!("{SCRATCH_PREFIX}{runner}-")
}

/// Removes the scratch files that a runner left behind if it died while starting its domain.
pub fn remove_scratch(dir: &Path, runner: i32) {
    let is_its = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(scratch_prefix(runner).as_bytes())
    };
    for entry in fs::read_dir(dir).into_iter().flatten().flatten().filter(is_its) {
        let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
    }
}

/// A directory of snapshots.
pub struct SnapshotCache {
    dir: PathBuf,
}

impl SnapshotCache {
    pub fn open(dir: &Path) -> io::Result<Self> {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .map(|()| Self { dir: dir.into() })
    }

    /// The directory for the files of a VMM that is starting.
    pub fn scratch(&self) -> &Path {
        &self.dir
    }

    /// The key of a snapshot. `inputs` is all that the VM read before it was saved.
    pub fn key(name: &str, inputs: &[&str]) -> String {
        format!("{name}-{:.32x}", Sha256::digest(format!("{inputs:?}")))
    }

    fn path(&self, key: &str) -> PathBuf {
        self.dir.join(key).with_extension(EXTENSION)
    }

    pub fn remove(&self, key: &str) {
        let _ = fs::remove_file(self.path(key));
    }

    pub fn load(&self, key: &str) -> Result<Option<DomainSnapshot>, DomainError> {
        let file = match File::open(self.path(key)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let _ = file.set_modified(SystemTime::now());
        let (memory, state) = read(&mut BufReader::with_capacity(1 << 20, file))
            .ok()
            .flatten()
            .ok_or(DomainError::Damaged)?;
        DomainSnapshot::seal(key, memory, &state).map(Some)
    }

    pub fn save(&self, snapshot: &DomainSnapshot) -> io::Result<()> {
        let mut file = BufWriter::with_capacity(
            1 << 20,
            tempfile::NamedTempFile::with_prefix_in(
                scratch_prefix(std::process::id() as i32),
                &self.dir,
            )?,
        );
        let state = memory::read_whole(&snapshot.state)?;
        let mut checksum = crc32fast::Hasher::new();
        let mut write = |number: u64, bytes: &[u8]| {
            [&number.to_le_bytes(), bytes].into_iter().try_for_each(|part| {
                checksum.update(part);
                file.write_all(part)
            })
        };
        write(snapshot.memory.metadata()?.len(), &[])?;
        write(state.len() as u64, &state)?;
        for_each_used_page(&snapshot.memory, &mut write)?;
        write(END, &[])?;
        file.write_all(&u64::from(checksum.finalize()).to_le_bytes())?;
        file.into_inner()?.persist(self.path(&snapshot.key))?;
        self.prune()
    }

    fn prune(&self) -> io::Result<()> {
        let age = |entry: fs::DirEntry| {
            Some((entry.metadata().ok()?.modified().ok()?.elapsed().ok()?, entry.path()))
        };
        let mut entries: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(age).collect();
        entries.sort();
        let snapshots =
            entries.iter().filter(|(_, path)| path.extension() == Some(EXTENSION.as_ref()));
        let is_scratch = |path: &Path| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(SCRATCH_PREFIX.as_bytes()))
        };
        for (_, path) in snapshots
            .skip(KEPT)
            .chain(entries.iter().filter(|(age, path)| *age > STALE && is_scratch(path)))
        {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
        Ok(())
    }
}

fn read(file: &mut impl Read) -> io::Result<Option<(Fd, Vec<u8>)>> {
    let size = read_number(file)?;
    let state = read_part(file)?;
    let mut page = [0; PAGE_BYTES];
    let memory = memory::anonymous_file("bulkhead-snapshot", size.min(MAX_MEMORY_BYTES) as usize)?;
    let mut checksum = crc32fast::Hasher::new();
    [&size.to_le_bytes(), &(state.len() as u64).to_le_bytes(), &state[..]]
        .iter()
        .for_each(|part| checksum.update(part));
    loop {
        let offset = read_number(file)?;
        checksum.update(&offset.to_le_bytes());
        if offset == END {
            return Ok(
                (read_number(file)? == u64::from(checksum.finalize())).then_some((memory, state))
            );
        }
        file.read_exact(&mut page)?;
        checksum.update(&page);
        memory.write_all_at(&page, offset)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_comes_back_sparse_and_any_damage_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let booted = memory::anonymous_file("test", 1 << 30).unwrap();
        booted
            .write_all_at(b"kernel", 9000)
            .and_then(|()| booted.write_all_at(&[0; 1 << 20], 1 << 20))
            .unwrap();
        let store = SnapshotCache::open(dir.path()).unwrap();
        let state = SavedState::from([("a".into(), vec![1, 2])]);
        assert!(store.load("k").unwrap().is_none());
        store.save(&DomainSnapshot::take("k", &booted, &state).unwrap()).unwrap();
        let loaded = store.load("k").unwrap().unwrap();
        let mut found = [0; 6];
        loaded.memory.read_exact_at(&mut found, 9000).unwrap();
        assert_eq!((loaded.bytes, &found, loaded.state().unwrap()), (4096, b"kernel", state));
        assert!(loaded.memory.write_all_at(b"x", 0).is_err());

        let whole = fs::read(store.path("k")).unwrap();
        for place in (0..60).chain(whole.len() - 20..whole.len()) {
            let mut flipped = whole.clone();
            flipped[place] ^= 0x10;
            for damaged in [&flipped[..], &whole[..place]] {
                fs::write(store.path("k"), damaged).unwrap();
                assert!(matches!(store.load("k"), Err(DomainError::Damaged)), "{place}");
            }
        }
    }
}

//! The guest's file load: creates, renames, appends and unlinks, each checked against a model.
//!
//! None of them is idempotent, so one that is done twice or not at all shows as a difference.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::disk::Tally;

const THREADS: usize = 4;
const NAMES: usize = 12;
const KEPT_DIFFERENCES: usize = 3;
const MAX_FILE_BYTES: usize = 32 << 10;

/// The running threads of the file load.
pub struct FileLoad {
    stop: Arc<AtomicBool>,
    workers: Vec<JoinHandle<(Tally, Vec<String>)>>,
}

impl FileLoad {
    /// Starts the threads. They share two directories, and each uses its own file names.
    pub fn start(root: &Path) -> io::Result<Self> {
        let (stop, run) =
            (Arc::new(AtomicBool::new(false)), root.join(format!("churn-{}", fastrand::u32(..))));
        ["a", "b"].iter().try_for_each(|side| fs::create_dir_all(run.join(side)))?;
        let start = |index| {
            let (stop, mut model) = (Arc::clone(&stop), Model::new(&run, index));
            thread::spawn(move || {
                while !stop.load(Relaxed) {
                    model.step();
                }
                (0..NAMES).for_each(|name| model.verify(name));
                (model.tally, model.differences)
            })
        };
        Ok(Self { workers: (0..THREADS).map(start).collect(), stop })
    }

    /// Stops the load. Returns its counts, and descriptions of the first mismatches.
    pub fn finish(self) -> (Tally, Vec<String>) {
        self.stop.store(true, Relaxed);
        let panicked = || (Tally { mismatches: 1, ..Tally::default() }, Vec::new());
        let (tallies, differences): (Vec<_>, Vec<_>) = self
            .workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or_else(|_| panicked()))
            .unzip();
        (tallies.into_iter().sum(), differences.concat())
    }
}

struct Model {
    paths: Vec<PathBuf>,
    files: BTreeMap<usize, Vec<u8>>,
    /// A file that is open, and in no directory.
    unlinked: Option<(File, Vec<u8>)>,
    tally: Tally,
    differences: Vec<String>,
}

impl Model {
    fn new(run: &Path, index: usize) -> Self {
        let paths = (0..NAMES)
            .map(|name| run.join(["a", "b"][name % 2]).join(format!("{index}-{name}")))
            .collect();
        Self {
            paths,
            files: BTreeMap::new(),
            unlinked: None,
            tally: Tally::default(),
            differences: Vec::new(),
        }
    }

    /// Does one random operation. After an I/O error, such as that of a poisoned request, the model is rebuilt from the
    /// files that exist. Otherwise one error would count as many differences.
    fn step(&mut self) {
        let errors = self.tally.errors;
        self.operate();
        if self.tally.errors > errors {
            self.paths.iter().for_each(|path| _ = fs::remove_dir(path));
            let read = |(name, path)| Some((name, fs::read(path).ok()?));
            self.files = self.paths.iter().enumerate().filter_map(read).collect();
            self.unlinked = None;
        }
    }

    fn operate(&mut self) {
        let [name, other] = [(); 2].map(|()| fastrand::usize(..NAMES));
        let (path, target) = (self.paths[name].clone(), self.paths[other].clone());
        let [is_there, is_taken] = [name, other].map(|name| self.files.contains_key(&name));
        let missing = (!is_there).then_some(ErrorKind::NotFound);
        match fastrand::u8(..20) {
            0..4 => {
                self.expect(
                    "create",
                    File::create_new(&path),
                    is_there.then_some(ErrorKind::AlreadyExists),
                );
                self.files.entry(name).or_default();
            }
            4..9 if self.files.get(&name).is_none_or(|content| content.len() < MAX_FILE_BYTES) => {
                let record: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
                    .take(fastrand::usize(1..5000))
                    .collect();
                self.expect(
                    "append",
                    File::options()
                        .append(true)
                        .open(&path)
                        .and_then(|mut file| file.write_all(&record)),
                    missing,
                );
                self.files.entry(name).and_modify(|content| content.extend(record));
            }
            9..12 => {
                self.expect("rename", fs::rename(&path, &target), missing);
                let moved = self.files.remove(&name);
                self.files.extend(moved.map(|content| (other, content)));
            }
            12..14 if is_there && is_taken && name != other => {
                self.expect(
                    "exchange",
                    renameat_with(CWD, &path, CWD, &target, RenameFlags::EXCHANGE)
                        .map_err(Into::into),
                    None,
                );
                let contents =
                    [other, name].map(|name| self.files.remove(&name).unwrap_or_default());
                self.files.extend([name, other].into_iter().zip(contents));
            }
            14..16 => {
                self.verify_unlinked();
                let open = File::open(&path).ok();
                self.expect("unlink", fs::remove_file(&path), missing);
                self.unlinked = open.zip(self.files.remove(&name));
            }
            16 if !is_there => {
                if self.expect("mkdir", fs::create_dir(&path), None).is_some() {
                    self.expect("rmdir", fs::remove_dir(&path), None);
                }
            }
            _ => self.verify(name),
        }
    }

    fn expect<T>(
        &mut self,
        what: &str,
        result: io::Result<T>,
        expected: Option<ErrorKind>,
    ) -> Option<T> {
        self.tally.requests += 1;
        if result.as_ref().err().map(io::Error::kind) != expected {
            match result.as_ref().err() {
                Some(error) if error.raw_os_error() == Some(libc::EIO) => self.tally.errors += 1,
                // Any other outcome says that the files are not as they should be.
                found => self.differ(format!("{what} gave {found:?}, and not {expected:?}")),
            }
        }
        result.ok()
    }

    fn verify(&mut self, name: usize) {
        let found = self.expect(
            "read",
            fs::read(&self.paths[name]),
            (!self.files.contains_key(&name)).then_some(ErrorKind::NotFound),
        );
        self.tally.blocks_verified += u64::from(found.is_some());
        let expected = self.files.get(&name);
        if let Some(found) =
            found.filter(|found| expected.is_some_and(|expected| expected != found))
        {
            let lengths = (found.len(), expected.map_or(0, Vec::len));
            self.differ(format!(
                "a file of {} bytes is not the one of {} that was written",
                lengths.0, lengths.1
            ));
        }
    }

    fn differ(&mut self, how: String) {
        self.tally.mismatches += 1;
        if self.differences.len() < KEPT_DIFFERENCES {
            println!("bulkhead-guest: {how}");
            self.differences.push(how);
        }
    }

    fn verify_unlinked(&mut self) {
        let Some((file, content)) = self.unlinked.take() else { return };
        let mut found = vec![0; content.len()];
        let read = self.expect("read of an unlinked file", file.read_exact_at(&mut found, 0), None);
        if read.is_some() && found != content {
            self.differ("an unlinked file has changed".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_agrees_with_the_host_until_an_append_is_repeated() {
        let dir = tempfile::tempdir().unwrap();
        ["a", "b"].iter().for_each(|side| fs::create_dir(dir.path().join(side)).unwrap());
        let mut model = Model::new(dir.path(), 0);
        while model.tally.requests < 3000 || model.files.is_empty() {
            model.step();
        }
        assert_eq!((model.tally.errors, model.tally.mismatches), (0, 0));
        let name = *model.files.keys().next().unwrap();
        File::options().append(true).open(&model.paths[name]).unwrap().write_all(b"again").unwrap();
        model.verify(name);
        assert_eq!(model.tally.mismatches, 1);
    }
}

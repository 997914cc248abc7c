//! Filling in the files of a volume that is being served while it is restored.
//!
//! The chunks that the backend asks for go first. The others follow from wherever it last asked, since a guest tends
//! to read on from there.

mod files;

use std::collections::{HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bulkhead_backends::{Arrivals, CHUNK_BYTES, ChunkAddress, Milestone};
use bulkhead_proto::{BackupRecord, StoredVolume, timestamp};
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use zerocopy::{FromBytes, IntoBytes};

pub use self::files::RestoredFiles;
use crate::catalog;
use crate::error::{Failure, Reason, RepositoryError, Result};
use crate::job::{BackupName, encoded};
use crate::location::Location;
use crate::record::{self, PINS};
use crate::store::{CONCURRENCY, Store};

/// The most chunks under way that the backend waits for.
const WANTED_AT_ONCE: usize = 32;
/// The most other chunks under way while it waits for any, so that they leave it most of the line.
const OTHERS_MEANWHILE: usize = 4;
const TICK: Duration = Duration::from_millis(200);
/// Failures are reported once nothing has succeeded for this long.
const TROUBLE_AFTER: Duration = Duration::from_secs(2);
/// After this long without a success the fetcher ends. The next reads the credentials again, and retries what was damaged.
const GIVE_UP_AFTER: Duration = Duration::from_secs(20);
const PIN_RENEWAL: Duration = Duration::from_secs(3600);
const PIN_RETRY: Duration = Duration::from_secs(10);

/// What a fetcher is told.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct FetchJob {
    pub location: Location,
    /// The backup's namespace, and a name for this restore that no other has. With an empty name it has no pin.
    pub pin: BackupName,
    #[serde(with = "encoded")]
    pub volume: StoredVolume,
    /// The directory of the arrival map.
    pub dir: PathBuf,
    /// The file of each of the volume's layers.
    pub files: Vec<PathBuf>,
}

/// What a fetcher says of its work, in the arrival map.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FetchStatus {
    pub fetched_bytes: u64,
    pub total_bytes: u64,
    /// Why nothing is arriving.
    pub trouble: Option<Failure>,
    /// The first thing that the backup lacks.
    pub damage: Option<String>,
    #[serde(skip)]
    pub is_whole: bool,
}

impl FetchStatus {
    pub fn read(dir: &Path) -> std::io::Result<Self> {
        Ok(Self::of(&Arrivals::open(dir, false)?))
    }

    fn of(arrivals: &Arrivals) -> Self {
        let status = arrivals.status().ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { is_whole: arrivals.has_reached(Milestone::Whole), ..status.unwrap_or_default() }
    }

    /// A status that cannot be written is only out of date.
    fn write(&self, arrivals: &Arrivals) {
        let _ = arrivals.set_status(&serde_json::to_vec(self).unwrap_or_default());
    }

    /// Says why a fetcher could not begin.
    pub(crate) fn report(arrivals: &Arrivals, error: RepositoryError) {
        Self { trouble: Some(error.into()), ..Self::of(arrivals) }.write(arrivals);
    }
}

/// Fetches until all has arrived, or until nothing has for a while.
pub async fn fetch(store: &Store, job: &FetchJob, files: &RestoredFiles) -> Result<()> {
    let is_whole = tokio::select! {
        () = keep_pinned(store, job) => false,
        () = files.read_all_indexes(store) => false,
        is_whole = fetch_chunks(store, files) => is_whole?,
    };
    if is_whole {
        // A pin that stays behind lapses in time.
        if !job.pin.name.is_empty() {
            let _ = tokio::time::timeout(TROUBLE_AFTER, catalog::unpin(store, &job.pin)).await;
        }
        files.arrivals.reach(Milestone::Whole).map_err(RepositoryError::Local)?;
    }
    Ok(())
}

/// Keeps the chunks from being freed, should another host delete the backup. It never returns. With credentials that
/// may only read, the restore goes on without a pin.
async fn keep_pinned(store: &Store, job: &FetchJob) {
    if job.pin.name.is_empty() {
        return std::future::pending().await;
    }
    let volumes = vec![job.volume.clone()];
    let pin = record::encode(&BackupRecord { time: timestamp(), volumes, ..Default::default() });
    loop {
        let is_pinned = store.identify(false).await.is_ok()
            && store.put(&job.pin.path(PINS), pin.clone()).await.is_ok();
        tokio::time::sleep(if is_pinned { PIN_RENEWAL } else { PIN_RETRY }).await;
    }
}

/// Which chunks are under way, and which come next.
struct Schedule {
    wanted: VecDeque<ChunkAddress>,
    /// The chunks that are in `wanted`, or under way.
    taken: HashSet<ChunkAddress>,
    wanted_under_way: usize,
    others_under_way: usize,
    /// Where the search for another chunk begins.
    cursor: ChunkAddress,
}

impl Schedule {
    fn want(&mut self, address: ChunkAddress, files: &RestoredFiles) {
        if files.lacks(address) && self.taken.insert(address) {
            self.wanted.push_back(address);
            self.cursor = address;
        }
    }

    /// The next chunk to begin on, and whether the backend waits for it.
    fn next(&mut self, files: &RestoredFiles) -> Option<(ChunkAddress, bool)> {
        if self.wanted_under_way < WANTED_AT_ONCE
            && let Some(address) = self.wanted.pop_front()
        {
            self.wanted_under_way += 1;
            return Some((address, true));
        }
        let most = if self.wanted_under_way > 0 { OTHERS_MEANWHILE } else { CONCURRENCY };
        if self.others_under_way >= most {
            return None;
        }
        self.cursor = files.next_lacking(self.cursor, |address| !self.taken.contains(&address))?;
        self.taken.insert(self.cursor);
        self.others_under_way += 1;
        Some((self.cursor, false))
    }

    fn end(&mut self, address: ChunkAddress, was_wanted: bool) {
        self.taken.remove(&address);
        *if was_wanted { &mut self.wanted_under_way } else { &mut self.others_under_way } -= 1;
    }
}

/// Returns whether every chunk has arrived.
async fn fetch_chunks(store: &Store, files: &RestoredFiles) -> Result<bool> {
    let mut pipe = Receiver::from_file_unchecked(files.arrivals.pipe.try_clone()?)?;
    let mut schedule = Schedule {
        wanted: VecDeque::new(),
        taken: HashSet::new(),
        wanted_under_way: 0,
        others_under_way: 0,
        cursor: ChunkAddress { layer: 0, chunk: 0 },
    };
    // Every file's header is needed before anything is served.
    for layer in (0..files.layers()).rev() {
        schedule.want(ChunkAddress { layer, chunk: 0 }, files);
    }
    let mut under_way = FuturesUnordered::new();
    let mut status = FetchStatus::of(&files.arrivals);
    let mut ticks = tokio::time::interval(TICK);
    let mut succeeded_at = Instant::now();
    let mut failure = None;
    // After a failure nothing is begun until the next tick.
    let mut is_paused = false;
    let mut requests = [0; 4096];
    loop {
        while !is_paused && let Some((address, is_wanted)) = schedule.next(files) {
            under_way.push(async move { (address, is_wanted, files.fetch(store, address).await) });
        }
        if files.lacking() == 0 && under_way.is_empty() && files.damage().is_none() {
            return Ok(true);
        }
        tokio::select! {
            Some((address, was_wanted, result)) = under_way.next() => {
                schedule.end(address, was_wanted);
                match result {
                    Ok(()) => (succeeded_at, failure, status.trouble) = (Instant::now(), None, None),
                    Err(error) => (failure, is_paused) = (Some(Failure::from(error)), true),
                }
            }
            read = pipe.read(&mut requests) => {
                for bytes in requests.as_bytes()[..read?].chunks_exact(size_of::<ChunkAddress>()) {
                    schedule.want(ChunkAddress::read_from_bytes(bytes).expect("it has the size"), files);
                }
            }
            _ = ticks.tick() => {
                is_paused = false;
                let waited = succeeded_at.elapsed();
                if waited > TROUBLE_AFTER && failure.is_some() {
                    status.trouble = failure.clone();
                } else if waited > GIVE_UP_AFTER && !under_way.is_empty() {
                    let message = "the repository does not answer".into();
                    status.trouble = Some(Failure { reason: Reason::RepositoryUnavailable, message });
                }
                // What an earlier fetcher has found damaged stays so until this one has been through all.
                if files.damage().is_some() {
                    status.damage = files.damage();
                }
                status.total_bytes = files.stored_chunks() * CHUNK_BYTES;
                status.fetched_bytes = status.total_bytes.saturating_sub(files.lacking() * CHUNK_BYTES);
                status.write(&files.arrivals);
                if waited > GIVE_UP_AFTER && (failure.is_some() || under_way.is_empty()) {
                    return Ok(false);
                }
            }
        }
    }
}

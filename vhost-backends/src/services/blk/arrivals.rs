//! The arrival map: a file that says which chunks of an image and its backing files have been fetched from a backup.
//!
//! A fetcher fills the files in, and writes one byte here for each chunk. Tenders and image jobs only read the map. They
//! ask for a chunk through a named pipe, and go on asking until it is there, so the fetcher may die at any time.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bulkhead_abi::blk::MAX_LAYERS;
use bulkhead_host::ipc::Fd;
use rustix::fs::{CWD, Mode, mkfifoat};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::changes::{CHUNK_BYTES, chunks_of};
use super::host_call::HostCall;

const MAGIC: [u8; 8] = *b"BHARRV01";
const MAP_FILE: &str = "arrivals";
const PIPE_FILE: &str = "wanted";
const FLAGS_AT: u64 = 256;
/// Where the fetcher keeps its status for the daemon, and how long that can be.
const STATUS_AT: u64 = 512;
const STATUS_BYTES: usize = 3584;
const CHUNKS_AT: u64 = STATUS_AT + STATUS_BYTES as u64;
/// The most chunks that one call asks for at a time.
const MOST_ASKED: usize = 32;

/// How far one chunk has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Arrival {
    Missing,
    /// Its bytes are durable.
    Readable,
    /// The map durably says so too, so no fetcher will overwrite a change.
    Writable,
    /// The backup does not have it intact.
    Damaged,
}

/// A fact about the whole restore, which never stops being true.
#[derive(Clone, Copy)]
pub enum Milestone {
    /// The image's pending entries are in their tables, so the boot that wrote them no longer matters.
    Settled,
    /// Every chunk is writable.
    Whole,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ArrivalsHeader {
    magic: [u8; 8],
    file_bytes: [U64; MAX_LAYERS],
}

/// A chunk that a call waits for, as it goes through the pipe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChunkAddress {
    pub layer: u32,
    pub chunk: u32,
}

/// An open arrival map, and its pipe.
#[derive(Clone, Serialize, Deserialize)]
pub struct Arrivals {
    map: Fd,
    pub pipe: Fd,
    /// The length that each layer's file has in the backup. What lies beyond needs no fetching.
    file_bytes: Vec<u64>,
}

impl Arrivals {
    /// Makes a map in `dir` in which every chunk is missing. All of it is written, so that it needs no room later.
    pub fn create(dir: &Path, file_bytes: &[u64]) -> io::Result<()> {
        let mut header = ArrivalsHeader { magic: MAGIC, ..ArrivalsHeader::new_zeroed() };
        header.file_bytes.iter_mut().zip(file_bytes).for_each(|(to, &from)| to.set(from));
        let chunks: u64 = file_bytes.iter().map(|bytes| bytes.div_ceil(CHUNK_BYTES)).sum();
        let mut content = header.as_bytes().to_vec();
        content.resize((CHUNKS_AT + chunks) as usize, 0);
        let mut file = File::create(dir.join(MAP_FILE))?;
        file.write_all(&content)?;
        file.sync_all()
    }

    pub fn open(dir: &Path, is_writable: bool) -> io::Result<Self> {
        let map = File::options().read(true).write(is_writable).open(dir.join(MAP_FILE))?;
        let mut header = ArrivalsHeader::new_zeroed();
        map.read_exact_at(header.as_mut_bytes(), 0)?;
        if header.magic != MAGIC {
            return Err(io::Error::other("the map of what has been restored is damaged"));
        }
        // The pipe is made here, since a copy of the state directory may lack it.
        let _ = mkfifoat(CWD, dir.join(PIPE_FILE), Mode::RUSR | Mode::WUSR);
        let mut both_ways = File::options();
        both_ways.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let pipe = both_ways.open(dir.join(PIPE_FILE))?;
        let file_bytes = header.file_bytes.map(U64::get).into();
        Ok(Self { map: map.into(), pipe: pipe.into(), file_bytes })
    }

    pub fn chunks(&self, layer: usize) -> u64 {
        self.file_bytes[layer].div_ceil(CHUNK_BYTES)
    }

    fn place(&self, layer: usize, chunk: u64) -> u64 {
        CHUNKS_AT + (0..layer).map(|above| self.chunks(above)).sum::<u64>() + chunk
    }

    pub fn get(&self, layer: usize, chunks: Range<u64>) -> io::Result<Vec<Arrival>> {
        let mut bytes =
            vec![0; chunks.end.min(self.chunks(layer)).saturating_sub(chunks.start) as usize];
        self.map.read_exact_at(&mut bytes, self.place(layer, chunks.start))?;
        let arrivals = bytes.into_iter().map(Arrival::from_repr).collect::<Option<_>>();
        arrivals.ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn set(&self, layer: usize, chunks: Range<u64>, arrival: Arrival) -> io::Result<()> {
        let bytes = vec![arrival as u8; (chunks.end - chunks.start) as usize];
        self.map.write_all_at(&bytes, self.place(layer, chunks.start))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.map.sync_data()
    }

    /// Whether the call can be made. If it has to wait, this asks for what it lacks. It fails if it never can be.
    pub fn admits(&self, call: HostCall) -> io::Result<bool> {
        let chunks = chunks_of(call.offset, call.len.into());
        let mut wanted = Vec::new();
        for (chunk, arrival) in chunks.clone().zip(self.get(call.layer.into(), chunks)?) {
            match arrival {
                Arrival::Writable => {}
                Arrival::Readable if !call.op.changes_disk() => {}
                Arrival::Damaged => return Err(io::Error::other("its backup is damaged")),
                Arrival::Missing | Arrival::Readable => {
                    wanted.push(ChunkAddress { layer: call.layer.into(), chunk: chunk as u32 })
                }
            }
        }
        if !wanted.is_empty() {
            // A full pipe drops the request, which the next check repeats.
            let _ = (&*self.pipe).write(wanted[..wanted.len().min(MOST_ASKED)].as_bytes());
        }
        Ok(wanted.is_empty())
    }

    pub fn has_reached(&self, milestone: Milestone) -> bool {
        let mut flag = [0];
        self.map.read_exact_at(&mut flag, FLAGS_AT + milestone as u64).is_ok() && flag == [1]
    }

    pub fn reach(&self, milestone: Milestone) -> io::Result<()> {
        self.map.write_all_at(&[1], FLAGS_AT + milestone as u64)?;
        self.sync()
    }

    /// The fetcher's status. It may be torn, if the fetcher was writing it.
    pub fn status(&self) -> io::Result<Vec<u8>> {
        let mut status = vec![0; STATUS_BYTES];
        self.map.read_exact_at(&mut status, STATUS_AT)?;
        status.truncate(status.iter().position(|&byte| byte == 0).unwrap_or(0));
        Ok(status)
    }

    pub fn set_status(&self, status: &[u8]) -> io::Result<()> {
        let mut padded = status.to_vec();
        padded.resize(STATUS_BYTES, 0);
        self.map.write_all_at(&padded, STATUS_AT)
    }
}

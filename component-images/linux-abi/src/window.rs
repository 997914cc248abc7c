//! The only memory that a domain shares: a few words, a few strings and three virtqueues.
//!
//! Each domain gets a new window, so nothing in it is ever reset. The domain can write all of it at
//! any time.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, Sharing};
use vm_memory::{AtomicInteger, MmapRegion, VolatileMemory, VolatileSlice};

/// The version of the window's layout, of the queues', and of the journal's.
pub const VERSION: u64 = 1;

const MEBIBYTE: usize = 1 << 20;
pub const WINDOW_BYTES: usize = 128 * MEBIBYTE;
/// The most bytes that a request and its reply can have together. An empty request queue has room
/// for that many.
pub const MAX_REQUEST_BYTES: u64 = 32 << 20;
/// The size of the journal, which is a sparse file.
pub const JOURNAL_BYTES: u64 = 2 << 30;

/// One of the window's virtqueues. Each begins and ends on a huge page's boundary, which SPDK
/// requires.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// Copies of the tenant's requests, from the tender.
    Requests,
    /// The domain's own virtio-blk requests, to its image or its volume.
    Disk,
    /// Reads and writes of the journal. They are virtio-blk requests whose sector field holds an offset in bytes.
    Journal,
}

impl Queue {
    pub const fn place(self) -> Range<usize> {
        match self {
            Self::Requests => 2 * MEBIBYTE..66 * MEBIBYTE,
            Self::Disk => 66 * MEBIBYTE..120 * MEBIBYTE,
            Self::Journal => 120 * MEBIBYTE..WINDOW_BYTES,
        }
    }
}

/// A 64-bit field at the start of the window.
#[derive(Debug, Clone, Copy)]
pub enum Word {
    // From the host.
    /// The [`BootStage`] to go on to.
    Order,
    Probe,
    /// The [`InjectedFault`] that the init is to cause.
    Chaos,
    UnixNanos,
    VolumeBytes,
    /// Changes whenever the tenant's frontend does.
    Connection,
    // From the domain.
    Version,
    Reached,
    /// The number of the last probe that the domain has answered.
    Alive,
    /// Nonzero if, at the last answered probe, the engine was waiting for I/O that the tender cannot see.
    Busy,
    /// Nonzero if the host has lost a write. The window records this because the error may have been reported only to
    /// an earlier domain.
    FlushFailed,
    /// A [`Death`].
    Death,
}

/// A zero-terminated string in the window.
#[derive(Debug, Clone, Copy)]
pub enum Text {
    /// The [`crate::engine::EngineInit`], as JSON.
    EngineInit = 1,
    Entropy,
    /// The [`crate::offer::Offer`] of the daemon, as JSON.
    Offer,
    /// Why the domain has died, or what it waits for.
    Message,
}

const TEXT_BYTES: usize = 8192;

/// The steps of a domain's start. A domain can be kept waiting at each of the first three.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(u64)]
pub enum BootStage {
    Kernel = 1,
    /// The engine is running, and has seen no data.
    Daemon,
    /// The domain has the current time, entropy of its own, and warm caches.
    Spare,
    Serving,
}

/// A fault that the host asks the init to cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum InjectedFault {
    KillDaemon = 1,
    StopDaemon,
    PanicKernel,
}

/// How a domain has died.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum Death {
    /// A request may be to blame.
    Crashed = 1,
    Killed,
}

/// A part of a shared mapping.
#[derive(Clone)]
pub struct Area {
    mapping: Arc<MmapRegion>,
    place: Range<usize>,
}

impl Area {
    pub fn map(file: &Fd, offset: u64, len: usize) -> io::Result<Self> {
        Ok(Self {
            mapping: Arc::new(memory::map(file, offset, len, Sharing::Shared)?),
            place: 0..len,
        })
    }

    pub fn bytes(&self) -> usize {
        self.place.len()
    }

    /// The area's offset in its file.
    pub fn offset(&self) -> usize {
        self.place.start
    }

    pub fn address(&self) -> u64 {
        self.mapping.as_ptr() as u64 + self.place.start as u64
    }

    /// Returns these bytes of the area, and panics if they lie outside it. So check any range that the other side has
    /// supplied.
    pub fn slice(&self, range: Range<usize>) -> VolatileSlice<'_> {
        assert!(range.end <= self.bytes());
        self.mapping
            .get_slice(self.place.start + range.start, range.len())
            .expect("it is in the mapping")
    }

    pub fn atomic<T: AtomicInteger>(&self, offset: usize) -> &T {
        self.mapping
            .get_atomic_ref(self.place.start + offset)
            .expect("it is aligned, and in the mapping")
    }
}

/// A mapping of a domain's window.
#[derive(Clone)]
pub struct Window(Area);

impl Window {
    pub fn create() -> io::Result<(Fd, Self)> {
        let file = memory::anonymous_file("bulkhead-window", WINDOW_BYTES)?;
        Self::map(&file, 0).map(|window| (file, window))
    }

    pub fn map(file: &Fd, offset: u64) -> io::Result<Self> {
        Area::map(file, offset, WINDOW_BYTES).map(Self)
    }

    pub fn area(&self, queue: Queue) -> Area {
        Area { place: queue.place(), ..self.0.clone() }
    }

    pub fn get(&self, word: Word) -> u64 {
        self.word(word).load(SeqCst)
    }

    pub fn set(&self, word: Word, value: u64) {
        self.word(word).store(value, SeqCst);
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        self.0.atomic(word as usize * size_of::<u64>())
    }

    fn text(&self, text: Text) -> VolatileSlice<'_> {
        self.0.slice(text as usize * TEXT_BYTES..(text as usize + 1) * TEXT_BYTES)
    }

    pub fn read(&self, text: Text) -> String {
        let mut bytes = vec![0u8; TEXT_BYTES];
        self.text(text).copy_to(&mut bytes);
        String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }

    pub fn write(&self, text: Text, content: &str) {
        self.text(text).copy_from(&[content.as_bytes(), &[0]].concat());
    }

    /// Records why the domain has died, unless a cause has been recorded already.
    pub fn report_death(&self, death: Death, message: &str) {
        if self.get(Word::Death) == 0 {
            self.write(Text::Message, message);
            self.set(Word::Death, death as u64);
        }
    }

    /// Zeroes the words for another attempt to start. No queue may have been used yet.
    pub fn clear(&self) {
        self.0.slice(0..TEXT_BYTES).copy_from(&[0u8; TEXT_BYTES]);
    }

    pub fn has_reached(&self, stage: BootStage) -> bool {
        self.get(Word::Reached) >= stage as u64
    }
}

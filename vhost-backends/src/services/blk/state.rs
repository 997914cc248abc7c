//! The memory that the processes of a disk's backend share, and that outlives each of them. It holds the
//! keys, so a status, log or post-mortem may use only its counters and flags.

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bulkhead_abi::blk::{JOURNAL_RECORDS, Layers, RecordWords};
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{AllAtomic, Shared};
use zerocopy::FromBytes;

use crate::shared::config::Limits;
use crate::shared::handles::{Role, Roles};
use crate::shared::state::{Messages, Word};

/// The most chunks that a copy divides the image into. Only the part of a bitmap that is used takes memory.
pub const COPY_CHUNKS: u64 = 1 << 24;

/// A mapping of a [`DiskState`].
pub type SharedDisk = Shared<DiskState>;

/// A disk's size, layers, journal and errors, and the words that coordinate growth and snapshots.
#[derive(FromBytes)]
#[repr(C)]
pub struct DiskState {
    /// The disk's size, as a tenant sees it.
    pub bytes: Word,
    /// The largest size that the disk has had or been asked to grow to. An image job that failed may still
    /// have grown it that far.
    pub most_bytes: Word,
    /// How far into the image the component may reach.
    pub reach: Word,
    /// Incremented when the size or the layers have changed. The tender copies it to `followed` once it has
    /// taken the change up.
    pub epoch: Word,
    pub followed: Word,
    /// A [`super::hold::HoldWord`], or zero. The tender copies it to `held` once no request is being worked
    /// on.
    pub hold: Word,
    pub held: Word,
    /// The digest of the file's name in `/proc`, from when the image's path last led to the file. Zero if the
    /// name is not watched.
    pub name: Word,
    /// The supervisor has found that the image's path leads elsewhere.
    pub displaced: Word,
    /// The host has lost writes, so every flush fails until an operator acknowledges that.
    pub flush_failed: Word,
    /// How many host calls have failed.
    pub host_errors: Word,
    /// What the component has found wrong with the image.
    pub image_errors: Messages,
    /// An injected slow disk: the longest delay of each call, and the time at which the delays end.
    pub slow_disk_delay: Word,
    pub slow_disk_until: Word,
    /// The epoch with which changes are recorded in the change map, or zero while none are.
    pub change_epoch: Word,
    /// The greatest value that `change_epoch` has had.
    pub last_epoch: Word,
    /// Some chunks of the files may not have arrived from their backup yet.
    pub is_arriving: Word,
    /// Requests are held because their chunks are long overdue.
    pub awaits_chunks: Word,
    /// The supervisor wants the backing files copied into the image.
    pub flatten_asked: Word,
    /// The offset up to which that has been done, or else `FLATTENED` or `FLATTEN_FAILED`.
    pub flattened: Word,
    /// The image no longer has backing files, though they are still open.
    pub is_flat: Word,
    /// A [`super::Ownership`].
    pub ownership: Word,
    /// The tenant has a ring that waits for the image, or is served from it.
    pub wants_image: Word,
    /// The supervisor needs the image for a growth or a copy, though no tenant is here.
    pub is_borrowed: Word,
    requests_per_second: Word,
    bytes_per_second: Word,
    pub layers: Layers,
    pub journal: [JournalRecord; JOURNAL_RECORDS],
    pub copy: SnapshotCopy,
}

#[allow(unsafe_code)]
// SAFETY: words, layers, records and bitmaps hold only atomic integers.
unsafe impl AllAtomic for DiskState {}

impl DiskState {
    pub fn clear_journal(&self) {
        for record in &self.journal {
            record.set([0; 2]);
        }
    }

    pub fn limits(&self) -> Limits {
        Limits { requests: self.requests_per_second.get(), bytes: self.bytes_per_second.get() }
    }

    pub fn set_limits(&self, Limits { requests, bytes }: Limits) {
        self.requests_per_second.set(requests);
        self.bytes_per_second.set(bytes);
    }
}

/// One record of the journal. It is double-buffered, so a tender's death leaves the old value or the new,
/// and never half of each.
#[derive(FromBytes)]
#[repr(C)]
pub struct JournalRecord {
    side: Word,
    sides: [[Word; 2]; 2],
}

impl JournalRecord {
    pub fn get(&self) -> RecordWords {
        self.sides[self.side.get() as usize % 2].each_ref().map(Word::get)
    }

    pub fn set(&self, record: RecordWords) {
        let side = !self.side.get() % 2;
        self.sides[side as usize].iter().zip(record).for_each(|(word, value)| word.set(value));
        self.side.set(side);
    }
}

/// A copy of the image as it was at one instant, for a snapshot or a backup. A change waits until the supervisor has
/// copied its chunks.
#[derive(FromBytes)]
#[repr(C)]
pub struct SnapshotCopy {
    /// Nonzero while the supervisor is making a copy. The tender stores the same value in `frozen` once no
    /// earlier change is under way. To give the copy up, the tender clears this word.
    pub asked: Word,
    pub frozen: Word,
    pub chunk_bits: Word,
    /// How many chunks the bitmaps have.
    pub chunks: Word,
    /// Incremented for each chunk that is added to `wanted`.
    pub wanted_count: Word,
    /// The chunks that writes are waiting for, which the supervisor copies first.
    pub wanted: Bitmap,
    pub copied: Bitmap,
}

impl SnapshotCopy {
    /// Gives the copy up if neither a supervisor nor a deputy is alive. Nobody would finish it, and writes
    /// would wait for it.
    pub fn cancel_if_orphaned(&self, roles: &Roles) {
        if self.asked.is_set()
            && [Role::Deputy, Role::Supervisor].iter().all(|&role| roles.pid(role).is_none())
        {
            self.asked.set(0u64);
        }
    }

    /// Whether these bytes may be changed. If not, it asks the supervisor for their chunks, and rings `bell`.
    pub fn allows_change(&self, bytes: RangeInclusive<u64>, bell: &Fd) -> bool {
        if !self.asked.is_set() {
            return true;
        }
        let bits = self.chunk_bits.get() % 64;
        let end = self.chunks.get().min(COPY_CHUNKS).min((bytes.end() >> bits) + 1);
        let asked_before = self.wanted_count.get();
        let ask = |chunk| self.wanted_count.add(self.wanted.insert(chunk).into());
        let uncopied = (bytes.start() >> bits..end).filter(|&chunk| !self.copied.contains(chunk));
        let is_copied = uncopied.map(ask).count() == 0;
        if self.wanted_count.get() != asked_before {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
        is_copied
    }
}

/// One bit for each chunk of a copy.
#[derive(FromBytes)]
#[repr(C)]
pub struct Bitmap([AtomicU64; COPY_CHUNKS as usize / 64]);

impl Bitmap {
    pub fn contains(&self, bit: u64) -> bool {
        self.0[bit as usize / 64].load(SeqCst) & 1 << (bit % 64) != 0
    }

    /// Sets the bit, and returns whether it was clear.
    pub fn insert(&self, bit: u64) -> bool {
        self.0[bit as usize / 64].fetch_or(1 << (bit % 64), SeqCst) & 1 << (bit % 64) == 0
    }

    pub fn insert_all(&self, mut bits: Range<u64>) {
        while !bits.is_empty() {
            let count = (64 - bits.start % 64).min(bits.end - bits.start);
            let mask = u64::MAX >> (64 - count) << (bits.start % 64);
            self.0[bits.start as usize / 64].fetch_or(mask, SeqCst);
            bits.start += count;
        }
    }

    fn words(&self, len: u64) -> &[AtomicU64] {
        &self.0[..len.min(COPY_CHUNKS).div_ceil(64) as usize]
    }

    /// Clears those of the first `len` bits that are set, and yields them.
    pub fn drain(&self, len: u64) -> impl Iterator<Item = u64> {
        let words = (0..).step_by(64).zip(self.words(len));
        let used = words.filter(|(_, word)| word.load(SeqCst) != 0);
        used.flat_map(|(first, word)| {
            let bits = word.swap(0, SeqCst);
            (0..64).filter(move |bit| bits & 1 << bit != 0).map(move |bit| first + bit)
        })
    }

    pub fn clear(&self, len: u64) {
        self.words(len).iter().for_each(|word| word.store(0, SeqCst));
    }
}

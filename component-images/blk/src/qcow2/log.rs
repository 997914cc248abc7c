//! The log of *pending* L2 entries: those whose new clusters are written, and are not durable yet.
//!
//! Such an entry must not reach its table before a flush, or a power loss could leave it pointing at a cluster that
//! lacks the old bytes. But its write has completed, so it must outlive every process. It waits in the unused part of the
//! image's first cluster, and counts only during the boot of the host that wrote it: until then the page cache has both
//! the entry and the cluster. An incompatible feature bit keeps other programs from the image meanwhile.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use bulkhead_abi::blk::{BootId, Op};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::header::{self, LOG_AT};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::locks::Lockable;

const RECORD_BYTES: usize = size_of::<Record>();

/// One record. The first is the log's head, which has the boot's id as its `place`.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    /// Changes each time that the log is emptied. A record counts only if it has the head's.
    epoch: U64,
    /// The entry's offset in the file.
    place: U64,
    entry: U64,
    _padding: U64,
}

/// The entries that a file's log has for this boot, by their offsets in the file.
pub type Entries = BTreeMap<u64, u64>;

/// A log as it was read from a file.
struct Stored {
    epoch: Option<u64>,
    entries: Entries,
    /// How many records are in use, or lie before one that is.
    len: usize,
}

async fn read(host: &Host, layer: usize, bytes: usize, boot: BootId) -> Result<Stored> {
    let content = host.read(layer, LOG_AT as u64, bytes).await?;
    let records = <[Record]>::ref_from_bytes(&content).expect("the length is of whole records");
    let head = records[0];
    let mut stored = Stored { epoch: None, entries: Entries::new(), len: 1 };
    if head.place.to_bytes() == boot {
        stored.epoch = Some(head.epoch.get());
        for (index, record) in records.iter().enumerate().skip(1) {
            if record.epoch == head.epoch && record.place != 0 {
                stored.entries.insert(record.place.get(), record.entry.get());
                stored.len = index + 1;
            }
        }
    }
    Ok(stored)
}

/// For an image job: the pending entries of a layer whose feature bit is set, and whose log has this length.
pub async fn entries(host: &Host, layer: usize, bytes: usize, boot: BootId) -> Result<Entries> {
    Ok(read(host, layer, bytes, boot).await?.entries)
}

/// Whether the first layer's log was written during this boot.
pub async fn is_of(host: &Host, boot: BootId) -> Result<bool> {
    Ok(read(host, 0, RECORD_BYTES, boot).await?.epoch.is_some())
}

/// The log of an image that is being served.
pub struct Log {
    host: Rc<Host>,
    boot: BootId,
    is_loaded: Cell<bool>,
    /// How many records fit, with the head. Zero if the image has no room for a log.
    capacity: Cell<usize>,
    /// How many records are in use or reserved, with the head.
    len: Cell<usize>,
    /// The feature bit may be set in the file.
    is_flagged: Cell<bool>,
    /// The head's epoch, once the head and the feature bit are in the file.
    epoch: Cell<Option<u64>>,
    entries: RefCell<Entries>,
}

/// A record that a task has reserved. It is valid while the task holds its claim.
pub struct Reservation(usize);

impl Log {
    /// Without a boot's id, the log takes no entry.
    pub fn new(host: Rc<Host>, boot: Option<BootId>) -> Self {
        Self {
            host,
            boot: boot.unwrap_or_default(),
            is_loaded: boot.is_none().into(),
            capacity: Cell::default(),
            len: Cell::new(1),
            is_flagged: Cell::default(),
            epoch: Cell::default(),
            entries: RefCell::default(),
        }
    }

    /// Reads what earlier generations have left. It must come before any table is read.
    pub async fn load(&self) -> Result<()> {
        if self.is_loaded.get() {
            return Ok(());
        }
        let _guard = self.host.lock(Lockable::Log).await?;
        if !self.is_loaded.get() {
            let (bytes, is_flagged) = header::find_log(&self.host.read(0, 0, LOG_AT).await?);
            if is_flagged {
                let Stored { epoch, entries, len } = read(&self.host, 0, bytes, self.boot).await?;
                self.epoch.set(epoch);
                self.entries.replace(entries);
                self.len.set(len);
            }
            self.capacity.set(bytes / RECORD_BYTES);
            self.is_flagged.set(is_flagged);
            self.is_loaded.set(true);
        }
        Ok(())
    }

    /// Whether a flush may have anything to do here.
    pub fn may_be_in_use(&self) -> bool {
        !self.is_loaded.get() || self.is_flagged.get() || self.len.get() > 1
    }

    pub fn is_full(&self) -> bool {
        self.len.get() == self.capacity.get()
    }

    pub fn reserve(&self) -> Option<Reservation> {
        let index = self.len.get();
        (index < self.capacity.get()).then(|| Reservation(self.len.replace(index + 1)))
    }

    /// The pending entries at these offsets of the file.
    pub fn within(&self, places: Range<u64>) -> Vec<(u64, u64)> {
        self.entries.borrow().range(places).map(|(&place, &entry)| (place, entry)).collect()
    }

    /// The offset of the first pending entry from this offset on.
    pub fn next_place(&self, from: u64) -> Option<u64> {
        self.entries.borrow().range(from..).next().map(|(&place, _)| place)
    }

    pub async fn append(
        &self,
        Reservation(index): Reservation,
        place: u64,
        entry: u64,
    ) -> Result<()> {
        let epoch = self.open().await?.into();
        let record =
            Record { epoch, place: place.into(), entry: entry.into(), ..Record::default() };
        let offset = (LOG_AT + index * RECORD_BYTES) as u64;
        if let Err(error) = self.host.write(Op::WriteFromScratch, offset, record.as_bytes()).await {
            // If the record is in the file all the same, its cluster must not be used again. The next generation
            // reads it, should this one be unable to.
            let found = self.host.read(0, offset, RECORD_BYTES).await;
            if found.expect("the log can be read") != record.as_bytes() {
                return Err(Error::Host(error));
            }
        }
        self.entries.borrow_mut().insert(place, entry);
        Ok(())
    }

    /// Begins an epoch and sets the feature bit, unless that is done. Returns the epoch.
    async fn open(&self) -> Result<u64> {
        let host = &self.host;
        let _guard = host.lock(Lockable::Log).await?;
        if let Some(epoch) = self.epoch.get() {
            return Ok(epoch);
        }
        // Each boot counts from its own id, so that no record of an earlier boot has the new epoch.
        let last = read(host, 0, RECORD_BYTES, self.boot).await?.epoch;
        let epoch = last.unwrap_or(u64::from_be_bytes(self.boot)).wrapping_add(1);
        let head = Record { epoch: epoch.into(), place: self.boot.into(), ..Record::default() };
        host.write(Op::WriteFromScratch, LOG_AT as u64, head.as_bytes()).await?;
        self.is_flagged.set(true);
        header::flag_log(host, true).await?;
        self.epoch.set(Some(epoch));
        Ok(epoch)
    }

    /// Empties the log, whose entries must all be in their tables. No task may hold a reservation.
    pub async fn close(&self) -> Result<()> {
        self.epoch.set(None);
        self.entries.take();
        self.len.set(1);
        if self.is_flagged.get() {
            header::flag_log(&self.host, false).await?;
            self.is_flagged.set(false);
        }
        Ok(())
    }
}

//! Which chains of one queue are in flight, in the order that they were taken.
//!
//! The ledger lies in memory that outlives the tender, and is exact after a death between any two
//! stores. Every chain ever taken is either in the ledger or counted by the used index, so the
//! position in the available ring is their sum and needs no record. The base that a frontend
//! sends is ignored: on a reconnect QEMU sends the used index, and Cloud Hypervisor the available one.
//!
//! A tenant's snapshot or migration carries the tenant's memory, but not the ledger. So when a ring stops with
//! chains in flight, they are *parked* in the used ring's entries beyond its index. Those entries belong to the
//! device, and no driver reads them.

use crate::Failpoint;
use crate::takeover::Fenced;

/// How many words come before the one word for each descriptor.
pub const HEADER_WORDS: usize = 2;
const RING_IDENTITY: usize = 0;
const CURSOR: usize = 1;
/// A parked chain's used entry has this length, combined with its position. No real request is that long.
const PARKED: u32 = 0xfb4d_0000;

/// The ledger's words and the tenant's ring. Stores must become visible in program order.
pub trait Medium {
    fn load(&self, word: usize) -> u64;
    fn store(&self, word: usize, value: u64);
    fn available_index(&self) -> u16;
    fn used_index(&self) -> u16;
    /// The head and the length in the used ring's entry at this position.
    fn used_entry(&self, position: u16) -> (u32, u32);
    fn write_used_entry(&self, position: u16, head: u16, written: u32);
    fn publish_used_index(&self, index: u16);
    fn reached(&self, _failpoint: Failpoint) {}
}

/// Why a head that the tenant offered cannot be taken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LedgerError {
    #[error("descriptor {0} is beyond the queue")]
    NoSuchHead(u16),
    #[error("descriptor {0} was offered again while in flight")]
    AlreadyInFlight(u16),
}

/// The used index as the tender last knew it, and the chain that it was completing there.
#[derive(Clone, Copy)]
struct Cursor {
    used: u16,
    completing: Option<u16>,
}

impl Cursor {
    fn encode(self) -> u64 {
        u64::from(self.used) | self.completing.map_or(0, |head| u64::from(head) + 1) << 16
    }

    fn decode(word: u64) -> Self {
        Self { used: word as u16, completing: (word >> 16).checked_sub(1).map(|head| head as u16) }
    }
}

/// The tender's position in one ring. The entries themselves are in the [`Medium`].
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Ledger {
    size: u16,
    next_available: u16,
    next_used: u16,
    last_order: u64,
}

impl Ledger {
    /// Opens the ledger of a ring, and returns the heads to replay, oldest first. `identity` is
    /// nonzero and tells rings apart. Entries that belong to another ring, or to this one before a
    /// reset, are dropped, and the chains that were parked in the ring take their place.
    pub fn resume(medium: &impl Medium, size: u16, identity: u64, _: Fenced) -> (Self, Vec<u16>) {
        let used = medium.used_index();
        let cursor = Cursor::decode(medium.load(CURSOR));
        let published =
            cursor.completing.filter(|&head| head < size && used == cursor.used.wrapping_add(1));
        if let Some(head) = published {
            medium.store(entry(head), 0);
        }
        let mut in_flight = in_flight(medium, size);
        let parked = parked(medium, size, used);
        let offered = medium.available_index().wrapping_sub(used);
        let is_ours = medium.load(RING_IDENTITY) == identity
            && (used == cursor.used || published.is_some())
            && in_flight.len() <= offered.into();
        if !is_ours {
            medium.store(RING_IDENTITY, 0);
            in_flight.drain(..).for_each(|(_, head)| medium.store(entry(head), 0));
            for &head in parked.iter().take(offered.into()) {
                // Check each parked head, since the tenant can write these entries too.
                if let Ok(head) = u16::try_from(head)
                    && head < size
                    && medium.load(entry(head)) == 0
                {
                    let order = in_flight.len() as u64 + 1;
                    medium.store(entry(head), order);
                    in_flight.push((order, head));
                }
            }
        }
        medium.store(CURSOR, Cursor { used, completing: None }.encode());
        medium.store(RING_IDENTITY, identity);
        // Clear the parked entries from the last to the first. If this tender dies halfway, a successor still finds
        // the rest, starting at the used index.
        for ahead in (0..parked.len() as u16).rev() {
            medium.write_used_entry(used.wrapping_add(ahead), 0, 0);
        }
        medium.reached(Failpoint::QueueResumed);

        let ledger = Self {
            size,
            next_available: used.wrapping_add(in_flight.len() as u16),
            next_used: used,
            last_order: in_flight.last().map_or(0, |&(order, _)| order),
        };
        (ledger, in_flight.into_iter().map(|(_, head)| head).collect())
    }

    pub fn next_available(&self) -> u16 {
        self.next_available
    }

    pub fn next_used(&self) -> u16 {
        self.next_used
    }

    /// Records that the chain at `next_available` is in flight.
    pub fn take(&mut self, medium: &impl Medium, head: u16) -> Result<(), LedgerError> {
        if head >= self.size {
            return Err(LedgerError::NoSuchHead(head));
        }
        if medium.load(entry(head)) != 0 {
            return Err(LedgerError::AlreadyInFlight(head));
        }
        self.last_order = self.last_order.saturating_add(1);
        medium.store(entry(head), self.last_order);
        self.next_available = self.next_available.wrapping_add(1);
        medium.reached(Failpoint::RequestTaken);
        Ok(())
    }

    /// Hands a chain back. The used index is the commit: a successor replays the chain if the
    /// index has not moved, and finishes clearing it if it has.
    pub fn complete(&mut self, medium: &impl Medium, head: u16, written: u32) {
        let position = self.next_used;
        self.next_used = position.wrapping_add(1);
        medium.store(CURSOR, Cursor { used: position, completing: Some(head) }.encode());
        medium.reached(Failpoint::CompletionAnnounced);
        medium.write_used_entry(position, head, written);
        medium.reached(Failpoint::UsedEntryWritten);
        medium.publish_used_index(self.next_used);
        medium.reached(Failpoint::UsedIndexPublished);
        medium.store(entry(head), 0);
        medium.reached(Failpoint::LedgerCleared);
        medium.store(CURSOR, Cursor { used: self.next_used, completing: None }.encode());
        medium.reached(Failpoint::CompletionFinished);
    }

    /// Leaves the chains in flight where a backend without this ledger will find them.
    pub fn park(self, medium: &impl Medium) {
        for (ahead, (_, head)) in (0..).zip(in_flight(medium, self.size)) {
            let position = self.next_used.wrapping_add(ahead);
            medium.write_used_entry(position, head, PARKED | u32::from(position));
        }
    }

    /// Takes the next chains and hands them back in one step, on a queue that never has any in flight.
    pub fn pass_through(&mut self, medium: &impl Medium, chains: &[(u16, u32)]) {
        for &(head, written) in chains {
            medium.write_used_entry(self.next_used, head, written);
            self.next_used = self.next_used.wrapping_add(1);
        }
        self.next_available = self.next_used;
        medium.publish_used_index(self.next_used);
    }
}

/// The order and the head of each chain in the ledger, oldest first.
fn in_flight(medium: &impl Medium, size: u16) -> Vec<(u64, u16)> {
    let entries = (0..size).map(|head| (medium.load(entry(head)), head));
    let mut chains: Vec<_> = entries.filter(|&(order, _)| order != 0).collect();
    chains.sort_unstable();
    chains
}

fn parked(medium: &impl Medium, size: u16, used: u16) -> Vec<u32> {
    let head_at = |position| {
        let (head, len) = medium.used_entry(position);
        (len == PARKED | u32::from(position)).then_some(head)
    };
    (0..size).map_while(|ahead| head_at(used.wrapping_add(ahead))).collect()
}

fn entry(head: u16) -> usize {
    HEADER_WORDS + usize::from(head)
}

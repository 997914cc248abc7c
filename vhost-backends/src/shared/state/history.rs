//! Post-mortems and messages, in rings that a writer's death at any point leaves readable.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::word::Word;

/// How many requests a post-mortem lists.
pub const LISTED_REQUESTS: usize = 16;

/// Up to 256 bytes of text, which end at the first zero.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Text([u8; 256]);

impl Text {
    pub fn new(text: &str) -> Self {
        let mut bytes = [0; 256];
        bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
        Self(bytes)
    }

    /// Safe to show on a terminal.
    pub fn printable(&self) -> Option<String> {
        let bytes = self.0.iter().take_while(|&&byte| byte != 0);
        let text: String =
            bytes.map(|&byte| if byte.is_ascii_graphic() { byte as char } else { ' ' }).collect();
        (!text.is_empty()).then_some(text)
    }
}

/// A request that was in flight at a fault.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ListedRequest {
    pub queue: u16,
    pub descriptor: u16,
    pub readable: u32,
    pub writable: u32,
    pub at_component: u16,
    pub port: u16,
    /// The device's request header, and no payload.
    pub header: [u8; 16],
}

/// The post-mortem of one recovery.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RecoveryRecord {
    pub generation: u64,
    pub unix_micros: u64,
    /// Zero when unknown.
    pub detect_nanos: u64,
    /// Zero when the generation failed before it was ready.
    pub restore_nanos: u64,
    pub replayed: u32,
    pub cause: u8,
    pub step: u8,
    pub listed: u16,
    pub message: Text,
    pub requests: [ListedRequest; LISTED_REQUESTS],
}

/// A short history with one writer, whose death at any point leaves it readable.
#[derive(FromBytes)]
#[repr(C)]
pub struct History<const WORDS: usize, const SLOTS: usize> {
    count: Word,
    slots: [[AtomicU64; WORDS]; SLOTS],
}

impl<const WORDS: usize, const SLOTS: usize> History<WORDS, SLOTS> {
    pub fn count(&self) -> u64 {
        self.count.get()
    }

    pub(super) fn push(&self, entry: &(impl IntoBytes + Immutable)) {
        let slot = &self.slots[self.count() as usize % SLOTS];
        for (word, bytes) in slot.iter().zip(entry.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Release);
        }
        self.count.add(1);
    }

    /// Entry number `index`, unless it is yet to come or has been overwritten.
    pub(super) fn get<T: FromBytes>(&self, index: u64) -> Option<T> {
        let is_kept = || (1..SLOTS as u64).contains(&self.count().wrapping_sub(index));
        let words = is_kept().then(|| {
            self.slots[index as usize % SLOTS].each_ref().map(|word| word.load(Acquire))
        })?;
        T::read_from_bytes(words.as_bytes()).ok().filter(|_| is_kept())
    }
}

/// The latest of a series of messages.
pub type Messages = History<{ size_of::<Text>() / 8 }, 2>;

impl Messages {
    pub fn say(&self, words: &str) {
        self.push(&Text::new(words));
    }

    pub fn last(&self) -> Option<String> {
        self.get::<Text>(self.count().checked_sub(1)?)?.printable()
    }
}

impl RecoveryRecord {
    pub fn blank() -> Self {
        Self::new_zeroed()
    }
}

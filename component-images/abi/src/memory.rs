//! Building blocks for memory that another process may write at any time.

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

/// A type that stays valid whatever another process writes over it.
///
/// # Safety
/// Every field, at every depth, must be an atomic integer.
#[allow(unsafe_code)]
pub unsafe trait AllAtomic: FromBytes + Sync {}

#[allow(unsafe_code)]
// SAFETY: it is an atomic integer.
unsafe impl AllAtomic for AtomicU64 {}

#[allow(unsafe_code)]
// SAFETY: an array has no fields but its elements.
unsafe impl<T: AllAtomic, const N: usize> AllAtomic for [T; N] {}

/// A word with a cache line to itself, so that polling it slows no neighbour.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Line(AtomicU32);

impl Deref for Line {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}

/// Copies as many of the bytes as fit into the words.
pub fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    let last = core::array::from_fn(|index| rest.get(index).copied().unwrap_or(0));
    for (word, bytes) in words.iter().zip(whole.iter().chain([&last])) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
}

/// Copies `len` bytes out of the words, or all that they hold if that is less.
pub fn load_bytes(words: &[AtomicU64], len: usize) -> Vec<u8> {
    let words = words.iter().take(len.div_ceil(8)).map(|word| word.load(Relaxed).to_ne_bytes());
    let mut bytes = words.collect::<Vec<_>>().into_flattened();
    bytes.truncate(len);
    bytes
}

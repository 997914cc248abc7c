//! Whole frames, in and out of the window.

use core::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::net::NetPage;

pub fn read<'a>(page: &NetPage, buffer: &'a mut [u8], len: usize) -> &'a [u8] {
    let len = len.min(buffer.len());
    let chunks = buffer[..len.next_multiple_of(8)].as_chunks_mut().0;
    for (chunk, word) in chunks.iter_mut().zip(&page.scratch_in) {
        *chunk = word.load(Relaxed).to_ne_bytes();
    }
    &buffer[..len]
}

/// Appends rewritten frames to the outgoing scratch.
pub struct Output<'a> {
    page: &'a NetPage,
    buffer: &'a mut [u8],
    words: usize,
}

impl<'a> Output<'a> {
    pub fn new(page: &'a NetPage, buffer: &'a mut [u8]) -> Self {
        Self { page, buffer, words: 0 }
    }

    /// Appends a frame. `fill` gets a buffer that still holds an earlier frame, and must overwrite
    /// all of it.
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(&mut self.buffer[..len]);
        let chunks = self.buffer[..len.next_multiple_of(8)].as_chunks().0;
        let place = &self.page.scratch_out[self.words..][..1 + chunks.len()];
        place[0].store(len as u64, Relaxed);
        for (word, chunk) in place[1..].iter().zip(chunks) {
            word.store(u64::from_ne_bytes(*chunk), Relaxed);
        }
        self.words += place.len();
    }

    pub fn len(&self) -> u32 {
        self.words as u32 * 8
    }
}

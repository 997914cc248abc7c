//! Decompressing clusters. Only one is decompressed at a time, in steps. It stays in the scratch until the next one
//! replaces it.

use alloc::vec;
use core::cell::Cell;

use bulkhead_abi::blk::{Layer, Op};
use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush, MZStatus};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use ruzstd::io::Read;

use super::header::ZSTD;
use super::tables::page_bytes;
use super::{Compressed, cluster_bytes};
use crate::error::{Error, Result};
use crate::host::{COMPRESSED_AT, EXPANDED_AT, Host, MAX_CLUSTER_BYTES, TaskGuard};
use crate::locks::Lockable;

const STEP_BYTES: usize = 32 << 10;
/// How many compressed bytes are inflated between two heartbeats. The step is small because input can be very slow to
/// inflate: every few bytes can be an empty block that needs new Huffman tables.
const DEFLATE_STEP_BYTES: usize = 4 << 10;

/// Decompresses clusters, and remembers which one is in the scratch.
#[derive(Default)]
pub struct Expander {
    holds: Cell<Option<(usize, Compressed)>>,
}

impl Expander {
    /// Decompresses a cluster, which stays at [`EXPANDED_AT`] until the guard is dropped.
    pub async fn expand<'a>(
        &self,
        host: &'a Host,
        index: usize,
        layer: &Layer,
        cluster: Compressed,
    ) -> Result<TaskGuard<'a>> {
        let guard = host.lock(Lockable::Expander).await?;
        if self.holds.take() != Some((index, cluster)) {
            let (Compressed { offset, len }, page) = (cluster, page_bytes(layer));
            let skip = offset as usize % page;
            let whole = (skip + len).next_multiple_of(page);
            host.call(Op::ReadToScratch, index, offset - skip as u64, COMPRESSED_AT, whole).await?;
            let input = Input { host, at: COMPRESSED_AT + skip, left: len };
            let output = Output { host, offset, len: 0, room: cluster_bytes(layer) };
            match layer.compression {
                ZSTD => expand_zstd(input, output).await?,
                _ => expand_deflate(input, output).await?,
            }
        }
        self.holds.set(Some((index, cluster)));
        Ok(guard)
    }
}

struct Input<'a> {
    host: &'a Host,
    at: usize,
    left: usize,
}

impl Input<'_> {
    fn peek(&self, bytes: &mut [u8]) -> usize {
        let len = bytes.len().min(self.left);
        self.host.peek(self.at, &mut bytes[..len]);
        len
    }

    fn consume(&mut self, len: usize) -> usize {
        (self.at, self.left) = (self.at + len, self.left - len);
        len
    }
}

impl Read for Input<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> core::result::Result<usize, ruzstd::io::Error> {
        Ok(self.consume(self.peek(bytes)))
    }
}

struct Output<'a> {
    host: &'a Host,
    /// The compressed stream's offset in the file.
    offset: u64,
    len: usize,
    room: usize,
}

impl Output<'_> {
    fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let room = self.room.checked_sub(bytes.len());
        self.room = room.ok_or(Error::Compressed(self.offset, "expands to more than a cluster"))?;
        self.host.poke(EXPANDED_AT + self.len, bytes);
        self.len += bytes.len();
        Ok(())
    }

    fn damaged(&self) -> Error {
        Error::Compressed(self.offset, "is damaged")
    }
}

async fn expand_deflate(mut input: Input<'_>, mut output: Output<'_>) -> Result<()> {
    let mut state = InflateState::new_boxed(DataFormat::Raw);
    let mut from = vec![0; DEFLATE_STEP_BYTES];
    let mut to = vec![0; 2 * STEP_BYTES];
    loop {
        let len = input.peek(&mut from);
        let step = inflate(&mut state, &from[..len], &mut to, MZFlush::None);
        let moved = input.consume(step.bytes_consumed) + step.bytes_written;
        output.push(&to[..step.bytes_written])?;
        if step.status != Ok(MZStatus::Ok) || moved == 0 {
            return if output.room == 0 { Ok(()) } else { Err(output.damaged()) };
        }
        input.host.heartbeat().await?;
    }
}

async fn expand_zstd(mut input: Input<'_>, mut output: Output<'_>) -> Result<()> {
    let mut decoder = FrameDecoder::new();
    let mut to = vec![0; STEP_BYTES];
    decoder.set_max_window_size(MAX_CLUSTER_BYTES as u64);
    while output.room > 0 {
        decoder.reset(&mut input).map_err(|_| output.damaged())?;
        loop {
            let block = BlockDecodingStrategy::UptoBlocks(1);
            let is_finished =
                decoder.decode_blocks(&mut input, block).map_err(|_| output.damaged())?;
            while let len @ 1.. = decoder.read(&mut to).map_err(|_| output.damaged())? {
                output.push(&to[..len])?;
                if output.room > 0 {
                    input.host.heartbeat().await?;
                }
            }
            input.host.heartbeat().await?;
            if is_finished {
                break;
            }
        }
    }
    Ok(())
}

//! A disk made of layers: finding where its bytes are, and reading them.

mod flatten;
mod write;

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;

use bulkhead_abi::blk::{DiskSettings, Format, Layer, Op, SECTOR_BYTES};
use bulkhead_abi::{Call, Command};

use crate::error::{Error, Result};
use crate::host::{BUFFER_BYTES, Host, LARGE_BUFFER_AT};
use crate::locks::Lockable;
use crate::luks::{Cipher, Way};
use crate::qcow2::{Allocator, Batch, Expander, Place, Tables};
use crate::raw::{finish, host_call};
use crate::wire::Status;

/// The most that the tender is asked to zero at once.
const CLEAR_BYTES: usize = 4 << 20;

/// The layers of a disk, as one range of bytes.
pub struct Volume {
    pub host: Rc<Host>,
    layers: Vec<Layer>,
    tables: Tables,
    expander: Expander,
    allocator: Allocator,
}

impl Volume {
    pub fn new(host: Rc<Host>, settings: &DiskSettings) -> Self {
        let layers = (0..settings.layers.into()).map(|index| host.page.layers.get(index));
        let layers: Vec<_> = layers.collect();
        Self {
            tables: Tables::new(Rc::clone(&host), settings),
            expander: Expander::default(),
            allocator: Allocator::new(Rc::clone(&host), layers[0]),
            layers,
            host,
        }
    }

    pub fn top(&self) -> &Layer {
        &self.layers[0]
    }

    fn is_encrypted(&self, layer: usize) -> bool {
        self.layers[layer].key_bytes > 0
    }

    /// Carries out, on the layers, a command that was made for a raw disk.
    ///
    /// Where it can, this leaves the last host call unmade and returns it with the reply attached. Otherwise it makes
    /// every call, and returns the flush or the completion that comes next.
    pub async fn serve(self: Rc<Self>, op: Op, command @ Command { call, .. }: Command) -> Command {
        let rest = match op {
            Op::Read => self.read(call).await,
            Op::Write => self.write(call).await,
            _ => self.erase(op, call).await.map(|()| None),
        };
        match rest {
            Ok(Some(call)) => Command { call, ..command },
            Ok(None) if call.completes == 0 => {
                let flush = host_call(Op::Flush, Call { completes: 1, offset: 0, len: 0, ..call });
                Box::pin(self.prepare_flush(flush)).await
            }
            Ok(None) => finish(call, Status::Ok, if op == Op::Read { call.len } else { 0 }),
            Err(Error::Host(_)) => finish(call, Status::IoError, 0),
            Err(error) => {
                self.host.report_error(error);
                finish(call, Status::IoError, 0)
            }
        }
    }

    pub fn may_have_pending_entries(&self) -> bool {
        self.tables.log.may_be_in_use()
    }

    /// Writes the pending entries to their tables, and then returns the flush that has to cover them.
    pub async fn prepare_flush(self: Rc<Self>, flush: Command) -> Command {
        match self.tables.commit(self.top()).await {
            Ok(()) => flush,
            Err(_) => finish(flush.call, Status::IoError, 0),
        }
    }

    /// Where one layer has the byte at `offset`, and how many of the `len` bytes lie there
    /// contiguously.
    async fn place(&self, index: usize, offset: u64, len: usize) -> Result<(Place, usize)> {
        let layer = &self.layers[index];
        let inside = layer.bytes.saturating_sub(offset).min(len as u64) as usize;
        match inside {
            0 => Ok((Place::Zeros, len)),
            _ if layer.format == Format::Qcow2 as u8 => {
                self.tables.place(index, layer, offset, inside).await
            }
            _ => Ok((Place::Data { offset: layer.start + offset, is_own: true }, inside)),
        }
    }

    /// As [`Self::place`], in the highest layer from `first` down that has the byte. Also returns
    /// that layer.
    pub async fn find(
        &self,
        first: usize,
        offset: u64,
        mut len: usize,
    ) -> Result<(usize, Place, usize)> {
        for index in first..self.layers.len() {
            match self.place(index, offset, len).await? {
                (Place::Below, run) => len = run,
                (place, run) => return Ok((index, place, run)),
            }
        }
        Ok((0, Place::Zeros, len))
    }

    /// How many of these bytes of a layer, from their start, are zeros because its file has a hole there.
    pub async fn hole_at(&self, layer: usize, place: Place, len: usize) -> Result<usize> {
        let Place::Data { offset, .. } = place else { return Ok(0) };
        let call =
            Call { op: Op::SkipHole as u8, resource: layer as u16, offset, ..Call::default() };
        let hole = self.host.ask(call).await?.saturating_sub(offset) & !(SECTOR_BYTES - 1);
        // In an encrypted layer, a hole does not decrypt to zeros.
        Ok(if self.is_encrypted(layer) { 0 } else { hole.min(len as u64) as usize })
    }

    async fn read(&self, call: Call) -> Result<Option<Call>> {
        let host = &self.host;
        let total = call.len as usize;
        let mut done = 0;
        while done < total {
            let start = call.start as usize + done;
            let (layer, place, mut len) =
                self.find(0, call.offset + done as u64, total - done).await?;
            match place {
                Place::Data { offset, .. } if !self.is_encrypted(layer) => {
                    if done + len == total {
                        let resource = layer as u16;
                        let start = start as u32;
                        let len = len as u32;
                        return Ok(Some(Call { resource, offset, start, len, ..call }));
                    }
                    host.call(Op::Read, layer, offset, start, len).await?;
                }
                Place::Zeros | Place::Below => {
                    len = len.min(CLEAR_BYTES);
                    if done + len == total {
                        let op = Op::ZeroBuffer as u8;
                        let start = start as u32;
                        let len = len as u32;
                        return Ok(Some(Call { op, start, len, ..call }));
                    }
                    host.call(Op::ZeroBuffer, 0, 0, start, len).await?;
                }
                // The next two are boxed, so that the usual task stays small.
                Place::Data { .. } => {
                    len = len.min(BUFFER_BYTES);
                    Box::pin(self.read_encrypted(layer, place, start, len)).await?;
                }
                Place::Compressed { .. } => {
                    let batch = Batch::new(layer, &self.layers[layer], place, len);
                    let offset = call.offset + done as u64;
                    len =
                        Box::pin(self.read_compressed(batch, offset, start, total - done)).await?;
                }
            }
            done += len;
        }
        Ok(None)
    }

    async fn read_encrypted(
        &self,
        layer: usize,
        place: Place,
        start: usize,
        len: usize,
    ) -> Result<()> {
        let buffer = self.host.buffer().await?;
        self.load(layer, place, buffer.at(), len).await?;
        Ok(self.host.call(Op::CopyFromScratch, 0, buffer.at() as u64, start, len).await?)
    }

    /// Extends a batch that begins at `offset` to at most `most` bytes, and delivers it. Returns its length.
    async fn read_compressed(
        &self,
        mut batch: Batch,
        offset: u64,
        start: usize,
        most: usize,
    ) -> Result<usize> {
        let host = &self.host;
        // There are few buffers, so taking one first bounds the heap that batches take.
        let buffer = host.buffer().await?;
        while batch.len < most {
            let (layer, place, len) =
                self.find(0, offset + batch.len as u64, most - batch.len).await?;
            if !batch.push(layer, place, len) {
                break;
            }
        }
        let (at, _guard) = if batch.len.max(batch.input_bytes()) <= BUFFER_BYTES {
            (buffer.at(), None)
        } else {
            (LARGE_BUFFER_AT, Some(host.lock(Lockable::LargeBuffer).await?))
        };
        self.expander.expand(host, &self.layers[batch.layer], &batch, at, at).await?;
        host.call(Op::CopyFromScratch, 0, at as u64, start, batch.len).await?;
        Ok(batch.len)
    }

    /// Puts bytes in the scratch as a tenant would see them.
    pub async fn load(&self, layer: usize, place: Place, at: usize, len: usize) -> Result<()> {
        let host = &self.host;
        match place {
            Place::Zeros | Place::Below => host.zero(at, len),
            Place::Data { offset, .. } => {
                host.call(Op::ReadToScratch, layer, offset, at, len).await?;
                self.apply_cipher(layer, Way::Decrypt, offset, at, len);
            }
            Place::Compressed { .. } => {
                let batch = Batch::new(layer, &self.layers[layer], place, len);
                let _guard = host.lock(Lockable::LargeBuffer).await?;
                self.expander
                    .expand(host, &self.layers[layer], &batch, LARGE_BUFFER_AT, at)
                    .await?;
            }
        }
        Ok(())
    }

    /// Encrypts or decrypts bytes in the scratch, if the layer has a key. The cipher's sector numbers count from the
    /// file's start in qcow2, and from the payload's start in plain LUKS.
    fn apply_cipher(&self, layer: usize, way: Way, offset: u64, at: usize, len: usize) {
        let key = self.host.page.layers.key(layer);
        let layer = &self.layers[layer];
        // The cipher is made anew for each call, so that its key is only ever on the stack.
        if layer.key_bytes > 0 {
            let cipher =
                Cipher::of(key, layer.key_bytes).expect("an image job has checked its length");
            let origin = if layer.format == Format::Luks as u8 { layer.start } else { 0 };
            cipher.apply_in(&self.host, way, layer.sector_order, offset - origin, at..at + len);
        }
    }
}

//! How a file is streamed through the API: as pieces of data, runs of zeros given by length, and
//! last a checksum.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bulkhead_proto::Piece;
use bulkhead_proto::piece::Content;
use sha2::{Digest, Sha256};

pub const DATA_BYTES: usize = 64 << 10;
const MAX_ZEROS: u32 = 64 << 20;
const BLOCK_BYTES: usize = 4096;
static ZEROS: [u8; DATA_BYTES] = [0; _];

/// Why a stream of pieces was refused.
#[derive(Debug, thiserror::Error)]
pub enum PieceError {
    #[error("a piece is empty, or has more than 64 MiB of zeros")]
    Malformed,
    #[error("the image has more than the {0} bytes that its size allows")]
    TooLong(u64),
    #[error("the checksum does not match, so the image was damaged on its way")]
    Checksum,
    #[error("the image ended before its checksum")]
    CutShort,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Which checksum ends a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    /// A digest of the nonzero blocks and their offsets, so a hole costs nothing.
    Digest,
    /// The SHA-256 of every byte.
    Sha256,
}

/// The digest that `Piece` defines. It depends on the file's bytes, and not on how they were cut.
struct SparseDigest {
    hash: Sha256,
    /// The block that contains the offset `len`. Its bytes from that offset on are zeros.
    block: Box<[u8; BLOCK_BYTES]>,
    len: u64,
}

impl SparseDigest {
    fn new() -> Self {
        Self { hash: Sha256::new(), block: Box::new([0; _]), len: 0 }
    }

    fn end_block(&mut self) {
        if !is_zeros(&*self.block) {
            self.hash.update((self.len - self.len % BLOCK_BYTES as u64).to_be_bytes());
            self.hash.update(self.block.as_slice());
            self.block.fill(0);
        }
    }

    /// Moves past bytes that are zeros, or that have just been put in the block.
    fn advance(&mut self, len: u64) {
        if self.len % BLOCK_BYTES as u64 + len >= BLOCK_BYTES as u64 {
            self.end_block();
        }
        self.len += len;
    }

    fn update(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let room = &mut self.block[self.len as usize % BLOCK_BYTES..];
            let (part, rest) = data.split_at(data.len().min(room.len()));
            room[..part.len()].copy_from_slice(part);
            self.advance(part.len() as u64);
            data = rest;
        }
    }

    fn finish(&mut self) -> String {
        self.end_block();
        self.hash.update(self.len.to_be_bytes());
        format!("{:x}", self.hash.finalize_reset())
    }
}

/// The length of a regular file or a block device.
pub fn length(mut file: &File) -> io::Result<u64> {
    io::Seek::seek(&mut file, io::SeekFrom::End(0))
}

/// The size of the least volume that holds this file. The size in a qcow2 header is checked later, by an image job.
pub fn volume_bytes(file: &File, is_qcow2: bool) -> io::Result<u64> {
    const QCOW_SIZE_AT: u64 = 24;
    let mut size = length(file)?.to_be_bytes();
    if is_qcow2 {
        if length(file)? < QCOW_SIZE_AT + 8 {
            return Err(io::Error::other("it is truncated within its qcow2 header"));
        }
        file.read_exact_at(&mut size, QCOW_SIZE_AT)?;
    }
    Ok(u64::from_be_bytes(size).clamp(1 << 20, 1 << 62).next_multiple_of(512))
}

/// Whether `data`, of at most [`DATA_BYTES`], is all zeros.
pub fn is_zeros(data: &[u8]) -> bool {
    ZEROS.starts_with(data)
}

/// The SHA-256 of every byte, holes included. `progress` is called with the offset, and an error
/// from it stops the work.
pub fn sha256_of(file: &File, progress: impl Fn(u64) -> io::Result<()>) -> io::Result<String> {
    let (mut hash, mut data, len) = (Sha256::new(), vec![0; DATA_BYTES], length(file)?);
    let mut next_data = 0;
    for offset in (0..len).step_by(DATA_BYTES) {
        let part = (len - offset).min(DATA_BYTES as u64) as usize;
        if next_data <= offset {
            next_data = bulkhead_host::staging::next_data(file, offset)?;
        }
        // Hash a hole without reading it, which would fill the page cache with zeros.
        if next_data >= offset + part as u64 {
            hash.update(&ZEROS[..part]);
        } else {
            file.read_exact_at(&mut data[..part], offset)?;
            hash.update(&data[..part]);
        }
        progress(offset)?;
    }
    Ok(format!("{:x}", hash.finalize()))
}

enum Hasher {
    Digest(SparseDigest),
    Sha256(Sha256),
}

/// Cuts a file into pieces, and passes each to `send`.
pub struct Cutter<F> {
    send: F,
    hasher: Hasher,
    unsent_zeros: u64,
    len: u64,
}

impl<F: FnMut(Piece) -> io::Result<()>> Cutter<F> {
    pub fn new(checksum: Checksum, send: F) -> Self {
        let hasher = match checksum {
            Checksum::Digest => Hasher::Digest(SparseDigest::new()),
            Checksum::Sha256 => Hasher::Sha256(Sha256::new()),
        };
        Self { send, hasher, unsent_zeros: 0, len: 0 }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn send(&mut self, content: Content) -> io::Result<()> {
        (self.send)(Piece { content: Some(content) })
    }

    fn send_zeros(&mut self) -> io::Result<()> {
        while self.unsent_zeros > 0 {
            let (content, len) = match &mut self.hasher {
                Hasher::Digest(digest) => {
                    digest.advance(self.unsent_zeros);
                    (Content::Hole(self.unsent_zeros), self.unsent_zeros)
                }
                Hasher::Sha256(hash) => {
                    let len = self.unsent_zeros.min(MAX_ZEROS.into()) as usize;
                    for done in (0..len).step_by(DATA_BYTES) {
                        hash.update(&ZEROS[..DATA_BYTES.min(len - done)]);
                    }
                    (Content::Zeros(len as u32), len as u64)
                }
            };
            self.unsent_zeros -= len;
            self.send(content)?;
        }
        Ok(())
    }

    pub fn skip(&mut self, len: u64) {
        self.unsent_zeros += len;
        self.len += len;
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        for data in bytes.chunks(DATA_BYTES) {
            if is_zeros(data) {
                self.skip(data.len() as u64);
                // Send long runs of zeros as they come, or the receiver would time out.
                if self.unsent_zeros >= MAX_ZEROS.into() {
                    self.send_zeros()?;
                }
                continue;
            }
            self.send_zeros()?;
            match &mut self.hasher {
                Hasher::Digest(digest) => digest.update(data),
                Hasher::Sha256(hash) => hash.update(data),
            }
            self.len += data.len() as u64;
            self.send(Content::Data(data.into()))?;
        }
        Ok(())
    }

    /// Sends the remaining zeros and the checksum, and returns the checksum.
    pub fn finish(mut self) -> io::Result<String> {
        self.send_zeros()?;
        let (checksum, content): (_, fn(String) -> Content) = match &mut self.hasher {
            Hasher::Digest(digest) => (digest.finish(), Content::Digest),
            Hasher::Sha256(hash) => (format!("{:x}", hash.finalize_reset()), Content::Sha256),
        };
        self.send(content(checksum.clone())).map(|()| checksum)
    }
}

/// The checksum that ended a stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    /// A digest, which has been verified.
    Digest(String),
    /// A SHA-256, which the caller must check against the file.
    Sha256(String),
}

/// Where a [`Joiner`] puts a file's data. The offsets only rise, and what lies between is zeros.
pub trait Output {
    fn write_at(&mut self, data: &[u8], offset: u64) -> io::Result<()>;

    /// The file has this length, and has passed its check.
    fn end(&mut self, len: u64) -> io::Result<()>;
}

/// An empty file, in which the zeros stay holes.
impl Output for &File {
    fn write_at(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(data, offset)
    }

    fn end(&mut self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }
}

/// A pipe, which gets every byte, and how many it has got.
pub struct Piped<W>(pub W, pub u64);

impl<W: io::Write> Output for Piped<W> {
    fn write_at(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        for zeros_at in (self.1..offset).step_by(DATA_BYTES) {
            self.0.write_all(&ZEROS[..(offset - zeros_at).min(DATA_BYTES as u64) as usize])?;
        }
        self.1 = offset + data.len() as u64;
        self.0.write_all(data)
    }

    fn end(&mut self, len: u64) -> io::Result<()> {
        self.write_at(&[], len)
    }
}

/// Puts pieces together again.
pub struct Joiner<O> {
    output: O,
    most: u64,
    digest: SparseDigest,
}

impl<O: Output> Joiner<O> {
    pub fn new(output: O, most: u64) -> Self {
        Self { output, most, digest: SparseDigest::new() }
    }

    pub fn len(&self) -> u64 {
        self.digest.len
    }

    pub fn push(&mut self, piece: Piece) -> Result<Option<Ending>, PieceError> {
        let content = piece.content.ok_or(PieceError::Malformed)?;
        let len = match &content {
            Content::Data(data) => data.len() as u64,
            Content::Zeros(len @ ..=MAX_ZEROS) => (*len).into(),
            Content::Zeros(_) => return Err(PieceError::Malformed),
            Content::Hole(len) => *len,
            Content::Sha256(_) | Content::Digest(_) => 0,
        };
        if len > self.most - self.len() {
            return Err(PieceError::TooLong(self.most));
        }
        let ending = match content {
            Content::Data(data) => {
                self.output.write_at(&data, self.digest.len)?;
                self.digest.update(&data);
                return Ok(None);
            }
            Content::Zeros(_) | Content::Hole(_) => {
                self.digest.advance(len);
                return Ok(None);
            }
            Content::Sha256(said) => Ending::Sha256(said),
            Content::Digest(said) if said.eq_ignore_ascii_case(&self.digest.finish()) => {
                Ending::Digest(said)
            }
            Content::Digest(_) => return Err(PieceError::Checksum),
        };
        self.output.end(self.digest.len)?;
        Ok(Some(ending))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(content: &[u8], checksum: Checksum, random: &mut fastrand::Rng) -> (Vec<Piece>, String) {
        let mut pieces = Vec::new();
        let mut cutter = Cutter::new(checksum, |piece| {
            pieces.push(piece);
            Ok(())
        });
        let mut rest = content;
        while !rest.is_empty() {
            let part = rest.split_off(..random.usize(1..=rest.len().min(9000))).unwrap();
            cutter.push(part).unwrap();
        }
        let checksum = cutter.finish().unwrap();
        (pieces, checksum)
    }

    fn join(pieces: Vec<Piece>) -> Result<(File, Ending), PieceError> {
        let file = tempfile::tempfile().unwrap();
        let mut joiner = Joiner::new(&file, 1 << 20);
        let mut ending = None;
        for piece in pieces {
            ending = joiner.push(piece)?;
        }
        Ok((file, ending.unwrap()))
    }

    #[test]
    fn a_file_has_the_defined_checksums_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut content = vec![0; random.usize(1..200_000)];
            for _ in 0..random.usize(..4) {
                let start = random.usize(..content.len());
                let end = content.len().min(start + random.usize(..10_000));
                random.fill(&mut content[start..end]);
            }
            let mut defined = Sha256::new();
            for (offset, block) in (0u64..).step_by(4096).zip(content.chunks(4096)) {
                if block.iter().any(|&byte| byte != 0) {
                    defined
                        .update([&offset.to_be_bytes(), block, &ZEROS[block.len()..4096]].concat());
                }
            }
            defined.update((content.len() as u64).to_be_bytes());
            let (pieces, digest) = cut(&content, Checksum::Digest, &mut random);
            assert_eq!(digest, format!("{:x}", defined.finalize()));
            let (file, ending) = join(pieces).unwrap();
            assert_eq!(ending, Ending::Digest(digest));
            let sha256 = format!("{:x}", Sha256::digest(&content));
            assert_eq!(sha256_of(&file, |_| Ok(())).unwrap(), sha256);
            assert_eq!(cut(&content, Checksum::Sha256, &mut random).1, sha256);
        }
    }

    #[test]
    fn data_that_has_moved_fails_the_digest() {
        let content = [&[0; 16384][..], &[7; 100], &[0; 16384]].concat();
        let (mut pieces, _) = cut(&content, Checksum::Digest, &mut fastrand::Rng::with_seed(2));
        assert!(matches!(pieces[0].content, Some(Content::Hole(_))));
        pieces.swap(0, 1);
        assert!(matches!(join(pieces), Err(PieceError::Checksum)));
        let endless = Piece { content: Some(Content::Hole(u64::MAX)) };
        assert!(matches!(join(vec![endless]), Err(PieceError::TooLong(_))));
    }
}

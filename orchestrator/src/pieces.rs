//! A file on its way through the API: its data, its runs of zeros as counts, and last its checksum.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bulkhead_proto::Piece;
use bulkhead_proto::piece::Content;
use sha2::{Digest, Sha256};

pub const DATA_BYTES: usize = 64 << 10;
const MAX_ZEROS: u32 = 64 << 20;
static ZEROS: [u8; DATA_BYTES] = [0; _];

#[derive(Debug, thiserror::Error)]
pub enum PieceError {
    #[error("a piece is empty, or has more than 64 MiB of zeros")]
    Malformed,
    #[error("the image has more than the {0} bytes that it may")]
    TooLong(u64),
    #[error("the checksum does not match, so the image was damaged on its way")]
    Checksum,
    #[error("the image ended before its checksum")]
    CutShort,
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn hash_zeros(digest: &mut Sha256, len: u32) {
    (0..len as usize)
        .step_by(DATA_BYTES)
        .for_each(|done| digest.update(&ZEROS[..DATA_BYTES.min(len as usize - done)]));
}

pub struct Cutter<F> {
    send: F,
    digest: Sha256,
    zeros: u64,
    pub len: u64,
}

impl<F: FnMut(Piece) -> io::Result<()>> Cutter<F> {
    pub fn new(send: F) -> Self {
        Self { send, digest: Sha256::new(), zeros: 0, len: 0 }
    }

    fn send(&mut self, content: Content) -> io::Result<()> {
        (self.send)(Piece { content: Some(content) })
    }

    /// Leaves at most `kept` zeros unsent.
    fn send_zeros(&mut self, kept: u64) -> io::Result<()> {
        while self.zeros > kept {
            let len = self.zeros.min(MAX_ZEROS.into()) as u32;
            hash_zeros(&mut self.digest, len);
            self.zeros -= u64::from(len);
            self.send(Content::Zeros(len))?;
        }
        Ok(())
    }

    pub fn skip(&mut self, len: u64) -> io::Result<()> {
        (self.zeros, self.len) = (self.zeros + len, self.len + len);
        self.send_zeros(MAX_ZEROS.into())
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        for data in bytes.chunks(DATA_BYTES) {
            if ZEROS.starts_with(data) {
                self.skip(data.len() as u64)?;
                continue;
            }
            self.send_zeros(0)?;
            self.digest.update(data);
            self.len += data.len() as u64;
            self.send(Content::Data(data.into()))?;
        }
        Ok(())
    }

    /// Returns the checksum.
    pub fn finish(mut self) -> io::Result<String> {
        self.send_zeros(0)?;
        let sha256 = format!("{:x}", self.digest.finalize_reset());
        self.send(Content::Sha256(sha256.clone())).map(|()| sha256)
    }
}

/// Writes to an empty file, and leaves the zeros as holes.
pub struct Joiner<'a> {
    file: &'a File,
    most: u64,
    digest: Sha256,
    pub len: u64,
}

impl<'a> Joiner<'a> {
    pub fn new(file: &'a File, most: u64) -> Self {
        Self { file, most, digest: Sha256::new(), len: 0 }
    }

    /// Returns the checksum once the file is whole.
    pub fn push(&mut self, piece: Piece) -> Result<Option<String>, PieceError> {
        let (offset, content) = (self.len, piece.content.ok_or(PieceError::Malformed)?);
        self.len += match &content {
            Content::Data(data) => data.len() as u64,
            Content::Zeros(len @ ..=MAX_ZEROS) => (*len).into(),
            Content::Zeros(_) => return Err(PieceError::Malformed),
            Content::Sha256(_) => 0,
        };
        match content {
            _ if self.len > self.most => return Err(PieceError::TooLong(self.most)),
            Content::Data(data) => {
                self.digest.update(&data);
                self.file.write_all_at(&data, offset)?;
            }
            Content::Zeros(len) => hash_zeros(&mut self.digest, len),
            Content::Sha256(said)
                if said.eq_ignore_ascii_case(&format!("{:x}", self.digest.finalize_reset())) =>
            {
                return Ok(Some(self.file.set_len(self.len).map(|()| said)?));
            }
            Content::Sha256(_) => return Err(PieceError::Checksum),
        }
        Ok(None)
    }
}

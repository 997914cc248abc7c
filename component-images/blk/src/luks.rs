//! LUKS1 with `aes-xts-plain64`, alone or inside qcow2.
//!
//! The host locks only the stack and parts of the window in memory. So no key or passphrase may be
//! on the heap, or in a variable of an `async` function, which is on the heap too.

use alloc::format;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use aes::cipher::KeyInit;
use aes::{Aes128, Aes256};
use bulkhead_abi::blk::{Format, Key, MAX_KEY_BYTES, MAX_PASSPHRASE_BYTES, SECTOR_BYTES};
use pbkdf2::pbkdf2_hmac;
use sha2::{Digest, Sha256, Sha512};
use xts_mode::{Xts128, get_tweak_default};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::error::{Error, Result, ensure};
use crate::host::Host;

const SECTOR: usize = SECTOR_BYTES as usize;
const MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
const ACTIVE: u32 = 0x00ac_71f3;
const INACTIVE: u32 = 0xdead;
const STRIPES: usize = 4000;

// The parameters of a new header.
pub const HEADER_BYTES: usize = 2 << 20;
const KEY_BYTES: usize = 64;
const ITERATIONS: u32 = 600_000;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    state: U32,
    iterations: U32,
    salt: [u8; 32],
    sector: U32,
    stripes: U32,
}

/// A LUKS1 header, as it is in the file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    magic: [u8; 6],
    version: U16,
    cipher: [u8; 32],
    mode: [u8; 32],
    hash: [u8; 32],
    payload_sector: U32,
    key_bytes: U32,
    digest: [u8; 20],
    digest_salt: [u8; 32],
    digest_iterations: U32,
    uuid: [u8; 40],
    slots: [Slot; 8],
}

/// Whether the cipher encrypts or decrypts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Encrypt,
    Decrypt,
}

/// AES-XTS with a key of either length.
#[expect(clippy::large_enum_variant, reason = "a box would put the key on the heap")]
pub(crate) enum Cipher {
    Short(Xts128<Aes128>),
    Long(Xts128<Aes256>),
}

impl Cipher {
    /// The cipher for a key that an image job has found.
    pub fn of(key: &Key, key_bytes: u8) -> Option<Self> {
        let bytes: [u8; MAX_KEY_BYTES] = transmute!(key.each_ref().map(|word| word.load(Relaxed)));
        Self::new(&bytes[..key_bytes.into()])
    }

    /// Makes the cipher for a key. Returns `None` unless the key has 32 or 64 bytes.
    pub fn new(key: &[u8]) -> Option<Self> {
        let (data, tweak) = key.split_at(key.len() / 2);
        let short = || {
            Some(Xts128::new(
                Aes128::new_from_slice(data).ok()?,
                Aes128::new_from_slice(tweak).ok()?,
            ))
        };
        let long = || {
            Some(Xts128::new(
                Aes256::new_from_slice(data).ok()?,
                Aes256::new_from_slice(tweak).ok()?,
            ))
        };
        short().map(Self::Short).or_else(|| long().map(Self::Long))
    }

    fn apply(&self, way: Way, offset: u64, bytes: &mut [u8]) {
        let first = (offset / SECTOR_BYTES).into();
        let tweak = get_tweak_default;
        match (self, way) {
            (Self::Short(xts), Way::Encrypt) => xts.encrypt_area(bytes, SECTOR, first, tweak),
            (Self::Short(xts), Way::Decrypt) => xts.decrypt_area(bytes, SECTOR, first, tweak),
            (Self::Long(xts), Way::Encrypt) => xts.encrypt_area(bytes, SECTOR, first, tweak),
            (Self::Long(xts), Way::Decrypt) => xts.decrypt_area(bytes, SECTOR, first, tweak),
        }
    }

    /// Encrypts or decrypts whole sectors in the scratch.
    pub fn apply_in(&self, host: &Host, way: Way, offset: u64, at: usize, len: usize) {
        let mut sector = [0; SECTOR];
        for done in (0..len).step_by(SECTOR) {
            host.peek(at + done, &mut sector);
            self.apply(way, offset + done as u64, &mut sector);
            host.poke(at + done, &sector);
        }
    }
}

struct Hash {
    derive: fn(&[u8], &[u8], u32, &mut [u8]),
    diffuse: fn(&mut [u8]),
}

const SHA256: Hash = Hash { derive: pbkdf2_hmac::<Sha256>, diffuse: diffuse::<Sha256> };
const SHA512: Hash = Hash { derive: pbkdf2_hmac::<Sha512>, diffuse: diffuse::<Sha512> };

fn diffuse<D: Digest>(bytes: &mut [u8]) {
    for (index, piece) in (0u32..).zip(bytes.chunks_mut(<D as Digest>::output_size())) {
        let digest = D::new().chain_update(index.to_be_bytes()).chain_update(&piece).finalize();
        piece.copy_from_slice(&digest[..piece.len()]);
    }
}

impl Hash {
    /// Merges one sector of a key slot's stripes into `key`. LUKS spreads a key over stripes, so that wiping any part
    /// of them destroys the key.
    fn merge(&self, key: &mut [u8], sector_index: usize, sector: &[u8; SECTOR]) {
        for (index, stripe) in sector.chunks(key.len()).enumerate() {
            if sector_index > 0 || index > 0 {
                (self.diffuse)(key);
            }
            key.iter_mut().zip(stripe).for_each(|(to, from)| *to ^= from);
        }
    }

    fn open_slot(&self, slot: &Slot, passphrase: &[u8], key_bytes: usize) -> Cipher {
        let key = &mut [0; MAX_KEY_BYTES][..key_bytes];
        (self.derive)(passphrase, &slot.salt, slot.iterations.get(), key);
        Cipher::new(key).expect("the key's length has been checked")
    }

    fn digest(&self, header: &Header, key: &[u8]) -> [u8; 20] {
        let mut digest = [0; 20];
        (self.derive)(key, &header.digest_salt, header.digest_iterations.get(), &mut digest);
        digest
    }
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).split('\0').take(1).collect()
}

impl Header {
    pub async fn read(host: &Host, layer: usize, offset: u64) -> Result<Self> {
        let mut header = Self::new_zeroed();
        header.as_mut_bytes().copy_from_slice(&host.read(layer, offset, size_of::<Self>()).await?);
        ensure(header.magic == MAGIC, Error::NotOfFormat(Format::Luks))?;
        ensure(header.version == 1, Error::Unsupported("LUKS2 (see `cryptsetup convert`)"))?;
        let cipher = format!("{}-{}", text(&header.cipher), text(&header.mode));
        ensure(cipher == "aes-xts-plain64", Error::Unknown("cipher", cipher))?;
        let is_usual = matches!(header.key_bytes.get(), 32 | 64);
        ensure(is_usual, Error::Unsupported("a key of neither 256 nor 512 bits")).map(|()| header)
    }

    pub fn payload(&self) -> u64 {
        u64::from(self.payload_sector) * SECTOR_BYTES
    }

    /// Tries the passphrase on each key slot, stores the layer's key in the page, and returns the key's length. The
    /// header and its slots are the `len` bytes at `offset`. The passphrase is at the start of the scratch.
    pub async fn unlock(
        &self,
        host: &Host,
        layer: usize,
        (offset, len): (u64, u64),
        passphrase_bytes: usize,
    ) -> Result<u8> {
        ensure(passphrase_bytes > 0, Error::NoKey)?;
        let hash = match text(&self.hash).as_str() {
            "sha256" => SHA256,
            "sha512" => SHA512,
            other => return Err(Error::Unknown("hash", other.into())),
        };
        let key_bytes = self.key_bytes.get() as usize;
        for slot in self.slots.iter().filter(|slot| slot.state == ACTIVE) {
            let start = u64::from(slot.sector) * SECTOR_BYTES;
            let bytes = key_bytes * STRIPES;
            let is_sound = slot.stripes == STRIPES as u32 && start + bytes as u64 <= len;
            ensure(is_sound, Error::Damaged("a key slot lies outside the LUKS header"))?;
            let stripes = host.read(layer, offset + start, bytes).await?;
            if self.try_slot(host, &hash, (slot, &stripes), passphrase_bytes, layer) {
                return Ok(key_bytes as u8);
            }
        }
        let mut last = [0];
        host.peek(passphrase_bytes - 1, &mut last);
        Err(if last == *b"\n" { Error::WrongKeyWithBreak } else { Error::WrongKey })
    }

    fn try_slot(
        &self,
        host: &Host,
        hash: &Hash,
        (slot, stripes): (&Slot, &[u8]),
        passphrase_bytes: usize,
        layer: usize,
    ) -> bool {
        let key_bytes = self.key_bytes.get() as usize;
        let passphrase = &mut [0; MAX_PASSPHRASE_BYTES][..passphrase_bytes];
        host.peek(0, passphrase);
        let cipher = hash.open_slot(slot, passphrase, key_bytes);
        let mut key = [0; MAX_KEY_BYTES];
        for (index, mut sector) in stripes.as_chunks().0.iter().copied().enumerate() {
            cipher.apply(Way::Decrypt, (index * SECTOR) as u64, &mut sector);
            hash.merge(&mut key[..key_bytes], index, &sector);
        }
        let is_right = hash.digest(self, &key[..key_bytes]) == self.digest;
        if is_right {
            for (word, bytes) in host.page.layers.key(layer).iter().zip(key.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
        }
        is_right
    }
}

/// Makes a LUKS header of [`HEADER_BYTES`] with a new random key, which the passphrase unlocks.
pub fn create<E>(
    passphrase: &[u8],
    mut randomize: impl FnMut(&mut [u8]) -> core::result::Result<(), E>,
) -> core::result::Result<Vec<u8>, E> {
    const FIRST_SLOT_SECTOR: usize = 8;
    const SLOT_SECTORS: usize = (KEY_BYTES * STRIPES / SECTOR).next_multiple_of(8);
    let mut header = Header::new_zeroed();
    let mut bytes = vec![0; HEADER_BYTES];
    let mut id = [0; 16];
    let stripes = &mut bytes[FIRST_SLOT_SECTOR * SECTOR..][..KEY_BYTES * STRIPES];
    for random in [&mut header.digest_salt[..], &mut header.slots[0].salt, &mut id] {
        randomize(random)?;
    }
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    let id = format!("{:032x}", u128::from_be_bytes(id));
    let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &id[part]).join("-");
    for (field, value) in [
        (&mut header.cipher[..], "aes"),
        (&mut header.mode, "xts-plain64"),
        (&mut header.hash, "sha256"),
        (&mut header.uuid, &uuid),
    ] {
        field[..value.len()].copy_from_slice(value.as_bytes());
    }
    (header.magic, header.version, header.key_bytes) = (MAGIC, 1.into(), (KEY_BYTES as u32).into());
    header.payload_sector.set((HEADER_BYTES / SECTOR) as u32);
    for (slot, sector) in header.slots.iter_mut().zip((FIRST_SLOT_SECTOR..).step_by(SLOT_SECTORS)) {
        [slot.state, slot.sector, slot.stripes] =
            [INACTIVE, sector as u32, STRIPES as u32].map(U32::new);
    }
    [header.slots[0].state, header.slots[0].iterations, header.digest_iterations] =
        [ACTIVE, ITERATIONS, ITERATIONS / 8].map(U32::new);
    // The key is made by merging random stripes. Each sector of stripes is encrypted before it reaches the heap.
    let cipher = SHA256.open_slot(&header.slots[0], passphrase, KEY_BYTES);
    let mut key = [0; KEY_BYTES];
    let mut sector = [0; SECTOR];
    for (index, encrypted) in stripes.chunks_mut(SECTOR).enumerate() {
        randomize(&mut sector)?;
        SHA256.merge(&mut key, index, &sector);
        cipher.apply(Way::Encrypt, (index * SECTOR) as u64, &mut sector);
        encrypted.copy_from_slice(&sector);
    }
    header.digest = SHA256.digest(&header, &key);
    bytes[..size_of::<Header>()].copy_from_slice(header.as_bytes());
    Ok(bytes)
}

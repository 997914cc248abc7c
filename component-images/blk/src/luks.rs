//! LUKS1 with `aes-xts-plain64`, alone or inside qcow2.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;

use aes::cipher::KeyInit;
use aes::{Aes128, Aes256};
use bulkhead_abi::disk::{Format, SECTOR_BYTES};
use pbkdf2::pbkdf2_hmac;
use sha2::{Digest, Sha256, Sha512};
use xts_mode::{Xts128, get_tweak_default};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::{Error, Result, ensure};
use crate::host::Host;

const SECTOR: usize = SECTOR_BYTES as usize;
const MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
const ACTIVE: u32 = 0x00ac_71f3;
const INACTIVE: u32 = 0xdead;
const STRIPES: usize = 4000;

// Of a new header.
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Encrypt,
    Decrypt,
}

pub(crate) enum Cipher {
    Short(Box<Xts128<Aes128>>),
    Long(Box<Xts128<Aes256>>),
}

impl Cipher {
    /// None unless the key has 32 or 64 bytes.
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
        short().map(|xts| Self::Short(xts.into())).or_else(|| Some(Self::Long(long()?.into())))
    }

    fn apply(&self, way: Way, offset: u64, bytes: &mut [u8]) {
        let (first, tweak) = ((offset / SECTOR_BYTES).into(), get_tweak_default);
        match (self, way) {
            (Self::Short(xts), Way::Encrypt) => xts.encrypt_area(bytes, SECTOR, first, tweak),
            (Self::Short(xts), Way::Decrypt) => xts.decrypt_area(bytes, SECTOR, first, tweak),
            (Self::Long(xts), Way::Encrypt) => xts.encrypt_area(bytes, SECTOR, first, tweak),
            (Self::Long(xts), Way::Decrypt) => xts.decrypt_area(bytes, SECTOR, first, tweak),
        }
    }

    /// To whole sectors in the scratch.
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
    /// A key is spread over stripes so that wiping any part of them destroys it.
    fn merge(&self, stripes: &[u8], key_bytes: usize) -> Vec<u8> {
        let mut key = vec![0; key_bytes];
        for (index, stripe) in stripes.chunks(key_bytes).enumerate() {
            if index > 0 {
                (self.diffuse)(&mut key);
            }
            key.iter_mut().zip(stripe).for_each(|(to, from)| *to ^= from);
        }
        key
    }

    fn open_slot(&self, slot: &Slot, passphrase: &[u8], key_bytes: usize) -> Cipher {
        let mut key = vec![0; key_bytes];
        (self.derive)(passphrase, &slot.salt, slot.iterations.get(), &mut key);
        Cipher::new(&key).expect("the key's length has been checked")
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

    /// The header and its slots are the `len` bytes at `offset`. Returns the volume's key.
    pub async fn unlock(
        &self,
        host: &Host,
        layer: usize,
        (offset, len): (u64, u64),
        passphrase: &[u8],
    ) -> Result<Vec<u8>> {
        ensure(!passphrase.is_empty(), Error::NoKey)?;
        let hash = match text(&self.hash).as_str() {
            "sha256" => SHA256,
            "sha512" => SHA512,
            other => return Err(Error::Unknown("hash", other.into())),
        };
        let key_bytes = self.key_bytes.get() as usize;
        for slot in self.slots.iter().filter(|slot| slot.state == ACTIVE) {
            let (start, bytes) = (u64::from(slot.sector) * SECTOR_BYTES, key_bytes * STRIPES);
            let is_sound = slot.stripes == STRIPES as u32 && start + bytes as u64 <= len;
            ensure(is_sound, Error::Damaged("a key slot lies outside the LUKS header"))?;
            let mut stripes = host.read(layer, offset + start, bytes).await?;
            hash.open_slot(slot, passphrase, key_bytes).apply(Way::Decrypt, 0, &mut stripes);
            let key = hash.merge(&stripes, key_bytes);
            if hash.digest(self, &key) == self.digest {
                return Ok(key);
            }
        }
        Err(if passphrase.ends_with(b"\n") { Error::WrongKeyWithBreak } else { Error::WrongKey })
    }
}

/// A header of [`HEADER_BYTES`] for a new key, which this passphrase opens.
pub fn create<E>(
    passphrase: &[u8],
    mut randomize: impl FnMut(&mut [u8]) -> core::result::Result<(), E>,
) -> core::result::Result<Vec<u8>, E> {
    const FIRST_SLOT_SECTOR: usize = 8;
    const SLOT_SECTORS: usize = (KEY_BYTES * STRIPES / SECTOR).next_multiple_of(8);
    let (mut header, mut bytes, mut id) = (Header::new_zeroed(), vec![0; HEADER_BYTES], [0; 16]);
    let stripes = &mut bytes[FIRST_SLOT_SECTOR * SECTOR..][..KEY_BYTES * STRIPES];
    for random in [&mut *stripes, &mut header.digest_salt, &mut header.slots[0].salt, &mut id] {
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
    // Random stripes merge into a random key.
    header.digest = SHA256.digest(&header, &SHA256.merge(stripes, KEY_BYTES));
    SHA256.open_slot(&header.slots[0], passphrase, KEY_BYTES).apply(Way::Encrypt, 0, stripes);
    bytes[..size_of::<Header>()].copy_from_slice(header.as_bytes());
    Ok(bytes)
}

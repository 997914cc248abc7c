//! Reading and writing a device's config space, and what a frontend has cached of it.

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher;
use zerocopy::IntoBytes;

use super::device::Device;

/// Cloud Hypervisor before 51 adds this to the offset of each read, since that is where virtio-mmio has the
/// config space. No device's space is that long.
const MMIO_OFFSET: u32 = 0x100;

/// What is known of a frontend's copy of the config space.
///
/// A frontend reads the space when it makes its device, and not when it reconnects. So this is also kept in the
/// ledger's file, which it brings back.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct CachedConfig {
    /// The [`digest`] of the space when it was last read.
    pub digest: Option<u64>,
    /// The value of the [`Device::writable_byte`].
    pub writable_byte: Option<u8>,
}

impl CachedConfig {
    /// Fills in what is unknown from an older record.
    pub fn or(self, older: Self) -> Self {
        Self {
            digest: self.digest.or(older.digest),
            writable_byte: self.writable_byte.or(older.writable_byte),
        }
    }

    pub fn is_stale(self, device: &Device) -> bool {
        self.digest != Some(digest(device))
    }

    /// Returns the body of the answer to `GET_CONFIG`. A frontend asks for the config space at the size that it
    /// knows, so any bytes beyond the device's own are zeros. `is_new_device` says that no driver can have seen
    /// or changed the space yet.
    pub fn read(
        &mut self,
        device: &Device,
        offset: u32,
        size: u32,
        is_new_device: bool,
    ) -> Vec<u8> {
        self.digest = Some(digest(device));
        let mut space = device.config_space.clone();
        if let Some(byte) = device.writable_byte.and_then(|at| space.get_mut(at)) {
            self.writable_byte = self.writable_byte.or(is_new_device.then_some(*byte));
            *byte = self.writable_byte.unwrap_or(*byte);
        }
        let skipped = offset.checked_sub(MMIO_OFFSET).unwrap_or(offset);
        let mut body = [offset, size, 0].as_bytes().to_vec();
        let content = space.into_iter().skip(skipped as usize).chain(std::iter::repeat(0));
        body.extend(content.take(size as usize));
        body
    }

    /// Applies `SET_CONFIG`, and returns whether it has set the writable byte. Writes to any other are ignored.
    pub fn write(&mut self, device: &Device, offset: u32, bytes: &[u8]) -> bool {
        let written =
            device.writable_byte.and_then(|at| bytes.get(at.checked_sub(offset as usize)?));
        self.writable_byte = written.copied().or(self.writable_byte);
        written.is_some()
    }

    /// The two words in the ledger's file. Zero means unknown.
    pub fn encode(self) -> [u64; 2] {
        [self.digest.unwrap_or(0), self.writable_byte.map_or(0, |byte| u64::from(byte) + 1)]
    }

    pub fn decode([digest, byte]: [u64; 2]) -> Self {
        Self {
            digest: (digest != 0).then_some(digest),
            writable_byte: byte.checked_sub(1).map(|byte| byte as u8),
        }
    }
}

/// A nonzero hash of the config space as the device offers it.
fn digest(device: &Device) -> u64 {
    SipHasher::new().hash(&device.config_space) | 1
}

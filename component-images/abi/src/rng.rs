//! How the `rng` service answers a request for random bytes.
//!
//! Each generation is configured with a seed: its [`crate::Settings`] are random bytes from the
//! host.

use core::sync::atomic::AtomicU64;

use zerocopy::FromBytes;

use crate::command::OP_ALIVE;
use crate::limits::{MAX_IN_FLIGHT, slot_of};
use crate::memory::AllAtomic;
use crate::window::Page;

pub const SERVICE: &str = "rng";

/// The one operation: complete the request with the first `len` bytes of its buffer in the page.
pub const OP_FILL: u8 = OP_ALIVE + 1;

/// A longer request gets only this many bytes, which virtio allows.
pub const MAX_FILL_BYTES: usize = 256;

/// An entropy source's part of the window: a buffer for each request.
#[derive(FromBytes)]
#[repr(C)]
pub struct RngPage([[AtomicU64; MAX_FILL_BYTES / 8]; MAX_IN_FLIGHT]);

#[allow(unsafe_code)]
// SAFETY: it is built from atomic integers alone.
unsafe impl AllAtomic for RngPage {}

impl Page for RngPage {
    const SERVICE: &'static str = SERVICE;
}

impl RngPage {
    pub fn buffer(&self, request: u64) -> &[AtomicU64] {
        &self.0[slot_of(request) % MAX_IN_FLIGHT]
    }
}

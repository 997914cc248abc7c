//! The virtio-rng service: it fills each request from ChaCha20, keyed by the host for each
//! generation.
#![no_std]

use bulkhead_abi::rng::{MAX_FILL_BYTES, OP_FILL, RngPage};
use bulkhead_abi::{Call, Command, HostError, Request, Settings, store_bytes};
use bulkhead_runtime::Service;
use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

/// The component of an entropy source.
pub struct Entropy {
    page: &'static RngPage,
    /// `None` until a generation is configured. The snapshot thus holds no generator, and no two generations share a
    /// state.
    generator: Option<ChaCha20Rng>,
}

impl Entropy {
    pub fn new(page: &'static RngPage) -> Self {
        Self { page, generator: None }
    }
}

impl Service for Entropy {
    fn configure(&mut self, seed: Settings) {
        self.generator = seed.first_chunk().copied().map(ChaCha20Rng::from_seed);
    }

    fn request(&mut self, request: &Request) -> Command {
        let mut bytes = [0; MAX_FILL_BYTES];
        let bytes = &mut bytes[..MAX_FILL_BYTES.min(request.writable as usize)];
        self.generator.as_mut().expect("the tender sent a seed").fill_bytes(bytes);
        store_bytes(self.page.buffer(request.id), bytes);
        let len = bytes.len() as u32;
        Command {
            call: Call { op: OP_FILL, request: request.id, len, ..Call::default() },
            ..Command::default()
        }
    }

    fn outcome(&mut self, _: Call, _: Result<(), HostError>) -> Command {
        unreachable!("an entropy source makes no host call")
    }
}

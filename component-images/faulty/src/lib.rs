//! Services with a defect, and what the tests must know to trigger each.
#![no_std]

use bulkhead_abi::{Call, Command, HostError, Request, Settings};
use bulkhead_blk::Blk;
use bulkhead_runtime::Service;

/// The `picky` image panics on a request for this offset.
pub const CRASHING_OFFSET: u64 = 100 << 12;
/// The `picky` image spins for ever on a request for this offset.
pub const HANGING_OFFSET: u64 = 101 << 12;
/// The `picky` image reaches beyond its grant on a request for this offset.
pub const OVERREACHING_OFFSET: u64 = 102 << 12;

/// The `sluggish` image is slow with a request for this offset.
pub const COSTLY_OFFSET: u64 = 103 << 12;

/// At a request for this offset, the `sluggish` image decides to sleep, and does so only after it has been woken.
pub const DROWSY_OFFSET: u64 = 104 << 12;

/// The number of attacks in the `hostile` disk image, which picks one by a request's sector.
pub const ATTACKS: u64 = 20;

/// The number of attacks in the `unruly` switch image, which picks one by a frame's first payload byte.
pub const SWITCH_ATTACKS: u64 = 11;

/// A raw disk service with a defect: a function that may alter the command for each request, or fail in any way.
pub struct Faulty<F> {
    blk: Blk,
    defect: F,
}

impl<F: FnMut(&Request, &mut Command)> Faulty<F> {
    pub fn new(defect: F) -> Self {
        Self { blk: Blk::default(), defect }
    }
}

impl<F: FnMut(&Request, &mut Command)> Service for Faulty<F> {
    fn configure(&mut self, settings: Settings) {
        self.blk.configure(settings);
    }

    fn request(&mut self, request: &Request) -> Command {
        let mut command = self.blk.request(request);
        (self.defect)(request, &mut command);
        command
    }

    fn outcome(&mut self, call: Call, result: Result<(), HostError>) -> Command {
        self.blk.outcome(call, result)
    }
}

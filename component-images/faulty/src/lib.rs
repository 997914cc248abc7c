//! Services with a defect, and what the tests must know to trigger each.
#![no_std]

use bulkhead_abi::{Call, Command, HostError, Request, Settings};
use bulkhead_blk::Blk;
use bulkhead_runtime::Service;

/// The `picky` image panics on a request for this offset,
pub const CRASHING_OFFSET: u64 = 100 << 12;
/// spins for ever on this one,
pub const HANGING_OFFSET: u64 = 101 << 12;
/// and reaches beyond its grant on this one.
pub const OVERREACHING_OFFSET: u64 = 102 << 12;

/// The `sluggish` image is slow with a request for this offset.
pub const COSTLY_OFFSET: u64 = 103 << 12;

/// The `hostile` image knows this many attacks, and picks one by a request's sector.
pub const ATTACKS: u64 = 20;

/// The `unruly` switch knows this many.
pub const SWITCH_ATTACKS: u64 = 11;

/// Passes the command for each request through a defect.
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

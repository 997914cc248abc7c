//! Injects real faults on request. Nothing here tells the tender: its detectors must notice.

use alloc::vec::Vec;
use core::hint::{black_box, spin_loop};

use bulkhead_abi::Chaos;

use crate::Service;
use crate::machine::flip_bit;

const LEAK_PER_EVENT: usize = 64 << 10;

/// The faults that are waiting to strike.
#[derive(Default)]
pub struct FaultInjector {
    armed: Option<Chaos>,
    leaking: bool,
}

impl FaultInjector {
    pub fn arm(&mut self, fault: Chaos, seed: u64, service: &mut dyn Service) {
        match fault {
            Chaos::Crash | Chaos::Hang | Chaos::Drop => self.armed = Some(fault),
            Chaos::PanicKernel => {}
            Chaos::Leak => self.leaking = true,
            Chaos::BitFlip => flip_bit(service, seed),
        }
    }

    /// Causes the armed fault, if any. Returns whether the event is to be dropped.
    pub fn swallows_event(&mut self) -> bool {
        if self.leaking {
            black_box(Vec::<u8>::with_capacity(LEAK_PER_EVENT)).leak();
        }
        match self.armed.take() {
            Some(Chaos::Crash) => panic!("injected crash"),
            Some(Chaos::Hang) => loop {
                spin_loop();
            },
            armed => armed.is_some(),
        }
    }
}

//! A switch's record of the delivery that is under way, which its successor reads.

use bulkhead_host::tap::WriteReceipt;
use bulkhead_recovery::forwarding::{self, Medium};
use zerocopy::FromBytes;

use super::{BackendState, Word};

/// It has cache lines of its own, since it is written for every frame.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Forwarding {
    pub receipt: WriteReceipt,
    origin: Word,
    attempt: Word,
}

impl BackendState {
    #[inline]
    fn forwarding_word(&self, word: forwarding::Word) -> Option<&Word> {
        match word {
            forwarding::Word::Origin => Some(&self.forwarding.origin),
            forwarding::Word::Attempt => Some(&self.forwarding.attempt),
            forwarding::Word::Progress { port, queue } => {
                self.ports.get(usize::from(port))?.progress.get(usize::from(queue))
            }
        }
    }
}

impl Medium for BackendState {
    #[inline]
    fn load(&self, word: forwarding::Word) -> u64 {
        self.forwarding_word(word).map_or(0, Word::get)
    }

    #[inline]
    fn store(&self, word: forwarding::Word, value: u64) {
        if let Some(word) = self.forwarding_word(word) {
            word.set(value);
        }
    }

    fn clear_receipt(&self) {
        self.forwarding.receipt.clear();
    }

    fn is_signed(&self) -> bool {
        self.forwarding.receipt.is_signed()
    }
}

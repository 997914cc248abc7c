//! Each port's part of the shared state.

use std::ops::Deref;
use std::rc::Rc;

use bulkhead_abi::RECORDS_PER_PORT;
use bulkhead_abi::net::Discard;
use bulkhead_host::ipc::receipt::Receipt;
use bulkhead_recovery::forwarding::{self, Attempt};
use strum::VariantArray;
use zerocopy::FromBytes;

use super::measures::PortMeasures;
use super::{SharedState, Text, Word};
use crate::services::net::Delivery;
use crate::vhost_user::MAX_QUEUES;

#[derive(FromBytes)]
#[repr(C)]
pub struct Traffic {
    pub frames: Word,
    pub bytes: Word,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct PortState {
    /// The port that the rest is about.
    pub id: Word,
    pub connected: Word,
    /// While it is connected: whether a queue runs.
    pub driven: Word,
    /// How many frontends it has had.
    pub accepted: Word,
    pub receipts: [Receipt; 2],
    pub sent: Traffic,
    pub received: Traffic,
    /// Of the frames that it sent. There is room for reasons to come.
    discarded: [Word; 16],
    /// The frames for it that were dropped.
    pub no_room: Word,
    pub unfit: Word,
    pub down: Word,
    pub measures: PortMeasures,
    pub journal: [Word; RECORDS_PER_PORT],
    /// By queue: how far a tender that died got with a frame that this port sent.
    pub(super) progress: [Word; MAX_QUEUES],
}

const _: () = assert!(Discard::VARIANTS.len() < 16);

impl Traffic {
    fn count(&self, bytes: usize) {
        self.frames.add(1);
        self.bytes.add(bytes as u64);
    }
}

impl PortState {
    /// Clears what an earlier port of the same number has left.
    pub fn claim(&self, id: u64) {
        if self.id.get() != id {
            let traffic =
                [&self.sent, &self.received].map(|traffic| [&traffic.frames, &traffic.bytes]);
            let rest = [&self.connected, &self.accepted, &self.no_room, &self.unfit, &self.down];
            let words = traffic
                .into_iter()
                .flatten()
                .chain(rest)
                .chain(&self.discarded)
                .chain([&self.measures.readable_bytes, &self.measures.written_bytes])
                .chain(self.measures.latency.words())
                .chain(&self.journal)
                .chain(&self.progress);
            words.for_each(|word| word.set(0u8));
            self.id.set(id);
        }
    }

    pub fn discarded(&self, reason: Discard) -> &Word {
        &self.discarded[reason as usize]
    }

    pub fn count_sent(&self, bytes: usize, discard: u8) {
        match Discard::from_repr(discard) {
            Some(reason) => self.discarded(reason).add(1),
            None => self.sent.count(bytes),
        }
    }

    pub fn count_delivery(&self, delivery: Delivery, bytes: usize) {
        match delivery {
            Delivery::Done => self.received.count(bytes),
            Delivery::NoRoom => self.no_room.add(1),
            Delivery::Unfit => self.unfit.add(1),
            Delivery::Down => self.down.add(1),
        }
    }
}

/// A tender's handle on one port's part.
#[derive(Clone)]
pub struct PortStateRef {
    pub shared: Rc<SharedState>,
    pub number: u16,
}

impl Deref for PortStateRef {
    type Target = PortState;

    fn deref(&self) -> &PortState {
        &self.shared.ports[usize::from(self.number)]
    }
}

impl PortStateRef {
    /// Records a delivery to this port, right before it takes effect.
    #[inline]
    pub fn announce(&self, attempt: Attempt) {
        forwarding::announce(&**self.shared, attempt);
    }

    pub fn report_error(&self, error: &(dyn std::error::Error + 'static)) {
        self.shared.port_in_error.set(self.id.get());
        self.shared.port_errors.push(&Text::new(&bulkhead_host::describe(error)));
        self.shared.announce();
    }

    /// A request that could not even be read.
    pub fn reject(&self, defect: &(dyn std::error::Error + 'static)) {
        self.shared.rejected.add(1);
        self.discarded(Discard::Malformed).add(1);
        self.report_error(defect);
    }
}

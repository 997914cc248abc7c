//! Each port's part of the shared state.

use std::error::Error;
use std::ops::Deref;
use std::rc::Rc;

use bulkhead_host::ipc::receipt::Receipt;
use zerocopy::FromBytes;

use super::SharedState;
use super::measures::PortMeasures;
use super::word::Word;

/// One port's connection and counters.
#[derive(FromBytes)]
#[repr(C)]
pub struct PortState {
    /// The id of the port that the other fields describe.
    pub id: Word,
    pub connected: Word,
    /// Whether the guest's driver has started a queue. Valid only while the port is connected.
    pub driven: Word,
    /// How many frontends the port has had.
    pub accepted: Word,
    /// How many of its descriptor chains could not be read.
    pub malformed: Word,
    /// The kernel's record of whether the last vhost-user message was consumed, and its answer sent.
    pub receipts: [Receipt; 2],
    pub measures: PortMeasures,
}

impl PortState {
    /// Clears what an earlier port of the same number has left.
    pub fn claim(&self, id: u64) {
        if self.id.get() != id {
            let measures = &self.measures;
            let counts = [
                &self.connected,
                &self.accepted,
                &self.malformed,
                &measures.readable_bytes,
                &measures.written_bytes,
            ];
            for word in counts.into_iter().chain(measures.latency.words()) {
                word.set(0u8);
            }
            self.id.set(id);
        }
    }
}

/// A tender's handle on one port's [`PortState`].
#[derive(Clone)]
pub struct PortStateRef {
    pub shared: Rc<SharedState>,
    pub number: u16,
}

impl Deref for PortStateRef {
    type Target = PortState;

    #[inline]
    fn deref(&self) -> &PortState {
        &self.shared.ports[usize::from(self.number)]
    }
}

impl PortStateRef {
    /// Shows an error of the port's in the status.
    pub fn report_error(&self, error: &(dyn Error + 'static)) {
        self.shared.port_in_error.set(self.id.get());
        self.shared.port_errors.say(&bulkhead_host::describe(error));
        self.shared.announce();
    }

    /// Counts and reports a request that could not even be read.
    pub fn reject(&self, defect: &(dyn Error + 'static)) {
        self.shared.rejected.add(1);
        self.malformed.add(1);
        self.report_error(defect);
    }
}

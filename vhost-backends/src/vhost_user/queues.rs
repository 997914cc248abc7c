//! The mappings and running queues that a session calls for.

use std::rc::Rc;

use bulkhead_host::ipc::signaller::Signaller;
use bulkhead_recovery::takeover::Fenced;

use super::chain::Chain;
use super::device::Device;
use super::dirty_log::DirtyLog;
use super::error::PortError;
use super::ledger_file::LedgerFile;
use super::memory::TenantMemory;
use super::poller::{Poller, Source};
use super::queue::{Popped, Queue};
use super::session::Session;
use super::vring::{RingLog, RingSpans, Vring};
use crate::shared::state::PortStateRef;

/// A request that has been taken from a queue, and is in its ledger.
pub struct Taken {
    pub queue: u16,
    pub head: u16,
    pub chain: Chain,
}

/// The memory and the running queues of one port.
pub struct Queues {
    device: Rc<Device>,
    state: PortStateRef,
    poller: Poller,
    signaller: Option<Rc<Signaller>>,
    memory: Rc<TenantMemory>,
    ledger_file: Option<Rc<LedgerFile>>,
    log: Option<Rc<DirtyLog>>,
    /// Whether queues may start. See [`Device::starts_inactive`].
    pub is_active: bool,
    queues: Vec<Option<Queue>>,
    next_queue: usize,
}

impl Queues {
    pub fn new(
        device: Rc<Device>,
        state: PortStateRef,
        poller: Poller,
        signaller: Option<Rc<Signaller>>,
    ) -> Self {
        Self {
            is_active: !device.starts_inactive,
            device,
            state,
            poller,
            signaller,
            memory: Rc::default(),
            ledger_file: None,
            log: None,
            queues: Vec::new(),
            next_queue: 0,
        }
    }

    /// Drops the mappings and the queues. No chain may be in flight.
    pub fn clear(&mut self) {
        self.memory = Rc::default();
        self.ledger_file = None;
        self.log = None;
        self.queues = Vec::new();
        self.state.driven.set(false);
    }

    /// Maps the session's memory, and starts or updates its queues. No ring is touched before the fence is
    /// passed. The session and its ledger's file each learn what the other knows of the config space.
    pub fn sync_with(
        &mut self,
        session: &mut Session,
        fenced: Option<Fenced>,
    ) -> Result<(), PortError> {
        if !self.memory.matches(session.memory.regions()) {
            self.memory = Rc::new(self.memory.changed_to(session.memory.regions())?);
        }
        let ledger_file =
            match self.ledger_file.take().filter(|open| *open.file() == session.ledger) {
                Some(open) => open,
                None => Rc::new(LedgerFile::open(&session.ledger, self.device.identity)?),
            };
        session.config = session.config.or(ledger_file.config());
        ledger_file.set_config(session.config);
        self.ledger_file = Some(Rc::clone(&ledger_file));
        self.log = match (session.dirty_log(), self.log.clone()) {
            (Some(spec), Some(log)) if log.is_of(spec) => Some(log),
            (spec, _) => spec.map(DirtyLog::map).transpose()?.map(Rc::new),
        };
        let Some(fenced) = fenced else { return Ok(()) };

        // When QEMU starts a device in the middle of a migration, it sends the log only after the rings.
        let may_start = self.is_active && (self.log.is_some() || !session.is_migrating());
        self.queues.resize_with(session.rings.len(), || None);
        for (index, slot) in self.queues.iter_mut().enumerate() {
            let ring = session.rings[index].clone();
            let Some(kick) = &ring.kick else { continue };
            // Do not start a disabled ring. Starting writes to the tenant's memory, which the VMM may be
            // copying.
            if slot.is_none() && !(may_start && session.is_enabled(&ring)) {
                continue;
            }
            // A running ring may lie outside the memory until the next message adds a region. Until then no new
            // chain is taken from it.
            let spans = RingSpans::find(&self.memory, ring.geometry);
            let is_mapped = spans.is_some();
            let log = self.log.clone().map(|log| RingLog { log, used_at: ring.logged_at });
            match (slot.as_mut(), spans) {
                (Some(queue), spans) => {
                    queue.vring.log = log;
                    if let Some(spans) = spans {
                        queue.vring.spans = spans;
                    }
                }
                (None, Some(spans)) => {
                    let vring = Vring {
                        index,
                        size: ring.geometry.size,
                        spans,
                        ledger_file: Rc::clone(&ledger_file),
                        shared: Rc::clone(&self.state.shared),
                        log,
                    };
                    // A tenant that was restored or migrated may have changed the config space, and QEMU does not say.
                    if session.assumes_default_config && !ring.has_run && vring.was_used() {
                        session.config.writable_byte = None;
                        ledger_file.set_config(session.config);
                    }
                    session.rings[index].has_run = true;
                    *slot = Some(Queue::resume(vring, self.signaller.clone(), fenced));
                }
                (None, None) => self.state.report_error(&PortError::RingOutsideMemory(index)),
            }
            let Some(queue) = slot else { continue };
            if queue.kick.as_ref().map(|watch| watch.fd()) != Some(kick) {
                queue.kick = Some(self.poller.watch(kick, Source::Ring)?);
            }
            queue.set_call(ring.call.as_ref()).map_err(PortError::Call)?;
            if self.device.receives_on(index) {
                queue.disown_inherited();
            }
            queue.memory_changing_until = session.memory_changing_until;
            queue.event_index = session.has_event_index();
            queue.open = is_mapped && session.is_enabled(&ring);
        }
        self.state.driven.set(self.is_driven());
        Ok(())
    }

    /// Whether the tenant's driver has a queue running.
    pub fn is_driven(&self) -> bool {
        self.queues.iter().flatten().any(|queue| queue.open)
    }

    /// Whether any queue has been started, and has not stopped.
    pub fn is_any_started(&self) -> bool {
        self.queues.iter().any(Option::is_some)
    }

    pub fn ledger_file(&self) -> Option<&LedgerFile> {
        self.ledger_file.as_deref()
    }

    /// Ends a queue that has drained. [`Self::sync_with`] resumes it when its ring runs again.
    pub fn stop(&mut self, index: usize) {
        if let Some(queue) = self.queues.get_mut(index).and_then(Option::take) {
            queue.stop();
        }
    }

    pub fn get(&mut self, index: usize) -> Option<&mut Queue> {
        self.queues.get_mut(index)?.as_mut()
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.iter_mut().flatten()
    }

    /// The working queues that receive frames, or else those that carry requests.
    pub fn open(&mut self, receiving: bool) -> impl Iterator<Item = &mut Queue> {
        let device = &self.device;
        let queues = self.queues.iter_mut().flatten().filter(|queue| queue.open && !queue.broken);
        queues.filter(move |queue| device.receives_on(queue.vring.index) == receiving)
    }

    pub fn memory_was_truncated(&self) -> bool {
        self.memory.was_truncated()
    }

    /// Takes up to `limit` chains, of which at most `new` are not inherited, starting after the
    /// queue that was served last. Returns how many, counting the malformed ones, which have been failed.
    pub fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        let count = self.queues.len();
        let mut popped = 0;
        let first = self.next_queue.min(count);
        for index in (first..count).chain(0..first).filter(|&index| !self.device.receives_on(index))
        {
            let Some(queue) = &mut self.queues[index] else { continue };
            while popped < limit {
                match queue.pop(popped < new, &self.device) {
                    Ok(None) => break,
                    // No rate limit charges for a malformed chain, so on a switch the first one ends the
                    // port's turn.
                    Ok(Some(Popped::Rejected(defect))) if self.device.receives_on_even_queues => {
                        self.state.reject(&defect);
                        self.next_queue = index + 1;
                        return popped + 1;
                    }
                    Ok(Some(Popped::Request(head, chain))) => {
                        accept(Taken { queue: index as u16, head, chain })
                    }
                    Ok(Some(Popped::Rejected(defect))) => self.state.reject(&defect),
                    Err(error) => self.state.report_error(&PortError::Queue(index, error)),
                }
                popped += 1;
                self.next_queue = index + 1;
            }
        }
        popped
    }
}

//! One running virtqueue: taking chains, completing them, and notifications both ways.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Duration;

use bulkhead_host::clock;
use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::signaller::Signaller;
use bulkhead_recovery::ledger::{Ledger, LedgerError, Medium};
use bulkhead_recovery::takeover::Fenced;
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};

use super::chain::{BadChain, Chain, ChainDefect, Direction};
use super::device::Device;
use super::poller::Watch;
use super::vring::Vring;

/// A defect that leaves no way to fail just one request. The queue is not served again until it is restarted.
#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error("the available index ran ahead of the queue's size")]
    Overrun,
    #[error("its receive buffers are too small")]
    TinyBuffers,
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Chain(#[from] ChainDefect),
}

/// A chain that was taken from the available ring.
pub enum Popped {
    Request(u16, Chain),
    /// The chain was malformed, and has been failed.
    Rejected(ChainDefect),
}

/// A ring with its ledger and its eventfds.
pub struct Queue {
    pub vring: Vring,
    ledger: Ledger,
    /// Chains that are in the ledger and that this tender is not working on. Most were taken by an earlier
    /// tender.
    inherited: VecDeque<u16>,
    available_seen: u16,
    /// How many chains the tender is working on.
    pub in_flight: usize,
    pub kick: Option<Watch>,
    call: Option<Fd>,
    signaller: Option<Rc<Signaller>>,
    pub event_index: bool,
    /// Until this time, a chain that cannot be walked is tried again and not failed, since the frontend may be
    /// replacing a memory region. See [`super::session::Session`].
    pub memory_changing_until: Duration,
    /// Whether new chains may be taken.
    pub open: bool,
    pub broken: bool,
    /// Since when a receive queue has had no room, and its available index then.
    pub starved: Option<(Duration, u16)>,
    used_at_last_check: u16,
}

impl Queue {
    pub fn resume(vring: Vring, signaller: Option<Rc<Signaller>>, fenced: Fenced) -> Self {
        let (ledger, inherited) = Ledger::resume(&vring, vring.size, vring.identity(), fenced);
        vring.mark_used_ring();
        vring.shared.replayed.add(inherited.len() as u64);
        Self {
            available_seen: ledger.next_available(),
            used_at_last_check: ledger.next_used(),
            vring,
            ledger,
            inherited: inherited.into(),
            in_flight: 0,
            kick: None,
            call: None,
            signaller,
            event_index: false,
            memory_changing_until: Duration::ZERO,
            open: false,
            broken: false,
            starved: None,
        }
    }

    /// Sets the call eventfd. If it is a new one, this interrupts the tenant at once: the last interrupt may
    /// have gone to the old eventfd, or have been lost with an earlier tender.
    pub fn set_call(&mut self, call: Option<&Fd>) -> io::Result<()> {
        if self.call.as_ref() == call {
            return Ok(());
        }
        self.call = call.cloned();
        self.interrupt()
    }

    pub fn inherited(&self) -> usize {
        if self.broken { 0 } else { self.inherited.len() }
    }

    /// Forgets the inherited chains, which stay in the ledger. Returns whether there were any.
    pub fn disown_inherited(&mut self) -> bool {
        !std::mem::take(&mut self.inherited).is_empty()
    }

    pub fn next_available(&self) -> u16 {
        self.ledger.next_available()
    }

    pub fn next_used(&self) -> u16 {
        self.ledger.next_used()
    }

    pub fn has_inherited(&self, head: u16) -> bool {
        self.inherited.contains(&head)
    }

    /// Leaves the ring in a state that any backend can pick up. The tender must be working on none of its
    /// chains.
    pub fn stop(mut self) {
        self.notify();
        self.expect_kick();
        self.ledger.park(&self.vring);
    }

    #[inline]
    pub fn pop(&mut self, take_new: bool, device: &Device) -> Result<Option<Popped>, QueueError> {
        if self.broken {
            return Ok(None);
        }
        self.try_pop(take_new, device).inspect_err(|_| self.broken = true)
    }

    #[inline(always)]
    fn try_pop(&mut self, take_new: bool, device: &Device) -> Result<Option<Popped>, QueueError> {
        let head = match self.inherited.pop_front() {
            Some(head) => head,
            None if take_new && self.has_new() => self.take()?,
            None => return Ok(None),
        };
        let spans = &self.vring.spans;
        match Chain::walk(&spans.memory, spans.descriptors, head, device.max_descriptors) {
            Ok(chain) => {
                self.in_flight += 1;
                Ok(Some(Popped::Request(head, chain)))
            }
            Err(_) if clock::now() < self.memory_changing_until => {
                self.inherited.push_front(head);
                Ok(None)
            }
            Err(BadChain { defect, last_byte }) => {
                // If the status cannot be written the queue stops, since the tenant could take the
                // completion for a success.
                if let Some(status) = device.failure_status {
                    let last_byte = last_byte.ok_or(defect)?;
                    let chain = Chain::of(&spans.memory, Direction::Writable, last_byte);
                    chain.write(0, &[status]);
                    self.vring.mark_written(&chain);
                }
                self.ledger.complete(&self.vring, head, device.failure_status.is_some().into());
                Ok(Some(Popped::Rejected(defect)))
            }
        }
    }

    #[inline]
    fn has_new(&mut self) -> bool {
        if !self.open || self.broken {
            return false;
        }
        if self.available_seen == self.ledger.next_available() {
            self.available_seen = self.vring.available_index();
        }
        self.available_seen != self.ledger.next_available()
    }

    #[inline]
    fn take(&mut self) -> Result<u16, QueueError> {
        if self.available_seen.wrapping_sub(self.ledger.next_available()) > self.vring.size {
            return Err(QueueError::Overrun);
        }
        let head = self.vring.available_entry(self.ledger.next_available());
        self.ledger.take(&self.vring, head)?;
        Ok(head)
    }

    /// The head of the chain `ahead` places after the next one, without taking any.
    #[inline]
    pub fn peek(&mut self, ahead: u16) -> Result<Option<u16>, QueueError> {
        let next = self.ledger.next_available();
        if self.available_seen.wrapping_sub(next) <= ahead {
            self.available_seen = self.vring.available_index();
        }
        match self.available_seen.wrapping_sub(next) {
            offered if offered > self.vring.size => Err(QueueError::Overrun),
            offered => {
                Ok((ahead < offered).then(|| self.vring.available_entry(next.wrapping_add(ahead))))
            }
        }
    }

    /// Records that a receive queue has too few buffers. Returns the time since which it has been short of them
    /// with none added.
    pub fn mark_starved(&mut self, now: Duration) -> Duration {
        let unchanged = self.starved.filter(|&(_, available)| available == self.available_seen);
        self.starved.insert(unchanged.unwrap_or((now, self.available_seen))).0
    }

    /// Hands back the chains that were peeked, each with its length.
    pub fn pass_through(&mut self, chains: &[(u16, u32)]) {
        self.starved = None;
        self.ledger.pass_through(&self.vring, chains);
    }

    #[inline]
    pub fn complete(&mut self, head: u16, written: u32) {
        self.ledger.complete(&self.vring, head, written);
    }

    /// Interrupts the tenant if chains have completed since the last `notify`, unless it has suppressed
    /// interrupts.
    pub fn notify(&mut self) {
        let (old, new) = (self.used_at_last_check, self.ledger.next_used());
        if old == new {
            return;
        }
        self.used_at_last_check = new;
        fence(SeqCst);
        let wanted = if self.event_index {
            self.vring.used_event().wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(self.vring.available_flags()) & VRING_AVAIL_F_NO_INTERRUPT == 0
        };
        if wanted {
            let _ = self.interrupt();
        }
    }

    /// Signals the call eventfd. It uses the signaller, since the frontend could make a plain write to the
    /// eventfd block.
    fn interrupt(&self) -> io::Result<()> {
        match (&self.call, &self.signaller) {
            (Some(call), Some(signaller)) => signaller.signal(call),
            _ => Ok(()),
        }
    }

    /// Asks the tenant to kick when it adds a chain beyond those that are available now. Returns whether it
    /// added one meanwhile.
    pub fn expect_buffer(&mut self) -> bool {
        let available = self.vring.available_index();
        self.vring.set_used_flags(0);
        if self.event_index {
            self.vring.set_available_event(available);
        }
        fence(SeqCst);
        self.vring.available_index() != available
    }

    /// Asks for a kick with the next chain, and returns whether one has arrived already.
    pub fn expect_kick(&mut self) -> bool {
        self.vring.set_used_flags(0);
        if self.event_index {
            self.vring.set_available_event(self.ledger.next_available());
        }
        fence(SeqCst);
        self.inherited.is_empty() && self.has_new()
    }

    /// Tells the tenant not to kick. With an event index there is nothing to do, since the tenant kicks only
    /// as it passes the index that was last written.
    pub fn decline_kicks(&self) {
        if self.open && !self.event_index {
            self.vring.set_used_flags(VRING_USED_F_NO_NOTIFY as u16);
        }
    }
}

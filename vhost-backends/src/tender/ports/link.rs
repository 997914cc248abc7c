//! One port of either sort, as the data path sees it.

use std::collections::VecDeque;
use std::time::Duration;

use bulkhead_recovery::Failpoint;
use bulkhead_recovery::forwarding::{self, Attempt, Step};

use super::pace::Pace;
use crate::services::net::{self, Backlog, Delivery, Frame, Tap};
use crate::shared::port_table::Entry;
use crate::shared::state::PortStateRef;
use crate::vhost_user::{Drain, PortError, SocketPort, Taken};

/// So that one port's backlog does not keep the others waiting.
const CATCH_UP_BATCH: usize = 64;
const MAX_WAIT: Duration = Duration::from_secs(10);

pub enum Endpoint {
    Socket(Box<SocketPort>, Option<Backlog>),
    Tap(Tap),
}

pub struct Link {
    pub id: u64,
    pub state: PortStateRef,
    pub settings: [u64; 8],
    pub(super) endpoint: Endpoint,
    /// It is off the port table, and goes with its last request.
    pub is_leaving: bool,
    pub in_flight: usize,
    pub pace: Pace,
    /// On a switch, the slots of its requests in the order that they were taken.
    pub order: VecDeque<usize>,
}

impl Link {
    pub fn new(entry: &Entry, state: PortStateRef, endpoint: Endpoint, is_on_switch: bool) -> Self {
        Self {
            id: entry.id,
            state,
            settings: entry.settings,
            endpoint,
            is_leaving: false,
            in_flight: 0,
            pace: Pace::new(is_on_switch),
            order: VecDeque::new(),
        }
    }

    pub fn port(&mut self) -> Option<&mut SocketPort> {
        match &mut self.endpoint {
            Endpoint::Socket(port, _) => Some(port),
            Endpoint::Tap(_) => None,
        }
    }

    pub fn is_tap(&self) -> bool {
        matches!(self.endpoint, Endpoint::Tap(_))
    }

    /// Tells one frontend from every other of the backend's. Zero while it has none.
    pub fn connection(&self) -> u64 {
        if self.state.connected.is_set() {
            self.id << 32 | self.state.accepted.get() & u64::from(u32::MAX)
        } else {
            0
        }
    }

    pub fn leave(&mut self) -> Result<(), PortError> {
        let was_leaving = std::mem::replace(&mut self.is_leaving, true);
        self.port().filter(|_| !was_leaving).map_or(Ok(()), SocketPort::hang_up)
    }

    pub fn hear_news(&mut self) {
        match &mut self.endpoint {
            Endpoint::Socket(port, _) => port.hear_news(),
            Endpoint::Tap(tap) => tap.hear_news(),
        }
    }

    /// See [`SocketPort::handle_messages`].
    pub fn handle_messages(&mut self) -> Result<bool, PortError> {
        let is_staying = !self.is_leaving;
        self.port().filter(|_| is_staying).map_or(Ok(false), SocketPort::handle_messages)
    }

    pub fn drain(&self) -> Option<Drain> {
        match &self.endpoint {
            _ if self.is_leaving => Some(Drain::All),
            Endpoint::Socket(port, _) => port.drain(),
            Endpoint::Tap(_) => None,
        }
    }

    pub fn features(&self) -> u64 {
        match &self.endpoint {
            Endpoint::Socket(port, _) => port.features(),
            Endpoint::Tap(_) => net::TAP_FEATURES,
        }
    }

    pub fn inherited(&mut self) -> usize {
        match &mut self.endpoint {
            _ if self.is_leaving => 0,
            Endpoint::Socket(port, _) => port.inherited(),
            Endpoint::Tap(tap) => tap.inherited(),
        }
    }

    /// How many new requests may be taken from it.
    pub fn allowance(&self, quota: usize, now: Duration) -> usize {
        let is_paused = self.is_leaving || now < self.pace.paused_until;
        if is_paused { 0 } else { quota.min(self.pace.depth).saturating_sub(self.in_flight) }
    }

    /// See [`SocketPort::pop`].
    pub fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        let accept = |taken| {
            self.in_flight += 1;
            accept(taken);
        };
        match &mut self.endpoint {
            _ if self.is_leaving => 0,
            Endpoint::Socket(port, _) => port.pop(limit, new, accept),
            Endpoint::Tap(tap) => tap.pop(limit, new, accept),
        }
    }

    /// See [`SocketPort::release`].
    pub fn release(&mut self, slot: usize, queue: u16, head: u16, written: Option<u32>) {
        self.in_flight -= 1;
        if self.order.pop_front_if(|first| *first == slot).is_none() {
            self.order.retain(|&other| other != slot);
        }
        match &mut self.endpoint {
            Endpoint::Socket(port, _) => port.release(queue, head, written),
            Endpoint::Tap(tap) => written.into_iter().for_each(|_| tap.release()),
        }
    }

    /// Asks to be woken by the next request. Returns whether one has arrived already.
    pub fn expect_requests(&mut self) -> bool {
        match &mut self.endpoint {
            Endpoint::Socket(port, _) => port.expect_kicks(),
            Endpoint::Tap(tap) => tap.has_news(),
        }
    }

    /// Like [`Self::expect_requests`], but never in doubt, which costs a tap a system call.
    pub fn has_requests(&mut self) -> bool {
        match &mut self.endpoint {
            Endpoint::Socket(port, _) => port.expect_kicks(),
            Endpoint::Tap(tap) => tap.is_readable(),
        }
    }

    /// Whether it is receiving, and lacks one of these features.
    pub fn lacks(&mut self, needs: u64) -> bool {
        needs & !self.features() != 0 && self.port().is_none_or(SocketPort::is_receiving)
    }

    /// Never waits for the receiver.
    pub fn receive(&mut self, frame: &Frame, step: Step, now: Duration) {
        let state = &self.state;
        let delivery = match &mut self.endpoint {
            Endpoint::Tap(tap) => tap.receive(frame, step),
            Endpoint::Socket(_, None) => Delivery::Down,
            Endpoint::Socket(port, Some(backlog)) => {
                let announce = |ring| state.announce(Attempt::ToRing(step, ring));
                let delivery = match backlog.is_empty() {
                    true => port.receive(frame, now, announce),
                    false => Delivery::NoRoom,
                };
                if delivery == Delivery::NoRoom {
                    state.announce(Attempt::ToBacklog(step, backlog.bytes()));
                    if backlog.push(frame, now) {
                        return;
                    }
                }
                delivery
            }
        };
        self.state.count_delivery(delivery, frame.len());
    }

    /// Delivers from the backlog. Returns whether anything has left it.
    pub fn catch_up(&mut self, now: Duration) -> bool {
        let Endpoint::Socket(port, Some(backlog)) = &mut self.endpoint else { return false };
        for done in 0..CATCH_UP_BATCH {
            let (receiver, backlog_bytes) = (self.state.number, backlog.bytes());
            let announce =
                |ring| self.state.announce(Attempt::FromBacklog { receiver, backlog_bytes, ring });
            let attempt = backlog.front(now).map(|(frame, waited)| {
                (port.receive(&frame, now, announce), frame.len(), waited > MAX_WAIT)
            });
            match attempt {
                None | Some((Delivery::NoRoom, _, false)) => return done > 0,
                Some((delivery, len, _)) => {
                    self.state.shared.pass(Failpoint::BacklogDelivered);
                    backlog.pop(len);
                    forwarding::forget_attempt(&**self.state.shared);
                    self.state.count_delivery(delivery, len);
                }
            }
        }
        true
    }

    /// Asks to be woken by the buffers that its backlog awaits. Returns whether any came meanwhile.
    pub fn expect_buffers(&mut self, now: Duration) -> bool {
        match &mut self.endpoint {
            Endpoint::Socket(port, Some(backlog)) if !backlog.is_empty() => {
                port.expect_buffers() | self.catch_up(now)
            }
            _ => false,
        }
    }

    /// When there will be something to do that no event announces.
    pub fn next_due(&mut self, now: Duration) -> Option<Duration> {
        let stall = match &mut self.endpoint {
            Endpoint::Socket(port, Some(backlog)) if !backlog.is_empty() => port.next_stall(now),
            _ => None,
        };
        stall.into_iter().chain([self.pace.paused_until]).filter(|&due| due > now).min()
    }

    /// What it owes under an earlier rate limit is forgiven.
    pub fn set_up(&mut self, settings: [u64; 8]) {
        if std::mem::replace(&mut self.settings, settings) != settings {
            self.pace = Pace::new(true);
        }
    }

    pub fn tidy(&mut self, now: Duration) {
        if let Endpoint::Socket(_, Some(backlog)) = &mut self.endpoint {
            backlog.give_back_unused_pages(now);
        }
    }
}

//! One port, as the data path sees it.

use std::time::Duration;

use super::endpoint::Endpoint;
use super::pace::Pace;
use crate::shared::port_table::PortEntry;
use crate::shared::state::PortStateRef;
use crate::vhost_user::{Drain, PortError, SocketPort, Taken};

/// An endpoint, with its counters and the limits on what is taken from it.
pub struct Port<E> {
    /// No other port of the backend has had this id.
    pub id: u64,
    pub state: PortStateRef,
    /// Settings from the port table, whose meaning is up to the service.
    pub settings: [u64; 8],
    pub endpoint: E,
    /// The port is no longer in the port table, and is dropped once its last request is over.
    pub is_leaving: bool,
    pub in_flight: usize,
    pub pace: Pace,
}

impl<E: Endpoint> Port<E> {
    pub(super) fn new(entry: &PortEntry, state: PortStateRef, endpoint: E) -> Self {
        Self {
            id: entry.id,
            state,
            settings: entry.settings,
            endpoint,
            is_leaving: false,
            in_flight: 0,
            pace: Pace::new(E::IS_PRICED_LATE),
        }
    }

    /// A number that identifies the port's present frontend among all that the backend has had. Zero while the port
    /// has no frontend.
    pub fn connection(&self) -> u64 {
        if self.state.connected.is_set() {
            self.id << 32 | self.state.accepted.get() & u64::from(u32::MAX)
        } else {
            0
        }
    }

    /// Whether it has had a frontend, and has none now.
    pub fn has_lost_frontend(&self) -> bool {
        self.state.accepted.is_set() && !self.state.connected.is_set()
    }

    pub(super) fn leave(&mut self) -> Result<(), PortError> {
        let was_leaving = std::mem::replace(&mut self.is_leaving, true);
        self.endpoint.socket().filter(|_| !was_leaving).map_or(Ok(()), SocketPort::hang_up)
    }

    /// Applies the port table's settings. A change cancels what the port owes under its old rate limit.
    pub(super) fn update_settings(&mut self, settings: [u64; 8]) {
        if std::mem::replace(&mut self.settings, settings) != settings {
            self.pace = Pace::new(E::IS_PRICED_LATE);
        }
    }

    /// See [`SocketPort::handle_messages`].
    #[inline]
    pub fn handle_messages(&mut self) -> Result<bool, PortError> {
        let is_staying = !self.is_leaving;
        self.endpoint.socket().filter(|_| is_staying).map_or(Ok(false), SocketPort::handle_messages)
    }

    /// Which requests must be over before the port can handle its next message, or be removed.
    #[inline]
    pub fn drain(&mut self) -> Option<Drain> {
        if self.is_leaving { Some(Drain::All) } else { self.endpoint.socket()?.drain() }
    }

    pub(super) fn inherited(&mut self) -> usize {
        if self.is_leaving { 0 } else { self.endpoint.inherited() }
    }

    /// How many new requests may be taken from it, if a port may have `quota` in flight.
    #[inline]
    pub fn allowance(&self, quota: usize, now: Duration) -> usize {
        let is_paused = self.is_leaving || now < self.pace.paused_until;
        if is_paused { 0 } else { quota.min(self.pace.depth).saturating_sub(self.in_flight) }
    }

    /// See [`Endpoint::pop`].
    #[inline]
    pub fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        if self.is_leaving {
            return 0;
        }
        self.endpoint.pop(limit, new, |taken| {
            self.in_flight += 1;
            accept(taken);
        })
    }

    /// See [`Endpoint::release`].
    #[inline]
    pub fn release(&mut self, queue: u16, head: u16, written: Option<u32>) {
        self.in_flight -= 1;
        self.endpoint.release(queue, head, written);
    }
}

//! One port of a switch: a vhost-user socket with its backlog, or a tap.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bulkhead_host::ipc::Fd;
use bulkhead_recovery::Failpoint;
use bulkhead_recovery::forwarding::{self, Attempt, DeliveryStep};
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::device::TAP_FEATURES;
use super::frame::{Delivery, Frame};
use super::receive;
use super::state::SwitchPortRef;
use super::tap::Tap;
use crate::shared::port_table::SocketHandles;
use crate::shared::state::PortStateRef;
use crate::tender::ports::Endpoint;
use crate::vhost_user::{SocketPort, Taken};

/// The most frames that leave one backlog in a turn, so that it does not keep the other ports waiting.
const CATCH_UP_BATCH: usize = 64;
/// A frame that has been in a backlog for this long is dropped.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The descriptors of a switch's port in the port table.
#[derive(Serialize, Deserialize)]
pub enum SwitchPortHandles {
    Socket {
        socket: SocketHandles,
        backlog: Fd,
    },
    /// A tap device, and the memory that its frames are read into.
    Tap {
        device: Fd,
        memory: Fd,
    },
}

impl SwitchPortHandles {
    pub fn for_socket(socket: SocketHandles) -> io::Result<Self> {
        Ok(Self::Socket { socket, backlog: Backlog::create()? })
    }

    pub fn for_tap(device: Fd) -> io::Result<Self> {
        Ok(Self::Tap { device, memory: Tap::create_memory()? })
    }
}

/// How a port's frames come and go.
pub enum Transport {
    Socket(Box<SocketPort>, Backlog),
    Tap(Tap),
}

/// The [`Endpoint`] of a switch.
pub struct SwitchPort {
    pub transport: Transport,
    pub state: PortStateRef,
    pub switch: SwitchPortRef,
    /// The slots of the frames that this port has sent, in the order that they were taken.
    pub order: VecDeque<usize>,
}

impl SwitchPort {
    /// Whether the port is receiving, and lacks one of these features.
    #[inline]
    pub fn lacks(&mut self, needs: u64) -> bool {
        needs & !self.features() != 0
            && self.socket().is_none_or(|socket| socket.receive_queues().next().is_some())
    }

    /// Delivers a frame, or keeps it in the backlog. It never waits for the receiver.
    #[inline]
    pub fn receive(&mut self, frame: &Frame, step: DeliveryStep, now: Duration) {
        let switch = &self.switch;
        let delivery = match &mut self.transport {
            Transport::Tap(tap) => tap.receive(frame, step, switch),
            Transport::Socket(socket, backlog) => {
                let announce = |ring| switch.announce(Attempt::ToRing(step, ring));
                // A frame must not overtake those in the backlog.
                let delivery = if backlog.is_empty() {
                    receive::deliver(socket, &self.state, frame, now, announce)
                } else {
                    Delivery::NoRoom
                };
                if delivery == Delivery::NoRoom {
                    switch.announce(Attempt::ToBacklog(step, backlog.bytes()));
                    if backlog.push(frame, now) {
                        return;
                    }
                }
                delivery
            }
        };
        switch.count_delivery(delivery, frame.len());
    }

    /// Delivers from the backlog. Returns whether anything has left it.
    pub fn catch_up(&mut self, now: Duration) -> bool {
        let Transport::Socket(socket, backlog) = &mut self.transport else { return false };
        let switch = &self.switch;
        for done in 0..CATCH_UP_BATCH {
            let backlog_bytes = backlog.bytes();
            let announce = |ring| {
                switch.announce(Attempt::FromBacklog {
                    receiver: switch.number,
                    backlog_bytes,
                    ring,
                })
            };
            let Some((frame, waited)) = backlog.front(now) else { return done > 0 };
            let delivery = receive::deliver(socket, &self.state, &frame, now, announce);
            if delivery == Delivery::NoRoom && waited <= MAX_WAIT {
                return done > 0;
            }
            let len = frame.len();
            drop(frame);
            self.state.shared.pass(Failpoint::BacklogDelivered);
            backlog.pop(len);
            forwarding::forget_attempt(&**switch.switch);
            switch.count_delivery(delivery, len);
        }
        true
    }

    /// If frames wait in the backlog, asks the tenant to kick when it adds receive buffers. Returns whether any
    /// buffers came meanwhile, or any frame left the backlog.
    pub fn expect_buffers(&mut self, now: Duration) -> bool {
        let Some(socket) = self.socket_with_backlog() else { return false };
        let found =
            socket.receive_queues().fold(false, |found, queue| queue.expect_buffer() | found);
        self.catch_up(now) || found
    }

    /// When a receive queue with no buffers will count as stalled, so that the backlog's frames can try another
    /// queue.
    pub fn next_due(&mut self, now: Duration) -> Option<Duration> {
        receive::next_stall(self.socket_with_backlog()?, now)
    }

    /// The port's socket, but only if frames wait in its backlog.
    fn socket_with_backlog(&mut self) -> Option<&mut SocketPort> {
        match &mut self.transport {
            Transport::Socket(socket, backlog) if !backlog.is_empty() => Some(socket),
            Transport::Socket(..) | Transport::Tap(_) => None,
        }
    }

    pub fn backlog(&mut self) -> Option<&mut Backlog> {
        match &mut self.transport {
            Transport::Socket(_, backlog) => Some(backlog),
            Transport::Tap(_) => None,
        }
    }
}

impl Endpoint for SwitchPort {
    const IS_PRICED_LATE: bool = true;

    #[inline]
    fn socket(&mut self) -> Option<&mut SocketPort> {
        match &mut self.transport {
            Transport::Socket(socket, _) => Some(socket),
            Transport::Tap(_) => None,
        }
    }

    #[inline]
    fn features(&self) -> u64 {
        match &self.transport {
            Transport::Socket(socket, _) => socket.features(),
            Transport::Tap(_) => TAP_FEATURES,
        }
    }

    fn inherited(&mut self) -> usize {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.inherited(),
            Transport::Tap(tap) => tap.inherited(),
        }
    }

    #[inline]
    fn pop(&mut self, limit: usize, new: usize, accept: impl FnMut(Taken)) -> usize {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.pop(limit, new, accept),
            Transport::Tap(tap) => tap.pop(limit, new, accept),
        }
    }

    #[inline]
    fn release(&mut self, queue: u16, head: u16, written: Option<u32>) {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.release(queue, head, written),
            Transport::Tap(tap) if written.is_some() => tap.release(),
            Transport::Tap(_) => {}
        }
    }

    fn on_readable(&mut self) {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.mark_readable(),
            Transport::Tap(tap) => tap.mark_readable(),
        }
    }

    fn needs_epoll(&self) -> bool {
        matches!(self.transport, Transport::Tap(_))
    }

    fn expect_requests(&mut self) -> bool {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.expect_kicks(),
            Transport::Tap(tap) => tap.may_be_readable(),
        }
    }

    fn has_requests(&mut self) -> bool {
        match &mut self.transport {
            Transport::Socket(socket, _) => socket.expect_kicks(),
            Transport::Tap(tap) => tap.is_readable(),
        }
    }
}

//! What a switch's new tender looks at, to tell whether its predecessor's last delivery took effect.

use std::time::Duration;

use bulkhead_recovery::forwarding::{self, Origin};

use super::port::{SwitchPort, Transport};
use crate::tender::ports::{Endpoint, Ports};

impl forwarding::PortView for Ports<SwitchPort> {
    fn used_index(&mut self, port: u16, queue: u16) -> Option<u16> {
        self.get(port)?.endpoint.socket()?.used_index(queue)
    }

    fn backlog_bytes(&mut self, port: u16) -> Option<u32> {
        Some(self.get(port)?.endpoint.backlog()?.bytes())
    }

    fn pop_backlog(&mut self, port: u16) {
        if let Some(backlog) = self.get(port).and_then(|port| port.endpoint.backlog())
            && let Some(len) = backlog.front(Duration::ZERO).map(|(frame, _)| frame.len())
        {
            backlog.pop(len);
        }
    }

    fn is_in_flight(&mut self, Origin { port, queue, head }: Origin) -> bool {
        self.get(port).is_some_and(|port| match &mut port.endpoint.transport {
            Transport::Socket(socket, _) => socket.has_inherited(queue, head),
            Transport::Tap(tap) => tap.oldest() == Some(head),
        })
    }
}

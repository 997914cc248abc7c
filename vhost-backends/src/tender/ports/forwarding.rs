//! What a switch's successor looks at, to tell whether the last delivery took effect.

use std::time::Duration;

use bulkhead_recovery::forwarding::{Origin, Ports};

use super::Links;
use super::link::Endpoint;
use crate::services::net::Backlog;

impl Links {
    fn backlog(&mut self, port: u16) -> Option<&mut Backlog> {
        match &mut self.get(port)?.endpoint {
            Endpoint::Socket(_, backlog) => backlog.as_mut(),
            Endpoint::Tap(_) => None,
        }
    }
}

impl Ports for Links {
    fn used_index(&mut self, port: u16, queue: u16) -> Option<u16> {
        self.get(port)?.port()?.used_index(queue)
    }

    fn backlog_bytes(&mut self, port: u16) -> Option<u32> {
        self.backlog(port).map(|backlog| backlog.bytes())
    }

    fn pop_backlog(&mut self, port: u16) {
        if let Some(backlog) = self.backlog(port)
            && let Some(len) = backlog.front(Duration::ZERO).map(|(frame, _)| frame.len())
        {
            backlog.pop(len);
        }
    }

    fn is_in_flight(&mut self, Origin { port, queue, head }: Origin) -> bool {
        self.get(port).is_some_and(|link| match &mut link.endpoint {
            Endpoint::Socket(port, _) => port.has_inherited(queue, head),
            Endpoint::Tap(tap) => tap.oldest() == Some(head),
        })
    }
}

//! What is at the far end of a port.

use crate::vhost_user::{SocketPort, Taken};

/// A source of requests. For most services it is a [`SocketPort`].
pub trait Endpoint {
    /// Whether a request's cost against its port's rate limit is known only after the component has decided the
    /// request.
    const IS_PRICED_LATE: bool = false;

    /// The vhost-user socket, or `None` for another kind of endpoint, such as a tap.
    fn socket(&mut self) -> Option<&mut SocketPort>;

    /// The virtio features that its tenant has negotiated.
    fn features(&self) -> u64;

    /// How many requests an earlier tender took that this one has not taken up yet.
    fn inherited(&mut self) -> usize;

    /// Takes up to `limit` requests, of which at most `new` are not inherited. Returns how many.
    fn pop(&mut self, limit: usize, new: usize, accept: impl FnMut(Taken)) -> usize;

    /// Completes a request with the length in `written`. Without a length, the request is left to be replayed.
    fn release(&mut self, queue: u16, head: u16, written: Option<u32>);

    /// Epoll has reported its descriptor.
    fn on_readable(&mut self);

    /// Whether only epoll can tell of its next request, since it has no ring in shared memory.
    fn needs_epoll(&self) -> bool {
        false
    }

    /// Asks to be woken by the next request. Returns whether one may have arrived already.
    fn expect_requests(&mut self) -> bool;

    /// Like [`Self::expect_requests`], but the answer is exact, even if that takes a system call.
    fn has_requests(&mut self) -> bool {
        self.expect_requests()
    }
}

impl Endpoint for SocketPort {
    #[inline]
    fn socket(&mut self) -> Option<&mut SocketPort> {
        Some(self)
    }

    #[inline]
    fn features(&self) -> u64 {
        self.features()
    }

    fn inherited(&mut self) -> usize {
        self.inherited()
    }

    #[inline]
    fn pop(&mut self, limit: usize, new: usize, accept: impl FnMut(Taken)) -> usize {
        self.pop(limit, new, accept)
    }

    #[inline]
    fn release(&mut self, queue: u16, head: u16, written: Option<u32>) {
        self.release(queue, head, written);
    }

    fn on_readable(&mut self) {
        self.mark_readable();
    }

    fn expect_requests(&mut self) -> bool {
        self.expect_kicks()
    }
}

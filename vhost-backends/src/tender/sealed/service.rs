//! What a service adds when its requests are decided by a sealed component.

use std::io;
use std::time::Duration;

use bulkhead_abi::{Command, MAX_COMMANDS_PER_REQUEST, Page, Request};
use bulkhead_host::sandbox::confine::{ConfineError, Confinement, Syscalls};

use super::instance::Instance;
use crate::tender::TenderError;
use crate::tender::component::EndGeneration;
use crate::tender::grant::Violation;
use crate::tender::requests::InFlight;
use crate::tender::service::{PathOf, Service};
use crate::vhost_user::Direction;

/// Checks a sealed component's commands and carries them out.
pub trait SealedService: Service {
    /// The service's part of the window.
    type Page: Page;

    /// A command that has passed [`Self::check`].
    type Action;

    // Confinement.

    /// The system calls that the tender may still make once it is confined.
    fn syscalls() -> Result<Syscalls, ConfineError>;

    /// Drops the process's user and its access to files.
    fn confine(&self, confinement: Confinement) -> Result<(), TenderError> {
        Ok(confinement.apply()?)
    }

    /// Starts the service's threads. It is called after confinement, which covers only the threads that start
    /// later.
    fn start_threads(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether the component is given keys, which must then stay out of swap.
    fn holds_keys(&self) -> bool {
        false
    }

    // Generations.

    /// Gives a new generation its settings, before any request.
    fn configure(&mut self, path: &mut PathOf<Self>, instance: &mut Instance<Self::Page>);

    /// Copies what the component must know of the ports into its page.
    fn show_ports(&self, _path: &mut PathOf<Self>, _page: &Self::Page) {}

    // Requests.

    /// Whether waiting requests may be offered now.
    fn may_offer(
        &mut self,
        _path: &mut PathOf<Self>,
        _instance: &mut Instance<Self::Page>,
    ) -> bool {
        true
    }

    /// Posts any event that has to come right before the next request.
    #[inline]
    fn before_offer(&mut self, _path: &PathOf<Self>, _instance: &mut Instance<Self::Page>) {}

    /// Makes the event that offers a request, and puts anything more that it needs into the page.
    #[inline]
    fn offer(
        &mut self,
        path: &mut PathOf<Self>,
        _instance: &mut Instance<Self::Page>,
        slot: usize,
    ) -> Request {
        let request = &path.requests[slot];
        let mut event = describe_request(request, path.ports.features(request.port));
        request.chain.read(0, &mut event.head);
        event
    }

    /// How many commands one request may take, so that no component can keep a request for ever.
    fn max_commands(&self) -> u32 {
        MAX_COMMANDS_PER_REQUEST
    }

    /// The service's part of the grant check. The component may have written anything.
    fn check(
        &self,
        command: &Command,
        request: &InFlight,
        page: &Self::Page,
    ) -> Result<Self::Action, Violation>;

    /// Finishes the request, or starts a host call for it.
    fn execute(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<Self::Page>,
        slot: usize,
        action: Self::Action,
        now: Duration,
    );

    /// Collects the host calls that have finished, and returns whether anything moved. It is called
    /// on each turn of the loop, between generations too.
    fn poll(
        &mut self,
        _path: &mut PathOf<Self>,
        _instance: &mut Instance<Self::Page>,
        _now: Duration,
    ) -> Result<bool, EndGeneration> {
        Ok(false)
    }
}

/// The event for a request, with none of its bytes yet.
#[inline]
pub fn describe_request(request: &InFlight, features: u64) -> Request {
    Request {
        id: request.id,
        port: request.port,
        features,
        readable: request.chain.len(Direction::Readable),
        writable: request.chain.len(Direction::Writable),
        ..Request::default()
    }
}

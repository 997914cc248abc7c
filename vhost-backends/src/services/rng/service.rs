//! An entropy source's tender: it seeds each generation, and copies the component's bytes to tenants.

use std::time::Duration;

use bulkhead_abi::rng::RngPage;
use bulkhead_abi::{Command, Event, Settings, load_bytes};
use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};
use bulkhead_recovery::Failpoint;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use super::{device, grant, syscalls};
use crate::tender::grant::Violation;
use crate::tender::ports::NewPort;
use crate::tender::requests::InFlight;
use crate::tender::sealed::{Instance, SealedService};
use crate::tender::service::{PathOf, Service};
use crate::vhost_user::{Device, PortError, SocketPort};

/// The entropy service. It has no state and makes no host call, so most of both traits' defaults fit.
pub struct Rng;

impl Service for Rng {
    type Endpoint = SocketPort;

    const HAS_SEVERAL_TENANTS: bool = true;

    fn device(&self) -> Device {
        device::device()
    }

    fn open_port(&mut self, port: NewPort) -> Result<SocketPort, PortError> {
        port.open_as_socket()
    }
}

impl SealedService for Rng {
    type Page = RngPage;
    /// How many bytes to copy from the request's buffer in the page.
    type Action = u32;

    fn syscalls() -> Result<Syscalls, ConfineError> {
        syscalls::for_tender()
    }

    /// Sends the component a fresh seed. Every generation starts from the same snapshot, and would otherwise
    /// repeat the last generation's bytes.
    fn configure(&mut self, _: &mut PathOf<Self>, instance: &mut Instance<RngPage>) {
        let mut seed: Settings = [0; _];
        // `getrandom` never returns a short count for up to 256 bytes. If it fails, the component gets no seed
        // and crashes at its first request.
        if retry_on_intr(|| getrandom(&mut seed, GetRandomFlags::empty())) == Ok(seed.len()) {
            instance.post(Event::Configure(seed));
        }
    }

    fn check(&self, command: &Command, request: &InFlight, _: &RngPage) -> Result<u32, Violation> {
        grant::check(&command.call, &request.chain)
    }

    fn execute(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<RngPage>,
        slot: usize,
        len: u32,
        _: Duration,
    ) {
        let request = &path.requests[slot];
        request.chain.write(0, &load_bytes(instance.page().buffer(request.id), len as usize));
        path.shared.pass(Failpoint::ReplyWritten);
        self.release(path, slot, Some(len));
    }
}

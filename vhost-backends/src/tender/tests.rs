//! The tender's loop, driven with a fake service and a fake component, and so with no VM and no socket.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::{Chaos, Command};
use bulkhead_host::ipc::fd_slot::{FdSlot, FdSlotReader};
use bulkhead_host::{clock, memory};
use bulkhead_recovery::Cause;
use bulkhead_recovery::detection::Verdict;
use bulkhead_recovery::escalation::Plan;
use bulkhead_recovery::takeover::{self, Fenced, NoLateCalls};

use super::component::{Component, EndGeneration, Probe, Progress, Start};
use super::ports::{Endpoint, NewPort};
use super::requests::{InFlight, RequestOwner, Requests};
use super::service::{PathOf, Service};
use super::start::Setup;
use super::{Tender, TenderError};
use crate::shared::config::{BackendConfig, Logging, Policy, ServiceConfig};
use crate::shared::control::State;
use crate::shared::handles::{CommonHandles, TenderInit};
use crate::shared::port_table::{PortEntry, PortTable};
use crate::vhost_user::{
    Chain, Device, Direction, Migration, PortError, SocketPort, Taken, TenantMemory,
};

/// The length with which a served request completes. A failed one has only its status byte.
const SERVED: u32 = 8;
const FAILED: u32 = 1;

/// A ring whose requests are just their heads.
struct FakeRing {
    memory: Rc<TenantMemory>,
    available: VecDeque<u16>,
    used: Vec<(u16, u32)>,
}

impl Endpoint for FakeRing {
    fn socket(&mut self) -> Option<&mut SocketPort> {
        None
    }

    fn features(&self) -> u64 {
        0
    }

    fn inherited(&mut self) -> usize {
        0
    }

    fn pop(&mut self, limit: usize, new: usize, mut accept: impl FnMut(Taken)) -> usize {
        let count = limit.min(new).min(self.available.len());
        for head in self.available.drain(..count) {
            let span = self.memory.guest_span(0, SERVED).unwrap();
            accept(Taken {
                queue: 0,
                head,
                chain: Chain::of(&self.memory, Direction::Writable, span),
            });
        }
        count
    }

    fn release(&mut self, _: u16, head: u16, written: Option<u32>) {
        self.used.extend(written.map(|written| (head, written)));
    }

    fn on_readable(&mut self) {}

    fn expect_requests(&mut self) -> bool {
        !self.available.is_empty()
    }
}

/// Makes one host call for each request. The test decides when calls finish.
#[derive(Default)]
struct FakeService {
    calls: Vec<usize>,
    is_stalled: bool,
    is_fenced_out: bool,
}

impl Service for FakeService {
    type Endpoint = FakeRing;

    const HAS_SEVERAL_TENANTS: bool = true;

    fn device(&self) -> Device {
        Device {
            features: 0,
            config_space: Vec::new(),
            writable_byte: None,
            failure_status: Some(1),
            max_descriptors: 1,
            receives_on_even_queues: false,
            can_change: false,
            wants_resets: false,
            migration: Migration::Stateless,
            starts_inactive: false,
            header_bytes: 0,
            identity: 0,
        }
    }

    fn open_port(&mut self, _: NewPort) -> Result<FakeRing, PortError> {
        let memory = TenantMemory::of_file(memory::anonymous_file("tenant", 4096)?, 4096)?;
        Ok(FakeRing { memory: Rc::new(memory), available: VecDeque::new(), used: Vec::new() })
    }

    /// The fake's calls count as being in the kernel already, and so cannot be cancelled.
    fn withdraw(&mut self, _: &Requests, _: fn(&InFlight) -> bool) -> Vec<usize> {
        Vec::new()
    }

    fn is_quiet(&mut self, _: Duration) -> bool {
        self.calls.is_empty()
    }

    fn try_pass_fence(&mut self) -> io::Result<Option<Fenced>> {
        if self.is_fenced_out { Ok(None) } else { takeover::try_pass(&mut NoLateCalls) }
    }
}

/// Answers each request with a host call, and crashes on the one that the test chooses.
#[derive(Default)]
struct FakeComponent {
    probe: Option<Probe>,
    /// The heads that it was offered, by generation.
    offered: Vec<Vec<u16>>,
    /// A head, and how many more times it crashes the component.
    crashes: Option<(u16, u32)>,
}

impl Component for FakeComponent {
    type Service = FakeService;

    fn exchange(
        &mut self,
        service: &mut FakeService,
        path: &mut PathOf<FakeService>,
        now: Duration,
    ) -> Result<Progress, EndGeneration> {
        if !service.is_stalled {
            for slot in std::mem::take(&mut service.calls) {
                service.release(path, slot, Some(SERVED));
            }
        }
        if !path.is_running() {
            return Ok(Progress::Idle);
        }
        if self.probe.take().is_some() {
            return Ok(Progress::ProbeAnswered);
        }
        while let Some(slot) = path.next_to_offer() {
            path.waiting.pop_front();
            let head = path.requests.offer(slot, 1, now).head;
            self.offered.last_mut().unwrap().push(head);
            if let Some((_, left)) =
                self.crashes.as_mut().filter(|(bad, left)| *bad == head && *left > 0)
            {
                *left -= 1;
                return Err(EndGeneration::Fault(Cause::Crash, None));
            }
            path.requests.set_owner(slot, RequestOwner::Host(Command::default()));
            service.calls.push(slot);
        }
        Ok(Progress::Moved)
    }

    fn examine(&mut self, _: &mut PathOf<FakeService>, _: Duration) -> Verdict {
        Verdict::Fine
    }

    fn exit(&mut self) -> Option<Cause> {
        None
    }

    fn probe(&self) -> Option<Probe> {
        self.probe
    }

    fn send_probe(&mut self, now: Duration) {
        self.probe = Some(Probe { event: 0, since: now });
    }

    fn inject(&mut self, _: Chaos) {}

    fn stop(&mut self) -> String {
        "it panicked".into()
    }

    fn restart(&mut self, _: Plan) -> Result<Result<(), String>, TenderError> {
        Ok(Ok(()))
    }

    fn advance(&mut self, _: &mut FakeService, _: Duration) -> Start {
        Start::Ready
    }

    fn begin(&mut self, _: &mut FakeService, _: &mut PathOf<FakeService>, _: Plan, _: Duration) {
        self.offered.push(Vec::new());
    }

    fn expect_doorbell(&mut self) -> bool {
        false
    }

    fn decline_doorbell(&self) {}
}

/// A tender that has just been elected, with `ports` ports.
fn elected(ports: u16) -> Tender<FakeComponent> {
    let config = BackendConfig {
        name: None,
        logging: Logging { is_json: false, level: String::new() },
        // The loop never reads this.
        service: ServiceConfig::Net { mtu: 0 },
        ports: Vec::new(),
        control: "".into(),
        component_image: None,
        domain: None,
        isolation: bulkhead_vmms::Isolation::Process,
        confinement: bulkhead_host::sandbox::confine::Confinement {
            account: None,
            landlock: false,
        },
        placement: Default::default(),
        policy: Policy {
            hang_budget: Duration::from_secs(1),
            stuck_after: Duration::from_secs(1),
            poll_limit: Duration::ZERO,
            rejuvenation: bulkhead_recovery::rejuvenation::Limits {
                age: None,
                requests: None,
                heap_bytes: None,
            },
            allow_chaos: false,
            ends_with_frontend: false,
        },
    };
    let entry = |number| PortEntry {
        number,
        id: u64::from(number) + 1,
        settings: [0; 8],
        handles: FdSlotReader::new(&()).unwrap(),
    };
    let table = FdSlot::new().unwrap();
    table.store(&PortTable { version: 1, entries: (0..ports).map(entry).collect() }).unwrap();
    let handles = CommonHandles::new(config, table.reader()).unwrap();
    let init = TenderInit { revision: 1, image: None, previous_image: None };
    let setup = Setup::new(&handles, init, "test").unwrap();
    let mut tender = setup.into_tender(FakeService::default(), FakeComponent::default(), false);
    tender.inherit().unwrap();
    tender
}

impl Tender<FakeComponent> {
    fn ring(&mut self, port: u16) -> &mut FakeRing {
        &mut self.path.ports.get(port).unwrap().endpoint
    }

    /// Turns the loop more often than any of these tests needs, and returns the state that it shows.
    fn settle(&mut self) -> State {
        for _ in 0..100 {
            let mut now = clock::now();
            self.step(&mut now).unwrap();
            self.housekeeping(now);
        }
        self.path.shared.state()
    }
}

#[test]
fn nothing_is_taken_before_the_fence_is_passed() {
    let mut tender = elected(1);
    tender.service.is_fenced_out = true;
    tender.ring(0).available.extend([0, 1]);
    assert_eq!(tender.settle(), State::Fencing);
    assert_eq!(tender.ring(0).available, [0, 1]);

    tender.service.is_fenced_out = false;
    assert_eq!(tender.settle(), State::Serving);
    assert_eq!(tender.ring(0).used, [(0, SERVED), (1, SERVED)]);
}

#[test]
fn a_replay_waits_for_the_old_calls_and_repeats_none_of_them() {
    let mut tender = elected(1);
    tender.service.is_stalled = true;
    tender.component.crashes = Some((2, 1));
    tender.ring(0).available.extend(0..4);
    assert_eq!(tender.settle(), State::Fencing);
    assert_eq!(tender.component.offered, [[0, 1, 2]]);

    tender.service.is_stalled = false;
    assert_eq!(tender.settle(), State::Serving);
    assert_eq!(tender.component.offered[1..], [[2, 3]]);
    assert_eq!(tender.ring(0).used, [0, 1, 2, 3].map(|head| (head, SERVED)));
    let record = tender.path.shared.record(0).unwrap();
    assert_eq!((record.replayed, record.message.printable().unwrap().as_str()), (2, "it panicked"));
}

#[test]
fn a_poison_request_fails_alone() {
    let mut tender = elected(1);
    tender.component.crashes = Some((1, u32::MAX));
    tender.ring(0).available.extend(0..3);
    assert_eq!(tender.settle(), State::Serving);
    assert_eq!(tender.ring(0).used, [(0, SERVED), (1, FAILED), (2, SERVED)]);
    assert_eq!(tender.path.shared.poisoned.get(), 1);
}

#[test]
fn a_greedy_port_leaves_slots_for_the_others() {
    let mut tender = elected(2);
    tender.service.is_stalled = true;
    tender.ring(0).available.extend(0..5000);
    tender.settle();
    tender.ring(1).available.extend(0..10);
    tender.settle();
    assert!(tender.ring(0).available.len() > 4500 && tender.ring(1).available.is_empty());
}

#[test]
fn a_stop_finishes_what_is_in_flight_and_takes_nothing_new() {
    let mut tender = elected(1);
    tender.service.is_stalled = true;
    tender.ring(0).available.push_back(0);
    tender.settle();
    tender.path.shared.stop.set(true);
    tender.settle();
    assert!(!tender.has_drained());

    tender.ring(0).available.push_back(1);
    tender.service.is_stalled = false;
    tender.serve().unwrap();
    assert_eq!(tender.ring(0).used, [(0, SERVED)]);
    assert_eq!(tender.ring(0).available, [1]);
}

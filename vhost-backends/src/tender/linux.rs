//! A Linux component: claiming a domain, and passing requests through its shadow queue.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::Chaos;
use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlot;
use bulkhead_host::ipc::signaller::Signaller;
use bulkhead_host::process::await_readable;
use bulkhead_linux::queue::{self, ProtocolViolation};
use bulkhead_linux::window::{Death, Queue, Sabotage, Stage, Text, Window, Word};
use bulkhead_recovery::deadline::{Deadline, Signs};
use bulkhead_recovery::detection::Verdict;
use bulkhead_recovery::escalation::Plan;
use bulkhead_recovery::takeover::{self, Fenced};
use bulkhead_recovery::{Cause, Failpoint};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;

use super::component::{Component, Probe, Start};
use super::data_path::BATCH;
use super::{Life, Tender, TenderError};
use crate::domain::{Calls, DomainHandles, Finished, Offered, Shadow, Spare, Store};
use crate::handles::BackendHandles;
use crate::services::blk::{DiskCalls, EngineGate};
use crate::shared::config::{DomainConfig, ServiceConfig};
use crate::shared::state::SharedState;
use crate::tender::requests::Turn;
use crate::vhost_user::MAX_QUEUE_SIZE;
use crate::vhost_user::poller::{Poller, Source, Watch};

/// Attaching may mean making a filesystem.
const DEADLINES_TO_ATTACH: u32 = 10;
const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;

/// The domain of one generation.
struct Domain {
    spare: Spare,
    window: Window,
    shadow: Shadow,
    calls: Calls,
    _watches: [Watch; 2],
    has_hung_up: bool,
    /// The number of the latest request that it has answered.
    latest_answered: u64,
    /// The next request is copied and never submitted, for an injected fault to hit.
    withholds: bool,
}

pub struct Linux {
    spares: FdSlot,
    store: Store,
    /// For the last flush, and to say that failed ones are to be remembered.
    image: Option<Fd>,
    is_disk: bool,
    serial: Option<String>,
    gate: Option<Rc<RefCell<EngineGate>>>,
    can_flush: bool,
    /// A write that the daemon has completed may die with it.
    always_flushes: bool,
    limit: Duration,
    shared: Rc<SharedState>,
    poller: Poller,
    /// A daemon could make a plain write to its eventfd block.
    signaller: Signaller,
    domain: Option<Domain>,
    deadline: Deadline,
    probe: Option<Probe>,
    last_event: u64,
    connection: u64,
    waits_for: String,
}

impl Linux {
    pub fn new(
        handles: &BackendHandles,
        (domains, config): (&DomainHandles, &DomainConfig),
        shared: &Rc<SharedState>,
        poller: &Poller,
    ) -> Result<Self, TenderError> {
        let (service, image) =
            (&handles.config.service, handles.disk.as_ref().zip(handles.config.service.disk()));
        let open = |(image, config): (&crate::services::blk::DiskImage, _)| {
            let handle = image.reopen(config).map_err(TenderError::Reopen)?;
            DiskCalls::new(image, handle, config, Rc::clone(shared)).map_err(TenderError::Uring)
        };
        // On the host, the daemon makes its own calls.
        let mut disk = image.filter(|_| config.vm.is_some()).map(open).transpose()?;
        for disk in disk.iter_mut() {
            disk.doubt_earlier_flushes();
            poller.watch_forever(disk.completions(), Source::Ring)?;
        }
        poller.watch_forever(domains.spares.outlet(), Source::Ring)?;
        let gate = image
            .filter(|(_, disk)| config.vm.is_none() && !disk.read_only)
            .map(|(image, disk)| EngineGate::new(image, disk, Rc::clone(shared)));
        Ok(Self {
            spares: domains.spares.clone(),
            store: Store {
                disk,
                disk_bytes: image.map_or(0, |(image, _)| image.bytes),
                read_only: image.is_some_and(|(_, config)| config.read_only),
                journal: service.files().map(|_| domains.journal.clone()),
                shared: Rc::clone(shared),
            },
            image: image
                .filter(|(_, config)| !config.read_only)
                .map(|(image, _)| image.locked.clone()),
            is_disk: service.is_disk(),
            serial: service.disk().map(|disk| disk.serial.clone()),
            gate: gate
                .transpose()
                .map_err(TenderError::Reopen)?
                .map(|gate| Rc::new(RefCell::new(gate))),
            can_flush: domains.offer.as_ref().is_some_and(|offer| offer.features & FLUSH != 0),
            always_flushes: matches!(service, ServiceConfig::Proxy(proxy) if !proxy.keeps_writes),
            limit: config.deadline,
            shared: Rc::clone(shared),
            poller: poller.clone(),
            signaller: Signaller::new().map_err(TenderError::Aio)?,
            domain: None,
            deadline: Deadline::new(config.deadline, Duration::ZERO),
            probe: None,
            last_event: 0,
            connection: 0,
            waits_for: String::new(),
        })
    }

    fn claim(&mut self, now: Duration) -> io::Result<()> {
        // The wish is withdrawn before the descriptor slot is emptied, or the supervisor would start one more.
        let (is_empty, was_wanted) = (self.spares.is_empty(), self.shared.wants_domain.is_set());
        self.shared.wants_domain.set(is_empty);
        let spare = (!is_empty).then(|| self.spares.take::<Spare>()).flatten();
        if !is_empty || !was_wanted {
            self.shared.announce();
        }
        // One that has died idle is no fault of this generation's.
        let Some(spare) = spare.filter(|spare| !has_hung_up(spare)) else { return Ok(()) };
        let window = Window::map(&spare.wiring.window, 0)?;
        window.set(Word::Connection, self.connection);
        let domain = Domain {
            _watches: [
                self.poller.watch(&spare.wiring.call.0, Source::Ring)?,
                self.poller.watch(&spare.lifeline, Source::Orders)?,
            ],
            shadow: Shadow::new(
                window.area(Queue::Requests),
                self.is_disk,
                self.serial.clone(),
                self.gate.clone(),
            ),
            calls: Calls::new(&spare.wiring.window, &window)?,
            spare,
            window,
            has_hung_up: false,
            latest_answered: 0,
            withholds: false,
        };
        rustix::io::write(&domain.spare.lifeline, &[1])?;
        self.shared.component_pid.set(domain.spare.pid as u32);
        (self.domain, self.deadline) =
            (Some(domain), Deadline::new(self.limit * DEADLINES_TO_ATTACH, now));
        Ok(())
    }

    fn ring(&self) {
        self.domain
            .iter()
            .for_each(|domain| _ = self.signaller.signal(&domain.spare.wiring.bell.0));
    }

    /// Returns whether anything moved.
    fn serve_calls(&mut self, now: Duration) -> Result<bool, ProtocolViolation> {
        let Some(domain) = &mut self.domain else { return Ok(false) };
        let moved = self.store.serve(&mut domain.calls, now)?;
        if domain.calls.needs_signal() {
            self.ring();
        }
        Ok(moved)
    }

    fn signs(&self, oldest: Option<u64>) -> Signs {
        self.domain.as_ref().map_or(Signs::default(), |domain| {
            let [sent, done] = queue::counts(&domain.window.area(Queue::Disk));
            Signs {
                oldest,
                latest_answered: domain.latest_answered,
                probe_is_out: self.probe.is_some(),
                has_io_outstanding: sent != done
                    || domain.shadow.is_holding
                    || domain.window.get(Word::Busy) != 0,
                io_done: done.into(),
                needs_certainty: false,
            }
        })
    }

    fn show_wait(&mut self, waits_for: String) {
        if self.waits_for != waits_for {
            self.shared.domain_waits.say(&waits_for);
            self.waits_for = waits_for;
        }
    }
}

fn has_hung_up(spare: &Spare) -> bool {
    await_readable(&[spare.lifeline.as_fd()], Some(Duration::ZERO))
}

impl Tender<Linux> {
    fn offer(&mut self, now: Duration) -> bool {
        let waited = self.waiting.len();
        while let Some(&slot) =
            self.waiting.front().filter(|&&slot| self.escalation.admits(self.requests[slot].serial))
        {
            let (request, linux) = (&self.requests[slot], &mut self.component);
            let Some(domain) = &mut linux.domain else { break };
            // A tenant that cannot flush takes every completed write to be durable.
            let tenant_flushes =
                self.links.get(request.port).is_some_and(|link| link.features() & FLUSH != 0);
            let ticket =
                u64::from(request.queue) * u64::from(MAX_QUEUE_SIZE) + u64::from(request.head);
            match domain.shadow.copy_in(
                slot,
                &request.chain,
                linux.can_flush && (linux.always_flushes || !tenant_flushes),
            ) {
                Offered::NoRoom => break,
                Offered::Answered(written) => {
                    self.waiting.pop_front();
                    self.release(slot, Some(written));
                }
                Offered::Copied(place) if !request.chain.was_truncated() => {
                    self.submit(slot, place, ticket, now)
                }
                // Zeros that stand in for vanished tenant memory must not reach the disk.
                Offered::Copied(place) => {
                    domain.shadow.withdraw(place);
                    self.fail(slot);
                }
                Offered::Malformed => {
                    self.shared.rejected.add(1);
                    self.fail(slot);
                }
            }
        }
        self.waiting.len() != waited
    }

    fn submit(&mut self, slot: usize, place: usize, ticket: u64, now: Duration) {
        self.waiting.pop_front();
        self.inject_before(self.requests[slot].serial);
        self.component.last_event += 1;
        self.requests.offer(slot, self.component.last_event, now);
        if let Some(domain) = self.component.domain.as_mut()
            && !std::mem::take(&mut domain.withholds)
        {
            domain.shadow.submit(place, ticket, now);
        }
    }

    fn collect(&mut self, now: Duration) -> Result<bool, ProtocolViolation> {
        let (linux, mut finished, mut replies) = (&mut self.component, Vec::new(), 0);
        let Some(domain) = &mut linux.domain else { return Ok(false) };
        let flush_failed = linux.image.as_ref().map(|_| &self.shared.flush_failed);
        let mut outcome = Ok(true);
        while replies < BATCH && outcome == Ok(true) {
            outcome = domain.shadow.copy_out(&self.requests, flush_failed, &mut finished);
            replies += usize::from(outcome == Ok(true));
        }
        domain.shadow.flush_if_due();
        domain.shadow.retry_if_due(now);
        for Finished { slot, .. } in &finished {
            if let Turn::Component { event, .. } = self.requests[*slot].turn() {
                domain.latest_answered = domain.latest_answered.max(event);
            }
        }
        let is_alive =
            linux.probe.is_some_and(|probe| domain.window.get(Word::Alive) == probe.event);
        for Finished { slot, written } in finished {
            self.shared.pass(Failpoint::ReplyWritten);
            self.detector.answered(now);
            self.release(slot, (!self.requests[slot].orphaned).then_some(written));
        }
        outcome?;
        if is_alive {
            self.probe_answered(now);
        }
        Ok(replies > 0 || is_alive)
    }

    fn exchange_copies(&mut self, now: Duration) -> Result<bool, ProtocolViolation> {
        let moved = self.component.serve_calls(now)? | self.collect(now)? | self.offer(now);
        let linux = &mut self.component;
        if let Some(domain) = &mut linux.domain
            && domain.shadow.queue.needs_kick()
        {
            self.shared.pass(Failpoint::RequestsCopied);
            // A disk's daemon on the host has this bell to itself, and the init has the other.
            let wiring = &domain.spare.wiring;
            let _ =
                linux.signaller.signal(if linux.is_disk { &wiring.kick.0 } else { &wiring.bell.0 });
            self.shared.pass(Failpoint::CallsSubmitted);
        }
        // A domain cannot give one request back.
        if self.component.waits_for_room()
            && self.requests.iter().any(|(_, request)| request.orphaned)
        {
            self.rejuvenate("a queue was stopped while the disk was full", now);
        }
        Ok(moved)
    }
}

impl Component for Linux {
    fn exchange(tender: &mut Tender<Self>, now: Duration) -> bool {
        matches!(tender.life, Life::Running)
            && tender.exchange_copies(now).unwrap_or_else(|protocol_violation| {
                tender.fault(Cause::BadCommand, Some(protocol_violation.to_string()));
                true
            })
    }

    fn examine(tender: &mut Tender<Self>, now: Duration) -> Verdict {
        let signs =
            tender.component.signs(tender.requests.oldest_unanswered().map(|(event, _)| event));
        let needs_certainty = tender.escalation.needs_certainty();
        tender.component.deadline.check(now, Signs { needs_certainty, ..signs })
    }

    fn begin(
        Tender { component: linux, shared, .. }: &mut Tender<Self>,
        plan: Plan,
        now: Duration,
    ) {
        linux.deadline = Deadline::new(linux.limit * plan.budget_factor, now);
        for domain in linux.domain.iter() {
            shared.snapshot_bytes.set(domain.spare.snapshot_bytes);
            if linux.image.is_some() && domain.window.get(Word::FlushFailed) != 0 {
                shared.flush_failed.set(true);
            }
        }
    }

    fn follow_frontend(tender: &mut Tender<Self>) {
        let (linux, connection) = (
            &mut tender.component,
            tender.links.iter().map(|link| link.connection()).max().unwrap_or(0),
        );
        if std::mem::replace(&mut linux.connection, connection) != connection {
            linux.domain.iter().for_each(|domain| domain.window.set(Word::Connection, connection));
            linux.ring();
        }
    }

    fn exit(&mut self) -> Option<Cause> {
        let domain = self.domain.as_ref()?;
        match domain.window.get(Word::Death) {
            0 => domain.has_hung_up.then_some(Cause::Killed),
            death if death == Death::Killed as u64 => Some(Cause::Killed),
            _ => Some(Cause::Crash),
        }
    }

    fn stop(&mut self) -> String {
        self.probe = None;
        self.shared.component_pid.set(0u32);
        self.show_wait(String::new());
        self.domain.take().map(|domain| domain.window.read(Text::Message)).unwrap_or_default()
    }

    fn restart(&mut self, _: Plan) -> Result<Result<(), String>, TenderError> {
        Ok(Ok(()))
    }

    fn advance(&mut self, now: Duration) -> Start {
        if let Some(Err(error)) = self.domain.is_none().then(|| self.claim(now)) {
            return Start::Failed(format!("cannot claim the domain: {error}"));
        }
        let (served, has_died) = (self.serve_calls(now), self.exit().is_some());
        let Some(domain) = &self.domain else {
            return if self.shared.lacks_domain.is_set() { Start::Held } else { Start::Pending };
        };
        let (is_serving, message) =
            (domain.window.has_reached(Stage::Serving), domain.window.read(Text::Message));
        let signs = self.signs(Some(0));
        match served {
            Err(protocol_violation) => Start::Failed(protocol_violation.to_string()),
            _ if has_died => Start::Failed(message),
            _ if is_serving => {
                self.show_wait(String::new());
                Start::Ready
            }
            _ if matches!(self.deadline.check(now, signs), Verdict::Fault(_)) => {
                Start::Failed("the domain did not attach its data in time".into())
            }
            _ => {
                self.show_wait(message);
                if self.waits_for.is_empty() && !self.waits_for_room() {
                    Start::Pending
                } else {
                    Start::Held
                }
            }
        }
    }

    fn probe(&mut self) -> &mut Option<Probe> {
        &mut self.probe
    }

    fn send_probe(&mut self, now: Duration) {
        if let Some(domain) = self.domain.as_ref().filter(|_| self.probe.is_none()) {
            self.last_event += 1;
            self.probe = Some(Probe { event: self.last_event, since: now });
            domain.window.set(Word::Probe, self.last_event);
            self.ring();
        }
    }

    fn commit(&mut self, fault: Chaos, _: u64) {
        let Some(domain) = &mut self.domain else { return };
        let sabotage = match fault {
            Chaos::Crash => Some(Sabotage::KillDaemon),
            Chaos::Hang => Some(Sabotage::StopDaemon),
            Chaos::PanicKernel => Some(Sabotage::PanicKernel),
            Chaos::Drop => None,
            Chaos::Leak | Chaos::BitFlip => return,
        };
        domain.withholds = true;
        sabotage.into_iter().for_each(|sabotage| domain.window.set(Word::Chaos, sabotage as u64));
        self.ring();
    }

    fn expect_doorbell(&self) -> bool {
        self.domain.as_ref().is_some_and(|domain| domain.shadow.queue.expect_signal())
    }

    fn decline_doorbell(&self) {
        self.domain.iter().for_each(|domain| domain.shadow.queue.decline_signal());
    }

    fn set_time(&mut self, _: Duration) {
        self.domain.iter_mut().for_each(|domain| domain.has_hung_up = has_hung_up(&domain.spare));
    }

    fn pass_fence(&mut self) -> io::Result<Option<Fenced>> {
        match &mut self.store.disk {
            Some(disk) => takeover::try_pass(disk.fence()),
            // The next domain waits for the last before it touches any data, and neither touches a tenant.
            None => takeover::try_pass(&mut takeover::NoLateCalls),
        }
    }

    fn is_quiet(&mut self, now: Duration) -> bool {
        self.store.wind_down(now)
    }

    fn waits_for_room(&self) -> bool {
        self.store.disk.as_ref().is_some_and(|disk| disk.held() > 0)
            || self.domain.as_ref().is_some_and(|domain| domain.shadow.is_holding)
    }

    fn next_due(&self) -> Option<Duration> {
        self.store
            .disk
            .as_ref()
            .and_then(DiskCalls::next_due)
            .or_else(|| self.domain.as_ref()?.shadow.next_due())
    }

    fn flush_now(&mut self) {
        self.shared.in_host_call.set(true);
        if self.image.as_ref().is_some_and(|image| image.sync_data().is_err()) {
            self.shared.flush_failed.set(true);
        }
    }
}

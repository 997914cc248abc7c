//! A share's tender: it passes the component's orders to the workers, and their outcomes back.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bulkhead_abi::fs::{Completion, FsPage, OP_ORDER, Order, SHOWN_BYTES};
use bulkhead_abi::{Call, Chaos, Command, Event, Request, Settings, store_bytes};
use bulkhead_host::ipc::Fd;
use bulkhead_host::sandbox::confine::{ConfineError, Confinement, Syscalls};
use bulkhead_recovery::Failpoint;
use rustix::fs::{Access, AtFlags, accessat, fstat};
use rustix::process::geteuid;

use super::directory::SharedDirectory;
use super::share::{CallReport, EarlierProgress, EndedTransfer, Share};
use super::{device, grant, syscalls};
use crate::shared::config::ShareConfig;
use crate::shared::state::SharedState;
use crate::tender::TenderError;
use crate::tender::component::EndGeneration;
use crate::tender::data_path::Generation;
use crate::tender::grant::{Violation, require};
use crate::tender::ports::NewPort;
use crate::tender::requests::{InFlight, RequestOwner, Requests};
use crate::tender::sealed::{Instance, SealedService, describe_request};
use crate::tender::service::{PathOf, Service};
use crate::tender::start::Setup;
use crate::vhost_user::poller::Source;
use crate::vhost_user::{Chain, Device, Direction, Migration, PortError, SocketPort};

/// The file service.
pub struct Fs {
    share: Share,
    config: ShareConfig,
    root: Fd,
    /// No tender of this backend has served yet.
    is_first: bool,
}

impl Fs {
    pub fn open(
        setup: &Setup,
        directory: &SharedDirectory,
        config: &ShareConfig,
    ) -> Result<Self, TenderError> {
        let share =
            Share::new(directory, config, SharedState::open(setup.handles.shared.clone())?)?;
        setup.poller.watch_forever(share.doorbell(), Source::Ring)?;
        Ok(Self {
            share,
            config: config.clone(),
            root: directory.root.clone(),
            is_first: !setup.shared.generation.is_set(),
        })
    }

    fn complete(&mut self, path: &mut PathOf<Self>, slot: usize, completion: Completion) {
        let Completion { reply, written, counts } = completion;
        path.requests[slot].chain.write(0, &reply);
        path.shared.pass(Failpoint::ReplyWritten);
        self.share.commit(slot, &counts, written);
        self.release(path, slot, Some(written));
    }

    /// Begins the saves and loads that frontends have asked for.
    fn begin_transfers(&mut self, path: &mut PathOf<Self>) {
        for port in path.ports.iter() {
            let number = port.state.number;
            if !self.share.is_transferring(number)
                && let Some(transfer) = port.endpoint.begin_transfer()
            {
                self.share.begin_transfer(number, transfer);
            }
        }
    }

    /// Lets frontends have the results of their saves and loads. Returns whether there were any.
    fn end_transfers(&mut self, path: &mut PathOf<Self>) -> bool {
        let mut has_ended = false;
        while let Some(EndedTransfer { port, file, outcome }) = self.share.next_ended_transfer() {
            if let Some(port) = path.ports.get(port) {
                port.endpoint
                    .end_transfer(&file, outcome.as_ref().map_err(|error| error as _).copied());
            }
            self.begin_transfers(path);
            has_ended = true;
        }
        has_ended
    }

    /// Tells the component whether the request's tenant has the share to itself.
    fn show_if_alone(&mut self, path: &mut PathOf<Self>, page: &FsPage, slot: usize) {
        let InFlight { id, port, .. } = path.requests[slot];
        let own = path.ports.get(port).map_or(0, |port| port.in_flight);
        let is_alone = self.share.mark_alone(slot, own == path.requests.len(), path.turn_began);
        page.mailbox(id).is_alone.store(is_alone.into(), Relaxed);
    }
}

/// Makes the component crash at its next event, if the operator has armed this failpoint. Returns whether it will.
fn crash_component_at(
    failpoint: Failpoint,
    path: &PathOf<Fs>,
    instance: &mut Instance<FsPage>,
) -> bool {
    let is_reached = path.shared.reaches(failpoint);
    if is_reached {
        instance.post(Event::Chaos(Chaos::Crash, 0));
    }
    is_reached
}

impl Service for Fs {
    type Endpoint = SocketPort;

    const HAS_SEVERAL_TENANTS: bool = true;

    fn device(&self) -> Device {
        let migration = if self.config.is_migratable {
            Migration::Stateful
        } else {
            Migration::StatefulUnderQemu
        };
        device::device(self.config.tag.as_ref(), migration)
    }

    fn open_port(&mut self, port: NewPort) -> Result<SocketPort, PortError> {
        port.open_as_socket()
    }

    /// Registers the new requests. A request bypasses the component for now if a dead tender had already
    /// committed it, or had left its call unresolved.
    fn on_taken(&mut self, path: &mut PathOf<Self>, _: u16, count: usize, now: Duration) {
        for slot in path.waiting.split_off(path.waiting.len() - count) {
            match self.share.receive(slot, &path.requests[slot], now) {
                EarlierProgress::Committed(written) => self.release(path, slot, Some(written)),
                EarlierProgress::Unresolved => {
                    path.requests.set_owner(slot, RequestOwner::Host(Command::default()))
                }
                EarlierProgress::Nothing => path.waiting.push_back(slot),
            }
        }
    }

    fn write_failure(&self, _: &Device, chain: &Chain) -> u32 {
        device::fail(chain)
    }

    fn hand_back(&mut self, path: &mut PathOf<Self>, slot: usize, written: Option<u32>) {
        path.hand_back(slot, written);
        self.share.release(slot, written.is_some());
    }

    fn withdraw(&mut self, requests: &Requests, is_chosen: fn(&InFlight) -> bool) -> Vec<usize> {
        self.share.withdraw(|slot| is_chosen(&requests[slot]))
    }

    fn is_quiet(&mut self, _: Duration) -> bool {
        self.share.is_quiet()
    }

    fn is_held(&self, slot: usize) -> bool {
        self.share.waits_for_lock(slot) || self.share.waits_for_leases(slot)
    }

    fn waits_by_choice(&self, slot: usize) -> bool {
        self.share.has_waited_for_lock(slot) || self.share.waits_for_leases(slot)
    }

    fn on_elected(&mut self, _: &mut PathOf<Self>) {
        self.share.inherit();
    }

    fn on_frontends_changed(&mut self, path: &mut PathOf<Self>) {
        self.share.follow_ports(|port| {
            path.ports.get(port).map_or((0, 0), |port| (port.connection(), port.endpoint.resets()))
        });
        self.begin_transfers(path);
    }

    fn publish(&self) {
        self.share.publish();
    }

    fn set_polling(&self, time: Duration) {
        self.share.set_polling(time);
    }

    fn busy_threads(&self) -> usize {
        self.share.busy_threads()
    }

    fn before_sleep(&mut self, _: &mut PathOf<Self>, _: Duration) -> bool {
        self.share.expect_doorbell(true)
    }

    fn after_sleep(&mut self) {
        self.share.expect_doorbell(false);
    }

    fn next_due(&self, _: &mut PathOf<Self>, _: Duration) -> Option<Duration> {
        self.share.next_due()
    }
}

impl SealedService for Fs {
    type Page = FsPage;
    type Action = Order;

    fn syscalls() -> Result<Syscalls, ConfineError> {
        syscalls::for_tender()
    }

    fn confine(&self, confinement: Confinement) -> Result<(), TenderError> {
        self.config.sandbox().apply(confinement, &self.root)?;
        // Refuse at the start a directory that the tender's user cannot enter. Two cases are not checked. A
        // tender that impersonates other users may have no rights of its own on a network filesystem. And if
        // the tender's user owns the directory, a tenant may have taken the owner's rights away with `chmod`.
        let is_foreign = fstat(&self.root).is_ok_and(|root| root.st_uid != geteuid().as_raw());
        if !self.config.impersonates && is_foreign && self.is_first {
            accessat(&self.root, ".", Access::EXEC_OK, AtFlags::EACCESS).map_err(|errno| {
                TenderError::Resource(
                    "the tender's user cannot enter the shared directory",
                    errno.into(),
                )
            })?;
        }
        Ok(())
    }

    fn start_threads(&self) -> io::Result<()> {
        self.share.start_workers()
    }

    fn configure(&mut self, _: &mut PathOf<Self>, instance: &mut Instance<FsPage>) {
        // A share's settings are too long for the event, so they go in the page.
        instance.page().settings.write(&self.config.settings);
        instance.post(Event::Configure([0; size_of::<Settings>()]));
    }

    fn offer(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<FsPage>,
        slot: usize,
    ) -> Request {
        self.share.unstage(slot);
        self.show_if_alone(path, instance.page(), slot);
        let request = &path.requests[slot];
        let mut bytes = [0; SHOWN_BYTES];
        let bytes = &mut bytes[..SHOWN_BYTES.min(request.chain.len(Direction::Readable) as usize)];
        request.chain.read(0, bytes);
        let mailbox = instance.page().mailbox(request.id);
        store_bytes(&mailbox.request, bytes);
        mailbox.options.store(self.share.options(request.port), Relaxed);
        describe_request(request, 0)
    }

    fn before_offer(&mut self, path: &PathOf<Self>, instance: &mut Instance<FsPage>) {
        crash_component_at(Failpoint::BeforeCall, path, instance);
    }

    fn check(
        &self,
        command: &Command,
        request: &InFlight,
        page: &FsPage,
    ) -> Result<Order, Violation> {
        require(command.call.op == OP_ORDER, Violation::UnknownOp(command.call.op))?;
        let order = page.mailbox(request.id).message.read().ok_or(Violation::Unreadable)?;
        grant::check(&order, &request.chain, self.config.settings.read_only)?;
        Ok(order)
    }

    fn execute(
        &mut self,
        path: &mut PathOf<Self>,
        _: &mut Instance<FsPage>,
        slot: usize,
        order: Order,
        now: Duration,
    ) {
        match order {
            Order::Call(call) => self.share.call(slot, call, now),
            Order::LastCall(call, prediction) => {
                self.share.predict(slot, prediction);
                self.share.call(slot, call, now);
            }
            Order::Begin(options) => self.share.begin(slot, options),
            Order::AwaitLeases(millis) => {
                self.share.await_leases(slot, Duration::from_millis(millis.into()), now)
            }
            Order::Interrupt(victim) => self.share.interrupt(slot, path.requests.find(victim)),
            Order::Stage { counts, next } => self.share.stage(slot, &counts, next),
            Order::Complete(completion) => return self.complete(path, slot, completion),
        }
        path.requests.set_owner(slot, RequestOwner::Host(Command::default()));
    }

    fn poll(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<FsPage>,
        now: Duration,
    ) -> Result<bool, EndGeneration> {
        let mut moved = false;
        while let Some((slot, report)) = self.share.next_report(now) {
            moved |= matches!(report, CallReport::Finished(_));
            let request = &path.requests[slot];
            match report {
                CallReport::Waiting => path.clear_suspect(slot),
                CallReport::Finished(_) if request.orphaned => self.release(path, slot, None),
                CallReport::Finished(_) if !path.is_running() => {
                    path.requests.set_owner(slot, RequestOwner::Tender)
                }
                // A dead tender began this call and a worker has now resolved it. The component has not seen
                // the request yet, so queue the request to be offered.
                CallReport::Finished(_) if request.id == 0 => {
                    path.requests.set_owner(slot, RequestOwner::Tender);
                    path.waiting.push_back(slot);
                }
                CallReport::Finished(outcome) => {
                    let crashes = crash_component_at(Failpoint::AfterCall, path, instance);
                    let predicted = self.share.predicted_completion(slot, &outcome);
                    if let Some(completion) = predicted.filter(|_| !crashes) {
                        self.complete(path, slot, completion);
                        continue;
                    }
                    let call = Call { request: request.id, ..Call::default() };
                    instance.page().mailbox(request.id).message.write_bytes(&outcome);
                    self.show_if_alone(path, instance.page(), slot);
                    instance.post_outcome(&mut path.requests, slot, (call, Ok(())), now);
                }
            }
        }
        // Closing and counting files can wait until a recovery is over.
        if path.generation == Generation::Serving {
            moved |= self.share.do_background_work(now);
        }
        if self.share.is_inheriting() && path.ports.inherited() == 0 {
            self.share.end_inheritance();
        }
        Ok(self.end_transfers(path) || moved)
    }
}

//! A disk's tender: it makes the component's calls, and follows the changes that image jobs make.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use bulkhead_abi::blk::{DiskPage, FLATTEN_FAILED, SCRATCH_IN_WINDOW};
use bulkhead_abi::{Call, Command, Event, HostError, Request, Window};
use bulkhead_host::ipc::Fd;
use bulkhead_host::sandbox::confine::{ConfineError, Syscalls};
use bulkhead_recovery::takeover::{self, Fenced};
use bulkhead_recovery::{Cause, Failpoint};
use zerocopy::transmute;

use super::calls::{CallStatus, DiskCalls};
use super::grant::{DiskAction, DiskGrant};
use super::hold::HoldWord;
use super::host_call::{DiskOp, HostCall};
use super::image::DiskImage;
use super::limits::RateLimit;
use super::ownership::OwnershipFollower;
use super::page::{copy_journal, error_message};
use super::{flatten, syscalls, write_cache};
use crate::shared::config::DiskConfig;
use crate::shared::handles::Roles;
use crate::tender::TenderError;
use crate::tender::component::EndGeneration;
use crate::tender::grant::Violation;
use crate::tender::ports::NewPort;
use crate::tender::requests::{InFlight, RequestOwner, Requests};
use crate::tender::sealed::{Instance, SealedService, describe_request};
use crate::tender::service::{PathOf, Service};
use crate::tender::start::Setup;
use crate::vhost_user::{Chain, Device, Direction, PortError, SocketPort, TenantMemory};

/// A hold that lasts longer than this is shown in the status, and no longer keeps a ring from stopping.
const USUAL_HOLD: Duration = Duration::from_secs(1);

/// The disk service.
pub struct Blk {
    image: DiskImage,
    config: DiskConfig,
    calls: DiskCalls,
    grant: DiskGrant,
    rate_limit: RateLimit,
    roles: Roles,
    /// None unless the image is handed over between backends.
    ownership: Option<OwnershipFollower>,
    /// The state's `epoch` when the component was last configured.
    epoch: Option<u64>,
    /// How many of the component's reports of a damaged image have been passed on.
    error_count: u32,
    /// A request was withdrawn after the component had begun work on it. Other requests may be waiting for that
    /// work, so an image with layers then needs a new generation.
    has_abandoned_work: bool,
    /// An image job's hold that passed its deadline, so that this generation serves in spite of it. The
    /// component's qcow2 tables may be out of date, so it may read and overwrite, but allocate nothing.
    overdue_hold: Option<HoldWord>,
    /// The image has grown while this generation was working on requests.
    is_outdated: bool,
    /// A window's file, and a mapping of it that stays for as long as the kernel has calls on its scratch.
    scratch: Option<(Fd, Rc<TenantMemory>)>,
}

impl Blk {
    pub fn open(
        setup: &Setup,
        image: &DiskImage,
        config: &DiskConfig,
    ) -> Result<Self, TenderError> {
        Ok(Self {
            calls: DiskCalls::open(setup, image, config)?,
            image: image.clone(),
            config: config.clone(),
            // An empty grant. `configure` sets the real one for each generation.
            grant: DiskGrant { bytes: 0, read_only: true, layers: 0 },
            rate_limit: RateLimit::default(),
            roles: setup.handles.roles.clone(),
            ownership: config.is_handed_over().then(OwnershipFollower::default),
            epoch: None,
            error_count: 0,
            has_abandoned_work: false,
            overdue_hold: None,
            is_outdated: false,
            scratch: None,
        })
    }

    /// See [`OwnershipFollower::follow`].
    fn follow_ownership(&mut self, path: &mut PathOf<Self>) -> bool {
        let Some((ownership, port)) = self.ownership.as_mut().zip(path.ports.get(0)) else {
            return false;
        };
        let disk = (&*self.calls.state, self.calls.handle());
        ownership.follow(&mut port.endpoint, disk, &path.shared).unwrap_or_else(|error| {
            port.state.report_error(&error);
            false
        })
    }

    /// The part of the scratch that a call names, as if it were a request's buffer.
    fn scratch_chain(&mut self, window: &Fd, call: HostCall) -> Option<Chain> {
        if self.scratch.as_ref().is_none_or(|(mapped, _)| mapped != window) {
            let memory =
                TenantMemory::of_file(window.clone(), size_of::<Window<DiskPage>>() as u64).ok()?;
            self.scratch = Some((window.clone(), Rc::new(memory)));
        }
        let (_, memory) = self.scratch.as_ref()?;
        let span = memory.guest_span(SCRATCH_IN_WINDOW as u64 + u64::from(call.start), call.len)?;
        Some(Chain::of(memory, call.op.payload()?, span))
    }

    /// Carries out the rest of a command once its call is over. A call that completes its request
    /// still does so after its generation has ended, which spares a slow disk the replay.
    #[inline]
    fn conclude(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<DiskPage>,
        (slot, Command { call, reply }): (usize, Command),
        result: Result<(), HostError>,
        now: Duration,
    ) {
        let request = &path.requests[slot];
        if request.orphaned {
            return self.release(path, slot, None);
        }
        if result.is_ok() {
            request.chain.write(reply.at, &reply.bytes[..reply.len.into()]);
            path.shared.pass(Failpoint::ReplyWritten);
        }
        if result.is_ok() && call.completes != 0 && flatten::is_own(request) {
            self.calls.state.flattened.set(call.offset);
            self.release(path, slot, None);
        } else if result.is_ok() && call.completes != 0 {
            self.release(path, slot, Some(reply.written));
        } else if path.is_running() {
            instance.post_outcome(&mut path.requests, slot, (call, result), now);
        } else {
            path.requests.set_owner(slot, RequestOwner::Tender);
        }
    }

    /// For an image with layers: publishes the component's error reports, wakes sleeping requests, and ends the
    /// generation if it cannot go on.
    fn watch_layers(&mut self, path: &PathOf<Self>, page: &DiskPage) -> Result<(), EndGeneration> {
        let error_count = page.error_count.load(Acquire);
        if std::mem::replace(&mut self.error_count, error_count) != error_count {
            self.calls.state.image_errors.say(&error_message(page));
        }
        if self.calls.has_sleepers() {
            self.calls.wake(page.wakes.load(Acquire));
        }
        if self.has_abandoned_work {
            Err(EndGeneration::Rejuvenate("a queue was stopped in the middle of a request"))
        } else if self.is_outdated {
            Err(EndGeneration::Rejuvenate("the image has grown in the middle of a request"))
        } else if self.calls.has_sleepers()
            && self.calls.is_idle()
            && path.requests.at_component() == 0
        {
            let message = "its requests all wait for each other";
            Err(EndGeneration::Fault(Cause::LostRequest, Some(message.into())))
        } else {
            Ok(())
        }
    }
}

impl Service for Blk {
    type Endpoint = SocketPort;

    const HAS_SEVERAL_TENANTS: bool = false;

    fn device(&self) -> Device {
        self.image.device(&self.config, self.calls.state.bytes.get())
    }

    fn open_port(&mut self, port: NewPort) -> Result<SocketPort, PortError> {
        port.open_as_socket()
    }

    fn max_taken_at_once(&self) -> usize {
        self.rate_limit.max_taken_at_once()
    }

    fn on_taken(&mut self, path: &mut PathOf<Self>, port: u16, count: usize, now: Duration) {
        self.rate_limit.charge(path, port, count, now);
    }

    #[inline]
    fn hand_back(&mut self, path: &mut PathOf<Self>, slot: usize, written: Option<u32>) {
        let request = &path.requests[slot];
        self.has_abandoned_work |= request.orphaned && request.commands > 0;
        if !flatten::is_own(request) {
            return path.hand_back(slot, written);
        }
        self.calls.own_slot = None;
        // The tender's own request is given a length only when it is failed as poison.
        if written.is_some() {
            self.calls.state.flattened.set(FLATTEN_FAILED);
        }
    }

    fn withdraw(&mut self, requests: &Requests, is_chosen: fn(&InFlight) -> bool) -> Vec<usize> {
        self.calls.withdraw(|slot| is_chosen(&requests[slot]))
    }

    fn busy_threads(&self) -> usize {
        self.calls.busy_threads()
    }

    fn is_quiet(&mut self, _: Duration) -> bool {
        self.calls.is_quiet()
    }

    fn held_for_room(&self) -> usize {
        self.calls.held()
    }

    fn is_held(&self, slot: usize) -> bool {
        self.calls.is_held(slot)
    }

    fn holds_every_request(&self, now: Duration) -> bool {
        let since = self.calls.state.hold.time();
        !since.is_zero() && now > since + USUAL_HOLD
    }

    fn on_elected(&mut self, path: &mut PathOf<Self>) {
        if path.shared.generation.is_set() {
            self.calls.recheck_earlier_flushes();
        }
        // The disk may have grown while this tender stood by, and frontends are answered before any generation.
        path.ports.change_device(self.device());
        self.rate_limit.follow(&self.calls.state, path);
    }

    fn try_pass_fence(&mut self) -> io::Result<Option<Fenced>> {
        takeover::try_pass(self.calls.fence())
    }

    fn on_fence_passed(&mut self, path: &mut PathOf<Self>) {
        self.follow_ownership(path);
    }

    fn on_frontends_changed(&mut self, path: &mut PathOf<Self>) {
        self.follow_ownership(path);
    }

    fn before_sleep(&mut self, path: &mut PathOf<Self>, _: Duration) -> bool {
        self.follow_ownership(path)
    }

    fn on_stop(&mut self) {
        self.calls.flush_now();
    }

    fn housekeeping(&mut self, path: &mut PathOf<Self>, _: Duration) {
        self.rate_limit.follow(&self.calls.state, path);
        self.calls.state.copy.cancel_if_orphaned(&self.roles);
        if path.is_running() {
            self.follow_ownership(path);
        }
    }

    fn next_due(&self, path: &mut PathOf<Self>, _: Duration) -> Option<Duration> {
        let awaits_image_job = path.is_running() && self.overdue_hold.is_none();
        let hold = HoldWord::of(&self.calls.state).filter(|_| awaits_image_job);
        hold.map(HoldWord::deadline).into_iter().chain(self.calls.next_due()).min()
    }
}

impl SealedService for Blk {
    type Page = DiskPage;
    type Action = (DiskAction, Command);

    fn syscalls() -> Result<Syscalls, ConfineError> {
        syscalls::for_tender()
    }

    fn holds_keys(&self) -> bool {
        self.image.has_keys
    }

    /// Gives the component the disk's size, layers and journal. Besides at the start of a generation, this is
    /// called for a running one that has no request, once the image has grown.
    fn configure(&mut self, path: &mut PathOf<Self>, instance: &mut Instance<DiskPage>) {
        let (state, config) = (&self.calls.state, &self.config);
        let epoch = state.epoch.get();
        let bytes = state.bytes.get();
        let layers = config.layers();
        if layers > 0 {
            let page = instance.page();
            for index in 0..layers.into() {
                page.layers.set(index, state.layers.get(index));
            }
            page.layers.copy_keys_from(&state.layers);
            copy_journal(state, page);
            self.error_count = page.error_count.load(Relaxed);
            self.overdue_hold = None;
            self.is_outdated = false;
            self.has_abandoned_work = false;
        }
        self.grant = DiskGrant { bytes: state.reach.get(), read_only: config.read_only, layers };
        instance.post(Event::Configure(transmute!(self.image.settings(config, bytes))));
        if self.epoch.replace(epoch) != Some(epoch) {
            path.ports.change_device(self.image.device(config, bytes));
            state.followed.set(epoch);
            path.shared.announce();
        }
    }

    /// Requests wait while an image job changes the image, unless that takes too long.
    fn may_offer(&mut self, path: &mut PathOf<Self>, instance: &mut Instance<DiskPage>) -> bool {
        let state = &self.calls.state;
        let hold = HoldWord::of(state);
        let is_idle = path.waiting.len() == path.requests.len();
        let is_ending = self.has_abandoned_work && self.grant.has_layers();
        let has_changed = hold.is_none() && self.epoch != Some(state.epoch.get())
            || self.overdue_hold.is_some_and(|overdue| hold != Some(overdue));
        if has_changed && self.grant.has_layers() && !is_idle {
            self.is_outdated = true;
            return false;
        }
        if has_changed {
            self.configure(path, instance);
            return self.may_offer(path, instance);
        }
        let Some(hold) = hold else { return !is_ending };
        if is_idle && !hold.is_in_force(state) {
            hold.put_in_force(state);
            path.shared.announce();
        }
        if path.turn_began < hold.deadline() {
            return false;
        }
        if hold.is_pinned() {
            self.overdue_hold = Some(hold);
            return !is_ending;
        }
        hold.cancel(state);
        self.may_offer(path, instance)
    }

    #[inline]
    fn offer(
        &mut self,
        path: &mut PathOf<Self>,
        _: &mut Instance<DiskPage>,
        slot: usize,
    ) -> Request {
        let request = &path.requests[slot];
        if flatten::is_own(request) {
            return flatten::describe(request, &self.calls.state);
        }
        let port = path.ports.get(request.port);
        let features = port
            .map_or(0, |port| write_cache::features_in_force(&mut port.endpoint, &request.chain));
        let mut event = describe_request(request, features);
        request.chain.read(0, &mut event.head);
        event
    }

    fn max_commands(&self) -> u32 {
        self.grant.max_commands()
    }

    #[inline]
    fn check(
        &self,
        command: &Command,
        request: &InFlight,
        _: &DiskPage,
    ) -> Result<Self::Action, Violation> {
        Ok((self.grant.check(command, |direction| request.chain.len(direction))?, *command))
    }

    #[inline]
    fn execute(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<DiskPage>,
        slot: usize,
        (action, mut command): Self::Action,
        now: Duration,
    ) {
        let Call { resource, offset, start, len, .. } = command.call;
        let chain = &path.requests[slot].chain;
        // The result is none if the command does not finish here and now.
        let result = match action {
            // Every allocation begins with one of these two commands, and none may be made during an overdue
            // hold.
            DiskAction::SetRecord
            | DiskAction::ScratchCall(HostCall { op: DiskOp::Commit, .. })
                if self.overdue_hold.is_some() =>
            {
                self.calls.defer(slot);
                None
            }
            DiskAction::Call(call) => {
                self.calls.start(slot, call, Rc::clone(chain), now);
                None
            }
            DiskAction::ScratchCall(call) => {
                match self.scratch_chain(instance.sandbox.window_file(), call) {
                    Some(scratch) => {
                        self.calls.start(
                            slot,
                            HostCall { start: 0, ..call },
                            Rc::new(scratch),
                            now,
                        );
                        None
                    }
                    None => Some(Err(HostError::Failed)),
                }
            }
            DiskAction::Wait => {
                self.calls.put_to_sleep(slot, start);
                None
            }
            DiskAction::Copy(direction) => {
                let window = instance.sandbox.window_bytes();
                let mut at = SCRATCH_IN_WINDOW + offset as usize;
                for theirs in chain.slices(direction, start, len) {
                    let ours = window
                        .subslice(at, theirs.len())
                        .expect("the grant keeps it in the scratch");
                    match direction {
                        Direction::Readable => theirs.copy_to_volatile_slice(ours),
                        Direction::Writable => ours.copy_to_volatile_slice(theirs),
                    }
                    at += theirs.len();
                }
                // Tenant memory that has vanished reads as zeros. Fail the copy, so that those zeros do not
                // reach the disk.
                Some(if chain.was_truncated() { Err(HostError::Failed) } else { Ok(()) })
            }
            DiskAction::Clear => {
                chain.clear(start, len);
                Some(Ok(()))
            }
            DiskAction::SetRecord => {
                self.calls.state.journal[usize::from(resource)].set(command.call.record());
                Some(Ok(()))
            }
            DiskAction::SkipHole(call) => {
                Some(self.calls.next_data(call).map(|found| command.call.offset = found))
            }
            DiskAction::Reply => Some(Ok(())),
        };
        match result {
            Some(result) => self.conclude(path, instance, (slot, command), result, now),
            None => path.requests.set_owner(slot, RequestOwner::Host(command)),
        }
    }

    fn poll(
        &mut self,
        path: &mut PathOf<Self>,
        instance: &mut Instance<DiskPage>,
        now: Duration,
    ) -> Result<bool, EndGeneration> {
        let mut moved = self.calls.submit(now);
        if self.grant.has_layers() && path.is_running() {
            self.watch_layers(path, instance.page())?;
        }
        while let Some((slot, progress)) = self.calls.next_report(now) {
            moved = true;
            match (progress, path.requests[slot].owner()) {
                (CallStatus::Finished(result), RequestOwner::Host(command)) => {
                    self.conclude(path, instance, (slot, command), result, now)
                }
                _ => path.clear_suspect(slot),
            }
        }
        if self.grant.layers > 1 && self.calls.own_slot.is_none() {
            self.calls.own_slot = flatten::begin_step(&self.calls.state, path, now);
            moved |= self.calls.own_slot.is_some();
        }
        Ok(moved || self.calls.has_unsubmitted())
    }
}

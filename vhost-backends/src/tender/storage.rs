//! A sealed component's disk: its calls, its scratch and its journal, and following the supervisor's changes.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use bulkhead_abi::blk::{DiskPage, SCRATCH_IN_WINDOW};
use bulkhead_abi::fs::load_bytes;
use bulkhead_abi::{Call, Command, Event, HostError, Window};
use bulkhead_host::ipc::Fd;
use bulkhead_recovery::Cause;
use zerocopy::transmute;

use super::component::Component;
use super::sealed::Sealed;
use super::{Life, Tender};
use crate::handles::Role;
use crate::services::blk::{DiskCalls, DiskImage, DiskOp, Held, HostCall, Progress, SharedDisk};
use crate::shared::config::DiskConfig;
use crate::tender::grant::{Action, DiskGrant, Grant};
use crate::tender::requests::Turn;
use crate::vhost_user::{Chain, Direction, TenantMemory};

const USUAL_HOLD: Duration = Duration::from_secs(1);
const GRANTED: &str = "only a disk's grant allows this";

pub struct Storage {
    image: DiskImage,
    config: DiskConfig,
    /// What the component was last told.
    epoch: Option<u64>,
    error_count: u32,
    /// A request has gone in the middle of its work, and others may be waiting for that.
    pub has_forsaken: bool,
    /// The hold that took too long, and through which this generation serves. Its tables may be
    /// out of date, so it may read and overwrite, but allocate nothing.
    overdue_hold: Option<Held>,
    /// The image has grown while this generation was working on requests.
    is_outdated: bool,
    /// A mapping that the calls in the kernel keep, and the window that it is of.
    scratch: Option<(Fd, Rc<TenantMemory>)>,
}

impl Storage {
    pub fn new((image, config): (DiskImage, DiskConfig)) -> Self {
        Self {
            image,
            config,
            epoch: None,
            error_count: 0,
            has_forsaken: false,
            overdue_hold: None,
            is_outdated: false,
            scratch: None,
        }
    }

    fn scratch_chain(&mut self, window: &Fd, call: HostCall) -> Option<Chain> {
        if self.scratch.as_ref().is_none_or(|(mapped, _)| mapped != window) {
            let memory = TenantMemory::of_file(window.clone(), size_of::<Window>() as u64).ok()?;
            self.scratch = Some((window.clone(), Rc::new(memory)));
        }
        let (_, memory) = self.scratch.as_ref()?;
        let span = memory.guest_span(SCRATCH_IN_WINDOW as u64 + u64::from(call.start), call.len)?;
        Some(Chain::of(memory, call.op.payload()?, span))
    }
}

pub fn copy_journal(state: &SharedDisk, page: &DiskPage) {
    for (words, record) in page.journal.iter().zip(&state.journal) {
        words.iter().zip(record.get()).for_each(|(word, value)| word.store(value, Relaxed));
    }
}

pub fn error_message(page: &DiskPage) -> String {
    let bytes = load_bytes(&page.error_message, size_of_val(&page.error_message));
    let text = bytes.iter().take_while(|&&byte| byte != 0);
    text.map(|&byte| if byte.is_ascii_graphic() { byte as char } else { ' ' }).collect()
}

impl<C: Component> Tender<C> {
    /// A standby's disk may have grown since it was made, and frontends are answered before any generation.
    pub(super) fn inherit_disk(&mut self) {
        for (Storage { image, config, .. }, state) in self.storage.iter().zip(&self.disk_state) {
            self.links.change_device(image.device(config, state.bytes.get()), false);
        }
    }

    /// Whether an image job has kept every request waiting for so long that it may not end soon.
    pub(super) fn is_held_by_image_job(&self) -> bool {
        let since = self.disk_state.as_ref().map(|state| state.hold.time());
        since.is_some_and(|since| !since.is_zero() && self.last_look > since + USUAL_HOLD)
    }

    /// When the tender stops waiting for an image job.
    pub(super) fn hold_deadline(&self) -> Option<Duration> {
        let is_waiting =
            matches!(self.life, Life::Running) && self.storage.as_ref()?.overdue_hold.is_none();
        Held::of(self.disk_state.as_ref()?).filter(|_| is_waiting).map(Held::deadline)
    }

    pub(super) fn follow_disk(&mut self) {
        let Some(state) = &self.disk_state else { return };
        if std::mem::replace(&mut self.limits, state.limits()) != self.limits {
            self.links.iter().for_each(|link| link.pace.forgive());
        }
        let is_alone =
            || [Role::Deputy, Role::Supervisor].iter().all(|&role| self.roles.pid(role).is_none());
        if state.copy.asked.is_set() && is_alone() {
            state.copy.asked.set(0u64);
        }
    }
}

impl Tender<Sealed> {
    /// For a new generation, or for one that has no request.
    pub(super) fn brief_on_disk(&mut self) {
        let (Some(storage), Some(state)) = (&mut self.storage, &self.disk_state) else { return };
        let (epoch, bytes, config) = (state.epoch.get(), state.bytes.get(), &storage.config);
        let (page, layers) = (&self.component.sandbox.window().disk, config.layers());
        if layers > 0 {
            (0..layers.into()).for_each(|index| page.layers.set(index, state.layers.get(index)));
            page.layers.copy_keys_from(&state.layers);
            copy_journal(state, page);
            (storage.overdue_hold, storage.is_outdated) = (None, false);
            (storage.error_count, storage.has_forsaken) = (page.error_count.load(Relaxed), false);
        }
        self.grant = Grant::Disk(DiskGrant {
            bytes: state.reach.get(),
            read_only: config.read_only,
            layers,
        });
        self.component.post(Event::Configure(transmute!(storage.image.settings(config, bytes))));
        if storage.epoch.replace(epoch) != Some(epoch) {
            let is_news = state.followed.get() != epoch;
            self.links.change_device(storage.image.device(config, bytes), is_news);
            state.followed.set(epoch);
            self.shared.announce();
        }
    }

    /// Not while an image job changes the image, unless that takes too long.
    pub(super) fn may_offer(&mut self) -> bool {
        let (Some(storage), Some(state)) = (&mut self.storage, &self.disk_state) else {
            return true;
        };
        let (hold, has_layers) = (Held::of(state), self.grant.has_layers());
        let is_idle = self.waiting.len() == self.requests.len();
        let is_ending = storage.has_forsaken && has_layers;
        let has_changed = hold.is_none() && storage.epoch != Some(state.epoch.get())
            || storage.overdue_hold.is_some_and(|overdue| hold != Some(overdue));
        if has_changed && has_layers && !is_idle {
            storage.is_outdated = true;
            return false;
        }
        if has_changed {
            self.brief_on_disk();
            return self.may_offer();
        }
        let Some(hold) = hold else { return !is_ending };
        if is_idle && !hold.is_in_force(state) {
            hold.put_in_force(state);
            self.shared.announce();
        }
        if self.last_look < hold.deadline() {
            return false;
        }
        if hold.is_pinned() {
            storage.overdue_hold = Some(hold);
            return !is_ending;
        }
        hold.cancel(state);
        self.may_offer()
    }

    pub(super) fn obey_on_disk(
        &mut self,
        slot: usize,
        command: Command,
        action: Action,
        now: Duration,
    ) {
        let (disk, storage) =
            (self.disk.as_mut().expect(GRANTED), self.storage.as_mut().expect(GRANTED));
        let (Call { resource, offset, start, len, .. }, sandbox) =
            (command.call, &self.component.sandbox);
        let chain = &self.requests[slot].chain;
        // None while it is under way.
        let result = match action {
            // Every allocation begins with one of these.
            Action::Note | Action::ScratchCall(HostCall { op: DiskOp::Commit, .. })
                if storage.overdue_hold.is_some() =>
            {
                disk.defer(slot);
                None
            }
            Action::Call(call) => {
                disk.start(slot, call, Rc::clone(chain), now);
                None
            }
            Action::ScratchCall(call) => {
                let start =
                    |chain| disk.start(slot, HostCall { start: 0, ..call }, Rc::new(chain), now);
                let started = storage.scratch_chain(sandbox.window_file(), call).map(start);
                started.is_none().then_some(Err(HostError::Failed))
            }
            Action::Wait => {
                disk.put_to_sleep(slot, start);
                None
            }
            Action::Copy(direction) => {
                let (window, mut at) =
                    (sandbox.window_bytes(), SCRATCH_IN_WINDOW + offset as usize);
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
                // Zeros that stand in for vanished tenant memory must not reach the disk.
                Some(if chain.was_truncated() { Err(HostError::Failed) } else { Ok(()) })
            }
            Action::Clear => {
                chain.clear(start, len);
                Some(Ok(()))
            }
            Action::Note => {
                disk.state.journal[usize::from(resource)].set(command.call.record());
                Some(Ok(()))
            }
            Action::Reply | Action::Forward | Action::Order { .. } => Some(Ok(())),
        };
        match result {
            Some(result) => self.conclude(slot, command, result, now),
            None => self.requests.pass_turn(slot, Turn::Host(command)),
        }
    }

    pub(super) fn move_calls(&mut self, now: Duration) -> bool {
        let mut moved = self.disk.as_mut().is_some_and(|disk| disk.submit(now));
        if self.grant.has_layers() && matches!(self.life, Life::Running) {
            moved |= self.attend_layers(now);
        }
        while let Some((slot, progress)) = self.disk.as_mut().and_then(|disk| disk.next_report(now))
        {
            moved = true;
            match (progress, self.requests[slot].turn()) {
                (Progress::Finished(result), Turn::Host(command)) => {
                    self.conclude(slot, command, result, now)
                }
                // Between generations a held call is withdrawn, and its request stays a suspect.
                _ if !matches!(self.life, Life::Running) => {}
                _ => self.escalation.on_settled(self.requests[slot].serial),
            }
        }
        moved || self.disk.as_mut().is_some_and(DiskCalls::has_unsubmitted)
    }

    /// Returns whether that has ended the generation.
    fn attend_layers(&mut self, now: Duration) -> bool {
        let (disk, storage) =
            (self.disk.as_mut().expect(GRANTED), self.storage.as_mut().expect(GRANTED));
        let page = &self.component.sandbox.window().disk;
        let error_count = page.error_count.load(Acquire);
        if std::mem::replace(&mut storage.error_count, error_count) != error_count {
            self.shared.image_errors.say(&error_message(page));
        }
        if disk.has_sleepers() {
            disk.wake(page.wakes.load(Acquire));
        }
        if storage.has_forsaken {
            self.rejuvenate("a queue was stopped in the middle of a request", now);
        } else if storage.is_outdated {
            self.rejuvenate("the image has grown in the middle of a request", now);
        } else if disk.has_sleepers() && disk.is_idle() && self.requests.at_component() == 0 {
            self.fault(Cause::LostRequest, Some("its requests all wait for each other".into()));
        }
        !matches!(self.life, Life::Running)
    }
}

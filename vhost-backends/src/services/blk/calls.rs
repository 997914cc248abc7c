//! Runs each of a disk's host calls to its end. It continues short transfers, holds writes on a full disk,
//! and makes sure that no flush succeeds after a lost write.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::HostError;
use bulkhead_abi::blk::MUST_READ_AS_ZEROS;
use bulkhead_host::staging;
use bulkhead_recovery::Failpoint;
use rustix::io::Errno;

use super::changes::{Recorded, chunks_of};
use super::gate::{Obstacle, WriteGate};
use super::host_call::{DiskOp, HostCall};
use super::image::{DiskHandle, DiskImage};
use super::state::SharedDisk;
use super::uring::{Completion, Uring};
use crate::shared::config::{DiskConfig, OnFull};
use crate::shared::state::SharedState;
use crate::tender::TenderError;
use crate::tender::start::Setup;
use crate::vhost_user::Chain;
use crate::vhost_user::poller::Source;

/// How often a held call is tried again.
pub const FULL_RETRY_INTERVAL: Duration = Duration::from_millis(200);
const COPY_RECHECK: Duration = Duration::from_micros(200);
/// The least and the most time between two looks at whether a call's chunks have arrived.
const ARRIVAL_RECHECK: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(50)];
/// A call that has waited this long for its chunks counts as held.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What has become of a request's host call.
#[derive(Debug, Clone, Copy)]
pub enum CallStatus {
    Finished(Result<(), HostError>),
    /// The disk is full, the image is not at its path, or a chunk is overdue. The call will be tried again.
    Held,
}

/// The host calls that a disk's tender has under way or waiting.
pub struct DiskCalls {
    uring: Uring,
    gate: WriteGate,
    image: DiskImage,
    pub state: SharedDisk,
    /// Whether the image has layers. A layer's file may end within a cluster, and a read beyond its end gives
    /// zeros.
    has_layers: bool,
    now: Duration,
    /// The slots of the requests that sleep until another request wakes them. Each comes with the value that
    /// the page's `wakes` counter had when the request last read it.
    sleepers: Vec<(usize, u32)>,
    /// The slots of the requests that tried to allocate while an image job's hold was overdue. Their calls are
    /// not made, and the requests are replayed in the next generation.
    deferred: Vec<usize>,
    on_full: OnFull,
    read_only: bool,
    shared: Rc<SharedState>,
    /// The calls that wait to be started or tried again, by when they are due.
    parked: BTreeMap<(Duration, usize), (HostCall, Rc<Chain>)>,
    held: BTreeSet<usize>,
    /// Since when each slot's call has waited for chunks to arrive from a backup.
    awaiting_chunks: BTreeMap<usize, Duration>,
    recorded: Recorded,
    /// The slot of the tender's own request. It fails on a full disk, since it would keep the tenant's waiting.
    pub own_slot: Option<usize>,
    /// The slots that the running flush answers for: all that asked before it started. Only one flush runs at a
    /// time, since the kernel reports a failed writeback to only one.
    flushing: Vec<usize>,
    next_flush: Vec<(usize, HostCall, Rc<Chain>)>,
    reports: VecDeque<(usize, CallStatus)>,
}

impl DiskCalls {
    /// Opens the image again for this tender, and has its completions wake the loop.
    pub fn open(
        setup: &Setup,
        image: &DiskImage,
        config: &DiskConfig,
    ) -> Result<Self, TenderError> {
        let handle = image.reopen(config).map_err(reopen_error)?;
        let calls =
            Self::new(image, handle, config, Rc::clone(&setup.shared)).map_err(|error| {
                TenderError::Resource(
                    "cannot use io_uring (see the sysctl kernel.io_uring_disabled)",
                    error,
                )
            })?;
        setup.poller.watch_forever(calls.uring.as_fd(), Source::Ring)?;
        if let Some(device) = &calls.uring.device {
            setup.poller.watch_forever(&device.bell, Source::Ring)?;
        }
        Ok(calls)
    }

    pub fn new(
        image: &DiskImage,
        handle: DiskHandle,
        config: &DiskConfig,
        shared: Rc<SharedState>,
    ) -> io::Result<Self> {
        Ok(Self {
            uring: Uring::new(handle, image)?,
            gate: WriteGate::new(image, config),
            state: image.state()?,
            has_layers: config.layers() > 0,
            now: Duration::ZERO,
            sleepers: Vec::new(),
            deferred: Vec::new(),
            image: image.clone(),
            on_full: config.on_full,
            read_only: config.read_only,
            shared,
            parked: BTreeMap::new(),
            held: BTreeSet::new(),
            awaiting_chunks: BTreeMap::new(),
            recorded: Recorded::default(),
            own_slot: None,
            flushing: Vec::new(),
            next_flush: Vec::new(),
            reports: VecDeque::new(),
        })
    }

    /// Makes the next flush first sync the description that has been open since the backend started. An earlier
    /// tender may have died after a flush reported a failed writeback, and before it recorded the failure. That
    /// description still reports the error.
    pub fn recheck_earlier_flushes(&mut self) {
        self.uring.flush_through = Some(self.image.locked.clone());
    }

    pub fn fence(&mut self) -> &mut DiskHandle {
        &mut self.uring.handle
    }

    pub fn handle(&self) -> &DiskHandle {
        &self.uring.handle
    }

    /// Whether no call is in the kernel, and every result has been collected.
    pub fn is_quiet(&self) -> bool {
        self.uring.in_kernel() == 0 && self.reports.is_empty()
    }

    /// io_uring makes a file's cached writes on a thread of its own, one at a time.
    pub fn busy_threads(&self) -> usize {
        self.uring.is_changing_disk().into()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn is_held(&self, slot: usize) -> bool {
        let sleeps = || self.sleepers.iter().any(|&(sleeper, _)| sleeper == slot);
        self.held.contains(&slot) || !self.held.is_empty() && sleeps()
    }

    pub fn put_to_sleep(&mut self, slot: usize, wakes: u32) {
        self.sleepers.push((slot, wakes));
    }

    pub fn defer(&mut self, slot: usize) {
        self.deferred.push(slot);
        self.reports.push_back((slot, CallStatus::Held));
    }

    pub fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty()
    }

    /// Wakes each sleeping request whose recorded value of the `wakes` counter is no longer the current one.
    pub fn wake(&mut self, wakes: u32) {
        let woken = self.sleepers.extract_if(.., |&mut (_, seen)| seen != wakes);
        self.reports.extend(woken.map(|(slot, _)| (slot, CallStatus::Finished(Ok(())))));
    }

    /// Whether no call is under way or due.
    pub fn is_idle(&self) -> bool {
        self.is_quiet() && self.parked.is_empty() && self.deferred.is_empty()
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.parked.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn start(&mut self, slot: usize, mut call: HostCall, chain: Rc<Chain>, now: Duration) {
        self.now = now;
        let is_raw_device = self.uring.device.is_some() && !self.has_layers;
        if is_raw_device && call.op == DiskOp::Punch && call.start != MUST_READ_AS_ZEROS {
            call.op = DiskOp::Discard;
        }
        if now < self.state.slow_disk_until.time() {
            let delay = self.state.slow_disk_delay.time().mul_f64(0.5 + fastrand::f64() / 2.0);
            self.parked.insert((now + delay, slot), (call, chain));
        } else {
            self.launch(slot, call, chain);
        }
    }

    fn launch(&mut self, slot: usize, call: HostCall, chain: Rc<Chain>) {
        match call.op {
            DiskOp::Flush if self.read_only => self.finish(slot, Ok(())),
            DiskOp::Flush if !self.gate.is_in_place(&self.image, &self.state, self.now) => {
                self.hold_displaced(slot, call, chain)
            }
            DiskOp::Flush => {
                self.next_flush.push((slot, call, chain));
                self.launch_flush();
            }
            _ if call.len == 0 => self.finish(slot, Ok(())),
            _ if chain.was_truncated() => self.finish(slot, Err(Errno::FAULT)),
            _ if self.state.is_arriving.is_set() && !self.has_arrived(slot, call, &chain) => {}
            op if op.changes_disk() => {
                let unfinished = self.uring.changing_bytes();
                let disk = (&self.image, &*self.state);
                match self.gate.obstacle(disk, (slot, call), unfinished, self.now) {
                    None => {
                        self.record_change(call);
                        self.uring.launch(slot, call, chain)
                    }
                    Some(Obstacle::Displaced) => self.hold_displaced(slot, call, chain),
                    Some(Obstacle::Uncopied) => {
                        self.parked.insert((self.now + COPY_RECHECK, slot), (call, chain));
                    }
                    Some(Obstacle::NoRoom) if self.waits_for_room(slot) => {
                        self.hold(slot, call, chain)
                    }
                    Some(Obstacle::NoRoom) => self.finish(slot, Err(Errno::NOSPC)),
                }
            }
            _ => self.uring.launch(slot, call, chain),
        }
    }

    fn waits_for_room(&self, slot: usize) -> bool {
        self.on_full == OnFull::Hold && self.own_slot != Some(slot)
    }

    /// Whether the call's chunks have arrived from the backup. If not, the call has been parked or failed.
    #[cold]
    fn has_arrived(&mut self, slot: usize, call: HostCall, chain: &Rc<Chain>) -> bool {
        match self.image.arrivals.as_ref().map_or(Ok(true), |map| map.admits(call)) {
            Ok(true) => {
                self.forget_wait_for_chunks(slot);
                return true;
            }
            Ok(false) => {
                let waited = self.now - *self.awaiting_chunks.entry(slot).or_insert(self.now);
                let delay = (waited / 16).clamp(ARRIVAL_RECHECK[0], ARRIVAL_RECHECK[1]);
                self.parked.insert((self.now + delay, slot), (call, Rc::clone(chain)));
                if waited >= ARRIVAL_TIMEOUT && self.held.insert(slot) {
                    self.state.awaits_chunks.set(true);
                    self.reports.push_back((slot, CallStatus::Held));
                }
            }
            Err(_) => self.finish(slot, Err(Errno::IO)),
        }
        false
    }

    fn forget_wait_for_chunks(&mut self, slot: usize) {
        if self.awaiting_chunks.remove(&slot).is_some() {
            self.held.remove(&slot);
        }
    }

    #[inline]
    fn record_change(&mut self, call: HostCall) {
        let epoch = self.state.change_epoch.get();
        let chunks = chunks_of(call.offset, call.len.into());
        if epoch != 0
            && self.recorded.insert(epoch, chunks.clone())
            && let Some(map) = &self.image.changes
        {
            self.shared.in_host_call.set(true);
            map.record(&self.state, chunks);
            self.shared.in_host_call.set(false);
        }
    }

    /// The offset of the first data in a backing file at or after the call's.
    pub fn next_data(&self, call: HostCall) -> Result<u64, HostError> {
        let file = &self.image.backing[usize::from(call.layer) - 1];
        staging::next_data(file, call.offset).map_err(|_| HostError::Failed)
    }

    fn hold(&mut self, slot: usize, call: HostCall, chain: Rc<Chain>) {
        self.state.awaits_chunks.set(0u64);
        self.parked.insert((self.now + FULL_RETRY_INTERVAL, slot), (call, chain));
        self.held.insert(slot);
        self.reports.push_back((slot, CallStatus::Held));
    }

    fn hold_displaced(&mut self, slot: usize, call: HostCall, chain: Rc<Chain>) {
        if !self.state.displaced.is_set() {
            // Wake the supervisor. Unlike the confined tender, it can follow the image's path and see where
            // that leads.
            self.shared.announce();
        }
        self.hold(slot, call, chain);
    }

    fn launch_flush(&mut self) {
        if self.flushing.is_empty() {
            self.flushing.extend(self.next_flush.iter().map(|&(slot, ..)| slot));
            if let Some((slot, call, chain)) = self.next_flush.drain(..).next() {
                self.uring.launch(slot, call, chain);
            }
        }
    }

    /// Takes back the parked calls of the chosen slots, and returns those slots.
    pub fn withdraw(&mut self, chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        let slots: Vec<_> = self
            .parked
            .extract_if(.., |&(_, slot), _| chosen(slot))
            .map(|((_, slot), _)| slot)
            .chain(
                self.sleepers.extract_if(.., |&mut (slot, _)| chosen(slot)).map(|(slot, _)| slot),
            )
            .chain(self.deferred.extract_if(.., |&mut slot| chosen(slot)))
            .collect();
        for &slot in &slots {
            self.held.remove(&slot);
            self.awaiting_chunks.remove(&slot);
            self.gate.forget(slot);
        }
        slots
    }

    /// Whether calls await [`Self::submit`], such as the rest of a short transfer.
    pub fn has_unsubmitted(&mut self) -> bool {
        self.uring.has_unsubmitted()
    }

    /// Hands the kernel what is due. Returns whether there was anything.
    pub fn submit(&mut self, now: Duration) -> bool {
        self.now = now;
        // A snapshot's copy may start once no earlier change is in the kernel.
        let copy = &self.state.copy;
        let asked = copy.asked.get();
        if copy.frozen.get() != asked && !self.uring.is_changing_disk() {
            copy.frozen.set(asked);
            self.shared.announce();
        }
        while let Some(entry) = self.parked.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((_, slot), (call, chain)) = entry.remove_entry();
            self.launch(slot, call, chain);
        }
        if !self.uring.has_unsubmitted() {
            return false;
        }
        self.shared.in_host_call.set(true);
        self.uring.submit();
        self.shared.in_host_call.set(false);
        self.shared.pass(Failpoint::CallsSubmitted);
        true
    }

    pub fn next_report(&mut self, now: Duration) -> Option<(usize, CallStatus)> {
        while self.reports.is_empty() {
            let completion = self.uring.reap()?;
            self.on_completion(completion, now);
        }
        self.reports.pop_front()
    }

    fn on_completion(
        &mut self,
        Completion { slot, call, chain, result }: Completion,
        now: Duration,
    ) {
        self.now = now;
        match (call.op, result) {
            (_, Err(Errno::INTR | Errno::AGAIN)) => self.uring.launch(slot, call, chain),
            (DiskOp::Flush, Ok(_)) if self.uring.flush_through.take().is_some() => {
                self.uring.launch(slot, call, chain)
            }
            (DiskOp::Flush, result) => {
                // The kernel has dropped what it could not write, so no later flush may report success.
                if result.is_err() && !self.state.flush_failed.is_set() {
                    self.state.flush_failed.set(true);
                    self.shared.announce();
                }
                let result = if self.state.flush_failed.is_set() { Err(Errno::IO) } else { Ok(()) };
                for slot in std::mem::take(&mut self.flushing) {
                    self.finish(slot, result);
                }
                self.launch_flush();
            }
            (op, Err(Errno::NOSPC | Errno::DQUOT))
                if op.changes_disk() && self.waits_for_room(slot) =>
            {
                self.hold(slot, call, chain)
            }
            // NFS makes these two calls as the tender's user, and not as the one who opened the image.
            (DiskOp::Punch | DiskOp::Zero, Err(Errno::ACCESS)) => {
                self.finish(slot, Err(Errno::OPNOTSUPP))
            }
            (_, Err(errno)) => self.finish(slot, Err(errno)),
            (DiskOp::Read, Ok(0))
                if self.has_layers || self.image.padding.contains(&call.offset) =>
            {
                chain.clear(call.start, call.len);
                self.finish(slot, Ok(()));
            }
            (_, Ok(0)) => self.finish(slot, Err(Errno::IO)),
            (_, Ok(done)) if done >= call.len => self.finish(slot, Ok(())),
            (_, Ok(done)) => {
                let offset = call.offset + u64::from(done);
                let start = call.start.wrapping_add(done);
                self.launch(slot, HostCall { offset, start, len: call.len - done, ..call }, chain);
            }
        }
    }

    fn finish(&mut self, slot: usize, result: Result<(), Errno>) {
        self.held.remove(&slot);
        self.awaiting_chunks.remove(&slot);
        self.gate.forget(slot);
        let result = result.map_err(|errno| match errno {
            Errno::OPNOTSUPP => HostError::Unsupported,
            _ => {
                self.state.host_errors.add(1);
                HostError::Failed
            }
        });
        self.reports.push_back((slot, CallStatus::Finished(result)));
    }

    /// Makes the last flush, synchronously, as the backend stops.
    pub fn flush_now(&mut self) {
        self.shared.in_host_call.set(true);
        if !self.read_only && self.uring.handle.file.sync_data().is_err() {
            self.state.flush_failed.set(true);
        }
    }
}

pub fn reopen_error(error: io::Error) -> TenderError {
    TenderError::Resource("cannot open the image again", error)
}

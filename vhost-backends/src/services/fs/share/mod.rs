//! The I/O thread's part of a share. This file follows a request from its first order to its
//! completion, and `start_call.rs` and `finish_call.rs` follow each of its host calls.

mod call_queue;
mod finish_call;
mod leases;
mod request;
mod start_call;
mod transfer;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bulkhead_abi::fs::{Handle, decode};
use bulkhead_host::fdstore::FdStore;
use bulkhead_recovery::Failpoint;

use self::call_queue::CallQueue;
use self::request::FsRequest;
pub use self::request::{CallReport, EarlierProgress};
pub use self::transfer::EndedTransfer;
use self::transfer::PortTransfer;
use crate::services::fs::directory::SharedDirectory;
use crate::services::fs::handles::HandleTable;
use crate::services::fs::intents::{IntentRef, IntentState, Intents};
use crate::services::fs::journal::{RequestKey, SharedJournal, hash, load, store};
use crate::services::fs::space::count::CountSchedule;
use crate::services::fs::space::headroom::Headroom;
use crate::services::fs::space::meter::Meter;
use crate::services::fs::space::open_inodes::OpenInodes;
use crate::services::fs::state::SharedFsState;
use crate::services::fs::worker::cached::CachedCalls;
use crate::services::fs::worker::executor::Executor;
use crate::services::fs::worker::job::WorkerTask;
use crate::services::fs::worker::pool::Workers;
use crate::shared::config::ShareConfig;
use crate::shared::state::SharedState;
use crate::tender::requests::InFlight;

const DEFAULT_WORKERS: u32 = 256;
/// While one worker is closing files, a second starts only once this many files await closing. At most two
/// workers close files at a time.
const DEFERRED_CLOSE_BATCH: usize = 32;

/// The state of a share that its tender's I/O thread owns.
pub struct Share {
    allows_privilege: bool,
    read_only: bool,
    shared: Arc<SharedState>,
    journal: Arc<SharedJournal>,
    state: Arc<SharedFsState>,
    count_schedule: CountSchedule,
    handles: HandleTable,
    intents: Intents,
    cached_calls: CachedCalls,
    workers: Workers<Executor>,
    /// By slot.
    requests: Vec<Option<FsRequest>>,
    call_queue: CallQueue,
    /// How many ports have a frontend.
    frontends: usize,
    /// The requests that wait for other tenants' leases to end: the slot of each, and when it goes on.
    lease_waits: Vec<(usize, Duration)>,
    /// How many calls the workers have.
    calls_at_work: usize,
    /// How many batches of deferred closes the workers have.
    closes_at_work: usize,
    reports: VecDeque<(usize, CallReport)>,
    /// The request that a dead tender was completing, and the length of its reply.
    committed: Option<(RequestKey, u32)>,
    /// Not every request that a dead tender left has been taken yet.
    is_inheriting: bool,
    /// By port.
    transfers: BTreeMap<u16, PortTransfer>,
    ended_transfers: Vec<EndedTransfer>,
}

impl Share {
    /// Sets up the share. It starts no thread and changes nothing that the elected tender uses, so a standby
    /// can call it.
    pub fn new(
        directory: &SharedDirectory,
        config: &ShareConfig,
        shared: SharedState,
    ) -> io::Result<Self> {
        let shared = Arc::new(shared);
        let fd_store = Arc::new(FdStore::new(&directory.fd_store));
        let journal = Arc::new(SharedJournal::open(directory.journal.clone())?);
        // Grow the descriptor table now. Once there are other threads, growing it stops them all for an RCU
        // grace period.
        drop(rustix::io::fcntl_dupfd_cloexec(
            &directory.root,
            directory.descriptors.min(8192) as i32 - 1,
        )?);
        let state = Arc::new(directory.state()?);
        let meter =
            |quota| Meter::new(&directory.root, quota, Arc::clone(&state), Arc::clone(&shared));
        let meter = directory.quota.clone().map(meter).transpose()?.map(Arc::new);
        let headroom = |filesystem| Arc::new(Headroom::new(filesystem, Arc::clone(&state)));
        let executor = Executor {
            journal: Arc::clone(&journal),
            state: Arc::clone(&state),
            root: directory.root.clone(),
            open_root: directory.open_root.clone(),
            meter: meter.clone(),
            headroom: directory.headroom.map(headroom),
            sandbox: config.sandbox(),
            allows_privilege: config.settings.allows_privilege,
            fd_store: Arc::clone(&fd_store),
            shared: Arc::clone(&shared),
            credentials: None,
        };
        Ok(Self {
            allows_privilege: config.settings.allows_privilege,
            read_only: config.settings.read_only,
            handles: HandleTable::new(
                directory,
                Arc::clone(&journal),
                fd_store,
                meter.map(OpenInodes::new),
            )?,
            intents: Intents::new(Arc::clone(&journal)),
            cached_calls: CachedCalls::new(executor.clone())?,
            workers: Workers::new(executor, config.workers.unwrap_or(DEFAULT_WORKERS) as usize)?,
            shared,
            journal,
            state,
            count_schedule: CountSchedule::default(),
            requests: Vec::new(),
            call_queue: CallQueue::default(),
            frontends: 0,
            lease_waits: Vec::new(),
            calls_at_work: 0,
            closes_at_work: 0,
            reports: VecDeque::new(),
            committed: None,
            is_inheriting: false,
            transfers: BTreeMap::new(),
            ended_transfers: Vec::new(),
        })
    }

    /// Starts the first worker. The process must be confined already, since confinement covers only the threads
    /// that start afterwards.
    pub fn start_workers(&self) -> io::Result<()> {
        self.workers.start()
    }

    /// Picks up what an earlier tender left in the journal. An elected tender calls this before any other
    /// use of the journal.
    pub fn inherit(&mut self) {
        self.state.drain.reopen();
        if self.journal.commit.len.is_set() {
            self.apply_commit();
            self.committed = Some((
                load(&self.journal.commit.request),
                self.journal.commit.written.get() as u32,
            ));
        }
        self.intents.inherit(&mut self.handles);
        self.handles.begin_sweep();
        self.is_inheriting = true;
    }

    pub fn is_inheriting(&self) -> bool {
        self.is_inheriting
    }

    /// Drops the dead tender's intents whose requests did not come back, except those of requests that are
    /// parked in a stopped ring. Call this once every request that the dead tender left has been received.
    pub fn end_inheritance(&mut self) {
        self.is_inheriting = false;
        self.committed = None;
        self.journal.commit.len.set(0u8);
        let may_come_again = |intent: &IntentRef| {
            intent.is_parked.is_set() && self.journal.is_current(intent.session.get())
        };
        self.intents.drop_detached(&mut self.handles, |intent| !may_come_again(intent));
    }

    /// Ends the sessions whose frontends have gone or have reset the device. `frontend` gives a port's connection,
    /// which is zero if it has none, and the number of resets on that connection.
    pub fn follow_ports(&mut self, mut frontend: impl FnMut(u16) -> (u64, u64)) {
        self.frontends = 0;
        for port in 0..self.journal.sessions.len() as u16 {
            let (connection, resets) = frontend(port);
            self.frontends += usize::from(connection != 0);
            let known = &self.journal.sessions[usize::from(port)];
            if (known.connection.get(), known.resets.get()) != (connection, resets) {
                self.begin_session(port, 0);
                let known = &self.journal.sessions[usize::from(port)];
                known.connection.set(connection);
                known.resets.set(resets);
            }
        }
    }

    /// Ends the port's session, and begins a new one unless `options` is zero.
    fn begin_session(&mut self, port: u16, options: u64) {
        let session = &self.journal.sessions[usize::from(port)];
        let ended = session.number.take();
        session.options.set(options);
        session.was_loaded.set(false);
        session.known_syncfs_failures.store(self.journal.syncfs_failures.load(SeqCst), SeqCst);
        if options != 0 {
            session.number.set(self.journal.next_serial() << 8 | u64::from(port));
        }
        if ended != 0 {
            self.intents.drop_detached(&mut self.handles, |intent| intent.session.get() == ended);
            self.handles.begin_sweep();
        }
    }

    fn session(&self, port: u16) -> u64 {
        self.journal.sessions[usize::from(port)].number.get()
    }

    /// The options that the port's session was begun with, or zero if it has none.
    pub fn options(&self, port: u16) -> u64 {
        if self.session(port) == 0 {
            0
        } else {
            self.journal.sessions[usize::from(port)].options.get()
        }
    }

    fn request(&mut self, slot: usize) -> &mut FsRequest {
        self.requests[slot].as_mut().expect("the request has been received")
    }

    /// Registers a request that has been taken from its ring, and says how far an earlier tender got with
    /// it.
    pub fn receive(&mut self, slot: usize, request: &InFlight, now: Duration) -> EarlierProgress {
        let mut header = [0; 32];
        request.chain.read(0, &mut header);
        let place = [request.port, request.queue, request.head]
            .iter()
            .fold(0, |all, &part| all << 16 | u64::from(part));
        let key = [place, hash(0, &header)];
        let intent = self.intents.has_detached().then(|| self.intents.reattach(key)).flatten();
        let unresolved = intent
            .as_ref()
            .filter(|intent| intent.state() == IntentState::Intended)
            .and_then(|intent| decode(&intent.call.get()));
        let pins = intent.iter().flat_map(IntentRef::kept).collect();
        self.requests.resize_with(self.requests.len().max(slot + 1), || None);
        self.requests[slot] = Some(FsRequest {
            port: request.port,
            key,
            chain: Rc::clone(&request.chain),
            pins,
            staged: Vec::new(),
            // A logged outcome may be from a time when the tenant was not alone.
            is_alone: intent.is_none(),
            intent,
            is_interrupted: false,
            call: None,
            prediction: None,
        });
        if let Some((_, written)) = self.committed.take_if(|(committed, _)| *committed == key) {
            return EarlierProgress::Committed(written);
        }
        let Some(call) = unresolved else { return EarlierProgress::Nothing };
        self.call(slot, call, now);
        EarlierProgress::Unresolved
    }

    /// Applies the request's changes to handles' counts as one step. If there are any and the tender dies after
    /// this, its successor hands the request back without replaying it.
    pub fn commit(&mut self, slot: usize, changes: &[(Handle, i64)], written: u32) {
        let FsRequest { port, key, .. } = *self.request(slot);
        let staged = std::mem::take(&mut self.request(slot).staged);
        let session = self.session(port);
        let mut counts = BTreeMap::new();
        for &(handle, change) in staged.iter().chain(changes) {
            if let Some(present) = self.handles.count(session, handle) {
                let count = counts.entry(handle.0).or_insert(present.get());
                *count = count.saturating_add_signed(change);
            }
        }
        let commit = &self.journal.commit;
        commit.len.set(0u8);
        store(&commit.request, key);
        commit.written.set(written);
        for (words, (&handle, &count)) in commit.counts.iter().zip(&counts) {
            store(words, [handle, count]);
        }
        commit.len.set(counts.len() as u64);
        self.shared.pass(Failpoint::CountsCommitted);
        self.apply_commit();
        // Pin the changed handles. Releasing the request then unpins them, which drops those whose count is now
        // zero.
        counts.keys().for_each(|&handle| self.pin_for_request(slot, Handle(handle)));
    }

    fn apply_commit(&self) {
        let commit = &self.journal.commit;
        for [handle, count] in commit.counts.iter().take(commit.len.get() as usize).map(load) {
            self.handles.set_count(Handle(handle), count);
        }
    }

    fn pin_for_request(&mut self, slot: usize, handle: Handle) {
        self.handles.pin(handle);
        self.request(slot).pins.push(handle);
    }

    /// Forgets a request that has been handed back, or left in its ledger.
    pub fn release(&mut self, slot: usize, was_completed: bool) {
        let Some(request) = self.requests[slot].take() else { return };
        if load(&self.journal.commit.request) == request.key {
            self.journal.commit.len.set(0u8);
        }
        if let Some(intent) = request.intent {
            let may_come_again = !was_completed && self.journal.is_current(intent.session.get());
            intent.is_parked.set(may_come_again);
            self.intents.give_back(intent, may_come_again, &mut self.handles);
        }
        request.pins.into_iter().for_each(|handle| self.handles.unpin(handle));
    }

    /// Does one step of sweeping, counting and closing files. Returns whether there may be more to do.
    pub fn do_background_work(&mut self, now: Duration) -> bool {
        let swept = self.handles.sweep();
        if let Some(open_inodes) = &self.handles.open_inodes
            && let Some(count) = self.count_schedule.begin_if_due(
                open_inodes,
                self.state.location.last_change(),
                now,
            )
        {
            self.workers.submit(WorkerTask::Count(Box::new(count)));
        }
        let deferred_close = &mut self.handles.deferred_close;
        let pieces = deferred_close.places.len().max(deferred_close.files.len());
        if matches!((self.closes_at_work, pieces), (0, 1..) | (1, DEFERRED_CLOSE_BATCH..)) {
            self.closes_at_work += 1;
            self.workers.submit(WorkerTask::CloseFiles(std::mem::take(deferred_close)));
        }
        swept
    }

    /// Updates the figures that the status shows.
    pub fn publish(&self) {
        if let Some(usage) = self.handles.usage().filter(|_| !self.is_inheriting) {
            self.state.handles.set(usage.handles);
            self.state.open_files.set(usage.open_files);
        }
        self.state.lock_waits.set(self.call_queue.waits() as u64);
    }

    /// Whether no worker has a call, and every outcome has been collected.
    pub fn is_quiet(&self) -> bool {
        self.calls_at_work == 0 && self.reports.is_empty()
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.workers.doorbell()
    }

    /// Says whether the workers should ring the doorbell. Returns whether there is something to collect
    /// already.
    pub fn expect_doorbell(&self, is_wanted: bool) -> bool {
        self.workers.expect_doorbell(is_wanted) || !self.reports.is_empty()
    }

    pub fn busy_threads(&self) -> usize {
        self.workers.awake()
    }

    pub fn set_polling(&self, time: Duration) {
        self.workers.set_polling(time);
    }
}

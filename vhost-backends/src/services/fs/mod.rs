//! The host resource of the file service: a directory, and the handles beneath it.
//!
//! This file follows a request from its first order to its completion. The tender knows no FUSE: a
//! session, a handle and a count mean only what the component makes of them.

mod calls;
mod device;
mod directory;
mod drain;
pub mod grant;
mod handles;
mod headroom;
mod holdings;
mod journal;
mod landing;
mod location;
mod meter;
mod notes;
mod perform;
mod quota;
mod recount;
mod service;
mod state;
mod syscalls;
mod turns;
mod workers;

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

use self::calls::Call;
pub use self::device::{device, fail};
pub use self::directory::{ShareError, SharedDirectory};
use self::handles::Handles;
pub use self::headroom::Filesystem;
use self::headroom::Headroom;
use self::holdings::Holdings;
use self::journal::{RequestKey, SharedJournal, hash, load, store};
use self::meter::Meter;
use self::notes::{NoteRef, Notes, Stage};
pub use self::service::Fs;

use self::perform::{Performer, Task};
pub use self::quota::{Quotas, ShareQuota};
use self::recount::Schedule;

use self::state::SharedFsState;
use self::turns::Turns;
use self::workers::Workers;
use crate::shared::config::ShareConfig;
use crate::shared::state::SharedState;
use crate::tender::requests::InFlight;
use crate::vhost_user::Chain;

const DEFAULT_WORKERS: u32 = 256;
/// While one worker is closing files, a second waits for so many. There is no third.
const LITTER_BATCH: usize = 32;

pub enum Report {
    /// With its outcome, encoded.
    Finished(Vec<u8>),
    /// It waits for a lock, and will be tried again until it gets it.
    Waiting,
}

/// What a dead tender had done for a request.
pub enum Past {
    Nothing,
    /// All but handing it back, with this length.
    Committed(u32),
    /// It may or may not have made a call, which is now being settled.
    InDoubt,
}

/// One request, across generations.
struct Flight {
    port: u16,
    key: RequestKey,
    chain: Rc<Chain>,
    /// The handles that it has been given.
    pins: Vec<Handle>,
    /// Changes of counts that wait for its completion.
    staged: Vec<(Handle, i64)>,
    note: Option<NoteRef>,
    is_interrupted: bool,
    call: Option<Call>,
}

pub struct Share {
    allows_privilege: bool,
    shared: Arc<SharedState>,
    journal: Arc<SharedJournal>,
    state: Arc<SharedFsState>,
    schedule: Schedule,
    handles: Handles,
    notes: Notes,
    workers: Workers<Performer>,
    /// By slot.
    flights: Vec<Option<Flight>>,
    turns: Turns,
    /// How many calls, and how many batches of litter, the workers have.
    at_work: usize,
    tidying: usize,
    reports: VecDeque<(usize, Report)>,
    /// The request that a dead tender was completing.
    committed: Option<(RequestKey, u32)>,
    /// Not every request that a dead tender left has been taken yet.
    is_inheriting: bool,
}

impl Share {
    /// It starts no thread, and touches nothing that the present tender uses.
    pub fn new(
        directory: &SharedDirectory,
        config: &ShareConfig,
        shared: SharedState,
    ) -> io::Result<Self> {
        let (shared, fd_store) = (Arc::new(shared), Arc::new(FdStore::new(&directory.fd_store)));
        let journal = Arc::new(SharedJournal::open(directory.journal.clone())?);
        // Growing the table later, with threads about, would stop them all for a grace period.
        drop(rustix::io::fcntl_dupfd_cloexec(
            &directory.root,
            directory.descriptors.min(8192) as i32 - 1,
        )?);
        let state = Arc::new(directory.state()?);
        let meter =
            |quota| Meter::new(&directory.root, quota, Arc::clone(&state), Arc::clone(&shared));
        let meter = directory.quota.clone().map(meter).transpose()?.map(Arc::new);
        let headroom = |filesystem| Arc::new(Headroom::new(filesystem, Arc::clone(&state)));
        let performer = Performer {
            journal: Arc::clone(&journal),
            state: Arc::clone(&state),
            root: directory.root.clone(),
            open_root: directory.open_root.clone(),
            meter: meter.clone(),
            headroom: directory.headroom.map(headroom),
            sandbox: config.sandbox(),
            allows_privilege: config.allows_privilege,
            fd_store: Arc::clone(&fd_store),
            shared: Arc::clone(&shared),
            guise: None,
        };
        Ok(Self {
            allows_privilege: config.allows_privilege,
            handles: Handles::new(
                directory,
                Arc::clone(&journal),
                fd_store,
                meter.map(Holdings::new),
            )?,
            notes: Notes::new(Arc::clone(&journal)),
            workers: Workers::new(performer, config.workers.unwrap_or(DEFAULT_WORKERS) as usize)?,
            shared,
            journal,
            state,
            schedule: Schedule::default(),
            flights: Vec::new(),
            turns: Turns::default(),
            at_work: 0,
            tidying: 0,
            reports: VecDeque::new(),
            committed: None,
            is_inheriting: false,
        })
    }

    /// Once the process is confined, since that covers only the threads that start afterwards.
    pub fn start_workers(&self) -> io::Result<()> {
        self.workers.start()
    }

    /// The first thing that an elected tender does with the journal.
    pub fn inherit(&mut self) {
        self.state.drain.reopen();
        if self.journal.commit.len.is_set() {
            self.apply_commit();
            self.committed = Some((
                load(&self.journal.commit.request),
                self.journal.commit.written.get() as u32,
            ));
        }
        self.notes.inherit(&mut self.handles);
        self.handles.begin_sweep();
        self.is_inheriting = true;
    }

    pub fn is_inheriting(&self) -> bool {
        self.is_inheriting
    }

    /// Every request that a dead tender left has been received, so its other notes are stale, unless they are parked.
    pub fn end_inheritance(&mut self) {
        (self.is_inheriting, self.committed) = (false, None);
        self.journal.commit.len.set(0u8);
        let may_come_again =
            |note: &NoteRef| note.is_parked.is_set() && self.journal.is_current(note.session.get());
        self.notes.drop_strays(&mut self.handles, |note| !may_come_again(note));
    }

    /// Ends the sessions whose frontends have gone. `connection` is zero for a port without one.
    pub fn follow_ports(&mut self, mut connection: impl FnMut(u16) -> u64) {
        for port in 0..self.journal.sessions.len() as u16 {
            let (session, present) = (&self.journal.sessions[usize::from(port)], connection(port));
            if session.connection.get() != present {
                self.begin_session(port, 0);
                self.journal.sessions[usize::from(port)].connection.set(present);
            }
        }
    }

    fn begin_session(&mut self, port: u16, options: u64) {
        let session = &self.journal.sessions[usize::from(port)];
        let ended = session.number.take();
        session.options.set(options);
        session.known_syncfs_failures.store(self.journal.syncfs_failures.load(SeqCst), SeqCst);
        if options != 0 {
            session.number.set(self.journal.next_serial() << 8 | u64::from(port));
        }
        if ended != 0 {
            self.notes.drop_strays(&mut self.handles, |note| note.session.get() == ended);
            self.handles.begin_sweep();
        }
    }

    fn session(&self, port: u16) -> u64 {
        self.journal.sessions[usize::from(port)].number.get()
    }

    /// Zero for a port without a session.
    pub fn options(&self, port: u16) -> u64 {
        if self.session(port) == 0 {
            0
        } else {
            self.journal.sessions[usize::from(port)].options.get()
        }
    }

    fn flight(&mut self, slot: usize) -> &mut Flight {
        self.flights[slot].as_mut().expect("the request has been received")
    }

    /// A request has been taken from its ring.
    pub fn receive(&mut self, slot: usize, request: &InFlight, now: Duration) -> Past {
        let mut header = [0; 32];
        request.chain.read(0, &mut header);
        let place = [request.port, request.queue, request.head]
            .iter()
            .fold(0, |all, &part| all << 16 | u64::from(part));
        let key = [place, hash(0, &header)];
        let note = self.notes.has_strays().then(|| self.notes.recall(key)).flatten();
        let doubted = note
            .as_ref()
            .filter(|note| note.stage() == Stage::Intended)
            .and_then(|note| decode(&note.call.get()));
        let pins = note.iter().flat_map(NoteRef::kept).collect();
        self.flights.resize_with(self.flights.len().max(slot + 1), || None);
        let (port, chain) = (request.port, Rc::clone(&request.chain));
        self.flights[slot] = Some(Flight {
            port,
            key,
            chain,
            pins,
            staged: Vec::new(),
            note,
            is_interrupted: false,
            call: None,
        });
        if let Some((_, written)) = self.committed.take_if(|(committed, _)| *committed == key) {
            return Past::Committed(written);
        }
        let Some(call) = doubted else { return Past::Nothing };
        self.call(slot, call, now);
        Past::InDoubt
    }

    /// From here on a successor hands the request back without replaying it.
    pub fn commit(&mut self, slot: usize, changes: &[(Handle, i64)], written: u32) {
        let Flight { port, key, .. } = *self.flight(slot);
        let staged = std::mem::take(&mut self.flight(slot).staged);
        let (session, mut counts) = (self.session(port), BTreeMap::new());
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
        commit
            .counts
            .iter()
            .zip(&counts)
            .for_each(|(words, (&handle, &count))| store(words, [handle, count]));
        commit.len.set(counts.len() as u64);
        self.shared.pass(Failpoint::CountsCommitted);
        self.apply_commit();
        // So that each is looked at once the request is over.
        counts.keys().for_each(|&handle| self.give(slot, Handle(handle)));
    }

    fn apply_commit(&self) {
        let commit = &self.journal.commit;
        for [handle, count] in commit.counts.iter().take(commit.len.get() as usize).map(load) {
            self.handles.set_count(Handle(handle), count);
        }
    }

    fn give(&mut self, slot: usize, handle: Handle) {
        self.handles.pin(handle);
        self.flight(slot).pins.push(handle);
    }

    /// The request has been handed back, or else left in its ledger.
    pub fn release(&mut self, slot: usize, was_completed: bool) {
        let Some(flight) = self.flights[slot].take() else { return };
        if load(&self.journal.commit.request) == flight.key {
            self.journal.commit.len.set(0u8);
        }
        if let Some(note) = flight.note {
            let may_come_again = !was_completed && self.journal.is_current(note.session.get());
            note.is_parked.set(may_come_again);
            self.notes.give_back(note, may_come_again, &mut self.handles);
        }
        flight.pins.into_iter().for_each(|handle| self.handles.unpin(handle));
    }

    /// One step of what no request waits for. Returns whether there may be another.
    pub fn tidy(&mut self, now: Duration) -> bool {
        let swept = self.handles.sweep();
        self.count_if_due(now);
        let litter = &mut self.handles.litter;
        let pieces = litter.places.len().max(litter.files.len());
        if matches!((self.tidying, pieces), (0, 1..) | (1, LITTER_BATCH..)) {
            self.tidying += 1;
            self.workers.submit(Task::Tidy(std::mem::take(litter)));
        }
        swept
    }

    pub fn show(&self) {
        if let Some([handles, open_files]) = self.handles.census().filter(|_| !self.is_inheriting) {
            self.state.handles.set(handles);
            self.state.open_files.set(open_files);
        }
        self.state.lock_waits.set(self.turns.waits() as u64);
    }

    /// Whether nothing that was started can still land, and every outcome has been collected.
    pub fn is_quiet(&self) -> bool {
        self.at_work == 0 && self.reports.is_empty()
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.workers.doorbell()
    }

    /// Returns whether there is something to collect already.
    pub fn expect_doorbell(&self, is_wanted: bool) -> bool {
        self.workers.expect_doorbell(is_wanted) || !self.reports.is_empty()
    }

    pub fn set_polling(&self, time: Duration) {
        self.workers.set_polling(time);
    }
}

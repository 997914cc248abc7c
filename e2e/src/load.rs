//! A seeded load at depth 128 that checks every read against a model of the disk.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use zerocopy::FromBytes;

use crate::client::{BLOCK_BYTES, DiskClient, Operation};
use crate::eventually;

pub const DEPTH: usize = 128;
const MAX_RUN: usize = 4;
/// The load uses few blocks, so that each is soon written again and a stale write would show.
const BLOCKS: usize = 2048;
const STALL_LIMIT: Duration = Duration::from_secs(150);

/// The counts of a finished load.
#[derive(Debug, Default)]
pub struct Summary {
    pub requests: u64,
    pub blocks_verified: u64,
    /// How many requests completed after a request that was submitted later.
    pub out_of_order: u64,
    pub errors: u64,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    completed: AtomicU64,
}

/// A load that runs on its own thread.
pub struct Load {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Summary>>,
}

impl Load {
    pub fn start(socket: &Path) -> Self {
        Self::with_queues(socket, 1)
    }

    pub fn with_queues(socket: &Path, queues: i32) -> Self {
        Self::spawn(socket, queues, true)
    }

    /// A load for a disk that does not offer discards.
    pub fn without_discards(socket: &Path) -> Self {
        Self::spawn(socket, 1, false)
    }

    fn spawn(socket: &Path, queues: i32, discards: bool) -> Self {
        let (shared, socket, seed) = (Arc::<Shared>::default(), socket.to_owned(), crate::seed());
        let progress = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            let client = DiskClient::connect(&socket, queues, DEPTH, MAX_RUN * BLOCK_BYTES);
            Verifier { discards, ..Verifier::new(client, seed) }.run(&progress)
        });
        let load = Self { shared, thread: Some(thread) };
        load.await_requests(1);
        load
    }

    /// Waits until `count` more requests have completed.
    #[track_caller]
    pub fn await_requests(&self, count: u64) {
        let goal = self.shared.completed.load(Relaxed) + count;
        eventually("the load has gone on", || {
            assert!(!self.thread.as_ref().unwrap().is_finished(), "the load has failed");
            (self.shared.completed.load(Relaxed) >= goal).then_some(())
        });
    }

    /// Stops the load, reads its blocks back, and asserts that no request has failed.
    #[track_caller]
    pub fn finish(self) -> Summary {
        self.finish_with_errors(0)
    }

    #[track_caller]
    pub fn finish_with_errors(mut self, errors: u64) -> Summary {
        self.shared.stop.store(true, Relaxed);
        let summary = self.thread.take().unwrap().join().expect("the load has failed");
        assert!(summary.errors == errors && summary.blocks_verified > 0, "{summary:?}");
        summary
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}

#[derive(Debug, Clone, Copy)]
struct Pending {
    number: u64,
    operation: Operation,
    block: usize,
    blocks: usize,
}

struct Verifier {
    discards: bool,
    client: DiskClient,
    random: fastrand::Rng,
    /// The number of the request that last wrote each block: zero for zeros, none if unknown.
    model: Vec<Option<u64>>,
    /// Whether each block has a request in flight. Overlapping requests have no defined order, so the load avoids them.
    in_use: Vec<bool>,
    pending: [Option<Pending>; DEPTH],
    submitted: u64,
    newest_completed: u64,
    summary: Summary,
}

impl Verifier {
    fn new(client: DiskClient, seed: u64) -> Self {
        Self {
            discards: true,
            client,
            random: fastrand::Rng::with_seed(seed),
            model: vec![None; BLOCKS],
            in_use: vec![false; BLOCKS],
            pending: [None; DEPTH],
            submitted: 0,
            newest_completed: 0,
            summary: Summary::default(),
        }
    }

    fn run(mut self, shared: &Shared) -> Summary {
        while !shared.stop.load(Relaxed) {
            for slot in 0..DEPTH {
                if self.pending[slot].is_none() {
                    self.submit_random(slot);
                }
            }
            self.reap();
            shared.completed.store(self.summary.requests, Relaxed);
        }
        self.drain();
        for (slot, block) in (0..DEPTH).cycle().zip((0..BLOCKS).step_by(MAX_RUN)) {
            self.submit(slot, Operation::Read, block, MAX_RUN);
            if slot == DEPTH - 1 {
                self.drain();
            }
        }
        self.summary
    }

    fn submit_random(&mut self, slot: usize) {
        let operation = match self.random.u16(..2000) {
            0 => Operation::Flush,
            1..6 => Operation::Zero,
            6..11 if self.discards => Operation::Discard,
            11..1000 => Operation::Write,
            _ => Operation::Read,
        };
        let blocks = if operation == Operation::Flush { 0 } else { self.random.usize(1..=MAX_RUN) };
        let mut starts = std::iter::repeat_with(|| self.random.usize(..=BLOCKS - MAX_RUN));
        let block =
            starts.find(|&block| !self.in_use[block..block + blocks].contains(&true)).unwrap();
        self.submit(slot, operation, block, blocks);
    }

    fn submit(&mut self, slot: usize, operation: Operation, block: usize, blocks: usize) {
        self.submitted += 1;
        for (words, block) in words(self.client.buffer(slot)).zip(block..block + blocks) {
            // A read's buffer gets a pattern too, which shows if the read never fills it.
            words
                .iter_mut()
                .zip(pattern(self.submitted, block))
                .for_each(|(word, value)| *word = value);
        }
        self.in_use[block..block + blocks].fill(true);
        self.pending[slot] = Some(Pending { number: self.submitted, operation, block, blocks });
        self.client.submit(slot, operation, block, blocks);
    }

    fn drain(&mut self) {
        while self.pending.iter().any(Option::is_some) {
            self.reap();
        }
    }

    fn reap(&mut self) {
        let mut completed = Vec::new();
        self.client.reap(STALL_LIMIT, &mut completed);
        assert!(
            !completed.is_empty(),
            "requests hang: {:?}",
            self.pending.iter().flatten().collect::<Vec<_>>()
        );
        for (slot, succeeded) in completed {
            let Pending { number, operation, block, blocks } = self.pending[slot].take().unwrap();
            self.summary.requests += 1;
            self.summary.errors += u64::from(!succeeded);
            self.summary.out_of_order += u64::from(number < self.newest_completed);
            self.newest_completed = self.newest_completed.max(number);
            self.in_use[block..block + blocks].fill(false);
            let model = &mut self.model[block..block + blocks];
            match (operation, succeeded) {
                (Operation::Read, true) => self.verify(slot, block, blocks),
                (Operation::Read | Operation::Flush, _) => {}
                (Operation::Write, true) => model.fill(Some(number)),
                (Operation::Zero, true) => model.fill(Some(0)),
                (Operation::Discard, _) | (_, false) => model.fill(None),
            }
        }
    }

    fn verify(&mut self, slot: usize, first: usize, blocks: usize) {
        for (words, block) in words(self.client.buffer(slot)).zip(first..first + blocks) {
            let Some(writer) = self.model[block] else { continue };
            let differences = words
                .iter()
                .zip(pattern(writer, block))
                .fold(0, |bits, (word, value)| bits | (word ^ value));
            assert!(
                differences == 0,
                "block {block} should be from request {writer}, and is from {}",
                words[0] >> 32
            );
            self.summary.blocks_verified += 1;
        }
    }
}

fn words(buffer: &mut [u8]) -> impl Iterator<Item = &mut [u64]> {
    <[u64]>::mut_from_bytes(buffer).unwrap().chunks_mut(BLOCK_BYTES / 8)
}

fn pattern(writer: u64, block: usize) -> impl Iterator<Item = u64> {
    let mask = if writer == 0 { 0 } else { u64::MAX };
    (0..BLOCK_BYTES as u64 / 8)
        .map(move |index| (writer << 32 | (block as u64) << 16 | index) & mask)
}

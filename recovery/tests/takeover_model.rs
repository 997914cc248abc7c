//! Model-checks the real ledger and fence code. A tender may die after any single store, and the
//! host writes that it started may land at any later time. The tenant may be migrated, which
//! leaves the ledger behind.
#![cfg(test)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::convert::Infallible;

use bulkhead_recovery::ledger::{HEADER_WORDS, Ledger, LedgerError, Medium};
use bulkhead_recovery::takeover::{Fence, Fenced, try_pass};
use stateright::{Checker, Model, Property};

const SIZE: u16 = 2;
const REQUESTS: u8 = 4;
const DEATHS: u8 = 3;
const RING: u64 = 1;
/// The indices wrap during the run.
const FIRST_INDEX: u16 = u16::MAX - 1;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Memory {
    ledger: [u64; HEADER_WORDS + SIZE as usize],
    available: [u16; SIZE as usize],
    available_index: u16,
    used: [(u32, u32); SIZE as usize],
    used_index: u16,
}

/// Keeps the memory as it was after each store.
struct Trace(RefCell<Vec<Memory>>);

impl Trace {
    fn of(memory: &Memory) -> Self {
        Self(RefCell::new(vec![memory.clone()]))
    }

    fn now(&self) -> Memory {
        self.0.borrow().last().unwrap().clone()
    }

    fn change(&self, store: impl FnOnce(&mut Memory)) {
        let mut memory = self.now();
        store(&mut memory);
        self.0.borrow_mut().push(memory);
    }
}

impl Medium for Trace {
    fn load(&self, word: usize) -> u64 {
        self.now().ledger[word]
    }
    fn store(&self, word: usize, value: u64) {
        self.change(|memory| memory.ledger[word] = value);
    }
    fn available_index(&self) -> u16 {
        self.now().available_index
    }
    fn used_index(&self) -> u16 {
        self.now().used_index
    }
    fn used_entry(&self, position: u16) -> (u32, u32) {
        self.now().used[slot(position)]
    }
    fn write_used_entry(&self, position: u16, head: u16, written: u32) {
        self.change(|memory| memory.used[slot(position)].0 = head.into());
        self.change(|memory| memory.used[slot(position)].1 = written);
    }
    fn publish_used_index(&self, index: u16) {
        self.change(|memory| memory.used_index = index);
    }
}

fn slot(position: u16) -> usize {
    (position % SIZE).into()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Progress {
    Taken,
    Writing,
    Written,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Tender {
    holds_fence: bool,
    fenced: Option<Fenced>,
    ledger: Option<Ledger>,
    chains: Vec<(u16, Progress)>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct World {
    memory: Memory,
    tender: Tender,
    deaths: u8,
    /// Requests whose writes a dead tender left in the kernel, each with whether the write keeps that tender's
    /// fence lock held.
    stray_writes: BTreeSet<(u8, bool)>,
    /// The request that the tenant has in each descriptor.
    offered: [Option<u8>; SIZE as usize],
    used_seen: u16,
    submitted: u8,
    landed: BTreeSet<u8>,
    completed: BTreeSet<u8>,
    replayed: bool,
    is_parked: bool,
    has_migrated: bool,
    broken: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Submit(u16),
    Collect,
    PassFence,
    StartWrite(usize),
    Land(usize),
    LandStray(u8, bool),
    /// A ledger operation, cut short by death after so many stores.
    Run(Operation, Option<usize>),
    Die,
    /// The tenant migrates, which is possible only while the ring is stopped.
    Migrate,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operation {
    Resume,
    Take,
    Complete(usize),
    /// The ring stops with what has not been started still in flight.
    Park,
}

struct KernelLock<'a> {
    world: &'a mut World,
    /// The defect of taking a tender's exit for the end of its writes.
    ends_at_exit: bool,
}

impl Fence for KernelLock<'_> {
    type Error = Infallible;

    fn is_held_by_another(&self) -> Result<bool, Infallible> {
        Ok(!self.ends_at_exit && self.world.stray_writes.iter().any(|&(_, locked)| locked))
    }

    fn hold(&mut self) -> Result<(), Infallible> {
        self.world.tender.holds_fence = true;
        Ok(())
    }
}

impl World {
    fn require(&mut self, condition: bool, promise: &'static str) {
        self.broken = self.broken.or((!condition).then_some(promise));
    }

    fn request(&mut self, head: u16) -> u8 {
        let request = self.offered[usize::from(head)];
        self.require(request.is_some(), "exactly once");
        request.unwrap_or(u8::MAX)
    }

    fn die(&mut self) {
        let tender = std::mem::take(&mut self.tender);
        for (head, _) in
            tender.chains.into_iter().filter(|&(_, progress)| progress == Progress::Writing)
        {
            let request = self.request(head);
            self.stray_writes.insert((request, tender.holds_fence));
        }
        self.deaths += 1;
    }

    fn run(&mut self, operation: Operation) -> Option<Vec<Memory>> {
        let trace = Trace::of(&self.memory);
        match operation {
            Operation::Resume => {
                let (ledger, heads) = Ledger::resume(&trace, SIZE, RING, self.tender.fenced?);
                let requests: Vec<_> = heads.iter().map(|&head| self.request(head)).collect();
                self.require(requests.is_sorted(), "replayed in order");
                self.replayed |= heads.len() == usize::from(SIZE);
                self.tender.ledger = Some(ledger);
                self.tender.chains =
                    heads.into_iter().map(|head| (head, Progress::Taken)).collect();
            }
            Operation::Take => {
                let ledger = self.tender.ledger.as_mut()?;
                let head = self.memory.available[slot(ledger.next_available())];
                let taken = ledger.take(&trace, head);
                self.require(taken.is_ok(), "exactly once");
                self.tender.chains.push((head, Progress::Taken));
            }
            Operation::Complete(index) => {
                let (head, _) = self.tender.chains.remove(index);
                self.tender.ledger.as_mut()?.complete(&trace, head, 0);
            }
            Operation::Park => {
                self.tender.ledger.take()?.park(&trace);
                self.tender.chains.clear();
            }
        }
        Some(trace.0.into_inner())
    }
}

struct Takeovers {
    fence_ends_at_exit: bool,
}

impl Model for Takeovers {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let memory =
            Memory { available_index: FIRST_INDEX, used_index: FIRST_INDEX, ..Memory::default() };
        vec![World { memory, used_seen: FIRST_INDEX, ..World::default() }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        if world.broken.is_some() {
            return;
        }
        let free = (0..SIZE).filter(|&head| {
            world.submitted < REQUESTS && world.offered[usize::from(head)].is_none()
        });
        actions.extend(free.map(Action::Submit));
        actions.extend((world.used_seen != world.memory.used_index).then_some(Action::Collect));
        actions.extend(
            world.stray_writes.iter().map(|&(request, locked)| Action::LandStray(request, locked)),
        );

        let mut operations = Vec::new();
        match &world.tender.ledger {
            None if world.tender.fenced.is_none() => actions.push(Action::PassFence),
            None => operations.push(Operation::Resume),
            Some(ledger) if ledger.next_available() != world.memory.available_index => {
                operations.push(Operation::Take)
            }
            Some(_) => {}
        }
        for (index, (_, progress)) in world.tender.chains.iter().enumerate() {
            match progress {
                Progress::Taken => actions.push(Action::StartWrite(index)),
                Progress::Writing => actions.push(Action::Land(index)),
                Progress::Written => operations.push(Operation::Complete(index)),
            }
        }
        let is_writing =
            world.tender.chains.iter().any(|&(_, progress)| progress == Progress::Writing);
        if world.tender.ledger.is_some() && !is_writing {
            operations.push(Operation::Park);
        }
        actions.extend(world.is_parked.then_some(Action::Migrate));
        actions.extend(operations.iter().map(|&operation| Action::Run(operation, None)));
        if world.deaths < DEATHS {
            actions.push(Action::Die);
            for operation in operations {
                let stores = world.clone().run(operation).map_or(0, |trace| trace.len());
                actions.extend((1..stores).map(|done| Action::Run(operation, Some(done))));
            }
        }
    }

    fn next_state(&self, before: &World, action: Action) -> Option<World> {
        let mut world = before.clone();
        match action {
            Action::Submit(head) => {
                world.offered[usize::from(head)] = Some(world.submitted);
                world.submitted += 1;
                world.memory.available[slot(world.memory.available_index)] = head;
                world.memory.available_index = world.memory.available_index.wrapping_add(1);
            }
            Action::Collect => {
                let head = world.memory.used[slot(world.used_seen)].0 as u16;
                let request = world.request(head);
                let first_and_true =
                    world.completed.insert(request) && world.landed.contains(&request);
                world.require(first_and_true, "exactly once");
                world.offered[usize::from(head)] = None;
                world.used_seen = world.used_seen.wrapping_add(1);
            }
            Action::PassFence => {
                let Ok(fenced) = try_pass(&mut KernelLock {
                    world: &mut world,
                    ends_at_exit: self.fence_ends_at_exit,
                });
                world.tender.fenced = Some(fenced?);
            }
            Action::StartWrite(index) => world.tender.chains[index].1 = Progress::Writing,
            Action::Land(index) => {
                world.tender.chains[index].1 = Progress::Written;
                let request = world.request(world.tender.chains[index].0);
                world.landed.insert(request);
            }
            Action::LandStray(request, locked) => {
                world.stray_writes.remove(&(request, locked));
                world.require(world.tender.ledger.is_none(), "fenced");
            }
            Action::Run(operation, death) => {
                let mut trace = world.run(operation)?;
                trace.truncate(death.map_or(usize::MAX, |stores| stores + 1));
                world.memory = trace.pop()?;
                world.is_parked = operation == Operation::Park && death.is_none();
                if death.is_some() {
                    world.die();
                }
            }
            Action::Die => world.die(),
            Action::Migrate => {
                world.memory.ledger = Default::default();
                world.is_parked = false;
                world.has_migrated |= world.offered.iter().all(Option::is_some);
            }
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("exactly once", |_, world: &World| {
                world.broken != Some("exactly once")
            }),
            Property::always("fenced", |_, world: &World| world.broken != Some("fenced")),
            Property::always("replayed in order", |_, world: &World| {
                world.broken != Some("replayed in order")
            }),
            Property::always("nothing is lost", |model: &Self, world: &World| {
                let done = world.broken.is_some() || world.completed.len() == usize::from(REQUESTS);
                let is_progress = |(action, next): &(Action, World)| {
                    next.deaths == world.deaths && *action != Action::Run(Operation::Park, None)
                };
                done || model.next_steps(world).iter().any(is_progress)
            }),
            Property::sometimes("a full queue is replayed and completed", |_, world: &World| {
                world.replayed
                    && world.has_migrated
                    && world.deaths == DEATHS
                    && world.completed.len() == usize::from(REQUESTS)
            }),
        ]
    }
}

#[test]
fn every_request_completes_once_whenever_tenders_die() {
    let checker = Takeovers { fence_ends_at_exit: false }.checker().spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn the_model_catches_a_fence_that_trusts_the_exit() {
    Takeovers { fence_ends_at_exit: true }
        .checker()
        .spawn_bfs()
        .join()
        .assert_any_discovery("fenced");
}

/// A ledger with descriptor 1 in flight.
fn one_in_flight() -> (Trace, Ledger, Fenced) {
    let Ok(Some(fenced)) =
        try_pass(&mut KernelLock { world: &mut World::default(), ends_at_exit: false })
    else {
        panic!("nothing holds the fence");
    };
    let trace = Trace::of(&Memory { available_index: 8, used_index: 7, ..Memory::default() });
    let (mut ledger, _) = Ledger::resume(&trace, SIZE, RING, fenced);
    ledger.take(&trace, 1).unwrap();
    (trace, ledger, fenced)
}

#[test]
fn the_entries_of_another_ring_or_of_a_reset_one_are_not_replayed() {
    for (identity, available_index, used_index, replayed) in [
        (RING, 8, 7, vec![1]),
        (RING + 1, 8, 7, vec![]),
        (RING, 1, 0, vec![]),
        (RING, 7, 7, vec![]),
    ] {
        let (trace, _, fenced) = one_in_flight();
        trace.change(|memory| {
            (memory.available_index, memory.used_index) = (available_index, used_index)
        });
        assert_eq!(Ledger::resume(&trace, SIZE, identity, fenced).1, replayed);
    }
}

#[test]
fn a_head_in_flight_or_beyond_the_queue_is_refused() {
    let (trace, mut ledger, _) = one_in_flight();
    assert_eq!(ledger.take(&trace, 1), Err(LedgerError::AlreadyInFlight(1)));
    assert_eq!(ledger.take(&trace, SIZE), Err(LedgerError::NoSuchHead(SIZE)));
}

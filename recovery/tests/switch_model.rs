//! Model-checks the real code of a tap's slots and of forwarding. A tender may die after any single
//! store or system call.
//!
//! A tap and a guest both send to two receivers: a guest that takes each frame as two segments and
//! may have no buffers, and another tap.
#![cfg(test)]

use std::cell::RefCell;

use bulkhead_recovery::forwarding::{
    self, Attempt, DeliveryStep, Origin, PortView, RecordWord, RingPosition,
};
use bulkhead_recovery::slots::{self, Filled, HEADER_WORDS, Slots};
use stateright::{Checker, Model, Property};

const SLOTS: u32 = 2;
/// One more frame than there are slots, so that a slot is used twice.
const TAP_FRAMES: u8 = 3;
/// The guest's frames use the same descriptor chain, one after the other.
const GUEST_FRAMES: u8 = 2;
const SEGMENTS: u16 = 2;
const DEATHS: u8 = 2;

const SENDING_TAP: u16 = 0;
const SENDING_GUEST: u16 = 1;
const RECEIVING_GUEST: u16 = 2;
const RECEIVING_TAP: u16 = 3;

/// One delivered segment: the frame's sender, the frame's number, and the segment's index.
type Piece = (u16, u8, u16);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Slot {
    is_marked: bool,
    frame: u8,
}

/// All that outlives a tender.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Memory {
    words: [u32; (HEADER_WORDS + SLOTS) as usize],
    slots: [Slot; SLOTS as usize],
    dequeued: u8,
    last_read_len: u32,
    completed: u8,
    /// The origin, the attempt, and each sender's progress.
    record: [u64; 4],
    is_signed: bool,
    backlog: Vec<Piece>,
    ring: Vec<Piece>,
    written: Vec<Piece>,
}

fn len_of(frame: u8) -> u32 {
    60 + u32::from(frame)
}

#[derive(Clone, Copy, Default)]
struct Defects {
    /// A read by a tender that has been killed can end after the header, with the frame gone.
    kernel_abandons_reads: bool,
    mark_is_in_header: bool,
    successor_ignores_record: bool,
}

/// Keeps the memory as it was after each step.
struct Trace {
    states: RefCell<Vec<Memory>>,
    defects: Defects,
}

impl Trace {
    fn look<T>(&self, look: impl FnOnce(&Memory) -> T) -> T {
        look(self.states.borrow().last().unwrap())
    }

    fn change(&self, step: impl FnOnce(&mut Memory)) {
        let mut memory = self.look(Memory::clone);
        step(&mut memory);
        self.states.borrow_mut().push(memory);
    }

    fn ring(&self) -> RingPosition {
        RingPosition { queue: 0, used: self.look(|memory| memory.ring.len() as u16) }
    }

    fn backlog_len(&self) -> u32 {
        self.look(|memory| memory.backlog.len() as u32)
    }

    fn forward(&self, origin: Origin, frame: u8, has_buffers: bool) {
        let first_step = forwarding::begin(self, origin);
        let steps =
            (0..SEGMENTS).map(|segment| DeliveryStep { receiver: RECEIVING_GUEST, segment });
        let steps = steps.chain([DeliveryStep { receiver: RECEIVING_TAP, segment: 0 }]);
        for step in steps.filter(|&step| step >= first_step) {
            let piece = (origin.port, frame, step.segment);
            if step.receiver == RECEIVING_TAP {
                forwarding::announce(self, Attempt::ToTap(step));
                self.change(|memory| {
                    memory.is_signed = true;
                    memory.written.push(piece);
                });
            } else if has_buffers && self.backlog_len() == 0 {
                forwarding::announce(self, Attempt::ToRing(step, self.ring()));
                self.change(|memory| memory.ring.push(piece));
            } else {
                forwarding::announce(self, Attempt::ToBacklog(step, self.backlog_len()));
                self.change(|memory| memory.backlog.push(piece));
            }
        }
        forwarding::release(self, origin, || match origin.port {
            SENDING_TAP => slots::release(self),
            _ => self.change(|memory| memory.completed += 1),
        });
    }

    fn catch_up(&self) {
        let (backlog_bytes, ring) = (self.backlog_len(), self.ring());
        let attempt = Attempt::FromBacklog { receiver: RECEIVING_GUEST, backlog_bytes, ring };
        forwarding::announce(self, attempt);
        self.change(|memory| memory.ring.push(memory.backlog[0]));
        self.change(|memory| _ = memory.backlog.remove(0));
        forwarding::forget_attempt(self);
    }
}

impl slots::Medium for Trace {
    const SLOTS: u32 = SLOTS;

    fn load(&self, word: u32) -> u32 {
        self.look(|memory| memory.words[word as usize])
    }
    fn store(&self, word: u32, value: u32) {
        self.change(|memory| memory.words[word as usize] = value);
    }
    fn mark(&self, slot: u32) {
        self.change(|memory| memory.slots[slot as usize].is_marked = true);
    }
    fn is_marked(&self, slot: u32) -> bool {
        self.look(|memory| memory.slots[slot as usize].is_marked)
    }
    fn read_into(&self, slot: u32) -> Option<u32> {
        let frame =
            Some(self.look(|memory| memory.dequeued)).filter(|&frame| frame < TAP_FRAMES)?;
        if self.defects.kernel_abandons_reads {
            self.change(|memory| {
                memory.dequeued = frame + 1;
                memory.slots[slot as usize].is_marked = !self.defects.mark_is_in_header;
            });
        }
        self.change(|memory| {
            memory.dequeued = frame + 1;
            memory.slots[slot as usize] = Slot { is_marked: false, frame };
            memory.last_read_len = len_of(frame);
        });
        Some(len_of(frame))
    }
}

fn place(word: RecordWord) -> usize {
    match word {
        RecordWord::Origin => 0,
        RecordWord::Attempt => 1,
        RecordWord::Progress { port, .. } => 2 + usize::from(port),
    }
}

impl forwarding::Medium for Trace {
    fn load(&self, word: RecordWord) -> u64 {
        self.look(|memory| memory.record[place(word)])
    }
    fn store(&self, word: RecordWord, value: u64) {
        self.change(|memory| memory.record[place(word)] = value);
    }
    fn clear_receipt(&self) {
        self.change(|memory| memory.is_signed = false);
    }
    fn is_signed(&self) -> bool {
        self.look(|memory| memory.is_signed)
    }
}

/// A new tender's view of the ports. The flag says whether the sending guest's chain is in the ledger.
struct Successor<'a>(&'a Trace, bool);

impl PortView for Successor<'_> {
    fn used_index(&mut self, _: u16, _: u16) -> Option<u16> {
        Some(self.0.ring().used)
    }
    fn backlog_bytes(&mut self, _: u16) -> Option<u32> {
        Some(self.0.backlog_len())
    }
    fn pop_backlog(&mut self, _: u16) {
        self.0.change(|memory| _ = memory.backlog.remove(0));
    }
    fn is_in_flight(&mut self, frame: Origin) -> bool {
        match frame.port {
            SENDING_TAP => slots::oldest(self.0) == Some(frame.head.into()),
            _ => self.1,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct World {
    memory: Memory,
    /// How many of the sending guest's frames have been put in the ledger.
    taken: u8,
    /// The living tender's position, and the tap's frames that it has taken.
    tender: Option<(Slots, Vec<Filled>)>,
    deaths: u8,
    has_wrong_length: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operation {
    Resume,
    TakeFromTap,
    TakeFromGuest,
    Forward { sender: u16, has_buffers: bool },
    CatchUp,
}

impl World {
    fn operations(&self) -> Vec<Operation> {
        let Some((_, frames)) = &self.tender else { return vec![Operation::Resume] };
        let has_chain = self.taken > self.memory.completed;
        let mut operations = vec![Operation::TakeFromTap];
        operations
            .extend((!has_chain && self.taken < GUEST_FRAMES).then_some(Operation::TakeFromGuest));
        operations.extend((!self.memory.backlog.is_empty()).then_some(Operation::CatchUp));
        for (sender, has_frame) in [(SENDING_TAP, !frames.is_empty()), (SENDING_GUEST, has_chain)] {
            let both = [true, false].map(|has_buffers| Operation::Forward { sender, has_buffers });
            operations.extend(both.into_iter().filter(|_| has_frame));
        }
        operations
    }

    /// Returns the memory before the operation and after each of its steps.
    fn run(&mut self, operation: Operation, defects: Defects) -> Vec<Memory> {
        let trace = Trace { states: RefCell::new(vec![self.memory.clone()]), defects };
        match (operation, &mut self.tender) {
            (Operation::TakeFromTap, Some((slots, frames))) => {
                frames.extend(slots.take(&trace, true))
            }
            (Operation::TakeFromGuest, _) => self.taken += 1,
            (Operation::CatchUp, _) => trace.catch_up(),
            (Operation::Forward { sender: SENDING_TAP, has_buffers }, Some((_, frames))) => {
                let Filled { slot, len } = frames.remove(0);
                let frame = self.memory.slots[slot as usize].frame;
                self.has_wrong_length |= len != len_of(frame);
                let origin = Origin { port: SENDING_TAP, queue: 0, head: slot as u16 };
                trace.forward(origin, frame, has_buffers);
            }
            (Operation::Forward { sender, has_buffers }, _) => {
                let origin = Origin { port: sender, queue: 0, head: 0 };
                trace.forward(origin, self.memory.completed, has_buffers);
            }
            (Operation::Resume | Operation::TakeFromTap, _) => {
                let slots = Slots::resume(&trace, || self.memory.last_read_len);
                if !defects.successor_ignores_record {
                    let has_chain = self.taken > self.memory.completed;
                    forwarding::resume(&trace, &mut Successor(&trace, has_chain));
                }
                self.tender = Some((slots, Vec::new()));
            }
        }
        trace.states.into_inner()
    }

    fn is_in_order(&self) -> bool {
        let rises = |pieces: &[Piece], sender| {
            pieces.iter().filter(|piece| piece.0 == sender).is_sorted_by(|a, b| a < b)
        };
        [&self.memory.ring, &self.memory.written]
            .iter()
            .all(|pieces| rises(pieces, SENDING_TAP) && rises(pieces, SENDING_GUEST))
    }

    fn has_delivered_all(&self) -> bool {
        let frames = usize::from(TAP_FRAMES + GUEST_FRAMES);
        self.memory.written.len() == frames
            && self.memory.ring.len() == frames * usize::from(SEGMENTS)
    }
}

impl Model for Defects {
    type State = World;
    /// An operation, cut short by death after so many steps.
    type Action = (Operation, Option<usize>);

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        for operation in world.operations().into_iter().filter(|_| world.is_in_order()) {
            actions.push((operation, None));
            if world.deaths < DEATHS {
                let steps = world.clone().run(operation, *self).len();
                actions.extend((0..steps).map(|done| (operation, Some(done))));
            }
        }
    }

    fn next_state(&self, before: &World, (operation, death): Self::Action) -> Option<World> {
        let mut world = before.clone();
        let mut states = world.run(operation, *self);
        if let Some(done) = death {
            states.truncate(done + 1);
            (world.tender, world.deaths) = (None, world.deaths + 1);
        }
        world.memory = states.pop()?;
        Some(world).filter(|world| world != before)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("once and in order", |_, world: &World| {
                world.is_in_order() && !world.has_wrong_length
            }),
            Property::always("nothing is lost", |model: &Self, world: &World| {
                let can_go_on = |operation| model.next_state(world, (operation, None)).is_some();
                world.has_delivered_all() || world.operations().into_iter().any(can_go_on)
            }),
            Property::sometimes("all is delivered", |_, world: &World| {
                world.has_delivered_all() && world.deaths == DEATHS
            }),
        ]
    }
}

#[test]
fn every_frame_reaches_every_receiver_once_whenever_tenders_die() {
    let checker = Defects::default().checker().spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn an_abandoned_read_revives_an_old_frame_only_if_the_mark_is_in_the_header() {
    let abandons = Defects { kernel_abandons_reads: true, ..Defects::default() };
    let checker = abandons.checker().spawn_bfs().join();
    checker.assert_no_discovery("once and in order");
    checker.assert_any_discovery("nothing is lost");
    let checker = Defects { mark_is_in_header: true, ..abandons }.checker().spawn_bfs().join();
    checker.assert_any_discovery("once and in order");
}

#[test]
fn the_model_catches_a_successor_that_repeats_a_delivery() {
    let defects = Defects { successor_ignores_record: true, ..Defects::default() };
    defects.checker().spawn_bfs().join().assert_any_discovery("once and in order");
}

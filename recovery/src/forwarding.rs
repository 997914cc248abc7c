//! Delivering each frame once to each receiver, by a tender that can die at any instruction.
//!
//! A delivery takes effect in one step: a used index moves, a backlog grows, or the kernel signs a receipt. The
//! tender first records the attempt, with what that step will change, so a successor can tell whether the delivery
//! was made. Deliveries go in a fixed order, so the record also tells how far the frame got. The successor stores
//! that progress with the sender's queue, since it may forward other frames, and die, before it replays the
//! interrupted frame.

/// The memory that holds the record of the delivery under way, and outlives the tender. Stores must become visible
/// in program order.
pub trait Medium {
    fn load(&self, word: RecordWord) -> u64;
    fn store(&self, word: RecordWord, value: u64);
    fn clear_receipt(&self);
    fn is_signed(&self) -> bool;
}

/// What a successor can see of the ports. It gets `None` for a port or a queue that has gone.
pub trait PortView {
    fn used_index(&mut self, port: u16, queue: u16) -> Option<u16>;
    fn backlog_bytes(&mut self, port: u16) -> Option<u32>;
    fn pop_backlog(&mut self, port: u16);
    fn is_in_flight(&mut self, frame: Origin) -> bool;
}

/// Names one word of the record.
#[derive(Debug, Clone, Copy)]
pub enum RecordWord {
    /// The frame that was last begun or released.
    Origin,
    /// The delivery that was last attempted, or zero between frames.
    Attempt,
    /// How far an earlier tender got with a frame of this queue's.
    Progress { port: u16, queue: u16 },
}

/// Where a frame lies until its last delivery: a chain of its sender's, or a tap's slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin {
    pub port: u16,
    pub queue: u16,
    pub head: u16,
}

/// One delivery of a frame. They are made in this type's order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeliveryStep {
    pub receiver: u16,
    /// A receiver that lacks an offload gets a frame as several segments.
    pub segment: u16,
}

/// A receive queue, and its used index before the delivery.
#[derive(Debug, Clone, Copy)]
pub struct RingPosition {
    pub queue: u16,
    pub used: u16,
}

/// A delivery that is about to take effect.
#[derive(Debug, Clone, Copy)]
pub enum Attempt {
    ToRing(DeliveryStep, RingPosition),
    /// The number is the backlog's length in bytes before the delivery.
    ToBacklog(DeliveryStep, u32),
    ToTap(DeliveryStep),
    /// The earlier steps have been made, and this one has not.
    Before(DeliveryStep),
    /// The oldest frame of a backlog goes to its port's ring. That frame no longer belongs to any sender.
    FromBacklog {
        receiver: u16,
        backlog_bytes: u32,
        ring: RingPosition,
    },
}

/// Starts on a frame. Returns the first step that no earlier tender has made.
pub fn begin(medium: &impl Medium, frame: Origin) -> DeliveryStep {
    medium.store(RecordWord::Origin, frame.encode());
    progress(medium, frame).unwrap_or_default()
}

/// Records the attempt. Call it right before the delivery takes effect.
pub fn announce(medium: &impl Medium, attempt: Attempt) {
    if let Attempt::ToTap(step) = attempt {
        // The receipt may still be the proof of the last attempt, so replace that attempt's record before clearing
        // the receipt.
        medium.store(RecordWord::Attempt, Attempt::Before(step).encode());
        medium.clear_receipt();
    }
    medium.store(RecordWord::Attempt, attempt.encode());
}

/// Hands a frame back to its sender, delivered or not, and leaves no record that the next frame in
/// its place could be mistaken for.
pub fn release(medium: &impl Medium, frame: Origin, hand_back: impl FnOnce()) {
    medium.store(RecordWord::Origin, frame.encode());
    hand_back();
    forget(medium, frame);
}

/// Clears the record of the attempt. Call it once a frame has left its backlog.
pub fn forget_attempt(medium: &impl Medium) {
    medium.store(RecordWord::Attempt, 0);
}

/// Finds out what came of an earlier tender's last attempt. No frame may move before this.
pub fn resume(medium: &impl Medium, ports: &mut impl PortView) {
    let mut has_moved =
        |receiver, RingPosition { queue, used }| ports.used_index(receiver, queue) != Some(used);
    let outcome = match Attempt::decode(medium.load(RecordWord::Attempt)) {
        Some(Attempt::ToRing(step, ring)) => Some((step, has_moved(step.receiver, ring))),
        Some(Attempt::ToBacklog(step, bytes)) => {
            Some((step, ports.backlog_bytes(step.receiver) != Some(bytes)))
        }
        Some(Attempt::ToTap(step)) => Some((step, medium.is_signed())),
        Some(Attempt::Before(step)) => Some((step, false)),
        Some(Attempt::FromBacklog { receiver, backlog_bytes, ring }) => {
            if has_moved(receiver, ring) && ports.backlog_bytes(receiver) == Some(backlog_bytes) {
                ports.pop_backlog(receiver);
            }
            None
        }
        None => None,
    };
    let frame = Origin::decode(medium.load(RecordWord::Origin));
    if !ports.is_in_flight(frame) {
        return forget(medium, frame);
    }
    if let Some((step, was_made)) = outcome {
        let next = DeliveryStep { segment: step.segment + u16::from(was_made), ..step };
        medium.store(frame.progress_word(), next.encode(frame.head));
    }
    forget_attempt(medium);
}

fn forget(medium: &impl Medium, frame: Origin) {
    forget_attempt(medium);
    if progress(medium, frame).is_some() {
        medium.store(frame.progress_word(), 0);
    }
}

fn progress(medium: &impl Medium, frame: Origin) -> Option<DeliveryStep> {
    DeliveryStep::decode(medium.load(frame.progress_word()), frame.head)
}

impl Origin {
    fn progress_word(self) -> RecordWord {
        RecordWord::Progress { port: self.port, queue: self.queue }
    }

    fn encode(self) -> u64 {
        u64::from(self.port) << 32 | u64::from(self.queue) << 16 | u64::from(self.head)
    }

    fn decode(word: u64) -> Self {
        Self { port: (word >> 32) as u16, queue: (word >> 16) as u16, head: word as u16 }
    }
}

impl DeliveryStep {
    fn encode(self, head: u16) -> u64 {
        (u64::from(head) + 1) << 32 | u64::from(self.receiver) << 16 | u64::from(self.segment)
    }

    fn decode(word: u64, head: u16) -> Option<Self> {
        let step = Self { receiver: (word >> 16) as u16, segment: word as u16 };
        (word >> 32 == u64::from(head) + 1).then_some(step)
    }
}

impl Attempt {
    /// Packs the attempt into one word: 4 bits for the kind, 12 for the receiver, and two fields of 24 bits.
    fn encode(self) -> u64 {
        let of_ring = |ring: RingPosition| u32::from(ring.queue) << 16 | u32::from(ring.used);
        let (kind, receiver, first, second): (u64, u16, u32, u32) = match self {
            Self::ToRing(step, ring) => (1, step.receiver, step.segment.into(), of_ring(ring)),
            Self::ToBacklog(step, bytes) => (2, step.receiver, step.segment.into(), bytes),
            Self::ToTap(step) => (3, step.receiver, step.segment.into(), 0),
            Self::Before(step) => (4, step.receiver, step.segment.into(), 0),
            Self::FromBacklog { receiver, backlog_bytes, ring } => {
                (5, receiver, backlog_bytes, of_ring(ring))
            }
        };
        kind << 60 | u64::from(receiver) << 48 | u64::from(first) << 24 | u64::from(second)
    }

    fn decode(word: u64) -> Option<Self> {
        let receiver = (word >> 48) as u16 & 0xfff;
        let [first, second] = [word >> 24, word].map(|field| field as u32 & 0xff_ffff);
        let step = DeliveryStep { receiver, segment: first as u16 };
        let ring = RingPosition { queue: (second >> 16) as u16, used: second as u16 };
        match word >> 60 {
            1 => Some(Self::ToRing(step, ring)),
            2 => Some(Self::ToBacklog(step, second)),
            3 => Some(Self::ToTap(step)),
            4 => Some(Self::Before(step)),
            5 => Some(Self::FromBacklog { receiver, backlog_bytes: first, ring }),
            _ => None,
        }
    }
}

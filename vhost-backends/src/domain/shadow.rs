//! Copying requests into a domain's queue and replies back out, so that the domain never sees
//! tenant memory.

use std::cell::RefCell;
use std::fs::File;
use std::rc::Rc;
use std::time::Duration;

use bulkhead_abi::blk::{SECTOR_BYTES, SERIAL_BYTES};
use bulkhead_host::clock;
use bulkhead_linux_abi::queue::{
    BlockHeader, Driver, HEADER_BYTES, ProtocolViolation, SLOTS, Shape,
};
use bulkhead_linux_abi::window::{Area, MAX_REQUEST_BYTES};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_DISCARD,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
};
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use crate::services::blk::{DiskOp, EngineGate, FULL_RETRY_INTERVAL, HostCall, Obstacle};
use crate::shared::state::Word;
use crate::tender::requests::Requests;
use crate::vhost_user::{Chain, Direction};

const OK: u8 = VIRTIO_BLK_S_OK as u8;

/// What became of a request that was offered to the shadow queue.
pub enum Offered {
    /// The request was copied into this slot of the queue. The domain has not been told of it yet.
    Copied(usize),
    /// The request was answered without the domain, and this many bytes were written.
    Answered(u32),
    NoRoom,
    /// The request is too short or too long for any engine.
    Malformed,
}

/// A request whose reply is in the tenant's memory.
pub struct Finished {
    pub slot: usize,
    pub written: u32,
}

/// What an entry of the shadow queue is for.
enum Purpose {
    Request {
        slot: usize,
        is_flush: bool,
        is_change: bool,
        needs_flush: bool,
        /// The host call that a change or a flush amounts to, for the gate to check.
        call: Option<HostCall>,
        /// The change has failed though the filesystem had room afterwards, and is being tried again.
        is_retry: bool,
    },
    /// The tender's own flush, for these finished writes. They must be durable before they complete.
    Flush(Vec<usize>),
}

/// The queue in a domain's window that holds copies of the tenant's requests.
pub struct Shadow {
    pub queue: Driver,
    is_disk: bool,
    /// The serial number to report, since an engine reports the same serial number for all its disks.
    serial: Option<String>,
    purposes: Vec<Option<Purpose>>,
    unflushed: Vec<usize>,
    is_flushing: bool,
    /// Decides whether a change must wait, for room or for a missing image. Only for an engine on the host that
    /// writes an image.
    gate: Option<Rc<RefCell<EngineGate>>>,
    /// The requests that wait for room or for the image's return, and when they are tried again.
    held: Vec<usize>,
    retry_at: Duration,
    /// Some requests are held, or are being tried again.
    pub is_holding: bool,
}

impl Shadow {
    pub fn new(
        area: Area,
        is_disk: bool,
        serial: Option<String>,
        gate: Option<Rc<RefCell<EngineGate>>>,
    ) -> Self {
        let purposes = Vec::from_iter((0..SLOTS).map(|_| None));
        Self {
            queue: Driver::new(area),
            is_disk,
            serial,
            purposes,
            unflushed: Vec::new(),
            is_flushing: false,
            gate,
            held: Vec::new(),
            retry_at: Duration::ZERO,
            is_holding: false,
        }
    }

    /// Copies a request into the queue, without submitting it. With `writes_through`, a change to the disk is
    /// followed by a flush.
    pub fn copy_in(&mut self, slot: usize, chain: &Chain, writes_through: bool) -> Offered {
        let [readable, writable] =
            [Direction::Readable, Direction::Writable].map(|direction| chain.len(direction));
        let lengths = readable
            .checked_sub(HEADER_BYTES as u32)
            .zip(writable.checked_sub(self.is_disk.into()));
        let Some((readable, writable)) =
            lengths.filter(|_| u64::from(readable) + u64::from(writable) <= MAX_REQUEST_BYTES)
        else {
            return Offered::Malformed;
        };
        let mut header = BlockHeader::default();
        chain.read(0, header.as_mut_bytes());
        if let Some(serial) = self.serial.as_ref().filter(|_| header.kind == VIRTIO_BLK_T_GET_ID) {
            let mut bytes = serial.clone().into_bytes();
            bytes.resize(SERIAL_BYTES.min(writable as usize), 0);
            chain.write(0, &bytes);
            chain.write(writable, &[OK]);
            return Offered::Answered(bytes.len() as u32 + 1);
        }
        let call = self.gate.as_ref().and_then(|_| host_call(&header, readable));
        if let Some((gate, call)) = self.gate.as_ref().zip(call)
            && !gate.borrow().holds_when_full
            && gate.borrow_mut().obstacle(call, clock::now()) == Some(Obstacle::NoRoom)
        {
            chain.write(writable, &[VIRTIO_BLK_S_IOERR as u8]);
            return Offered::Answered(1);
        }
        let Some(place) =
            self.queue.reserve(Shape { readable, writable, has_status: self.is_disk })
        else {
            return Offered::NoRoom;
        };
        self.queue.set_header(place, header.as_bytes());
        let data = self.queue.area().slice(self.queue.parts(place).readable);
        copy_pieces(
            data,
            chain.slices(Direction::Readable, HEADER_BYTES as u32, readable),
            |ours, theirs| theirs.copy_to_volatile_slice(ours),
        );
        let is = |kinds: &[u32]| self.is_disk && kinds.contains(&header.kind);
        let is_change = is(&[VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES]);
        let needs_flush = writes_through && is_change;
        self.purposes[place] = Some(Purpose::Request {
            slot,
            is_flush: is(&[VIRTIO_BLK_T_FLUSH]),
            is_change,
            needs_flush,
            call,
            is_retry: false,
        });
        Offered::Copied(place)
    }

    /// Tells the domain of a request that was copied, unless it has to wait.
    pub fn submit(&mut self, place: usize, ticket: u64, now: Duration) {
        let call = match self.purposes[place] {
            Some(Purpose::Request { call, .. }) => call,
            _ => None,
        };
        if self
            .gate
            .as_ref()
            .zip(call)
            .is_some_and(|(gate, call)| gate.borrow_mut().obstacle(call, now).is_some())
        {
            self.held.push(place);
            self.is_holding = true;
        } else {
            self.queue.submit(place, ticket);
        }
    }

    /// Frees a request that was copied, and is not to be submitted after all.
    pub fn withdraw(&mut self, place: usize) {
        self.purposes[place] = None;
        self.queue.free(place);
    }

    /// Takes the next reply, and adds the requests that it finishes. Returns whether there was one.
    ///
    /// `flush_failed` remembers a failed flush, so that every later flush fails too. The host reports a lost write
    /// only once.
    pub fn copy_out(
        &mut self,
        requests: &Requests,
        flush_failed: Option<&Word>,
        finished: &mut Vec<Finished>,
    ) -> Result<bool, ProtocolViolation> {
        let Some((place, written)) = self.queue.reap()? else { return Ok(false) };
        let status = self.queue.status(place);
        if status > Some(VIRTIO_BLK_S_UNSUPP as u8) {
            return Err(ProtocolViolation::Status);
        }
        if let Some(Purpose::Request { is_change, call: Some(_), is_retry, .. }) =
            &mut self.purposes[place]
            && let Some(gate) = self.gate.as_ref().map(|gate| gate.borrow())
        {
            if *is_change && status == Some(VIRTIO_BLK_S_IOERR as u8) && gate.holds_when_full {
                if is_full(gate.file()) {
                    *is_retry = false;
                    self.held.push(place);
                    self.is_holding = true;
                    return Ok(true);
                }
                // Room may have been freed just after the failure, so retry once. Only a second failure counts as
                // an error.
                if !std::mem::replace(is_retry, true) {
                    self.queue.submit(place, 0);
                    return Ok(true);
                }
            }
            self.is_holding = !self.held.is_empty();
        }
        let of_flush = || match flush_failed {
            Some(failed) if failed.is_set() || status != Some(OK) => {
                failed.set(true);
                Some(VIRTIO_BLK_S_IOERR as u8)
            }
            _ => status,
        };
        let data = self.queue.area().slice(self.queue.parts(place).writable);
        let mut finish = |slot: usize, status: Option<u8>| {
            let chain = &requests[slot].chain;
            let has_data = status.is_none_or(|status| status == OK);
            let len =
                if status.is_none() { written } else { data.len() as u32 * u32::from(has_data) };
            copy_pieces(data, chain.slices(Direction::Writable, 0, len), |ours, theirs| {
                ours.copy_to_volatile_slice(theirs)
            });
            if let Some(status) = status {
                chain.write(chain.len(Direction::Writable) - 1, &[status]);
            }
            finished.push(Finished { slot, written: len + u32::from(status.is_some()) });
        };
        match self.purposes[place].take().expect("what was submitted has a purpose") {
            Purpose::Request { slot, needs_flush: true, .. } if status == Some(OK) => {
                self.unflushed.push(slot)
            }
            Purpose::Request { slot, is_flush, .. } => {
                finish(slot, if is_flush { of_flush() } else { status })
            }
            Purpose::Flush(slots) => {
                self.is_flushing = false;
                slots.into_iter().for_each(|slot| finish(slot, of_flush()));
            }
        }
        self.queue.free(place);
        Ok(true)
    }

    pub fn next_due(&self) -> Option<Duration> {
        (!self.held.is_empty()).then_some(self.retry_at)
    }

    pub fn retry_if_due(&mut self, now: Duration) {
        if self.next_due().is_some_and(|due| now >= due) {
            self.retry_at = now + FULL_RETRY_INTERVAL;
            for place in std::mem::take(&mut self.held) {
                self.submit(place, 0, now);
            }
        }
    }

    /// Submits a flush for the finished writes that await one. Only one flush is in flight at a time, and it covers
    /// all the writes that finished before it.
    pub fn flush_if_due(&mut self) {
        if !self.is_flushing
            && !self.unflushed.is_empty()
            && let Some(place) = self.queue.reserve(Shape::block(0, 0))
        {
            self.queue.set_header(
                place,
                BlockHeader { kind: VIRTIO_BLK_T_FLUSH, ..BlockHeader::default() }.as_bytes(),
            );
            self.purposes[place] = Some(Purpose::Flush(std::mem::take(&mut self.unflushed)));
            self.is_flushing = true;
            self.queue.submit(place, 0);
        }
    }
}

/// The host call that a request amounts to, for the gate to check. A write of zeros has its range in its payload,
/// which only the engine reads. It counts as one sector beyond any data, so it waits whenever the disk is full.
fn host_call(header: &BlockHeader, payload_bytes: u32) -> Option<HostCall> {
    let (op, offset, len) = match header.kind {
        VIRTIO_BLK_T_OUT => {
            (DiskOp::Write, header.sector.saturating_mul(SECTOR_BYTES), payload_bytes)
        }
        VIRTIO_BLK_T_WRITE_ZEROES => (DiskOp::Zero, u64::MAX, SECTOR_BYTES as u32),
        VIRTIO_BLK_T_DISCARD => (DiskOp::Punch, 0, 0),
        VIRTIO_BLK_T_FLUSH => (DiskOp::Flush, 0, 0),
        _ => return None,
    };
    Some(HostCall { op, layer: 0, offset: offset.min(i64::MAX as u64), start: 0, len })
}

/// Whether the image's filesystem is full. The tender has to look, since an engine reports a failed write without
/// its cause.
fn is_full(image: &File) -> bool {
    const SLACK_BYTES: u64 = 1 << 20;
    rustix::fs::fstatfs(image).is_ok_and(|filesystem| {
        filesystem.f_blocks > 0 && filesystem.f_bavail * (filesystem.f_bsize as u64) < SLACK_BYTES
    })
}

/// Calls `copy` for each piece of the tenant's buffer, with the window's buffer from the same offset.
fn copy_pieces<'a>(
    ours: VolatileSlice<'a>,
    theirs: impl Iterator<Item = VolatileSlice<'a>>,
    copy: impl Fn(VolatileSlice<'a>, VolatileSlice<'a>),
) {
    let mut done = 0;
    for piece in theirs {
        if let Ok(rest) = ours.offset(done) {
            copy(rest, piece);
        }
        done += piece.len();
    }
}
